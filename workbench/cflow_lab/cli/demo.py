"""Exporting the first screen as a page that needs no Python."""

import argparse
from typing import Any

from cflow.errors import require
from cflow.host.files import replacing
from cflow.host.units import size_text
from cflow.weights.tiles import Tile
from cflow_lab.cli.common import Arguments, chosen, command, flag_of, parse_tile
from cflow_lab.cli.output import progress_bar, show
from cflow_lab.cli.targets import check_output
from cflow_lab.demo.grid import ROUNDS, Grid
from cflow_lab.session.tile_size import spelt

_KNOBS = {"dense_delay": "δd", "expert_delay": "δe", "top_k": "top-k", "tile": "the tile"}


def add_commands(commands: Any) -> None:
    parser = command(commands, "demo", demo)
    parser.add_argument("file", metavar="FILE.html", help="the page to write")
    group = parser.add_argument_group(
        "the grid",
        "Every combination is recorded, on the emulated disk and in RAM. A knob's opening value is "
        "always included.",
    )
    for knob, name in _KNOBS.items():
        group.add_argument(
            flag_of(knob),
            type=_tiles if knob == "tile" else _numbers,
            metavar=",".join(map(spelt, Grid().steps(knob))),
            help=f"the values of {name} (default: as shown)",
        )
    group.add_argument(
        "--rounds",
        type=int,
        default=ROUNDS,
        metavar="N",
        help="how often each setting is timed (default: %(default)s)",
    )


def demo(given: Arguments) -> None:
    """Record the workbench's first screen on this CPU, as one HTML file whose knobs work."""
    from cflow_lab.demo.page import demo_page

    path = check_output(given, given.file)
    require(path.suffix.lower() in (".html", ".htm"), f"The name {path.name!r} must end in .html.")
    grid = Grid(**chosen(given, _KNOBS))
    with progress_bar(f"Recording {len(grid.points)} settings", "step") as progress:
        page = demo_page(grid, progress, given.rounds)
    with replacing(path) as partial:
        partial.write_bytes(page)
    written = {"out": path, "settings": len(grid.points), "file_bytes": len(page)}
    show(given, f"Wrote {path}: {len(grid.points)} settings in {size_text(len(page))}.", written)


def _numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(word) for word in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of whole numbers. Write it as 0,1,2."
        ) from None


def _tiles(text: str) -> tuple[Tile, ...]:
    return tuple(parse_tile(word.strip()) for word in text.split(","))
