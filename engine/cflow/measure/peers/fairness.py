"""What makes a race fair to another engine: a good build, huge pages, and its best settings."""

import os
import platform
import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

from cflow.errors import CflowError, require
from cflow.host.extras import pip_install
from cflow.host.limits import available_bytes
from cflow.measure.workload import Workload

Value = TypeVar("Value")

# What the CPU has, in LLVM's words -> what llama.cpp has to report that it was built with
VECTOR_FLAGS = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512vnni": "AVX512_VNNI",
    "neon": "NEON",
    "dotprod": "DOTPROD",
}
# A trial's tokens times the model's bytes. These take about 0.2 s on two cores.
_TRIAL_DECODE_BYTES, _TRIAL_PROMPT_BYTES = 4_000_000_000, 75_000_000_000
_FEWEST_DECODED, _SHORTEST_PROMPT = 8, 128
DEEPEST_TRIAL = 1024  # every trial has to fill its depth, which is slow
SETTLE_SECONDS = 0.03  # for one engine's threads to stop spinning before the other is timed


def require_vectors(absent: Collection[str], cpu_features: frozenset[str], remedy: str) -> None:
    """Refuse a build if one of the flags that are `absent` from it would serve on this CPU."""
    missing = [flag for has, flag in VECTOR_FLAGS.items() if has in cpu_features and flag in absent]
    require(
        not missing,
        f"This llama.cpp was built without {', '.join(missing)}, which this CPU has, so beating it "
        f"would mean nothing. {remedy}",
    )


def llama_cpp_build_command(cpu_features: frozenset[str]) -> str:
    """A command for a terminal, which compiles llama.cpp for this CPU."""
    package = "llama-cpp-python"
    command = pip_install("--force-reinstall", "--no-cache-dir", "--no-binary", package, package)
    if "amx_tile" not in cpu_features:  # only Linux reports it
        return command
    flags = shlex.join(["-include", str(Path(__file__).with_name("amx_tile_config.h"))])
    return f"CXXFLAGS={shlex.quote(flags)} {command}"


def huge_page_variables() -> dict[str, str]:
    """Environment variables that make glibc's malloc ask for huge pages, as our weights do. They
    need version 2.35, and help only weights that are read into memory, not a mapped file."""
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        return {}
    tunables = ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES", "")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


def can_copy(file_bytes: int) -> bool:
    """Whether there is room to read the weights into memory, and to repack them there."""
    return 2 * file_bytes < available_bytes()


def memory_text(copied: bool) -> str:
    if not copied:
        return "a mapped file"
    return "huge pages asked for" if huge_page_variables() else "weights read into memory"


def trial_work(work: Workload, file_bytes: int) -> Workload:
    """The same kind of work, but shorter if the model is large, and not very deep."""
    if work.prefill:
        tokens = max(_TRIAL_PROMPT_BYTES // file_bytes, _SHORTEST_PROMPT)
    else:
        tokens = max(_TRIAL_DECODE_BYTES // file_bytes, _FEWEST_DECODED)
    return Workload(min(tokens, work.tokens), min(work.depth, DEEPEST_TRIAL), work.prefill)


def best_settings(
    likely: Mapping[str, Value],
    changes: Mapping[str, Value],
    speed_of: Callable[[dict[str, Value]], float],
) -> tuple[dict[str, Value], list[dict[str, Value]]]:
    """Start from the `likely` best settings, and try each of the `changes` in turn.

    A change is kept only if it wins twice, so that one slow moment of the machine cannot give
    the peer a worse setting. Returns the best settings, and all those with which the peer failed.
    """
    failed: list[dict[str, Value]] = []
    errors: list[CflowError] = []

    def speed(settings: dict[str, Value]) -> float:
        if settings not in failed:
            try:
                return speed_of(settings)
            except CflowError as error:
                failed.append(settings)
                errors.append(error)
        return 0.0

    best = dict(likely)
    to_beat = speed(best)
    for name, value in changes.items():
        challenger = best | {name: value}
        if (first := speed(challenger)) > to_beat:
            to_beat, second = speed(best), speed(challenger)
            if min(first, second) > to_beat:
                best, to_beat = challenger, second
    if best in failed:
        raise errors[0]
    return best, failed
