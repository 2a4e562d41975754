"""A grid over spec, engine and training settings, as a tidy table."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cflow.analysis.fit_source import hub_headers
from cflow.errors import CflowError, brief, check_callback, check_choice, require
from cflow.host.files import PathLike, as_path
from cflow.model.spec import ModelSpec
from cflow.model.wirings import BUILT_IN
from cflow.studies import sweep_file
from cflow.studies.sweep_grid import Point, key_of, only, points_of
from cflow.studies.sweep_inputs import (
    THE_MODEL,
    THE_TEXT,
    fingerprint_in_memory,
    fingerprints,
    hash_of,
    require_unchanged,
)
from cflow.studies.sweep_point import KEYS, METHODS, SPEC_KEYS, Base, Setup, run_point
from cflow.studies.sweep_quality import QUALITY_COLUMNS, quality_key
from cflow.text.corpus import Text, documents_of
from cflow.weights.model import Model
from cflow.weights.sources import Progress

if TYPE_CHECKING:
    import pandas


def sweep(
    base: Base,
    grid: Mapping[str, Any],
    *,
    measure: str = "speed",
    text: Text | None = None,
    out: PathLike | None = None,
    client: Any = None,
    progress: Progress | None = None,
) -> pandas.DataFrame:
    """Run every combination in `grid`, whose values are lists, or single values to hold fixed.

    `measure` is "speed", "quality", "predict", "misses", "fit" or "training". "quality" compares
    each point with the unchanged base on `text`, and times it on that text. Each point is saved to
    `out` as it ends, and a second call runs only what is missing. It refuses if anything that the
    saved rows came from has changed. `client` is a Dask client to spread the points over.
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
    named = [] if isinstance(base, Model | ModelSpec) else ["preset", "size"]
    points, wirings = points_of(grid, measure, [*named, *SPEC_KEYS, *KEYS[measure]])
    require(
        path or measure != "training",
        "A training sweep needs out=, beside which it keeps its checkpoints.",
    )
    require(
        measure != "training" or "corpus" in grid, 'A training sweep needs a "corpus" in its grid.'
    )
    require(
        not any(map(_is_pipe, (p.get(key) for p in points for key in ("corpus", "validation")))),
        "A sweep reads its corpus again for each point, and a pipe can be read only once. Save the "
        "text in a file.",
    )
    require(
        not (client and isinstance(base, Model)),
        "A Model cannot be sent to a cluster. Give its name, its path or a spec.",
    )
    setup = Setup(
        measure,
        unchanged=base if measure == "quality" else None,
        documents=_documents(base, measure, text),
        wirings=wirings,
        folder=path and path.resolve().with_suffix(".checkpoints"),
    )
    hub_headers.cache_clear()  # the hub may have moved on since they were read
    inputs = fingerprints(base, points, measure)
    if path and isinstance(base, Model | ModelSpec):  # these cannot change during the sweep
        inputs[THE_MODEL] = fingerprint_in_memory(base)
    if setup.documents:
        inputs[THE_TEXT] = hash_of(setup.documents)
    subject = {"measure": measure, "method": METHODS[measure]} | _identity(base)
    records = sweep_file.resume(path, subject, inputs) if path else []
    for record in records:
        _require_same_wiring(base, setup, record)
    finished = {key_of(record["point"]): record for record in records}
    missing = [point for point in points if key_of(point) not in finished]
    done = len(points) - len(missing)
    if progress:
        progress(done, len(points))
    for record in _run(base, setup, missing, records, client):
        if "error" not in record["result"]:
            record["result"] |= _own_wiring(base, setup, record["point"])
        now = fingerprints(base, [record["point"]], measure)
        require_unchanged(inputs, now, "during the sweep")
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


def _is_pipe(source: object) -> bool:
    with suppress(OSError):
        return isinstance(source, str) and Path(source).is_fifo()
    return False


def _documents(base: Base, measure: str, text: Text | None) -> list[str]:
    if measure != "quality":
        require(text is None, 'Only measure="quality" reads a text. Choose it, or leave text out.')
        return []
    require(
        not isinstance(base, ModelSpec),
        "A spec has no weights whose quality could be measured. Give a model, or its name.",
    )
    if text is None:
        raise CflowError('A quality sweep needs a text: a corpus, or the bundled "mixed".')
    return list(documents_of(text))


def _own_wiring(base: Base, setup: Setup, point: Point) -> Point:
    """A function can be edited and keep its name, so its row keeps a hash of the graph it gave."""
    if "wiring" in point:
        is_own = point["wiring"] in setup.wirings
    else:
        spec = base.spec if isinstance(base, Model) else base
        is_own = isinstance(spec, ModelSpec) and spec.wiring not in BUILT_IN.values()
    return {"graph_hash": hash_of(setup.spec_at(base, point).graph.to_json())} if is_own else {}


def _require_same_wiring(base: Base, setup: Setup, record: sweep_file.Record) -> None:
    now = _own_wiring(base, setup, record["point"])
    name = repr(record["point"]["wiring"]) if "wiring" in record["point"] else "of the base"
    require(
        only(record["result"], now) == now,
        f"The wiring {name} has changed since its rows were saved, so they would mix old and new. "
        "Start the sweep again with another file as out.",
    )


def _identity(base: Base) -> dict[str, Any]:
    if not isinstance(base, Model | ModelSpec):
        return {"base": str(base)}
    spec = base.spec if isinstance(base, Model) else base
    kind = f"{base.quant}, {base.origin}" if isinstance(base, Model) else "a spec"
    return {"base": f"{spec.name} ({kind})", "graph": spec.graph.to_json()}


def _run(
    base: Base, setup: Setup, points: list[Point], finished: list[sweep_file.Record], client: Any
) -> Iterator[sweep_file.Record]:
    """Points that have the same logits are scored once, and the others are given that score."""
    scores: dict[str, Point] = {}

    def remember(record: sweep_file.Record) -> sweep_file.Record:
        if "kl" in record["result"]:
            scores[quality_key(record["point"])] = only(record["result"], QUALITY_COLUMNS)
        return record

    for record in finished:
        remember(record)
    waves = [points]
    if client and setup.measure == "quality":  # a cluster runs a wave's points all at once
        scoring = {quality_key(point): point for point in points}
        waves = [[*scoring.values()], [p for p in points if scoring[quality_key(p)] is not p]]
    for wave in waves:
        for record in _run_wave(base, setup, wave, scores, client):
            yield remember(record)


def _run_wave(
    base: Base, setup: Setup, points: list[Point], scores: dict[str, Point], client: Any
) -> Iterator[sweep_file.Record]:
    """A spec is wired for each point here, where its wiring function is, and travels as a graph."""
    is_wired_here = isinstance(base, Model | ModelSpec)
    sent = dataclasses.replace(setup, wirings={}) if is_wired_here else setup
    futures = []
    try:
        for point in points:
            try:
                changes = setup.changes(point)
                wired = base.replace(**changes) if isinstance(base, Model | ModelSpec) else base
            except CflowError as error:
                yield {"point": point, "result": {"error": str(error)}}
                continue
            job = wired, sent, point, scores.get(quality_key(point))
            if client is None:
                yield run_point(*job)
            else:
                futures.append(client.submit(run_point, *job, pure=False))
        if futures:
            from distributed import as_completed

            yield from (future.result() for future in as_completed(futures, loop=client.loop))
    finally:
        if futures:
            client.cancel(futures)
