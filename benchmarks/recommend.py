"""Whether `recommend` answers in time, resumes after Ctrl-C, and keeps its promise.

The command runs in a process that is told, through MEM_LIMIT, that the computer has only a little
more RAM than the budget. It is interrupted once. Then a fresh process runs its first choice: it
reads a prompt, decodes real text, and reports its speed and its peak memory.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import cflow
from cflow.host.files import cache_folder
from cflow.host.limits import peak_resident_bytes
from cflow.host.units import parse_size
from cflow.measure.timer import decode_speed
from cflow.measure.windows import scored_windows
from cflow.text.corpus import read_documents

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, WARMING_TOKENS, TIMED_TOKENS = 128, 32, 128


def search(given: argparse.Namespace, most_seconds: float) -> tuple[str, float, int]:
    """What the command prints, its seconds and its peak memory. It gets Ctrl-C if it takes longer
    than `most_seconds`."""
    command = [sys.executable, "-m", "cflow_lab", "recommend", given.model, "--json"]
    command += ["--ram-bytes", str(given.ram_bytes), "--max-kl", str(given.max_kl)]
    limit = {"MEM_LIMIT": str(given.ram_bytes + given.spare_bytes)} if given.spare_bytes else {}
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, env=os.environ | limit, stdout=subprocess.PIPE) as child:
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


def run_choice(source: str, row: dict) -> None:
    """Run one row as a user would, on the text's documents in their own order."""
    earlier = {copy.folder for copy in cflow.copies()}
    model = cflow.load(source, **row["load_options"])
    warm = PROMPT_TOKENS + WARMING_TOKENS
    text = ["\n\n".join(read_documents("mixed"))]
    (ids,) = scored_windows(model, text, warm + TIMED_TOKENS, warm + TIMED_TOKENS)
    placed = [(token, position) for position, token in enumerate(ids[:-1])]
    with cflow.Engine(model, **row["engine_options"]) as engine:
        engine.executor.finish_copy()
        engine.sequence().append(ids[:PROMPT_TOKENS])
        decode_speed(engine, placed[PROMPT_TOKENS:warm])
        speed, cache_bytes = decode_speed(engine, placed[warm:]), engine.options.expert_cache_bytes
    promised, budget = row["tokens_per_second"], row["engine_options"]["ram_bytes"]
    print(
        f"In a fresh process, the first choice ran at {speed:.1f} tok/s, which is "
        f"{speed / promised - 1:+.0%} from the promised {promised:.1f}. It peaked at "
        f"{peak_resident_bytes() / 1e6:,.0f} MB of {budget / 1e6:,.0f}, with a cache of "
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
    parser.add_argument(
        "--spare-bytes", type=parse_size, default="200MB", help="beyond the budget; 0 is no limit"
    )
    parser.add_argument("--interrupt-after", type=float, default=60, metavar="SECONDS")
    parser.add_argument("--row", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.row:
        run_choice(given.model, given.row)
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
    subprocess.run(
        [sys.executable, __file__, given.model, "--row", json.dumps(rows[0])], check=True
    )


if __name__ == "__main__":
    main()
