"""The Claims tab."""

from cflow_lab.views.claims.designs import HactView, ResidentView, SiliconView
from cflow_lab.views.claims.scorecard import ScorecardView
from cflow_lab.widgets.tab import Tab

TAB = Tab(
    "Claims",
    {
        "scorecard": ("Scorecard", ScorecardView),
        "silicon": ("SiliconLLM", SiliconView),
        "resident": ("Cache-resident", ResidentView),
        "hact": ("Training for the cache", HactView),
    },
)
