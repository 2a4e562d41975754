"""The table of weight formats, and `Blocks`: a matrix in any of them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cflow.errors import check_choice
from cflow.host.memory import Bytes
from cflow.quants import f32, q4_0, q8_0, ternary
from cflow.quants.base import BLOCK, Floats

__all__ = ["BLOCK", "QUANTS", "Blocks", "Floats", "quant_with_bits", "quantise"]

QUANTS = {
    quant.name: quant
    for quant in (
        f32.QUANT,
        q8_0.QUANT,
        q4_0.QUANT,
        ternary.QUANT,
    )
}


def quant_with_bits(bits: int) -> str:
    """The first format in the table whose codes have so many bits."""
    check_choice("bits", bits, sorted({quant.bits for quant in QUANTS.values()}))
    return next(name for name, quant in QUANTS.items() if quant.bits == bits)


@dataclass(frozen=True)
class Blocks:
    """A quantised matrix, row by row. Columns are padded with zeros to a whole quant block."""

    quant: str
    scales: NDArray[np.float16]  # [row, quant block]; a scale for a whole row is repeated
    codes: Bytes  # [row, quant block, code_bytes]

    @classmethod
    def zeros(cls, quant: str, rows: int, blocks: int) -> "Blocks":
        codes = np.zeros((rows, blocks, QUANTS[quant].code_bytes), np.uint8)
        return cls(quant, np.zeros((rows, blocks), np.float16), codes)

    @classmethod
    def from_bytes(cls, quant: str, data: Bytes) -> "Blocks":
        """From [row, bytes] in which each quant block's scale is followed by its codes. If a whole
        row has one scale, the row ends with it."""
        stored = QUANTS[quant]
        data, row_scales = np.split(data, [data.shape[1] - stored.row_scale_bytes], axis=1)
        blocks = data.reshape(len(data), -1, stored.block_bytes)
        if stored.row_scale_bytes:
            scales = np.ascontiguousarray(row_scales).view(np.float32).astype(np.float16)
            scales = scales.repeat(blocks.shape[1], axis=1)
        else:
            scales = np.ascontiguousarray(blocks[..., :2]).view(np.float16)[..., 0]
        return cls(quant, scales, np.ascontiguousarray(blocks[..., stored.scale_bytes :]))

    def to_bytes(self) -> Bytes:
        stored = QUANTS[self.quant]
        scales = np.ascontiguousarray(self.scales)[..., None].view(np.uint8)
        blocks = np.concatenate([scales[..., : stored.scale_bytes], self.codes], axis=2)
        rows = blocks.reshape(len(blocks), -1)
        if stored.row_scale_bytes:
            return np.hstack([rows, self.scales[:, :1].astype(np.float32).view(np.uint8)])
        return rows

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Blocks":
        return Blocks(self.quant, self.scales[rows], self.codes[rows])

    def __setitem__(self, rows: slice | NDArray[np.int64], source: "Blocks") -> None:
        self.scales[rows], self.codes[rows] = source.scales, source.codes

    def integers(self) -> NDArray[np.int8]:
        """[row, quant block, 32]: code - zero_point, which is what the scale multiplies."""
        stored = QUANTS[self.quant]
        return stored.decode(self.codes).view(np.int8) - np.int8(stored.zero_point)

    def floats(self, columns: int) -> Floats:
        stored = QUANTS[self.quant]
        if stored.is_float:
            values = stored.decode(self.codes)
        else:
            values = self.integers() * self.scales.astype(np.float32)[..., None]
        return values.reshape(len(values), -1)[:, :columns]


def quantise(values: Floats | Blocks, quant: str) -> Blocks:
    """Round to `quant`. A matrix that is in it already, or that widens to it, loses nothing."""
    target = QUANTS[quant]
    if isinstance(values, Blocks):
        if values.quant == quant:
            return values
        if target.from_integers and not QUANTS[values.quant].is_float:
            return Blocks(quant, values.scales, target.from_integers(values.integers()))
        values = values.floats(values.codes.shape[1] * BLOCK)
    scales, codes = target.encode(values)
    return Blocks(quant, scales.astype(np.float16), codes)
