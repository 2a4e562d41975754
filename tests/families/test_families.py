"""The families that differ most from Llama, and the settings that are easy to misread."""

import json
import warnings

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cflow
from cflow.measure.peers.rivals import rounding_of
from cflow.plan.planner import make_plan
from cflow.runtime.options import options_for
from cflow.training.module import GraphModule
from cflow.training.transformers_peer import load_rounded
from family_checks import assert_close, torch_logits

IDS = np.random.default_rng(0).integers(90, size=80).tolist()  # past every window, and a chunk
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 90,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SLIDING, FULL = "sliding_attention", "full_attention"
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.7,
}
GEMMA = {  # as the published configs spell it
    "head_dim": 24,
    "query_pre_attn_scalar": 7,
    "sliding_window": 11,
    "sliding_window_pattern": 2,
    "rope_theta": 900.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 80,
    "max_position_embeddings": 640,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
        "long_factor": [2.0, 4.0, 8.0, 16.0, 32.0, 64.0],
    },
}
GPT2 = {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 80, "vocab_size": 90}
NEW = {
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3},
    "gemma3_text": GEMMA,
    "phi3": LONGROPE | {"sliding_window": 11},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 11},
    "gpt2": {},
}
WINDOW = {"use_sliding_window": True, "sliding_window": 11}
VARIANTS = [
    ("gemma3_text", GEMMA | {"layer_types": [FULL, SLIDING, SLIDING], "rope_scaling": YARN}),
    ("gemma3_text", GEMMA | {"layer_types": [FULL] * 3, "attention_bias": True}),
    ("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
    ("llama", {"sliding_window": 5, "use_sliding_window": False, "rope_interleaved": False}),
    ("llama", {"layer_types": [FULL] * 3, "trained_by": "me", "pretraining_tp": 2}),
    ("gpt_neox", {"rotary_pct": 0.0, "num_key_value_heads": 4}),
    ("smollm3", {"no_rope_layers": [0, 1, 0]}),
    ("gpt2", {"scale_attn_weights": False, "n_inner": 40, "tie_word_embeddings": False}),
    ("mistral", {"head_dim": 16, "sliding_window": 11, "layer_types": [SLIDING, FULL, SLIDING]}),
    ("qwen2", WINDOW | {"max_window_layers": 1}),
    ("qwen3", WINDOW | {"head_dim": 16, "layer_types": [SLIDING, FULL, FULL]}),
    ("qwen2", {"rope_theta": 100.0, "rope_scaling": YARN}),
    ("llama", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 0.1}}),
    ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("llama", {"rope_scaling": YARN | {"attention_factor": 0.7}}),
    ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 600}),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 80}),
]


def write_config(folder, family, settings):
    shape = GPT2 if family == "gpt2" else SHAPE
    (folder / "config.json").write_text(json.dumps({"model_type": family} | shape | settings))


def write_model(folder, family, settings):
    """transformers' logits for a random model. Its config.json has only the keys given here, so
    each reader has to supply the defaults."""
    write_config(folder, family, settings)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():  # large enough for any slip to show
        weight.normal_(float(weight.dim() == 1 and name.endswith("weight")), 0.2)
    model.save_pretrained(folder)
    (folder / "config.json").rename(folder / "saved_config.json")
    write_config(folder, family, settings)
    return model(torch.tensor([IDS])).logits[0].numpy()


def engine_logits(model, ids=IDS, **options):
    with cflow.Engine(model, context=len(ids), **options) as engine:
        return engine.logits(ids)


def assert_both_spellings_match(folder, expected):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(engine_logits(cflow.load(folder)), expected)
        (folder / "saved_config.json").replace(folder / "config.json")
        assert_close(engine_logits(cflow.load(folder)), expected)


@pytest.fixture(scope="module", params=NEW)
def imported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    expected = write_model(folder, request.param, NEW[request.param])
    return cflow.load(folder), folder, expected


def test_the_engine_and_the_torch_module_match_transformers(imported):
    model, folder, expected = imported
    assert_close(torch_logits(model, IDS), expected)
    assert_both_spellings_match(folder, expected)


def test_the_knobs_survive_a_file_and_act_alike_in_the_engine_and_torch(imported, tmp_path):
    model, _, expected = imported
    knobs = {"expert_delay": 2, "top_k": 2} if model.spec.experts else {"dense_delay": 1}
    late = model.replace(**knobs)
    logits = engine_logits(late)
    assert np.abs(logits - expected).max() > 0.1
    assert_close(logits, torch_logits(late, IDS))
    for name in ("model.cflow", "checkpoint.safetensors"):
        cflow.save(model, tmp_path / name)
        again = cflow.load(tmp_path / name, **knobs)
        assert again.spec == late.spec
        np.testing.assert_array_equal(engine_logits(again), logits)


@pytest.mark.slow
def test_rounded_weights_give_the_same_logits_under_any_options(imported):
    model = imported[0].replace(quant="q8_0")
    logits = engine_logits(model, threads=1)
    assert np.corrcoef(logits.ravel(), imported[2].ravel())[0, 1] > 0.98
    for options in ({"threads": 2, "tile": (16, 32)}, {"storage": "disk", "stream": "all"}):
        np.testing.assert_array_equal(engine_logits(model, **options), logits)


def test_only_a_spec_that_uses_a_new_field_stores_it():
    old = cflow.load_spec("standard")
    assert "scale" not in old.identity()["graph"]["nodes"][0]
    assert list(old.identity()["spec"])[-1] == "scan_state"
    assert old.replace(residual_scale=0.5).identity()["spec"]["residual_scale"] == 0.5


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_a_variant_matches_transformers(tmp_path, family, settings):
    assert_both_spellings_match(tmp_path, write_model(tmp_path, family, settings))


def test_the_text_half_of_a_gemma_that_sees_images(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    settings = {"text_config": SHAPE | GEMMA, "vision_config": vision, "mm_tokens_per_image": 4}
    assert_both_spellings_match(tmp_path, write_model(tmp_path, "gemma3", settings))


def test_a_theta_of_null_is_the_familys_default(tmp_path):
    write_config(tmp_path, "smollm3", {"rope_theta": None})
    theta = transformers.SmolLM3Config().rope_parameters["rope_theta"]
    assert cflow.load_spec(tmp_path).rope_theta == theta


def test_a_rope_scaling_that_is_added_to_rope_parameters_keeps_their_theta(tmp_path):
    expected = write_model(tmp_path, "llama", {"rope_parameters": YARN | {"rope_theta": 50.0}})
    plain = {"rope_type": "default", "rope_theta": 50.0}
    write_config(tmp_path, "llama", {"rope_parameters": plain, "rope_scaling": YARN})
    assert_close(engine_logits(cflow.load(tmp_path)), expected)


@pytest.mark.parametrize(
    ("family", "settings", "positions"),
    [
        ("llama", {}, None),
        ("llama", {"max_position_embeddings": 100}, 100),
        ("qwen2", {"max_position_embeddings": 80, "rope_scaling": YARN}, 256),
        ("gemma3_text", GEMMA | {"max_position_embeddings": 800}, 800),
        ("phi3", LONGROPE, 640),
        ("gpt2", {}, 80),
    ],
)
def test_the_trained_context(tmp_path, family, settings, positions):
    write_config(tmp_path, family, settings)
    assert cflow.load_spec(tmp_path).trained_context == positions


@pytest.mark.slow
def test_the_peer_rounds_the_same_matrices_as_the_engine(imported):
    model, folder, _ = imported
    expected = load_rounded(folder, "q8_0")(torch.tensor([IDS])).logits[0].numpy()
    assert_close(torch_logits(model.replace(quant="q8_0"), IDS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("quant", [None, "q4_k"])
def test_the_peer_follows_a_head_quant_and_the_stand_in_of_narrow_rows(imported, quant):
    model, folder, _ = imported
    model = model.replace(quant=quant, head_quant="q8_0")
    expected = load_rounded(folder, **rounding_of(model))(torch.tensor([IDS])).logits[0].numpy()
    assert_close(torch_logits(model, IDS), expected)


def test_factors_of_a_sum_too_long_for_one_task():
    def wiring(net):
        x = net.embedding()
        terms = [x, net.attention(x), *(net.dense(x) for _ in range(3))]
        return net.head(net.sum(*terms, factors=(0.5, -2.0, 3.0, 4.0, -5.0), scale=0.7))

    spec = cflow.ModelSpec(
        width=64, layers=1, vocab_size=90, heads=4, dense_width=32, wiring=wiring
    )
    model = cflow.random_model(spec, quant="f32")
    assert_close(engine_logits(model), torch_logits(model, IDS))


def test_granites_scalars_add_no_task_to_a_layer(tmp_path):
    write_config(tmp_path, "granitemoe", NEW["granitemoe"])
    spec = cflow.load_spec(tmp_path)
    plain = spec.replace(residual_scale=1.0, logit_scale=1.0, score_scale=None)
    model = cflow.random_model(spec)
    plans = [make_plan(each.graph, model.layout(), options_for(model)) for each in (spec, plain)]
    assert len(plans[0].tasks) == len(plans[1].tasks)


@pytest.mark.parametrize("family", ["gpt2", "phi3"])
def test_a_context_limit_is_the_default_and_cannot_be_passed(tmp_path, family):
    write_config(tmp_path, family, NEW[family])
    model = cflow.random_model(cflow.load_spec(tmp_path), quant="f32")
    with cflow.Engine(model) as engine:
        assert engine.options.context == 80
    with pytest.raises(cflow.CflowError, match="at most 80 positions"):
        cflow.Engine(model, context=81)
    with pytest.raises(cflow.CflowError, match="at most 80 positions"):
        GraphModule(model.spec.graph)(torch.zeros((1, 81), dtype=torch.long))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral' is not implemented"),
        ({"rope_scaling": {"factor": 8.0}}, "no type of scaling"),
        ({"rope_scaling": YARN | {"attn_factor": 0.9}}, "attn_factor"),
        ({"rope_scaling": YARN, "rope_parameters": YARN | {"factor": 2.0}}, "disagree on factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {FULL: {"rope_theta": 5.0}}}, "each type of layer"),
        ({"sliding_window": 8}, "sliding_window = 8 is not implemented for llama"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.LoopedLlama"}}, "code of its own"),
    ],
)
def test_maths_that_cannot_be_run_is_refused_but_can_be_sized(tmp_path, settings, cause):
    write_config(tmp_path, "llama", settings)
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load(tmp_path)
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load_spec(tmp_path)
    assert cause in str(cflow.fit(tmp_path / "config.json", machine="xeon-e5-2650"))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"is_causal": False}, "causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("mistral", {"layer_types": [FULL]}, "every layer"),
        ("qwen3", {"layer_types": [FULL, FULL, "linear_attention"]}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1]}, "every layer"),
        ("granite", {"logits_scaling": 0}, "config"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "two RoPEs"),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 8.0}, "clip_qkv"),
        ("mixtral", {"norm_topk_prob": False}, "always renormalises"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path, family, settings, cause):
    write_config(tmp_path, family, settings)
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load_spec(tmp_path)


def test_a_missing_head_is_refused(tmp_path):
    write_model(tmp_path, "llama", {"tie_word_embeddings": False})
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: value.clone() for name, value in tensors.items() if name != "lm_head.weight"}
    del tensors
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(cflow.CflowError, match="no output head"):
        cflow.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"attention_bias": False}, "k_proj.bias"), ({"num_hidden_layers": 2}, "layers.2.")],
)
def test_weights_that_are_left_over_are_refused(tmp_path, settings, named):
    write_model(tmp_path, "llama", {"attention_bias": True})
    write_config(tmp_path, "llama", {"attention_bias": True} | settings)
    with pytest.raises(cflow.CflowError, match=f"no place for: .*{named}"):
        cflow.load(tmp_path)
