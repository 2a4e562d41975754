"""A grid over spec, engine and training settings, as a tidy table."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import platform
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cflow.analysis.misses import misses
from cflow.analysis.traffic import streamed_bytes, traffic
from cflow.errors import CflowError, check_choice, require
from cflow.experiments import sweep_file
from cflow.formats.loading import model_named, spec_named
from cflow.host.files import PathLike, as_path
from cflow.host.jit import instruction_set
from cflow.host.machine import machine
from cflow.measure.workload import EngineRunner, Workload
from cflow.model.model import Model
from cflow.model.random_weights import random_model
from cflow.model.spec import ModelSpec
from cflow.model.weights import Progress
from cflow.runtime.engine import ENGINE_OPTIONS, engine_with
from cflow.training.api import train
from cflow.training.settings import Settings

if TYPE_CHECKING:
    import pandas

Base = Model | ModelSpec | PathLike
Point = dict[str, Any]
_SPEC_KEYS = [f.name for f in dataclasses.fields(ModelSpec) if f.init and f.compare]
_ENGINE_KEYS = [name for name in ENGINE_OPTIONS if name != "progress"]
_KEYS = {
    "speed": ["quant", "tokens", "depth", "prefill", *(k for k in _ENGINE_KEYS if k != "context")],
    "misses": ["quant", "machine", "position", "warm", *_ENGINE_KEYS],
    "training": ["corpus", "validation", *(f.name for f in dataclasses.fields(Settings))],
}


def sweep(
    base: Base,
    grid: Mapping[str, Any],
    *,
    measure: str = "speed",
    out: PathLike | None = None,
    client: Any = None,
    progress: Progress | None = None,
) -> pandas.DataFrame:
    """Run every combination in `grid`, whose values are lists, or single values to hold fixed.

    `measure` is "speed", "misses" or "training". Each point is saved to `out` as it ends, and a
    second call runs only what is missing. `client` is a Dask client to spread the points over.
    """
    check_choice("measure", measure, _KEYS)
    path = None if out is None else as_path(out, "out")
    points = _points(base, grid, measure)
    require(
        path or measure != "training",
        "A training sweep needs out=, beside which it keeps its checkpoints.",
    )
    require(
        measure != "training" or "corpus" in grid, 'A training sweep needs a "corpus" in its grid.'
    )
    require(
        not (client and isinstance(base, Model)),
        "A Model cannot be sent to a cluster. Give its name, its path or a spec.",
    )
    records = sweep_file.resume(path, {"measure": measure} | _identity(base)) if path else []
    finished = {_key(record["point"]): record for record in records}
    missing = [point for point in points if _key(point) not in finished]
    if progress:
        progress(len(points) - len(missing), len(points))
    for done, record in enumerate(
        _run(base, measure, missing, path, client), len(points) - len(missing) + 1
    ):
        finished[_key(record["point"])] = record
        if path:
            sweep_file.append(path, record)
        if progress:
            progress(done, len(points))
    records = [finished[_key(point)] for point in points]
    errors = [record["result"].get("error") for record in records]
    require(not all(errors), f"Every point failed. The first: {errors[0]}")
    return _table(records)


def load_sweep(path: PathLike) -> pandas.DataFrame:
    """Every point that a sweep has saved."""
    return _table(sweep_file.read_sweep(as_path(path))[1])


def _table(records: Sequence[sweep_file.Record]) -> pandas.DataFrame:
    import pandas

    rows = [record["point"] | record["result"] for record in records]
    return pandas.DataFrame(
        [{k: tuple(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows]
    )


def _points(base: Base, grid: Mapping[str, Any], measure: str) -> list[Point]:
    require(
        isinstance(grid, Mapping) and grid, 'The grid must be a dict such as {"top_k": [1, 2, 4]}.'
    )
    named = [] if isinstance(base, Model | ModelSpec) else ["preset", "size"]
    axes = {}
    for name, values in grid.items():
        check_choice(
            f"A setting in a {measure} sweep", name, [*named, *_SPEC_KEYS, *_KEYS[measure]]
        )
        several = isinstance(values, list | range) or getattr(values, "ndim", 0) > 0
        axes[name] = (
            list(values) if several or (isinstance(values, tuple) and name != "tile") else [values]
        )
        require(axes[name], f"The grid has no values for {name!r}.")

    def plain(value: Any) -> Any:
        require(
            hasattr(value, "tolist") or isinstance(value, Path),
            f"{value!r} cannot be stored in a sweep.",
        )
        return str(value) if isinstance(value, Path) else value.tolist()

    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return list(
        {_key(point): point for point in json.loads(json.dumps(points, default=plain))}.values()
    )


def _key(point: Point) -> str:
    return json.dumps(point, sort_keys=True)


def _identity(base: Base) -> dict[str, Any]:
    if not isinstance(base, Model | ModelSpec):
        return {"base": str(base)}
    spec = base.spec if isinstance(base, Model) else base
    kind = f"{base.quant}, {base.origin}" if isinstance(base, Model) else "a spec"
    return {"base": f"{spec.name} ({kind})", "graph": spec._graph.to_json()}


def _run(
    base: Base, measure: str, points: list[Point], path: Path | None, client: Any
) -> Iterator[sweep_file.Record]:
    """A spec is wired for each point here, where its wiring function is, and travels as a graph."""
    folder = path and path.resolve().with_suffix(".checkpoints")
    jobs = []
    for point in points:
        try:
            wired = (
                base.replace(**_only(point, _SPEC_KEYS))
                if isinstance(base, Model | ModelSpec)
                else base
            )
            jobs.append((wired, measure, point, folder))
        except CflowError as error:
            yield {"point": point, "result": {"error": str(error)}}
    if client is None:
        yield from (run_point(*job) for job in jobs)
        return
    from distributed import as_completed

    futures = [client.submit(run_point, *job, pure=False) for job in jobs]
    try:
        yield from (future.result() for future in as_completed(futures, loop=client.loop))
    finally:
        client.cancel(futures)


def run_point(base: Base, measure: str, point: Point, folder: Path | None) -> sweep_file.Record:
    try:
        if measure == "training":
            assert folder
            result = _train(base, point, folder)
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


def _only(point: Point, keys: Sequence[str]) -> Point:
    return {key: value for key, value in point.items() if key in keys}


def _model(base: Base, point: Point) -> Model:
    if isinstance(base, ModelSpec):
        return random_model(base, quant=point.get("quant", "q4_0"))
    if isinstance(base, Model):
        return base.replace(quant=point.get("quant"))
    return model_named(
        point.get("preset", base), point.get("size"), point.get("quant"), **_only(point, _SPEC_KEYS)
    )


def _time(model: Model, point: Point) -> Point:
    """One point at a time on a host, whatever process or sweep it belongs to. Laying the weights
    out would disturb another point's timing, so that is inside the lock too."""
    from filelock import FileLock

    work = Workload(point.get("tokens", 32), point.get("depth", 0), point.get("prefill", False))
    with FileLock(Path(tempfile.gettempdir()) / "cflow-lab-timing.lock", mode=0o666):
        started = time.time()
        with engine_with(model, _only(point, _ENGINE_KEYS) | {"context": work.context}) as engine:
            runner = EngineRunner(engine, work)
            executor = engine._executor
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
    result = misses(model, **_only(point, _KEYS["misses"]))
    counts = {"l1": result.l1, "l2": result.l2, "l3": result.l3}
    return {"basis": "simulated", **counts, "sampled": result.sampled, "caches_of": result.machine}


def _train(base: Base, point: Point, folder: Path) -> Point:
    if isinstance(base, Model | ModelSpec):
        spec = base.spec if isinstance(base, Model) else base
    else:
        spec = spec_named(point.get("preset", base), point.get("size"), **_only(point, _SPEC_KEYS))
    out = folder / f"{hashlib.sha256(_key(point).encode()).hexdigest()[:12]}.safetensors"
    training = train(spec, out=out, **_only(point, _KEYS["training"]))._card.training
    if training["step"] * training["batch"] * training["sequence"] < training["tokens"]:
        raise KeyboardInterrupt  # it ended early and is saved; the sweep must not go on
    loss = training["validation_loss"][-1][1]
    return {
        "basis": "measured",
        "validation_loss": loss,
        "path_bytes": traffic(spec).path_bytes,
        "checkpoint": str(out),
    }
