"""Record the scorecard that ships in data/claims.json.

Run it on a quiet machine, with the bench extra. Naming rows records only those. Rows 20 and 21 show
the records of benchmarks/retrofit.py and delay_or_cache.py, so run those first.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from cflow.errors import CflowError
from cflow.studies.claims import checked_rows, run_test
from cflow.studies.lab import Lab
from cflow.studies.recorded import write_record
from cflow.studies.scorecard import ALWAYS_RECORDED, recorded_scorecard

RECORD = Path(__file__).parents[1] / "data" / "claims.json"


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
