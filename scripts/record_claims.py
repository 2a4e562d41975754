"""Record the full scorecard that ships in data/. Run it on a quiet machine,
with the bench extra."""

from pathlib import Path

import cflow
from cflow.experiments.recorded import write_record

if __name__ == "__main__":
    card = cflow.claims()
    print(card)
    write_record(Path(__file__).parents[1] / "data" / "claims.json", card.to_json())
