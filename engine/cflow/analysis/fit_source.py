"""What `fit` can learn of a model without its weights: its graph, or else only its headers."""

import functools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cflow.analysis.dry_run import without_weights
from cflow.analysis.header_bytes import WITHOUT_TENSORS, HeaderModel
from cflow.errors import CflowError, check_choice, require
from cflow.formats.gguf.model import quants_from_header
from cflow.formats.gguf.spec import spec_from_header
from cflow.formats.headers import Headers, generation_settings, read_headers
from cflow.formats.hf import mxfp4
from cflow.formats.hf.config import spec_from_config
from cflow.formats.hf.model import check_tensors, declared_quant
from cflow.formats.hf.quantised import check_quantisation
from cflow.formats.loading import is_config, load
from cflow.formats.model_files import CONFIG
from cflow.formats.places import locate
from cflow.host.files import PathLike, malformed, read_bytes
from cflow.hub.ids import HubId
from cflow.model.hyperparameters import MODEL_KNOBS
from cflow.model.spec import ModelSpec
from cflow.quants.formats import all_floats
from cflow.text.generation_config import rules_of
from cflow.weights.mixes import mix_named
from cflow.weights.model import TRAINED, Card, Model, check_part_quants
from cflow.weights.random import random_model

PartQuants = dict[str, str | None]  # `head_quant` and `expert_quant`
_ABOUT_ROOF = (
    "It has no plan, so its speeds are upper limits: the memory's bandwidth over the bytes that a "
    "token reads. The time for a prompt is unknown, and the only buffers counted are the logits."
)


@dataclass(frozen=True, kw_only=True)
class FitSource:
    """The model that `fit` is asked about. A Model's weights may be only a list of formats."""

    model: Model | HeaderModel
    name: str
    quant: str
    trained_context: int | None
    has_experts: bool | None  # None if its headers do not show which tensors are experts
    refusal: str  # why `load` would refuse it, or ""
    assumptions: tuple[str, ...]


def fit_source(
    source: Model | ModelSpec | PathLike,
    quant: str | None,
    parts: PartQuants,
    knobs: dict[str, Any],
) -> FitSource:
    if quant is not None:
        mix_named(quant)  # a misspelt one is refused before anything is fetched
    check_part_quants(**parts)
    for knob in knobs:
        check_choice("A further keyword of fit", knob, MODEL_KNOBS)
    if isinstance(source, Model):
        return _with_graph(source.replace(**knobs), quant, parts)
    if isinstance(source, ModelSpec):
        return _with_graph(random_model(source.replace(**knobs)), quant, parts)
    headers = headers_of(source)
    if headers is None:
        return _with_graph(load(source, **knobs), quant, parts)
    with malformed(source, "model"):
        stored, refusal = _stored_model(headers)
        if stored is None:
            known = _without_graph(headers, quant, parts, refusal)
    if stored is not None:
        stored.card = Card(origin=TRAINED)  # so that it is rounded as an imported model is
        return _with_graph(stored.replace(**knobs), quant, parts, refusal)
    require(
        not knobs,
        f"Only the sizes of {headers.name} are known, and not its graph, so it cannot be "
        f"rewired. Leave {' and '.join(knobs)} out. {refusal}",
    )
    return known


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


def _stored_model(headers: Headers) -> tuple[Model | None, str]:
    """The model as it is stored, if its graph is known, and why `load` would refuse it, or ""."""
    model = None
    try:
        with malformed(headers.name, "model"):
            model = _as_loaded(headers)
            rules_of(generation_settings(headers))
    except CflowError as error:
        if model is None and not headers.tensors:
            if headers.format == "gguf":
                raise
            # A config lists no tensors. They follow from it if only its RoPE or storage is unknown.
            with suppress(CflowError), malformed(headers.name, "model"):
                spec = spec_from_config(headers.settings, headers.name)
                model = random_model(spec, quant=declared_quant(headers.settings))
        return model, str(error).removeprefix(f"{headers.name}: ")
    return model, ""


def _as_loaded(headers: Headers) -> Model:
    """The model without its weights. Raises if `load` would refuse its settings or its tensors."""
    if headers.format == "gguf":
        spec = spec_from_header(headers, headers.name)
        return without_weights(spec, quants_from_header(headers, spec))
    spec = spec_from_config(headers.settings, headers.name, to_run=True)
    check_quantisation(headers.settings, headers.name)
    if headers.tensors:
        return without_weights(spec, check_tensors(headers, spec))
    if mxfp4.is_declared(headers.settings):  # its other matrices are in bfloat16
        matrices = (t for t in spec.graph.tensors.values() if t.kind == "matrix")
        return without_weights(spec, {t.name: "mxfp4" if t.experts else "bf16" for t in matrices})
    return random_model(spec, quant=declared_quant(headers.settings))


def _with_graph(
    stored: Model, quant: str | None, parts: PartQuants, refusal: str = ""
) -> FitSource:
    mix = None if quant is None else mix_named(quant)
    model = stored.replace(quant=quant, **parts)
    assumptions = []
    if mix:
        assumptions.append(
            f"{mix} stands for the GGUF file that llama.cpp would make, which the engine holds as "
            f"{model.quant.replace('+', ', ')}."
        )
    elif quant is None and all_floats(stored.quant):
        assumptions.append(
            f"Without a quant, the weights are held as they are stored, in {stored.quant}, and the "
            "KV cache in float32. Q8_0 takes 8.5 bits for a weight, and Q4_K_M about 5."
        )
    return FitSource(
        model=model,
        name=model.spec.name,
        quant=mix or model.quant,
        trained_context=model.spec.trained_context,
        has_experts=model.spec.graph.has_experts,
        refusal=refusal,
        assumptions=tuple(assumptions),
    )


def _without_graph(
    headers: Headers, quant: str | None, parts: PartQuants, refusal: str
) -> FitSource:
    model = HeaderModel(headers, quant, **parts)
    sizes = model.sizes(0)
    require(headers.tensors or sizes.kv_cache_bytes is not None, f"{refusal} {WITHOUT_TENSORS}")
    return FitSource(
        model=model,
        name=headers.name,
        quant=model.quant,
        trained_context=model.trained_context,
        has_experts=None if sizes.stored_expert_bytes is None else sizes.stored_expert_bytes > 0,
        refusal=refusal,
        assumptions=(*model.assumptions, *([_ABOUT_ROOF] if sizes.weight_bytes else [])),
    )
