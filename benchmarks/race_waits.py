"""The wait for a first token in `llama_cpp_table.py`: from the start of a new Python process, with
its imports, the tokenizer and a short prompt. The file is in the system's cache, and our kernels
are compiled already.

llama.cpp maps the file, and so may answer before it has copied anything. We read the weights into
memory. So our wait is compared with the sum of llama.cpp's and of one plain read of the file.
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from cflow.host.memory import allocate
from cflow.host.open_file import OpenFile
from cflow.measure.ratios import paired_ratio, take_turns, typical

TITLES = ["First token", "GB", "cflow-lab, s", "llama.cpp, s", "Reading, s", "Ours over their sum"]
TEXT = "Why is it?"  # a made-up tokenizer cuts this into about as many tokens as a short question
OURS = """
import sys, cflow
engine = cflow.Engine(cflow.load(sys.argv[1]), threads=int(sys.argv[2]))
next(engine.generate(sys.argv[3], stop_at_eos=False))
print(flush=True)
"""
THEIRS = """
import sys, llama_cpp
threads = int(sys.argv[2])
peer = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
next(peer.generate(peer.tokenize(sys.argv[3].encode()), temp=0))
print(flush=True)
"""


def wait_seconds(program: str, file: Path, threads: int, bytecode: Path) -> float:
    """Both engines get compiled bytecode, as an installed package has."""
    variables = os.environ | {"PYTHONPYCACHEPREFIX": str(bytecode), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-P", "-c", program, str(file), str(threads), TEXT]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        assert process.stdout
        answered = process.stdout.readline()
        seconds = time.perf_counter() - started
        process.kill()  # its clean-up is not part of the wait
    if not answered:
        sys.exit(f"An engine gave no token from {file}.")
    return seconds


def read_seconds(path: Path) -> float:
    """One thread reads the whole file into fresh huge pages."""
    file, started = OpenFile(path), time.perf_counter()
    memory = allocate(file.size_bytes, huge_pages=True)
    file.read_into(memory, 0)
    return time.perf_counter() - started


def race(file: Path, threads: int, rounds: int) -> list[str]:
    """The cells of a row, after its title."""
    bytecode = file.with_name("bytecode")
    turns = [partial(wait_seconds, program, file, threads, bytecode) for program in (OURS, THEIRS)]
    take_turns(turns, 1)  # fills the caches of files, bytecode and kernels
    ours, theirs, reads = take_turns([*turns, partial(read_seconds, file)], rounds)
    sums = [wait + read for wait, read in zip(theirs, reads, strict=True)]
    seconds = [f"{typical(times):.2f}" for times in (ours, theirs, reads)]
    return [f"{file.stat().st_size / 1e9:.2f}", *seconds, str(paired_ratio(ours, sums))]
