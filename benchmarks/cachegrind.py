"""The simulator's L1 read misses against Cachegrind's, on the engine's real compiled kernels.

Python's own start-up would drown a kernel's misses, so the process forks once it is ready: one
child exits at once, and one for each case first does the work. Cachegrind writes a total for
each, and the difference is the work's. It needs valgrind, and takes about five minutes.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cflow
from cflow.model.isolated import one_matrix

XEON = cflow.machine("xeon-e5-2650")
REPEATS = 12
POSITION = 63
TOKEN = cflow.preset("arch2_4_combined", layers=2, vocab_size=2048, dense_width=10240)
CASES = [
    (shape, tile, streams, activations)
    for shape in ((8192, 2048), (512, 32768), None)  # activations that fit L1, that do not, a token
    for activations in ("f32", "int8")
    for tile, streams in (("row_major", 1), ((128, 256), 1), ((128, 256), 2))
]
# Valgrind has no AVX-512. Naming the CPU also lets both runs share one cache of kernels.
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


def prepare(shape: Any, tile: Any, streams: int, activations: str) -> Callable[[], object]:
    model = cflow.random_model(one_matrix(*shape) if shape else TOKEN)
    options: dict[str, Any] = {"tile": tile, "read_streams": streams, "activations": activations}
    engine = cflow.Engine(model, threads=1, context=POSITION + 1, **options)
    engine.executor.decode(1, POSITION)
    return lambda: [engine.executor.decode(token, POSITION) for token in range(REPEATS)]


def under_cachegrind(works: list[Callable[[], object]]) -> None:
    gc.disable()
    children = []
    for work in works:
        for job in (list, work):
            if not (child := os.fork()):
                job()
                os._exit(0)
            os.waitpid(child, 0)
            children.append(child)
    print(json.dumps(children), flush=True)
    os._exit(0)


def read_misses(path: Path) -> int:
    lines = dict(
        line.split(":", 1)
        for line in path.read_text().splitlines()
        if line.startswith(("events:", "summary:"))
    )
    return int(lines["summary"].split()[lines["events"].split().index("D1mr")])


def counted_misses(script: str) -> list[int]:
    """Cachegrind's L1 read misses for each of the works that `script --child` passes to
    `under_cachegrind`."""
    child = [sys.executable, script, "--child"]
    environment = os.environ | AVX2 | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(child, env=environment, check=True, capture_output=True)  # compiles
    with tempfile.TemporaryDirectory() as folder:
        tool = [
            "valgrind",
            "--tool=cachegrind",
            "--cache-sim=yes",
            "--D1=32768,8,64",
            "--I1=32768,8,64",
            "--LL=8388608,16,64",
        ]
        done = subprocess.run(
            [*tool, f"--cachegrind-out-file={folder}/%p", *child],
            env=environment,
            check=True,
            capture_output=True,
        )
        totals = [read_misses(Path(folder, str(pid))) for pid in json.loads(done.stdout)]
    return [busy - idle for idle, busy in zip(totals[::2], totals[1::2], strict=True)]


def main() -> None:
    totals = counted_misses(__file__)
    columns = "{:<12}{!s:<12}{:<9}{:<7}{:>12}{:>12}{:>8}"
    print(columns.format("work", "layout", "streams", "input", "simulated", "Cachegrind", "error"))
    for case, total in zip(CASES, totals, strict=True):
        shape, tile, streams, activations = case
        options: dict[str, Any] = {"tile": tile, "activations": activations, "machine": XEON}
        spec = one_matrix(*shape) if shape else TOKEN
        whole = cflow.misses(spec, threads=1, read_streams=streams, position=POSITION, **options)
        simulated = whole.by_operator["head"][0] if shape else whole.l1
        # A matrix's run also embeds a token and normalises it, which is not counted.
        counted = total / REPEATS - (whole.l1 - simulated)
        name = "×".join(map(str, shape)) if shape else "a token"
        figures = f"{simulated:,}", f"{counted:,.0f}", f"{simulated / counted - 1:.1%}"
        print(columns.format(name, *case[1:], *figures))


if __name__ == "__main__":
    under_cachegrind([prepare(*case) for case in CASES]) if "--child" in sys.argv else main()
