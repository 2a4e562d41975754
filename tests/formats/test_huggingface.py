"""Every family against transformers, and folders that are broken in the usual ways."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cflow

IDS = np.random.default_rng(0).integers(90, size=80).tolist()
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2}
FAMILIES = [
    ("llama", {"head_dim": 24, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    ("mistral", {"sliding_window": 11}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("qwen3", {"head_dim": 32}),
    ("gpt_neox", {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}}),
    ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_new"}),
    ("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 2}),
    *(
        ("qwen3_moe", MIXTURE | {"moe_intermediate_size": 40, "norm_topk_prob": flag})
        for flag in (True, False)
    ),
    *(("olmoe", MIXTURE | {"norm_topk_prob": flag, "eos_token_id": 2}) for flag in (True, False)),
]


def small_model(family, **settings):
    shape = {
        "hidden_size": 64,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 90,
    }
    shape |= {"rope_parameters": {"rope_theta": 500.0}} | (
        {} if family == "gpt_neox" else {"num_key_value_heads": 2}
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **json.loads(json.dumps(shape | settings)))
    )
    for name, weight in model.requires_grad_(
        False
    ).named_parameters():  # large enough for any slip to show
        weight.normal_(float("norm.weight" in name), 0.2)
    return model.eval()


def assert_matches(folder, model):
    with cflow.Engine(cflow.load(folder), context=len(IDS)) as engine:
        np.testing.assert_allclose(
            engine.logits(IDS), model(torch.tensor([IDS])).logits[0], atol=0.002, rtol=0
        )


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    change(config)
    (folder / "config.json").write_bytes(
        b"\xef\xbb\xbf" + json.dumps(config, indent=1).replace("\n", "\r\n").encode()
    )


def old_spelling(config):
    rope = config.pop("rope_parameters")
    if config["model_type"] == "gpt_neox":
        config.pop("partial_rotary_factor", None)
        config |= {
            "rotary_emb_base": rope["rope_theta"],
            "rotary_pct": rope["partial_rotary_factor"],
        }
    else:
        config |= {
            "rope_theta": rope.pop("rope_theta"),
            "rope_scaling": None if rope["rope_type"] == "default" else rope,
        }


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
def test_family_matches_transformers(tmp_path, family, settings):
    model, folder = small_model(family, **settings), tmp_path / "modèle à moi"
    model.save_pretrained(folder)
    assert_matches(folder, model)
    edit_config(folder, old_spelling)
    assert_matches(folder, model)
    assert cflow.load_spec(folder / "config.json").parameters == model.num_parameters()


@pytest.mark.parametrize(("dtype", "quant"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_half_precision_shards(tmp_path, dtype, quant):
    model = small_model("mixtral", num_local_experts=4, num_experts_per_tok=2)
    for weight in model.parameters():
        weight.copy_(weight.to(dtype))
    copy.deepcopy(model).to(dtype).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    loaded, answer = cflow.load(tmp_path), cflow.fit(tmp_path, machine="xeon-e5-2650")
    assert loaded.quant == answer.quant == quant
    assert loaded.layout().size_bytes == answer.weight_bytes
    assert_matches(tmp_path, model)


def test_experts_fused_in_one_tensor(tmp_path):
    model = small_model("qwen3_moe", **MIXTURE, moe_intermediate_size=40)
    model.config.save_pretrained(tmp_path)
    assert any(name.endswith("experts.gate_up_proj") for name in model.state_dict())
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_matches(tmp_path, model)


def test_a_stored_head_wins_over_the_tied_flag(tmp_path):
    model = small_model("llama", tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=True))
    assert_matches(tmp_path, model)


def test_a_config_alone_describes_a_huge_model(tmp_path):
    config = {
        "model_type": "qwen3_moe",
        "hidden_size": 4096,
        "num_hidden_layers": 94,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
        "vocab_size": 151936,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = cflow.load_spec(tmp_path)
    assert round(spec.parameters / 1e9) == 235
    assert 11e9 < cflow.traffic(spec).streamed_bytes < 13e9
    with pytest.raises(cflow.CflowError, match="load_spec"):
        cflow.load(tmp_path)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    small_model("llama").save_pretrained(folder, max_shard_size="100KB")
    return folder


def first_shard(folder):
    return min(folder.glob("model-*"))


def without_a_tensor(folder):
    tensors = load_file(first_shard(folder))
    save_file(
        {
            name: value.clone()
            for name, value in tensors.items()
            if "embed" not in name and "q_proj" not in name
        },
        first_shard(folder),
    )


def config_with(**changes):
    return lambda folder: edit_config(folder, lambda config: config.update(changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: first_shard(folder).unlink(), "shard .* is missing"),
        (
            lambda folder: first_shard(folder).write_bytes(first_shard(folder).read_bytes()[:-9]),
            "truncated",
        ),
        (lambda folder: first_shard(folder).write_bytes(b"\xff" * 99), "corrupt"),
        (
            lambda folder: first_shard(folder).write_text(
                "version https://git-lfs.github.com/spec/v1\noid sha256:0"
            ),
            "LFS pointer",
        ),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer is not valid"),
        (without_a_tensor, "lacks the tensor"),
        (config_with(model_type="bert"), "architecture 'bert' is unknown"),
        (config_with(hidden_size=1 << 60), "width"),
        (config_with(num_hidden_layers=10**9), "layers"),
        (config_with(intermediate_size=80), "has the shape"),
        (
            config_with(rope_scaling={"type": "spiral", "rope_type": "spiral"}),
            "'spiral' is not implemented",
        ),
        (config_with(quantization_config={"bits": 4}), "quantised by another tool"),
    ],
)
def test_a_broken_folder_names_the_cause(tmp_path, sharded, damage, cause):
    damage(shutil.copytree(sharded, tmp_path / "model"))
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load(tmp_path / "model")


def test_delays_can_be_added_to_an_imported_model(sharded):
    plain, late = cflow.load(sharded), cflow.load(sharded, dense_delay=1)
    assert (plain.origin, late.origin) == ("trained for this wiring", "trained for another wiring")
    assert late.replace(dense_delay=0).origin == plain.origin
    for changes, cause in (
        ({"top_k": 2}, "no experts"),
        ({"layers": 1}, "other weights"),
        ({"heads": 8, "kv_heads": 4, "head_dim": 8, "rope_dims": 8}, "other weights"),
    ):
        with pytest.raises(cflow.CflowError, match=cause):
            plain.replace(**changes)


@pytest.mark.slow
def test_transformers_can_be_the_peer_of_a_benchmark(sharded):
    result = cflow.bench(
        cflow.load(sharded, quant="q4_0"), against="transformers", tokens=4, depth=3, rounds=2
    )
    assert result.engines[1].engine.startswith("transformers")
    assert result.logit_correlation > 0.999
