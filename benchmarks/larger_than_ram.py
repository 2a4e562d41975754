"""A mixture that is larger than RAM, with real routing: cflow-lab against llama.cpp. Linux only.

Granite's experts are padded to eight times their width, with Q4_0 blocks whose scale is 0. That
keeps its function and its routing, and makes a GGUF of 5.5 GB. Another process then holds all but
3.3 GB of the RAM, so close whatever else is running.

Each run is a new process that finds nothing of the file in the system's cache. It reads a prompt of
128 tokens of real text, and then the text's next tokens one at a time, as decoding would. Our
kernels are compiled beforehand. Our wait for the first token includes Python's imports, and
llama.cpp's does not. llama.cpp maps the file and does not repack it, since that would need a copy.

Each engine prints a line when it starts, a line when it has loaded the model, and then the
likeliest next token after the prompt and after each further token. Those lines are what is timed.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from race_files import CHECKPOINTS, gguf_file

import cflow
from cflow.host.files import cache_folder
from cflow.host.limits import usable_cores
from cflow.host.units import parse_size
from cflow.measure.ratios import paired_ratio, typical
from cflow.measure.windows import scored_windows
from cflow.model.nodes import Tensor
from cflow.quants.formats import BLOCK, Blocks, Floats
from cflow.weights.sources import Derived

TIMES_WIDER, PROMPT_TOKENS, UNTIMED_TOKENS, KL_TOKENS = 8, 128, 4, 1024
PEER = "llama.cpp"
_ARGUMENTS = """
import json, sys
file, (threads, prompt, *ids) = sys.argv[-1 - {count}], map(int, sys.argv[-{count}:])
runs = [ids[:prompt], *([token] for token in ids[prompt:])]
"""
OURS = """
print(flush=True)
import cflow
engine = cflow.Engine(cflow.load(file, **json.loads(sys.argv[1])), **json.loads(sys.argv[2]))
options, sequence = engine.options, engine.sequence()
print(f"{engine!r}, a cache of {options.expert_cache_bytes / 1e9:.2f} GB, "
      f"lookahead {options.lookahead}", flush=True)
for run in runs:
    print(sequence.append(run).argmax(), flush=True)
"""
THEIRS = """
import ctypes, llama_cpp
from cflow.measure.peers.llama_cpp import Llama, thread_pool
print(flush=True)
peer = Llama(Llama.load(file, repack=False), len(ids), threads, flash=True, f32_cache=False)
if pool := thread_pool(threads):
    llama_cpp.llama_cpp._lib.llama_attach_threadpool(ctypes.c_void_p(peer.context), pool, pool)
print(f"llama-cpp-python {llama_cpp.__version__}, mapped, without repacking", flush=True)
position = 0
for run in runs:
    peer.feed([run], position)
    position += len(run)
    print(peer.logits().argmax(), flush=True)
"""
HOLDER = """
import mmap, pathlib, sys, psutil
pathlib.Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this dies first
held = []
while (excess := psutil.virtual_memory().available - int(sys.argv[1])) > 5_000_000:
    held.append(mmap.mmap(-1, min(excess, 500_000_000), mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
print(flush=True)
sys.stdin.read()  # this ends when the benchmark does, however that ends
"""


@dataclasses.dataclass
class Widened(Derived):
    """Experts that are repeated until they are wider. All but the first copy have scales of 0."""

    narrow: dict[str, Tensor]

    def quant_of(self, tensor: Tensor) -> str:
        return self.source.quant_of(self.narrow[tensor.name])

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        narrow = self.narrow[tensor.name]
        if narrow.shape == tensor.shape:
            return self.source.read(narrow, expert, rows)
        real, (height, columns) = self.source.blocks(narrow, expert), narrow.shape
        down, across = tensor.shape[0] // height, tensor.shape[1] // columns
        scales = np.zeros((tensor.shape[0], tensor.shape[1] // BLOCK), real.scales.dtype)
        scales[:height, : columns // BLOCK] = real.scales
        return Blocks(real.quant, scales, np.tile(real.codes, (down, across, 1)))[rows]


def widened_file(narrow: cflow.Model, path: Path) -> Path:
    """It has Granite's tokenizer, so `cflow-lab recommend` can search its settings."""
    if not path.exists():
        spec = narrow.spec.replace(expert_width=TIMES_WIDER * narrow.spec.expert_width)
        source = Widened(narrow.weights.source, narrow.spec.graph.tensors)
        cflow.save(cflow.Model(spec, source, narrow.tokenizer, narrow.card), path)
    return path


@contextmanager
def only_free(free_bytes: int) -> Iterator[None]:
    """Have another process hold all the RAM but so much."""
    command, pipe = [sys.executable, "-c", HOLDER, str(free_bytes)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout
        holder.stdout.readline()
        yield
        if holder.poll() is not None:
            sys.exit("The process that held the RAM has died, so these runs do not count.")


@dataclasses.dataclass
class Run:
    about: str
    first_token_seconds: float
    prompt_seconds: float  # the same, without loading
    tokens_per_second: float
    megabytes_a_token: float  # read from the disk, as the system counts them
    likeliest: list[int]


def run(command: list[str], file: Path, ids: list[int]) -> Run:
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    numbers = [usable_cores(), PROMPT_TOKENS, *ids]
    lines, times, read_bytes = [], [], []
    pipe, log = subprocess.PIPE, file.with_suffix(".log")
    with (
        log.open("w") as errors,
        psutil.Popen([*command, *map(str, [file, *numbers])], stdout=pipe, stderr=errors) as child,
    ):
        for line in child.stdout:
            times.append(time.perf_counter())
            lines.append(line.decode().strip())
            read_bytes.append(child.io_counters().read_bytes)
    if len(lines) != 3 + len(ids) - PROMPT_TOKENS:
        sys.exit(f"An engine did not finish. It said: {log.read_text()[-1000:]}")
    first, tokens = 2 + UNTIMED_TOKENS, len(ids) - PROMPT_TOKENS - UNTIMED_TOKENS
    return Run(
        about=lines[1],
        first_token_seconds=times[2] - times[0],
        prompt_seconds=times[2] - times[1],
        tokens_per_second=tokens / (times[-1] - times[first]),
        megabytes_a_token=(read_bytes[-1] - read_bytes[first]) / tokens / 1e6,
        likeliest=list(map(int, lines[2:])),
    )


def python(program: str, tokens: int, *settings: dict[str, Any]) -> list[str]:
    start = _ARGUMENTS.format(count=2 + tokens)
    return [sys.executable, "-P", "-c", start + program, *map(json.dumps, settings)]


def ik_program(checkout: Path, folder: Path) -> str:
    """Compile ik_turn.cpp against a checkout that has been built in its folder "build"."""
    source, program = Path(__file__).with_name("ik_turn.cpp"), folder / "ik_turn"
    (library,) = checkout.absolute().glob("build/**/libllama.so")
    includes = [f"-I{checkout / headers}" for headers in ("include", "ggml/include")]
    link = [str(library), f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["c++", "-O2", *includes, source, *link, "-o", program], check=True)
    return str(program)


def compile_kernels(file: Path, load_options: dict[str, Any]) -> None:
    """Do what a computer does only once. That includes any converted copy that the options need."""
    with cflow.Engine(cflow.load(file, **load_options), storage="disk", lookahead=1) as engine:
        engine.executor.finish_copy()
        for tokens in (1, 9):
            engine.logits([0] * tokens)


def show(runs: dict[str, list[Run]]) -> None:
    def cell(name: str, field: str, form: str) -> str:
        own, peer = ([getattr(one, field) for one in runs[key]] for key in (name, PEER))
        has_ratio = name != PEER and len(own) > 1
        ratio = f", {paired_ratio(own, peer)}" if has_ratio else ""
        return f"{typical(own):{form}}{ratio}"

    print("\n| Engine | Decoding, tok/s | First token, s | The prompt, s | MB a token | Agrees |")
    print("|---|---|---|---|--:|--:|")
    for name, own in runs.items():
        pairs = zip(own, runs[PEER], strict=True)
        agreement = np.mean([np.equal(a.likeliest, b.likeliest) for a, b in pairs])
        cells = [
            cell(name, "tokens_per_second", ".2f"),
            cell(name, "first_token_seconds", ".1f"),
            cell(name, "prompt_seconds", ".1f"),
            f"{np.mean([one.megabytes_a_token for one in own]):.0f}",
            f"{agreement:.0%}",
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nRatios are to {PEER}. It agrees where it finds the same token the likeliest.")


def main(given: argparse.Namespace) -> None:
    granite = cflow.load(CHECKPOINTS["granite"])
    stored = cflow.load(gguf_file(given.models, "granite", "q4_0"))
    narrow = granite.with_weights(stored.weights.source)
    file = widened_file(narrow, given.models / "granite-widened-q4_0.gguf")
    tokens = PROMPT_TOKENS + UNTIMED_TOKENS + given.tokens
    windows = scored_windows(granite, "mixed", 512, max(KL_TOKENS, given.rounds * tokens))
    ids = [token for window in windows for token in window[1:]]
    budget = {"ram_bytes": given.free} if given.hold_nothing else {}
    commands = {PEER: python(THEIRS, tokens), "ours": python(OURS, tokens, {}, budget)}
    compile_kernels(file, {})
    if given.load_options or given.engine_options:
        compile_kernels(file, given.load_options)
        settings = given.load_options, budget | given.engine_options
        commands["ours, with the options"] = python(OURS, tokens, *settings)
    if given.load_options:
        assert granite.tokenizer
        changed, text = narrow.replace(**given.load_options), [granite.tokenizer.decode(ids)]
        print(f"Before widening: {cflow.divergence(changed, narrow, text, context=512)}.")
    if given.ik:
        program = ik_program(given.ik, given.models)
        for prefetch in given.ik_prefetch:
            commands["ik_llama.cpp" + ", prefetching" * prefetch] = [program, str(prefetch)]
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    with nullcontext() if given.hold_nothing else only_free(given.free):
        for number in range(given.rounds):
            for name in list(commands)[:: -1 if number % 2 else 1]:
                free = psutil.virtual_memory().available
                one = run(commands[name], file, ids[number * tokens :][:tokens])
                runs[name].append(one)
                print(
                    f"{name}: {one.tokens_per_second:.2f} tok/s, the first after "
                    f"{one.first_token_seconds:.1f} s (the prompt {one.prompt_seconds:.1f}), "
                    f"{one.megabytes_a_token:.0f} MB a token, "
                    f"with {free / 1e9:.2f} GB free. {one.about}",
                    flush=True,
                )
    show(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", type=Path, default=cache_folder() / "race", help="where the GGUFs are kept")
    add("--free", type=parse_size, default="3.3 GB", help="the RAM that is left to the engines")
    add("--hold-nothing", action="store_true", help="only to try it: ours gets --free as a budget")
    add("--rounds", type=int, default=7)
    add("--tokens", type=int, default=32, help="how many are timed in each run")
    add("--load-options", type=json.loads, default={}, help="as JSON, for a second run of ours")
    add("--engine-options", type=json.loads, default={}, help="the same, for its Engine")
    add("--ik", type=Path, help="a checkout of ik_llama.cpp, built with shared libraries")
    add("--ik-prefetch", type=int, nargs="+", choices=(0, 1), default=[0, 1], help="which to race")
    main(parser.parse_args())
