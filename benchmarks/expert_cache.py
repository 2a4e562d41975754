"""Granite with its experts on disk: what a cache of half of them buys, and what lookahead adds.

Every engine reads the same real text: a prompt of 256 tokens, and then the text's next tokens one
at a time, as decoding would. The baseline has no cache and no lookahead, and reads its prompt a
token at a time. The first run downloads 2.7 GB.
"""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from memory_use import peak_megabytes

import cflow
from cflow.host.files import scratch_folder
from cflow.measure.ratios import paired_ratio, take_turns, typical
from cflow.measure.windows import scored_windows
from cflow.runtime.sequence import Sequence

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, ROUND_TOKENS, ROUNDS = 256, 12, 8
SETTINGS = {  # the share of the experts' bytes that is cached, and the lookahead
    "neither": (0, 0),
    "lookahead": (0, 1),
    "cache": (0.5, 0),
    "cache and lookahead": (0.5, 1),
}


def engine_for(model: cflow.Model, name: str, cap: float | None) -> cflow.Engine:
    share, lookahead = SETTINGS[name]
    return cflow.Engine(
        model,
        storage="disk",
        disk_gb_per_second=cap,
        expert_cache_bytes=share * model.layout().bank_bytes,
        lookahead=lookahead,
        context=512,
    )


def text_ids(model: cflow.Model) -> list[int]:
    windows = scored_windows(model, "mixed", 512, 512)
    return [token for ids in windows for token in ids[1:]]


def read(sequence: Sequence, ids: list[int], count: int, at_once: int) -> float:
    """Give it the next `count` tokens of the text. Returns tokens per second."""
    start, started = len(sequence.ids), time.perf_counter()
    for at in range(start, start + count, at_once):
        sequence.append(ids[at : at + at_once])
    return count / (time.perf_counter() - started)


def race(model: cflow.Model, cap: float | None) -> None:
    ids = text_ids(model)
    with ExitStack() as stack:
        engines = [stack.enter_context(engine_for(model, name, cap)) for name in SETTINGS]
        print(f"\nMeasured on {engines[0].threads} threads, by {engines[0].storage_mode}.")
        sequences = [engine.sequence() for engine in engines]
        one_by_one = read(engines[0].sequence(), ids, PROMPT_TOKENS, 1)
        prompts = [read(sequence, ids, PROMPT_TOKENS, PROMPT_TOKENS) for sequence in sequences]
        before = [engine.expert_counts for engine in engines]
        turns = [partial(read, sequence, ids, ROUND_TOKENS, 1) for sequence in sequences]
        speeds = take_turns(turns, ROUNDS)
        print(f"A prompt, a token at a time: {one_by_one:.1f} tok/s.")
        for n, name in enumerate(SETTINGS):
            counts = {k: v - vars(before[n])[k] for k, v in vars(engines[n].expert_counts).items()}
            needed = sum(counts.values()) - counts["wasted"]
            print(
                f"{name:<20} decode {typical(speeds[n]):5.1f} tok/s,",
                f"{paired_ratio(speeds[n], speeds[0])};",
                f"prompt {prompts[n]:4.0f} tok/s, {prompts[n] / one_by_one:4.1f}×;",
                ", ".join(f"{key} {count / needed:.0%}" for key, count in counts.items()),
                flush=True,
            )


def peak_of(model: cflow.Model, name: str) -> float:
    with engine_for(model, name, None) as engine:
        sequence, ids = engine.sequence(), text_ids(model)
        read(sequence, ids, PROMPT_TOKENS, PROMPT_TOKENS)
        read(sequence, ids, 2 * ROUND_TOKENS, 1)
    return peak_megabytes()


def main(path: Path) -> None:
    model = cflow.load(path)
    for cap in (2.0, None):
        race(model, cap)
    plain, cached = (
        float(subprocess.check_output([sys.executable, __file__, path, "--peak-of", name]))
        for name in ("neither", "cache and lookahead")
    )
    print(
        f"\nPeak resident, in fresh processes: {plain:.0f} MB with neither and {cached:.0f} MB "
        f"with both. That is {cached - plain:.0f} MB more, for a budget of "
        f"{model.layout().bank_bytes / 2e6:.0f} MB."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .cflow to use instead")
    parser.add_argument("--peak-of", choices=SETTINGS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.peak_of:
        print(peak_of(cflow.load(given.file), given.peak_of))
    elif given.file:
        main(given.file)
    else:
        with scratch_folder() as folder:
            granite = cflow.load(GRANITE, quant="q4_0", head_quant="q8_0")
            cflow.save(granite, folder / "granite.cflow")
            main(folder / "granite.cflow")
