"""`Engine`: the public face of the runtime."""

import inspect
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cflow.errors import check_choice, check_int, require
from cflow.host.limits import require_memory
from cflow.quants.formats import Floats
from cflow.runtime.executor import Executor, Rows
from cflow.runtime.options import DEFAULT_CONTEXT, Options
from cflow.runtime.sampling import Sampler
from cflow.runtime.text import Prompt, TextStream, prompt_ids
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress
from cflow.weights.tiles import Tile


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # "" if the model has no tokenizer, or the token ends in mid-character
    sequence: int = 0  # which prompt of a batch it continues


def options_for(model: Model, **given: Any) -> Options:
    check_model(model)
    stored = model.layout()
    return Options.resolve(model.quant, stored.size_bytes, stored.tile, **given)


class Engine:
    """Runs a model on this CPU. Close it, or use `with`, to end its threads.

    docs/api.md describes the options. None of them changes a logit, except `activations`, and
    `tile="row_major"` by rounding.
    """

    def __init__(
        self,
        model: Model,
        *,
        threads: int | None = None,
        tile: Tile = "stored",
        activations: str | None = None,
        schedule: str = "dataflow",
        storage: str = "ram",
        stream: str = "experts",
        disk_gb_per_second: float | None = None,
        context: int = DEFAULT_CONTEXT,
        sequences: int = 1,
        prefetch_bytes: int | None = None,
        read_streams: int | None = None,
        pin: bool = False,
        ternary_kernel: str = "multiply",
        kv_layout: str = "blocks",
        progress: Progress | None = None,
    ) -> None:
        self._options = options_for(
            model,
            threads=threads,
            tile=tile,
            activations=activations,
            schedule=schedule,
            storage=storage,
            stream=stream,
            disk_gb_per_second=disk_gb_per_second,
            context=context,
            sequences=sequences,
            prefetch_bytes=prefetch_bytes,
            read_streams=read_streams,
            pin=pin,
            ternary_kernel=ternary_kernel,
            kv_layout=kv_layout,
        )
        self._model = model
        self._executor = Executor(model, self._options, progress)
        self._finalizer = weakref.finalize(self, self._executor.close)
        self._lock = threading.RLock()
        self._calls = 0

    @property
    def threads(self) -> int:
        return self._options.threads

    @property
    def storage_mode(self) -> str:
        """How weights really arrive: "RAM", "direct I/O", or what was fallen back on."""
        return self._executor.reader.mode if self._executor.reader else "RAM"

    @property
    def disk_bytes(self) -> int:
        """Bytes that the reader threads have fetched so far."""
        return self._executor.reader.bytes_read if self._executor.reader else 0

    def logits(self, ids: Prompt) -> Floats:
        """float32 [len(ids), vocab], from an empty context."""
        rows = _rows(self._ids(ids), 0)
        shape = len(rows), self._model.spec.vocab_size
        require_memory(4 * shape[0] * shape[1], "That many logits", "Give fewer ids at a time.")
        result = np.empty(shape, np.float32)
        filled = 0
        with self._turn(self._new_context()):
            for block in self._executor.forward(rows):
                result[filled : filled + len(block)] = block
                filled += len(block)
        return result

    def batch_logits(self, sequences: Sequence[Prompt]) -> list[Floats]:
        """`logits` for each sequence, computed together: one position of each in every step."""
        batch = self._batch(sequences, chat=False)
        results: list[list[Floats]] = [[] for _ in batch]
        with self._turn(self._new_context()):
            for position in range(max(map(len, batch))):
                rows = [
                    (ids[position], position, n)
                    for n, ids in enumerate(batch)
                    if position < len(ids)
                ]
                for row, logits in zip(rows, self._executor.forward_batch(rows), strict=True):
                    results[row[2]].append(logits)
        return [np.stack(result) for result in results]

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_at_eos: bool = True,
        chat: bool = False,
    ) -> Iterator[Token]:
        """Continue `prompt` in a new context, until `max_tokens`, the end token or a full
        context."""
        return self.generate_batch(
            [prompt],
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop_at_eos=stop_at_eos,
            chat=chat,
        )

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_at_eos: bool = True,
        chat: bool = False,
    ) -> Iterator[Token]:
        """Continue several prompts with one pass over the weights per step. Each gets the tokens
        that it would get alone; `Token.sequence` says whose a token is."""
        batch = self._batch(prompts, chat=chat)
        samplers = [Sampler(temperature, top_p, seed) for _ in batch]
        stops = self._model.card.eos_ids if stop_at_eos else ()
        count = check_int("max_tokens", max_tokens, 0)
        return self._stream(self._new_context(), batch, samplers, count, stops)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options = self._options
        return (
            f"<Engine {self._model.spec.name}: {options.threads} threads, {options.schedule}, "
            f"{self.storage_mode}>"
        )

    def _stream(
        self,
        call: int,
        batch: list[list[int]],
        samplers: list[Sampler],
        count: int,
        stops: Sequence[int],
    ) -> Iterator[Token]:
        executor = self._executor
        texts = [TextStream(self._model, ids) for ids in batch]
        rows: Rows = []  # each live sequence's newest token, which the next step reads
        for produced in range(count):
            with self._turn(call):
                if not produced:
                    rows = []
                    for sequence, ids in enumerate(batch):
                        (logits,) = executor.forward(_rows(ids, sequence), len(ids) - 1)
                        rows.append((samplers[sequence](logits[0]), len(ids), sequence))
                elif len(batch) == 1:
                    token, position, _ = rows[0]
                    rows = [(samplers[0](executor.decode(token, position)), position + 1, 0)]
                else:
                    steps = zip(rows, executor.forward_batch(rows), strict=True)
                    rows = [(samplers[n](logits), at + 1, n) for (_, at, n), logits in steps]
            for token, _, sequence in rows:
                if token not in stops:
                    yield Token(token, texts[sequence].text_of(token), sequence)
            rows = [row for row in rows if row[0] not in stops and row[1] < self._options.context]
            if not rows:
                return

    def _ids(self, prompt: Prompt, *, chat: bool = False) -> list[int]:
        return prompt_ids(self._model, prompt, self._options.context, chat=chat)

    def _batch(self, prompts: Sequence[Prompt], *, chat: bool) -> list[list[int]]:
        require(
            isinstance(prompts, list | tuple | np.ndarray) and len(prompts),
            "A batch must be a list of at least one prompt.",
        )
        require(
            len(prompts) <= self._options.sequences,
            f"This Engine holds {self._options.sequences} sequences at a time, not {len(prompts)}. "
            f"Make it with sequences={len(prompts)}.",
        )
        return [self._ids(prompt, chat=chat) for prompt in prompts]

    def _new_context(self) -> int:
        require(self._finalizer.alive, "This Engine is closed. Make a new one.")
        with self._lock:
            self._calls += 1
            return self._calls

    @contextmanager
    def _turn(self, call: int) -> Iterator[None]:
        with self._lock:
            require(
                call == self._calls,
                "A later call has taken over this Engine's context. Finish one generation before "
                "starting the next, or use generate_batch.",
            )
            with self._executor.workers.pinned():
                yield


def check_engine_options(options: Mapping[str, Any]) -> None:
    for name in options:
        check_choice("An Engine option", name, ENGINE_OPTIONS)


def engine_with(model: Model, options: Mapping[str, Any]) -> Engine:
    """For functions that pass options on: a misspelt one is the user's error, not a TypeError."""
    check_engine_options(options)
    return Engine(model, **options)


ENGINE_OPTIONS = tuple(inspect.signature(Engine).parameters)[1:]


def options_of(engine: Engine) -> dict[str, Any]:
    """The keywords that would make it again, with every default filled in."""
    return {name: value for name, value in vars(engine._options).items() if name in ENGINE_OPTIONS}


def _rows(ids: list[int], sequence: int) -> Rows:
    return [(token, position, sequence) for position, token in enumerate(ids)]
