"""The column of controls. It shows a subject, and reports what the user changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import ipywidgets as widgets

from cflow.host.limits import usable_cores
from cflow.model.presets import PRESETS, SIZES
from cflow.model.quant import QUANTS
from cflow.model.spec import ROUTINGS
from cflow.runtime.options import ACTIVATIONS, SCHEDULES, STORAGES
from cflow_lab.applicability import why_disabled
from cflow_lab.figures.markup import small
from cflow_lab.settings import WIRING_KNOBS, Settings
from cflow_lab.subject import Subject

TILE_ROWS = (8, 16, 32, 64, 128, 256, 512, 1024)
TILE_COLUMNS = (32, 64, 128, 256, 512, 1024, 4096, 16384)
_DISK_CAPS = (0.0, 0.05, 0.2, 0.5, 1.0, 2.0)
_LABELS: dict[str, dict[Any, str]] = {
    "threads": {0: "auto"},
    "disk_gb_per_second": {0: "the disk's own"},
    "size": {"tiny": "tiny (trained)"},
}
_MAIN = (
    "preset",
    "size",
    "dense_delay",
    "expert_delay",
    "top_k",
    "tile_rows",
    "tile_columns",
    "row_major",
)
_HELP = {
    "preset": ("preset", "One of the paper's architectures"),
    "size": ("size", "Only tiny is trained. The others have random weights, for timing"),
    "dense_delay": ("δd, dense", "The dense FFN reads an input that is this many layers old"),
    "expert_delay": ("δe, experts", "The experts' output is added this many layers late"),
    "top_k": ("top-k", "Experts that each token reads in a layer"),
    "tile_rows": ("tile rows", "Rows in a tile of weights"),
    "tile_columns": ("tile cols", "Columns in a tile of weights"),
    "row_major": ("row-major, without tiles", "The paper's baseline"),
    "model": ("model", "A path, a hub id or a config.json; then press Enter"),
    "prompt": ("prompt", "Press Enter to apply it"),
    "chat": ("use the chat template", "For instruction models"),
    "routing": ("routing", "Whether the router sees the dense FFN's output"),
    "quant": ("weights", "How the weights are stored"),
    "activations": ("activations", "The paper uses f32"),
    "threads": ("threads", "Workers"),
    "schedule": ("schedule", "dataflow lets stages overlap; barrier runs one at a time"),
    "storage": ("storage", "Where the experts are"),
    "disk_gb_per_second": ("disk GB/s", "An emulated cap on the disk's speed"),
}


def _thread_choices() -> list[int]:
    cores = usable_cores()
    return sorted({0, 1, 2, cores, *(n for n in (3, 4, 6, 8, 12, 16, 24, 32, 64) if n < cores)})


class Controls(widgets.VBox):
    def __init__(self, on_change: Callable[[str, Any], None]) -> None:
        self._on_change = on_change
        self._showing = set[int]()
        choices: dict[str, Any] = {
            "preset": PRESETS,
            "size": SIZES,
            "routing": ROUTINGS,
            "quant": QUANTS,
            "activations": ACTIVATIONS,
            "threads": _thread_choices(),
            "schedule": SCHEDULES,
            "storage": STORAGES,
            "disk_gb_per_second": _DISK_CAPS,
        }
        self.by_name: dict[str, Any] = {
            name: widgets.Dropdown(options=_labelled(name, c)) for name, c in choices.items()
        }
        self.by_name |= {
            name: widgets.IntSlider(max=1) for name in ("dense_delay", "expert_delay", "top_k")
        }
        for name, steps in (("tile_rows", TILE_ROWS), ("tile_columns", TILE_COLUMNS)):
            self.by_name[name] = widgets.SelectionSlider(options=_labelled(name, steps))
        self.by_name |= {name: widgets.Checkbox(indent=False) for name in ("row_major", "chat")}
        self.by_name |= {
            name: widgets.Text(continuous_update=False) for name in ("model", "prompt")
        }
        self.by_name["model"].placeholder = "a path or a hub id"
        for name, control in self.by_name.items():
            control.description, control.tooltip = _HELP[name]
            control.add_class(f"cf-{name}")
            control.observe(lambda change, name=name: self._changed(name, change.new), "value")
        self._reasons = widgets.HTML()
        rare = widgets.VBox([self.by_name[name] for name in _HELP if name not in _MAIN])
        folded = widgets.Accordion([rare], titles=["More settings"])
        super().__init__([*(self.by_name[name] for name in _MAIN), self._reasons, folded])
        self.add_class("cf-controls")

    def show(self, subject: Subject) -> None:
        settings = subject.settings
        spec = subject.spec
        reasons = why_disabled(subject)
        limits = {
            "dense_delay": (0, spec.layers),
            "expert_delay": (0, spec.layers),
            "top_k": (min(spec.experts, 1), max(spec.experts, 1)),
        }
        with self._quietly():
            for name, control in self.by_name.items():
                value = getattr(spec if name in WIRING_KNOBS else settings, name)
                if name in limits:
                    control.min = 0
                    control.max, control.min = reversed(limits[name])
                self._set(name, value)
                control.disabled = name in reasons
                control.tooltip = reasons.get(name, _HELP[name][1])
        in_sight = dict.fromkeys(why for name, why in reasons.items() if name in _MAIN)
        self._reasons.value = "".join(map(small, in_sight))

    def show_settings(self, settings: Settings) -> None:
        """For settings that made no model, so that the user can see and mend them."""
        with self._quietly():
            for name in self.by_name.keys() - set(WIRING_KNOBS):
                self._set(name, getattr(settings, name))

    def _set(self, name: str, value: Any) -> None:
        control = self.by_name[name]
        known = [option for _, option in getattr(control, "options", ())]
        if known and value not in known:  # a saved state can hold a value between the steps
            control.options = _labelled(name, sorted([*known, value]))
        control.value = value

    def _changed(self, name: str, value: Any) -> None:
        if get_ident() not in self._showing:
            self._on_change(name, value)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Changes made by this thread are not the user's. Another thread's still are."""
        self._showing.add(get_ident())
        try:
            yield
        finally:
            self._showing.discard(get_ident())


def _labelled(name: str, values: Any) -> list[tuple[str, Any]]:
    labels = _LABELS.get(name, {})
    return [(labels.get(value, str(value)), value) for value in values]
