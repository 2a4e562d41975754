"""One point of a sweep: the settings that it may have, and how it is measured."""

import dataclasses
import hashlib
import json
import platform
import statistics
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cflow.analysis.fit import Placement
from cflow.analysis.misses import misses
from cflow.analysis.traffic import streamed_bytes, traffic
from cflow.errors import CflowError
from cflow.formats.loading import model_named, spec_named
from cflow.host.files import PathLike
from cflow.host.machine import machine, machine_from_json
from cflow.measure.fit import fit
from cflow.measure.workload import EngineRunner, Workload
from cflow.model.spec import ModelSpec
from cflow.runtime.engine import ENGINE_OPTIONS, engine_with
from cflow.simd.jit import instruction_set
from cflow.studies import sweep_file
from cflow.training.api import train
from cflow.training.settings import Settings
from cflow.weights.model import Model
from cflow.weights.random import random_model

Base = Model | ModelSpec | PathLike
Point = dict[str, Any]
SPEC_KEYS = [f.name for f in dataclasses.fields(ModelSpec) if f.init and f.compare]
_ENGINE_KEYS = [name for name in ENGINE_OPTIONS if name != "progress"]
KEYS = {
    "speed": [
        "quant",
        "head_quant",
        "tokens",
        "depth",
        "prefill",
        *(k for k in _ENGINE_KEYS if k != "context"),
    ],
    "misses": ["quant", "head_quant", "machine", "position", "warm", *_ENGINE_KEYS],
    "fit": ["quant", "head_quant", "machine", "context", "prompt_tokens", "threads"],
    "training": ["corpus", "validation", *(f.name for f in dataclasses.fields(Settings))],
}


def run_point(base: Base, measure: str, point: Point, folder: Path | None) -> sweep_file.Record:
    try:
        if measure == "training":
            assert folder
            result = _train(base, point, folder)
        elif measure == "fit":
            result = _fit(base, point)
        else:
            model = _model(base, point)
            result = _time(model, point) if measure == "speed" else _simulate(model, point)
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


def key_of(point: Point) -> str:
    return json.dumps(point, sort_keys=True)


def only(point: Point, keys: Sequence[str]) -> Point:
    return {key: value for key, value in point.items() if key in keys}


def _model(base: Base, point: Point) -> Model:
    quant, head = point.get("quant"), only(point, ["head_quant"])
    if isinstance(base, ModelSpec):
        return random_model(base, quant=quant or "q4_0").replace(**head)
    if isinstance(base, Model):
        return base.replace(quant=quant, **head)
    source, changes = point.get("preset", base), only(point, SPEC_KEYS)
    return model_named(source, point.get("size"), quant, **head, **changes)


def _time(model: Model, point: Point) -> Point:
    """One point at a time on a host, whatever process or sweep it belongs to. Laying the weights
    out would disturb another point's timing, so that is inside the lock too."""
    from filelock import FileLock

    work = Workload(point.get("tokens", 32), point.get("depth", 0), point.get("prefill", False))
    with FileLock(Path(tempfile.gettempdir()) / "cflow-lab-timing.lock", mode=0o666):
        started = time.time()
        with engine_with(model, only(point, _ENGINE_KEYS) | {"context": work.context}) as engine:
            runner = EngineRunner(engine, work)
            executor = engine.executor
            _, *speeds = (runner() for _ in range(6))
        ended = time.time()
    return {
        "basis": "measured",
        "tokens_per_second": statistics.median(speeds),
        "slowest": min(speeds),
        "fastest": max(speeds),
        "streamed_bytes": streamed_bytes(executor.graph, executor.packed.layout),
        "storage_mode": engine.storage_mode,
        "started": started,
        "ended": ended,
    }


def _simulate(model: Model, point: Point) -> Point:
    keys = [key for key in KEYS["misses"] if key not in ("quant", "head_quant")]
    result = misses(model, **only(_with_machine(point), keys))
    counts = {"l1": result.l1, "l2": result.l2, "l3": result.l3}
    return {"basis": "simulated", **counts, "sampled": result.sampled, "caches_of": result.machine}


def _fit(base: Base, point: Point) -> Point:
    source, changes = base, only(point, SPEC_KEYS)
    if not isinstance(base, Model | ModelSpec):
        source = point.get("preset", base)
        if "size" in point or changes:
            source = spec_named(source, point.get("size"), **changes)
    answer = fit(source, **only(_with_machine(point), KEYS["fit"]))
    figures = {f.name: getattr(answer, f.name) for f in dataclasses.fields(Placement)}
    figures |= {"resident_bytes": answer.resident_bytes, "stored_as": answer.quant}
    if answer.on_disk:
        figures["fits_on_disk"] = answer.on_disk.fits
        figures["tokens_per_second_on_disk"] = answer.on_disk.tokens_per_second
    return {"basis": "predicted", **figures}


def _with_machine(point: Point) -> Point:
    """A Machine is stored in a point as its JSON."""
    stored = point.get("machine")
    return point | {"machine": machine_from_json(stored)} if isinstance(stored, dict) else point


def _train(base: Base, point: Point, folder: Path) -> Point:
    if isinstance(base, Model | ModelSpec):
        spec = base.spec if isinstance(base, Model) else base
    else:
        spec = spec_named(point.get("preset", base), point.get("size"), **only(point, SPEC_KEYS))
    out = folder / f"{hashlib.sha256(key_of(point).encode()).hexdigest()[:12]}.safetensors"
    training = train(spec, out=out, **only(point, KEYS["training"])).card.training
    if training["step"] * training["batch"] * training["sequence"] < training["tokens"]:
        raise KeyboardInterrupt  # it ended early and is saved; the sweep must not go on
    loss = training["validation_loss"][-1][1]
    return {
        "basis": "measured",
        "validation_loss": loss,
        "path_bytes": traffic(spec).path_bytes,
        "checkpoint": str(out),
    }
