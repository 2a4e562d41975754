"""`fit`: whether a model fits a machine, and how fast it would run there."""

from typing import Any

from cflow.analysis.fit import USABLE_SHARE, Fit, place, usable_bytes
from cflow.errors import check_int, require
from cflow.formats.loading import load_spec
from cflow.host.files import PathLike
from cflow.host.machine import Machine
from cflow.measure.machine.this_machine import MachineReport
from cflow.measure.prediction import with_speeds
from cflow.model.spec import ModelSpec
from cflow.runtime.options import DEFAULT_CONTEXT, OPTIONS
from cflow.weights.model import Model
from cflow.weights.random import random_model


def fit(
    source: Model | ModelSpec | PathLike,
    *,
    machine: Machine | MachineReport | PathLike | None = None,
    context: int = DEFAULT_CONTEXT,
    quant: str | None = None,
    head_quant: str | None = None,
    prompt_tokens: int | None = None,
    threads: int | None = None,
) -> Fit:
    """Will it fit, and how fast will it be? No weights are downloaded."""
    context = OPTIONS["context"].checked("context", context)
    prompt = context if prompt_tokens is None else prompt_tokens
    prompt = check_int("prompt_tokens", prompt, 1, context, "it must lie within the context")
    if isinstance(source, Model):
        model = source.replace(quant=quant)
    else:
        spec = source if isinstance(source, ModelSpec) else load_spec(source)
        model = random_model(spec, quant=(quant or "q4_0").lower())
    computer = with_speeds(machine, model, {})
    require(computer.ram_bytes, f"The description of {computer.name} has no ram_bytes.")
    assert computer.ram_bytes
    options: dict[str, Any] = {"context": context, "threads": threads}
    in_ram = place(model, computer, prompt, options)
    on_disk = None
    if not in_ram.fits and model.spec.graph.has("experts"):
        on_disk = place(model, computer, prompt, options | {"storage": "disk"})
    return Fit(
        **vars(in_ram),
        model=model.spec.name,
        quant=model.quant,
        context=context,
        prompt_tokens=prompt,
        machine=computer.name,
        ram_bytes=computer.ram_bytes,
        usable_bytes=usable_bytes(computer),
        runs=True,
        on_disk=on_disk,
        assumptions=(f"A model may take {USABLE_SHARE:.0%} of the RAM.",),
    )
