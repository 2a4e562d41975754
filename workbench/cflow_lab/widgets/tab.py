"""A tab holds one or more views, and shows one of them at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field

import ipywidgets as widgets

from cflow_lab.widgets.assembly import show_if
from cflow_lab.widgets.view import View


@dataclass(frozen=True)
class Tab:
    title: str
    views: dict[str, tuple[str, type[View]]]  # name -> (the label of its button, its class)
    only_alone: dict[str, type[View]] = field(default_factory=dict)  # for `view`, by name


class TabPage(widgets.VBox):
    """A tab on screen. A view is built when it is first shown, so opening the workbench costs only
    one."""

    def __init__(self, tab: Tab, on_choice: Callable[[], None]) -> None:
        self.tab = tab
        options = [(label, name) for name, (label, _) in tab.views.items()]
        self.choice = widgets.ToggleButtons(options=options).add_class("cf-choices")
        self.choice.observe(lambda _: on_choice(), "value")
        show_if(self.choice, len(options) > 1)
        super().__init__([self.choice])
