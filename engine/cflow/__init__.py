"""A CPU engine for pipeline-native transformers, with instruments for the memory wall.

The names in `__all__` are public, and are kept. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cflow.errors import CflowError

if TYPE_CHECKING:
    from cflow.analysis.misses import matvec_misses, misses
    from cflow.analysis.traffic import traffic
    from cflow.formats.loading import load, load_spec
    from cflow.formats.saving import save
    from cflow.host.machine import machine
    from cflow.measure.bench import bench
    from cflow.measure.compare import compare
    from cflow.measure.counters import counters
    from cflow.measure.divergence import divergence
    from cflow.measure.fit import fit
    from cflow.measure.importance import calibrate
    from cflow.measure.machine.this_machine import measure_machine
    from cflow.measure.prediction import predict
    from cflow.measure.quality import perplexity
    from cflow.measure.routing import expert_hits
    from cflow.measure.sensitivity import sensitivity
    from cflow.measure.timeline import timeline
    from cflow.measure.trace import trace
    from cflow.model.net import Net
    from cflow.model.presets import preset
    from cflow.model.spec import ModelSpec
    from cflow.runtime.engine import Engine
    from cflow.runtime.token import Token
    from cflow.studies.claims import claims
    from cflow.studies.sweep import load_sweep, sweep
    from cflow.training.api import train
    from cflow.training.pruning import prune
    from cflow.training.retrofit.api import retrofit
    from cflow.weights.model import Model
    from cflow.weights.random import random_model

__all__ = [
    "CflowError",
    "Engine",
    "Model",
    "ModelSpec",
    "Net",
    "Token",
    "bench",
    "calibrate",
    "claims",
    "compare",
    "counters",
    "divergence",
    "expert_hits",
    "fit",
    "load",
    "load_spec",
    "load_sweep",
    "machine",
    "matvec_misses",
    "measure_machine",
    "misses",
    "perplexity",
    "predict",
    "preset",
    "prune",
    "random_model",
    "retrofit",
    "save",
    "sensitivity",
    "sweep",
    "timeline",
    "trace",
    "traffic",
    "train",
]

# A module is imported when one of its names is first used, so that `import cflow` is instant.
_MODULES = {
    "analysis.misses": ("matvec_misses", "misses"),
    "analysis.traffic": ("traffic",),
    "studies.claims": ("claims",),
    "studies.sweep": ("load_sweep", "sweep"),
    "formats.loading": ("load", "load_spec"),
    "formats.saving": ("save",),
    "host.machine": ("machine",),
    "measure.bench": ("bench",),
    "measure.compare": ("compare",),
    "measure.counters": ("counters",),
    "measure.divergence": ("divergence",),
    "measure.fit": ("fit",),
    "measure.importance": ("calibrate",),
    "measure.prediction": ("predict",),
    "measure.quality": ("perplexity",),
    "measure.machine.this_machine": ("measure_machine",),
    "measure.sensitivity": ("sensitivity",),
    "measure.routing": ("expert_hits",),
    "measure.timeline": ("timeline",),
    "measure.trace": ("trace",),
    "weights.model": ("Model",),
    "model.net": ("Net",),
    "model.presets": ("preset",),
    "weights.random": ("random_model",),
    "model.spec": ("ModelSpec",),
    "training.retrofit.api": ("retrofit",),
    "runtime.engine": ("Engine",),
    "runtime.token": ("Token",),
    "training.api": ("train",),
    "training.pruning": ("prune",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"cflow.{module}"), name)
    raise AttributeError(f"module 'cflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
