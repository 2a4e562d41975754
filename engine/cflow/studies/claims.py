"""`claims`: run the claims' tests on this computer."""

from collections.abc import Iterable, Iterator
from typing import Any

from cflow.errors import CflowError, brief, check_callback, check_choice, check_int, require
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
_LAST = _FIRST_PRETRAINED + len(PRETRAINED_CLAIMS) - 1
_PAPER_ROWS = dict(enumerate(PAPER_CLAIMS, 1))
_PRETRAINED_ROWS = dict(enumerate(PRETRAINED_CLAIMS, _FIRST_PRETRAINED))


def claims(
    *, quick: bool = False, rows: Iterable[int] | None = None, progress: Progress | None = None
) -> Scorecard:
    """The scorecard, or only the `rows` with those numbers, such as [1, 7].

    `quick` uses smaller models and shorter turns, so its intervals are wider.
    """
    check_callback("progress", progress)
    check_choice("quick", quick, (True, False))
    numbers = _checked_rows(rows)
    tested: list[Claim] = []

    def report(*_: int) -> None:
        if progress:
            progress(len(tested), len(numbers))

    lab, studies = Lab(quick, report), {number: name for name, number in STUDY_NUMBERS.items()}
    for number in numbers:
        if name := studies.get(number):
            lab = Lab(quick, report)  # the studies need the memory that the old one's model takes
            tested.append(study_row(name, _study(name, Budget(quick, report))))
        else:
            tested.append(_tested(number, (_PAPER_ROWS | _PRETRAINED_ROWS)[number], lab))
        report()
    return Scorecard(machine().name, quick, tuple(tested))


def _checked_rows(rows: Iterable[int] | None) -> list[int]:
    if rows is None:
        return list(range(1, _LAST + 1))
    given = rows if isinstance(rows, Iterable) else ()
    numbers = sorted({check_int("Each of rows", number, 1, _LAST) for number in given})
    require(numbers, f"rows must list the numbers of claims, such as [1, 7], not {brief(rows)}.")
    return numbers


def paper_rows(lab: Lab) -> Iterator[Claim]:
    return (_tested(number, row, lab) for number, row in _PAPER_ROWS.items())


def pretrained_rows(lab: Lab) -> Iterator[Claim]:
    return (_tested(number, row, lab) for number, row in _PRETRAINED_ROWS.items())


def _tested(number: int, row: Row, lab: Lab) -> Claim:
    try:
        found, basis = row.test(lab), row.basis
    except CflowError as error:  # too little memory, no disk, no peer
        found, basis = Finding("No result.", str(error), UNTESTABLE), MEASURED
    return Claim(number, row.claim, row.source, found.ours, found.method, found.verdict, basis)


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
