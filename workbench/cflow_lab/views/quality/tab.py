"""The Quality tab."""

from cflow_lab.views.quality.divergence import DivergenceView
from cflow_lab.views.quality.next_token import NextTokenView
from cflow_lab.views.quality.recorded_study import QualityView
from cflow_lab.views.quality.retrofit import RetrofitView
from cflow_lab.views.quality.sensitivity import SensitivityView
from cflow_lab.views.quality.train import TrainingView
from cflow_lab.widgets.tab import Tab

TAB = Tab(
    "Quality",
    {
        "divergence": ("This model", DivergenceView),
        "next_token": ("Next token", NextTokenView),
        "sensitivity": ("Layers", SensitivityView),
        "retrofit": ("Retrofit", RetrofitView),
        "quality": ("What delays cost", QualityView),
        "train": ("Train your own", TrainingView),
    },
)
