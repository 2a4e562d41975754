"""`predict`: the cost model, given this computer's measured speeds where it needs them."""

import dataclasses
from typing import Any

from cflow.analysis.beliefs import Beliefs
from cflow.analysis.cost import Prediction, hit_rates, predict_plan
from cflow.analysis.dry_run import as_model, decode_plan, options_on
from cflow.analysis.expert_hits import ExpertHits
from cflow.analysis.pipeline import predict_pipeline
from cflow.analysis.placing import require_room
from cflow.analysis.rates import kernel_name
from cflow.analysis.speculation import Guessing, predict_speculation
from cflow.errors import check_int, require
from cflow.host.files import PathLike
from cflow.host.machine import Machine, check_machine
from cflow.measure.machine.microbenchmarks import further_kernel_rate
from cflow.measure.machine.this_machine import MachineReport, this_machine
from cflow.model.spec import ModelSpec
from cflow.weights.model import Model


def predict(
    model: Model | ModelSpec,
    *,
    machine: Machine | PathLike | None = None,
    quant: str | None = None,
    position: int = 32,
    sockets: int = 1,
    hit_rate: float | ExpertHits | None = None,
    guess_rate: float | None = None,
    draft_tokens: int = 0,
    acceptance: float | None = None,
    draft_seconds: float = 0.0,
    **engine_options: Any,
) -> Prediction:
    """Decode speed by the cost model. For this computer, the first call runs the microbenchmarks.

    A model that does not fit the machine's RAM is refused. `fit` says how it could be placed.

    With several `sockets`, each is one `machine` and one stage of a pipeline over the layers.

    `hit_rate` is that of the expert cache: a number, or what `expert_hits` gives. Without it,
    the result has a range of hit rates and of speeds, from random routing to that of trained
    models. `guess_rate` is the share of lookahead's reads that is right. The result's
    `assumptions` say what was used.

    With speculation, every step checks `draft_tokens` guesses. Each takes `draft_seconds` to make,
    and is right with the chance `acceptance` if those before it were.
    """
    guessing = Guessing(draft_tokens, acceptance, draft_seconds)
    beliefs = Beliefs(hit_rate, guess_rate)
    model = as_model(model, quant)
    computer = with_speeds(machine, model, engine_options)
    require(
        isinstance(hit_rate, ExpertHits)
        or not hit_rate
        or any(map(engine_options.get, ("expert_cache_bytes", "ram_bytes")))
        or options_on(computer, model, engine_options).expert_cache_bytes > 0,
        "hit_rate is that of an expert cache. Add expert_cache_bytes, or ram_bytes.",
    )
    sockets = check_int("sockets", sockets, 1, 1024)
    require_room(model, computer, position, engine_options, sockets)
    if sockets > 1:
        require(not draft_tokens, "Speculation is predicted for one socket. Leave sockets out.")
        require(
            not (engine_options.get("expert_cache_bytes") or engine_options.get("lookahead")),
            "Several sockets keep their weights in their caches, and read no disk. Leave "
            "expert_cache_bytes and lookahead out.",
        )
        return predict_pipeline(computer, model, position, sockets, engine_options)
    if draft_tokens:
        return predict_speculation(computer, model, position, engine_options, beliefs, guessing)
    plan = decode_plan(model, computer, position, engine_options)
    return predict_plan(computer, plan, position, hit_rates(plan, model.spec.graph, beliefs))


def with_speeds(
    given: Machine | MachineReport | PathLike | None,
    model: Model | None,
    engine_options: dict[str, Any],
) -> Machine:
    """The machine, with its speeds. A described one has them already. For this computer, or a
    changed copy of it, they are measured, also those of the kernels that `model` needs."""
    computer = check_machine(given.machine if isinstance(given, MachineReport) else given)
    if computer.speeds:
        return computer
    speeds = this_machine().machine.speeds
    assert speeds
    basis = "extrapolation" if computer.basis == "described" else speeds.basis
    rates = dict(speeds.kernel_gb_per_second)
    if model:
        options = options_on(computer, model, engine_options)
        how = options.activations, isinstance(options.tile, str)
        entries = model.layout(options.tile).entries.values()
        for quant in sorted({section.quant for entry in entries for section in entry.sections}):
            if (name := kernel_name(quant, *how)) not in rates:
                rates[name] = further_kernel_rate(quant, *how)
    speeds = dataclasses.replace(speeds, basis=basis, kernel_gb_per_second=rates)
    return dataclasses.replace(computer, speeds=speeds)
