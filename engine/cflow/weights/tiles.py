"""The order of a matrix's bytes.

A matrix is cut into bands of `rows` rows, and each band into tiles of `columns` columns. Tiles
are stored in the order they are consumed: band by band, left to right. Inside a tile, rows are
grouped into panels of 8. For each quant block of 32 columns a panel holds its 8 scales, and then
the codes in 32-byte vectors of which lane r is four bytes of row r. One lane is one row, so a
kernel never has to add across lanes.

Row-major is the usual layout, and the paper's baseline: one whole row after another.

In both, if the format has one scale for each row, those scales follow the matrix.
"""

from collections.abc import Iterator

import numpy as np

from cflow.errors import CflowError, check_int, require
from cflow.host.memory import Bytes
from cflow.quants.formats import BLOCK, QUANTS, Blocks

Tile = tuple[int, int] | str  # (rows, columns), or ROW_MAJOR
ROW_MAJOR = "row_major"
DEFAULT_TILE = (128, 256)
PANEL = 8


def check_tile(tile: object) -> Tile:
    if isinstance(tile, str) and tile == ROW_MAJOR:
        return ROW_MAJOR
    if not isinstance(tile, tuple | list) or len(tile) != 2:
        raise CflowError(f"tile must be (rows, columns) or 'row_major', not {tile!r}.")
    rows = check_int("A tile's rows", tile[0], PANEL, 1 << 24)
    columns = check_int("A tile's columns", tile[1], BLOCK, 1 << 24)
    require(
        rows % PANEL == 0 and columns % BLOCK == 0,
        f"A tile of {rows}×{columns} is impossible: its rows must be a multiple of {PANEL} and "
        f"its columns a multiple of {BLOCK}. Try (128, 256).",
    )
    return rows, columns


def tile_name(tile: Tile) -> str:
    return "row-major" if isinstance(tile, str) else f"{tile[0]}×{tile[1]}"


def pack(matrix: Blocks, tile: Tile, target: Bytes) -> None:
    """Write `matrix`, whose rows are a whole number of panels, into `target` in tile order."""
    rows = len(matrix.codes)
    quant = QUANTS[matrix.quant]
    target, row_scales = np.split(target, [len(target) - rows * quant.row_scale_bytes])
    if quant.row_scale_bytes:
        row_scales.view(np.float32)[:] = matrix.scales[:, 0]
    if isinstance(tile, str):
        target.reshape(rows, -1)[:] = matrix.to_bytes()[:, : len(target) // rows]
        return
    for stored, plain in _matching_views(matrix, tile, target):
        stored[...] = plain


def unpack(source: Bytes, quant: str, rows: int, blocks: int, tile: Tile) -> Blocks:
    source, row_scales = np.split(source, [len(source) - rows * QUANTS[quant].row_scale_bytes])
    if isinstance(tile, str):
        return Blocks.from_bytes(
            quant, np.hstack([part.reshape(rows, -1) for part in (source, row_scales)])
        )
    matrix = Blocks.zeros(quant, rows, blocks)
    if len(row_scales):
        matrix.scales[:] = row_scales.view(np.float32)[:, None]
    for stored, plain in _matching_views(matrix, tile, source):
        plain[...] = stored
    return matrix


def _matching_views(
    matrix: Blocks, tile: tuple[int, int], data: Bytes
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of views, one into the tiled `data` and one into `matrix`, of the same values."""
    quant = QUANTS[matrix.quant]
    rows, blocks = matrix.scales.shape
    row_bytes, scale_bytes = blocks * quant.block_bytes, PANEL * quant.scale_bytes
    for top, bottom, height in _equal_runs(rows, tile[0]):
        bands = data[top * row_bytes : bottom * row_bytes].reshape(-1, height * row_bytes)
        for left, right, width in _equal_runs(blocks, tile[1] // BLOCK):
            run = bands[:, left * height * quant.block_bytes : right * height * quant.block_bytes]
            # stored is [band, tile, panel, block, byte], plain is [band, panel, lane, tile, block]
            stored = run.reshape(len(bands), -1, height // PANEL, width, PANEL * quant.block_bytes)
            plain = (len(bands), height // PANEL, PANEL, (right - left) // width, width)
            words = matrix.codes[top:bottom, left:right].view(np.uint32).reshape(*plain, -1)
            yield (
                stored[..., scale_bytes:].view(np.uint32).reshape(*stored.shape[:4], -1, PANEL),
                words.transpose(0, 3, 1, 4, 5, 2),
            )
            if scale_bytes:
                scales = matrix.scales[top:bottom, left:right].reshape(plain)
                yield stored[..., :scale_bytes].view(np.float16), scales.transpose(0, 3, 1, 4, 2)


def _equal_runs(length: int, step: int) -> Iterator[tuple[int, int, int]]:
    """(start, end, size) of the run of whole steps, then of the shorter step at the edge."""
    whole = length // step * step
    if whole:
        yield 0, whole, step
    if whole < length:
        yield whole, length, length - whole
