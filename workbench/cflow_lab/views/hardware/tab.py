"""This computer, measured, and what the cost model says about other computers."""

from cflow_lab.views.hardware.fit import FitView
from cflow_lab.views.hardware.machine import MachineView
from cflow_lab.views.hardware.what_if import WhatIfView
from cflow_lab.widgets.tab import Tab

TAB = Tab(
    "Hardware",
    {
        "machine": ("This computer", MachineView),
        "what_if": ("What if…", WhatIfView),
        "fit": ("Will it fit?", FitView),
    },
)
