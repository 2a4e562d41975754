"""What surrounds a workbench or a lone view: the style sheet, and the relay for clicks."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets

_HERE = Path(__file__).parent
STYLE = (_HERE / "style.css").read_text(encoding="utf-8")


class Clicks(anywidget.AnyWidget):
    """A drawing marks what can be clicked with data-click="verb:argument"."""

    _esm = (_HERE / "clicks.js").read_text(encoding="utf-8")

    def __init__(self, on_click: Callable[[str, str], None]) -> None:
        super().__init__()
        self.on_msg(lambda _, message, __: on_click(*str(message).partition(":")[::2]))


def frame(root: Any, children: list[Any], on_click: Callable[[str, str], None]) -> None:
    root.children = [widgets.HTML(f"<style>{STYLE}</style>"), Clicks(on_click), *children]
    root.add_class("cf")


def button(label: str, action: Callable[[], object], **more: Any) -> Any:
    made = widgets.Button(description=label, layout={"width": "auto", "flex": "none"}, **more)
    made.on_click(lambda _: action())
    return made


def show_if(widget: Any, condition: object) -> None:
    widget.layout.display = None if condition else "none"


def descendants(widget: Any) -> Iterator[Any]:
    for child in getattr(widget, "children", ()):
        yield child
        yield from descendants(child)


def close_children(widget: Any) -> None:
    """ipywidgets keeps every widget alive until it is closed, with its layout and its style."""
    for child in [*descendants(widget), widget.layout]:
        for part in (child, getattr(child, "layout", None), getattr(child, "style", None)):
            if isinstance(part, widgets.Widget):
                part.close()
