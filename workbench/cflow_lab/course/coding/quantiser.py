"""Lesson 3's exercise: `quantise(row)`, which rounds weights to Q4_0.

Where two roundings are equally good, either passes. So the result is judged by its properties.
"""

import numpy as np

from cflow_lab.course.coding.trial import Case, Function, expect, is_close, numbers_in, result_of

_GROUP, _LOWEST, _HIGHEST = 32, -8, 7


def try_quantiser(function: Function) -> None:
    random = np.random.default_rng(3)
    usual = random.normal(size=(7, _GROUP)) * random.uniform(0.1, 9, size=(7, 1))
    rows = {
        "a row of 7 groups": usual,
        "a row of one group of small weights": usual[0] / 1e3,
        "a group whose largest weights are 4 and -4": np.linspace(-4, 4, _GROUP),
        "a group of ties, which lie halfway between two codes": np.arange(-8, 8, 0.5),
        "a row with a group of zeros": usual[:3] * [[1], [0], [1]],
    }
    for about, weights in rows.items():
        groups = weights.astype(np.float32).reshape(-1, _GROUP)
        result = result_of(function, Case(about, {"row": groups.ravel()}))
        expect(
            isinstance(result, tuple | list) and len(result) == 2,
            "Return two things: the scales, and then the codes.",
        )
        scales, codes = (numbers_in(part, "two arrays of numbers") for part in result)
        expect(
            (scales.size, codes.size) == (len(groups), groups.size),
            f"Return a scale for each group and then a code for each weight. For {about}, that is "
            f"{len(groups)} and {groups.size}, but you gave {scales.size} and {codes.size}.",
        )
        scales, codes = scales.reshape(-1, 1), codes.reshape(groups.shape)
        used = groups.any(axis=1)
        expect(
            not scales[~used].any() and not codes[~used].any(),
            "A group of zeros must have the scale 0 and the codes 0. Do not divide by its scale.",
        )
        _check_scales(groups[used], scales[used])
        _check_codes(groups[used] / scales[used], codes[used])


def _check_scales(groups: np.ndarray, scales: np.ndarray) -> None:
    largest = np.abs(groups).max(axis=1, keepdims=True)
    expect(
        is_close(np.abs(scales) / largest, np.full_like(scales, 1 / -_LOWEST)),
        "A scale has the wrong size. Find the group's weight that is furthest from 0, which may be "
        "a negative one, and divide it by -8.",
    )
    expect(
        is_close((groups / scales).min(axis=1), np.full(len(groups), _LOWEST)),
        "A scale has the wrong sign. The weight that is furthest from 0 must get the code -8, so "
        "keep its sign when you divide it by -8.",
    )


def _check_codes(exact: np.ndarray, codes: np.ndarray) -> None:
    """`exact` is each weight divided by its scale."""
    expect((codes == np.rint(codes)).all(), "The codes must be whole numbers. Round them.")
    expect(
        codes.min() >= _LOWEST and codes.max() <= _HIGHEST,
        f"Your codes run from {codes.min():g} to {codes.max():g}, but 4 bits hold only -8 to 7. "
        "A weight that would round to 8 gets 7.",
    )
    expect(codes.min() == _LOWEST, "No code is -8. The codes run from -8 to 7, so use them all.")
    errors = np.abs(codes - exact.clip(_LOWEST, _HIGHEST))
    expect(errors.max() < 1, "A code must be its own weight divided by its own group's scale.")
    expect(
        errors.max() < 0.501,
        "Round to the nearest whole number. `int`, `astype` and `//` only cut the fraction off.",
    )
