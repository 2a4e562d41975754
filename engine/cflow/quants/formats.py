"""How weights are stored: blocks of 32 along a row, each with its codes and one scale.

    f32    weight = code                  32 floats, no scale
    q8_0   weight = scale * code          32 signed bytes and an fp16 scale
    q4_0   weight = scale * (code - 8)    16 bytes and an fp16 scale; byte j holds column j in
                                          its low half and column j + 16 in its high half
    ternary   weight = scale * (code - 1)   8 bytes; byte j holds columns j, j + 8, j + 16 and
                                            j + 24, two bits each. A whole row has one scale

q8_0 and q4_0 are llama.cpp's formats of the same names, bit for bit.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.simd.jit import jitted

Floats = NDArray[np.float32]
BLOCK = 32


@dataclass(frozen=True)
class Quant:
    code_bytes: int
    scale_bytes: int
    row_scale_bytes: int = 0

    def row_bytes(self, blocks: int) -> int:
        return blocks * self.block_bytes + self.row_scale_bytes

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes


QUANTS = {
    "f32": Quant(128, 0),
    "q8_0": Quant(32, 2),
    "q4_0": Quant(16, 2),
    "ternary": Quant(8, 0, 4),
}


@dataclass(frozen=True)
class Blocks:
    """A quantised matrix, row by row. Columns are padded with zeros to a whole block."""

    quant: str
    scales: NDArray[np.float16]  # [row, block]; unused in f32
    codes: Bytes  # [row, block, code_bytes]

    @classmethod
    def zeros(cls, quant: str, rows: int, blocks: int) -> "Blocks":
        codes = np.zeros((rows, blocks, QUANTS[quant].code_bytes), np.uint8)
        return cls(quant, np.zeros((rows, blocks), np.float16), codes)

    @classmethod
    def from_bytes(cls, quant: str, data: Bytes) -> "Blocks":
        """From [row, bytes] in which each block's scale is followed by its codes. A ternary row
        ends with its one scale, as a float32."""
        if quant == "ternary":
            codes = np.ascontiguousarray(data[:, :-4]).reshape(len(data), -1, 8)
            scales = np.ascontiguousarray(data[:, -4:]).view(np.float32).astype(np.float16)
            return cls(quant, scales.repeat(codes.shape[1], axis=1), codes)
        blocks = data.reshape(len(data), -1, QUANTS[quant].block_bytes)
        scales = np.ascontiguousarray(blocks[..., :2]).view(np.float16)[..., 0]
        return cls(quant, scales, np.ascontiguousarray(blocks[..., QUANTS[quant].scale_bytes :]))

    def to_bytes(self) -> Bytes:
        if self.quant == "ternary":
            row_scales = self.scales[:, :1].astype(np.float32).view(np.uint8)
            return np.concatenate([self.codes.reshape(len(self.codes), -1), row_scales], axis=1)
        scales = np.ascontiguousarray(self.scales)[..., None].view(np.uint8)
        parts = (scales[..., : QUANTS[self.quant].scale_bytes], self.codes)
        return np.concatenate(parts, axis=2).reshape(len(self.codes), -1)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Blocks":
        return Blocks(self.quant, self.scales[rows], self.codes[rows])

    def __setitem__(self, rows: slice | NDArray[np.int64], source: "Blocks") -> None:
        self.scales[rows], self.codes[rows] = source.scales, source.codes

    def integers(self) -> NDArray[np.int8]:
        """[row, block, 32]: what each block's scale is multiplied by."""
        if self.quant == "q8_0":
            return self.codes.view(np.int8)
        if self.quant == "ternary":
            pairs = [self.codes >> shift & 3 for shift in (0, 2, 4, 6)]
            return np.concatenate(pairs, axis=2).view(np.int8) - np.int8(1)
        return np.concatenate([self.codes & 15, self.codes >> 4], axis=2).view(np.int8) - np.int8(8)

    def floats(self, columns: int) -> Floats:
        if self.quant == "f32":
            values = self.codes.view(np.float32)
        else:
            values = self.integers() * self.scales.astype(np.float32)[..., None]
        return values.reshape(len(values), -1)[:, :columns]


def in_blocks(values: Floats) -> Floats:
    """[row, column] -> [row, block, 32], padded with zeros."""
    if spare := -values.shape[1] % BLOCK:
        values = np.pad(values, ((0, 0), (0, spare)))
    return np.require(values, np.float32, ["C", "W", "A"]).reshape(len(values), -1, BLOCK)


def quantise(values: Floats | Blocks, quant: str) -> Blocks:
    """Round to `quant`. Blocks that are in it already, or that widen to it, lose nothing."""
    if isinstance(values, Blocks):
        if values.quant == quant:
            return values
        if quant == "q8_0" and values.quant != "f32":
            return Blocks(quant, values.scales, values.integers().view(np.uint8))
        values = values.floats(values.codes.shape[1] * BLOCK)
    if quant == "ternary":
        return _ternarise(values)
    blocks = in_blocks(values)
    scales: NDArray[Any] = np.zeros(blocks.shape[:2], np.float32)
    if quant == "f32":
        return Blocks(quant, scales.astype(np.float16), blocks.view(np.uint8))
    codes = np.empty((*scales.shape, QUANTS[quant].code_bytes), np.uint8)
    _find_extremes(blocks.reshape(-1).view(np.uint32), scales.reshape(-1).view(np.uint32))
    # In Q4_0 the extreme weight, with its sign, becomes -8. In Q8_0 its magnitude becomes 127.
    scales = scales / np.float32(-8) if quant == "q4_0" else np.abs(scales) / np.float32(127)
    with np.errstate(all="ignore"):
        inverses = np.where(np.abs(scales) > 1e-30, 1 / scales, np.float32(0))
    rounding = _round_q4_0 if quant == "q4_0" else _round_q8_0
    rounding(blocks.reshape(-1), inverses.reshape(-1), codes.reshape(-1))
    return Blocks(quant, scales.astype(np.float16), codes)


def _ternarise(values: Floats) -> Blocks:
    """A row's scale is its mean magnitude. A row that is ternary already keeps the scale it has."""
    sizes = np.abs(values)
    largest = sizes.max(axis=1, keepdims=True)
    already = ((sizes == largest) | (sizes == 0)).all(axis=1, keepdims=True)
    scales = np.where(already, largest, sizes.mean(axis=1, keepdims=True))
    blocks = in_blocks(values)
    half = scales[..., None] / 2
    trits = (blocks > half).view(np.uint8) + (blocks >= -half).view(np.uint8)  # 0, 1 or 2
    quarters = trits.view(np.uint64)  # eight columns at a time
    codes = (
        quarters[..., :1]
        | quarters[..., 1:2] << 2
        | quarters[..., 2:3] << 4
        | quarters[..., 3:] << 6
    )
    return Blocks(
        "ternary", scales.astype(np.float16).repeat(blocks.shape[1], axis=1), codes.view(np.uint8)
    )


@jitted
def _find_extremes(bits: NDArray[np.uint32], extremes: NDArray[np.uint32]) -> None:
    """Each block's first weight of the largest magnitude. Magnitudes order as their bits do, and
    unlike a search among floats, a maximum of integers becomes vector code."""
    for block in range(len(extremes)):
        best = 0
        for j in range(32):
            best = max(best, int(bits[np.uint64(32 * block + j)] & 0x7FFFFFFF) * 32 + 31 - j)
        extremes[block] = bits[32 * block + 31 - best % 32]


@jitted
def _round_q4_0(values: Floats, inverses: Floats, codes: Bytes) -> None:
    for block in range(len(inverses)):
        inverse = inverses[block]
        offset = np.float32(8.5)
        for j in range(16):  # an unsigned index needs no check for being negative
            low = np.int32(values[np.uint64(32 * block + j)] * inverse + offset)
            high = np.int32(values[np.uint64(32 * block + 16 + j)] * inverse + offset)
            codes[np.uint64(16 * block + j)] = np.minimum(low, 15) | np.minimum(high, 15) << 4


@jitted
def _round_q8_0(values: Floats, inverses: Floats, codes: Bytes) -> None:
    for block in range(len(inverses)):
        inverse = inverses[block]
        for j in range(32):
            scaled = values[np.uint64(32 * block + j)] * inverse
            codes[np.uint64(32 * block + j)] = np.int32(scaled + np.copysign(0.5, scaled))
