"""`bench`: decode or prefill speed beside the memory roof, and beside another engine."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from cflow.analysis.model_bytes import streamed_bytes
from cflow.errors import check_int, require
from cflow.host.limits import process_bytes
from cflow.host.machine import machine
from cflow.host.units import size_text
from cflow.measure.estimate import Ratio
from cflow.measure.machine.bandwidth import read_speed, touched_memory
from cflow.measure.peers.llama_bench import BenchProgram, LlamaBench
from cflow.measure.peers.rivals import find_peer, start_peers
from cflow.measure.ratios import paired_ratio, take_turns, typical
from cflow.measure.timer import time_tokens
from cflow.measure.workload import EngineRunner, Workload, about_expert_cache, hit_rate_since
from cflow.model.graph import Graph
from cflow.runtime.engine import Engine, engine_with
from cflow.runtime.options import asks_for_disk
from cflow.simd.jit import instruction_set
from cflow.weights.model import Model
from cflow.weights.tiles import tile_name

_COLUMNS = "{:<28}{:>10}{:>8}{:>9}{:>9}"


@dataclass(frozen=True)
class Speed:
    """One engine's row in a benchmark."""

    engine: str
    tokens_per_second: float  # the geometric mean of the rounds
    gb_per_second: float | None  # of weights; None where one pass serves many tokens
    share_of_roof: float | None  # of the weights and the KV cache together
    peak_bytes: int  # the most that was seen resident in the rounds
    settings: str


def _line(speed: Speed) -> str:
    rate = f"{speed.gb_per_second:.1f}" if speed.gb_per_second else "-"
    share = f"{speed.share_of_roof:.0%}" if speed.share_of_roof else "-"
    tokens, peak = f"{speed.tokens_per_second:,.1f}", f"{speed.peak_bytes / 1e6:,.0f}"
    return _COLUMNS.format(speed.engine[:27], tokens, rate, share, peak)


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`, all measured in one run."""

    model: str
    quant: str
    origin: str
    work: str
    threads: int
    cpu: str
    streamed_bytes: int
    roof_gb_per_second: float
    tokens_per_second: float
    generate_tokens_per_second: float | None  # through Engine.generate, with sampling and text
    logits_sha256: str
    engines: tuple[Speed, ...]
    ratio: Ratio | None  # ours over the other engine's
    logit_correlation: float | None  # at the last position; a llama-bench gives no logits
    hit_rate: float | None = None  # of the expert cache, in the timed rounds
    kv_cache_bytes: int = 0  # what a token reads of ours, as the mean over the timed positions

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"basis": "measured"}

    def __repr__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        lines = [
            f"{self.model} ({self.quant}, weights {self.origin}): {self.work}, {threads}",
            f"Measured on {self.cpu}.",
            f"A token streams {self.streamed_bytes / 1e6:,.1f} MB of weights and "
            f"{self.kv_cache_bytes / 1e6:,.1f} MB of KV cache, and the read roof is "
            f"{self.roof_gb_per_second:.1f} GB/s.",
            "GB/s counts the weights, and the share of the roof counts both.",
            "",
            _COLUMNS.format("engine", "tok/s", "GB/s", "of roof", "peak MB"),
            *map(_line, self.engines),
            "",
        ]
        if self.ratio:
            lines.append(f"Ratio, with its 95% interval: {self.ratio}.")
        if self.logit_correlation is not None:
            lines.append(f"The two engines' logits correlate at {self.logit_correlation:.4f}.")
        if self.generate_tokens_per_second:
            lines.append(f"Through generate(): {self.generate_tokens_per_second:,.1f} tok/s.")
        if self.hit_rate is not None:
            lines.append(about_expert_cache(f"{self.hit_rate:.0%}"))
        lines += [f"{row.engine}: {row.settings}" for row in self.engines]
        return "\n".join([*lines, f"Hash of our logits: {self.logits_sha256}"])


def bench(
    model: Model,
    *,
    against: str | os.PathLike[str] | None = None,
    tokens: int = 128,
    depth: int = 0,
    prefill: bool = False,
    rounds: int = 7,
    **engine_options: Any,
) -> Benchmark:
    """Time `model`, alone or taking turns with another engine on the same weights. `against` is
    "llama.cpp", "transformers", or the path of a `llama-bench` program."""
    work = Workload(tokens, depth, prefill)
    return race(model, [against] if against else [], work, rounds, engine_options)[0]


def race(
    model: Model,
    against: Sequence[str | os.PathLike[str] | BenchProgram],
    work: Workload,
    rounds: int,
    engine_options: dict[str, Any],
    *,
    gguf: Path | None = None,
    time_generate: bool = True,
    program_rounds: int | None = None,
) -> list[Benchmark]:
    """Time our engine and its peers, which all take turns in the same rounds. There is a result for
    each of `against`, or one for ours alone. `gguf` is the model as a GGUF file, if there is one
    already. A `llama-bench` loads the file and fills the depth in each of its turns, so it may be
    given only the first `program_rounds`."""
    rounds = check_int("rounds", rounds, 2, 100_000)
    shared_rounds = min(rounds, check_int("program_rounds", program_rounds or rounds, 2))
    found = [find_peer(peer, work) for peer in against]
    if against and not engine_options.get("ram_bytes") and not asks_for_disk(engine_options):
        engine_options = {"storage": "ram"} | engine_options  # as the other engines run
    with ExitStack() as stack:
        engine = stack.enter_context(engine_with(model, engine_options | {"context": work.context}))
        options, executor = engine.options, engine.executor
        require(
            not against or options.sequences == 1, "Another engine is compared on one sequence."
        )
        our_value_bytes = executor.decoder.plan.options.kv_bytes
        require(
            not against or our_value_bytes > 1,
            "Another engine keeps its KV cache in floats, so it is compared with ours in floats.",
        )
        settings = _settings_text(engine)
        ours = EngineRunner(engine, work)
        ids = ours.ids
        logits = ours.last_logits()
        ours()
        peak = process_bytes()  # before the peer's file and the roof's memory
        ours.warm_up()
        counted_before = engine.expert_counts
        graph = executor.graph
        weight_bytes = streamed_bytes(graph, executor.packed.layout)
        kv_bytes = mean_kv_bytes(graph, work, our_value_bytes)
        memory = touched_memory(weight_bytes + kv_bytes)
        one_by_one = not work.prefill and options.sequences == 1
        peers = stack.enter_context(start_peers(found, model, work, options.threads, gguf))
        contenders: dict[str | int, Callable[[], float]] = {"ours": ours}
        contenders.update(enumerate(peers))
        contenders["roof"] = lambda: read_speed(memory, options.threads)
        # It would overwrite the context that the others build on. And it writes the same text in
        # every round, whose experts a cache would remember.
        if time_generate and one_by_one and not work.depth and not options.expert_cache_bytes:
            contenders["generate"] = lambda: generate_speed(engine, ids[0], work.tokens)
        runs = _turns(contenders, shared_rounds)
        staying = {name: c for name, c in contenders.items() if not isinstance(c, LlamaBench)}
        for name, speeds in _turns(staying, rounds - shared_rounds).items():
            runs[name] += speeds
        means = {name: typical(speeds) for name, speeds in runs.items()}
        hit_rate = hit_rate_since(engine, counted_before)

    def rates(name: str | int, kv_bytes: int | None) -> tuple[float, float | None, float | None]:
        """tok/s, and GB/s with the share of the roof if the bytes of a token are known."""
        speed = means[name]
        if kv_bytes is None or not one_by_one:
            return speed, None, None
        share = speed * (weight_bytes + kv_bytes) / 1e9 / means["roof"]
        return speed, speed * weight_bytes / 1e9, share

    our_row = Speed(f"cflow-lab {version('cflow-lab')}", *rates("ours", kv_bytes), peak, settings)
    alone = Benchmark(
        model=model.spec.name,
        quant=model.quant,
        origin=model.origin,
        work=str(work) + (f" in {options.sequences} sequences" if options.sequences > 1 else ""),
        threads=options.threads,
        cpu=machine().name,
        streamed_bytes=weight_bytes,
        roof_gb_per_second=means["roof"],
        tokens_per_second=means["ours"],
        generate_tokens_per_second=means.get("generate"),
        logits_sha256=hashlib.sha256(logits.tobytes()).hexdigest()[:16],
        engines=(our_row,),
        ratio=None,
        logit_correlation=None,
        hit_rate=hit_rate,
        kv_cache_bytes=kv_bytes,
    )
    results = []
    for number, peer in enumerate(peers):
        about = peer.about
        value_bytes = about.get("kv_value_bytes")  # transformers reads floats, and does not say
        theirs = rates(number, value_bytes and mean_kv_bytes(graph, work, value_bytes))
        row = Speed(about["version"], *theirs, peer.peak_bytes, about["settings"])
        correlation = None
        if their_logits := about.get("logits"):
            correlation = float(np.corrcoef(their_logits, logits[: len(their_logits)])[0, 1])
        ratio = paired_ratio(runs["ours"][: len(runs[number])], runs[number])
        results.append(
            dataclasses.replace(
                alone, engines=(our_row, row), ratio=ratio, logit_correlation=correlation
            )
        )
    return results or [alone]


def _turns(
    contenders: dict[str | int, Callable[[], float]], rounds: int
) -> dict[str | int, list[float]]:
    return dict(zip(contenders, take_turns(list(contenders.values()), rounds), strict=True))


def mean_kv_bytes(graph: Graph, work: Workload, value_bytes: int) -> int:
    """What a timed token reads of the KV caches, and of a scan's state, on average."""
    positions = range(work.depth, work.context)
    total = sum(
        node.state_read_bytes(position, value_bytes)
        for node in graph.nodes
        for position in positions
    )
    return round(total / work.tokens)


def generate_speed(engine: Engine, first_token: int, tokens: int) -> float:
    def steps() -> Iterator[int]:
        for _ in engine.generate([first_token], max_tokens=tokens, stop_at_eos=False):
            yield 1

    return time_tokens(steps()).tokens_per_second


def _settings_text(engine: Engine) -> str:
    options = engine.options
    cache = f", an expert cache of {size_text(options.expert_cache_bytes)}"
    return (
        f"{instruction_set()}, tiles {tile_name(options.tile)}, {options.activations} activations, "
        f"{options.schedule}, from {engine.storage_mode}"
        + (cache if options.expert_cache_bytes else "")
        + (f", lookahead {options.lookahead}" if options.lookahead else "")
    )
