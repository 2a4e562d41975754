"""Which formats a model's weights get for the setting `quant`, and which they have."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import cflow
from cflow.errors import CflowError
from cflow.formats.container import MAGIC
from cflow.formats.hub_id import HubId
from cflow.formats.hub_model import downloaded, is_cached
from cflow.formats.places import locate
from cflow.host.files import read_bytes
from cflow.quants.formats import QUANTS
from cflow.weights.model import Model, head_of
from cflow.weights.sources import Quantised

STORED = "stored"  # the value of `quant` that rounds nothing
USUAL_QUANT, HEAD_QUANT = "q4_0", "q8_0"


def names_a_gguf(source: str) -> bool:
    """As far as that can be told without the network."""
    with suppress(CflowError):
        place = locate(source)
        if isinstance(place, HubId) and not is_cached(place):
            return bool(place.tag) or "gguf" in source.lower()
        path = downloaded(place) if isinstance(place, HubId) else place
        return path.is_file() and read_bytes(path, 4) == b"GGUF"
    return False


def rounding_for(model: Model, quant: str) -> dict[str, str]:
    """The keywords of `cflow.load` or `Model.replace`.

    An error in the output head goes straight into the logits, and at 4 bits that ruins some models.
    """
    if quant == STORED:
        return {}
    if _is_coarse(quant) and model.card.is_imported and quant != model.quant:
        return {"quant": quant, "head_quant": HEAD_QUANT}
    return {"quant": quant}


def rounding_for_source(source: str, quant: str) -> dict[str, str]:
    """The same for a model that is not loaded. Only cflow's own files have to be opened."""
    place = locate(source)
    if isinstance(place, Path) and place.suffix.lower() in (*MAGIC, ".safetensors"):
        return rounding_for(cflow.load(source), quant)
    if quant == STORED:
        return {}
    return {"quant": quant} | ({"head_quant": HEAD_QUANT} if _is_coarse(quant) else {})


def unrounded(model: Model) -> Model:
    source = model.weights.source
    return model.with_weights(source.source) if isinstance(source, Quantised) else model


def rounding_of(model: Model) -> dict[str, str]:
    """The keywords with which `cflow.load` gives this model's formats again."""
    source = model.weights.source
    if not isinstance(source, Quantised):
        return {}
    rounding = {"quant": source.quant} if source.quant else {}
    head = source.quant_of(head_of(model))
    if source.exceptions or (model.card.is_imported and _is_coarse(head)):
        rounding["head_quant"] = head
    return rounding


def weights_by_format(model: Model) -> Counter[str]:
    """How many of the layers' weights that a token reads are in each format."""
    counts: Counter[str] = Counter()
    for node in model.spec.graph.nodes[1:-1]:  # without the embedding and the head
        for tensor in node.tensors().values():
            if tensor.kind == "matrix":
                copies = getattr(node, "top_k", 1) if tensor.experts else 1
                counts[model.weights.source.quant_of(tensor)] += (
                    copies * tensor.shape[0] * tensor.shape[1]
                )
    return counts


def _is_coarse(quant: str) -> bool:
    """A GGUF mix, such as Q4_K_M, is not: it has a rule of its own for the head."""
    return quant in QUANTS and QUANTS[quant].bits < QUANTS[HEAD_QUANT].bits
