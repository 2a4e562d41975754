"""A Hugging Face folder as the GGUF file that llama.cpp's converter would write.

This uses nothing from cflow. The tensors' names come from the gguf package's own table, and
llama.cpp checks the rest, by giving the logits that transformers gives.
"""

import json
import math
import os
import re

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_neox": "gptneox",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "olmo3": "olmo2",
    "ministral3": "mistral3",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "granitemoehybrid": "granite",
    "lfm2_moe": "lfm2moe",
}
DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe")
INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3", "mistral3")
# A key in GGUF -> the keys of a config that give it.
KEYS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "vocab_size": ("vocab_size",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "attention.scale": ("attention_multiplier",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "use_parallel_residual": ("use_parallel_residual",),
    "shortconv.l_cache": ("conv_L_cache",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim",),
    "ssm.state_size": ("linear_key_head_dim",),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "expert_count": ("num_local_experts", "num_experts"),
    "leading_dense_block_count": ("num_dense_layers",),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
}


def llama_cpp():
    return __import__("llama_cpp") if os.environ.get("CI") else pytest.importorskip("llama_cpp")


def convert(folder, path, *, dtype="f4", pre=None, keys=(), change=lambda tensors: None, **options):
    """`pre` names the pre-tokenizer, if the folder's tokenizer is wanted. `keys` and `change` alter
    the settings and the tensors, and `options` go to the writer."""
    config = json.loads((folder / "config.json").read_text())
    is_mistral3, config = config["model_type"] == "mistral3", config.get("text_config", config)
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    architecture = "mistral3" if is_mistral3 else architecture
    settings, tensors = _settings(config, architecture)
    tensors |= _tensors(folder, config, architecture, settings)
    change(tensors)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (settings | dict(keys)).items():
        kind = gguf.GGUFValueType.get_type(value)
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else kind
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    if pre:
        _add_tokenizer(writer, folder, pre)
    else:
        writer.add_tokenizer_model("no_vocab")
    for name in list(tensors):
        values = tensors.pop(name)
        exact = values.ndim == 1 or re.search(
            r"\.bias|ffn_gate_inp|position_embd|shortconv\.conv|ssm_conv", name
        )
        writer.add_tensor(name, np.ascontiguousarray(values, "f4" if exact else dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _settings(config, architecture):
    """The settings, and the tensors that scale RoPE."""
    settings = {
        key: config[name]
        for key, names in KEYS.items()
        for name in names
        if config.get(name) is not None
    }
    if architecture == "gpt2":
        settings.setdefault("feed_forward_length", 4 * settings["embedding_length"])
        return settings, {}
    if architecture == "gemma4":
        return _gemma4_settings(config, settings)
    rope = config.get("rope_parameters") or {"rope_theta": config["rope_theta"]}
    if architecture == "olmo2":
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        settings["attention.sliding_window_pattern"] = slides
    if config["model_type"] == "ministral3":
        settings["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        settings["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if architecture.startswith("qwen3vl"):
        settings |= {"rope.dimension_sections": [*rope["mrope_section"], 0]}
        settings["n_deepstack_layers"] = 1
    if config["model_type"] == "granitemoehybrid":
        sizes = "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"
        settings |= {f"ssm.{key}": 4 for key in sizes} | {"rope.scaling.finetuned": True}
        settings["attention.head_count_kv"] = [config["num_key_value_heads"]] * settings[
            "block_count"
        ]
        settings["expert_shared_feed_forward_length"] = config["shared_intermediate_size"]
    if architecture in ("gemma3", "olmo2"):
        settings["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if architecture in ("gemma3", "phi3", "gpt-oss", "olmo2"):
        settings["attention.sliding_window"] = config["sliding_window"] or 0
    if architecture == "gpt-oss":
        settings["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture == "lfm2moe":
        settings["expert_gating_func"] = int(gguf.ExpertGatingFuncType.SIGMOID)
    if architecture in ("lfm2", "lfm2moe"):  # whose FFN's width is not adjusted in these tests
        kv_heads, types = config["num_key_value_heads"], config["layer_types"]
        settings["attention.head_count_kv"] = [kv_heads * (kind != "conv") for kind in types]
    if architecture in DELTA_NETS:
        settings["ssm.inner_size"] = (
            config["linear_value_head_dim"] * settings["ssm.time_step_rank"]
        )
        recurrent = [kind == "linear_attention" for kind in config["layer_types"]]
        settings |= {"attention.recurrent_layers": recurrent, "full_attention_interval": 4}
    if architecture in DELTA_NETS[1:]:
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if architecture == "smollm3":
        settings["attention.rope_pattern"] = [bool(flag) for flag in config["no_rope_layers"]]
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if architecture in (*INTERLEAVED, *DELTA_NETS, "gptneox", "phi3"):
        settings["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    settings["rope.freq_base"] = float(rope["rope_theta"])
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = original
    if kind == "yarn":
        names = {name: name for name in ("beta_fast", "beta_slow", "truncate")}
        for ours, name in (names | {"attn_factor": "attention_factor"}).items():
            if name in rope:
                settings[f"rope.scaling.yarn_{ours}"] = rope[name]
    if kind == "longrope":
        growth = math.log(settings["context_length"] / original, original)
        settings["rope.scaling.attn_factor"] = math.sqrt(1 + growth)
        sides = ("short", "long")
        return settings, {f"rope_factors_{s}.weight": np.array(rope[f"{s}_factor"]) for s in sides}
    return settings, {}


def _gemma4_settings(config, settings):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    layers, shared = len(slides), config["num_kv_shared_layers"]
    full = next(iter(config["per_layer_config"].values()))
    rope = config["rope_parameters"]["full_attention"]
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: full["head_dim"], f"{key}_swa": config["head_dim"]}
    settings |= {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
    }
    if config["enable_moe_block"]:
        settings["expert_used_count"] = config["top_k_experts"]
    if config["use_double_wide_mlp"]:
        width = config["intermediate_size"]
        settings["feed_forward_length"] = [width] * (layers - shared) + [2 * width] * shared
    if "num_key_value_heads" in full:
        by_type = full["num_key_value_heads"], config["num_key_value_heads"]
        settings["attention.head_count_kv"] = [by_type[flag] for flag in slides]
    divisors = np.full(full["head_dim"] // 2, 1e30)
    divisors[: int(len(divisors) * rope["partial_rotary_factor"])] = 1
    return settings, {"rope_freqs.weight": divisors}


def _tensors(folder, config, architecture, settings):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, settings["block_count"])
    heads = settings["attention.head_count"]
    tensors, experts = {}, {}
    for name, stored in load_file(folder / "model.safetensors").items():
        if re.search(r"vision_tower|multi_modal_projector|visual\.", name):
            continue
        name, values = name.replace("language_model.", ""), stored.float().numpy()
        if "shared_mlp" in name:
            roles = ["gate", "up"] if "input" in name else ["down"]
            parts = zip(roles, np.split(values, len(roles)), strict=True)
            tensors |= {f"blk.{name.split('.')[2]}.ffn_{role}.weight": v for role, v in parts}
            continue
        if architecture == "qwen3vlmoe" and ".experts." in name:  # as [expert, input, output]
            roles = ["gate", "up"] if "gate_up" in name else ["down"]
            parts = zip(roles, np.split(values.swapaxes(1, 2), len(roles), axis=1), strict=True)
            tensors |= {f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight": v for role, v in parts}
            continue
        name = name.removeprefix("model.") if "feed_forward.experts" in name else name
        if expert := re.search(r"(?<=experts\.)(\d+)\.", name):
            experts.setdefault(re.sub(r"(?<=experts\.)\d+\.", "", name), {})[int(expert[1])] = (
                values
            )
            continue
        if architecture == "gemma4" and name.endswith("scale"):
            owner = "ffn_gate_inp" if name.endswith("router.scale") else "ffn_down_exps"
            tensors[f"blk.{name.split('.')[2]}.{owner}.scale"] = values
            continue
        if architecture == "gemma4" and not name.endswith(".weight"):
            name += ".weight"
        if name.endswith("input_linear.weight"):
            block = f"blk.{name.split('.')[2]}"
            gate, up = np.split(values, 2, axis=1)
            tensors |= {f"{block}.ffn_gate_exps.weight": gate, f"{block}.ffn_up_exps.weight": up}
            continue
        if "linear_attn" in name:
            tensors |= _delta_net(name, values, config)
            continue
        if architecture == "gpt-oss" and ".experts." in name:
            tensors |= _gpt_oss_experts(name, values)
            continue
        name += {"sinks": ".weight", "expert_bias": ".bias"}.get(name.rpartition(".")[2], "")
        if architecture in INTERLEAVED and re.search(r"[qk]_proj", name):
            count = heads if "q_proj" in name else np.max(settings["attention.head_count_kv"])
            halves = values.reshape(count, 2, len(values) // count // 2, -1)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        elif "query_key_value" in name:
            thirds = values.reshape(heads, 3, len(values) // heads // 3, -1)
            values = thirds.swapaxes(0, 1).reshape(values.shape)
        elif re.search(r"\.c_(attn|proj|fc)\.weight", name):
            values = values.T
        elif "conv.conv" in name:
            values = values.squeeze(1)
        elif architecture in ("gemma3", *DELTA_NETS) and name.endswith("norm.weight"):
            values = values + 1
        tensors[name] = values
    tensors |= {name: np.stack([e[n] for n in range(len(e))]) for name, e in experts.items()}
    return {
        name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias")): values
        for name, values in tensors.items()
    }


def _delta_net(name, values, config):
    """Qwen3-Next's fused input is taken apart. Qwen3.5's value heads are dealt out: first one of
    each key head, then another of each."""
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_dim, block = config["linear_key_head_dim"], f"blk.{name.split('.')[2]}"
    if "in_proj_qkvz" in name:
        by_head = values.reshape(key_heads, -1, values.shape[1])
        cuts = [key_dim, 2 * key_dim, by_head.shape[1] // 2 + key_dim]
        *qkv, z = (np.concatenate(part) for part in np.split(by_head, cuts, axis=1))
        return {f"{block}.attn_qkv.weight": np.concatenate(qkv), f"{block}.attn_gate.weight": z}
    values = values.squeeze(1) if "conv1d" in name else values
    values = -np.exp(values) if "A_log" in name else values
    if config["model_type"] != "qwen3_next" and not name.endswith(".norm.weight"):
        rows = values.T if "out_proj" in name else values
        kept = 2 * key_heads * key_dim if re.search("in_proj_qkv|conv1d", name) else 0
        heads = rows[kept:].reshape(key_heads, value_heads // key_heads, -1)
        rows[kept:] = heads.swapaxes(0, 1).reshape(rows[kept:].shape)
    return {name.replace("dt_bias", "dt_proj.bias"): values}


def _gpt_oss_experts(name, values):
    """Its matrices are [expert, input, output], and the outputs of gate and up take turns."""
    block, kind = f"blk.{name.split('.')[2]}", "bias" if name.endswith("bias") else "weight"
    values = values if kind == "bias" else values.swapaxes(1, 2)
    parts = {"down": values} if "down" in name else {"gate": values[:, ::2], "up": values[:, 1::2]}
    return {f"{block}.ffn_{role}_exps.{kind}": part for role, part in parts.items()}


def _add_tokenizer(writer, folder, pre):
    """A byte-level BPE."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(known, gguf.TokenType.NORMAL)
    for number, added in tokenizer.added_tokens_decoder.items():
        kinds[number] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([known.get(n, f"[PAD{n}]") for n in range(size)])
    writer.add_token_types([kinds.get(n, gguf.TokenType.UNUSED) for n in range(size)])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
