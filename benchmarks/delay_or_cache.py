"""δe = 1 against an expert cache with lookahead, at equal memory, on the real Granite mixture.

It writes data/delay_or_cache.json, which row 21 of the scorecard shows. Run it on a quiet machine.
By default it downloads 2.7 GB and converts that first.
"""

import argparse
import json
from pathlib import Path

import cflow
from cflow.host.files import scratch_folder
from cflow.studies.pretrained.delay_or_cache import race, verdict_of
from cflow.studies.recorded import write_record

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECORD = Path(__file__).parents[1] / "data" / "delay_or_cache.json"


def main(file: Path | None, out: Path, gb_per_second: float, rounds: int) -> None:
    with scratch_folder() as folder:
        if file is None:  # all the engines then read one file
            file = folder / "granite.cflow"
            cflow.save(cflow.load(MODEL, quant="q4_0", head_quant="q8_0"), file)
        run = race(cflow.load(file), "mixed", gb_per_second, rounds=rounds, turn_tokens=10)
    write_record(out, run)
    print(json.dumps(run, indent=1))
    print(f"The claim that δe beats the cache: {verdict_of(run)} (measured).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="Granite in Q4_0, already converted to .cflow")
    parser.add_argument("--out", type=Path, default=RECORD)
    parser.add_argument("--gb-per-second", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=12)
    main(**vars(parser.parse_args()))
