"""Perplexity: how well a model predicts a text, measured through the engine.

loss[t]    = -ln p(token t | the tokens before it), in nats
perplexity = exp(mean(loss))
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from cflow.errors import check_callback, require
from cflow.measure.estimate import (
    LARGEST_EXPONENT,
    MOST_BATCHES,
    Ratio,
    batches_of,
    mean_of,
    ratio_from_log,
)
from cflow.measure.windows import (
    TOO_SHORT,
    Tally,
    cut_documents,
    engine_for,
    read_windows,
    tokens_in,
    window_length,
)
from cflow.runtime.probabilities import log_probability
from cflow.text.corpus import Text
from cflow.weights.model import Model
from cflow.weights.sources import Progress


class ScoredDocument(NamedTuple):
    """The tokens of one document that were scored, and the loss of each."""

    ids: Sequence[int]
    losses: Sequence[float]


@dataclass(frozen=True)
class Perplexity:
    """A model's measured score on a text.

    Bits per byte can be compared between tokenizers; perplexity cannot.
    """

    perplexity: float
    bits_per_byte: float
    tokens: int
    origin: str
    documents: tuple[ScoredDocument, ...] = field(compare=False)

    @classmethod
    def of(cls, documents: Sequence[ScoredDocument], text_bytes: float, origin: str) -> Self:
        losses = array("d", chain.from_iterable(document.losses for document in documents))
        bits = math.fsum(losses) / math.log(2)
        return cls(perplexity_of(losses), bits / text_bytes, len(losses), origin, tuple(documents))

    def is_comparable(self, other: "Perplexity") -> bool:
        """Whether both scored the same text, cut into the same tokens."""
        return [one.ids for one in self.documents] == [one.ids for one in other.documents]

    def over(self, other: "Perplexity") -> Ratio:
        """This perplexity divided by another of the same tokens, with a 95% interval.

        Documents differ far more than two similar models do, so only each token's extra loss
        counts. Its mean is the logarithm of the ratio. The tokens of a document are alike, so the
        samples are whole documents, or batches of tokens where there are too few documents.

        The interval says how much the ratio could change on more text of the same kind. It says
        nothing of another kind of text, or of another training run.
        """
        require(
            isinstance(other, Perplexity),
            f"over takes what cflow.perplexity gives, not {type(other).__name__}.",
        )
        require(
            self.is_comparable(other),
            "The two models scored different tokens, so their perplexities cannot be compared. "
            "Give both the same text and max_tokens, or compare their bits_per_byte.",
        )
        pairs = zip(self.documents, other.documents, strict=True)
        extra = [np.subtract(ours.losses, theirs.losses) for ours, theirs in pairs]
        if len(extra) < MOST_BATCHES:
            extra = batches_of(np.concatenate(extra))
        return ratio_from_log(mean_of(extra))

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "documents"}

    def __repr__(self) -> str:
        return (
            f"Perplexity {self.perplexity:,.3f}, {self.bits_per_byte:.4f} bits per byte "
            f"(measured on {self.tokens:,} tokens; weights {self.origin})"
        )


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
    check_callback("progress", progress)
    context = window_length(context, model)
    documents = list(cut_documents(model, text, context, max_tokens, count_bytes=True))
    require(documents, TOO_SHORT)
    windows = [window for document in documents for window in document.windows]
    tally, scored = Tally(tokens_in(windows), progress), []
    with engine_for(model, windows, engine_options) as engine:
        for document in documents:
            ids, losses = array("i"), array("d")
            for logits, token in read_windows(engine, document.windows, tally):
                ids.append(token)
                losses.append(-log_probability(logits, token))
            scored.append(ScoredDocument(ids, losses))
    return Perplexity.of(scored, sum(document.text_bytes for document in documents), model.origin)


def perplexity_of(losses: Sequence[float]) -> float:
    return math.exp(min(math.fsum(losses) / len(losses), LARGEST_EXPONENT))
