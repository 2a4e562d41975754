"""Our own engine as a peer, so that it can be compiled for another instruction set."""

from collections.abc import Callable
from typing import Any

from cflow.formats.loading import load
from cflow.measure.peers.rivals import serve
from cflow.measure.workload import EngineRunner, Workload
from cflow.runtime.engine import Engine
from cflow.simd.jit import instruction_set


def setup(job: dict[str, Any], work: Workload) -> tuple[dict[str, Any], Callable[[], float]]:
    engine = Engine(load(job["path"]), threads=1)
    about = {"version": instruction_set(), "logits": engine.logits(job["ids"]).tolist()}
    return about, EngineRunner(engine, work)


if __name__ == "__main__":
    serve(setup)
