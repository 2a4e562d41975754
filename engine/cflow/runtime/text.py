"""From a prompt to checked token ids, and from ids back to text as it streams."""

import datetime
import json
from collections.abc import Sequence
from numbers import Integral
from typing import NoReturn

from cflow.errors import CflowError, require
from cflow.weights.model import Model

Prompt = str | Sequence[int]


def prompt_ids(model: Model, prompt: Prompt, context: int, *, chat: bool = False) -> list[int]:
    ids = encode(model, prompt, chat=chat) if isinstance(prompt, str) else _as_ids(prompt)
    require(ids, "The prompt is empty. Give at least one token.")
    require(isinstance(prompt, str) or not chat, "chat=True needs a prompt of text, not ids.")
    require(
        len(ids) <= context,
        f"The prompt is too long: it has {len(ids):,} tokens, and the context holds {context:,}. "
        "Shorten it, or give the Engine a larger context.",
    )
    vocab_size = model.spec.vocab_size
    for token in (min(ids), max(ids)):
        require(
            0 <= token < vocab_size,
            f"The token id {token} is out of range: this model's ids go from 0 to "
            f"{vocab_size - 1}.",
        )
    return ids


def encode(model: Model, text: str, *, chat: bool = False) -> list[int]:
    if model.tokenizer is None:
        raise CflowError(f"{model.spec.name} has no tokenizer. Give token ids instead of text.")
    if not text:
        return []
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CflowError("The text is not valid Unicode. Check its encoding.") from None
    if chat:  # the template writes its own special tokens
        return list(model.tokenizer.encode(_chat_text(model, text), add_special_tokens=False).ids)
    start = [] if model.card.start_id is None else [model.card.start_id]
    return start + model.tokenizer.encode(text).ids


def _as_ids(prompt: Sequence[int]) -> list[int]:
    values = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(values, list | tuple | range) and all(
        isinstance(value, Integral) and not isinstance(value, bool) for value in values
    ):
        return [int(value) for value in values]
    raise CflowError(
        f"A prompt must be text or a flat list of whole token ids, not {prompt!r:.60}."
    )


def _chat_text(model: Model, message: str) -> str:
    """A template comes from a file, so it is rendered in Jinja's sandbox, as transformers does."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    template = model.card.chat_template
    if not template:
        raise CflowError(f"{model.spec.name} has no chat template. Leave chat off.")

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **options)
    try:
        return sandbox.from_string(template).render(
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            raise_exception=refuse,
            strftime_now=datetime.datetime.now().strftime,
            **model.card.special_tokens,
        )
    except Exception as error:  # a template can raise anything
        raise CflowError(f"The chat template of {model.spec.name} failed: {error}.") from error


class TextStream:
    """Each token's text. A character that spans several tokens comes out with its last one."""

    def __init__(self, model: Model, prompt: list[int]) -> None:
        self._tokenizer = model.tokenizer
        if self._tokenizer is not None:
            self._restart(prompt[-8:])  # whether a word gets its space depends on what came before

    def text_of(self, token: int) -> str:
        if self._tokenizer is None:
            return ""
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:  # a stray byte can change text that is already out; the library refuses
            self._restart([])
            return "\ufffd"

    def _restart(self, ids: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        self._stream = DecodeStream(ids=ids, skip_special_tokens=True)
