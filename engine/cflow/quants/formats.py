"""The table of weight formats, and `Blocks`: a matrix in any of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants import (
    bf16,
    f16,
    f32,
    iq4_nl,
    iq4_xs,
    mxfp4,
    q2_k,
    q3_k,
    q4_0,
    q4_k,
    q5_0,
    q5_1,
    q5_k,
    q6_k,
    q8_0,
    super_blocks,
    ternary,
)
from cflow.quants.base import BLOCK, Fields, Floats, Halves

__all__ = ["BLOCK", "QUANTS", "Blocks", "Floats", "all_floats", "general_quants", "quantise"]

QUANTS = {
    quant.name: quant
    for quant in (
        f32.QUANT,
        bf16.QUANT,
        f16.QUANT,
        q8_0.QUANT,
        q4_0.QUANT,
        ternary.QUANT,
        q5_0.QUANT,
        q5_1.QUANT,
        q4_k.QUANT,
        q5_k.QUANT,
        q6_k.QUANT,
        q3_k.QUANT,
        q2_k.QUANT,
        iq4_nl.QUANT,
        iq4_xs.QUANT,
        mxfp4.QUANT,
    )
}


def general_quants() -> list[str]:
    """The formats that any matrix may have, such as the head alone or the experts alone."""
    return [name for name, quant in QUANTS.items() if not quant.companion]


def all_floats(quant: str) -> bool:
    """Whether no matrix is quantised in a model whose `quant` is this, such as "bf16+f32"."""
    return all(name in QUANTS and QUANTS[name].is_float for name in quant.split("+"))


@dataclass(frozen=True)
class Blocks:
    """A quantised matrix, row by row. Columns are padded with zeros to a whole quant block."""

    quant: str
    scales: NDArray[Any]  # [row, quant block], of `scale_type`; a whole row's scale is repeated
    codes: Bytes  # [row, quant block, code_bytes]
    factors: Halves | None = None  # [row, super-block, factor], if the format has super-blocks

    @classmethod
    def zeros(cls, quant: str, rows: int, blocks: int) -> "Blocks":
        stored = QUANTS[quant]
        codes = np.zeros((rows, blocks, stored.code_bytes), np.uint8)
        scales = np.zeros((rows, blocks), stored.scale_type)
        if not stored.factors:
            return cls(quant, scales, codes)
        factors = np.zeros((rows, blocks // stored.span, stored.factors), np.float16)
        return cls(quant, scales, codes, factors)

    @classmethod
    def from_bytes(cls, quant: str, data: Bytes) -> "Blocks":
        """A matrix from [row, bytes], in which each quant block's scale is followed by its codes.
        If a whole row has one scale, the row ends with it. A format that GGUF has is in GGUF's
        order."""
        stored = QUANTS[quant]
        if stored.from_gguf:
            return cls(quant, *stored.from_gguf(np.ascontiguousarray(data)))
        if stored.is_float and (spare := -data.shape[1] % stored.code_bytes):
            data = np.pad(data, ((0, 0), (0, spare)))  # a file's rows of floats have any length
        data, row_scales = np.split(data, [data.shape[1] - stored.row_scale_bytes], axis=1)
        blocks = data.reshape(len(data), -1, stored.block_bytes)
        if stored.is_float:
            scales = np.zeros(blocks.shape[:2], np.float16)
        elif stored.row_scale_bytes:
            scales = np.ascontiguousarray(row_scales).view(np.float32).astype(np.float16)
            scales = scales.repeat(blocks.shape[1], axis=1)
        else:
            starts = blocks[..., : np.dtype(stored.scale_type).itemsize]
            scales = np.ascontiguousarray(starts).view(stored.scale_type)[..., 0]
        return cls(quant, scales, np.ascontiguousarray(blocks[..., stored.scale_bytes :]))

    def to_bytes(self) -> Bytes:
        stored = QUANTS[self.quant]
        if stored.to_gguf:
            fields = map(np.ascontiguousarray, self.fields())
            return stored.to_gguf(*fields).reshape(len(self.codes), -1)
        scales = np.ascontiguousarray(self.scales)[..., None].view(np.uint8)
        blocks = np.concatenate([scales[..., : stored.scale_bytes], self.codes], axis=2)
        rows = blocks.reshape(len(blocks), -1)
        if stored.row_scale_bytes:
            return np.hstack([rows, self.scales[:, :1].astype(np.float32).view(np.uint8)])
        return rows

    def fields(self) -> Fields:
        return (self.scales, self.codes) + (() if self.factors is None else (self.factors,))

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Blocks":
        return Blocks(self.quant, *(field[rows] for field in self.fields()))

    def __setitem__(self, rows: slice | NDArray[np.int64], source: "Blocks") -> None:
        for field, values in zip(self.fields(), source.fields(), strict=True):
            field[rows] = values

    def terms(self) -> tuple[Floats, Floats]:
        """The scale and the minimum of each half of each quant block, [row, quant block, 2], in
        weight = scale * integer - minimum."""
        stored = QUANTS[self.quant]
        if self.factors is not None:
            return super_blocks.terms(stored, self.scales, self.factors)
        if stored.has_offsets:
            pairs = self.scales[..., None].view(np.float16).astype(np.float32)
            return pairs[..., [0, 0]], -pairs[..., [1, 1]]
        scales = stored.decode_scales(self.scales)[..., None].repeat(2, axis=2)
        return scales, np.zeros_like(scales)

    def integers(self) -> NDArray[np.int8]:
        """[row, quant block, 32]: what the scale multiplies, code - zero_point or a level."""
        stored = QUANTS[self.quant]
        codes = stored.decode(self.codes)
        if stored.levels:
            return np.array(stored.levels, np.int8).take(codes)
        return codes.view(np.int8) - np.int8(stored.zero_point)

    def floats(self, columns: int) -> Floats:
        stored = QUANTS[self.quant]
        if stored.is_float:
            values = stored.decode(self.codes)
        elif stored.factors or stored.has_offsets:
            scales, minimums = self.terms()
            values = self.integers() * scales.repeat(BLOCK // 2, axis=2)
            values -= minimums.repeat(BLOCK // 2, axis=2)
        else:
            values = self.integers() * stored.decode_scales(self.scales)[..., None]
        return values.reshape(len(values), -1)[:, :columns]


def quantise(values: Floats | Blocks, quant: str) -> Blocks:
    """Round to `quant`. A matrix that is in it already, or that widens to it, loses nothing."""
    target = QUANTS[quant]
    if isinstance(values, Blocks):
        if values.quant == quant:
            return values
        has_fp16_scales = values.scales.dtype == np.float16 and not QUANTS[values.quant].is_float
        if target.from_integers and has_fp16_scales:
            return Blocks(quant, values.scales, target.from_integers(values.integers()))
        values = values.floats(values.codes.shape[1] * BLOCK)
    scales, *rest = target.encode(values)
    return Blocks(quant, scales.astype(target.scale_type, copy=False), *rest)
