"""Where each bit of a file's row goes in a panel. This is found by experiment, for any format.

Loading changes no weight: it only moves bits. A format says how in NumPy, which is easy to read but
takes many passes over the data. So that code is run once on a few probe rows, and what it did to
them becomes a short table, by which one compiled kernel (`retile_kernel.py`) loads every format.

The probes number the bits in binary. In probe k, bit i of the row is digit k of i + 1. So the
values that one bit of the panel has in all the probes spell out where it came from.

A unit is the shortest run of a row that is stored together: a quant block, or a super-block. The
kernel reads it in windows of 16 bytes, which are four words. A field is one row's share of one of
the panel's vectors, such as a scale or four bytes of codes. Each field is made by a few moves:

    field = constant ^ (word << left >> right & mask) ^ (word << left >> right & mask) ^ ...
"""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cflow.host.memory import Bytes
from cflow.quants.formats import BLOCK, QUANTS, Blocks
from cflow.weights.tiles import PANEL, pack

Words = NDArray[np.uint32]
Move = tuple[int, int, int, int]
WINDOW_BYTES = 16
VECTOR_BYTES = 4 * PANEL  # one word of each of a panel's rows
_RANDOM_PROBES = 64


class BitMoves(NamedTuple):
    """A format's tables for the kernel."""

    zero_unit: Bytes  # a unit of a padding row, as a file would have it
    panel_unit_bytes: int  # a unit of each of a panel's rows
    windows: Words  # the offset of each in the unit
    fields: Words  # [field, 4]: its offset in the panel, its bytes, its moves, and its constant
    moves: Words  # [move, 4]: the offset of its word among the windows' vectors, left, right, mask


@functools.cache
def bit_moves(quant: str) -> BitMoves | None:
    """The tables of a format, or None if its loading does more than move and invert bits."""
    marked = Blocks.zeros(quant, PANEL, QUANTS[quant].span)
    zero_unit = marked.to_bytes()[0].copy()
    if QUANTS[quant].row_scale_bytes or len(zero_unit) < WINDOW_BYTES:
        return None
    learnt = _origins(quant, 8 * len(zero_unit))
    if learnt is None:
        return None
    origins, constants = learnt
    for array in marked.fields():
        array.view(np.uint8)[0] = 0xFF
    # Each run of marked bytes is a field of the panel's first row.
    edges = np.flatnonzero(np.diff(_panels(marked)[0], prepend=0, append=0))
    spans = edges.reshape(-1, 2).tolist()
    sources = [origins[8 * start : 8 * stop] for start, stop in spans]
    # Codes often follow a scale of 2 bytes. Windows that start where they do need half the moves.
    windows, moves = min(
        (_moves(sources, len(zero_unit), first) for first in {0, len(zero_unit) % 4}),
        key=lambda found: sum(map(len, found[1])),
    )
    fields = [
        (start, stop - start, len(own), int.from_bytes(constants[start:stop], "little"))
        for (start, stop), own in zip(spans, moves, strict=True)
    ]
    tables = windows, fields, [move for own in moves for move in own]
    return BitMoves(zero_unit, len(constants), *(np.array(table, np.uint32) for table in tables))


def _panels(matrix: Blocks) -> Bytes:
    """[panel, byte] of a matrix that is one unit wide."""
    quant, count = QUANTS[matrix.quant], len(matrix.codes) // PANEL
    panels = np.zeros((count, quant.span * quant.panel_block_bytes), np.uint8)
    pack(matrix, (PANEL, BLOCK * quant.span), panels.reshape(-1))
    return panels


def _origins(quant: str, bits: int) -> tuple[list[int], bytes] | None:
    """For each bit of a panel whose rows are all alike, the bit of the row that it follows, or -1.
    With it comes the panel that rows of zeros give. Random rows check what the probes suggest."""
    digits = np.arange(bits.bit_length())[:, None]
    numbering = np.arange(1, bits + 1) >> digits & 1
    random = np.random.default_rng(0).integers(2, size=(_RANDOM_PROBES, bits))
    probes = np.vstack([np.zeros(bits, int), numbering, random]).astype(np.uint8)
    rows = np.packbits(probes, axis=1, bitorder="little").repeat(PANEL, axis=0)
    with np.errstate(all="ignore"):
        panels = _panels(Blocks.from_bytes(quant, rows))
    changed = np.unpackbits(panels ^ panels[0], axis=1, bitorder="little")
    numbers = (changed[1 : 1 + len(digits)] << digits).sum(axis=0)
    expected = np.pad(probes, ((0, 0), (1, 0))).take(numbers, axis=1, mode="clip")
    return ((numbers - 1).tolist(), panels[0].tobytes()) if (changed == expected).all() else None


def _moves(
    sources: list[list[int]], unit_bytes: int, first: int
) -> tuple[list[int], list[list[Move]]]:
    """Windows from byte `first` on, and each field's moves. `sources` has the origin of each bit of
    each field. Bits that come from one word and go equally far share a move."""
    # No window reaches beyond the unit, so the last ones may overlap those before.
    windows = [min(at, unit_bytes - WINDOW_BYTES) for at in range(first, unit_bytes, WINDOW_BYTES)]
    windows += [0] * (first > 0)
    moves = []
    for origins in sources:
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for bit, origin in enumerate(origins):
            if origin >= 0:
                window = (origin // 8 - first) // WINDOW_BYTES % len(windows)
                word, place = divmod(origin - 8 * windows[window], 32)
                masks[4 * window + word, bit - place] |= 1 << bit
        moves.append(
            [
                (VECTOR_BYTES * word, max(shift, 0), max(-shift, 0), mask)
                for (word, shift), mask in masks.items()
            ]
        )
    return windows, moves
