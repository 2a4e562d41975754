"""Three other attacks on the memory wall, each as a few studies on the same engine."""

import dataclasses
from collections.abc import Callable
from typing import Any

from cflow.host.machine import machine
from cflow.studies.neighbours import hact, hact_training, resident, silicon
from cflow.studies.neighbours.study import Budget, Study
from cflow.studies.scorecard import today

# design -> study -> how it is run
DESIGNS: dict[str, dict[str, Callable[[Budget], Study]]] = {
    "silicon": {
        "ternary": silicon.ternary_kernels,
        "context": silicon.speed_against_context,
        "growth": silicon.growing_total,
    },
    "resident": {
        "schedules": resident.schedules,
        "batch": resident.batches,
        "pipeline": resident.pipelines,
    },
    "hact": {
        "cliff": hact.cliff,
        "pruning": hact_training.pruning,
        "kv_layout": hact.kv_layouts,
        "firing": hact_training.firing,
    },
}
STUDIES = {name: run for studies in DESIGNS.values() for name, run in studies.items()}
TRAINING = ("pruning", "firing")  # these need torch, a text, and minutes


def run_study(name: str, budget: Budget) -> dict[str, Any]:
    return dataclasses.asdict(STUDIES[name](budget)) | {"cpu": machine().name, "date": today()}
