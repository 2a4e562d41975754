"""The order of a matrix's bytes.

A matrix is cut into bands of `rows` rows, and each band into tiles of `columns` columns. Tiles
are stored in the order they are consumed: band by band, left to right. Inside a tile, rows are
grouped into panels of 8. For each quant block of 32 columns a panel holds its 8 scales, and then
the codes in 32-byte vectors of which lane r is four bytes of row r. One lane is one row, so a
kernel never has to add across lanes. In f16 a lane is two bytes, which is one weight.

A format with super-blocks has their factors before every eighth quant block, laid out as scales
are. Its tiles are widened to whole super-blocks.

Row-major is the usual layout, and the paper's baseline: one whole row after another.

In both, if the format has one scale for each row, those scales follow the matrix.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from cflow.errors import CflowError, check_int, require
from cflow.host.memory import Bytes, round_up
from cflow.quants.formats import BLOCK, QUANTS, Blocks

Tile = tuple[int, int] | str  # (rows, columns), or ROW_MAJOR
ROW_MAJOR = "row_major"
PAPER_TILE = (128, 256)
WIDE_TILE = (128, 1024)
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


def default_tile(quants: Iterable[str]) -> Tile:
    """Float weights multiply float activations, and 256 of those take 1 KiB of L1. Quantised ones
    multiply int8 activations, so four times as many fit, and the inner loops run for longer."""
    return PAPER_TILE if all(QUANTS[quant].is_float for quant in quants) else WIDE_TILE


def tile_name(tile: Tile) -> str:
    return "row-major" if isinstance(tile, str) else f"{tile[0]}×{tile[1]}"


def tile_blocks(columns: int, quant: str) -> int:
    """The width in quant blocks of a tile that is asked to have so many columns."""
    return round_up(columns // BLOCK, QUANTS[quant].span)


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
    span, factor_bytes, scale_bytes = (
        quant.span,
        PANEL * 2 * quant.factors,
        PANEL * quant.scale_bytes,
    )
    for top, bottom, height in _equal_runs(rows, tile[0]):
        stride = height // PANEL * quant.panel_block_bytes  # one quant block of a whole band
        bands = data[top // PANEL * blocks * quant.panel_block_bytes :]
        bands = bands[: (bottom - top) // height * blocks * stride].reshape(-1, blocks * stride)
        for left, right, width in _equal_runs(blocks, tile_blocks(tile[1], matrix.quant)):
            # Stored values are [band, tile, panel, super-block, block, value, lane], and plain ones
            # are [band, panel, lane, tile, super-block, block, value]. Without super-blocks, each
            # block counts as one.
            outer = len(bands), (right - left) // width, height // PANEL, width // span
            stored = bands[:, left * stride : right * stride].reshape(*outer, -1)
            stored_blocks = stored[..., factor_bytes:].reshape(*outer, span, -1)
            within = np.s_[top:bottom, left:right]
            pairs: list[tuple[Bytes, np.ndarray]] = [
                (
                    stored_blocks[..., scale_bytes:],
                    matrix.codes[within].view(f"u{quant.lane_bytes}"),
                )
            ]
            if scale_bytes:
                pairs.append((stored_blocks[..., :scale_bytes], matrix.scales[within]))
            if matrix.factors is not None:
                factors = matrix.factors[top:bottom, left // span : right // span]
                pairs.append((stored[..., None, :factor_bytes], factors))
            for piece, plain in pairs:
                lanes = piece.view(plain.dtype).reshape(*piece.shape[:5], -1, PANEL)
                plain = plain.reshape(outer[0], outer[2], PANEL, outer[1], *lanes.shape[3:6])
                yield lanes, plain.transpose(0, 3, 1, 4, 5, 6, 2)


def _equal_runs(length: int, size: int) -> Iterator[tuple[int, int, int]]:
    """(start, end, size) of the run of whole pieces, then of the shorter piece at the edge."""
    whole = length // size * size
    if whole:
        yield 0, whole, size
    if whole < length:
        yield whole, length, length - whole
