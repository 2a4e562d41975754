"""Rounding to few levels, where it pays to search for each scale.

The obvious scale puts a group's extreme weight on the outermost level. A slightly different one
often brings the other weights closer to their levels. So several are tried, each is refitted to
its codes by least squares, and the one with the least error is kept. As in llama.cpp, the error of
a large weight counts for more than that of a small one.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants.base import Floats, inverses
from cflow.simd.jit import jitted

Levels = tuple[int, ...]  # whole numbers within ±127, in ascending order
_REACH = 160  # the table of nearest levels covers ±_REACH, in steps of a half


def best_scales(groups: Floats, levels: Levels, targets: NDArray[np.floating]) -> Floats:
    """The scale of each group of weights, [..., weight], in weight ≈ scale * level. `targets` are
    the values, on the levels' axis, at which to try the group's extreme weight."""
    scales = np.zeros(groups.shape[:-1], np.float32)
    nearest = np.array(levels, np.float32)[_nearest(levels)]
    flat = groups.reshape(-1, groups.shape[-1])
    _search_scales(flat, nearest, targets.astype(np.float32), scales.reshape(-1))
    return scales


def nearest_codes(groups: Floats, scales: Floats, levels: Levels) -> Bytes:
    """For each weight, the index of the level that is nearest to weight / scale."""
    places = groups * (2 * inverses(scales))[..., None] + np.float32(2 * _REACH)
    return _nearest(levels).take(places.clip(0, 4 * _REACH).astype(np.int16), mode="clip")


@functools.cache
def _nearest(levels: Levels) -> Bytes:
    """Entry i is the code for values from i / 2 - _REACH to the next half. No entry straddles a
    midpoint between two levels, since those are multiples of a half too."""
    values = np.arange(4 * _REACH + 1) / 2 - _REACH + 0.25
    return np.asarray(np.abs(values[:, None] - levels).argmin(axis=1), np.uint8)


@jitted
def _search_scales(groups: Floats, nearest: Floats, targets: Floats, scales: Floats) -> None:
    """With importances w, the best scale for levels q is Σ wxq / Σ wq², and it lowers the squared
    error by (Σ wxq)² / Σ wq². Weights are divided by the extreme one, so no power overflows."""
    x = np.empty(groups.shape[1], np.float32)
    for group in range(len(groups)):
        extreme = np.float32(0)
        for weight in groups[group]:
            extreme = weight if abs(weight) > abs(extreme) else extreme
        if not 1e-30 < abs(extreme) < np.inf:
            continue
        for j in range(len(x)):
            ratio = groups[group, j] / extreme
            x[j] = ratio if abs(ratio) <= 1 else 0  # a NaN must not become an index
        best_gain = np.float32(0)
        for target in targets:
            cross = square = np.float32(0)
            for value in x:
                level = nearest[np.uint32((target + target) * value + np.float32(2 * _REACH))]
                weighted = value * value * level
                cross += weighted * value
                square += weighted * level
            if cross * cross > best_gain * square:
                best_gain, scales[group] = cross * cross / square, extreme * cross / square
