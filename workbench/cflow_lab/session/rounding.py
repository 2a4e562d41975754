"""Which formats a model's weights get for the setting `quant`, and which they have."""

from collections import Counter
from contextlib import suppress

from cflow.errors import CflowError
from cflow.formats.hub_model import downloaded, is_cached
from cflow.formats.places import locate
from cflow.host.files import read_bytes
from cflow.hub.ids import HubId
from cflow.weights.model import Model, head_of
from cflow.weights.sources import Quantised

STORED = "stored"  # the value of `quant` that rounds nothing
USUAL_QUANT = "q4_0"


def names_a_gguf(source: str) -> bool:
    """As far as that can be told without the network."""
    with suppress(CflowError):
        place = locate(source)
        if isinstance(place, HubId) and not is_cached(place):
            return bool(place.tag) or "gguf" in source.lower()
        path = downloaded(place) if isinstance(place, HubId) else place
        return path.is_file() and read_bytes(path, 4) == b"GGUF"
    return False


def rounding_for(quant: str) -> dict[str, str]:
    """The keywords of `cflow.load` or `Model.replace`."""
    return {} if quant == STORED else {"quant": quant}


def unrounded(model: Model) -> Model:
    source = model.weights.source
    return model.with_weights(source.source) if isinstance(source, Quantised) else model


def rounding_of(model: Model) -> dict[str, str]:
    """The keywords with which `cflow.load` gives this model's formats again."""
    source = model.weights.source
    if not isinstance(source, Quantised):
        return {}
    rounding = {"quant": source.quant} if source.quant else {}
    if source.exceptions:
        rounding["head_quant"] = source.quant_of(head_of(model))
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
