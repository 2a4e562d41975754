"""The first token and the decoding speed from a 1.1 B .cflow, in turns with another checkout.

Each checkout writes its own file, and each turn is a new process. The files are in the system's
cache and the kernels are compiled, so any cost of copying and verifying the weights shows in full.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from cflow.host.files import scratch_folder
from cflow.measure.ratios import paired_ratio, take_turns, typical

WRITE = """
import sys, cflow
from cflow.studies.geometries import GEOMETRIES
cflow.save(cflow.random_model(GEOMETRIES["dense-1.1b"], quant=sys.argv[2]), sys.argv[1])
"""
DECODE = """
import sys, time, cflow
engine = cflow.Engine(cflow.load(sys.argv[1]))
tokens = engine.generate([1, 2, 3, 4], max_tokens=129, stop_at_eos=False)
next(tokens)
print(flush=True)
started = time.perf_counter()
print(len(list(tokens)) / (time.perf_counter() - started))
"""


def python_in(checkout: Path, *arguments: str | Path) -> subprocess.Popen[bytes]:
    variables = os.environ | {"PYTHONPATH": str(checkout / "engine")}
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=variables)


def one_turn(checkout: Path, file: Path) -> tuple[float, float]:
    """The seconds from starting Python to the first token, and then the tokens a second."""
    started = time.perf_counter()
    with python_in(checkout, DECODE, file) as process:
        assert process.stdout and process.stdout.readline()
        return time.perf_counter() - started, float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, metavar="FOLDER", help="another checkout")
    parser.add_argument("--quant", default="q4_0")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    if not (given.other / "engine" / "cflow").is_dir():
        parser.error(f"{given.other} is not a checkout of this project")
    with scratch_folder() as folder:
        turns = []
        for number, checkout in enumerate((Path(__file__).resolve().parents[1], given.other)):
            file = folder / f"{number}.cflow"
            with python_in(checkout, WRITE, file, given.quant):
                turns.append(partial(one_turn, checkout, file))
            turns[-1]()  # compiles the kernels
        ours, theirs = (list(zip(*runs, strict=True)) for runs in take_turns(turns, given.rounds))
    for title, unit, mine, others in zip(
        ("First token", "Decoding"), ("s", "tok/s"), ours, theirs, strict=True
    ):
        print(
            f"{title}: {typical(mine):.2f} {unit} against "
            f"{typical(others):.2f}, {paired_ratio(mine, others)}"
        )


if __name__ == "__main__":
    main()
