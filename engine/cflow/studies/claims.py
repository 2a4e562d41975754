"""`claims`: run every claim's test on this computer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cflow.errors import CflowError, check_callback, check_choice
from cflow.host.machine import machine
from cflow.studies.neighbours import STUDIES, TRAINING, run_study
from cflow.studies.neighbours.study import Budget
from cflow.studies.paper_claims import PAPER_CLAIMS, Lab
from cflow.studies.pretrained import PRETRAINED_CLAIMS
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import UNTESTABLE, Claim, Finding, Scorecard
from cflow.weights.sources import Progress

_Test = tuple[str, str, Callable[[Lab], Finding]]
# A claim keeps its number for ever, so new ones go at the end.
FIRST_PRETRAINED = len(PAPER_CLAIMS) + len(STUDIES) + 1


def claims(*, quick: bool = False, progress: Progress | None = None) -> Scorecard:
    """The scorecard. `quick` uses smaller models and shorter turns, so its intervals are wider."""
    check_callback("progress", progress)
    check_choice("quick", quick, (True, False))
    rows: list[Claim] = []

    def report(*_: int) -> None:
        if progress:
            progress(len(rows), FIRST_PRETRAINED - 1 + len(PRETRAINED_CLAIMS))

    for row in paper_rows(Lab(quick, report)):
        rows.append(row)
        report()
    for name in STUDIES:
        rows.append(study_row(len(rows) + 1, _study(name, Budget(quick, report))))
        report()
    for row in pretrained_rows(Lab(quick, report)):
        rows.append(row)
        report()
    return Scorecard(machine().name, quick, tuple(rows))


def paper_rows(lab: Lab) -> Iterator[Claim]:
    return _rows(PAPER_CLAIMS, 1, lab)


def pretrained_rows(lab: Lab) -> Iterator[Claim]:
    return _rows(PRETRAINED_CLAIMS, FIRST_PRETRAINED, lab)


def _rows(tests: Sequence[_Test], first_number: int, lab: Lab) -> Iterator[Claim]:
    for number, (claim, source, test) in enumerate(tests, first_number):
        try:
            finding = test(lab)
        except CflowError as error:  # too little memory, no disk, no peer
            finding = Finding("No result.", str(error), UNTESTABLE)
        yield Claim(number, claim, source, finding.ours, finding.method, finding.verdict)


def study_row(number: int, study: dict[str, Any]) -> Claim:
    return Claim(number, *(study[key] for key in ("claim", "source", "ours", "method", "verdict")))


def _study(name: str, budget: Budget) -> dict[str, Any]:
    """A study that trains takes minutes and a download, so its row is the recorded one."""
    study: dict[str, Any] = recorded("neighbours")[name]
    if name in TRAINING:
        return study | {"method": f"Recorded on {study['cpu']}, not run here. {study['method']}"}
    try:
        return run_study(name, budget)
    except CflowError as error:
        return study | {"ours": "No result.", "method": str(error), "verdict": UNTESTABLE}
