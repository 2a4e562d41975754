"""llama.cpp's Q2_K, value for value: weight = scale * code - minimum, with a scale and a minimum
for every 16 columns (see `super_blocks.py`).

Each half of a quant block has one byte for its two small integers: the scale's in the low nibble,
and the minimum's in the high. The codes are stored as ternary's are.

GGUF has those bytes for a whole super-block, then the codes, and last the two factors. Four quant
blocks share 32 bytes of codes there, in which byte c holds column c of each.
"""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants import super_blocks, ternary
from cflow.quants.base import SUPER_BLOCK, Floats, Halves, Pairs, Quant, in_blocks, inverses
from cflow.quants.super_blocks import as_small_integers, join_fields, panel_pairs, split_fields
from cflow.simd import lazy as v
from cflow.simd.jit import jitted

_SPANS = np.linspace(2.6, 4.0, 8, dtype=np.float32)  # how many steps to try across 16 weights


def encode(values: Floats) -> tuple[Pairs, Bytes, Halves]:
    halves = in_blocks(values).reshape(len(values), -1, 16)
    wanted = np.zeros((2, *halves.shape[:2]), np.float32)
    _search_lines(halves.reshape(-1, 16), _SPANS, wanted[0].reshape(-1), wanted[1].reshape(-1))
    (low, first), (high, second) = (as_small_integers(w, 15, 2 * SUPER_BLOCK) for w in wanted)
    pairs = (low + 16 * high).astype(np.uint8).view(np.int16)
    factors = np.stack([first, second], axis=2)
    terms = super_blocks.terms(QUANT, pairs, factors)
    scales, minimums = (term.reshape(len(values), -1, 1) for term in terms)
    codes = np.rint((halves + minimums) * inverses(scales)).clip(0, 3).astype(np.uint8)
    return pairs, join_fields(codes.reshape(len(values), -1, 32), 2, 8), factors


@jitted
def _search_lines(groups: Floats, spans: Floats, scales: Floats, minimums: Floats) -> None:
    """The search of `search.py`, for a scale and a minimum. Each of `spans` gives every weight a
    code, and weighted least squares then fits a line through the weights against their codes."""
    for group in range(len(groups)):
        least = greatest = groups[group, 0]
        w = wx = 0.0  # sums over the group. A weight's importance w is its magnitude
        for x in groups[group]:
            least, greatest = min(least, x), max(greatest, x)
            w, wx = w + abs(x), wx + abs(x) * x
        least = min(least, np.float32(0))  # the format's minimums are never negative
        minimums[group], best_gain = -least, 0.0
        if not greatest - least > 1e-30:
            continue
        for span in spans:
            wq = wqq = wqx = 0.0
            steps = span / (greatest - least)
            for x in groups[group]:
                q = min(np.rint((x - least) * steps), np.float32(3))
                wq, wqq, wqx = wq + abs(x) * q, wqq + abs(x) * q * q, wqx + abs(x) * q * x
            spread = w * wqq - wq * wq  # 0 if all have one code, and then the line is through 0
            minimum = max((wq * wqx - wqq * wx) / spread, 0.0) if spread > 1e-6 * w * wqq else 0.0
            scale = (wqx + minimum * wq) / wqq if wqq else 0.0
            gain = scale * wqx - minimum * wx
            if gain > best_gain and scale > 0:
                best_gain, scales[group], minimums[group] = gain, scale, minimum


def from_gguf(data: Bytes) -> tuple[Pairs, Bytes, Halves]:
    small, codes, factors = np.split(data.reshape(len(data), -1, 84), [16, 80], axis=2)
    codes = join_fields(split_fields(codes, 2, 32).reshape(len(data), -1, 32), 2, 8)
    pairs = small.copy().view(np.int16).reshape(len(data), -1)
    return pairs, codes, factors.copy().view(np.float16)


def to_gguf(pairs: Pairs, codes: Bytes, factors: Halves) -> Bytes:
    parts = pairs.view(np.uint8), join_fields(ternary.decode(codes).reshape(-1, 256), 2, 32)
    pieces = (part.reshape(*factors.shape[:2], -1) for part in parts)
    return np.concatenate([*pieces, factors.view(np.uint8)], axis=2)


@v.helper
def unpack(a: int, b: int) -> v.Vec:
    return panel_pairs(a, b), ternary.unpack(a + 16, b + 16)[1]  # the codes follow the scales


QUANT = Quant(
    name="q2_k",
    bits=2,
    code_bytes=8,
    factors=2,
    has_half_scales=True,
    encode=encode,
    decode=ternary.decode,
    unpack=unpack,
    narrow_stand_in="q4_0",
    row_major_stand_in="q8_0",
    gguf_type="Q2_K",
    from_gguf=from_gguf,
    to_gguf=to_gguf,
)
