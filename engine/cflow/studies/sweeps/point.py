"""One point of a sweep: the settings that it may have, and how it is measured."""

import dataclasses
import platform
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from cflow.analysis.misses import misses
from cflow.analysis.placement import Placement
from cflow.analysis.traffic import traffic
from cflow.errors import CflowError
from cflow.formats.loading import model_named, spec_named
from cflow.host.machine import machine, machine_from_json
from cflow.measure.fit import fit
from cflow.measure.prediction import predict
from cflow.measure.windows import window_length
from cflow.measure.workload import Workload
from cflow.model.hyperparameters import MODEL_KNOBS
from cflow.model.spec import ModelSpec
from cflow.model.wirings import Wiring
from cflow.runtime.options import OPTIONS
from cflow.simd.jit import instruction_set
from cflow.studies.sweeps.fingerprints import hash_of
from cflow.studies.sweeps.grid import Base, InMemory, Point, only, spec_of
from cflow.studies.sweeps.measured import score, time_random_tokens, time_text
from cflow.studies.sweeps.records import Record
from cflow.training.api import train
from cflow.training.settings import TrainingSettings
from cflow.weights.mixes import PART_QUANTS
from cflow.weights.model import Model
from cflow.weights.random import random_model

SPEC_KEYS = [f.name for f in dataclasses.fields(ModelSpec) if f.init]
_TIMED_TOKENS = 32  # in each run
_BELIEFS = ["hit_rate", "guess_rate"]  # what a prediction assumes of the cache and of lookahead
_FIT_OPTIONS = ["threads", "kv_cache", "expert_cache_bytes", "lookahead"]
_FIT_SPEEDS = ("tokens_per_second", "first_tokens_per_second", "first_token_seconds")
# Raise a measure's number whenever the same inputs would give it other results, so that no sweep
# is resumed across the change. Files without a number come from method 1.
METHODS = {"speed": 2, "quality": 2, "predict": 2, "misses": 2, "fit": 4, "training": 2}
_ROUNDING = ["quant", *PART_QUANTS]
# The settings that a point may have beside those of its spec
KEYS = {
    "speed": [*_ROUNDING, "tokens", "depth", "prefill", *(k for k in OPTIONS if k != "context")],
    "quality": [*_ROUNDING, "tokens", "max_tokens", *(k for k in OPTIONS if k != "sequences")],
    "predict": [*_ROUNDING, "machine", "position", "sockets", *_BELIEFS, *OPTIONS],
    "misses": [*_ROUNDING, "machine", "position", "warm", *OPTIONS],
    "fit": [*_ROUNDING, "machine", "context", "prompt_tokens", *_FIT_OPTIONS, *_BELIEFS],
    "training": ["corpus", "validation", *(f.name for f in dataclasses.fields(TrainingSettings))],
}


@dataclass(frozen=True)
class Setup:
    """What all the points of a sweep have in common."""

    measure: str
    unchanged: Base | None = None  # for quality: the base before a point rewires or rounds it
    documents: list[str] = field(default_factory=list)  # for quality
    wirings: dict[str, Wiring] = field(default_factory=dict)  # the user's own, by name
    folder: Path | None = None  # for checkpoints

    def changes(self, point: Point) -> Point:
        """What the point changes in the spec."""
        changes = only(point, SPEC_KEYS)
        if changes.get("wiring") in self.wirings:
            changes["wiring"] = self.wirings[changes["wiring"]]
        return changes

    def spec_at(self, base: Base, point: Point) -> ModelSpec:
        if isinstance(base, InMemory):
            return spec_of(base).replace(**self.changes(point))
        return spec_named(point.get("preset", base), point.get("size"), **self.changes(point))


def run_point(base: Base, setup: Setup, point: Point, known_quality: Point | None = None) -> Record:
    """Measure one point. A `base` that is a model or a spec has been rewired for it already."""
    try:
        if setup.measure == "training":
            result = _train(base, setup, point)
        elif setup.measure == "fit":
            result = _fit(base, setup, point)
        else:
            model = _model(base, setup, point)
            if setup.measure == "quality":
                result = _quality(model, setup, point, known_quality)
            else:
                measure = {"speed": _time, "misses": _simulate, "predict": _predict}[setup.measure]
                result = measure(model, point)
            result |= {"weights": model.origin, "path_bytes": traffic(model.spec).path_bytes}
    except CflowError as error:
        return {"point": point, "result": {"error": str(error)}}
    where = {"cpu": machine().name, "host": platform.node(), "instruction_set": instruction_set()}
    versions = {
        f"{name}_version".replace("-", "_"): version(name)
        for name in ("cflow-lab", "numba", "numpy")
    }
    return {
        "point": point,
        "result": result | where | versions | {"python_version": platform.python_version()},
    }


def _model(base: Base, setup: Setup, point: Point) -> Model:
    quant, parts = point.get("quant"), only(point, PART_QUANTS)
    if isinstance(base, ModelSpec):
        return random_model(base, quant=quant or "q4_0").replace(**parts)
    if isinstance(base, Model):
        return base.replace(quant=quant, **parts)
    source, changes = point.get("preset", base), setup.changes(point)
    return model_named(source, point.get("size"), quant, **parts, **changes)


def _time(model: Model, point: Point) -> Point:
    tokens, depth = point.get("tokens", _TIMED_TOKENS), point.get("depth", 0)
    work = Workload(tokens, depth, point.get("prefill", False))
    return time_random_tokens(model, work, only(point, OPTIONS))


def _quality(model: Model, setup: Setup, point: Point, known: Point | None) -> Point:
    """A point's speed and quality on the text. The timing comes first, so that an option that the
    engine refuses wastes no scoring."""
    tokens, context = point.get("tokens", _TIMED_TOKENS), window_length(point.get("context"), model)
    timing = time_text(model, setup.documents, tokens, context, only(point, OPTIONS))
    if known:
        return known | timing
    reference = setup.unchanged
    assert reference
    if not isinstance(reference, Model):
        reference = model_named(point.get("preset", reference), point.get("size"), None)
    return score(model, reference, setup.documents, point) | timing


def _predict(model: Model, point: Point) -> Point:
    result = predict(model, **_keywords(point, "predict", without=_ROUNDING))
    return {
        "basis": "predicted",
        "tokens_per_second": result.tokens_per_second,
        "high_tokens_per_second": result.tokens_per_second_range[1],
        "ms_per_token": 1000 * result.seconds,
        "disk_bytes_per_token": result.disk_bytes,
        "assumptions": " ".join(result.assumptions),
        "busy": result.busy,
        "extrapolated": result.extrapolated,
        "predicted_for": result.machine,
    }


def _simulate(model: Model, point: Point) -> Point:
    result = misses(model, **_keywords(point, "misses", without=_ROUNDING))
    counts = {"l1": result.l1, "l2": result.l2, "l3": result.l3}
    return {"basis": "simulated", **counts, "sampled": result.sampled, "caches_of": result.machine}


def _fit(base: Base, setup: Setup, point: Point) -> Point:
    """A row for one placement: with the experts on disk if `fit` put them there."""
    source, knobs = base, {}
    if not isinstance(base, InMemory):
        source, knobs = point.get("preset", base), setup.changes(point)
        if "size" in point or knobs.keys() - set(MODEL_KNOBS):  # no stored weights have this shape
            source, knobs = spec_named(source, point.get("size"), **knobs), {}
    answer = fit(source, **_keywords(point, "fit"), **knobs)
    placement = answer.on_disk or answer
    figures = {f.name: getattr(placement, f.name) for f in dataclasses.fields(Placement)}
    speeds = figures.pop("tokens_per_second_range")  # a cell of a table holds one number
    del figures["first_tokens_per_second_range"]
    figures["high_tokens_per_second"] = speeds[1] if speeds and placement.fits else None
    if not placement.fits:
        figures |= dict.fromkeys(_FIT_SPEEDS)
    return {
        "basis": "predicted",
        "storage": "disk" if answer.on_disk else "ram",
        **figures,
        "fits_in_ram": answer.fits,
        "resident_bytes": answer.resident_bytes,
        "stored_as": answer.quant,
        "context": answer.context,
        "beyond_trained_context": answer.beyond_trained_context,
        "runs": answer.runs,
        "assumptions": " ".join(answer.assumptions),
    }


def _keywords(point: Point, measure: str, without: Collection[str] = ()) -> Point:
    """The point's settings, as the measure's function takes them."""
    keywords = only(point, [key for key in KEYS[measure] if key not in without])
    if isinstance(keywords.get("machine"), dict):  # a Machine is stored in a point as its JSON
        keywords["machine"] = machine_from_json(keywords["machine"])
    return keywords


def _train(base: Base, setup: Setup, point: Point) -> Point:
    spec = spec_of(base) if isinstance(base, InMemory) else setup.spec_at(base, point)
    assert setup.folder
    out = setup.folder / f"{hash_of(point)[:12]}.safetensors"
    training = train(spec, out=out, **_keywords(point, "training")).card.training
    if training["step"] * training["batch"] * training["sequence"] < training["tokens"]:
        raise KeyboardInterrupt  # it ended early and is saved; the sweep must not go on
    loss = training["validation_loss"][-1][1]
    return {
        "basis": "measured",
        "validation_loss": loss,
        "path_bytes": traffic(spec).path_bytes,
        "checkpoint": str(out),
    }
