"""How well a model predicts a text, measured through the engine."""

import math
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from cflow.errors import check_callback, check_int, require
from cflow.quants.formats import Floats
from cflow.runtime.engine import Engine, engine_with
from cflow.runtime.step_size import PROMPT_TOKENS
from cflow.text.corpus import Text, documents_of
from cflow.text.prompts import document_ids, framing_ids, prompt_ids
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress

Windows = list[tuple[list[int], float]]  # each window's ids, and its share of the text's bytes
DEFAULT_WINDOW = 1024  # tokens
DAMAGED = "The logits are NaN or infinite: the weights are damaged."


@dataclass(frozen=True)
class Perplexity:
    """Measured. Bits per byte can be compared between tokenizers; perplexity cannot."""

    perplexity: float
    bits_per_byte: float
    tokens: int
    origin: str

    def __repr__(self) -> str:
        return (
            f"Perplexity {self.perplexity:,.3f}, {self.bits_per_byte:.4f} bits per byte "
            f"(measured on {self.tokens:,} tokens; weights {self.origin})"
        )


class WindowLoss(NamedTuple):
    nats: float  # the sum of -ln p(token) over the window
    tokens: int  # that were scored
    text_bytes: float  # the window's share of its document


def scored_windows(
    model: Model, text: Text, context: int, max_tokens: int | None, *, count_bytes: bool = True
) -> Iterator[tuple[list[int], float]]:
    """(ids, bytes of text) for windows that each start an empty context. All but a window's first
    id are scored, so a document is put after the token that starts or ends one. If the model has
    a start token, later windows begin with it too, as in llama.cpp: many models fail without it.

    Without `count_bytes` the bytes are 0, and nothing beyond `max_tokens` has to be tokenised.
    """
    check_model(model)
    documents = documents_of(text)
    start_ids = framing_ids(model)[0][:1]
    left = sys.maxsize if max_tokens is None else check_int("max_tokens", max_tokens, 1)
    for document in filter(None, documents):
        needed = None if count_bytes else min(left + 1, sys.maxsize)
        ids = array("i", islice(document_ids(model, document), needed))
        text_bytes = len(document.encode()) if count_bytes else 0
        for start in range(0, len(ids) - 1, context):
            window = prompt_ids(model, ids[start : start + min(context, left) + 1], context + 1)
            window[: len(start_ids)] = start_ids  # in place of a token that is scored already
            yield window, text_bytes * (len(window) - 1) / (len(ids) - 1)
            left -= len(window) - 1
            if not left:
                return


def window_length(context: int | None, *models: Model) -> int:
    """The caller's choice, or else a length for which all these models were trained."""
    if context is not None:
        return check_int("context", context, 1)
    for model in models:
        check_model(model)
    return min(model.spec.context_within(DEFAULT_WINDOW) for model in models)


def windows_to_score(
    model: Model, text: Text, context: int | None, max_tokens: int | None
) -> Windows:
    windows = list(scored_windows(model, text, window_length(context, model), max_tokens))
    require(windows, "The text is too short to score. Give at least two tokens.")
    return windows


def window_logits(engine: Engine, ids: list[int]) -> Iterator[tuple[Floats, list[int]]]:
    """Logits [position, vocab] for a few positions at a time, with the token that follows each."""
    sequence, inputs = engine.sequence(), ids[:-1]
    for start in range(0, len(inputs), PROMPT_TOKENS):
        logits = sequence.append(inputs[start : start + PROMPT_TOKENS], all_logits=True)
        yield logits, ids[start + 1 : start + 1 + len(logits)]


def perplexity_of(nats: float, tokens: int) -> float:
    return math.exp(min(nats / tokens, 700))  # a float overflows soon after


def window_losses(
    model: Model,
    text: Text,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Progress | None = None,
    **engine_options: Any,
) -> list[WindowLoss]:
    """The loss of each window, in order. Models that share a tokenizer get the same windows, so
    their losses can be compared in pairs."""
    check_callback("progress", progress)
    context = window_length(context, model)
    windows = windows_to_score(model, text, context, max_tokens)
    tokens = sum(len(ids) - 1 for ids, _ in windows)
    done = 0
    losses = []
    with engine_with(model, engine_options | {"context": context}) as engine:
        for ids, text_bytes in windows:
            nats = 0.0
            for logits, targets in window_logits(engine, ids):
                shifted = logits - logits.max(axis=1, keepdims=True)
                right = shifted[np.arange(len(shifted)), targets]
                nats += float((np.log(np.exp(shifted).sum(axis=1)) - right).sum())
                done = done + len(shifted)
                if progress:
                    progress(done, tokens)
            require(math.isfinite(nats), DAMAGED)
            losses.append(WindowLoss(nats, len(ids) - 1, text_bytes))
    return losses


def perplexity(
    model: Model,
    text: Text,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Progress | None = None,
    **engine_options: Any,
) -> Perplexity:
    """Score a corpus file, a bundled text or a list of strings. Each document starts an empty
    context, and so does each window of `context` tokens: 1,024, or the model's trained length if
    that is less."""
    losses = window_losses(
        model, text, context=context, max_tokens=max_tokens, progress=progress, **engine_options
    )
    nats, tokens, text_bytes = map(sum, zip(*losses, strict=True))
    return Perplexity(
        perplexity_of(nats, tokens), nats / math.log(2) / text_bytes, tokens, model.origin
    )
