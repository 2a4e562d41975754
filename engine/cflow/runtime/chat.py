"""A conversation: from its messages to ids that begin with the ids that the sequence has already.

Each turn renders the whole conversation with the model's template. But a model may spell its reply
with other tokens ("Hel", "lo") than the tokenizer picks for that text ("Hello"), and from there on
the KV cache would be of no use. So wherever the text is unchanged, the model's own ids are kept.
"""

from dataclasses import dataclass

from cflow.errors import require
from cflow.runtime.stream import TextStream
from cflow.runtime.text import Message, Messages, as_messages, chat_text, piece_ids
from cflow.weights.model import Model


@dataclass(frozen=True)
class Turn:
    """The conversation up to where a reply begins."""

    messages: list[Message]
    text: str  # as the template renders them
    tokenised: list[int]  # the tokenizer's ids for that text
    ids: list[int]  # the same text, with the earlier replies in the model's own ids
    kept: int  # how many of those the sequence had before this turn


class Conversation:
    """The latest reply is not stored: it is whatever the sequence holds after the latest turn."""

    def __init__(self, model: Model, context: int) -> None:
        self._model, self._context = model, context
        self.turns: list[Turn] = []
        self._cut: Turn | None = None  # a turn of which `truncate` left only a part

    def messages(self, ids: list[int]) -> list[Message]:
        if not self.turns:
            return []
        pieces, _ = self._reply(ids)
        reply = {"role": "assistant", "content": "".join(pieces)}
        return [dict(message) for message in (*self.turns[-1].messages, reply)]

    def next_turn(self, ids: list[int], said: str | Messages) -> Turn:
        """The turn that follows `ids`. Nothing changes until it is added to `turns`."""
        self._require_whole_turns(ids)
        messages = self.messages(ids) + as_messages(said)
        text = chat_text(self._model, messages)
        new = tokenised = piece_ids(self._model, text, self._context)
        for theirs, ours in self._spellings(ids):
            if tokenised[: len(theirs)] == theirs:
                new = ours + tokenised[len(theirs) :]
                break
        return Turn(messages, text, tokenised, new, common_prefix(ids, new))

    def truncate(self, length: int) -> None:
        while self.turns and len(self.turns[-1].ids) > length:
            self._cut = self.turns.pop()
        if self._cut and length <= self._cut.kept:
            self._cut = None

    def _require_whole_turns(self, ids: list[int]) -> None:
        start = self.turns[-1].ids if self.turns else []
        is_chat = ids[: len(start)] == start if self.turns else not ids
        require(
            is_chat and not self._cut,
            "This sequence holds text that is not a chat, or was truncated in the middle of a "
            "message. Truncate it to the end of a reply or to 0, or start a new sequence.",
        )

    def _reply(self, ids: list[int]) -> tuple[list[str], int]:
        """The text of each token of the latest reply, and how many of those tokens to keep: up to
        the last one that has text and does not end in mid-character."""
        prompt = self.turns[-1].ids
        stream = TextStream(self._model, prompt)
        pieces, whole = [], 0
        for token in ids[len(prompt) :]:
            pieces.append(stream.text_of(token))
            if pieces[-1] and not stream.in_mid_character:
                whole = len(pieces)
        return pieces, whole

    def _spellings(self, ids: list[int]) -> list[tuple[list[int], list[int]]]:
        """Beginnings of the conversation, the longest first, as (the tokenizer's ids, ours).

        The shorter ones serve templates that rewrite a reply, for example by trimming its spaces.
        """
        if not self.turns:
            return []
        latest, (pieces, whole) = self.turns[-1], self._reply(ids)
        theirs = piece_ids(self._model, latest.text + "".join(pieces[:whole]), self._context)
        ours = ids[: len(latest.ids) + whole]
        return [(theirs, ours), *((turn.tokenised, turn.ids) for turn in reversed(self.turns))]


def common_prefix(a: list[int], b: list[int]) -> int:
    shorter = min(len(a), len(b))
    return next((n for n in range(shorter) if a[n] != b[n]), shorter)
