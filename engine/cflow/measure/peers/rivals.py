"""Other engines, each in a process of its own, so that its threads and memory are its own."""

import dataclasses
import importlib.util
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cflow.errors import CflowError, brief, require
from cflow.formats.hf.model import folder_of
from cflow.host import processes
from cflow.host.cpu import cpu_features
from cflow.host.extras import how_to_install
from cflow.host.files import scratch_folder
from cflow.host.limits import process_bytes
from cflow.measure.peers.fairness import (
    SETTLE_SECONDS,
    huge_page_variables,
    llama_cpp_build_command,
)
from cflow.measure.peers.llama_bench import BenchProgram, LlamaBench
from cflow.measure.workload import Workload
from cflow.weights.mixes import Mixed
from cflow.weights.model import TRAINED, Model, head_of
from cflow.weights.sources import Quantised

# name -> (the package that it needs, the module that serves it)
PEERS = {
    "llama.cpp": ("llama_cpp", "cflow.measure.peers.llama_cpp"),
    "transformers": ("transformers", "cflow.training.transformers_peer"),
}
Setup = Callable[[dict[str, Any], Workload], tuple[dict[str, Any], Callable[[], float]]]


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(PEERS[name][0]) is not None


class Peer:
    """Another engine in a child process. A call runs the workload once, and gives tokens a
    second."""

    def __init__(self, child: processes.Child) -> None:
        self._child = child
        self.about = self._answer()  # its version and settings, and some of its last logits
        self.peak_bytes = 0

    def __call__(self) -> float:
        time.sleep(SETTLE_SECONDS)
        self._child.send({})
        answer = self._answer()
        time.sleep(SETTLE_SECONDS)
        self.peak_bytes = max(self.peak_bytes, answer["resident_bytes"])
        return float(answer["tokens_per_second"])

    def _answer(self) -> processes.Message:
        answer = self._child.receive()
        if answer is None:
            raise CflowError(self._why_it_stopped())
        return answer

    def _why_it_stopped(self) -> str:
        status, log = self._child.outcome()
        if status == -signal.SIGSEGV and "ggml_backend_amx" in log:
            return (
                "llama.cpp crashed while using AMX, Intel's matrix instructions. The likely cause "
                "is that some versions of GCC compile that part wrongly. This builds it with a "
                f"correction: {llama_cpp_build_command(cpu_features())}"
            )
        return f"The other engine stopped: {log[-600:]}"


def find_peer(against: object, work: Workload) -> str | BenchProgram:
    """One of PEERS, or a `llama-bench` program. A mistake is found before anything slow starts."""
    if isinstance(against, str) and against in PEERS:
        require(is_installed(against), f"{against} is not installed. {how_to_install(against)}")
        return against
    if isinstance(against, str | os.PathLike):
        against = BenchProgram(Path(os.path.expanduser(against)))  # noqa: PTH111 - as in `as_path`
    if not isinstance(against, BenchProgram):
        raise CflowError(
            "against must be 'llama.cpp', 'transformers' or the path of a llama-bench program, "
            f"not {brief(against)}."
        )
    against.work_flags(work)  # It refuses a depth that it cannot time.
    return against


@contextmanager
def start_peers(
    found: Sequence[str | BenchProgram],
    model: Model,
    work: Workload,
    threads: int,
    gguf: Path | None,
) -> Iterator[list[Peer | LlamaBench]]:
    """The peers, ready to be timed. `gguf` is a file with the model's weights. Without it, one is
    written if a peer needs it."""
    with ExitStack() as stack:
        if gguf is None and any(peer != "transformers" for peer in found):
            from cflow.formats.gguf.export import export_gguf

            gguf = stack.enter_context(scratch_folder()) / "model.gguf"
            export_gguf(model, gguf)

        def start(peer: str | BenchProgram) -> Peer | LlamaBench:
            path = _checkpoint_of(model) if peer == "transformers" else gguf
            assert path
            if isinstance(peer, BenchProgram):
                return LlamaBench(peer, path, work, threads, has_experts=bool(model.spec.experts))
            job = {
                "path": str(path),
                "quant": model.quant,
                "rounding": rounding_of(model),
                "threads": threads,
                "work": dataclasses.asdict(work),
            }
            return stack.enter_context(peer_process(PEERS[peer][1], job, **huge_page_variables()))

        yield [start(peer) for peer in found]


def _checkpoint_of(model: Model) -> Path | None:
    folder = folder_of(model)
    require(
        folder and model.origin == TRAINED,
        "transformers can only be compared on a Hugging Face checkpoint, wired as it is.",
    )
    require(
        not isinstance(model.weights.source, Mixed),
        "transformers cannot be compared on a GGUF mix. Choose one format, such as quant='q4_k'.",
    )
    return folder


def rounding_of(model: Model) -> dict[str, str]:
    """The `quant` and `head_quant` that make a checkpoint's floats into this model's weights."""
    source = model.weights.source
    quant = source.quant if isinstance(source, Quantised) else None
    return {"quant": quant or "f32", "head_quant": source.quant_of(head_of(model))}


@contextmanager
def peer_process(module: str, job: dict[str, Any], **variables: str) -> Iterator[Peer]:
    # A session of its own could give the peer another share of the CPU than our engine has.
    with processes.Child(module, job, variables, detached=False) as child:
        try:
            yield Peer(child)
        finally:
            child.kill()


def serve(setup: Setup) -> None:
    """The peer's end: answer the job with `about`, then run once for each further message."""
    run: Callable[[], float] | None = None

    def answer(job: processes.Message, send: processes.Send) -> None:
        nonlocal run
        if run is None:
            about, run = setup(job, Workload(**job["work"]))
            send(about)
        else:
            send({"tokens_per_second": run(), "resident_bytes": process_bytes()})

    processes.serve(answer)
