"""Putting widgets together, showing and hiding them, and closing them again."""

from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets as widgets

from cflow_lab.drawing.scripts import STYLE
from cflow_lab.widgets.link import Link


def surround(root: Any, children: list[Any], link: Link) -> None:
    """Fill a workbench or a lone view: its style sheet, the link to its page, and its children."""
    root.children = [widgets.HTML(f"<style>{STYLE}</style>"), link, *children]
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
    """Close all that a widget holds. ipywidgets keeps every widget alive until it is closed, with
    its layout and its style."""
    for child in [*descendants(widget), widget.layout]:
        for part in (child, getattr(child, "layout", None), getattr(child, "style", None)):
            if isinstance(part, widgets.Widget):
                part.close()
