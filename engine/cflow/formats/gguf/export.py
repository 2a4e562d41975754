"""A model as a GGUF file. Its quantised weights are copied, so llama.cpp runs the very same bytes.

The header is written for each family in turn and read back. The first that gives the model's own
graph is used, so a file never describes another model than the one it was made from.
"""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from cflow.errors import CflowError, brief, require
from cflow.families.gguf_form import LONGROPE_TENSORS, Fields, GgufForm
from cflow.formats.gguf.header import GGUF_MARK, Header, StoredTensor
from cflow.formats.gguf.names import Place, places_of
from cflow.formats.gguf.spec import gguf_forms, spec_from_header
from cflow.formats.hf.rope import yarn
from cflow.host.files import replacing, require_disk_space
from cflow.host.memory import Bytes
from cflow.model.hyperparameters import MODEL_KNOBS, head_dim_of
from cflow.model.nodes import Node, Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import QUANTS, Floats
from cflow.weights.mixes import Mixed
from cflow.weights.model import Model
from cflow.weights.sources import Progress, Source

_ANY_CONTEXT = 1 << 17  # GGUF requires a trained length, and random weights have none


def export_gguf(
    model: Model, path: Path, text: Fields | None = None, progress: Progress | None = None
) -> None:
    """Write a GGUF file, one tensor at a time. `text` is the tokenizer, from `text_settings`.
    Without it the file takes only token ids, which is enough to time it."""
    spec, source = model.spec, model.weights.source
    form = _form_for(spec)
    places = places_of(spec, form)
    parts: dict[str, list[tuple[Tensor, Place]]] = {}
    for name, place in places.items():
        parts.setdefault(place.name, []).append((spec.graph.tensors[name], place))
    if isinstance(source, Mixed):
        source = source.stored_together([t for t, _ in found] for found in parts.values())
    types = {name: _type_of(source, [t for t, _ in found]) for name, found in parts.items()}
    shapes = {n: gguf.quant_shape_to_byte_shape(parts[n][0][1].shape, types[n]) for n in parts}
    done_bytes, total_bytes = 0, sum(map(math.prod, shapes.values()))
    settings = {GGUF_MARK: True, "tokenizer.ggml.model": "no_vocab"} | (text or {})
    settings |= _settings(spec, form)
    with replacing(path, holds_weights=True) as partial:
        require_disk_space(partial.parent, total_bytes)
        writer = gguf.GGUFWriter(partial, form.architecture)
        for key, value in settings.items():
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
        vectors = _rope_tensors(spec, form)
        for name, vector in vectors.items():
            writer.add_tensor_info(name, vector.shape, vector.dtype, vector.nbytes)
        for name, shape in shapes.items():
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), types[name])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for vector in vectors.values():
                writer.write_tensor_data(vector)
            for name, found in parts.items():
                writer.write_tensor_data(_stored(source, found, types[name]))
                done_bytes += math.prod(shapes[name])
                if progress:
                    progress(done_bytes, total_bytes)
        finally:
            writer.close()


def _form_for(spec: ModelSpec) -> GgufForm:
    tried = {name: _differences(spec, form) for name, form in gguf_forms().items()}
    near = {name: found for name, found in tried.items() if found is not None}
    advice = "It runs the published families, such as that of HuggingFaceTB/SmolLM2-135M-Instruct."
    require(
        near,
        f"llama.cpp cannot express {spec.name}: none of its architectures has these blocks with "
        f"this wiring and these delays ({_rewiring(spec)}). {advice}",
    )
    name = min(near, key=lambda name: len(near[name]))
    require(
        not near[name],
        f"llama.cpp cannot express {spec.name}: the nearest of its architectures, {name}, differs "
        f"in {', '.join(near[name])}. {advice}",
    )
    return gguf_forms()[name]


def _rewiring(spec: ModelSpec) -> str:
    """The wiring, and whatever else may have given the graph a shape that llama.cpp lacks."""
    values = {knob: getattr(spec, knob) for knob in MODEL_KNOBS if knob != "wiring"}
    causes = [f"{k}={brief(v)}" for k, v in values.items() if v != getattr(ModelSpec, k)]
    causes.append(f"wiring={getattr(spec.wiring, '__name__', 'a stored graph')}")
    if spec.dense_width and spec.experts:
        causes.append("a dense FFN beside experts")
    return ", ".join(causes)


def _differences(spec: ModelSpec, form: GgufForm) -> list[str] | None:
    """What a reader of the file would get wrong, or None if its graph would be another shape."""
    vectors = _rope_tensors(spec, form)
    shapes = {place.name: place.shape for place in places_of(spec, form).values()}
    shapes |= {name: vector.shape for name, vector in vectors.items()}
    header = Header(
        _settings(spec, form) | {"general.architecture": form.architecture},
        {name: StoredTensor(name, shape, "F32", 0, 0) for name, shape in shapes.items()},
    )
    try:
        read = spec_from_header(header, spec.name, lambda stored: vectors[stored.name])
    except (CflowError, KeyError):  # a family writes no keys for blocks that the spec lacks
        return None
    ours, theirs = spec.graph.nodes, read.graph.nodes
    if [(n.kind, n.name, n.inputs) for n in ours] != [(n.kind, n.name, n.inputs) for n in theirs]:
        return None
    pairs = zip(map(_maths, ours), map(_maths, theirs), strict=True)
    found = {key for a, b in pairs for key in a if not _same(a[key], b[key])}
    if not form.all_biases:  # our reader would take them, but llama.cpp refuses the file
        biases = {"out_bias": spec.out_bias, "dense_bias": spec.dense_bias and spec.dense_width}
        found |= {name for name, is_there in biases.items() if is_there}
    return sorted(found)


def _maths(node: Node) -> Fields:
    """The fields of a node that decide its result, with their defaults spelt out."""
    fields: Fields = asdict(node) | {"ternary": None, "max_context": None}
    if "head_dim" in fields:
        fields["score_scale"] = fields["score_scale"] or fields["head_dim"] ** -0.5
        fields["rope_scaling"] = fields["rope_scaling"] or (1.0,) * (fields["rope_dims"] // 2)
    return fields


def _same(a: Any, b: Any) -> bool:
    """Whether two values are equal once a file has rounded them to float32."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b) or (type(a) is type(b) is float and math.isclose(a, b, rel_tol=1e-6))


def _settings(spec: ModelSpec, form: GgufForm) -> Fields:
    """The header's settings that describe the spec, by their whole keys."""
    head_dim = head_dim_of(spec)
    keys: Fields = {
        "context_length": spec.context_within(spec.trained_context or _ANY_CONTEXT),
        "vocab_size": spec.vocab_size,
        "embedding_length": spec.width,
        "block_count": spec.layers,
        "feed_forward_length": spec.dense_width or spec.expert_width,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads or spec.heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(spec.norm_eps),
        "attention.layer_norm_epsilon": float(spec.norm_eps),
        "rope.freq_base": float(spec.rope_theta),
    }
    if form.other_mixer and spec.layer_kinds:
        kv_heads = keys["attention.head_count_kv"]
        by_layer = [kv_heads * (kind != form.other_mixer) for kind in spec.layer_kinds]
        keys["attention.head_count_kv"] = by_layer
    if spec.experts:
        keys["expert_count"], keys["expert_used_count"] = spec.experts, spec.top_k
        keys["expert_feed_forward_length"] = spec.expert_width
    if form.rope_tensors:
        keys["rope.scaling.attn_factor"] = float(spec.rope_gain)
    elif spec.rope_scaling:
        keys |= _yarn_keys(spec) or {"rope.scaling.factor": float(spec.rope_scaling[0])}
    return {f"{form.architecture}.{key}": value for key, value in (keys | form.keys(spec)).items()}


def _yarn_keys(spec: ModelSpec) -> Fields | None:
    """YaRN's settings, if they give the spec's RoPE. A spec keeps only their result, in which the
    gain is 1 + ln(factor) / 10, and the trained context is the original one times the factor."""
    if not (spec.rope_scaling and spec.trained_context and 1 < spec.rope_gain < 3):
        return None
    factor = round(math.exp(10 * (spec.rope_gain - 1)), 6)
    original = max(round(spec.trained_context / factor), 1)
    for truncate in (True, False):
        rope = {"factor": factor, "original_max_position_embeddings": original}
        tried = yarn(rope | {"truncate": truncate}, spec.rope_theta, 2 * len(spec.rope_scaling))
        if _same(tried["rope_scaling"], spec.rope_scaling):
            return {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": factor,
                "rope.scaling.original_context_length": original,
                "rope.scaling.yarn_truncate": truncate,
            }
    return None


def _rope_tensors(spec: ModelSpec, form: GgufForm) -> dict[str, Floats]:
    if not (spec.rope_scaling and form.rope_tensors):
        return {}
    # llama.cpp takes LongRoPE's second tensor whenever its own context is the longer.
    names = LONGROPE_TENSORS if form.rope_tensors == LONGROPE_TENSORS else form.rope_tensors[:1]
    return dict.fromkeys(names, np.array(spec.rope_scaling, np.float32))


def _type_of(source: Source, tensors: list[Tensor]) -> GGMLQuantizationType:
    if tensors[0].kind != "matrix":
        return GGMLQuantizationType.F32
    quant = QUANTS[source.quant_of(tensors[0])]
    require(
        all(source.quant_of(tensor) == quant.name for tensor in tensors),
        f"llama.cpp keeps {' and '.join(t.name for t in tensors)} in one tensor, so they need the "
        "same format. Choose one quant for the whole model.",
    )
    name = quant.gguf_type or quant.gguf_stand_in or ""
    require(name, f"GGUF has no type for {quant.name} weights. Choose another quant.")
    columns = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[name]][0]
    require(
        tensors[0].shape[1] % columns == 0,
        f"llama.cpp's {name} needs widths that are multiples of {columns}.",
    )
    return GGMLQuantizationType[name]


def _stored(source: Source, parts: list[tuple[Tensor, Place]], kind: GGMLQuantizationType) -> Bytes:
    """One stored tensor, as [expert, row, byte]. Here each number of a vector is a row."""
    arrays = [_bytes_of(source, tensor, kind) for tensor, _ in parts]
    stored = np.concatenate(arrays, axis=1)
    for (tensor, place), array in zip(parts, arrays, strict=True):
        if place.interleaved_rows or len(parts) > 1:
            stored[:, place.rows(slice(0, tensor.shape[0]))] = array
    return stored


def _bytes_of(source: Source, tensor: Tensor, kind: GGMLQuantizationType) -> Bytes:
    if kind != GGMLQuantizationType.F32 and QUANTS[source.quant_of(tensor)].gguf_type:
        rows = np.stack([source.blocks(tensor, expert).to_bytes() for expert in tensor.copies])
        return rows[..., : gguf.quant_shape_to_byte_shape(tensor.shape, kind)[-1]]  # no padding
    values = source.floats(tensor)
    values = -np.abs(values) if tensor.kind == "rates" else values  # our blocks ignore the sign
    values = values.reshape(tensor.taps, -1).T if tensor.taps else values
    values = values.reshape(tensor.experts or 1, tensor.shape[0], -1)
    return np.ascontiguousarray(gguf.quantize(values, kind)).view(np.uint8)
