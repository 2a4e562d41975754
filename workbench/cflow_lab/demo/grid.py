"""The settings that a demo holds: every combination of a few values of each knob."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from cflow.weights.tiles import ROW_MAJOR, Tile
from cflow_lab.session.scenarios import FIRST_SCENARIO, ORDINARY, SCENARIOS
from cflow_lab.session.settings import Settings
from cflow_lab.session.tile_size import spelt, tile_order, tile_settings
from cflow_lab.session.wall import SLOW_DISK

SCENARIO = SCENARIOS[FIRST_SCENARIO]
_CONDITIONS = {"disk": SLOW_DISK, "ram": ORDINARY}
ROUNDS = 4  # an even number, so that as many rounds run backwards as forwards


class Point(NamedTuple):
    """One setting. The defaults are those with which the scenario opens."""

    dense_delay: int = 0
    expert_delay: int = 0
    top_k: int = 2
    tile: Tile = Settings().tile
    storage: str = "disk"

    def settings(self, disk_gb_per_second: float) -> Settings:
        changes = self._asdict() | _CONDITIONS[self.storage]
        changes |= tile_settings(changes.pop("tile"))
        changes["disk_gb_per_second"] = disk_gb_per_second
        return Settings(**SCENARIO.settings | changes)

    @property
    def opening(self) -> "Point":
        """What it is compared with: the opening knobs, under its own conditions."""
        return Point(storage=self.storage)

    @property
    def name(self) -> str:
        """What follows the # in a link to it."""
        return "&".join(f"{knob}={spelt(value)}" for knob, value in self._asdict().items())


OPENING = Point()


@dataclass(frozen=True)
class Grid:
    dense_delay: tuple[int, ...] = (0, 1, 2)
    expert_delay: tuple[int, ...] = (0, 1, 2)
    top_k: tuple[int, ...] = (1, 2, 4)
    tile: tuple[Tile, ...] = (ROW_MAJOR, (16, 64), (128, 256))

    def steps(self, knob: str) -> list[Any]:
        """A knob's values, in order. The opening value is always one, since every figure is
        compared with it."""
        if knob == "storage":
            return list(_CONDITIONS)
        values = {*getattr(self, knob), getattr(OPENING, knob)}
        return sorted(values, key=tile_order if knob == "tile" else None)

    @property
    def points(self) -> list[Point]:
        return [Point(*values) for values in product(*map(self.steps, Point._fields))]
