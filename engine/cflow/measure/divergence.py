"""How far a changed model's predictions are from the original's, measured through the engine.

At each position the reference gives probabilities p to the next token, and the model gives q.
Their Kullback-Leibler (KL) divergence is sum(p * ln(p / q)), in nats. It is 0 only if they agree.
It looks at the whole vocabulary, so it needs far less text than a difference of perplexities does.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cflow.errors import check_callback, require
from cflow.host.limits import require_memory
from cflow.measure.estimate import Estimate, mean_with_interval
from cflow.measure.perplexity import perplexity_of
from cflow.measure.windows import (
    Position,
    Tally,
    Window,
    engine_for,
    read_windows,
    tokens_in,
    window_length,
    windows_to_score,
)
from cflow.runtime.engine import Engine
from cflow.runtime.probabilities import LogProbabilities, kl_divergence, log_softmax
from cflow.text.corpus import Text
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress

_KEPT_BYTES = 256 << 20  # of the reference's logits, while several models are compared with them


@dataclass(frozen=True)
class Divergence:
    """A model's measured distance from a reference. `kl` is the mean over tokens, in nats, and
    `low` to `high` is its 95% interval."""

    kl: float
    low: float
    high: float
    same_argmax: float  # the share of positions at which both find the same token most likely
    perplexity: float
    reference_perplexity: float
    tokens: int
    origin: str

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.kl, self.low, self.high)

    def __repr__(self) -> str:
        return (
            f"KL {self.kl:.3g} (95% interval {self.low:.3g} to {self.high:.3g}), the same most "
            f"likely token at {self.same_argmax:.1%}, perplexity {self.perplexity:,.2f} against "
            f"{self.reference_perplexity:,.2f} (measured on {self.tokens:,} tokens; weights "
            f"{self.origin})"
        )


def divergence(
    model: Model,
    reference: Model,
    text: Text,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Progress | None = None,
    **engine_options: Any,
) -> Divergence:
    """The mean KL divergence of `model` from `reference`, on a corpus such as "mixed".

    The two run side by side, with the same engine options, so only one step's logits are held.
    """
    check_callback("progress", progress)
    require_same_tokens(model, reference)
    context = window_length(context, reference, model)
    windows = windows_to_score(reference, text, context, max_tokens)
    return side_by_side(model, engine_options, reference, engine_options, windows, progress)


def side_by_side(
    model: Model,
    options: dict[str, Any],
    reference: Model,
    reference_options: dict[str, Any],
    windows: list[Window],
    progress: Progress | None = None,
) -> Divergence:
    """`divergence` for two models with the same tokens, each with engine options of its own."""
    tally = Tally(tokens_in(windows), progress)
    scores = _Scores()
    with (
        engine_for(reference, windows, reference_options, beside=model) as original,
        engine_for(model, windows, options) as changed,
    ):
        scores.add(read_windows(original, windows), read_windows(changed, windows, tally))
    return scores.summary(model)


def divergences(
    models: Sequence[Model],
    reference: Model,
    text: Text,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Progress | None = None,
    **engine_options: Any,
) -> list[Divergence]:
    """`divergence` for each model, with the reference computed only once.

    Its logits are kept for a few windows at a time, and every model is scored on those.
    """
    check_callback("progress", progress)
    for model in models:
        require_same_tokens(model, reference)
    context = window_length(context, reference, *models)
    windows = windows_to_score(reference, text, context, max_tokens)
    tally = Tally(tokens_in(windows) * len(models), progress)
    scores = [_Scores() for _ in models]
    token_bytes = 4 * reference.spec.vocab_size
    for group in _groups(windows, _KEPT_BYTES // token_bytes):
        kept_bytes = tokens_in(group) * token_bytes
        require_memory(kept_bytes, "Keeping a window's logits", "Give a smaller context.")
        with engine_for(reference, group, engine_options, kept_bytes=kept_bytes) as original:
            kept = list(read_windows(original, group))
        for model, own in zip(models, scores, strict=True):
            with engine_for(model, group, engine_options) as changed:
                own.add(kept, read_windows(changed, group, tally))
        del kept
    return [own.summary(model) for model, own in zip(models, scores, strict=True)]


def require_same_tokens(model: Model, reference: Model) -> None:
    """Refuse two models unless each id means the same token to both. Otherwise their
    probabilities cannot be compared."""
    check_model(model)
    check_model(reference)
    names = f"{model.spec.name} and the reference, {reference.spec.name},"
    remedy = "Compare a model with a changed copy of itself, or compare perplexity's bits_per_byte."
    sizes = model.spec.vocab_size, reference.spec.vocab_size
    require(
        sizes[0] == sizes[1],
        f"{names} have different vocabularies, of {sizes[0]:,} and {sizes[1]:,} tokens. {remedy}",
    )
    if model.tokenizer and reference.tokenizer and model.tokenizer is not reference.tokenizer:
        ours, theirs = (
            {number: token for token, number in tokenizer.get_vocab().items()}
            for tokenizer in (model.tokenizer, reference.tokenizer)
        )
        # A file may name the unused ids that pad its vocabulary, so only shared ids count.
        differing = sum(ours[number] != theirs[number] for number in ours.keys() & theirs.keys())
        require(
            not differing,
            f"{names} have different tokenizers: {differing:,} ids mean other tokens. {remedy}",
        )


class _Scores:
    """What is kept while a model is compared with the reference: a few numbers for each token."""

    def __init__(self) -> None:
        self.kl: list[float] = []
        self.losses: list[float] = []
        self.reference_losses: list[float] = []
        self.same_argmax = 0

    def add(self, reference: Iterable[Position], model: Iterable[Position]) -> None:
        for (theirs, token), (ours, _) in zip(reference, model, strict=True):
            log_p, log_q = log_softmax(theirs), log_softmax(ours)
            self.kl.append(kl_divergence(log_p, log_q))
            self.reference_losses.append(-log_p[token])
            self.losses.append(-log_q[token])
            self.same_argmax += int(theirs.argmax() == ours.argmax())

    def summary(self, model: Model) -> Divergence:
        tokens, kl = len(self.kl), mean_with_interval(self.kl)
        return Divergence(
            kl=kl.value,
            low=kl.low,
            high=kl.high,
            same_argmax=self.same_argmax / tokens,
            perplexity=perplexity_of(self.losses),
            reference_perplexity=perplexity_of(self.reference_losses),
            tokens=tokens,
            origin=model.origin,
        )


def _groups(windows: list[Window], most_tokens: int) -> Iterator[list[Window]]:
    """Runs of windows with at most so many tokens. A longer window is a group by itself."""
    group: list[Window] = []
    tokens = 0
    for window in windows:
        length = len(window) - 1
        if group and tokens + length > most_tokens:
            yield group
            group, tokens = [], 0
        group.append(window)
        tokens += length
    yield group


def next_token_divergence(
    model: Model, reference: Model, ids: Sequence[int], **engine_options: Any
) -> tuple[np.ndarray, np.ndarray, float]:
    """The probabilities p and q of the token that follows `ids`, and their KL divergence."""

    def log_probabilities(of: Model) -> LogProbabilities:
        with Engine(of, context=len(ids), **engine_options) as engine:
            return log_softmax(engine.sequence().append(ids))

    log_q, log_p = log_probabilities(model), log_probabilities(reference)
    return np.exp(log_p), np.exp(log_q), kl_divergence(log_p, log_q)
