"""`claims`: run every claim's test on this computer."""

from cflow.errors import CflowError, check_choice
from cflow.experiments.paper_claims import PAPER_CLAIMS, Lab
from cflow.experiments.scorecard import UNTESTABLE, Claim, Finding, Scorecard
from cflow.host.machine import machine
from cflow.model.weights import Progress


def claims(*, quick: bool = False, progress: Progress | None = None) -> Scorecard:
    """The scorecard. `quick` uses smaller models and shorter turns, so its intervals are wider."""
    check_choice("quick", quick, (True, False))
    rows: list[Claim] = []

    def report(*_: int) -> None:
        if progress:
            progress(len(rows), len(PAPER_CLAIMS))

    lab = Lab(quick, report)
    for number, (claim, source, test) in enumerate(PAPER_CLAIMS, 1):
        try:
            finding = test(lab)
        except CflowError as error:  # too little memory, no disk, no peer
            finding = Finding("No result.", str(error), UNTESTABLE)
        rows.append(Claim(number, claim, source, finding.ours, finding.method, finding.verdict))
        report()
    return Scorecard(machine().name, quick, tuple(rows))
