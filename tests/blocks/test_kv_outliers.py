"""The 8-bit KV cache stays accurate when a few dimensions of its keys or values are very large."""

import numpy as np
import pytest
import torch
import transformers

import cflow
from cflow.measure.peers.llama_cpp import Llama
from gguf_converter import convert, llama_cpp

IDS = np.random.default_rng(0).integers(200, size=192).tolist()
SLOW_PAIRS, ANY_PAIRS = [61, 63, 125, 127], [5, 40, 69, 104]  # RoPE turns i with i + 64


def key_bias(model, attention):
    attention.k_proj.bias[SLOW_PAIRS] = torch.tensor([300.0, -120.0, 80.0, 200.0])


def turning_key_bias(model, attention):
    attention.k_proj.bias[ANY_PAIRS] = 60
    attention.q_proj.weight[ANY_PAIRS] /= 60


def key_gains(model, attention):
    attention.k_norm.weight[ANY_PAIRS] = 50
    attention.q_norm.weight[ANY_PAIRS] = 1 / 50


def key_weights(model, attention):
    attention.k_proj.weight[ANY_PAIRS] *= 50
    attention.q_proj.weight[ANY_PAIRS] /= 50


def constant_input(model, attention):
    """Weights turn an input that all tokens share into what is nearly a bias."""
    model.model.embed_tokens.weight[:, 0] = 0.3
    attention.k_proj.weight[SLOW_PAIRS, 0] = 60
    attention.q_proj.weight[SLOW_PAIRS] /= 50


def value_weights(model, attention):
    attention.v_proj.weight[ANY_PAIRS] *= 50
    attention.o_proj.weight[:, ANY_PAIRS] /= 50


def none(model, attention):
    pass


IN_KEYS = [none, key_bias, turning_key_bias, key_gains, key_weights, constant_input]
OUTLIERS = [*IN_KEYS, value_weights]


def saved_with(add_outliers, folder):
    """Returns the logits that transformers gives."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3" if add_outliers is key_gains else "qwen2",
        vocab_size=200,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=128,
        initializer_range=0.1,
        rope_parameters={"rope_theta": 1e6},
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        add_outliers(model, model.model.layers[0].self_attn)
        model.save_pretrained(folder)
        return model(torch.tensor([IDS])).logits[0]


def mean_kl(expected, logits):
    p, q = (torch.as_tensor(x).double().log_softmax(-1) for x in (expected, logits))
    return float((p.exp() * (p - q)).sum(-1).mean())


def our_logits(folder):
    with cflow.Engine(cflow.load(folder, quant="f32"), kv_cache="int8", threads=1) as engine:
        return engine.logits(IDS)


def llama_cpps_logits(path):
    """With its cache in Q8_0, which needs flash attention."""
    api = llama_cpp()
    peer = Llama(Llama.load(str(path)), 256, 1, flash=True, f32_cache=False)
    settings = api.llama_context_default_params()
    settings.n_ctx, settings.flash_attn_type, settings.n_threads = 256, 1, 1
    settings.type_k = settings.type_v = api.GGML_TYPE_Q8_0
    model = api.llama_get_model(peer.context)
    api.llama_free(peer.context)
    peer.context, logits = api.llama_init_from_model(model, settings), []
    for position, token in enumerate(IDS):
        peer.feed([[token]], position)
        logits.append(peer.logits())
    api.llama_free(peer.context)
    return np.stack(logits)


@pytest.mark.parametrize("add_outliers", OUTLIERS)
def test_outliers_cost_little(tmp_path, add_outliers):
    expected = saved_with(add_outliers, tmp_path)
    assert mean_kl(expected, our_logits(tmp_path)) < 0.005


def kl_over_llama_cpps(add_outliers, folder):
    expected = saved_with(add_outliers, folder)
    ours = mean_kl(expected, our_logits(folder))
    return ours / mean_kl(expected, llama_cpps_logits(convert(folder, folder / "model.gguf")))


@pytest.mark.parametrize("add_outliers", IN_KEYS)
def test_keys_are_as_accurate_as_in_llama_cpps_8_bit_cache(tmp_path, add_outliers):
    assert kl_over_llama_cpps(add_outliers, tmp_path) <= 1


def test_values_lose_to_llama_cpp_only_what_its_extra_scales_gain(tmp_path):
    """It has a scale for every 32 dimensions. The largest of 128 normal numbers is 1.17 times the
    largest of 32, and the KL grows as the square of the step between codes."""
    assert kl_over_llama_cpps(value_weights, tmp_path) <= 1.17**2
