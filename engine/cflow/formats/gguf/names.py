"""Where a GGUF file keeps each of our tensors: under which name, and in which rows."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cflow.families.gguf_form import FUSED_EXPERTS, FUSED_QKV, GgufForm
from cflow.formats.tensor_names import key_of, stored_rows
from cflow.model.hyperparameters import head_dim_of
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec

# Our name, without its layer -> the stored name, unless the family says otherwise.
_NAMES = {
    "embedding": "token_embd",
    "head.norm": "output_norm",
    "head.table": "output",
    "attention.norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.out": "attn_output",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "dense.norm": "ffn_norm",
    "dense.gate": "ffn_gate",
    "dense.up": "ffn_up",
    "dense.down": "ffn_down",
    "experts.norm": "ffn_norm",
    "experts.router": "ffn_gate_inp",
    "experts.gate": "ffn_gate_exps",
    "experts.up": "ffn_up_exps",
    "experts.down": "ffn_down_exps",
}
# In any family, the converter can store these matrices together or apart.
_OTHER_NAMES = (FUSED_QKV, FUSED_EXPERTS, {key: _NAMES[key] for key in FUSED_EXPERTS})


@dataclass(frozen=True)
class Place:
    """One of our tensors within a stored tensor, which may hold others as well."""

    name: str
    shape: tuple[int, ...]  # of the whole stored tensor
    # The parts of the stored tensor take turns, each with a run of rows. Most have just one turn.
    runs: tuple[int, ...]
    part: int
    interleaved_rows: int  # the rows of a head, if the two halves of each are interleaved; or 0

    def rows(self, ours: slice) -> NDArray[np.int64]:
        """Where these rows of ours are stored."""
        rows = np.arange(ours.start, ours.stop)
        if self.interleaved_rows:
            within = rows % self.interleaved_rows
            half, pair = np.divmod(within, self.interleaved_rows // 2)
            rows += 2 * pair + half - within
        return stored_rows(rows, self.runs, self.part)


def places_of(spec: ModelSpec, form: GgufForm, stored: Container[str] = ()) -> dict[str, Place]:
    """The place of each of our tensors, by its name, leaving out those for which the family has
    none. `stored` has the names in a file, which show how the converter has fused its matrices."""
    order = list(_NAMES | dict(form.names) | dict(form.whole_names))
    parts: dict[str, list[tuple[int, str]]] = {}
    for tensor in spec.graph.tensors.values():
        if names := _stored_names(tensor, form):
            name = next((name for name in names if name in stored), names[0])
            parts.setdefault(name, []).append((order.index(key_of(tensor)[0]), tensor.name))
    places = {}
    for name, found in parts.items():
        tensors = [spec.graph.tensors[ours] for _, ours in sorted(found)]
        heights = [tensor.shape[0] for tensor in tensors]
        counter = form.turns.get(name.split(".")[-2])
        turns = (getattr(spec, counter) or spec.heads) if counter else 1
        runs = tuple(height // turns for height in heights)
        for n, tensor in enumerate(tensors):
            shape = (sum(heights), *tensor.shape[1:])
            shape = (shape[0] // tensor.taps, tensor.taps) if tensor.taps else shape
            rotated = key_of(tensor)[0].endswith((".query", ".key"))
            places[tensor.name] = Place(
                name,
                (tensor.experts, *shape) if tensor.experts else shape,
                runs,
                n,
                head_dim_of(spec) if form.interleaved and rotated else 0,
            )
    return places


def _stored_names(tensor: Tensor, form: GgufForm) -> list[str]:
    """The names under which a file may keep this tensor. The first is the usual one."""
    key, layer = key_of(tensor)
    block, suffix = f"blk.{layer}." if layer else "", "bias" if tensor.kind == "bias" else "weight"
    if key in form.whole_names:
        return [block + form.whole_names[key]]
    tables = (form.names if key in form.names else _NAMES, form.other_names, *_OTHER_NAMES)
    return [f"{block}{table[key]}.{suffix}" for table in tables if key in table]
