"""Everything that the controls can set, as one value that can be checked, saved and replayed."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from cflow.errors import check_choice, check_int, check_number, require, use_plain_numbers
from cflow.formats.description import check_version
from cflow.host.files import PathLike, as_path, malformed, read_json, replacing
from cflow.model.presets import PRESETS, SIZES
from cflow.model.quant import QUANTS
from cflow.model.spec import MAX_LAYERS, ROUTINGS
from cflow.model.tiles import ROW_MAJOR, Tile, check_tile
from cflow.runtime.options import ACTIVATIONS, MAX_THREADS, SCHEDULES, STORAGES

STATE_VERSION = 1
WIRING_KNOBS = ("dense_delay", "expert_delay", "routing", "top_k")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A wiring knob that is None is as the preset or the model has it."""

    preset: str = "arch2_4_combined"
    size: str = "tiny"
    model: str = ""  # a path or a hub id, which takes the place of preset and size
    dense_delay: int | None = None
    expert_delay: int | None = None
    routing: str | None = None
    top_k: int | None = None
    tile_rows: int = 128
    tile_columns: int = 256
    row_major: bool = False
    quant: str = "q4_0"
    activations: str = "int8"
    threads: int = 0  # 0 leaves it to the engine
    schedule: str = "dataflow"
    storage: str = "ram"
    disk_gb_per_second: float = 0.0  # 0 is the disk's own speed
    prompt: str = "Once upon a time"
    chat: bool = False

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        choices: dict[str, Any] = {
            "preset": PRESETS,
            "size": SIZES,
            "routing": (None, *ROUTINGS),
            "quant": QUANTS,
            "activations": ACTIVATIONS,
            "schedule": SCHEDULES,
            "storage": STORAGES,
            "row_major": (True, False),
            "chat": (True, False),
        }
        for name, allowed in choices.items():
            check_choice(name, getattr(self, name), allowed)
        limits = {"dense_delay": MAX_LAYERS, "expert_delay": MAX_LAYERS, "top_k": None}
        for name, most in limits.items():
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 0, most)
        for name in ("model", "prompt"):
            require(isinstance(getattr(self, name), str), f"{name} must be text.")
        check_tile((self.tile_rows, self.tile_columns))
        check_int("threads", self.threads, 0, MAX_THREADS)
        check_number("disk_gb_per_second", self.disk_gb_per_second, 0)

    def replace(self, **changes: Any) -> "Settings":
        for name in changes:
            check_choice("A setting", name, [field.name for field in dataclasses.fields(self)])
        return dataclasses.replace(self, **changes)

    def moved(self, **changes: Any) -> "Settings":
        """Like `replace`, with what follows from a change of model or of size."""
        wanted = self.replace(**changes)
        follows: dict[str, Any] = {}
        if (wanted.preset, wanted.model) != (self.preset, self.model):
            follows = dict.fromkeys(WIRING_KNOBS) | {"chat": False}
            # Weights that were trained ternary are run so, and no others are.
            if PRESETS[wanted.preset].get("ternary") and not wanted.model:
                follows["quant"] = "ternary"
            elif self.quant == "ternary":
                follows["quant"] = "q4_0"
        elif wanted.size != self.size:  # sizes differ in depth, and no delay may pass it
            for knob in ("dense_delay", "expert_delay"):
                if delay := getattr(self, knob):
                    follows[knob] = min(delay, SIZES[wanted.size]["layers"])
        return self.replace(**follows | changes)

    @property
    def tile(self) -> Tile:
        return ROW_MAJOR if self.row_major else (self.tile_rows, self.tile_columns)

    @property
    def wiring_changes(self) -> dict[str, Any]:
        return {
            knob: getattr(self, knob) for knob in WIRING_KNOBS if getattr(self, knob) is not None
        }

    def engine_options(self, *, has_experts: bool) -> dict[str, Any]:
        """The settings that apply, as the Engine takes them."""
        options: dict[str, Any] = {"tile": self.tile, "schedule": self.schedule}
        options["activations"] = "f32" if self.quant == "f32" else self.activations
        if self.threads:
            options["threads"] = self.threads
        if self.storage != "ram" and has_experts:
            options["storage"] = self.storage
            if self.disk_gb_per_second:
                options["disk_gb_per_second"] = self.disk_gb_per_second
        return options

    def to_json(self) -> str:
        state = {
            "format": "cflow-lab state",
            "version": STATE_VERSION,
            "settings": dataclasses.asdict(self),
        }
        return json.dumps(state, indent=2) + "\n"

    def save(self, path: PathLike) -> None:
        with replacing(as_path(path)) as partial:
            partial.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> "Settings":
        state = read_json(as_path(path))
        with malformed(path, "workbench state"):
            require(
                state.get("format") == "cflow-lab state", "This is not a saved workbench state."
            )
            check_version(state["version"], STATE_VERSION, "state")
            return cls().replace(**state["settings"])
