"""A Plotly chart that is redrawn from whole figures.

Plotly's own FigureWidget carries 5 MB of JavaScript for each chart, and keeps up a two-way
conversation that does not survive updates from a thread. Here the library is sent once.
"""

import functools
import importlib.util
import json
from pathlib import Path

import anywidget
import traitlets

from cflow_lab.figures.charts import CONFIG, Figure

_HERE = Path(__file__).parent


def plotly_source() -> bytes:
    """plotly.js as installed with the Python package, so that nothing comes from a CDN."""
    package = importlib.util.find_spec("plotly")
    assert package and package.origin
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes()


class _Library(anywidget.AnyWidget):
    _esm = (_HERE / "plotly_library.js").read_text(encoding="utf-8")
    source = traitlets.Bytes().tag(sync=True)


@functools.cache
def _send_library() -> _Library:
    return _Library(source=plotly_source())


class Chart(anywidget.AnyWidget):
    _esm = (_HERE / "chart.js").read_text(encoding="utf-8")
    figure_json = traitlets.Unicode("{}").tag(sync=True)

    def __init__(self) -> None:
        _send_library()
        super().__init__()

    def draw(self, figure: Figure | None) -> None:
        self.figure_json = json.dumps(
            figure | {"config": CONFIG} if figure else {}, allow_nan=False
        )
