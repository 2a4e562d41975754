"""A panel: a piece of HTML that a function draws, and that the page updates in place."""

from collections.abc import Callable
from pathlib import Path

import anywidget
import traitlets

from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.scripts import CHART_SCRIPT

Content = Answer | str  # a string is HTML that has no numbers to take away
NOT_CURRENT = "cf-not-current"  # the style sheet greys out such a panel, and labels it


class Panel(anywidget.AnyWidget):
    _esm = CHART_SCRIPT + (Path(__file__).parent / "panel.js").read_text(encoding="utf-8")
    value = traitlets.Unicode().tag(sync=True)

    def __init__(
        self, draw: Callable[[], Content], *, live: bool = False, has_data: bool = True
    ) -> None:
        """Make a panel that shows what `draw` gives. A `live` panel is redrawn for every sample of
        the live run."""
        super().__init__()
        self.draw, self.live, self.has_data = draw, live, has_data
        self.add_class("cf-panel")
