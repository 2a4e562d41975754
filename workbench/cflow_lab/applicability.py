"""Which controls do not apply to a subject, and why."""

from collections.abc import Iterator
from typing import Any

from cflow.errors import CflowError
from cflow.model.spec import ROUTINGS, ModelSpec
from cflow_lab.subject import Subject


def why_disabled(subject: Subject) -> dict[str, str]:
    """Control -> the first reason that there is."""
    reasons: dict[str, str] = {}
    for names, reason in _reasons(subject):
        for name in names.split():
            reasons.setdefault(name, reason)
    return reasons


def _reasons(subject: Subject) -> Iterator[tuple[str, str]]:
    settings, model, spec = subject.settings, subject.model, subject.spec
    if settings.model:
        yield "preset size", "A model is loaded. Clear it under More settings."
    if settings.row_major:
        yield "tile_rows tile_columns", "Row-major has no tiles."
    if not spec._has("experts"):
        yield "expert_delay top_k routing storage", "This model has no experts."
    if not spec._has("dense"):
        yield "dense_delay routing", "This model has no dense FFN."
    if settings.quant == "f32":
        yield "activations", "f32 weights take f32 activations."
    if "storage" not in subject.engine_options:
        yield "disk_gb_per_second", "Nothing is on disk."
    if not model.tokenizer:
        yield "prompt chat", "This model has no tokenizer."
    if not model._card.chat_template and not settings.chat:
        yield "chat", "This model has no chat template."
    if spec._graph.delays is None:  # a user's own wiring may ignore any knob
        others: dict[str, Any] = {
            "dense_delay": 0 if spec.dense_delay else 1,
            "expert_delay": 0 if spec.expert_delay else 1,
            "routing": next(routing for routing in ROUTINGS if routing != spec.routing),
        }
        for knob, value in others.items():
            if not _rewires(spec, knob, value):
                yield knob, "This wiring does not read that delay or routing."


def _rewires(spec: ModelSpec, knob: str, value: Any) -> bool:
    try:
        return spec.replace(**{knob: value})._graph != spec._graph
    except CflowError:
        return False
