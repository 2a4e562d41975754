"""A conversation: from its messages to ids that begin with the ids that the sequence has already.

Each turn renders the whole conversation with the model's template. But a model may spell its reply
with other tokens ("Hel", "lo") than the tokenizer picks for that text ("Hello"), and from there on
the KV cache would be of no use. So wherever the text is unchanged, the model's own ids are kept,
and only what follows is tokenised.
"""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cflow.errors import require
from cflow.text.prompts import OVERLAP, Message, Messages, as_messages, chat_text, piece_ids
from cflow.text.stream import TextStream
from cflow.weights.model import Model

_LONGEST_TOKEN = 32  # characters, but for a rare few


@dataclass(frozen=True, eq=False)
class Anchor:
    """A place where the text and the ids agree: so many tokens spell so many characters."""

    characters: int
    tokens: int


@dataclass(frozen=True)
class Turn:
    """Where a reply begins."""

    messages: int  # how many come before it
    start: Anchor
    kept: int  # how many of the ids before it the sequence had before this turn


@dataclass(frozen=True)
class ChatPrompt:
    """The whole conversation up to where a reply begins. Only the latest is stored."""

    messages: list[Message]
    text: str  # as the template renders them
    ids: list[int]  # that text, with the earlier replies in the model's own ids
    anchors: list[Anchor]  # in order, from the text's beginning to its end
    kept: int  # how many of the ids the sequence had before


class Conversation:
    """The turns of one sequence's chat. The latest reply is not stored: it is whatever the sequence
    holds after the latest turn."""

    def __init__(self, model: Model, context: int) -> None:
        self._model, self._context = model, context
        self._latest = ChatPrompt([], "", [], [Anchor(0, 0)], 0)
        self._turns: list[Turn] = []
        self._cut: Turn | None = None  # a turn of which `truncate` left only a part
        self.trimmed: dict[int, str] = {}  # position -> its text, if a stop string cut that short

    @property
    def has_turns(self) -> bool:
        return bool(self._turns)

    def messages(self, ids: list[int]) -> list[Message]:
        return [dict(message) for message in self._so_far(ids)[0]]

    def next_prompt(
        self, ids: list[int], said: str | Messages, template_options: Mapping[str, Any] | None
    ) -> ChatPrompt:
        """The turn that follows `ids`. Nothing changes until it is given to `add`."""
        self._require_whole_turns(ids)
        messages, old_text, anchors = self._so_far(ids)
        messages += as_messages(said)
        text = chat_text(self._model, messages, template_options)

        # A template may rewrite what came before, for example to leave out old reasoning.
        del anchors[bisect(anchors, False, key=lambda a: not _agree(old_text, text, a)) :]
        while (tail := self._ids_after(anchors[-1], text)) is None:
            anchors.pop()
        last, new = anchors[-1], ids[: anchors[-1].tokens] + tail
        kept = last.tokens + common_prefix(ids[last.tokens :], tail)
        anchors += self._anchors_before_change(last, old_text, text, tail)
        return ChatPrompt(messages, text, new, [*anchors, Anchor(len(text), len(new))], kept)

    def add(self, prompt: ChatPrompt) -> None:
        self._latest = prompt
        self._turns.append(Turn(len(prompt.messages), prompt.anchors[-1], prompt.kept))
        self.trimmed.clear()

    def truncate(self, length: int) -> None:
        while self._turns and self._turns[-1].start.tokens > length:
            self._cut = self._turns.pop()
        if self._cut and length <= self._cut.kept:
            self._cut = None
        for position in [position for position in self.trimmed if position >= length]:
            del self.trimmed[position]

    def _require_whole_turns(self, ids: list[int]) -> None:
        is_chat = not ids
        if self._turns:  # a later turn may have rewritten this one, before it was taken back
            is_chat = self._turns[-1].start in self._latest.anchors
        require(
            is_chat and not self._cut,
            "This sequence holds text that is not a chat, or was truncated in the middle of a "
            "message. Truncate it to the end of a reply or to 0, or start a new sequence.",
        )

    def _so_far(self, ids: list[int]) -> tuple[list[Message], str, list[Anchor]]:
        """The messages, the text and the anchors, with the latest reply as `ids` have it."""
        if not self._turns:
            return [], "", [Anchor(0, 0)]
        turn, latest = self._turns[-1], self._latest
        start = end = turn.start
        stream = TextStream(self._model, ids[: start.tokens])
        reply, is_spelt_out = "", True
        for position in range(start.tokens, len(ids)):
            piece = stream.text_of(ids[position])
            reply += self.trimmed.get(position, piece)
            is_spelt_out &= position not in self.trimmed
            if piece and is_spelt_out and not stream.in_mid_character:
                end = Anchor(start.characters + len(reply), position + 1)
        anchors = [anchor for anchor in latest.anchors if anchor.tokens <= start.tokens]
        return (
            [*latest.messages[: turn.messages], {"role": "assistant", "content": reply}],
            latest.text[: start.characters] + reply,
            anchors if end is start else [*anchors, end],
        )

    def _ids_after(self, anchor: Anchor, text: str) -> list[int] | None:
        """The ids of the text that follows `anchor`, or None if a token would span it."""
        # Some tokenizers treat the start of a text specially, so a lead-in is tokenised too.
        first = max(anchor.characters - OVERLAP, 0)
        lead_in = piece_ids(self._model, text[first : anchor.characters], self._context)
        ids = piece_ids(self._model, text[first:], self._context + len(lead_in))
        return ids[len(lead_in) :] if ids[: len(lead_in)] == lead_in else None

    def _anchors_before_change(
        self, last: Anchor, old_text: str, text: str, tail: list[int]
    ) -> list[Anchor]:
        """An anchor just before the first character that changed, if there is room for one.

        Some templates change the end of every prompt in the next turn. Without this anchor, each
        of their turns would be tokenised from the conversation's beginning.
        """
        start = last.characters
        change = start + common_prefix(old_text[start:], text[start:])
        for end in range(change, max(start, change - _LONGEST_TOKEN), -1):
            ids = self._ids_after(last, text[:end])
            if ids and ids == tail[: len(ids)]:
                return [Anchor(end, last.tokens + len(ids))]
        return []


def _agree(old_text: str, text: str, anchor: Anchor) -> bool:
    return text.startswith(old_text[: anchor.characters])


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    shorter = min(len(a), len(b))
    return next((n for n in range(shorter) if a[n] != b[n]), shorter)
