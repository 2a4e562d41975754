"""This checkout against another, in turns: the import, the first token, a prompt and decoding.

Each checkout writes its own files, and each turn is a new process. The files are in the system's
cache, so any cost of copying and verifying the weights shows in full. Kernels are compiled already,
except for the cold first token, which starts from an empty cache of kernels.

Every line is a time, so a ratio below 1 means that this checkout is faster.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cflow.host.files import scratch_folder
from cflow.measure.ratios import change, paired_ratio, take_turns, typical

TINY = "arch2_4_combined"  # a shipped checkpoint, where Python's part in a token is largest
MODELS = (TINY, "smollm2-135m", "dense-1.1b")
WRITE = """
import sys, cflow
from cflow.studies.geometries import GEOMETRIES
file, name, quant = sys.argv[1:]
if name in GEOMETRIES:
    cflow.save(cflow.random_model(GEOMETRIES[name], quant=quant), file)
else:
    cflow.save(cflow.load(name, quant=quant), file)
"""
IMPORT = """
import time
started = time.perf_counter()
import cflow
print(time.perf_counter() - started)
"""
FIRST_TOKEN = """
import sys, cflow
engine = cflow.Engine(cflow.load(sys.argv[1]))
next(engine.generate([1, 2, 3, 4], stop_at_eos=False))
print(flush=True)
"""
SPEEDS = """
import statistics, time

def decode():
    tokens = engine.generate([1, 2, 3, 4], max_tokens=65, stop_at_eos=False)
    next(tokens)
    started = time.perf_counter()
    return sum(1 for _ in tokens), time.perf_counter() - started

def read_prompt():
    started = time.perf_counter()
    engine.sequence().append(list(range(1, 513)))
    return 512, time.perf_counter() - started

engine.sequence().append(list(range(1, 10)))  # makes the plan for prompts
for work in (decode, read_prompt):
    runs, deadline = [], time.perf_counter() + 1
    while time.perf_counter() < deadline:
        runs.append(work())
    print(statistics.median(seconds / tokens for tokens, seconds in runs))
"""
Seconds = dict[str, float]  # by what was timed


def timed(checkout: Path, *arguments: str | Path, kernel_folder: str | None = None) -> list[float]:
    """The seconds from starting Python to its first line, and then the numbers that it prints."""
    variables = os.environ | {"PYTHONPATH": str(checkout / "engine")}
    if kernel_folder:
        variables["NUMBA_CACHE_DIR"] = kernel_folder
    command = [sys.executable, "-P", "-c", *map(str, arguments)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        assert process.stdout
        first_line = process.stdout.readline()
        seconds = time.perf_counter() - started
        printed = first_line + process.stdout.read()
    if process.returncode:
        sys.exit(f"Python failed in {checkout}.")
    return [seconds, *map(float, printed.split())]


def importing(checkout: Path, _: Path) -> Seconds:
    return {"import cflow": min(timed(checkout, IMPORT)[1] for _ in range(5))}


def cold(checkout: Path, file: Path) -> Seconds:
    with tempfile.TemporaryDirectory() as empty:
        return {"cold first token": timed(checkout, FIRST_TOKEN, file, kernel_folder=empty)[0]}


def warm(checkout: Path, file: Path) -> Seconds:
    titles = "first token", "a decoded token", "a token of a prompt of 512"
    return dict(zip(titles, timed(checkout, FIRST_TOKEN + SPEEDS, file), strict=True))


def compare(
    turn: Callable[[Path, Path], Seconds], files: list[tuple[Path, Path]], name: str, rounds: int
) -> None:
    """Print a line for each thing that `turn` times. `files` pairs each checkout with its model."""
    ours, theirs = take_turns([partial(turn, *pair) for pair in files], rounds)
    for title in ours[0]:
        mine, others = ([seconds[title] for seconds in runs] for runs in (ours, theirs))
        print(
            f"{name:17}{title:28}{1e3 * typical(mine):9.5g} ms against {1e3 * typical(others):9.5g}"
            f", {paired_ratio(mine, others)}: {change(paired_ratio(others, mine))}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, metavar="FOLDER", help="another checkout")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--quant", default="q4_0")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    checkouts = Path(__file__).resolve().parents[1], given.other.absolute()
    if not (given.other / "engine" / "cflow").is_dir():
        parser.error(f"{given.other} is not a checkout of this project")
    if given.rounds < 2:
        parser.error("an interval needs at least 2 rounds")
    with scratch_folder() as folder:
        # Both get compiled bytecode, as an installed package has, whatever their folders hold.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        for name in given.models:
            files = [
                (checkout, folder / f"{name}-{n}.cflow") for n, checkout in enumerate(checkouts)
            ]
            for checkout, file in files:
                timed(checkout, WRITE, file, name, given.quant)
                timed(checkout, FIRST_TOKEN, file)  # compiles the kernels
            for turn in (importing, cold, warm) if name == TINY else (warm,):
                compare(turn, files, name, given.rounds)


if __name__ == "__main__":
    main()
