"""Record the scorecard that ships in data/claims.json.

Run it on a quiet machine, with the bench extra. Naming rows records only those. Rows 20 and 21 show
the records of benchmarks/retrofit.py and delay_or_cache.py, so run those first. The verdicts in
docs/claims.md are brought up to date too, but not the reasons beside them.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from cflow.errors import CflowError
from cflow.studies.claims import checked_rows, run_test
from cflow.studies.lab import Lab
from cflow.studies.recorded import write_record
from cflow.studies.scorecard import ALWAYS_RECORDED, Claim, recorded_scorecard, verdict_in_words

RECORD = Path(__file__).parents[1] / "data" / "claims.json"
PAGE = Path(__file__).parents[1] / "docs" / "claims.md"


def update_page(claim: Claim) -> None:
    lines = PAGE.read_text(encoding="utf-8").split("\n")
    (place,) = (n for n, line in enumerate(lines) if line.startswith(f"| {claim.number} | "))
    *first, verdict, reason = lines[place].split(" | ")
    if verdict != verdict_in_words(claim):
        lines[place] = " | ".join([*first, verdict_in_words(claim), reason])
        PAGE.write_text("\n".join(lines), encoding="utf-8")
        print(f"Row {claim.number} has a new verdict. Check its reason in docs/claims.md.")


def main(rows: list[int], corpus: str, validation: str) -> None:
    lab, card = Lab(False, None, corpus, validation), recorded_scorecard()
    claims = {claim.number: claim for claim in card.claims}
    for number in checked_rows(rows or None):
        claim = run_test(number, lab)
        if not claim.figures:
            print(f"Row {number} could not be tested, so its record stays. {claim.method}")
            continue
        claims[number] = claim.as_recorded() if number in ALWAYS_RECORDED else claim
        # The card is labelled with the run of its first claim. Each claim also has its own label.
        card = replace(card, cpu=claims[1].cpu, date=claims[1].date, claims=tuple(claims.values()))
        write_record(RECORD, card.to_json())
        update_page(claims[number])
        print(replace(card, cpu=claim.cpu, date=claim.date, claims=(claim,)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="the numbers of claims; all by default")
    parser.add_argument("--corpus", default="tinystories")
    parser.add_argument("--validation", default="tinystories-valid")
    try:
        main(**vars(parser.parse_args()))
    except CflowError as error:
        sys.exit(str(error))
