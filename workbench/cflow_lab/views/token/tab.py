"""Inside one token: where its time goes, and which experts it chooses."""

from cflow_lab.views.token.expert_cache import ExpertCacheView
from cflow_lab.views.token.experts import ExpertsView
from cflow_lab.views.token.one_token import OneTokenView
from cflow_lab.views.token.timeline import TimelineView
from cflow_lab.widgets.tab import Tab

TAB = Tab(
    "Inside a token",
    {
        "timeline": ("Timeline", TimelineView),
        "experts": ("Experts chosen", ExpertsView),
        "expert_cache": ("Expert cache", ExpertCacheView),
    },
    only_alone={"one_token": OneTokenView},
)
