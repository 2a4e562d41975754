"""A routing of Granite that comes with the package, so that policies can be tried on a real model
without a download. `benchmarks/expert_hits.py` records it."""

import functools
from typing import Any

import numpy as np

from cflow.analysis.expert_hits import ExpertHits
from cflow.studies.recorded import recorded

_BASE = 36  # an expert's number is written as one digit or letter


def as_record(hits: ExpertHits) -> dict[str, Any]:
    """The routing as JSON. Each token is one line of text, with a word for each bank."""
    assert max(hits.banks.values()) <= _BASE
    lines = [
        " ".join("".join(np.base_repr(e, _BASE) for e in routing[bank]) for bank in hits.banks)
        for routing in hits.routings
    ]
    facts = {name: getattr(hits, name) for name in ("model", "banks", "frame_bytes", "warm_up")}
    return facts | {"routings": lines}


def from_record(record: dict[str, Any]) -> ExpertHits:
    routings = tuple(
        {
            bank: [int(digit, _BASE) for digit in word]
            for bank, word in zip(record["banks"], line.split(), strict=True)
        }
        for line in record["routings"]
    )
    fields: dict[str, Any] = record | {"routings": routings}
    return ExpertHits(**fields)


@functools.cache
def recorded_hits() -> ExpertHits:
    return from_record(recorded("expert_hits")["hits"])
