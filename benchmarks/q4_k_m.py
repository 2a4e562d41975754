"""The 1.1 B shape in Q4_K_M, as llama.cpp makes it: our copy's size, and the first wait."""

import argparse
import subprocess
import sys
from pathlib import Path

from llama_cpp_table import DENSE, gguf_file

import cflow
from cflow.host.files import scratch_folder

FIRST_TOKEN = """
import sys, time, cflow
started = time.perf_counter()
with cflow.Engine(cflow.load(sys.argv[1]), threads=2) as engine:
    next(iter(engine.generate([1, 2, 3, 4, 5, 6, 7, 8], max_tokens=1, stop_at_eos=False)))
    print(time.perf_counter() - started)
"""


def report(path: Path) -> None:
    model = cflow.load(path)
    ours = model.layout().size_bytes
    print(f"{model.quant}: {ours / path.stat().st_size:.3f} times the file's bytes.")
    command = [sys.executable, "-c", FIRST_TOKEN, str(path)]
    waits = ", ".join(f"{float(subprocess.check_output(command)):.1f}" for _ in range(3))
    print(f"From load to the first token, in new processes with compiled kernels: {waits} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a GGUF file to use instead")
    with scratch_folder() as scratch:
        report(parser.parse_args().file or gguf_file(scratch, DENSE, "q4_k_m"))
