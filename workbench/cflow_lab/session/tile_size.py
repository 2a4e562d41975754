"""The tile size as one knob, which stands for three settings: rows, columns and row-major."""

import re
from typing import Any

from cflow.errors import require
from cflow.weights.tiles import ROW_MAJOR, Tile

_USUAL: tuple[Tile, ...] = ((8, 32), (16, 64), (32, 128), (128, 256), (256, 1024), (1024, 4096))
_ROW_MAJOR_TEXT = "row-major"


def tile_steps(current: Tile) -> list[Tile]:
    """Row-major, and then tiles by their area."""
    tiles = {tile for tile in (*_USUAL, current) if isinstance(tile, tuple)}
    return [ROW_MAJOR, *sorted(tiles, key=lambda tile: (tile[0] * tile[1], tile))]


def tile_text(tile: Tile) -> str:
    return _ROW_MAJOR_TEXT if tile == ROW_MAJOR else f"{tile[0]}×{tile[1]}"


def typed_tile(text: str) -> Tile | str:
    if found := re.fullmatch(r"\s*(\d{1,9})\s*[×xX*]\s*(\d{1,9})\s*", text):
        return int(found[1]), int(found[2])
    return ROW_MAJOR if text.strip().lower() == _ROW_MAJOR_TEXT else text


def tile_settings(tile: Any) -> dict[str, Any]:
    if tile == ROW_MAJOR:
        return {"row_major": True}
    require(
        isinstance(tile, tuple),
        f"The tile size must be rows by columns, such as 64x128, or row-major, not {tile!r}.",
    )
    return {"row_major": False, "tile_rows": tile[0], "tile_columns": tile[1]}
