"""From token ids back to text, one token at a time."""

import codecs
import functools
import re
from collections.abc import Container, Sequence
from itertools import islice

from cflow.text.prompts import framing_ids
from cflow.weights.model import Model

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's
_SILENT_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
# A byte-level vocabulary writes a visible byte as itself, and the others as letters from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class TextStream:
    """The text that each token adds to a prompt. A character that spans several tokens comes out
    with its last one, bytes that are no character come out as U+FFFD.

    The tokens that start, end or pad a text come out as "". Other special tokens come out by name,
    because they are a part of the reply: models mark their reasoning and their tool calls so.

    Tokens are turned into bytes here, because the tokenizer's own stream works on text: it cannot
    tell half a character from a broken one, and one stray byte spoils the characters beside it.
    """

    def __init__(self, model: Model, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous: list[int] = []  # the latest token that had text, if there was one
        self._finishes_prompt = False
        self._silent: set[int] = set()
        if tokenizer is None:
            return
        self._added = tokenizer.get_added_tokens_decoder()
        decoder = tokenizer.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["aĠ"]) == "a "
        self._has_byte_tokens = decoder is not None and decoder.decode(["<0x41>"]) == "A"
        names = [model.card.special_tokens.get(role) for role in _SILENT_ROLES]
        names.append(getattr(tokenizer.model, "unk_token", None))
        before, after = framing_ids(model)
        self._silent = {
            token
            for token, added in self._added.items()
            if added.special
            and (added.content in names or token in (*before, *after, *model.card.eos_ids))
        }
        shown = (token for token in reversed(prompt) if token not in self._silent)
        for token in reversed(list(islice(shown, 4))):  # a character has at most four bytes
            self.text_of(token)
        self._finishes_prompt = self.in_mid_character

    @property
    def in_mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def text_of(self, token: int) -> str:
        text = self._utf8.decode(self._bytes_of(token))
        if text and self._finishes_prompt:
            self._finishes_prompt = False
            return text.removeprefix("\ufffd")  # the half character that stayed so is the prompt's
        return text

    def silent_ids(self, names: Container[str]) -> list[int]:
        """The ids of the tokens with these names that come out as ""."""
        return [token for token in self._silent if self._added[token].content in names]

    def _bytes_of(self, token: int) -> bytes:
        if self._tokenizer is None or token in self._silent:
            return b""
        name: str | None = self._tokenizer.id_to_token(token)
        if name is None:  # a model often has more rows than its tokenizer has tokens
            return b""
        if self._is_byte_level:
            return name.encode() if token in self._added else _byte_level_bytes(name)
        previous, self._previous = self._previous, [token]
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        # Whether a word gets its space depends on whether anything came before it.
        text: str = self._tokenizer.decode([*previous, token], skip_special_tokens=False)
        return text[len(self._tokenizer.decode(previous, skip_special_tokens=False)) :].encode()


@functools.lru_cache(maxsize=4096)
def _byte_level_bytes(name: str) -> bytes:
    if not _BYTE_OF_LETTER.keys() >= set(name):
        return name.encode()
    return bytes(_BYTE_OF_LETTER[letter] for letter in name)
