"""The settings that were tried, a fair race between two of them, and ways to take them away."""

from cflow_lab.views.results.compare import CompareView
from cflow_lab.views.results.demo import DemoView
from cflow_lab.views.results.share import ShareView
from cflow_lab.views.results.tried import TriedView
from cflow_lab.widgets.tab import Tab

TAB = Tab(
    "Results",
    {
        "tried": ("Settings tried", TriedView),
        "compare": ("Compare two", CompareView),
        "share": ("Save and share", ShareView),
        "demo": ("Make a demo", DemoView),
    },
)
