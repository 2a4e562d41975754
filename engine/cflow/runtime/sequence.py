"""`Sequence`: a list of tokens that keeps its KV cache between calls."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cflow.errors import check_int, require
from cflow.host.limits import require_memory
from cflow.quants.formats import Floats
from cflow.runtime.draft.speculation import Draft, Speculator
from cflow.runtime.generation import Generation, LatestCall, Writer
from cflow.runtime.generation_options import GenerationOptions, takes_generation_options
from cflow.runtime.reply import Reply
from cflow.runtime.slots import History, Slots
from cflow.text.chat import Conversation
from cflow.text.prompts import Message, Messages, Prompt, continuation_ids, prompt_ids
from cflow.weights.model import Model

# A template may rewrite the end of its prompt too, such as an opening <think>.
_REWRITTEN_TOKENS = 16


class Sequence:
    """A list of tokens with its KV cache, from `Engine.sequence`. Its logits are always those of
    one pass over its `ids`.

    An Engine caches as many sequences as its `sequences` option says. One more takes the place of
    the least recently used, which then computes its tokens again when it is next used.
    """

    def __init__(self, model: Model, context: int, slots: Slots, speculator: Speculator) -> None:
        self._model, self._context, self._slots = model, context, slots
        self._speculator = speculator
        self._history = History()
        self._conversation = Conversation(model, context)
        self._writer: Writer | None = None  # of the latest call, if that call generates
        self._calls = LatestCall(
            "A later call has changed this sequence, so this generation is over. "
            "Call generate() to go on from where the sequence is now."
        )

    @property
    def ids(self) -> list[int]:
        """A copy of its tokens, the generated ones included."""
        return self._history.ids[: self._length]

    @property
    def messages(self) -> list[Message]:
        """The chat so far, with as much of the latest reply as has been generated."""
        return self._conversation.messages(self.ids)

    @property
    def computed_tokens(self) -> int:
        """How many tokens have gone through the model. One that went twice counts twice, and a
        guess that was checked counts even if it was wrong."""
        return self._history.computed

    def append(self, prompt: Prompt, *, all_logits: bool = False) -> Floats:
        """Add text or ids, and return float32 [vocab], the logits for the token after them.

        With `all_logits` it is [new tokens, vocab]. If the call fails, nothing is added.
        """
        history = self._history
        with self._slots.turn():
            start = self._length
            if start and isinstance(prompt, str):  # only the first text gets a start token
                prompt = continuation_ids(self._model, prompt, self._context)
            ids = prompt_ids(self._model, prompt, self._context)
            self._require_room(start + len(ids))
            self._begin()
            if len(ids) > 1:  # a snapshot for each single token would cost more than it saves
                self._mark_end()
            try:
                history.extend(ids)
                if all_logits:
                    return self._logits_from(start)
                return self._slots.next_logits([history])[0].copy()
            except BaseException:
                self._slots.truncate(history, start)
                raise

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens. If a state cannot go back so far, some are computed again."""
        with self._slots.turn():
            n = check_int("n", n, 0, self._length, "the sequence's length")
            self._begin()
            self._conversation.truncate(n)
            self._slots.truncate(self._history, n)

    @takes_generation_options
    def generate(self, *, draft: Draft = None, **options: Any) -> Reply:
        """Continue the sequence, as `Engine.generate` continues a prompt. Each token that is
        yielded has been appended, so a full sequence ends one token beyond its context."""
        checked = GenerationOptions.of(options, chat=False)
        with self._slots.turn():
            require(self._length, "The sequence is empty. Append a prompt first.")
            self._require_room(self._length)
            generation = self._generation(self.ids, checked, draft)
            self._mark_end()
            return self._run(generation, self._begin())

    @takes_generation_options
    def chat(self, text: str | Messages, *, draft: Draft = None, **options: Any) -> Reply:
        """Add the user's message, or a list of messages, and generate the reply. If the caller
        stops early, the reply is what was yielded until then."""
        checked = GenerationOptions.of(options, chat=True)
        with self._slots.turn():
            prompt = self._conversation.next_prompt(self.ids, text, checked.template_options)
            self._require_room(len(prompt.ids))
            # A tokenizer can outgrow its model, so the new ids are checked.
            prompt_ids(self._model, prompt.ids[prompt.kept :] or prompt.ids, self._context)
            generation = self._generation(prompt.ids, checked, draft)
            require_latest = self._begin()
            self._slots.truncate(self._history, prompt.kept)
            self._history.extend(prompt.ids[prompt.kept :])
            self._history.mark = len(prompt.ids) - _REWRITTEN_TOKENS
            self._conversation.add(prompt)
            return self._run(generation, require_latest)

    def __repr__(self) -> str:
        length = self._length
        return f"<Sequence of {self._model.spec.name}: {length:,} of {self._context:,} tokens>"

    @property
    def _length(self) -> int:
        """The number of tokens, without those that are held back as the possible start of a stop
        string."""
        return self._writer.shown_length if self._writer else len(self._history.ids)

    def _begin(self) -> Callable[[], None]:
        """End the latest call, and drop the tokens that it never showed."""
        require_latest = self._calls.begin()
        self._slots.truncate(self._history, self._length)
        self._writer = None
        return require_latest

    def _mark_end(self) -> None:
        """Expect to be truncated to the present length. A chat keeps the mark at the start of its
        latest reply, because the next turn may rewrite all of that, however it was lengthened."""
        if not self._conversation.has_turns:
            self._history.mark = self._length - 1

    def _generation(self, ids: list[int], options: GenerationOptions, draft: Draft) -> Generation:
        return Generation(self._model, self._context, self._speculator, [ids], options, draft)

    def _run(self, generation: Generation, require_latest: Callable[[], None]) -> Reply:
        (self._writer,) = generation.writers
        self._writer.trimmed = self._conversation.trimmed  # so that it learns what was shown
        tokens = generation.run(self._slots, [self._history], require_latest)
        return Reply(tokens, generation.reasons)

    def _require_room(self, length: int) -> None:
        require(
            length <= self._context,
            f"The context is full: this needs {length:,} tokens, and it holds {self._context:,}. "
            "Truncate the sequence, start a new one, or give the Engine a larger context.",
        )

    def _logits_from(self, first: int) -> Floats:
        shape = len(self._history.ids) - first, self._model.spec.vocab_size
        require_memory(4 * shape[0] * shape[1], "That many logits", "Give fewer ids at a time.")
        result, filled = np.empty(shape, np.float32), 0
        for logits in self._slots.logits_from(self._history, first):
            result[filled : filled + len(logits)] = logits
            filled += len(logits)
        return result
