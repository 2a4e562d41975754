"""Can the instruments be trusted? compare's false alarms and misses, and what they all cost."""

import subprocess
import sys
import time
from collections import Counter

import cflow
from cflow.measure.bench import generate_speed
from cflow.measure.compare import compare_runs, short_runner
from cflow.measure.workload import EngineRunner, Workload


def comparisons() -> None:
    spec = cflow.preset("standard", vocab_size=2048, layers=20)
    slower = spec.replace(layers=22)
    extra = cflow.traffic(slower).streamed_bytes / cflow.traffic(spec).streamed_bytes - 1
    for label, other, trials in (("itself", spec, 20), (f"{extra:.1%} more work", slower, 10)):
        # New models each time, so that the two sides never share their memory.
        results = [
            cflow.compare(cflow.random_model(spec), cflow.random_model(other))
            for _ in range(trials)
        ]
        print(f"Against {label}: {dict(Counter(result.verdict for result in results))}", flush=True)


def timeline() -> None:
    for size in ("tiny", "paper", "large"):
        model = cflow.random_model(cflow.preset("arch2_4_combined", size=size))
        with cflow.Engine(model) as plain, cflow.Engine(model) as traced:
            traced.executor.decoder.set_tracing(True)
            result = compare_runs(short_runner(plain), short_runner(traced), 4)
        print(
            f"With the timeline on, {size} runs at {result.ratio.value:.3f}× "
            f"({result.ratio.low:.3f} to {result.ratio.high:.3f})"
        )


def the_rest() -> None:
    model = cflow.load("HuggingFaceTB/SmolLM2-135M-Instruct", quant="q4_0", head_quant="q4_0")
    with cflow.Engine(model) as engine:
        timed = EngineRunner(engine, Workload(32))
        result = compare_runs(timed, lambda: generate_speed(engine, 1, 32), 5)
    print(f"generate() runs at {result.ratio} the speed that bench reports")

    cflow.misses(cflow.preset("standard", size="tiny"))
    started = time.perf_counter()
    for tile in ((128, 256), "row_major"):
        cflow.misses(cflow.preset("arch2_4_combined"), tile=tile)
    print(f"Misses at paper size, tiled and row-major: {time.perf_counter() - started:.2f} s")
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "cflow_lab", "claims", "--quick"], check=True, capture_output=True
    )
    print(f"claims --quick: {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    for part in (comparisons, timeline, the_rest):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
