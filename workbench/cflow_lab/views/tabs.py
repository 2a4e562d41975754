"""The workbench's tabs, from left to right, and the views in each."""

from cflow_lab.views.caches.kernels import KernelsView
from cflow_lab.views.caches.l1_walk import WalkView
from cflow_lab.views.caches.layout import LayoutView
from cflow_lab.views.caches.misses import MissesView
from cflow_lab.views.caches.panels_and_tiles import PanelsAndTilesView
from cflow_lab.views.caches.tile_map import TileMapView
from cflow_lab.views.caches.tiles_against_rows import TilesAgainstRowsView
from cflow_lab.views.caches.traffic import TrafficView
from cflow_lab.views.claims.designs import HactView, ResidentView, SiliconView
from cflow_lab.views.claims.scorecard import ScorecardView
from cflow_lab.views.hardware.machine import MachineView
from cflow_lab.views.hardware.recommend import RecommendView
from cflow_lab.views.hardware.what_if import WhatIfView
from cflow_lab.views.hardware.will_it_fit import FitView
from cflow_lab.views.overview.dag import DagView
from cflow_lab.views.overview.first_screen import Overview
from cflow_lab.views.quality.divergence import DivergenceView
from cflow_lab.views.quality.next_token import NextTokenView
from cflow_lab.views.quality.recorded_study import QualityView
from cflow_lab.views.quality.retrofit import RetrofitView
from cflow_lab.views.quality.sensitivity import SensitivityView
from cflow_lab.views.quality.train import TrainingView
from cflow_lab.views.results.compare import CompareView
from cflow_lab.views.results.demo import DemoView
from cflow_lab.views.results.share import ShareView
from cflow_lab.views.results.tried import TriedView
from cflow_lab.views.token.expert_cache import ExpertCacheView
from cflow_lab.views.token.experts import ExpertsView
from cflow_lab.views.token.one_token import OneTokenView
from cflow_lab.views.token.timeline import TimelineView
from cflow_lab.widgets.tab import Tab

TABS = (
    Tab("Overview", {"overview": ("", Overview)}, only_alone={"dag": DagView}),
    Tab(
        "Results",
        {
            "tried": ("Settings tried", TriedView),
            "compare": ("Compare two", CompareView),
            "share": ("Save and share", ShareView),
            "demo": ("Make a demo", DemoView),
        },
    ),
    Tab(
        "Bytes and caches",
        {
            "traffic": ("Bytes", TrafficView),
            "misses": ("Misses", MissesView),
            "tiles_against_rows": ("Tiles or rows", TilesAgainstRowsView),
            "l1_walk": ("Inside L1", WalkView),
            "tile_map": ("Best tile", TileMapView),
            "layout": ("File layout", LayoutView),
        },
        only_alone={"panels_and_tiles": PanelsAndTilesView, "kernels": KernelsView},
    ),
    Tab(
        "Inside a token",
        {
            "timeline": ("Timeline", TimelineView),
            "experts": ("Experts chosen", ExpertsView),
            "expert_cache": ("Expert cache", ExpertCacheView),
        },
        only_alone={"one_token": OneTokenView},
    ),
    Tab(
        "Quality",
        {
            "divergence": ("This model", DivergenceView),
            "next_token": ("Next token", NextTokenView),
            "sensitivity": ("Layers", SensitivityView),
            "retrofit": ("Retrofit", RetrofitView),
            "quality": ("What delays cost", QualityView),
            "train": ("Train your own", TrainingView),
        },
    ),
    Tab(
        "Hardware",
        {
            "machine": ("This computer", MachineView),
            "what_if": ("What if…", WhatIfView),
            "fit": ("Will it fit?", FitView),
            "recommend": ("What should I run?", RecommendView),
        },
    ),
    Tab(
        "Claims",
        {
            "scorecard": ("Scorecard", ScorecardView),
            "silicon": ("SiliconLLM", SiliconView),
            "resident": ("Cache-resident", ResidentView),
            "hact": ("Training for the cache", HactView),
        },
    ),
)
