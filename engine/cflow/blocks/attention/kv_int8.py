"""Rounding keys and values to 8 bits, when a few of their dimensions are far larger than the rest.

Trained models have such outliers, from a bias, a norm's gains or the weights. One scale for a whole
vector would spend all the codes on them. Two steps prevent that:

1. Queries, keys and values are rotated by a Hadamard matrix H, which spreads an outlier over all
   dimensions. Scores stay the same, since Hq · Hk = q · k, and `merge` rotates the output back.
2. Keys have much in common, so each is stored as a multiple of its chunk's first key, the anchor,
   and a rest. Only the rest is rounded, and the anchor's score is computed anyway:

           k ≈ factor * anchor       + scale * codes
       q · k ≈ factor * (q · anchor) + scale * (q · codes)

A key's scale and factor are two bfloat16 numbers, the upper halves of floats, in one 32-bit word.
Both are rounded before the codes are chosen, so their few digits add no error.
"""

from cflow.kernels.step import F32
from cflow.simd.maths import ROUNDER, ROUNDER_BITS
from cflow.simd.system import floats, octets, scratch, words
from cflow.simd.vector import (
    F32x32,
    Vec,
    first_lane,
    fma,
    helper,
    lane_max,
    lane_sum,
    load,
    reinterpret,
    splat,
    store,
    to_bytes,
)

_UPPER_HALF = -1 << 16
_BFLOAT16_STEP = 2.0**-7  # the largest share of a float that its lower half can hold


@helper
def largest_bits(vector: int, dim: int) -> int:
    """The bits of the largest magnitude. Magnitudes order as their bits do, and a NaN wins."""
    bits = 0
    for at in range(vector, vector + F32 * dim, 32 * F32):
        bits = max(bits, lane_max(reinterpret(load(F32x32, at)) & 0x7FFFFFFF))
    return bits


@helper
def to_codes(values: Vec) -> Vec:
    return to_bytes(reinterpret(values + ROUNDER) - ROUNDER_BITS)


@helper
def scale_value(vector: int, dim: int, scale_at: int) -> None:
    """Divide a vector by a scale that brings it within ±127, and store the scale."""
    words(scale_at)[0] = largest_bits(vector, dim)
    floats(scale_at)[0] /= 127
    _divide(vector, dim, floats(scale_at)[0])


@helper
def scale_key(key: int, dim: int, word_at: int, within: int, codes: tuple[int, int]) -> None:
    """`scale_value`, for what is left of a key beside the anchor. `within` is its place in the
    chunk, and `codes` gives where the chunk's keys start and the stride of a dimension."""
    factor_bits = 0
    if within:
        anchor_scale = first_lane(_unpack(load(F32x32, word_at - F32 * within))[0])
        factor_bits = _subtract_anchor(key, dim, codes, anchor_scale)
    words(word_at)[0] = largest_bits(key, dim)
    floats(word_at)[0] *= (1 + _BFLOAT16_STEP) / 127  # so that cutting it short rounds it up
    words(word_at)[0] &= _UPPER_HALF
    _divide(key, dim, floats(word_at)[0])
    words(word_at)[0] |= factor_bits >> 16 & 0xFFFF


@helper
def key_scores(dots: Vec, key_words: Vec) -> Vec:
    """A query's scores for one chunk, from its dot products with the keys' codes."""
    scales, factors = _unpack(key_words)
    rests = dots * scales
    return fma(factors, first_lane(rests), rests)


@helper
def _unpack(key_words: Vec) -> tuple[Vec, Vec]:
    """The scales and the factors."""
    bits = reinterpret(key_words)
    return reinterpret(bits & _UPPER_HALF), reinterpret(bits << 16)


@helper
def _divide(vector: int, dim: int, scale: float) -> None:
    for at in range(vector, vector + F32 * dim, 32 * F32):
        store(at, load(F32x32, at) * (1 / max(scale, 1e-30)))


@helper
def _stored_anchor(codes: tuple[int, int], start: int, scale: float) -> Vec:
    """32 dimensions of the anchor, as `attend` will see them."""
    gathered = scratch()
    for i in range(32):
        floats(gathered)[i] = octets(codes[0] + (start + i) * codes[1])[0]
    return load(F32x32, gathered) * scale


@helper
def _subtract_anchor(key: int, dim: int, codes: tuple[int, int], scale: float) -> int:
    """Subtract the multiple that leaves the shortest rest. Returns the bits of that factor."""
    products = squares = splat(F32x32, 0.0)
    for start in range(0, dim, 32):
        anchor = _stored_anchor(codes, start, scale)
        products = fma(anchor, load(F32x32, key + F32 * start), products)
        squares = fma(anchor, anchor, squares)
    exact = splat(F32x32, lane_sum(products) / max(lane_sum(squares), 1e-30))
    bits = (reinterpret(exact) + 0x8000) & _UPPER_HALF  # the nearest bfloat16
    for start in range(0, dim, 32):
        at = key + F32 * start
        store(at, load(F32x32, at) - _stored_anchor(codes, start, scale) * reinterpret(bits))
    return first_lane(bits)
