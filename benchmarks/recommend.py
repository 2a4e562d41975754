"""Whether `recommend` answers in time, resumes after Ctrl-C, and keeps its promise.

The command is interrupted once, and run again. Then a fresh process runs its first choice through
the public API: it reads a prompt, decodes real text in rounds, and reports its speed and its peak
memory. To search as on a small computer, set MEM_LIMIT to its bytes.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from itertools import islice

import cflow
from cflow.host.files import cache_folder
from cflow.host.limits import peak_resident_bytes
from cflow.host.units import parse_size
from cflow.measure.windows import scored_windows
from cflow.text.corpus import read_documents

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, ROUNDS, ROUND_TOKENS = 128, 7, 24


def search(given: argparse.Namespace, most_seconds: float) -> tuple[str, float, int]:
    """What the command prints, its seconds and its peak memory. It gets Ctrl-C if it takes longer
    than `most_seconds`."""
    command = [sys.executable, "-m", "cflow_lab", "recommend", given.model, "--json"]
    command += ["--ram-bytes", str(given.ram_bytes), "--max-kl", str(given.max_kl)]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None and time.perf_counter() - started < most_seconds:
            with suppress(OSError, IndexError):  # it has just ended
                peak = peak_resident_bytes(child.pid)
            time.sleep(0.1)
        child.send_signal(signal.SIGINT)
        printed = child.communicate()[0].decode()
    return printed, time.perf_counter() - started, peak


def saved_results() -> list[str]:
    files = cache_folder().glob("recommend/*.jsonl")
    return [line for file in files for line in file.read_text().splitlines()[1:]]


def run_choice(source: str, row: dict, *, fill_context: bool) -> None:
    """Run one row as a user would, on the text's documents in their own order."""
    earlier = {copy.folder for copy in cflow.copies()}
    model, context = cflow.load(source, **row["load_options"]), row["engine_options"]["context"]
    (ids,) = scored_windows(model, ["\n\n".join(read_documents("mixed"))], context, context)
    tokens, speeds = iter(ids[:-1]), []
    with cflow.Engine(model, **row["engine_options"]) as engine:
        sequence = engine.sequence()
        sequence.append(list(islice(tokens, PROMPT_TOKENS)))  # while any copy is being written
        engine.executor.finish_copy()
        for _ in range(1 + ROUNDS):  # the first warms the cache
            started = time.perf_counter()
            for token in islice(tokens, ROUND_TOKENS):
                sequence.append([token])
            speeds.append(ROUND_TOKENS / (time.perf_counter() - started))
        if fill_context:
            sequence.append(list(tokens))
        cache_bytes = engine.options.expert_cache_bytes
    speed, promised = statistics.median(speeds[1:]), row["tokens_per_second"]
    print(
        f"In a fresh process, the first choice ran at {speed:.1f} tok/s ({min(speeds[1:]):.1f} to "
        f"{max(speeds[1:]):.1f}), which is {speed / promised - 1:+.0%} from the promised "
        f"{promised:.1f}. It peaked at {peak_resident_bytes() / 1e6:,.0f} MB of "
        f"{row['engine_options']['ram_bytes'] / 1e6:,.0f}, with a cache of "
        f"{cache_bytes / 1e6:,.0f} MB."
    )
    for copy in cflow.copies():
        if copy.folder not in earlier:
            copy.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--ram-bytes", type=parse_size, default="500MB")
    parser.add_argument("--max-kl", type=float, default=0.06)
    parser.add_argument("--fill-context", action="store_true", help="before the peak is read")
    parser.add_argument("--interrupt-after", type=float, default=40, metavar="SECONDS")
    parser.add_argument("--row", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.row:
        run_choice(given.model, given.row, fill_context=given.fill_context)
        return
    if saved_results():
        sys.exit(f"An unfinished search would shorten this one. Empty {cache_folder()}/recommend.")
    printed, seconds, peak = search(given, given.interrupt_after)
    if not printed:
        print(f"Interrupted after {seconds:.0f} s, with {len(saved_results())} results saved.")
        printed, more_seconds, later_peak = search(given, float("inf"))
        seconds, peak = seconds + more_seconds, max(peak, later_peak)
    rows = json.loads(printed)
    print(f"It answered in {seconds:.0f} s in all, and peaked at {peak / 1e6:,.0f} MB.")
    for row in rows:
        print(f"{row['tokens_per_second']:6.1f} tok/s, KL {row['kl']:.3f}: {row['call']}")
    print(rows[0]["basis"], flush=True)
    subprocess.run([sys.executable, *sys.argv, "--row", json.dumps(rows[0])], check=True)


if __name__ == "__main__":
    main()
