"""How far a changed model's predictions are from the original's, measured through the engine.

At each position the reference gives probabilities p to the next token, and the model gives q.
Their Kullback-Leibler (KL) divergence is sum(p * ln(p / q)), in nats. It is 0 only if they agree.
It looks at the whole vocabulary, so it needs far less text than a difference of perplexities does.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cflow.errors import check_callback, require
from cflow.host.limits import require_memory
from cflow.measure.batch_means import mean_with_interval
from cflow.measure.estimate import Estimate
from cflow.measure.quality import (
    DAMAGED,
    Windows,
    perplexity_of,
    window_length,
    window_logits,
    windows_to_score,
)
from cflow.quants.formats import Floats
from cflow.runtime.engine import Engine, engine_with
from cflow.text.corpus import Text
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress

_KEPT_BYTES = 256 << 20  # of the reference's logits, while several models are compared with them


@dataclass(frozen=True)
class Divergence:
    """Measured. `kl` is the mean over tokens, in nats, and `low` to `high` is its 95% interval."""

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
    windows: Windows,
    progress: Progress | None = None,
) -> Divergence:
    """`divergence` for two models with the same tokens, each with engine options of its own."""
    tally = _Tally(_tokens_in(windows), progress)
    scores = _Scores()
    with (
        _engine(reference, windows, reference_options) as original,
        _engine(model, windows, options) as changed,
    ):
        scores.add(_steps(original, windows), _steps(changed, windows), tally)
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
    tally = _Tally(_tokens_in(windows) * len(models), progress)
    scores = [_Scores() for _ in models]
    token_bytes = 4 * reference.spec.vocab_size
    for group in _groups(windows, _KEPT_BYTES // token_bytes):
        require_memory(
            _tokens_in(group) * token_bytes, "Keeping a window's logits", "Give a smaller context."
        )
        with _engine(reference, group, engine_options) as original:
            kept = list(_steps(original, group))
        for model, own in zip(models, scores, strict=True):
            with _engine(model, group, engine_options) as changed:
                own.add(kept, _steps(changed, group), tally)
        del kept
    return [own.summary(model) for model, own in zip(models, scores, strict=True)]


def require_same_tokens(model: Model, reference: Model) -> None:
    """Probabilities can be compared only if each id means the same token to both models."""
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


_Step = tuple[Floats, list[int]]  # logits [position, vocab], and the token that follows each


@dataclass
class _Tally:
    total: int
    progress: Progress | None
    done: int = 0

    def add(self, tokens: int) -> None:
        self.done += tokens
        if self.progress:
            self.progress(self.done, self.total)


class _Scores:
    """What is kept of one comparison: a number for each token, and three sums."""

    def __init__(self) -> None:
        self.kl: list[float] = []
        self.same_argmax = 0
        self.nats = self.reference_nats = 0.0

    def add(self, reference: Iterable[_Step], model: Iterable[_Step], tally: _Tally) -> None:
        for (theirs, targets), (ours, _) in zip(reference, model, strict=True):
            for position, target in enumerate(targets):
                self._add_position(theirs[position], ours[position], target)
            tally.add(len(targets))

    def _add_position(self, theirs: Floats, ours: Floats, target: int) -> None:
        """With a = theirs - max(theirs), ln p = a - ln sum(exp(a)); and likewise b and ln q."""
        require(np.isfinite(theirs).all() and np.isfinite(ours).all(), DAMAGED)
        a, b = theirs - theirs.max(), ours - ours.max()
        odds = np.exp(a)
        sum_a, sum_b = float(odds.sum(dtype=float)), float(np.exp(b).sum(dtype=float))
        kl = float((odds * (a - b)).sum(dtype=float)) / sum_a + math.log(sum_b / sum_a)
        self.kl.append(max(kl, 0.0))  # rounding can leave it just below 0
        self.same_argmax += int(a.argmax() == b.argmax())
        self.reference_nats += math.log(sum_a) - float(a[target])
        self.nats += math.log(sum_b) - float(b[target])

    def summary(self, model: Model) -> Divergence:
        tokens, kl = len(self.kl), mean_with_interval(self.kl)
        return Divergence(
            kl=kl.value,
            low=kl.low,
            high=kl.high,
            same_argmax=self.same_argmax / tokens,
            perplexity=perplexity_of(self.nats, tokens),
            reference_perplexity=perplexity_of(self.reference_nats, tokens),
            tokens=tokens,
            origin=model.origin,
        )


def _engine(model: Model, windows: Windows, options: dict[str, Any]) -> Engine:
    return engine_with(model, options | {"context": max(len(ids) - 1 for ids, _ in windows)})


def _steps(engine: Engine, windows: Windows) -> Iterator[_Step]:
    for ids, _ in windows:
        yield from window_logits(engine, ids)


def _tokens_in(windows: Windows) -> int:
    return sum(len(ids) - 1 for ids, _ in windows)


def _groups(windows: Windows, most_tokens: int) -> Iterator[Windows]:
    """Runs of windows with at most so many tokens. A longer window is a group by itself."""
    group: Windows = []
    tokens = 0
    for window in windows:
        length = len(window[0]) - 1
        if group and tokens + length > most_tokens:
            yield group
            group, tokens = [], 0
        group.append(window)
        tokens += length
    yield group
