"""What `fit` can learn of a model without its weights: its graph, or else only an outline."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cflow.analysis.dry_run import planned_model, without_weights
from cflow.analysis.mixes import mix_named
from cflow.analysis.outline import Outline, outline_of
from cflow.errors import CflowError, check_choice, require
from cflow.formats.gguf.model import quants_from_header
from cflow.formats.gguf.spec import spec_from_header
from cflow.formats.headers import Headers, read_headers
from cflow.formats.hf.config import spec_from_config
from cflow.formats.hf.model import check_tensors
from cflow.formats.loading import is_config, load
from cflow.formats.model_files import CONFIG
from cflow.formats.places import locate
from cflow.host.files import PathLike, malformed, read_bytes
from cflow.hub.ids import HubId
from cflow.model.hyperparameters import MODEL_KNOBS
from cflow.model.spec import ModelSpec
from cflow.weights.model import TRAINED, Card, Model, check_head_quant


@dataclass(frozen=True)
class Runnable:
    """A model whose graph is known. Its weights may be only a list of their formats."""

    model: Model
    quant: str
    assumptions: tuple[str, ...]
    runs: bool = True

    @property
    def name(self) -> str:
        return self.model.spec.name

    @property
    def has_experts(self) -> bool:
        return self.model.spec.graph.has_experts

    @property
    def trained_context(self) -> int | None:
        return self.model.spec.trained_context


@dataclass(frozen=True)
class Unrunnable:
    name: str
    outline: Outline
    reason: str
    runs = False

    @property
    def quant(self) -> str:
        return self.outline.quant

    @property
    def has_experts(self) -> bool:
        return self.outline.expert_bytes > 0

    @property
    def trained_context(self) -> int | None:
        return self.outline.trained_context

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (_cannot_run(self.reason), *self.outline.assumptions)


def subject_of(
    source: Model | ModelSpec | PathLike,
    quant: str | None,
    head_quant: str | None,
    knobs: dict[str, Any],
) -> Runnable | Unrunnable:
    if quant is not None:
        mix_named(quant)  # a misspelt one is refused before anything is fetched
    check_head_quant(head_quant)
    for knob in knobs:
        check_choice("A further keyword of fit", knob, MODEL_KNOBS)
    if isinstance(source, Model):
        return _runnable(source.replace(**knobs), quant, head_quant)
    if isinstance(source, ModelSpec):
        return _runnable(planned_model(source.replace(**knobs), "q4_0"), quant, head_quant)
    headers = headers_of(source)
    if headers is None:
        return _runnable(load(source, **knobs), quant, head_quant)
    with malformed(source, "model"):
        stored = _from_headers(headers, quant, head_quant)
    if isinstance(stored, Unrunnable):
        require(
            not knobs,
            f"Only the sizes of {stored.name} are known, and not its graph, so it cannot be "
            f"rewired. Leave {' and '.join(knobs)} out. {stored.reason}",
        )
        return stored
    subject = _runnable(stored.model.replace(**knobs), quant, head_quant)
    notes = (*stored.assumptions, *subject.assumptions)
    return Runnable(subject.model, subject.quant, notes, stored.runs)


def headers_of(source: PathLike) -> Headers | None:
    """All that `fit` reads of a source. None for one of our own files, which it opens."""
    place = locate(source)
    if isinstance(place, HubId):
        return hub_headers(str(source))
    if place.suffix == ".safetensors" and place.name.startswith("model") and _has_config(place):
        return read_headers(place.parent)
    if place.is_dir() or is_config(place) or read_bytes(place, 64).startswith(b"GGUF"):
        return read_headers(place)
    return None


# The workbench asks about one model again and again, with other contexts and formats.
hub_headers = functools.lru_cache(maxsize=2)(read_headers)


def _has_config(weights: Path) -> bool:
    return weights.with_name(CONFIG).exists()


def _from_headers(
    headers: Headers, quant: str | None, head_quant: str | None
) -> Runnable | Unrunnable:
    """The model as it is stored. An outline cannot be rounded later, so it gets its formats now."""
    notes: tuple[str, ...] = ()
    try:
        with malformed(headers.name, "model"):
            model = _as_loaded(headers)
    except CflowError as error:
        reason = str(error).removeprefix(f"{headers.name}: ")
        if headers.tensors:
            return Unrunnable(headers.name, outline_of(headers, quant, head_quant), reason)
        if headers.format == "gguf":
            raise
        # A config lists no tensors. They follow from it if only its RoPE or storage is unknown.
        model = planned_model(spec_from_config(headers.settings, headers.name), "f32")
        notes = (_cannot_run(reason),)
    model.card = Card(origin=TRAINED)  # so that it is rounded as an imported model is
    return Runnable(model, model.quant, notes, runs=not notes)


def _as_loaded(headers: Headers) -> Model:
    """Raises if `load` would refuse what the headers say."""
    if headers.format == "gguf":
        spec = spec_from_header(headers, headers.name)
        return without_weights(spec, quants_from_header(headers, spec))
    spec = spec_from_config(headers.settings, headers.name, to_run=True)
    require(not headers.settings.get("quantization_config"), "It was quantised by another tool.")
    if headers.tensors:
        check_tensors(headers, spec)
    return planned_model(spec, "f32")


def _runnable(stored: Model, quant: str | None, head_quant: str | None) -> Runnable:
    mix = None if quant is None else mix_named(quant)
    model = planned_model(stored.spec, mix) if mix else stored
    model = model.replace(quant=None if mix else quant, head_quant=head_quant)
    assumptions = []
    if mix:
        assumptions.append(
            f"{mix} stands for the GGUF file that llama.cpp would make, which the engine holds as "
            f"{model.quant.replace('+', ', ')}."
        )
    elif quant is None and stored.quant == "f32":
        assumptions.append(
            "Without a quant, the weights and the KV cache are held as float32. Q8_0 takes about a "
            "quarter of the weights' bytes, and Q4_K_M less than a fifth."
        )
    return Runnable(model, mix or model.quant, tuple(assumptions))


def _cannot_run(reason: str) -> str:
    return f"The engine cannot run this model, so these figures are for one that could. {reason}"
