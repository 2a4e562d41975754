"""`Engine`: the public face of the runtime."""

import inspect
import weakref
from collections import abc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from cflow.errors import check_callback, require
from cflow.quants.formats import Floats
from cflow.runtime.disk.read_queue import ExpertCounts
from cflow.runtime.draft.speculation import Draft, Speculator
from cflow.runtime.executor import Executor
from cflow.runtime.generation import Generation, LatestCall, Tokens
from cflow.runtime.generation_options import GenerationOptions, takes_generation_options
from cflow.runtime.keywords import check_keywords, spell_out
from cflow.runtime.options import OPTIONS, Options
from cflow.runtime.reply import FinishReason, Replies, Reply
from cflow.runtime.sequence import Sequence
from cflow.runtime.slots import History, Slots
from cflow.runtime.storage import choose_storage, options_beside
from cflow.text.prompts import Messages, Prompt, prompt_ids
from cflow.weights.model import Model
from cflow.weights.sources import Progress

ENGINE_OPTIONS = (*OPTIONS, "progress")


class Engine:
    """A model that is ready to run on this CPU. Close it, or use `with`, to end its threads.

    docs/api.md describes the options. None of them changes a logit, except by rounding:
    `activations`, `kv_cache` and `tile="row_major"`.
    """

    def __init__(self, model: Model, *, progress: Progress | None = None, **options: Any) -> None:
        check_engine_options(options)
        check_callback("progress", progress)
        self._options = choose_storage(model, options)
        self._model = model
        self._executor = Executor(model, self._options, progress)
        self._slots = Slots(self._executor)
        self._speculator = Speculator(model, self._executor)
        # Sequences and generators hold the slots too, so the threads last as long as any of them.
        self._finalizer = weakref.finalize(self._slots, self._executor.close)
        self._calls = LatestCall(
            "A later call has taken over this Engine's context. Finish one generation before "
            "starting the next, or use generate_batch or sequence()."
        )

    @property
    def model(self) -> Model:
        return self._model

    @property
    def options(self) -> Options:
        """The engine's options, with every default filled in, and with what "auto" chose."""
        return self._options

    @property
    def executor(self) -> Executor:
        """The executor, for the instruments to look at. To run steps on it, use `take_over`."""
        return self._executor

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

    @property
    def expert_counts(self) -> ExpertCounts:
        """How the experts from the disk have arrived so far: hits, guessed, misses and wasted."""
        return self._executor.reader.queue.counts if self._executor.reader else ExpertCounts()

    def sequence(self) -> Sequence:
        """An empty sequence, which keeps its KV cache between calls."""
        self._executor.crew.require_open()
        return Sequence(self._model, self._options.context, self._slots, self._speculator)

    def logits(self, ids: Prompt) -> Floats:
        """float32 [len(ids), vocab], from an empty context."""
        ids = prompt_ids(self._model, ids, self._options.context)
        self._calls.begin()
        return self.sequence().append(ids, all_logits=True)

    def batch_logits(self, sequences: abc.Sequence[Prompt]) -> list[Floats]:
        """`logits` for each sequence, computed together: one position of each in every step."""
        prompts = self._batch(sequences)
        batch = [History() for _ in prompts]
        results: list[list[Floats]] = [[] for _ in prompts]
        with self._slots.turn():
            self._calls.begin()
            for position in range(max(map(len, prompts))):
                live = [n for n, ids in enumerate(prompts) if position < len(ids)]
                for n in live:
                    batch[n].extend([prompts[n][position]])
                step = self._slots.next_logits([batch[n] for n in live])
                for n, logits in zip(live, step, strict=True):
                    results[n].append(logits)
        return [np.stack(result) for result in results]

    @takes_generation_options
    def generate(
        self, prompt: Prompt | Messages, *, chat: bool = False, draft: Draft = None, **options: Any
    ) -> Reply:
        """Continue `prompt` in a new context, until the end token, a stop string, `max_tokens` or
        a full context. The result yields the tokens, and its `finish_reason` then says which.

        With `draft`, a step also checks guesses at the next few tokens. "lookup" copies them from
        the context, and a smaller Model with the same tokenizer predicts them. The tokens are the
        same as without it, and `Token.drafted` says which were guessed.
        """
        return Reply(*self._start([prompt], chat, draft, options))

    @takes_generation_options
    def generate_batch(
        self, prompts: abc.Sequence[Prompt | Messages], *, chat: bool = False, **options: Any
    ) -> Replies:
        """Continue several prompts with one pass over the weights per step. Each gets the tokens
        that it would get alone, except that further copies of a prompt are sampled afresh.
        `Token.sequence` says whose a token is, and `finish_reasons` why each reply ended."""
        return Replies(*self._start(prompts, chat, None, options))

    @contextmanager
    def take_over(self) -> Iterator[Executor]:
        """Lend the executor to an instrument that times bare steps, and may write anywhere in the
        KV cache.

        It ends a `generate` that is under way, and every sequence loses its slot.
        """
        self._executor.finish_copy()
        with self._slots.turn(), self._executor.workers.pinned():
            self._calls.begin()
            self._slots.evict_all()
            yield self._executor

    def close(self) -> None:
        self._executor.close()  # not through the finalizer, which Ctrl-C could use up
        self._finalizer.detach()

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

    def _start(
        self,
        prompts: abc.Sequence[Prompt | Messages],
        chat: bool,
        draft: Draft,
        given: Mapping[str, Any],
    ) -> tuple[Tokens, list[FinishReason | None]]:
        """Check a call's arguments, turn its prompts into token ids, and start the loop."""
        options = GenerationOptions.of(given, chat=chat)
        ids = self._batch(prompts, chat=chat, template_options=options.template_options)
        context = self._options.context
        generation = Generation(self._model, context, self._speculator, ids, options, draft)
        with self._slots.turn():
            tokens = generation.run(self._slots, list(map(History, ids)), self._calls.begin())
        return tokens, generation.reasons

    def _batch(self, prompts: abc.Sequence[Prompt | Messages], **how: Any) -> list[list[int]]:
        require(
            isinstance(prompts, list | tuple | np.ndarray) and len(prompts),
            "A batch must be a list of at least one prompt.",
        )
        require(
            len(prompts) <= self._options.sequences,
            f"This Engine holds {self._options.sequences} sequences at a time, not {len(prompts)}. "
            f"Make it with sequences={len(prompts)}.",
        )
        return [prompt_ids(self._model, one, self._options.context, **how) for one in prompts]


def check_engine_options(options: Mapping[str, Any]) -> None:
    check_keywords("An Engine option", options, ENGINE_OPTIONS)


def engine_with(model: Model, options: Mapping[str, Any], beside: Model | None = None) -> Engine:
    """An Engine from a user's dictionary of options, whose keys may not even be valid keywords. It
    leaves room for an engine of the model `beside`, which is made next."""
    check_engine_options(options)
    return Engine(model, **(options_beside(model, options, beside) if beside else options))


def options_of(engine: Engine) -> dict[str, Any]:
    """The keywords that would make it again, with every default filled in."""
    return {name: getattr(engine.options, name) for name in OPTIONS}


def _show_options_in_help() -> None:
    """Spell `**options` out in the Engine's signature and docstring, for help() and Jupyter."""
    spell_out(Engine.__init__, {name: option.default for name, option in OPTIONS.items()})
    parts = [inspect.getdoc(Engine) or ""]
    for title, study in (("Options:", False), ("Options for single studies:", True)):
        lines = [f"    {name}: {o.help}" for name, o in OPTIONS.items() if o.study == study]
        parts.append("\n".join([title, *lines]))
    Engine.__doc__ = "\n\n".join(parts)


_show_options_in_help()
