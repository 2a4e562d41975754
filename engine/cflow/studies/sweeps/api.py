"""`sweep`: a grid over spec, engine and training settings, as a tidy table."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cflow.analysis.fit_source import hub_headers
from cflow.errors import CflowError, brief, check_callback, check_choice, require
from cflow.host.files import PathLike, as_path
from cflow.model.spec import ModelSpec
from cflow.model.wirings import BUILT_IN
from cflow.studies.sweeps.fingerprints import (
    THE_MODEL,
    THE_TEXT,
    fingerprint_in_memory,
    fingerprints,
    hash_of,
    require_unchanged,
)
from cflow.studies.sweeps.grid import Base, InMemory, Point, key_of, only, points_of, spec_of
from cflow.studies.sweeps.measured import QUALITY_COLUMNS, quality_key
from cflow.studies.sweeps.point import KEYS, METHODS, SPEC_KEYS, Setup, run_point
from cflow.studies.sweeps.records import Record, append, resume, table_of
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
    if not isinstance(base, InMemory):
        as_path(base, "The base, unless it is a model or a spec,")
    require(
        client is None or hasattr(client, "submit"),
        f"client must be a Dask client, not {brief(client)}.",
    )
    path = None if out is None else as_path(out, "out")
    named = [] if isinstance(base, InMemory) else ["preset", "size"]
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
    if path and isinstance(base, InMemory):  # these cannot change during the sweep
        inputs[THE_MODEL] = fingerprint_in_memory(base)
    if setup.documents:
        inputs[THE_TEXT] = hash_of(setup.documents)
    identity = {"measure": measure, "method": METHODS[measure]} | _identity(base)
    records = resume(path, identity, inputs) if path else []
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
            append(path, record)
        if progress:
            progress(done, len(points))
    records = [finished[key_of(point)] for point in points]
    errors = [record["result"].get("error") for record in records]
    require(not all(errors), f"Every point failed. The first: {errors[0]}")
    return table_of(records)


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
    """A column for a row that a user's own wiring made: a hash of its graph, since a function can
    be edited and keep its name."""
    if "wiring" in point:
        is_own = point["wiring"] in setup.wirings
    else:
        is_own = isinstance(base, InMemory) and spec_of(base).wiring not in BUILT_IN.values()
    return {"graph_hash": hash_of(setup.spec_at(base, point).graph.to_json())} if is_own else {}


def _require_same_wiring(base: Base, setup: Setup, record: Record) -> None:
    now = _own_wiring(base, setup, record["point"])
    name = repr(record["point"]["wiring"]) if "wiring" in record["point"] else "of the base"
    require(
        only(record["result"], now) == now,
        f"The wiring {name} has changed since its rows were saved, so they would mix old and new. "
        "Start the sweep again with another file as out.",
    )


def _identity(base: Base) -> dict[str, Any]:
    if not isinstance(base, InMemory):
        return {"base": str(base)}
    spec = spec_of(base)
    kind = f"{base.quant}, {base.origin}" if isinstance(base, Model) else "a spec"
    return {"base": f"{spec.name} ({kind})", "graph": spec.graph.to_json()}


def _run(
    base: Base, setup: Setup, points: list[Point], finished: list[Record], client: Any
) -> Iterator[Record]:
    """A record for each point. Of points that have the same logits, one is scored and the others
    are given its score."""
    scores: dict[str, Point] = {}

    def remember(record: Record) -> Record:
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
) -> Iterator[Record]:
    """The records of points that may run at once. A spec is wired for each point here, where its
    wiring function is, and travels as a graph."""
    is_wired_here = isinstance(base, InMemory)
    sent = dataclasses.replace(setup, wirings={}) if is_wired_here else setup
    futures = []
    try:
        for point in points:
            try:
                changes = setup.changes(point)
                wired = base.replace(**changes) if isinstance(base, InMemory) else base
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
