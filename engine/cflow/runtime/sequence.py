"""`Sequence`: a list of tokens that keeps its KV cache between calls."""

from collections.abc import Iterator

import numpy as np

from cflow.errors import check_int, require
from cflow.host.limits import require_memory
from cflow.quants.formats import Floats
from cflow.runtime.chat import Conversation
from cflow.runtime.generation import Generation, LatestCall, Token
from cflow.runtime.slots import History, Slots
from cflow.runtime.speculation import Draft, Speculator
from cflow.runtime.text import Message, Messages, Prompt, continuation_ids, prompt_ids
from cflow.weights.model import Model


class Sequence:
    """Made by `Engine.sequence`. Its logits are always those of one pass over its `ids`.

    An Engine caches as many sequences as its `sequences` option says. One more takes the place of
    the least recently used, which then computes its tokens again when it is next used.
    """

    def __init__(self, model: Model, context: int, slots: Slots, speculator: Speculator) -> None:
        self._model, self._context, self._slots = model, context, slots
        self._speculator = speculator
        self._history = History()
        self._conversation = Conversation(model, context)
        self._calls = LatestCall(
            "A later call has changed this sequence, so this generation is over. "
            "Call generate() to go on from where the sequence is now."
        )

    @property
    def ids(self) -> list[int]:
        """A copy of its tokens, the generated ones included."""
        return list(self._history.ids)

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
            start = len(history.ids)
            if start and isinstance(prompt, str):  # only the first text gets a start token
                prompt = continuation_ids(self._model, prompt, self._context)
            ids = prompt_ids(self._model, prompt, self._context)
            self._require_room(start + len(ids))
            self._calls.begin()
            try:
                history.extend(ids)
                if all_logits:
                    return self._logits_from(start)
                return self._slots.next_logits([history])[0].copy()
            except BaseException:
                self._slots.truncate(history, start)
                raise

    def truncate(self, n: int) -> None:
        """Keep the first `n` tokens. A model with scans then computes those again."""
        with self._slots.turn():
            n = check_int("n", n, 0, len(self._history.ids), "the sequence's length")
            self._calls.begin()
            self._conversation.truncate(n)
            self._slots.truncate(self._history, n)

    def generate(
        self,
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_at_eos: bool = True,
        draft: Draft = None,
    ) -> Iterator[Token]:
        """Continue it until `max_tokens`, the end token or a full context. Each token that is
        yielded has been appended, so a full sequence ends one token beyond its context.

        `draft` is as for `Engine.generate`.
        """
        generation = Generation(
            self._model,
            self._context,
            self._speculator,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop_at_eos=stop_at_eos,
            draft=draft,
        )
        with self._slots.turn():
            require(self._history.ids, "The sequence is empty. Append a prompt first.")
            self._require_room(len(self._history.ids))
            return generation.run(self._slots, [self._history], self._calls.begin())

    def chat(
        self,
        text: str | Messages,
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        draft: Draft = None,
    ) -> Iterator[Token]:
        """Add the user's message, or a list of messages, and generate the reply. If the caller
        stops early, the reply is what was yielded until then."""
        generation = Generation(
            self._model,
            self._context,
            self._speculator,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            draft=draft,
        )
        history = self._history
        with self._slots.turn():
            turn = self._conversation.next_turn(history.ids, text)
            self._require_room(len(turn.ids))
            prompt_ids(self._model, turn.ids, self._context)  # a tokenizer can outgrow its model
            require_latest = self._calls.begin()
            self._slots.truncate(history, turn.kept)
            history.extend(turn.ids[turn.kept :])
            self._conversation.turns.append(turn)
            return generation.run(self._slots, [history], require_latest)

    def __repr__(self) -> str:
        length = len(self._history.ids)
        return f"<Sequence of {self._model.spec.name}: {length:,} of {self._context:,} tokens>"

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
