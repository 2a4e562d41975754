"""The current settings, written out as Python that gives the same figures."""

import dataclasses
from typing import Any

from cflow import ModelSpec
from cflow.model.hyperparameters import settings_of
from cflow_lab.session.drafting import DRAFT_CHECKPOINT, LOOKUP
from cflow_lab.session.rounding import USUAL_QUANT
from cflow_lab.session.subject import Subject


class Name(str):
    """A variable's name, which `call` writes without quotes."""

    def __repr__(self) -> str:
        return str(self)


def call(function: str, *arguments: Any, **keywords: Any) -> str:
    written = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
    return f"{function}({', '.join(written)})"


def python_script(subject: Subject) -> str:
    """A script that makes the subject's model, counts its bytes and misses, and runs it."""
    settings = subject.settings
    prompt: Any = [1]
    shown = "token.id, end=' '"
    if subject.model.tokenizer and subject.model.source and settings.prompt:
        prompt, shown = settings.prompt, "token.text, end=''"
    keywords = {"chat": subject.is_chat and prompt != [1], **subject.sampling}
    if subject.draft:
        draft_model = Name(call("cflow.load", DRAFT_CHECKPOINT, quant=USUAL_QUANT))
        keywords["draft"] = LOOKUP if settings.draft == LOOKUP else draft_model
    generate = call("engine.generate", prompt, **keywords)
    mixed = "  # as if all matrices had one format" if "+" in subject.model.quant else ""
    lines = [
        "import cflow",
        "",
        subject.python,
        f"print(cflow.traffic(model.spec, bits={subject.bits})){mixed}",
        "options = {",
        *(f"    {name!r}: {value!r}," for name, value in subject.engine_options.items()),
        "}",
        f"print(cflow.misses(model, position={settings.position}, **options))",
        "with cflow.Engine(model, **options) as engine:",
        f"    for token in {generate}:",
        f"        print({shown})",
    ]
    return "\n".join(lines) + "\n"


def wiring_source(spec: ModelSpec) -> str:
    """Statements that define `wiring`. One made in a notebook is written out from its graph."""
    if spec.wiring_name:
        return f"wiring = {spec.wiring_name!r}"
    lines = ["def wiring(net):", "    v = net.value", "    layers = net.layers()"]
    if spec.graph.delays:
        lines.append(f"    net.declare_delays{spec.graph.delays}")
    layer = -1
    for node in spec.graph.nodes:
        lines += ["    next(layers)"] * (node.layer - layer)
        layer = max(layer, node.layer)
        inputs = ", ".join(call("v", name) for name in node.inputs)
        lines.append(f"    {node.statement(inputs)}")
    return "\n".join(lines) + "\n"


def knobs_written_out(spec: ModelSpec) -> dict[str, Any]:
    """The knobs to switch off beside `wiring_source`. A wiring that is written out from its graph
    has these knobs built in, and reads none."""
    if spec.wiring_name:
        return {}
    delays = {"dense_delay": 0, "expert_delay": 0, "on_time_experts": 0, "routing": "post_dense"}
    off = delays | {"residual_scale": 1.0, "post_norms": False, "dense_layers": 0}
    off |= {"layer_scalars": False, "layer_embedding_width": 0}
    return {knob: value for knob, value in off.items() if getattr(spec, knob) != value}


def spec_source(spec: ModelSpec) -> str:
    """Statements that define `spec`."""
    defaults = {field.name: field.default for field in dataclasses.fields(spec)}
    settings = settings_of(spec) | knobs_written_out(spec)
    fields = [f"{k}={v!r}" for k, v in settings.items() if v != defaults[k]]
    return f"{wiring_source(spec)}\nspec = cflow.ModelSpec({', '.join(fields)}, wiring=wiring)"
