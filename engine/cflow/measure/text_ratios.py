"""One model's perplexity over another's, with a confidence interval over the text.

Documents differ far more than two similar models do, so both models score the same documents, and
only each document's difference counts. The interval says how much the ratio could change on other
documents of the same kind. It says nothing of another kind of text, or of another training run.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from cflow.errors import require
from cflow.measure.estimate import student_quantile
from cflow.measure.quality import perplexity_of, scored_windows, window_losses
from cflow.measure.ratios import Ratio
from cflow.text.corpus import Text, documents_of
from cflow.weights.model import Model


class DocumentLoss(NamedTuple):
    nats: float  # the sum of -ln p(token) over the document
    tokens: int  # that were scored


def document_losses(
    model: Model, text: Text, *, context: int, **options: Any
) -> list[DocumentLoss]:
    """The loss of each document, in order. The options are those of `window_losses`."""
    documents = documents_of(text)
    windows = iter(window_losses(model, documents, context=context, **options))
    losses = []
    for document in documents:
        count = sum(1 for _ in scored_windows(model, [document], context, None))
        if own := list(islice(windows, count)):
            losses.append(DocumentLoss(sum(w.nats for w in own), sum(w.tokens for w in own)))
        elif count:  # max_tokens was reached
            break
    return losses


def overall_perplexity(losses: Sequence[DocumentLoss]) -> float:
    return perplexity_of(sum(loss.nats for loss in losses), sum(loss.tokens for loss in losses))


def perplexity_ratio(above: Sequence[DocumentLoss], below: Sequence[DocumentLoss]) -> Ratio:
    """The logarithm of the ratio is the extra loss for each token. Its 95% interval is Student's,
    from how far each document's extra loss lies from what its length would predict."""
    tokens = [loss.tokens for loss in above]
    require(
        tokens == [loss.tokens for loss in below],
        "The two models scored different tokens, so their perplexities cannot be compared.",
    )
    require(len(tokens) > 1, "An interval needs at least two documents. Give more text.")
    extra = np.array([a.nats - b.nats for a, b in zip(above, below, strict=True)])
    centre = float(extra.sum()) / sum(tokens)
    residuals = extra - centre * np.array(tokens)
    standard_error = float(residuals.std(ddof=1)) * math.sqrt(len(tokens)) / sum(tokens)
    margin = student_quantile(len(tokens) - 1) * standard_error
    return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))
