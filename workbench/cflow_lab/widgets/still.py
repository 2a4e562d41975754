"""A still: the ordinary output that stands in for widgets when their kernel is gone.

A widget's output only refers to an object in the kernel. An ordinary one is saved in the notebook,
so it is still there when that is reopened, and in the HTML that nbconvert makes of it.
"""

from typing import Any

from cflow_lab.drawing.scripts import STYLE, chart_scripts, has_chart

RUN_AGAIN = "Run this cell again"
_WIDGET = "application/vnd.jupyter.widget-view+json"
# JupyterLab strips styles and scripts from a notebook that is not trusted, and shows this instead.
_UNTRUSTED = f"{RUN_AGAIN}, or choose File, Trust Notebook, to see its figures."


class Still:
    """The saved stand-in for some widgets. Making one displays three outputs: plotly.js if that is
    needed, the still, and the widgets.

    Each cell carries its own plotly.js, so no figure depends on another cell's output.
    """

    def __init__(self, widget: Any, still_class: str, html: str) -> None:
        from IPython.display import display

        self._class, self._html = still_class, html
        self._scripts = display(self._scripts_output(), raw=True, display_id=True)
        self._figures = display(self._figures_output(), raw=True, display_id=True)
        reference = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        display({_WIDGET: reference, "text/plain": _UNTRUSTED}, raw=True)

    def update(self, html: str) -> None:
        if html == self._html or not self._figures:  # outside a notebook there is no handle
            return
        lacks_scripts, self._html = has_chart(html) and not has_chart(self._html), html
        if lacks_scripts:
            self._scripts.update(self._scripts_output(), raw=True)
        self._figures.update(self._figures_output(), raw=True)

    def _scripts_output(self) -> dict[str, str]:
        scripts = chart_scripts() if has_chart(self._html) else ""
        return {"text/html": f'<span class="cf-scripts">{scripts}</span>', "text/plain": ""}

    def _figures_output(self) -> dict[str, str]:
        purpose = "to use its controls" if self._html else "to start the workbench"
        notice = f'<p class="cf-run-again">{RUN_AGAIN} {purpose}.</p>'
        still = f'<div class="cf cf-still {self._class}">{self._html}{notice}</div>'
        return {"text/html": f"<style>{STYLE}</style>{still}", "text/plain": ""}
