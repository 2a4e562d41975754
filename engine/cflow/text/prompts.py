"""From a prompt to checked token ids.

A tokenizer takes about 200 bytes of memory for each character, so no long text goes to it whole.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from numbers import Integral
from typing import TYPE_CHECKING, Any

from cflow.errors import CflowError, brief, require
from cflow.text.corpus import check_unicode, pieces, require_memory_to_tokenise
from cflow.weights.model import Model

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Prompt = str | Sequence[int]
Message = dict[str, str]  # its "role" and its "content"
Messages = Sequence[Mapping[str, str]]
OVERLAP = 256  # cutting a text changes no token that is this many characters or tokens away
_FIRST_TRY_CHARACTERS = 16_384


def prompt_ids(
    model: Model,
    prompt: Prompt | Messages,
    context: int,
    *,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
) -> list[int]:
    """Ids that the model has, and that fit a context of `context` tokens."""
    if chat:  # the template writes its own special tokens
        ids = piece_ids(model, chat_text(model, as_messages(prompt), template_options), context)
    elif isinstance(prompt, str):
        ids = encode(model, prompt, context)
    else:
        ids = _as_ids(prompt, context)
    require(ids, "The prompt is empty. Give at least one token.")
    if len(ids) > context:
        raise _too_long(f"{len(ids):,}", context)
    vocab_size = model.spec.vocab_size
    for token in (min(ids), max(ids)):
        require(
            0 <= token < vocab_size,
            f"The token id {brief(token)} is out of range: this model's ids go from 0 to "
            f"{vocab_size - 1}.",
        )
    return ids


def encode(model: Model, text: str, context: int) -> list[int]:
    """The ids of a whole text, with the special tokens that the model expects around one."""
    ids = piece_ids(model, text, context)
    if not text:
        return []
    before, after = framing_ids(model)
    return _missing_start(before, ids) + ids + after


def framing_ids(model: Model) -> tuple[list[int], list[int]]:
    """The special tokens before any text, and those after it. A start token may be asked for by
    the card, by the tokenizer's post-processor, or by both."""
    start = [] if model.card.start_id is None else [model.card.start_id]
    if model.tokenizer is None:
        return start, []
    sample = model.tokenizer.encode("a")
    leading = len(list(takewhile(bool, sample.special_tokens_mask)))
    trailing = sum(sample.special_tokens_mask) - leading
    before, after = sample.ids[:leading], sample.ids[len(sample.ids) - trailing :]
    return _missing_start(start, before) + before, after


def _missing_start(start: list[int], ids: list[int]) -> list[int]:
    """What must go before `ids` for them to begin with `start`, which the user may have typed."""
    return [] if ids[: len(start)] == start else start


def piece_ids(model: Model, text: str, context: int) -> list[int]:
    """The ids of a text as it stands, with no start token.

    Ever longer beginnings of it are tried, to refuse it as soon as one overflows the context.
    """
    tokenizer = _tokenizer_of(model)
    check_unicode(text)
    length = _FIRST_TRY_CHARACTERS
    while True:
        require_memory_to_tokenise(min(length, len(text)))
        ids: list[int] = tokenizer.encode(text[:length], add_special_tokens=False).ids
        if length >= len(text):
            return ids
        if len(ids) > context + OVERLAP:
            raise _too_long(f"over {len(ids) - OVERLAP:,}", context)
        length *= 2


def continuation_ids(model: Model, text: str, context: int) -> list[int]:
    """The ids of a text that follows another. SentencePiece puts a space before whatever starts a
    text, so this one is tokenised after a lead-in, unless the two would merge into one token."""
    for lead_in in ("\n", "."):
        lead, ids = piece_ids(model, lead_in, context), piece_ids(model, lead_in + text, context)
        if ids[: len(lead)] == lead:
            return ids[len(lead) :]
    return piece_ids(model, text, context)


def as_messages(prompt: object) -> list[Message]:
    """A chat's prompt as a list of messages. A text is one message from the user."""
    if isinstance(prompt, str):
        require(prompt, "The prompt is empty. Give at least one token.")
        return [{"role": "user", "content": prompt}]
    messages = prompt if isinstance(prompt, list | tuple) else ()
    require(
        messages and all(map(_is_message, messages)),
        "A chat needs a prompt of text, not ids, or a list of messages such as "
        '[{"role": "user", "content": "Hi"}].',
    )
    return [dict(message) for message in messages]


def _is_message(value: object) -> bool:
    keys = "role", "content"
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in keys)


def document_ids(model: Model, document: str) -> Iterator[int]:
    """The ids of a text of any length, tokenised a piece at a time as they are asked for.

    They begin with the token that starts a document, or else with the one that ends the previous.
    """
    tokenizer = _tokenizer_of(model)
    check_unicode(document)
    before, after = framing_ids(model)

    def plain_ids(text: str) -> list[int]:
        require_memory_to_tokenise(len(text))
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    start = before if before or after else list(model.card.eos_ids[:1])
    yield from _missing_start(start, plain_ids(document[:OVERLAP]))
    # Some tokenizers treat the start of a text specially. So each piece is tokenised after the end
    # of the text before it (the lead-in), whose own tokens are then dropped.
    lead_in, pending = "", ""
    for piece in pieces(document):
        tail = pending[-OVERLAP:]
        tail_ids = plain_ids(tail)
        if tail and plain_ids(tail + piece[:OVERLAP])[: len(tail_ids)] == tail_ids:
            # No token spans the cut between `pending` and `piece`.
            yield from plain_ids(lead_in + pending)[len(plain_ids(lead_in)) :]
            lead_in, pending = tail, ""
        pending += piece
    yield from plain_ids(lead_in + pending)[len(plain_ids(lead_in)) :]
    yield from after


def _tokenizer_of(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise model.no_tokenizer_error("Give token ids instead of text.")
    return model.tokenizer


def _as_ids(prompt: Sequence[int] | Messages, context: int) -> list[int]:
    if isinstance(prompt, list | tuple | range | array) or getattr(prompt, "ndim", 0) == 1:
        if len(prompt[: context + 1]) > context:  # sliced first, since a range can be any size
            raise _too_long(f"over {context:,}", context)
        values: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if all(isinstance(value, Integral) and not isinstance(value, bool) for value in values):
            return [int(value) for value in values]
        require(not _is_message(values[0]), "Messages need chat=True, or a sequence's chat().")
    raise CflowError(
        f"A prompt must be text or a flat list of whole token ids, not {brief(prompt)}."
    )


def _too_long(tokens: str, context: int) -> CflowError:
    return CflowError(
        f"The prompt is too long: it has {tokens} tokens, and the context holds {context:,}. "
        "Shorten it, or give the Engine a larger context."
    )


def chat_text(
    model: Model, messages: list[Message], template_options: Mapping[str, Any] | None = None
) -> str:
    from cflow.text.chat_template import render  # Jinja is slow to import

    template = model.card.chat_template
    if not template:
        raise CflowError(f"{model.spec.name} has no chat template. Leave chat off.")
    try:
        return render(template, messages, {**model.card.special_tokens, **(template_options or {})})
    except Exception as error:  # a template can raise anything
        raise CflowError(f"The chat template of {model.spec.name} failed: {error}.") from error
