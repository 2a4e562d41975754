"""The live run: one thread owns the engine, decodes without end, and sends whole snapshots."""

import dataclasses
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from cflow.analysis.traffic import streamed_bytes
from cflow.errors import CflowError
from cflow.measure.bandwidth import read_speed, touched_memory
from cflow.model.tiles import tile_name
from cflow.runtime.engine import Engine
from cflow.runtime.text import prompt_ids
from cflow_lab.background import FLOOR, Latest
from cflow_lab.settings import WIRING_KNOBS
from cflow_lab.shelf import Subject

SAMPLE_SECONDS = 0.4
_SAMPLES_KEPT = 60
_STORY_TOKENS, _RANDOM_TOKENS, _PROMPT_TOKENS = 200, 48, 1024
_READING_TOKENS_PER_SECOND = 30
_ROOF_SECONDS, _ROOF_BYTES = 15.0, 160_000_000
_SHORT_NAMES = {"dense_delay": "δd ", "expert_delay": "δe ", "top_k": "top-", "threads": "threads "}


@dataclass(frozen=True)
class Sample:
    seconds: float  # of decoding, since the first sample
    tokens_per_second: float  # from the median time of the compiled step
    streamed_bytes: int
    quant: str
    roof_gb_per_second: float
    predicted: float | None
    change: str  # what was changed just before this sample, if anything


@dataclass(frozen=True)
class Snapshot:
    status: str = "Stopped."
    error: str = ""
    samples: tuple[Sample, ...] = ()
    prompt: str = ""
    text: str = ""
    storage_mode: str = "RAM"
    threads: int = 1


class Decoder:
    def __init__(
        self, publish: Callable[[Snapshot], None], predict: Callable[[Subject], float | None]
    ) -> None:
        self._publish, self._predict = publish, predict
        self._jobs = Latest("decoder", lambda message: self._send(status="Stopped.", error=message))
        self.snapshot = Snapshot()
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._roofs: dict[tuple[int, int], float] = {}
        self._restart = False
        self._running: tuple[Subject, Engine] | None = None
        self._sampled: dict[str, str] = {}  # the labels of the latest sample's settings

    def run(self, subject: Subject) -> None:
        self._jobs.submit(lambda check: self._run(subject, check))

    def restart_chart(self) -> None:
        """The next run's samples stand alone, on axes of their own."""
        self._restart = True

    def stop(self) -> None:
        self._jobs.submit(lambda _: self._stop())

    def wait(self, seconds: float | None = None) -> bool:
        return self._jobs.wait(seconds)

    def _stop(self) -> None:
        self._close_engine()
        self._send(status="Stopped.")

    def _close_engine(self) -> None:
        if self._running:
            self._running[1].close()
            self._running = None

    def _run(self, subject: Subject, check: Callable[[], None]) -> None:
        with FLOOR.live():
            try:
                engine = self._prepare(subject, check)
            except CflowError as error:
                if not self._running:
                    raise
                self._send(error=f"{error} The last good setting is still running.")
            else:
                self._close_engine()
                self._running = subject, engine
                if self._restart:
                    self._samples.clear()
                    self._restart = False
                    self._sampled = {}
                self._send(error="")
            try:
                self._decode(*self._running, check)
            except CflowError:
                self._close_engine()
                raise

    def _prepare(self, subject: Subject, check: Callable[[], None]) -> Engine:
        model = subject.model
        settings = subject.settings
        shown_at = time.monotonic()
        length = (
            len(prompt_ids(model, settings.prompt, _PROMPT_TOKENS, chat=settings.chat))
            if model.tokenizer
            else 1
        )
        self._send(
            status=(
                "Starting. On a new computer the kernels are compiled first, once: about 20 "
                "seconds."
            )
        )

        def progress(done: int, total: int) -> None:
            nonlocal shown_at
            check()
            if time.monotonic() - shown_at > SAMPLE_SECONDS:
                shown_at = time.monotonic()
                self._send(
                    status=f"Laying out {total / 1e6:,.0f} MB of weights: {done / total:.0%}"
                )

        return Engine(
            model, context=length + _STORY_TOKENS, progress=progress, **subject.engine_options
        )

    def _decode(self, subject: Subject, engine: Engine, check: Callable[[], None]) -> None:
        """Each text starts a new context, so the KV cache never grows enough to bend the curve."""
        settings = subject.settings
        executor = engine._executor
        talks = bool(subject.model.tokenizer)
        size = streamed_bytes(executor.graph, executor.packed.layout)
        story = _Story()
        steps = []
        sampled_at = time.monotonic()
        roof_at = -_ROOF_SECONDS
        roof = 0.0
        predicted = None
        self._send(
            status="Running.",
            prompt=settings.prompt * talks,
            text="",
            storage_mode=engine.storage_mode,
            threads=engine.threads,
        )
        for seed in count():
            told = story.start()
            tokens = engine.generate(
                settings.prompt if talks else [seed % subject.spec.vocab_size],
                max_tokens=_STORY_TOKENS if talks else _RANDOM_TOKENS,
                temperature=0.8
                if talks
                else 4.0,  # random weights must wander, to vary the experts
                top_p=0.95 if told is not None and talks else 1.0,
                seed=seed,
                stop_at_eos=False,
                chat=settings.chat and talks,
            )
            for index, token in enumerate(tokens):
                check()
                FLOOR.give_way(check)
                if index:  # the first step read the prompt
                    steps.append(executor.step_seconds)
                if told is not None and token.id in subject.model._card.eos_ids:
                    told = None
                elif told is not None:
                    told.append(token.text if talks else f"{token.id} ")
                if steps and time.monotonic() - sampled_at > SAMPLE_SECONDS:
                    if time.monotonic() - roof_at > _ROOF_SECONDS:
                        roof = self._roof(size, engine.threads)
                        roof_at = time.monotonic()
                    predicted = predicted or self._predict(subject)
                    self._sample(subject, 1 / statistics.median(steps), size, roof, predicted)
                    self._send(samples=tuple(self._samples), text=story.revealed())
                    steps = []
                    sampled_at = time.monotonic()

    def _roof(self, size_bytes: int, threads: int) -> float:
        """The best seen so far: drawing can only make a measurement of it too low."""
        key = min(size_bytes, _ROOF_BYTES), threads
        self._roofs[key] = max(
            self._roofs.get(key, 0), read_speed(touched_memory(key[0]), threads, trials=1)
        )
        return self._roofs[key]

    def _sample(
        self, subject: Subject, speed: float, size: int, roof: float, predicted: float | None
    ) -> None:
        labels = setting_labels(subject)
        changed = [
            label for name, label in labels.items() if self._sampled.get(name, label) != label
        ]
        seconds = self._samples[-1].seconds + SAMPLE_SECONDS if self._samples else 0.0
        self._samples.append(
            Sample(
                seconds, speed, size, subject.settings.quant, roof, predicted, ", ".join(changed)
            )
        )
        self._sampled = labels

    def _send(self, **changes: object) -> None:
        self.snapshot = dataclasses.replace(self.snapshot, **changes)  # type: ignore[arg-type]
        self._publish(self.snapshot)


def setting_labels(subject: Subject) -> dict[str, str]:
    """A few characters for each setting that can change the speed."""
    settings = subject.settings
    values = {
        "model": subject.spec.name if settings.model else settings.preset,
        "size": "" if settings.model else settings.size,
    }
    values |= {knob: getattr(subject.spec, knob) for knob in WIRING_KNOBS}
    values |= {
        "tile": tile_name(settings.tile),
        "quant": settings.quant,
        "threads": str(settings.threads or "auto"),
    }
    values |= {name: getattr(settings, name) for name in ("activations", "schedule", "storage")}
    values["cap"] = (
        f"{settings.disk_gb_per_second:g} GB/s" if settings.disk_gb_per_second else "no cap"
    )
    return {name: f"{_SHORT_NAMES.get(name, '')}{value}" for name, value in values.items()}


class _Story:
    """A small model writes a story in the blink of an eye, so one is shown at reading speed while
    the engine goes on to others."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.started = float("-inf")

    def start(self) -> list[str] | None:
        """The list to collect the next text in, or None while the reader is still busy."""
        pause_seconds = 3
        if (
            time.monotonic() - self.started
            < len(self.pieces) / _READING_TOKENS_PER_SECOND + pause_seconds
        ):
            return None
        self.pieces = []
        self.started = time.monotonic()
        return self.pieces

    def revealed(self) -> str:
        return "".join(
            self.pieces[: int((time.monotonic() - self.started) * _READING_TOKENS_PER_SECOND)]
        )
