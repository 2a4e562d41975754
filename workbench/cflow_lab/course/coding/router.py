"""Lesson 4's exercise: `route(scores, k)`, which chooses experts and gives each its share."""

from collections.abc import Mapping

import numpy as np

from cflow.errors import brief
from cflow_lab.course.coding.trial import (
    Case,
    Function,
    MistakeError,
    expect,
    is_close,
    numbers_in,
    result_of,
)


def try_router(function: Function) -> None:
    random = np.random.default_rng(4)
    inputs = {
        "11 experts and top-3": (random.normal(size=11), 3),
        "scores that are all negative": (-random.uniform(1, 4, 5), 2),
        "top-1": (random.normal(size=8), 1),
        "3 experts and top-3": (random.normal(size=3), 3),
        "scores with ties": (random.integers(3, size=67).astype(float), 7),
        "scores that are all 0": (np.zeros(6), 2),
        "scores near 1,000": (1000 + random.normal(size=8), 2),
    }
    for about, (scores, k) in inputs.items():
        result = result_of(function, Case(about, {"scores": scores, "k": k}))
        expect(
            isinstance(result, Mapping)
            and all(isinstance(key, int | np.integer) and 0 <= key < len(scores) for key in result),
            f"Return a dict from experts' numbers to their shares, and not {brief(result)}.",
        )
        expect(len(result) == k, f"For {about}, you chose {len(result)} experts and not {k}.")
        _check_choice(scores, list(result))
        shares = numbers_in(list(result.values()), "one number as each share")
        _check_shares(scores[list(result)], shares, about)


def _check_choice(scores: np.ndarray, chosen: list[int]) -> None:
    best = np.argsort(-scores, kind="stable")[: len(chosen)]
    if set(chosen) == set(best):
        return
    theirs = sorted(scores[chosen])
    expect(theirs != sorted(scores[best]), "Of experts with equal scores, the lower number wins.")
    expect(
        theirs != sorted(scores)[: len(chosen)],
        "You chose the lowest scores. Sorting puts the smallest first.",
    )
    raise MistakeError(
        "Choose the k highest scores. A negative score is lower than any positive one."
    )


def _check_shares(scores: np.ndarray, shares: np.ndarray, about: str) -> None:
    """`scores` are those of the chosen experts."""
    powers = np.exp(scores - scores.max())
    right = powers / powers.sum()
    if is_close(shares, right):
        return
    expect(
        np.isfinite(shares).all(),
        f"For {about}, a share is not a finite number. `np.exp` overflows on a large score, so "
        "subtract the highest score from all of them first. That leaves the softmax as it is.",
    )
    expect(
        not is_close(shares / shares.sum(), right),
        f"Your shares add up to {shares.sum():.2f} and not to 1. Divide by the sum over the chosen "
        "experts only.",
    )
    expect(not is_close(np.sort(shares), np.sort(right)), "The shares went to the wrong experts.")
    raise MistakeError(
        "The shares must be the softmax of the chosen scores: each exp over their sum."
    )
