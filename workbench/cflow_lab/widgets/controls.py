"""A control for each declared setting. They show a subject, and report what the user changes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import ipywidgets as widgets

from cflow.host.units import size_text
from cflow_lab.drawing.markup import small
from cflow_lab.session.declaration import (
    Choice,
    Declaration,
    LayerList,
    LayerRange,
    Slider,
    Switch,
    Text,
)
from cflow_lab.session.layers import largest, layers_text
from cflow_lab.session.settings import DECLARATIONS, Settings
from cflow_lab.session.subject import Subject
from cflow_lab.session.wiring import SPEC_KNOBS, WIRING_KNOBS, reading_of
from cflow_lab.widgets.versions import set_tooltip


class NumberSlider(widgets.HBox):
    """A slider over some steps, and a box for any number. ipywidgets' own stepped slider shows a
    number that is typed beside it, but does not apply it."""

    def __init__(self, label: str, on_change: Callable[[int], None]) -> None:
        self.steps = [0]
        # It holds an index. The End key goes to the first `max` that the browser saw, at most.
        self.slider = widgets.IntSlider(max=1024, description=label, readout=False)
        self.box = widgets.IntText()
        self.slider.observe(lambda change: on_change(self._step(change.new)), "value")
        self.box.observe(lambda change: on_change(change.new), "value")
        super().__init__([self.slider, self.box])
        self.add_class("cf-slider")

    def _step(self, index: int) -> int:
        return self.steps[min(index, len(self.steps) - 1)]

    def show(self, steps: Iterable[int], value: int) -> None:
        self.steps = sorted({*steps, value})
        self.slider.max = len(self.steps) - 1
        self.slider.value = self.steps.index(value)
        self.box.value = value


class RangeSlider(widgets.IntRangeSlider):
    """A first and a last layer. It reports None when it spans them all."""

    def __init__(self, label: str, on_change: Callable[[tuple[int, int] | None], None]) -> None:
        super().__init__(value=(0, 1024), max=1024, description=label)
        self.observe(lambda c: on_change(None if c.new == (0, self.max) else c.new), "value")
        self.add_class("cf-range")

    def show(self, layers: int, value: tuple[int, int] | None) -> None:
        self.max = max(layers - 1, 0)
        self.value = value or (0, self.max)


class Controls:
    def __init__(self, on_change: Callable[[str, Any], None]) -> None:
        self._on_change = on_change
        self._showing = set[int]()  # the threads that are inside `_quietly`
        self.by_name = {name: self._control(name, d) for name, d in DECLARATIONS.items()}
        self.reasons = widgets.HTML()

    def group(self, name: str) -> list[Any]:
        return [self.by_name[key] for key, d in DECLARATIONS.items() if d.group == name]

    def show(self, settings: Settings, subject: Subject | None) -> None:
        """Without a subject, the settings made no model. They are shown so as to be mended."""
        reasons = subject.why_disabled if subject else dict.fromkeys(WIRING_KNOBS, "")
        with self._quietly():
            for name, declaration in DECLARATIONS.items():
                control, value = self.by_name[name], getattr(settings, name)
                if subject and name in SPEC_KNOBS:
                    value = getattr(subject.spec, name)
                elif subject and name == "wiring":
                    value = reading_of(subject.spec) or "delayed"
                if isinstance(declaration.control, Slider):
                    steps = declaration.control.steps(subject.spec) if subject else ()
                    control.show(steps, largest(value or 0))
                elif isinstance(declaration.control, LayerRange):
                    control.show(subject.spec.layers if subject else 1, value)
                elif isinstance(declaration.control, LayerList):
                    control.value = layers_text(value or ())
                elif isinstance(declaration.control, Choice) and value is not None:
                    if list(control.options) != (options := _options(declaration, value, subject)):
                        control.options = options
                    control.value = value
                elif value is not None:
                    control.value = False if name == "chat" and name in reasons else value
                for part in _parts(control):
                    part.disabled = name in reasons
                    set_tooltip(part, reasons.get(name) or declaration.help)
        in_sight = (why for name, why in reasons.items() if DECLARATIONS[name].group != "more")
        uneven = [subject.layers_remark] if subject else []
        self.reasons.value = small(" ".join(dict.fromkeys([*uneven, *in_sight])).strip())

    def _control(self, name: str, declaration: Declaration) -> Any:
        label = f"{declaration.label} {declaration.reminder}".strip()
        match declaration.control:
            case Choice():
                control = widgets.Dropdown(options=_options(declaration), description=label)
            case Slider():
                return NumberSlider(label, partial(self._changed, name)).add_class(f"cf-{name}")
            case LayerRange():
                return RangeSlider(label, partial(self._changed, name)).add_class(f"cf-{name}")
            case LayerList():
                control = widgets.Text(
                    description=label, placeholder="such as 2, 4-5", continuous_update=False
                )
            case Switch():
                control = widgets.Checkbox(description=label, indent=False)
            case Text(placeholder):
                control = widgets.Text(
                    description=label, placeholder=placeholder, continuous_update=False
                )
        control.observe(lambda change: self._changed(name, change.new), "value")
        return control.add_class(f"cf-{name}")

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


def _parts(control: Any) -> Iterable[Any]:
    return control.children if isinstance(control, NumberSlider) else [control]


def _options(
    declaration: Declaration, value: Any = None, subject: Subject | None = None
) -> list[tuple[str, Any]]:
    """Python, or a saved state, can give a value between those that are listed."""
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
