"""The tokens of a step, and how one vector of activations is laid out.

A step processes several tokens, each at one position of one sequence. Decoding is a step of one
token, reading a prompt is a step of many positions, and a batch is a step of many sequences.
"""

from collections.abc import Collection
from typing import NamedTuple

from cflow.quants.base import PAIR_LIMIT, Quant
from cflow.simd.maths import ROUNDER, ROUNDER_BITS
from cflow.simd.system import floats, octets, read, words
from cflow.simd.vector import (
    I8x16,
    Vec,
    fma,
    halves,
    helper,
    lane_max,
    lane_numbers,
    lane_sum,
    reinterpret,
    store,
    to_bytes,
    unzip,
)

F32 = 4  # bytes
# How a vector of activations is stored. Ternary weights take codes within ±63, so that the sum of
# two fits a byte of a lookup table. Weights with a scale for each half of a block need -8 * Σ code
# for each half as well, which are two int16 numbers. The last form has those too, and keeps to
# `PAIR_LIMIT`.
FLOATS, INT8, INT7, INT7_TABLES, INT8_HALF_SUMS, INT8_SMALL_PAIRS = range(6)
TABLE_BYTES, HALF_SUM_BYTES = 256, 4  # for each block, after the rest of the vector


class Step(NamedTuple):
    """The header of a step. In memory it is followed by one StepToken for each of its tokens."""

    tokens: int
    first_output: int  # tokens before this one need no logits
    overflowed: int  # out: a key or a value was too large for a KV cache of float16


class StepToken(NamedTuple):
    """One token of a step."""

    id: int
    position: int  # in its sequence
    slot: int  # where the KV cache keeps that sequence


STEP_BYTES, TOKEN_BYTES = 8 * len(Step._fields), 8 * len(StepToken._fields)
OVERFLOWED = Step._fields.index("overflowed")


@helper
def token_at(step: int, index: int) -> StepToken:
    return read(StepToken, step + STEP_BYTES + index * TOKEN_BYTES)


@helper
def share(start: int, stop: int, shard: int, shards: int) -> tuple[int, int]:
    """One of `shards` nearly equal parts of a range."""
    count = stop - start
    return start + count * shard // shards, start + count * (shard + 1) // shards


@helper
def shard_tokens(step: int, outputs_only: int, shard: int, shards: int) -> tuple[int, int]:
    state = read(Step, step)
    return share(state.first_output if outputs_only else 0, state.tokens, shard, shards)


@helper
def activation_parts(blocks: int) -> tuple[int, int, int, int]:
    """Where a vector's codes, scales and sums start, and where they end. A vector holds floats,
    then the same values as int8 codes, then for each block of 32 a scale and -8 * Σ code, which
    undoes Q4_0's offset."""
    padded = (blocks + 3) // 4 * 4  # the row-major kernel reads four blocks at a time
    return 128 * padded, 160 * padded, 164 * padded, 168 * padded


def integer_form(quants: Collection[Quant]) -> int:
    """How to store integer activations that matrices in all of these formats read."""
    if any(quant.needs_small_pairs for quant in quants):
        return INT8_SMALL_PAIRS
    if any(quant.has_half_scales for quant in quants):
        return INT8_HALF_SUMS
    return INT7 if any(quant.activation_bits == 7 for quant in quants) else INT8


@helper
def store_block(vector: int, blocks: int, block: int, values: Vec, quantise: int) -> None:
    """Write 32 activations, as int8 if `quantise`: value ≈ scale * code, with |code| <= 127."""
    if not quantise:
        store(vector + 128 * block, values)
        return
    codes_at, scales_at, sums_at, extras_at = activation_parts(blocks)
    # Magnitudes order as their bits do, and compared that way a NaN wins instead of vanishing.
    magnitude = lane_max(reinterpret(values) & 0x7FFFFFFF)
    if quantise == INT8_SMALL_PAIRS:
        even, odd = halves(unzip(values))
        pairs = (even + odd) * (127 / PAIR_LIMIT)
        magnitude = max(magnitude, lane_max(reinterpret(pairs) & 0x7FFFFFFF))
    words(vector + scales_at)[block] = magnitude
    largest = floats(vector + scales_at)[block]
    limit = 63 if quantise == INT7 or quantise == INT7_TABLES else 127  # noqa: SIM109
    codes = reinterpret(fma(values, limit / max(largest, 1e-30), ROUNDER)) - ROUNDER_BITS
    store(vector + codes_at + 32 * block, to_bytes(codes))
    floats(vector + scales_at)[block] = largest / limit
    words(vector + sums_at)[block] = -8 * lane_sum(codes)
    if quantise == INT7_TABLES:
        _store_tables(vector + codes_at + 32 * block, vector + extras_at + TABLE_BYTES * block)
    elif quantise >= INT8_HALF_SUMS:
        left, right = halves(codes)
        words(vector + extras_at)[block] = -8 * lane_sum(left) & 0xFFFF | -8 * lane_sum(right) << 16


@helper
def _store_tables(codes: int, tables: int) -> None:
    """Write a table for each pair of columns: what each pair of two-bit codes adds up to."""
    indices = lane_numbers(I8x16)
    first, second = (indices & 3) - 1, (indices >> 2) - 1
    for pair in range(16):
        column = pair // 8 * 16 + pair % 8
        store(
            tables + 16 * pair, first * octets(codes)[column] + second * octets(codes)[column + 8]
        )
