"""The tile size as one knob, which stands for three settings: rows, columns and row-major."""

import re
from typing import Any

from cflow.errors import require
from cflow.weights.tiles import ROW_MAJOR, Tile

TILE_LABEL = "tile size"
TILE_HELP = (
    "A tile is a rectangle of weights that is read as one piece: rows × columns. Row-major has no "
    "tiles"
)
_USUAL: tuple[Tile, ...] = ((8, 32), (16, 64), (32, 128), (128, 256), (256, 1024), (1024, 4096))


def tile_order(tile: Tile) -> tuple[int, int]:
    """A key that sorts row-major first, and then the tiles by their number of weights."""
    return (tile[0] * tile[1], tile[0]) if isinstance(tile, tuple) else (0, 0)


def tile_steps(current: Tile) -> list[Tile]:
    """The steps of the knob: the usual ones, and the current tile."""
    return sorted({ROW_MAJOR, *_USUAL, current}, key=tile_order)


def typed_tile(text: str) -> Tile:
    """The tile in a text such as "64x128" or "row-major". Any other text is given back as it is."""
    if found := re.fullmatch(r"\s*(\d{1,9})\s*[×xX*,]\s*(\d{1,9})\s*", text):
        return int(found[1]), int(found[2])
    return ROW_MAJOR if text.strip().lower().replace("-", "_") == ROW_MAJOR else text


def tile_settings(tile: Any) -> dict[str, Any]:
    if tile == ROW_MAJOR:
        return {"row_major": True}
    require(
        isinstance(tile, tuple),
        f"The tile size must be rows by columns, such as 64x128, or row-major, not {tile!r}.",
    )
    return {"row_major": False, "tile_rows": tile[0], "tile_columns": tile[1]}


def spelt(value: object) -> str:
    """A tile or any other value as a command line or a link spells it, such as 128x256."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
