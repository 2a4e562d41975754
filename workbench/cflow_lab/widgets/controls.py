"""A control for each declared setting. They show a subject, and report what the user changes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import ipywidgets as widgets

from cflow.errors import require
from cflow.host.units import size_text
from cflow.weights.tiles import tile_name
from cflow_lab.drawing.markup import small
from cflow_lab.session.declaration import (
    Choice,
    Declaration,
    LayerList,
    LayerRange,
    Slider,
    Switch,
    TextBox,
)
from cflow_lab.session.layers import largest, layers_text, parse_layers, runs_of
from cflow_lab.session.settings import DECLARATIONS, Settings
from cflow_lab.session.subject import Subject
from cflow_lab.session.tile_size import TILE_HELP, TILE_LABEL, tile_settings, tile_steps, typed_tile
from cflow_lab.session.wiring import SPEC_KNOBS, WIRING_KNOBS, knob_of, reading_of
from cflow_lab.widgets.compatibility import set_tooltip
from cflow_lab.widgets.knob import Knob

TILE = "tile"  # the one control that is not a setting of its own


class Controls:
    def __init__(
        self, on_change: Callable[[str, Any], None], lock: AbstractContextManager[Any]
    ) -> None:
        """Make every control. `lock` is held by whoever calls `show`."""
        self._on_change, self._lock = on_change, lock
        self._showing = set[int]()  # the threads that are inside `_quietly`
        self.by_name = {name: self._control(d) for name, d in DECLARATIONS.items()}
        self.by_name[TILE] = Knob(
            lock,
            tile_name,
            typed_tile,
            label=TILE_LABEL,
            meaning="How the weights are cut up",
            help=TILE_HELP,
        )
        for name, control in self.by_name.items():
            control.add_class(f"cf-{name}").observe(partial(self._changed, name), "value")
        self.reasons = widgets.HTML()

    def group(self, *, large: bool) -> list[Any]:
        """The controls of the large knobs, or those of all the other settings."""
        return [self.by_name[name] for name, d in DECLARATIONS.items() if d.is_large == large]

    def show(self, settings: Settings, subject: Subject | None) -> None:
        """Put the settings into the controls. Without a subject, the settings made no model. They
        are shown so as to be mended."""
        reasons = subject.why_disabled if subject else dict.fromkeys(WIRING_KNOBS, "")
        with self._quietly():
            self.by_name[TILE].show(tile_steps(settings.tile), settings.tile)
            for name, declaration in DECLARATIONS.items():
                control, value = self.by_name[name], getattr(settings, name)
                if subject and name in SPEC_KNOBS:
                    value = knob_of(subject.spec, name)
                elif subject and name == "wiring":
                    value = reading_of(subject.spec) or "delayed"
                if isinstance(declaration.control, Slider):
                    steps = declaration.control.steps(subject.spec) if subject else ()
                    control.show(sorted({*steps, largest(value or 0)}), largest(value or 0))
                elif isinstance(declaration.control, LayerRange):
                    control.value = layers_text(range(value[0], value[1] + 1) if value else ())
                elif isinstance(declaration.control, LayerList):
                    control.value = layers_text(value or ())
                elif isinstance(declaration.control, Choice) and value is not None:
                    value = largest(value)
                    if list(control.options) != (options := _options(declaration, value, subject)):
                        control.options = options
                    control.value = value
                elif value is not None:
                    control.value = False if name == "chat" and name in reasons else value
                control.disabled = name in reasons
                if isinstance(control, Knob):
                    control.help = reasons.get(name) or declaration.help
                else:
                    set_tooltip(control, reasons.get(name) or declaration.help)
        in_sight = (why for name, why in reasons.items() if DECLARATIONS[name].is_large)
        uneven = [subject.layers_remark] if subject else []
        self.reasons.value = small(" ".join(dict.fromkeys([*uneven, *in_sight])).strip())

    def _control(self, declaration: Declaration) -> Any:
        label, reminder = declaration.label, declaration.reminder
        box = partial(widgets.Text, description=label, continuous_update=False)
        match declaration.control:
            case Choice():
                return widgets.Dropdown(options=_options(declaration), description=label)
            case Slider():
                return Knob(self._lock, label=label, reminder=reminder, meaning=declaration.meaning)
            case LayerRange():
                return box(placeholder="all, or such as 2-4")
            case LayerList():
                return box(placeholder="such as 2, 4-5")
            case Switch():
                return widgets.Checkbox(description=f"{label} {reminder}".strip(), indent=False)
            case TextBox(placeholder):
                return box(placeholder=placeholder)

    def _changed(self, name: str, change: Any) -> None:
        if get_ident() not in self._showing:
            self._on_change(name, change.new)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Report no change of a control meanwhile. Changes made by this thread are not the user's.
        Another thread's still are."""
        self._showing.add(get_ident())
        try:
            yield
        finally:
            self._showing.discard(get_ident())


def changes_for(name: str, value: Any) -> dict[str, Any]:
    """The settings that a control's value stands for."""
    if name == TILE:
        return tile_settings(value)
    match DECLARATIONS[name].control:
        case LayerList():
            value = parse_layers(name, value)
        case LayerRange():
            layers = () if value.strip() == "all" else parse_layers(name, value)
            require(len(runs_of(layers)) < 2, f"{name} must be one run of layers, such as 2-4.")
            value = (min(layers), max(layers)) if layers else None
    return {name: value}


def _options(
    declaration: Declaration, value: Any = None, subject: Subject | None = None
) -> list[tuple[str, Any]]:
    """The entries of a drop-down list. Python, or a saved state, can give a value between those
    that are listed."""
    assert isinstance(declaration.control, Choice)
    values = list(declaration.control.values)
    if value is not None and value not in values:
        values = sorted([*values, value])
    share_of = declaration.control.share_of
    whole = share_of(subject) if share_of and subject else 0
    return [
        (declaration.words(one) + (f", {size_text(one * whole)}" if whole and one else ""), one)
        for one in values
    ]
