"""Each family's GGUF form. transformers, llama.cpp and our engine must agree on the logits."""

import copy
import functools
import re

import gguf
import numpy as np
import pytest
import torch
import transformers

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.formats.gguf.model import quants_from_header
from cflow.formats.gguf.shards import open_shards
from cflow.formats.gguf.spec import gguf_forms, spec_from_header
from cflow.measure.peers.llama_cpp import Llama, quantise_file
from gguf_converter import ARCHITECTURES, convert, llama_cpp

IDS = np.random.default_rng(0).integers(90, size=40).tolist()
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 90,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
THETA = {"rope_theta": 500.0}
GROUPED = {"num_key_value_heads": 2, "rope_parameters": THETA}
MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2}
GRANITE = GROUPED | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.7,
}
LINEAR = {"rope_type": "linear", "factor": 3.0} | THETA
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = THETA | {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [9.0] * 4,
}
GEMMA = GROUPED | {
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 9,
    "rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 70.0}},
}
DELTA_NET = GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MROPE = {"rope_parameters": THETA | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
SHARED = MIXTURE | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
# A name -> the model_type, and its config.
MODELS = {
    "llama": ("llama", GROUPED),
    "biases": ("llama", GROUPED | {"head_dim": 24, "attention_bias": True, "mlp_bias": True}),
    "linear": ("qwen2", GROUPED | {"rope_parameters": LINEAR, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 32}),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 5}),
    "olmoe": ("olmoe", MIXTURE | {"rope_parameters": THETA}),
    "qwen3_moe": (
        "qwen3_moe",
        GROUPED | MIXTURE | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "qwen3_next": ("qwen3_next", DELTA_NET | SHARED),
    "qwen3_5": ("qwen3_5_text", DELTA_NET | MROPE | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | MROPE | SHARED),
    "pythia": ("gpt_neox", {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}}),
    "sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 5, "tie_word_embeddings": True}),
    "yarn": (
        "qwen3",
        GROUPED | {"rope_parameters": YARN, "head_dim": 16, "max_position_embeddings": 2048},
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", GROUPED),
    "longrope": (
        "phi3",
        GROUPED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 512},
    ),
    "smollm3": ("smollm3", GROUPED | {"num_hidden_layers": 5}),
    "gpt2": ("gpt2", {"n_inner": 96, "n_positions": 256}),
    "lfm2": (
        "lfm2",
        GROUPED
        | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        GROUPED
        | MIXTURE
        | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
        | {"num_dense_layers": 1, "moe_intermediate_size": 32},
    ),
    "gpt_oss": (
        "gpt_oss",
        GROUPED
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 32, "sliding_window": 9}
        | {"rope_parameters": YARN | {"truncate": True}, "max_position_embeddings": 2048},
    ),
}
# llama.cpp ignores these settings, though the converter records them.
NOT_IN_LLAMA_CPP = {
    "window": ("phi3", GROUPED | {"sliding_window": 9}),
    "nope": ("smollm3", GROUPED | {"no_rope_layers": [0, 1]}),
    "betas": (
        "llama",
        GROUPED
        | {
            "max_position_embeddings": 2048,
            "rope_parameters": YARN
            | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.3},
        },
    ),
}
# The K-quants need rows of 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256}
TO_QUANTISE = {
    f"wide_{name}": (MODELS[name][0], MODELS[name][1] | WIDE) for name in ("granitemoe", "phi3")
}
IN_A_FILE_OF_THEIR_OWN = {"gemma4", "olmo2", "mistral3", "qwen3vl", "qwen3vlmoe"}
# llama.cpp looks GELU up in a table of float16, and always takes the form with tanh.
GELU = ("gpt_neox", "gpt2", "gemma3_text")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a name to a random model's folder, and the logits that transformers gives."""

    @functools.cache
    def save(name):
        family, settings = (MODELS | NOT_IN_LLAMA_CPP | TO_QUANTISE)[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SHAPE | settings))
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
        for key, weight in model.named_parameters():  # large enough for any slip to show
            weight.normal_(float(bool(re.search(r"(norm|ln_.)\.weight", key))), 0.2)
        for key, buffer in model.named_buffers():
            if key.endswith("expert_bias"):
                buffer.normal_(0, 0.2)
        folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return folder, model(torch.tensor([IDS])).logits[0].numpy()

    return save


def logits_of(path, **changes):
    with cflow.Engine(cflow.load(path, **changes), context=len(IDS), threads=1) as engine:
        return engine.logits(IDS)


def assert_llama_cpp_gives(expected, path, name):
    llama_cpp()
    peer = Llama(Llama.load(str(path)), 256, 1, flash=False, f32_cache=True)
    peer.feed([IDS], 0)
    tolerance = 0.02 if MODELS[name][0] in GELU else 0.002
    np.testing.assert_allclose(peer.logits(), expected[-1], atol=tolerance, rtol=0)


def test_every_architecture_is_tested():
    tested = {ARCHITECTURES.get(family, family) for family, _ in MODELS.values()}
    assert tested | IN_A_FILE_OF_THEIR_OWN == set(gguf_forms())


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_file_gives_the_same_logits_everywhere(tmp_path, saved, name):
    folder, expected = saved(name)
    path = convert(folder, tmp_path / "model.gguf")
    np.testing.assert_allclose(logits_of(path), expected, atol=0.002, rtol=0)
    assert_llama_cpp_gives(expected, path, name)


@pytest.mark.parametrize("name", NOT_IN_LLAMA_CPP)
def test_what_only_transformers_can_judge(tmp_path, saved, name):
    folder, expected = saved(name)
    logits = logits_of(convert(folder, tmp_path / "model.gguf"))
    np.testing.assert_allclose(logits, expected, atol=0.002, rtol=0)


def test_longrope_ends_at_the_original_context(tmp_path, saved):
    assert cflow.load_spec(convert(saved("longrope")[0], tmp_path / "a.gguf")).max_context == 512


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_an_exported_file_gives_the_same_logits_everywhere(tmp_path, saved, name):
    folder, expected = saved(name)
    export_gguf(cflow.load(folder), tmp_path / "model.gguf")
    np.testing.assert_allclose(logits_of(tmp_path / "model.gguf"), expected, atol=0.002, rtol=0)
    assert_llama_cpp_gives(expected, tmp_path / "model.gguf", name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("granitemoe", {"expert_delay": 1, "top_k": 3}), ("pythia", {"dense_delay": 2})],
)
def test_the_knobs_act_as_they_do_on_the_folder(tmp_path, saved, name, changes):
    folder, unchanged = saved(name)
    logits = logits_of(convert(folder, tmp_path / "model.gguf"), **changes)
    np.testing.assert_allclose(logits, logits_of(folder, **changes), atol=0.002, rtol=0)
    assert np.abs(logits - unchanged).max() > 0.05


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"window": 8}, "llama, differs in window"),
        ({"activation": "reglu"}, "llama, differs in activation"),
        ({"dense_delay": 2}, "this wiring"),
        ({"experts": 4, "expert_width": 32, "top_k": 2}, "these blocks"),
    ],
)
def test_export_names_what_llama_cpp_lacks(tmp_path, saved, changes, cause):
    model = cflow.random_model(cflow.load_spec(saved("llama")[0]).replace(**changes))
    with pytest.raises(cflow.CflowError, match=f"cannot express.*{cause}"):
        export_gguf(model, tmp_path / "model.gguf")


def contents(path):
    return {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q5_K_M"])
def test_llama_cpps_own_mix_is_exported_again_byte_for_byte(tmp_path, saved, mix):
    """So `bench` gives llama.cpp the very weights of the file that was loaded."""
    llama_cpp()
    path = tmp_path / "mixed.gguf"
    quantise_file(convert(saved("wide_granitemoe")[0], tmp_path / "float.gguf"), path, mix)
    export_gguf(cflow.load(path), tmp_path / "again.gguf")
    assert contents(tmp_path / "again.gguf") == contents(path)


def test_quantised_tensors_that_are_fused_are_cut_in_the_right_places(tmp_path, saved):
    llama_cpp()
    path = tmp_path / "mixed.gguf"
    quantise_file(convert(saved("wide_phi3")[0], tmp_path / "float.gguf"), path, "Q4_K_M")
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    model = cflow.load(path)
    for name, block, roles in (
        ("attn_qkv", "attention", ("query", "key", "value")),
        ("ffn_up", "dense", ("gate", "up")),
    ):
        parts = [model.spec.graph.tensors[f"{block}.1.{role}"] for role in roles]
        values = np.concatenate([model.weights.source.floats(part) for part in parts])
        np.testing.assert_array_equal(values, stored[f"blk.1.{name}.weight"])


def fuse_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)


def test_a_llama_may_have_its_queries_keys_and_values_fused(tmp_path, saved):
    folder, expected = saved("biases")
    path = convert(folder, tmp_path / "model.gguf", change=fuse_qkv)
    np.testing.assert_allclose(logits_of(path), expected, atol=0.002, rtol=0)


@pytest.mark.parametrize(
    ("extra", "shape"),
    [
        ("output.bias", 90),
        ("blk.1.attn_q.bias", 64),
        ("blk.1.ffn_down.bias", 64),
        ("blk.0.attn_q_norm.weight", 16),
        ("blk.2.attn_norm.weight", 64),
        ("rope_freqs.weight", 3),
        ("rope_factors_long.weight", 8),
    ],
)
def test_a_tensor_that_is_left_over_is_refused(tmp_path, saved, extra, shape):
    path = convert(
        saved("llama")[0],
        tmp_path / "model.gguf",
        change=lambda t: t.update({extra: np.ones(shape)}),
    )
    with pytest.raises(cflow.CflowError, match=re.escape(extra)):
        cflow.load(path)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("llama", "token_embd.weight"),
        ("biases", "blk.0.attn_q.bias"),
        ("biases", "blk.1.ffn_up.bias"),
        ("pythia", "output.weight"),
        ("pythia", "blk.0.attn_qkv.weight"),
        ("olmoe", "output.weight"),
    ],
)
def test_a_missing_tensor_is_refused(tmp_path, saved, name, lost):
    path = convert(saved(name)[0], tmp_path / "model.gguf", change=lambda t: t.pop(lost))
    with pytest.raises(cflow.CflowError, match=f"'{lost}' is missing"):
        cflow.load(path)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention.causal": False}, "attention.causal"),
        ({"final_logit_softcapping": 30.0}, "softcapping"),
        ({"attention.value_length": 8}, "different widths"),
        ({"attention.head_count_kv": [2, 4]}, "differ in attention.head_count_kv"),
        ({"rope.dimension_count": 8}, "Partial RoPE"),
        ({"rope.scaling.type": "novel"}, "'novel' is not implemented"),
        ({"attention.sliding_window": 8}, "sets llama.attention.sliding_window, which"),
        ({"novelty": 0.5, "switched_off": 0}, "sets llama.novelty, which"),
        ({"expert_weights_scale": 2.5}, "expert_weights_scale"),
        ({"block_count": 1}, "no use for: blk.1"),
    ],
)
def test_other_maths_is_refused(tmp_path, saved, keys, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load(convert(saved("llama")[0], tmp_path / "model.gguf", keys=keys))


def test_settings_that_change_nothing_are_accepted(tmp_path, saved):
    folder, expected = saved("mixtral")
    keys = {"switched_off": 0, "expert_group_count": 1, "expert_weights_scale": 1.0}
    logits = logits_of(convert(folder, tmp_path / "model.gguf", keys=keys))
    np.testing.assert_allclose(logits, expected, atol=0.002, rtol=0)


@pytest.mark.parametrize(("name", "renormalise"), [("olmoe", True), ("qwen3_moe", False)])
def test_a_file_may_say_whether_to_renormalise(tmp_path, saved, name, renormalise):
    folder, keys = saved(name)[0], {"expert_weights_norm": renormalise}
    logits = logits_of(convert(folder, tmp_path / "model.gguf", keys=keys))
    expected = logits_of(folder, renormalise=renormalise)
    np.testing.assert_allclose(logits, expected, atol=0.002, rtol=0)


@pytest.mark.parametrize(
    ("name", "positions"), [("qwen3", 32768), ("gpt2", 256), ("longrope", 512)]
)
def test_the_trained_context_is_read_and_exported(tmp_path, saved, name, positions):
    model = cflow.load(convert(saved(name)[0], tmp_path / "model.gguf"))
    export_gguf(model, tmp_path / "again.gguf")
    for spec in (model.spec, cflow.load_spec(tmp_path / "again.gguf")):
        assert spec.context_within(10**6) == positions


def test_yarn_stretches_the_trained_context(tmp_path, saved):
    path = convert(saved("yarn")[0], tmp_path / "model.gguf", keys={"context_length": 512})
    assert cflow.load_spec(path).trained_context == 2048


@pytest.fixture
def shards(tmp_path, saved):
    convert(saved("granitemoe")[0], tmp_path / "my model.gguf", split_max_tensors=8)
    found = sorted(tmp_path.glob("*.gguf"))
    assert [path.name for path in found] == [f"my model-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    return found


def test_any_shard_opens_the_whole_model(saved, shards):
    for shard in shards:
        np.testing.assert_allclose(logits_of(shard), saved("granitemoe")[1], atol=0.002, rtol=0)
    assert cflow.load(shards[2]).spec.name == "my model"


def test_shards_that_llama_cpp_wrote(tmp_path, shards):
    llama_cpp()
    quantise_file(shards[0], tmp_path / "split", "Q8_0", keep_split=True)
    quantise_file(shards[0], tmp_path / "whole.gguf", "Q8_0")
    split = tmp_path / "split-00002-of-00003.gguf"
    np.testing.assert_array_equal(logits_of(split), logits_of(tmp_path / "whole.gguf"))
    _, header = open_shards(split)
    assert set(quants_from_header(header, spec_from_header(header, "x")).values()) == {"q8_0"}


def test_shards_that_are_missing_swapped_or_renamed(tmp_path, shards):
    second, third = shards[1].read_bytes(), shards[2].read_bytes()
    shards[2].write_bytes(third[:-100])
    with pytest.raises(cflow.CflowError, match=r"00003-of-00003\.gguf.*truncated"):
        cflow.load(shards[0])
    shards[2].write_bytes(second)
    with pytest.raises(cflow.CflowError, match=r"00003-of-00003\.gguf says that it is shard 2"):
        cflow.load(shards[0])
    shards[1].unlink()
    with pytest.raises(cflow.CflowError, match=r"lacks my model-00002-of-00003\.gguf"):
        cflow.load(shards[0])
    with pytest.raises(cflow.CflowError, match="shard 1 of 3, but its name does not"):
        cflow.load(shards[0].rename(tmp_path / "renamed.gguf"))
