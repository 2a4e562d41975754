"""What llama.cpp's K-quants share. Eight quant blocks of a row make a super-block.

A quant block's two bytes of scale are two small integers here, and the super-block has fp16
factors that turn them into floats. So a block gets two numbers for the price of one:

    Q4_K, Q5_K   weight = factor[0] * first * code  -  factor[1] * second
    Q6_K, Q3_K   weight = factor[0] * (first in columns 0 to 15, else second) * (code - zero_point)

Q2_K does both at once, with four integers of 4 bits. IQ4_XS has just one integer, in one byte.

GGUF spreads each quant block over its super-block. We gather it, so that a kernel unpacks it from
one place, as it does Q4_0. The values do not change.

A kernel could fold the small integers into its integer multiply if 256 activations shared one
scale. Ours have a scale for every 32, which is more accurate.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants.base import SUPER_BLOCK, Floats, Halves, Pairs, Quant, in_blocks, inverses
from cflow.simd import lazy as v


def pairs_of(first: NDArray[np.number], second: NDArray[np.number]) -> Pairs:
    """Two small integers for each quant block, [row, ...], as the two bytes of an int16."""
    low = first.astype(np.int16) & 0xFF
    return (low | second.astype(np.int16) << 8).reshape(len(first), -1)


def split_pairs(pairs: Pairs) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
    return pairs.astype(np.int8), (pairs >> 8).astype(np.int8)


def terms(quant: Quant, small: NDArray[Any], factors: Halves) -> tuple[Floats, Floats]:
    """The scale and the minimum of each half of each quant block, [row, quant block, 2], from its
    small integers and its super-block's factors."""
    stored = np.ascontiguousarray(small)[..., None].view(np.int8)  # [row, quant block, byte]
    if quant.factors == 1:
        integers = stored, np.zeros_like(stored)
    elif quant.has_half_scales:
        integers = stored & 15, stored >> 4 & 15
    else:
        integers = stored[..., :1], stored[..., 1:]
    of_block = factors.astype(np.float32).repeat(SUPER_BLOCK, axis=1)
    scales, minimums = integers[0] * of_block[..., :1], integers[1] * of_block[..., -1:]
    shape = (*small.shape, 2)
    return np.broadcast_to(scales, shape), np.broadcast_to(minimums, shape)


def round_with_minimums(values: Floats, quant: Quant) -> tuple[Pairs, Bytes, Halves]:
    """Round floats to Q4_K or Q5_K. Each quant block's codes span it from its least weight to its
    greatest. They are returned one to a byte. llama.cpp searches for better scales, and so loses a
    little less."""
    blocks, largest_code = in_blocks(values), 2**quant.bits - 1
    minimums = -np.minimum(blocks.min(axis=2), 0)
    first, scale_factors = as_small_integers((blocks.max(axis=2) + minimums) / largest_code, 63)
    second, minimum_factors = as_small_integers(minimums, 63)
    pairs, factors = pairs_of(first, second), np.stack([scale_factors, minimum_factors], axis=2)
    scales, minimums = terms(quant, pairs, factors)
    codes = np.rint((blocks + minimums[..., :1]) * inverses(scales[..., :1]))
    return pairs, codes.clip(0, largest_code).astype(np.uint8), factors


def as_small_integers(values: Floats, limit: int, each: int = SUPER_BLOCK) -> tuple[Floats, Halves]:
    """values ≈ factor * integer, with one factor for `each` neighbours and integers to ±limit."""
    groups = values.reshape(len(values), -1, each)
    factors = (np.abs(groups).max(axis=2) / limit).astype(np.float16)
    integers = np.rint(groups * inverses(factors.astype(np.float32))[..., None])
    return integers.clip(-limit, limit).reshape(values.shape), factors


def as_six_signed_bits(values: Floats, each: int) -> tuple[NDArray[np.int8], Halves, Floats]:
    """The same with integers from -32 to 31, of which the extreme value gets -32. Returns the
    integers, the factors as [row, super-block, 1], and their products."""
    groups = values.reshape(len(values), -1, each)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=2)[..., None], axis=2)
    factors = (extreme / -32).astype(np.float16)
    integers = np.rint(groups * inverses(factors.astype(np.float32))).clip(-32, 31)
    products = (integers * factors).reshape(values.shape)
    return integers.astype(np.int8).reshape(values.shape), factors, products


def split_fields(data: Bytes, bits: int, run_bytes: int) -> Bytes:
    """Fields of `bits` bits, each in a byte of its own. Every run of `run_bytes` bytes gives its
    lowest fields, then the next ones, and so on."""
    runs = data.reshape(*data.shape[:-1], -1, run_bytes)
    fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-2).reshape(*data.shape[:-1], -1)


def join_fields(fields: NDArray[np.integer], bits: int, run_bytes: int) -> Bytes:
    """The inverse of `split_fields`. It takes the low `bits` bits of each byte."""
    runs = (fields & 2**bits - 1).reshape(*fields.shape[:-1], -1, 8 // bits, run_bytes)
    joined = sum(runs[..., k, :] << bits * k for k in range(8 // bits))
    return np.asarray(joined, np.uint8).reshape(*fields.shape[:-1], -1)


def header_from_gguf(header: Bytes) -> tuple[Pairs, Halves]:
    """The 16 bytes with which Q4_K and Q5_K start: two factors, then 8 scales and 8 minimums of 6
    bits. Those of quant blocks 4 to 7 have their top two bits above those of blocks 0 to 3."""
    factors, scales, minimums, rest = np.moveaxis(header.view(np.uint32), 2, 0)

    def eight(early: NDArray[np.uint32], late: NDArray[np.uint32]) -> Bytes:
        top_bits = early >> 2 & 0x30303030
        return np.stack([early & 0x3F3F3F3F, late & 0x0F0F0F0F | top_bits], axis=2).view(np.uint8)

    pairs = pairs_of(eight(scales, rest), eight(minimums, rest >> 4))
    return pairs, np.ascontiguousarray(factors)[..., None].view(np.float16)


def header_to_gguf(pairs: Pairs, factors: Halves) -> Bytes:
    scales, minimums = (n.view(np.uint8).reshape(len(n), -1, 2, 4) for n in split_pairs(pairs))
    early = [n[:, :, 0] | n[:, :, 1] >> 4 << 6 for n in (scales, minimums)]
    rest = scales[:, :, 1] & 15 | minimums[:, :, 1] << 4
    return np.concatenate([np.ascontiguousarray(factors).view(np.uint8), *early, rest], axis=2)


def transposed(data: Bytes, bits: int, apart_bytes: int) -> Bytes:
    """Take a few bytes that lie `apart_bytes` apart as a square, in which each is a row of fields
    of `bits` bits, and swap its rows and columns. Doing it twice gives `data` again."""
    words = np.array(data, order="C").reshape(-1).view(np.uint32)
    apart = apart_bytes // 4
    while bits < 8:  # swap the corners of each square of 2 × 2 fields, then of 4 × 4, and so on
        low_fields = {1: 0x55555555, 2: 0x33333333, 4: 0x0F0F0F0F}[bits]
        rows = np.repeat(np.array([low_fields, 0], np.uint32), apart)
        upper, lower = words[:-apart], words[apart:]
        change = (upper >> bits ^ lower) & np.tile(rows, len(words) // len(rows))[:-apart]
        upper ^= change << bits
        lower ^= change
        bits, apart = 2 * bits, 2 * apart
    return words.view(np.uint8).reshape(data.shape)


@v.helper
def panel_pairs(a: int, b: int) -> v.Vec:
    """The two bytes of small integers with which the quant blocks of two panels start."""
    return v.join(v.load(v.I16x8, a), v.load(v.I16x8, b))
