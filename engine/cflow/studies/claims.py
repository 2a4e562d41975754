"""`claims`: run every claim's test on this computer."""

from collections.abc import Iterator, Sequence
from typing import Any

from cflow.errors import CflowError, check_callback, check_choice
from cflow.host.machine import machine
from cflow.studies.lab import Lab, Row
from cflow.studies.neighbours import STUDIES, TRAINING, run_study
from cflow.studies.neighbours.study import Budget
from cflow.studies.paper import PAPER_CLAIMS
from cflow.studies.pretrained import PRETRAINED_CLAIMS
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import (
    MEASURED,
    PREDICTED,
    RECORDED,
    UNTESTABLE,
    Claim,
    Finding,
    Scorecard,
)
from cflow.weights.sources import Progress

# A claim keeps its number for ever, so new ones go at the end.
STUDY_NUMBERS = {name: number for number, name in enumerate(STUDIES, len(PAPER_CLAIMS) + 1)}
_FIRST_PRETRAINED = len(PAPER_CLAIMS) + len(STUDIES) + 1


def claims(*, quick: bool = False, progress: Progress | None = None) -> Scorecard:
    """The scorecard. `quick` uses smaller models and shorter turns, so its intervals are wider."""
    check_callback("progress", progress)
    check_choice("quick", quick, (True, False))
    rows: list[Claim] = []

    def report(*_: int) -> None:
        if progress:
            progress(len(rows), _FIRST_PRETRAINED - 1 + len(PRETRAINED_CLAIMS))

    for row in paper_rows(Lab(quick, report)):
        rows.append(row)
        report()
    for name in STUDIES:
        rows.append(study_row(name, _study(name, Budget(quick, report))))
        report()
    for row in pretrained_rows(Lab(quick, report)):
        rows.append(row)
        report()
    return Scorecard(machine().name, quick, tuple(rows))


def paper_rows(lab: Lab) -> Iterator[Claim]:
    return _tested(PAPER_CLAIMS, 1, lab)


def pretrained_rows(lab: Lab) -> Iterator[Claim]:
    return _tested(PRETRAINED_CLAIMS, _FIRST_PRETRAINED, lab)


def _tested(rows: Sequence[Row], first_number: int, lab: Lab) -> Iterator[Claim]:
    for number, (claim, source, test, basis) in enumerate(rows, first_number):
        try:
            found = test(lab)
        except CflowError as error:  # too little memory, no disk, no peer
            found, basis = Finding("No result.", str(error), UNTESTABLE), MEASURED
        yield Claim(number, claim, source, found.ours, found.method, found.verdict, basis)


def study_row(name: str, study: dict[str, Any]) -> Claim:
    method, basis = study["method"], PREDICTED if name == "pipeline" else MEASURED
    if name in TRAINING:
        method, basis = f"Recorded on {study['cpu']} on {study['date']}. {method}", RECORDED
    claim, source, ours = study["claim"], study["source"], study["ours"]
    return Claim(STUDY_NUMBERS[name], claim, source, ours, method, study["verdict"], basis)


def _study(name: str, budget: Budget) -> dict[str, Any]:
    """A study that trains takes minutes and a download, so its row is the recorded one."""
    study: dict[str, Any] = recorded("neighbours")[name]
    if name in TRAINING:
        return study
    try:
        return run_study(name, budget)
    except CflowError as error:
        return study | {"ours": "No result.", "method": str(error), "verdict": UNTESTABLE}
