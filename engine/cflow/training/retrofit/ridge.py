"""Ridge regression: least squares, with a penalty that keeps the solution small.

    Δ = argmin Σ_token weight² * |error - features Δ|²  +  λ Σ_feature size * |Δ[feature]|²
      = (XᵀX + λ diag(size))⁻¹ XᵀE          X and E are features and errors, times the weights

Δ is a correction to trained weights, so the penalty pulls towards those. A small λ would learn the
calibration text by heart. So each fit chooses its λ on tokens that it has held out.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from cflow.quants.formats import Floats

Doubles = NDArray[np.float64]
_STRENGTHS = 0.003 * 4.0 ** np.arange(7)  # the values of λ to choose from
_FIRST_STRENGTH = 3  # the search starts at this one
_RUN_TOKENS = 128  # neighbouring tokens are alike, so they are held out together
_JUDGED_OUTPUTS = 64  # λ is chosen on about so many of the outputs, to save time


def held_out(tokens: int) -> NDArray[np.bool_]:
    """Which tokens judge a fit: every fourth run of them."""
    return np.arange(tokens) // max(min(_RUN_TOKENS, tokens // 8), 1) % 4 == 3


def ridge(features: list[Floats], errors: Floats, weights: Floats) -> list[Floats] | None:
    """A Δ for each group of features, such that Σ features Δ ≈ errors, or None if no correction
    helps the held-out tokens. Features and errors are [token, width], and weights [token, 1]."""
    judges = held_out(len(errors))
    gram, cross = _moments(features, errors, weights, ~judges)
    judges_gram, judges_cross = _moments(features, errors, weights, judges)
    ends = list(itertools.accumulate(group.shape[1] for group in features))[:-1]
    # With the median added, a feature that was nearly silent on this text is still held back.
    squares = np.split(np.diag(gram) + np.diag(judges_gram), ends)
    sizes = np.concatenate([own + np.median(own) + 1e-6 * own.mean() + 1e-30 for own in squares])
    some = slice(None, None, max(errors.shape[1] // _JUDGED_OUTPUTS, 1))
    gains: dict[int, float] = {}

    def gain(index: int) -> float:
        """How much of the held-out tokens' squared error this strength removes."""
        if index not in gains:
            delta = _solve(gram, _STRENGTHS[index] * sizes, cross[:, some])
            gains[index] = float(np.sum(delta * (2 * judges_cross[:, some] - judges_gram @ delta)))
        return gains[index]

    best = _FIRST_STRENGTH
    for step in (-1, 1):
        while 0 <= best + step < len(_STRENGTHS) and gain(best + step) > gain(best):
            best += step
    if not gain(best) > 0:
        return None
    gram += judges_gram
    delta = _solve(gram, _STRENGTHS[best] * sizes, cross + judges_cross)
    return np.split(delta.astype(np.float32), ends)


def _solve(gram: Doubles, penalties: Doubles, cross: Doubles) -> Doubles:
    penalised = gram.copy()
    penalised[np.diag_indices(len(gram))] += penalties
    # It is symmetric, and its transpose is already in the column order that LAPACK wants.
    return np.linalg.solve(penalised.T, cross).astype(float, copy=False)


def _moments(
    features: list[Floats], errors: Floats, weights: Floats, rows: NDArray[np.bool_]
) -> tuple[Doubles, Doubles]:
    """XᵀX, which is called the Gram matrix, and XᵀE."""
    x = np.hstack([group[rows] for group in features])
    x *= weights[rows]
    return (x.T @ x).astype(float), (x.T @ (errors[rows] * weights[rows])).astype(float)
