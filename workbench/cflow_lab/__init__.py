"""The Jupyter workbench over cflow.

The names in `__all__` are public, and are kept. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cflow_lab.alone import view
    from cflow_lab.course.class_chart import class_chart
    from cflow_lab.course.exercises import check
    from cflow_lab.course.marking import Exercise
    from cflow_lab.workbench import Workbench

__all__ = ["Exercise", "Workbench", "check", "class_chart", "view"]

# Imported when first used, so that the command line does not wait for the widgets.
_MODULES = {
    "Exercise": "course.marking",
    "Workbench": "workbench",
    "check": "course.exercises",
    "class_chart": "course.class_chart",
    "view": "alone",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'cflow_lab' has no attribute {name!r}")
    return getattr(import_module(f"cflow_lab.{_MODULES[name]}"), name)
