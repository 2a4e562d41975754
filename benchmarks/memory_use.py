"""Write a model, then decode it from the file in a fresh process, and report that one's peak
memory."""

import argparse
import subprocess
import sys
import time

import cflow
from cflow.formats.loading import model_named
from cflow.host.files import scratch_folder
from cflow.host.limits import peak_resident_bytes
from cflow.measure.workload import EngineRunner, Workload


def peak_megabytes() -> float:
    return peak_resident_bytes() / 1e6


def decode(path: str, storage: str, tokens: int) -> None:
    with cflow.Engine(cflow.load(path), storage=storage) as engine:
        next(engine.generate(range(1, 3 if storage != "ram" else 200)))
        runner = EngineRunner(engine, Workload(tokens))
        speeds = ", ".join(f"{runner():.2f}" for _ in range(3))
        print(f"{speeds} tok/s on {engine.threads} threads, by {engine.storage_mode} (measured)")
        print(
            f"Peak resident: {peak_megabytes():,.0f} MB, with a KV cache of "
            f"{engine.executor.kv_cache.nbytes / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--size")
    parser.add_argument("--storage", default="ram")
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--decode", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.decode:
        decode(given.decode, given.storage, given.tokens)
    else:
        with scratch_folder() as folder:
            path = folder / "model.cflow"
            started = time.perf_counter()
            cflow.save(model_named(given.model, given.size, "q4_0", head_quant="q4_0"), path)
            seconds = time.perf_counter() - started
            print(
                f"Wrote {path.stat().st_size / 1e6:,.0f} MB in {seconds:.0f} s, with "
                f"{peak_megabytes():,.0f} MB resident",
                flush=True,
            )
            subprocess.run([sys.executable, *sys.argv, "--decode", str(path)], check=True)
