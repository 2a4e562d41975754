"""How much of the disk a delay hides, with the expert width tuned until compute and I/O are
equal."""

import argparse
import statistics
from contextlib import ExitStack
from typing import Any

import cflow
from cflow.measure.ratios import paired_ratio, take_turns, typical
from cflow.measure.workload import EngineRunner, Workload


def split(model: cflow.Model, options: dict[str, Any]) -> tuple[float, float, float]:
    """From blocking runs: seconds of compute, of I/O, and of the compute that cannot overlap."""
    with cflow.Engine(model, storage="disk_blocking", **options) as engine:
        lines = [cflow.timeline(engine, position=0, tokens=9) for _ in range(3)]
    total = statistics.median(line.seconds for line in lines)
    io = total * statistics.median(line.share("disk stall") for line in lines)
    ends = ("embedding", "attention.0", "dense.0", "head")
    exposed = statistics.median(
        sum(s.seconds for s in line.spans if s.node in ends and s.kind != "wait") / line.workers
        for line in lines
    )
    return total - io, io, exposed


def main(threads: int, cap: float | None, width: int) -> None:
    options: dict[str, Any] = {"threads": threads, "disk_gb_per_second": cap, "context": 32}
    for _ in range(4):
        model = cflow.random_model(
            cflow.preset("standard", size="deep", expert_delay=2, expert_width=width)
        )
        compute, io, exposed = split(model, options)
        print(
            f"expert width {width}: C = {1e3 * compute:.1f} ms, IO = {1e3 * io:.1f} ms", flush=True
        )
        if 0.85 < io / compute < 1.18:
            break
        width = max(32, round(width * (compute / io) ** 1.3 / 32) * 32)
    whole = (compute + io) / max(compute, io)
    inner = (compute + io) / (exposed + max(compute - exposed, io))
    print(
        f"(C + IO) / max(C, IO) = {whole:.2f}; with the first layer and the head taken out, "
        f"{inner:.2f}"
    )
    with ExitStack() as stack:
        engines = [cflow.Engine(model, storage="disk_blocking", **options)]
        engines += [
            cflow.Engine(model.replace(expert_delay=d), storage="disk", **options) for d in range(4)
        ]
        runners = [EngineRunner(stack.enter_context(engine), Workload(8)) for engine in engines]
        blocking, *staged = take_turns(runners, 16)
    print(
        f"Measured on {threads} threads by {engines[0].storage_mode}. Blocking: "
        f"{typical(blocking):.1f} tok/s"
    )
    for delay, speeds in enumerate(staged):
        print(f"δe = {delay}: {typical(speeds):.1f} tok/s, {paired_ratio(speeds, blocking)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=max(1, cflow.machine().cores - 1))
    parser.add_argument("--cap", type=float, help="an emulated disk speed, in GB/s")
    parser.add_argument("--width", type=int, default=512, help="the expert width to start from")
    main(**vars(parser.parse_args()))
