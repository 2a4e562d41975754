"""A grid over spec, engine and training settings, as a tidy table."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cflow.errors import CflowError, check_choice, require
from cflow.host.files import PathLike, as_path
from cflow.model.spec import ModelSpec
from cflow.studies import sweep_file
from cflow.studies.sweep_point import KEYS, SPEC_KEYS, Base, Point, key_of, only, run_point
from cflow.weights.model import Model
from cflow.weights.sources import Progress

if TYPE_CHECKING:
    import pandas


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
    check_choice("measure", measure, KEYS)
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
    finished = {key_of(record["point"]): record for record in records}
    missing = [point for point in points if key_of(point) not in finished]
    done = len(points) - len(missing)
    if progress:
        progress(done, len(points))
    for record in _run(base, measure, missing, path, client):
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
        check_choice(f"A setting in a {measure} sweep", name, [*named, *SPEC_KEYS, *KEYS[measure]])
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
    as_stored = json.loads(json.dumps(points, default=plain))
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
    jobs = []
    for point in points:
        try:
            changes = only(point, SPEC_KEYS)
            wired = base.replace(**changes) if isinstance(base, Model | ModelSpec) else base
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
