"""The header of a GGUF file as a spec. What only one family needs is in families/."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cflow.errors import CflowError, brief, check_int, require
from cflow.families import FAMILIES
from cflow.families.gguf_form import ROPE_TENSORS, Fields, GgufForm, Setting, layers_in
from cflow.formats.gguf.header import Header, StoredTensor
from cflow.formats.hf.rope import yarn
from cflow.model.nodes import MAX_WIDTH
from cflow.model.spec import ModelSpec
from cflow.quants.formats import Floats

ReadVector = Callable[[StoredTensor], Floats]

# Settings that would change the maths -> the one value that is implemented.
_ONLY = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
}
# Settings that change nothing, or that the shapes of the tensors repeat.
_HARMLESS = {
    "vocab_size",
    "pooling_type",
    "tensor_data_layout",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
}


def gguf_forms() -> dict[str, GgufForm]:
    return {family.gguf.architecture: family.gguf for family in FAMILIES.values() if family.gguf}


def form_of(header: Header) -> GgufForm:
    name, forms = header.setting("general.architecture"), gguf_forms()
    if name not in forms:
        raise CflowError(
            f"The architecture {name!r} is unknown in GGUF. These are known: {', '.join(forms)}."
        )
    return forms[name]


def spec_from_header(header: Header, name: str, read_vector: ReadVector | None = None) -> ModelSpec:
    """The spec that a header describes. Without `read_vector`, the tensors that scale RoPE are left
    out. No size depends on them."""
    form = form_of(header)
    prefix = f"{form.architecture}."
    unread = {key.removeprefix(prefix) for key in header.settings if key.startswith(prefix)}

    def setting(key: str, *default: Any) -> Any:
        unread.discard(key)
        if key in form.defaults:
            default = (form.defaults[key],)
        return header.setting(prefix + key, *default)

    _refuse_other_maths(header, form, setting)
    fields = _common(header, form, setting) | form.settings(setting)
    fields |= form.shown_by_tensors(header.tensors, fields)
    if "norm_eps" not in fields:
        fields["norm_eps"] = setting("attention.layer_norm_rms_epsilon")
    fields |= _rope(header, form, setting, fields, read_vector)
    spec = ModelSpec(name=name, **fields)
    ignored = sorted(prefix + key for key in unread - _HARMLESS if header.settings[prefix + key])
    require(
        not ignored,
        f"It sets {', '.join(ignored)}, which is not implemented, and it would be wrong to run it "
        "without. Try the safetensors that it was converted from.",
    )
    return spec


def _refuse_other_maths(header: Header, form: GgufForm, setting: Setting) -> None:
    for key, only in _ONLY.items():
        value = only if key in form.own_keys else setting(key, only)
        is_unset = key.startswith("expert_") and value == 0  # as llama.cpp saves its defaults
        require(
            value == only or is_unset, f"The setting {key} = {brief(value)} is not implemented."
        )
    require(
        not any(key.startswith("prism.hadamard.") for key in header.settings),
        "Weights that are stored with a Hadamard rotation are not implemented.",
    )
    require(
        header.setting("general.type", "model") != "adapter",
        "This is an adapter, such as a LoRA, and not a whole model. Merge it into its model first.",
    )


def _common(header: Header, form: GgufForm, setting: Setting) -> Fields:
    def size(key: str, *default: int) -> int:
        value = setting(key, *default)
        values = set(value) if isinstance(value, list) else {value}
        if form.other_mixer:  # such a layer has 0 of whatever belongs to attention
            values = values - {0} or {0}
        require(
            len(values) == 1 or key in form.own_keys,
            f"Layers that differ in {key} are not implemented.",
        )
        return check_int(key, min(values), 0, MAX_WIDTH)

    def has_bias(*names: str) -> bool:
        return any(f"blk.0.{name}.bias" in header.tensors for name in names)

    width, heads = size("embedding_length"), size("attention.head_count")
    head_dim = check_int("head_dim", size("attention.key_length", width // heads), 1, MAX_WIDTH)
    require(
        size("attention.value_length", head_dim) == head_dim,
        "Keys and values of different widths are not implemented.",
    )
    experts = size("expert_count", 0)
    hidden = size("feed_forward_length", 0) if experts else size("feed_forward_length")
    require(
        form.experts != ("never" if experts else "always"),
        f"The architecture {form.architecture} cannot have {experts} experts.",
    )
    stored = header.tensors
    require("token_embd.weight" in stored, "The tensor 'token_embd.weight' is missing.")
    return {
        "width": width,
        "layers": len(layers_in(setting)),
        "vocab_size": stored["token_embd.weight"].shape[0],
        "heads": heads,
        "kv_heads": size("attention.head_count_kv", heads) or (heads if form.other_mixer else 0),
        "layer_kinds": _layer_kinds(form, setting),
        "head_dim": head_dim,
        "dense_width": 0 if experts else hidden,
        "experts": experts,
        "expert_width": (size("expert_feed_forward_length", 0) or hidden) if experts else 0,
        "top_k": size("expert_used_count", 0),
        "renormalise": setting("expert_weights_norm", True) or not experts,
        "trained_context": setting("context_length", 0) or None,
        "activation": "swiglu",
        "qkv_bias": has_bias("attn_qkv", "attn_q", "attn_k", "attn_v"),
        "out_bias": has_bias("attn_output"),
        "dense_bias": has_bias("ffn_gate", "ffn_up", "ffn_down"),
        "tied_head": form.may_tie and "output.weight" not in stored,
    }


def _layer_kinds(form: GgufForm, setting: Setting) -> list[str]:
    kv_heads = setting("attention.head_count_kv", None)
    if not (form.other_mixer and isinstance(kv_heads, list)):
        return []
    return ["attention" if count else form.other_mixer for count in kv_heads]


def _rope(
    header: Header, form: GgufForm, setting: Setting, fields: Fields, read_vector: ReadVector | None
) -> Fields:
    head_dim = fields.get("global_head_dim") or fields["head_dim"]
    if "rope_dims" not in fields:  # a family that can have partial RoPE has said so by now
        require(
            setting("rope.dimension_count", head_dim) == head_dim,
            f"Partial RoPE is not implemented for the architecture {form.architecture}.",
        )
    dims = fields.get("rope_dims")
    dims = head_dim if dims is None else check_int("rope.dimension_count", dims, 0, head_dim)
    theta = setting("rope.freq_base", 10000.0)
    kind = setting("rope.scaling.type", "linear")
    factor = setting("rope.scaling.factor", setting("rope.scale_linear", 1)) or 1
    gain = setting("rope.scaling.attn_factor", 1.0)
    original = setting("rope.scaling.original_context_length", 0) or setting("context_length", 0)
    divisors = np.full(dims // 2, 1.0 if kind == "none" else float(factor))
    trained_context = fields["trained_context"]
    if kind == "yarn":
        stretched = yarn(_yarn_parameters(setting, factor, original), theta, dims)
        divisors, gain = np.array(stretched["rope_scaling"]), gain * stretched["rope_gain"]
        trained_context = stretched["trained_context"]
    else:
        known = ("none", "linear", "longrope")
        require(kind in known, f"The RoPE scaling {kind!r} is not implemented.")
    every, short, long = (header.tensors.get(name) for name in ROPE_TENSORS)
    for stored in filter(None, (every, short, long)):
        require(
            stored.name in form.rope_tensors
            and stored.shape == divisors.shape
            and (every or short),
            f"The tensor {stored.name!r} does not fit this model's RoPE.",
        )
    require(kind != "longrope" or short, f"The tensor {ROPE_TENSORS[1]!r} is missing.")
    if read_vector and (stored_divisors := every or short):
        divisors *= read_vector(stored_divisors)
    return {
        "rope_theta": theta,
        "rope_scaling": tuple(divisors.tolist()) if (divisors != 1).any() else None,
        "rope_gain": gain,
        "trained_context": trained_context,
        "max_context": original if long and not every else None,  # see `longrope` in hf/rope.py
    }


def _yarn_parameters(setting: Setting, factor: float, original: int) -> Fields:
    """YaRN's settings, under the names that a config.json has for them. llama.cpp ignores most of
    them in most families, but the converter records them, and the model was trained with them."""
    require(
        setting("rope.scaling.yarn_ext_factor", 1) in (1, -1),
        "YaRN's extrapolation factor is not implemented.",
    )
    return {
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": setting("rope.scaling.yarn_beta_fast", None),
        "beta_slow": setting("rope.scaling.yarn_beta_slow", None),
        "mscale": 1,
        "mscale_all_dim": setting("rope.scaling.yarn_log_multiplier", None),
        "truncate": setting("rope.scaling.yarn_truncate", True),
        "attention_factor": setting("rope.scaling.yarn_attn_factor", None),
    }
