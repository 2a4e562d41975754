"""A point's quality against the unchanged model, and which points have the same quality."""

from collections.abc import Sequence

from cflow.measure.divergence import side_by_side
from cflow.measure.windows import window_length, windows_to_score
from cflow.runtime.options import OPTIONS
from cflow.studies.sweep_grid import Point, key_of, only
from cflow.studies.sweep_timing import host_lock
from cflow.text.corpus import Text
from cflow.weights.model import Model
from cflow.weights.tiles import ROW_MAJOR

QUALITY_COLUMNS: Sequence[str] = (
    "kl",
    "kl_low",
    "kl_high",
    "same_argmax",
    "perplexity",
    "reference_perplexity",
    "scored_tokens",
)
_PLACEMENT = ("threads", "storage", "stream")  # a model that is larger than RAM needs these


def quality_key(point: Point) -> str:
    """Points with the same key have the same logits, so only one of them has to be scored."""
    settings = {key: v for key, v in point.items() if key not in OPTIONS and key != "tokens"}
    return key_of(settings | only(point, ["context"]) | _options_that_round(point))


def score(model: Model, reference: Model, text: Text, point: Point) -> Point:
    """The reference is never rounded by an option, so that the row shows what the option costs."""
    context = window_length(point.get("context"), model, reference)
    windows = windows_to_score(reference, text, context, point.get("max_tokens"))
    placement = only(point, _PLACEMENT)
    with host_lock():  # it would disturb another point's timing
        result = side_by_side(
            model, placement | _options_that_round(point), reference, placement, windows
        )
    figures = (
        *(result.kl, result.low, result.high, result.same_argmax),
        *(result.perplexity, result.reference_perplexity, result.tokens),
    )
    return dict(zip(QUALITY_COLUMNS, figures, strict=True))


def _options_that_round(point: Point) -> Point:
    """The only engine options that change a logit."""
    row_major = ["tile"] if point.get("tile") == ROW_MAJOR else []
    return only(point, ["activations", "kv_cache", *row_major])
