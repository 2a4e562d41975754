"""Record the scorecard and the neighbours' studies that ship in data/.

Run it on a quiet machine, with the bench extra. Naming parts records only those. The part
"pretrained" shows the records of benchmarks/retrofit.py and delay_or_cache.py, so run those first.
"""

import argparse
import dataclasses
from pathlib import Path

from cflow.host.files import read_json
from cflow.host.machine import machine
from cflow.studies.claims import FIRST_PRETRAINED, paper_rows, pretrained_rows, study_row
from cflow.studies.neighbours import STUDIES, run_study
from cflow.studies.neighbours.study import Budget
from cflow.studies.paper_claims import PAPER_CLAIMS, Lab
from cflow.studies.recorded import write_record
from cflow.studies.scorecard import Claim, Scorecard

DATA = Path(__file__).parents[1] / "data"
PARTS = ["paper", *STUDIES, "pretrained"]


def main(parts: list[str], corpus: str, validation: str) -> None:
    studies_path, card_path = DATA / "neighbours.json", DATA / "claims.json"
    studies = read_json(studies_path) if studies_path.exists() else {}
    for name in filter(STUDIES.__contains__, parts):
        studies[name] = run_study(name, Budget(False, None, corpus, validation))
        print(f"{name}: {studies[name]['verdict']}. {studies[name]['ours']}", flush=True)
        write_record(studies_path, studies)
    earlier = read_json(card_path) if card_path.exists() else {"cpu": machine().name, "claims": []}
    kept = [Claim.from_json(row) for row in earlier["claims"]]
    paper = list(paper_rows(Lab(False, None))) if "paper" in parts else []
    pretrained = list(pretrained_rows(Lab(False, None))) if "pretrained" in parts else []
    rows = list(paper or kept[: len(PAPER_CLAIMS)])
    rows += [
        study_row(n, studies[name])
        for n, name in enumerate(STUDIES, len(PAPER_CLAIMS) + 1)
        if name in studies
    ]
    rows += pretrained or kept[FIRST_PRETRAINED - 1 :]
    card = Scorecard(machine().name if paper else earlier["cpu"], False, tuple(rows))
    write_record(card_path, card.to_json())
    print(dataclasses.replace(card, cpu=machine().name, claims=(*paper, *pretrained)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--corpus", default="tinystories")
    parser.add_argument("--validation", default="tinystories-valid")
    main(**vars(parser.parse_args()))
