"""A grid over spec, engine and training settings, as a tidy table."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cflow.errors import CflowError, brief, check_callback, check_choice, require
from cflow.host.files import PathLike, as_path
from cflow.host.machine import Machine
from cflow.measure.machine.this_machine import MachineReport
from cflow.model.spec import ModelSpec
from cflow.studies import sweep_file
from cflow.studies.sweep_inputs import fingerprints, require_unchanged
from cflow.studies.sweep_point import KEYS, SPEC_KEYS, Base, Point, key_of, only, run_point
from cflow.weights.model import Model
from cflow.weights.sources import Progress

if TYPE_CHECKING:
    import pandas

MAX_POINTS = 100_000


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

    `measure` is "speed", "misses", "fit" or "training". Each point is saved to `out` as it ends,
    and a second call runs only what is missing. `client` is a Dask client to spread them over.
    """
    check_choice("measure", measure, KEYS)
    check_callback("progress", progress)
    if not isinstance(base, Model | ModelSpec):
        as_path(base, "The base, unless it is a model or a spec,")
    require(
        client is None or hasattr(client, "submit"),
        f"client must be a Dask client, not {brief(client)}.",
    )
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
    # A Model holds on to its weights, whatever becomes of its file. A path is opened at each point.
    inputs = fingerprints(base, points)
    reopened = None if isinstance(base, Model) else base
    subject = {"measure": measure} | _identity(base)
    records = sweep_file.resume(path, subject, inputs) if path else []
    finished = {key_of(record["point"]): record for record in records}
    missing = [point for point in points if key_of(point) not in finished]
    done = len(points) - len(missing)
    if progress:
        progress(done, len(points))
    for record in _run(base, measure, missing, path, client):
        require_unchanged(inputs, fingerprints(reopened, [record["point"]]), "during the sweep")
        done += 1
        finished[key_of(record["point"])] = record
        if path:
            sweep_file.append(path, record)
        if progress:
            progress(done, len(points))
    records = [finished[key_of(point)] for point in points]
    errors = [record["result"].get("error") for record in records]
    require(not all(errors), f"Every point failed. The first: {errors[0]}")
    return _table(records)


def load_sweep(path: PathLike) -> pandas.DataFrame:
    """Every point that a sweep has saved."""
    return _table(sweep_file.read_sweep(as_path(path))[1])


def _table(records: Sequence[sweep_file.Record]) -> pandas.DataFrame:
    import pandas

    rows = [record["point"] | record["result"] for record in records]
    described = [row for row in rows if isinstance(row.get("machine"), dict)]
    for row, label in zip(described, _labels([row["machine"] for row in described]), strict=True):
        row["machine"] = label
    return pandas.DataFrame(
        [{k: tuple(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows]
    )


def _labels(machines: list[dict[str, Any]]) -> list[str]:
    """Each machine's name, and what tells it from the others of that name."""
    numbers = []
    for machine in machines:
        caches = enumerate(machine.get("caches", ()), 1)
        flat = machine | {f"l{level}_bytes": cache["size_bytes"] for level, cache in caches}
        flat |= machine.get("speeds") or {}
        numbers.append({key: v for key, v in flat.items() if isinstance(v, int | float)})
    names = [machine.get("name", "the described machine") for machine in machines]
    values = defaultdict(set)
    for name, own in zip(names, numbers, strict=True):
        for key, value in own.items():
            values[name, key].add(value)
    return [
        ", ".join([name, *(f"{key}={v}" for key, v in own.items() if len(values[name, key]) > 1)])
        for name, own in zip(names, numbers, strict=True)
    ]


def _points(base: Base, grid: Mapping[str, Any], measure: str) -> list[Point]:
    require(
        isinstance(grid, Mapping) and grid, 'The grid must be a dict such as {"top_k": [1, 2, 4]}.'
    )
    named = [] if isinstance(base, Model | ModelSpec) else ["preset", "size"]
    axes = {}
    for name, values in grid.items():
        check_choice(f"A setting in a {measure} sweep", name, [*named, *SPEC_KEYS, *KEYS[measure]])
        several = isinstance(values, list | range) or getattr(values, "ndim", 0) > 0
        several |= isinstance(values, tuple) and name != "tile"
        axes[name] = list(islice(values, MAX_POINTS + 1)) if several else [values]
        require(axes[name], f"The grid has no values for {name!r}.")
        require(
            math.prod(map(len, axes.values())) <= MAX_POINTS,
            f"The grid has over {MAX_POINTS:,} points. Give fewer values, or split the sweep.",
        )

    def plain(value: Any) -> Any:
        if isinstance(value, MachineReport):
            return value.machine
        if isinstance(value, Machine):
            return dataclasses.asdict(value)
        require(
            hasattr(value, "tolist") or isinstance(value, Path),
            f"{brief(value)} cannot be stored in a sweep.",
        )
        return str(value) if isinstance(value, Path) else value.tolist()

    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    try:
        as_stored = json.loads(json.dumps(points, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise CflowError(f"The grid cannot be stored in a sweep: {error}.") from None
    return list({key_of(point): point for point in as_stored}.values())


def _identity(base: Base) -> dict[str, Any]:
    if not isinstance(base, Model | ModelSpec):
        return {"base": str(base)}
    spec = base.spec if isinstance(base, Model) else base
    kind = f"{base.quant}, {base.origin}" if isinstance(base, Model) else "a spec"
    return {"base": f"{spec.name} ({kind})", "graph": spec.graph.to_json()}


def _run(
    base: Base, measure: str, points: list[Point], path: Path | None, client: Any
) -> Iterator[sweep_file.Record]:
    """A spec is wired for each point here, where its wiring function is, and travels as a graph."""
    folder = path and path.resolve().with_suffix(".checkpoints")
    futures = []
    try:
        for point in points:
            try:
                changes = only(point, SPEC_KEYS)
                wired = base.replace(**changes) if isinstance(base, Model | ModelSpec) else base
            except CflowError as error:
                yield {"point": point, "result": {"error": str(error)}}
                continue
            if client is None:
                yield run_point(wired, measure, point, folder)
            else:
                futures.append(client.submit(run_point, wired, measure, point, folder, pure=False))
        if futures:
            from distributed import as_completed

            yield from (future.result() for future in as_completed(futures, loop=client.loop))
    finally:
        if futures:
            client.cancel(futures)
