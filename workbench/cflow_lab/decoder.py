"""The live run: one thread owns the engine, decodes without end, and sends whole snapshots."""

import dataclasses
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from cflow.analysis.traffic import streamed_bytes
from cflow.errors import CflowError
from cflow.measure.bandwidth import read_speed, touched_memory
from cflow.measure.this_machine import known_machine
from cflow.runtime.engine import Engine, Token
from cflow.runtime.text import prompt_ids
from cflow_lab.background import FLOOR, Latest
from cflow_lab.snapshot import Sample, Snapshot
from cflow_lab.story import Story
from cflow_lab.subject import Subject

SAMPLE_SECONDS = 0.4
_SAMPLES_KEPT = 60
_STORY_TOKENS, _RANDOM_TOKENS, _PROMPT_TOKENS = 200, 48, 1024
_ROOF_SECONDS, _ROOF_BYTES = 15.0, 256_000_000
_STARTING = "Starting. On a new computer the kernels are compiled first, once, in half a minute."


class Decoder:
    def __init__(self, publish: Callable[[Snapshot], None]) -> None:
        self._publish = publish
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
        model, settings = subject.model, subject.settings
        length = 1
        if model.tokenizer:
            length = len(prompt_ids(model, settings.prompt, _PROMPT_TOKENS, chat=settings.chat))
        self._send(status=_STARTING)
        shown_at = time.monotonic()

        def progress(done: int, total: int) -> None:
            nonlocal shown_at
            check()
            if time.monotonic() - shown_at > SAMPLE_SECONDS:
                shown_at = time.monotonic()
                status = f"Laying out {total / 1e6:,.0f} MB of weights: {done / total:.0%}"
                self._send(status=status, loading=True)

        return subject.engine(length + _STORY_TOKENS, progress)

    def _decode(self, subject: Subject, engine: Engine, check: Callable[[], None]) -> None:
        """Each text starts a new context, so the KV cache never grows enough to bend the curve."""
        executor, talks = engine._executor, bool(subject.model.tokenizer)
        size = streamed_bytes(executor.graph, executor.packed.layout)
        story = Story()
        steps: list[float] = []
        sampled_at = time.monotonic()
        roof, roof_at = 0.0, float("-inf")
        predicted = None
        prompt = subject.settings.prompt if talks else ""
        if prompt and subject.settings.chat:  # the answer does not continue the question
            prompt += "\n"
        where = {"storage_mode": engine.storage_mode, "threads": engine.threads}
        self._send(status="Running.", prompt=prompt, text="", **where)
        for seed in count():
            story.begin()
            for index, token in enumerate(_one_text(subject, engine, seed, shown=story.listening)):
                check()
                if FLOOR.is_taken:
                    self._send(status="Paused while something else is timed or trained.")
                    FLOOR.give_way(check)
                    self._send(status="Running.")
                is_end = token.id in subject.model._card.eos_ids
                story.add(token.text if talks else f"{token.id} ", is_end=is_end)
                if index:  # the first step read the prompt
                    steps.append(executor.step_seconds)
                if not steps or time.monotonic() - sampled_at < SAMPLE_SECONDS:
                    continue
                speed = 1 / statistics.median(steps)
                # A run that passes the roof shows that the roof was measured in a busy moment.
                if time.monotonic() - roof_at > _ROOF_SECONDS or speed * size > 1e9 * roof:
                    roof, roof_at = self._roof(size, engine.threads), time.monotonic()
                if predicted is None and known_machine():  # it cannot be measured beside this run
                    predicted = subject.predicted().tokens_per_second
                self._sample(subject, speed, size, roof, predicted)
                self._send(samples=tuple(self._samples), text=story.revealed(), loading=False)
                steps.clear()
                sampled_at = time.monotonic()

    def _roof(self, size_bytes: int, threads: int) -> float:
        """The best seen so far: drawing can only make a measurement of it too low."""
        key = min(size_bytes, _ROOF_BYTES), threads
        speed = read_speed(touched_memory(key[0]), threads, trials=1)
        self._roofs[key] = max(self._roofs.get(key, 0), speed)
        return self._roofs[key]

    def _sample(
        self, subject: Subject, speed: float, size: int, roof: float, predicted: float | None
    ) -> None:
        seconds = self._samples[-1].seconds + SAMPLE_SECONDS if self._samples else 0.0
        change = subject.changes_since(self._sampled)
        quant = subject.settings.quant
        self._samples.append(Sample(seconds, speed, size, quant, roof, predicted, change))
        self._sampled = subject.labels()

    def _send(self, **changes: Any) -> None:
        self.snapshot = dataclasses.replace(self.snapshot, **changes)
        self._publish(self.snapshot)


def _one_text(subject: Subject, engine: Engine, seed: int, *, shown: bool) -> Iterator[Token]:
    options: dict[str, Any] = {"seed": seed, "stop_at_eos": False}
    if not subject.model.tokenizer:  # random weights must wander, to vary the experts
        first = [seed % subject.spec.vocab_size]
        return engine.generate(first, max_tokens=_RANDOM_TOKENS, temperature=4.0, **options)
    options |= {"temperature": 0.8, "top_p": 0.95 if shown else 1.0, "chat": subject.settings.chat}
    return engine.generate(subject.settings.prompt, max_tokens=_STORY_TOKENS, **options)
