"""`fit`: whether a model fits a machine, and how fast it would run there."""

from collections.abc import Iterator
from typing import Any

from cflow.analysis.beliefs import Beliefs
from cflow.analysis.dry_run import options_on
from cflow.analysis.expert_hits import ExpertHits
from cflow.analysis.fit_source import FitSource, fit_source
from cflow.analysis.placement import USABLE_SHARE, Fit, OnDisk, usable_bytes
from cflow.analysis.placing import place_in_ram, place_on_disk
from cflow.errors import check_int, require
from cflow.host.files import PathLike
from cflow.host.machine import Machine
from cflow.measure.machine.this_machine import MachineReport
from cflow.measure.prediction import with_speeds
from cflow.model.spec import ModelSpec
from cflow.runtime.options import DEFAULT_CONTEXT, OPTIONS
from cflow.weights.model import Model

_CANNOT_RUN = "The engine cannot run this model, so these figures are for one that could."


def fit(
    source: Model | ModelSpec | PathLike,
    *,
    machine: Machine | MachineReport | PathLike | None = None,
    context: int | None = None,
    quant: str | None = None,
    head_quant: str | None = None,
    expert_quant: str | None = None,
    prompt_tokens: int | None = None,
    threads: int | None = None,
    kv_cache: str | None = None,
    expert_cache_bytes: float | None = None,
    lookahead: int | None = None,
    hit_rate: float | ExpertHits | None = None,
    guess_rate: float | None = None,
    **knobs: Any,
) -> Fit:
    """Whether a model fits a machine, and how fast it would be there. No weights are downloaded.

    `source` is anything that `load` takes, a config.json, a spec or a Model. `quant` is as for
    `load`: a format, or a GGUF mix such as "Q4_K_M". `context` and `kv_cache` are the Engine's,
    and the prompt fills the context unless `prompt_tokens` is given. Without a `machine`, the
    first call measures this computer. Further keywords, such as `top_k` or `skip_layers`, rewire
    the model as they do for `load`.

    A mixture that does not fit is also placed `on_disk`, and the RAM that is left becomes its
    expert cache. With `expert_cache_bytes` or `lookahead`, any mixture is placed so. `hit_rate`
    and `guess_rate` are as for `predict`.

    For a family that the engine cannot run, the result holds what the headers prove, and None for
    the rest. Its speeds are then upper limits.
    """
    beliefs = Beliefs(hit_rate, guess_rate)
    given = {"expert_cache_bytes": expert_cache_bytes, "lookahead": lookahead}
    asked = {name: OPTIONS[name].checked(name, v) for name, v in given.items() if v is not None}
    if context is not None:
        context = OPTIONS["context"].checked("context", context)
    parts = {"head_quant": head_quant, "expert_quant": expert_quant}
    known = fit_source(source, quant, parts, knobs)
    name, model = known.name, known.model
    lack = "has no experts" if known.has_experts is False else "has no experts of a known size"
    require(
        known.has_experts or not any(asked.values()),
        f"{name} {lack}. Leave expert_cache_bytes and lookahead out.",
    )
    options: dict[str, Any] = {"context": context, "threads": threads}
    plannable = model if isinstance(model, Model) else None
    if kv_cache is not None:
        options["kv_cache"] = OPTIONS["kv_cache"].checked("kv_cache", kv_cache)
        require(
            plannable or kv_cache == "float",
            f"The engine does not run {name}, so its 8-bit KV cache has no known size. "
            "Leave kv_cache out.",
        )
    computer = with_speeds(machine, plannable, options)
    require(
        computer.ram_bytes,
        f"The description of {computer.name} does not say how much RAM it has. Add, say, "
        '"ram_bytes": 16e9 to its file, or use machine.replace(ram_bytes=16e9).',
    )
    assert computer.ram_bytes
    if plannable:
        resolved = options_on(computer, plannable, options)
        context, threads = resolved.context, resolved.threads
        limit = plannable.spec.graph.max_context
        check_int("context", context, 1, limit, f"the engine runs {name} no further")
    context = context or min(DEFAULT_CONTEXT, known.trained_context or DEFAULT_CONTEXT)
    threads = computer.cores if threads is None else threads
    threads = check_int("threads", threads, 1, computer.cores, f"the cores of {computer.name}")
    if not plannable:
        options |= {"context": context, "threads": threads}
    prompt = context if prompt_tokens is None else prompt_tokens
    prompt = check_int("prompt_tokens", prompt, 1, context, "it must lie within the context")

    in_ram, on_disk = place_in_ram(model, computer, prompt, options), None
    if known.has_experts and (asked or in_ram.fits is False):
        on_disk = place_on_disk(model, computer, prompt, options | asked, beliefs)
    return Fit(
        **vars(in_ram),
        model=name,
        quant=known.quant,
        context=context,
        trained_context=known.trained_context,
        prompt_tokens=prompt,
        machine=computer.name,
        ram_bytes=computer.ram_bytes,
        usable_bytes=usable_bytes(computer),
        runs=not known.refusal,
        speeds_are_limits=not plannable,
        on_disk=on_disk,
        assumptions=tuple(_assumptions(known, computer, threads, on_disk)),
    )


def _assumptions(
    known: FitSource, machine: Machine, threads: int, on_disk: OnDisk | None
) -> Iterator[str]:
    if refusal := known.refusal:
        yield f"{_CANNOT_RUN} {refusal}"
    yield from known.assumptions
    speeds = machine.speeds
    assert speeds
    yield (
        f"A model may take {USABLE_SHARE:.0%} of the RAM. The rest is left to the system, and no "
        "other program is counted. The very first run takes 100 MB more, to compile the kernels."
    )
    basis = "extrapolated" if speeds.basis == "extrapolation" else speeds.basis
    bandwidth = min(speeds.shared_gb_per_second, threads * speeds.core_gb_per_second)
    yield (
        f"The speeds are for {threads} of {machine.cores} cores, reading {bandwidth:.0f} GB/s from "
        f"RAM ({basis}), and leave out the time to load the model."
    )
    if on_disk:
        yield f"The disk reads {speeds.disk_gb_per_second:.1f} GB/s."
        yield from on_disk.assumptions
