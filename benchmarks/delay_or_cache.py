"""δe against the cache, lookahead, top-k, the bias and expert_quant, on Granite, at equal memory.

It prints each setting's speed and KL, writes them to data/delay_or_cache.json, and then records row
21 of the scorecard. Run it on a quiet machine with 4 GB of free RAM. By default it downloads 2.7 GB
and converts that first.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import cflow
from cflow.host.files import scratch_folder
from cflow.measure.estimate import Ratio
from cflow.studies.pretrained.delay_or_cache import verdict_of
from cflow.studies.pretrained.race import Bias, Race, entrants_for, race
from cflow.studies.recorded import write_record

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).parents[1]
RECORD = ROOT / "data" / "delay_or_cache.json"
_BY_GROUP = 0.06, 0.21, 0.23, 0.2, 0.21, 0.18, 0.28, 0.26  # of three layers, from layer_bias.py
BIASES: list[Bias] = [0.1, 0.2, 0.3, [bias for bias in _BY_GROUP for _ in range(3)]]
QUANTS = "q3_k", "q2_k"


def print_table(run: Race) -> None:
    print("| Setting | tok/s | Gain | MB read a token | Hit rate | KL |\n|---|--:|--:|--:|--:|--:|")
    for one in run["entrants"]:
        gain = Ratio(*one["gain"])
        print(
            f"| {one['label']} | {one['tokens_per_second']:.1f} | {gain} | "
            f"{one['disk_bytes_per_token'] / 1e6:.1f} | {one['hit_rate']:.0%} | "
            "{:.3f} ({:.3f} to {:.3f}) |".format(*one["kl"])
        )
    for rival, gain in run["final"]["gains"].items():
        print(f"In the final, {run['final']['delay']} against {rival}: {Ratio(*gain)}")


def main(file: Path | None, out: Path, gb_per_second: float, rounds: int) -> None:
    with scratch_folder() as folder:
        if file is None:  # the engines then read one file
            file = folder / "granite.cflow"
            cflow.save(cflow.load(MODEL, quant="q4_0", head_quant="q8_0"), file)
        entrants = entrants_for(cflow.load(file), BIASES, QUANTS)
        run = race(entrants, "mixed", gb_per_second, rounds=rounds, turn_tokens=16)
        for copy in cflow.copies():  # of the smaller experts, which are useless without their file
            if Path(copy.source).is_relative_to(folder):
                copy.remove()
    write_record(out, run)
    print_table(run)
    print(f"The claim that δe beats its rivals: {verdict_of(run)} (measured).", flush=True)
    if out == RECORD:
        subprocess.run([sys.executable, ROOT / "scripts" / "record_claims.py", "21"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="Granite in Q4_0, already converted to .cflow")
    parser.add_argument("--out", type=Path, default=RECORD, help="another file leaves row 21 alone")
    parser.add_argument("--gb-per-second", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=9)
    main(**vars(parser.parse_args()))
