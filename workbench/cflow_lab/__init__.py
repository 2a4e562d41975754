"""The Jupyter workbench over cflow.

The names in `__all__` are public, and are kept. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cflow_lab.course.exercises import check
    from cflow_lab.views import view
    from cflow_lab.workbench import Workbench

__all__ = ["Workbench", "check", "view"]

# Imported when first used, so that the command line does not wait for the widgets.
_MODULES = {"Workbench": "workbench", "check": "course.exercises", "view": "views"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'cflow_lab' has no attribute {name!r}")
    return getattr(import_module(f"cflow_lab.{_MODULES[name]}"), name)
