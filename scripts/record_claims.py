"""Record the scorecard and the neighbours' studies that ship in data/.

Run it on a quiet machine, with the bench extra. Naming parts records only those. The part
"pretrained" shows the records of benchmarks/retrofit.py and delay_or_cache.py, so run those first.
"""

import argparse
from pathlib import Path

from cflow.host.files import read_json
from cflow.host.machine import machine
from cflow.studies.claims import paper_rows, pretrained_rows, study_row
from cflow.studies.lab import Lab
from cflow.studies.neighbours import STUDIES, run_study
from cflow.studies.neighbours.study import Budget
from cflow.studies.recorded import write_record
from cflow.studies.scorecard import Claim, Scorecard, today

DATA = Path(__file__).parents[1] / "data"
PARTS = ["paper", *STUDIES, "pretrained"]


def main(parts: list[str], corpus: str, validation: str) -> None:
    studies_path, card_path = DATA / "neighbours.json", DATA / "claims.json"
    studies, earlier = read_json(studies_path), read_json(card_path)
    for name in filter(STUDIES.__contains__, parts):
        studies[name] = run_study(name, Budget(False, None, corpus, validation))
        print(f"{name}: {studies[name]['verdict']}. {studies[name]['ours']}", flush=True)
        write_record(studies_path, studies)
    tested = list(paper_rows(Lab(False, None))) if "paper" in parts else []
    tested += pretrained_rows(Lab(False, None)) if "pretrained" in parts else []
    rows = {row["number"]: Claim.from_json(row) for row in earlier["claims"]}
    rows |= {row.number: row for row in (*tested, *(study_row(n, studies[n]) for n in STUDIES))}
    cpu, date = (machine().name, today()) if "paper" in parts else (earlier["cpu"], earlier["date"])
    write_record(card_path, Scorecard(cpu, False, tuple(rows.values()), date).to_json())
    if tested:
        print(Scorecard(machine().name, False, tuple(tested)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument(
        "--copy-only",
        action="store_true",
        help="measure nothing, and copy the rows of neighbours.json into claims.json",
    )
    parser.add_argument("--corpus", default="tinystories")
    parser.add_argument("--validation", default="tinystories-valid")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. The parts are {', '.join(PARTS)}")
    main([] if given.copy_only else given.parts, given.corpus, given.validation)
