"""The views. Each answers one question, in a tab of the workbench or alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import ipywidgets as widgets

from cflow.errors import check_choice, require
from cflow_lab.replacing import replace_earlier
from cflow_lab.shelf import starting_point
from cflow_lab.views.base import STYLE, Host, View

if TYPE_CHECKING:
    from cflow_lab.views.scorecard import ScorecardView

# name -> (module, class). A view's module is imported when the view is first opened.
_VIEWS = {
    "overview": ("overview", "Overview"),
    "dag": ("overview", "DagView"),
    "traffic": ("overview", "TrafficView"),
    "tiles_against_rows": ("overview", "TilesView"),
    "misses": ("misses", "MissesView"),
    "tiles": ("tiles", "TilesTab"),
    "l1_walk": ("tiles", "WalkView"),
    "tile_map": ("tiles", "TileMapView"),
    "timeline": ("timeline", "TimelineView"),
    "machine": ("machine", "MachineView"),
    "what_if": ("what_if", "WhatIfView"),
    "compare": ("compare", "CompareView"),
    "quality": ("quality", "QualityView"),
    "scorecard": ("scorecard", "ScorecardView"),
    "silicon": ("neighbours", "SiliconView"),
    "resident": ("neighbours", "ResidentView"),
    "hact": ("neighbours", "HactView"),
    "neighbours": ("neighbours", "NeighboursTab"),
    "experts": ("experts", "ExpertsView"),
    "layout": ("tiles", "LayoutView"),
    "train": ("training", "TrainingView"),
    "share": ("share", "ShareView"),
}
ALONE = [
    name for name in _VIEWS if name not in ("overview", "tiles", "compare", "share", "neighbours")
]


def make_view(name: str, host: Host | None) -> View:
    module, kind = _VIEWS[name]
    return getattr(import_module(f"cflow_lab.views.{module}"), kind)(host)


def view(name: str, model: Any = None, *, claim: int | None = None, **settings: Any) -> View:
    """One view alone. `model` and the settings are those that `Workbench` takes.

    `claim` narrows the scorecard to the row of that number.
    """
    check_choice("The view", name, ALONE)
    require(claim is None or name == "scorecard", 'claim applies only to the "scorecard" view.')
    shelf, start = starting_point(model, settings)
    subject = shelf.subject(start)
    made = make_view(name, None)
    if claim is not None:
        cast("ScorecardView", made)._narrow_to(claim)
    made.children = [widgets.HTML(f"<style>{STYLE}</style>"), *made.children]
    made.add_class("cf")
    replace_earlier(made)
    made._show(subject)
    made._start()
    try:
        made.wait()  # otherwise the next cell would run beside its measurement
    except KeyboardInterrupt:
        made.close()
        raise
    return made
