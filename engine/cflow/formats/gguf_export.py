"""A model's own quantised weights as a GGUF file, so that llama.cpp can run the very same bytes."""

from pathlib import Path

import gguf
import numpy as np

from cflow.errors import require
from cflow.formats.gguf_names import gguf_name, gguf_rows
from cflow.host.files import replacing
from cflow.model import wirings
from cflow.model.hyperparameters import head_dim_of
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import BLOCK, QUANTS
from cflow.weights.model import Model


def check_exportable(spec: ModelSpec) -> None:
    head_dim = head_dim_of(spec)
    llama = spec.replace(wiring=wirings.delayed, dense_delay=0, expert_delay=0)
    obstacles = {
        "its wiring or delays": spec.graph != llama.graph,
        "a dense FFN beside experts": spec.experts and spec.dense_width,
        f"the activation {spec.activation}": spec.activation != "swiglu",
        "its norms": spec.norm != "rms" or spec.qk_norm,
        "a window or partial RoPE": spec.window or spec.rope_dims not in (None, head_dim),
        "its router": spec.experts and not spec.renormalise,
        "widths that are not multiples of 32": any(
            t.shape[1] % BLOCK for t in spec.graph.tensors.values() if t.kind == "matrix"
        ),
    }
    found = [name for name, present in obstacles.items() if present]
    require(
        not found,
        f"llama.cpp's Llama cannot express {spec.name}, because of {', and '.join(found)}. "
        "Compare on a Llama or Mixtral model, such as HuggingFaceTB/SmolLM2-135M-Instruct.",
    )


def export_gguf(model: Model, path: Path) -> None:
    """Without a tokenizer: the peer is given token ids."""
    spec = model.spec
    check_exportable(spec)
    head_dim = head_dim_of(spec)
    with replacing(path) as partial:
        writer = gguf.GGUFWriter(partial, "llama")
        writer.add_context_length(1 << 17)
        writer.add_embedding_length(spec.width)
        writer.add_block_count(spec.layers)
        writer.add_feed_forward_length(spec.dense_width or spec.expert_width)
        writer.add_head_count(spec.heads)
        writer.add_head_count_kv(spec.kv_heads or spec.heads)
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
        writer.add_rope_dimension_count(head_dim)
        writer.add_rope_freq_base(spec.rope_theta)
        writer.add_layer_norm_rms_eps(spec.norm_eps)
        writer.add_vocab_size(spec.vocab_size)
        writer.add_tokenizer_model("no_vocab")
        if spec.experts:
            writer.add_expert_count(spec.experts)
            writer.add_expert_used_count(spec.top_k)
        if spec.rope_scaling:
            writer.add_tensor("rope_freqs.weight", np.array(spec.rope_scaling, np.float32))
        for tensor in spec.graph.tensors.values():
            values, kind = _stored(model, tensor)
            writer.add_tensor(gguf_name(tensor), values, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _stored(model: Model, tensor: Tensor) -> tuple[np.ndarray, gguf.GGMLQuantizationType | None]:
    source = model.weights.source
    order = np.argsort(gguf_rows(tensor, model.spec, "llama"))
    quant = QUANTS[source.quant_of(tensor)]
    if tensor.kind != "matrix" or quant.is_float:
        values = source.floats(tensor)
        return (values if tensor.experts else values[order]), None
    type_name = quant.gguf_type or quant.gguf_stand_in or ""
    require(type_name, f"GGUF has no type for {quant.name} weights. Choose another quant.")
    kind = gguf.GGMLQuantizationType[type_name]
    columns = gguf.GGML_QUANT_SIZES[kind][0]
    require(
        tensor.shape[1] % columns == 0,
        f"llama.cpp's {type_name} needs widths that are multiples of {columns}.",
    )
    if quant.gguf_type:
        parts = [source.blocks(tensor, expert).to_bytes()[order] for expert in tensor.copies]
        return np.stack(parts) if tensor.experts else parts[0], kind
    return gguf.quantize(source.floats(tensor)[..., order, :], kind), kind
