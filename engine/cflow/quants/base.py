"""What a weight format has to say about itself, and the parts that formats share.

Each row of a matrix is cut into quant blocks of 32 weights. A quant block holds a small integer
code for each weight, and one scale:

    weight = scale * (code - zero_point)

In some formats eight quant blocks also share a factor or two: see `super_blocks.py`. In others a
code stands for one of 16 levels that are not evenly spaced: weight = scale * levels[code].

To add a format, copy `q4_0.py`, and add a line to the table in `formats.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.model.maths import Floats as Floats
from cflow.simd import lazy as v
from cflow.simd.jit import jitted

Quad = tuple[int, int, int, int]  # the addresses of four quant blocks of one row
Halves = NDArray[np.float16]
Pairs = NDArray[np.int16]  # two small integers in each, which stand for a quant block's scale
Fields = tuple[NDArray[Any], ...]  # the scales, the codes and, if there are any, the factors
BLOCK = 32
SUPER_BLOCK = 8  # quant blocks
# AVX2 multiplies unsigned bytes by signed ones, and adds each two neighbouring products in 16 bits.
# IQ4's levels reach 241 once they are unsigned, so two neighbouring activations must not add up to
# more than 32,767 / 241 = 135. Their scale is chosen for this sum, to which rounding may add 1.
PAIR_LIMIT = 134


@dataclass(frozen=True, kw_only=True)
class Quant:
    """A weight format: its sizes, and the functions that round to it and read it."""

    name: str
    bits: int  # of one code. Codes of 8 bits are signed
    code_bytes: int  # of one quant block: a multiple of 4
    scale_bytes: int = 2  # before each quant block's codes: usually an fp16, or two of them
    row_scale_bytes: int = 0  # 4 if instead a whole row has one scale, a float32
    lane_bytes: int = 4  # how many bytes of one row's codes a panel keeps together
    factors: int = 0  # fp16 numbers before each super-block: 2 with a minimum, 1 without
    has_half_scales: bool = False  # whether the two halves of a quant block have a scale each
    zero_point: int = 0
    levels: tuple[int, ...] = ()  # in place of a zero point: what each of 16 codes stands for
    activation_bits: int = 8  # what its input is rounded to: 8 or 7 bits, or 32 for not at all

    # Floats [row, column] -> scales [row, quant block], and bytes [row, quant block, code_bytes].
    # A format with super-blocks adds its factors, [row, super-block, factor].
    encode: Callable[[Floats], Fields]
    # Those bytes -> the codes, [row, quant block, 32].
    decode: Callable[[Bytes], NDArray[Any]]
    # `decode` in vector code, for the quant blocks at a and b of two panels (see weights/tiles.py).
    # It returns their 16 scales and 8 vectors of codes. Lane r of vector k is four bytes: the
    # codes of row r in columns 4k to 4k + 3. Every tiled kernel is made from this one function.
    # With offsets, the scales are a pair of vectors, of which the second is minus the offsets.
    # A format of floats returns only the two columns at a and b, each as 16 float32 numbers.
    unpack: Callable[[int, int], v.Vec]

    # The rest is optional. Stored scales -> floats, if converting their type does not do that.
    decode_scales: Callable[[NDArray[Any]], Floats] = lambda scales: scales.astype(np.float32)
    # The row-major baseline needs an unpack of a Quad for each kind of activations. For "int8" it
    # returns two vectors: columns 0 to 15 of the four quant blocks, then columns 16 to 31. For
    # "f32" it returns a vector of 32 codes for each quant block.
    row_major: dict[str, Callable[[Quad], v.Vec]] = field(default_factory=dict)
    row_major_stand_in: str | None = None  # or else the format that row-major stores instead
    narrow_stand_in: str | None = None  # for a matrix whose rows are not whole super-blocks
    gguf_type: str | None = None  # the GGUF type that has the same values
    gguf_stand_in: str | None = None  # or else one that can hold them
    # If GGUF orders its bytes differently: its [row, byte] -> what `encode` returns, and back.
    from_gguf: Callable[[Bytes], Fields] | None = None
    to_gguf: Callable[..., Bytes] | None = None
    # Only for a format that can hold any other's int8 `code - zero_point`, and so loses nothing.
    from_integers: Callable[[NDArray[np.int8]], Bytes] | None = None
    # Only for a format that is too coarse for all but feed-forward matrices that were trained for
    # it: the format in which the model's other matrices are stored.
    companion: str | None = None

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes

    @property
    def span(self) -> int:
        """How many quant blocks of a row are stored together. A tile is at least this wide."""
        return SUPER_BLOCK if self.factors else 1

    @property
    def panel_block_bytes(self) -> int:
        """One quant block of each of a panel's 8 rows, with their share of the factors."""
        return 8 * self.block_bytes + 8 * 2 * self.factors // SUPER_BLOCK

    @property
    def bytes_per_weight(self) -> float:
        return self.panel_block_bytes / (8 * BLOCK)

    @property
    def needs_small_pairs(self) -> bool:
        """Whether its levels take a whole byte, so that its activations must keep to PAIR_LIMIT."""
        return max(map(abs, self.levels), default=0) >= 32

    @property
    def has_offsets(self) -> bool:
        """Whether an fp16 follows each scale, in weight = scale * code + offset."""
        return self.scale_bytes == 4

    @property
    def scale_type(self) -> type[np.number]:
        """The type of `Blocks.scales`: one byte, a pair of small integers, or one or two fp16."""
        if self.has_offsets:
            return np.uint32
        return np.uint8 if self.scale_bytes == 1 else np.int16 if self.factors else np.float16

    @property
    def is_float(self) -> bool:
        """Whether the codes are the weights themselves, as floats of 16 or 32 bits."""
        return self.activation_bits == 32

    def row_bytes(self, blocks: int) -> int:
        return blocks * self.panel_block_bytes // 8 + self.row_scale_bytes

    def activations(self, wanted: str) -> str:
        """What it multiplies, "int8" or "f32", in an engine that asks for `wanted`."""
        return "f32" if self.is_float else wanted


def in_blocks(values: Floats) -> Floats:
    """[row, column] -> [row, quant block, 32], padded with zeros."""
    if spare := -values.shape[1] % BLOCK:
        values = np.pad(values, ((0, 0), (0, spare)))
    return np.require(values, np.float32, ["C", "W", "A"]).reshape(len(values), -1, BLOCK)


def extremes(blocks: Floats) -> Floats:
    """Each quant block's first weight of the largest magnitude, with its sign."""
    found = np.zeros(blocks.shape[:2], np.float32)
    _find_extremes(blocks.reshape(-1).view(np.uint32), found.reshape(-1).view(np.uint32))
    return found


@jitted
def _find_extremes(bits: NDArray[np.uint32], found: NDArray[np.uint32]) -> None:
    """Fill `found` for `extremes`. A larger magnitude has larger bits, so floats can be compared as
    integers. LLVM turns a maximum of integers into vector code, which it does not do for floats."""
    for block in range(len(found)):
        best = 0
        for j in range(32):
            best = max(best, int(bits[np.uint64(32 * block + j)] & 0x7FFFFFFF) * 32 + 31 - j)
        found[block] = bits[32 * block + 31 - best % 32]


def inverses(scales: Floats) -> Floats:
    """1 / scale, or 0 for a quant block of zeros."""
    with np.errstate(all="ignore"):
        return np.where(np.abs(scales) > 1e-30, 1 / scales, np.float32(0))


@v.helper
def panel_scales(a: int, b: int) -> v.Vec:
    """The fp16 scales with which the quant blocks of two panels start, as 16 floats."""
    return v.from_halves(v.join(v.load(v.I16x8, a), v.load(v.I16x8, b)))


@v.helper
def panel_bytes(a: int, b: int) -> v.Vec:
    """The same for scales of one byte, as 16 signed integers."""
    return v.to_words(v.join(v.load(v.I8x8, a), v.load(v.I8x8, b)))


@v.helper
def panel_words(a: int, b: int, offset: int) -> v.Vec:
    """Four bytes of each of the 16 rows of two panels. The scales take the first 16 bytes of a
    panel's quant block, and each word of codes takes 32."""
    return v.join(v.load(v.I32x8, a + offset), v.load(v.I32x8, b + offset))


def quad_reader(read_block: Callable[[int], v.Vec]) -> Callable[[Quad], v.Vec]:
    """The helper that applies `read_block` to each of four row-major quant blocks."""

    @v.helper
    def read_quad(at: Quad) -> v.Vec:
        return read_block(at[0]), read_block(at[1]), read_block(at[2]), read_block(at[3])

    return read_quad


@v.helper
def quad_bytes(at: Quad, offset: int) -> v.Vec:
    """16 bytes from each of four row-major quant blocks."""
    first = v.join(v.load(v.I32x4, at[0] + offset), v.load(v.I32x4, at[1] + offset))
    return v.join(first, v.join(v.load(v.I32x4, at[2] + offset), v.load(v.I32x4, at[3] + offset)))
