"""What a page needs in order to draw charts and look like the workbench, with no network."""

import base64
import functools
import gzip
from importlib.resources import files
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
CHART_SCRIPT = (_PACKAGE / "drawing" / "chart.js").read_text(encoding="utf-8")
_SHEETS = [_PACKAGE / "drawing" / "style.css", *sorted(_PACKAGE.glob("[vw]*/**/*.css"))]
STYLE = "".join(sheet.read_text(encoding="utf-8") for sheet in _SHEETS)


@functools.cache
def packed_plotly() -> bytes:
    """plotly.js, from plotly's own package. Compressed, it takes 1.4 MB and not 4.7."""
    return gzip.compress((files("plotly") / "package_data" / "plotly.min.js").read_bytes(), 6)


def chart_scripts() -> str:
    """HTML with which every chart on a page draws itself, whatever else the page holds."""
    packed = base64.b64encode(packed_plotly()).decode()
    plotly = f'<script type="application/gzip" class="cf-plotly">{packed}</script>'
    return f"{plotly}<script>{CHART_SCRIPT}</script>"


def has_chart(html: str) -> bool:
    return "<cf-chart " in html
