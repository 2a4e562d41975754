"""Qwen3-Next and Qwen3.5 against transformers, and the forms that their files come in."""

import functools
import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.measure.peers.llama_cpp import quantise_file
from family_checks import assert_close
from gguf_converter import convert, llama_cpp

IDS = np.random.default_rng(0).integers(3, 90, size=80).tolist()
SHAPE = {"vocab_size": 90, "hidden_size": 72, "intermediate_size": 50, "num_hidden_layers": 3}
SHAPE |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 24}
SHAPE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "full_attention_interval": 2}
SHAPE |= {"linear_key_head_dim": 20, "linear_value_head_dim": 20}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
MROPE = {"rope_parameters": {"rope_theta": 90.0, "mrope_section": [1, 1, 1]}}
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 128}
WIDE |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}
CONFIGS = {
    "next": {"model_type": "qwen3_next", "norm_topk_prob": False, "attention_bias": True}
    | (SHAPE | EXPERTS | {"linear_value_head_dim": 35, "linear_conv_kernel_dim": 3}),
    "dense": {"model_type": "qwen3_5_text", "tie_word_embeddings": True} | SHAPE | MROPE,
    "mixture that sees": {
        "model_type": "qwen3_5_moe",
        "text_config": SHAPE | EXPERTS | MROPE | {"linear_key_head_dim": 40, "rms_norm_eps": 0.01},
        "vision_config": TOWER,
    },
}
FOR_GGUF = {
    "plain next": {"model_type": "qwen3_next"} | SHAPE | EXPERTS,
    "wide": CONFIGS["dense"] | WIDE | {"rope_parameters": {"mrope_section": [6, 5, 5]}},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a name to a random model's folder, and a function that gives transformers' logits."""

    @functools.cache
    def save(name):
        folder, config = tmp_path_factory.mktemp("qwen"), (CONFIGS | FOR_GGUF)[name]
        (folder / "config.json").write_text(json.dumps(config))
        short = cflow.load_spec(folder)
        kind = "ImageTextToText" if "vision_config" in config else "CausalLM"
        torch.manual_seed(0)
        theirs = getattr(transformers, f"AutoModelFor{kind}").from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
        for key, weight in theirs.eval().requires_grad_(False).named_parameters():
            weight.normal_(*((-2, 1.5) if "A_log" in key else (0, 0.2)))  # so that any slip shows
        theirs.save_pretrained(folder)
        assert cflow.load_spec(folder) == short  # now with every default spelt out
        return folder, lambda ids: theirs(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    return save


@pytest.fixture(scope="module", params=CONFIGS)
def pair(request, saved):
    folder, theirs = saved(request.param)
    return cflow.load(folder), theirs


def logits_of(model, **options):
    with cflow.Engine(model, context=len(IDS), **{"threads": 1} | options) as engine:
        return engine.logits(IDS)


def test_a_prompt_a_batch_and_truncate(pair):
    model, theirs = pair
    expected = theirs(IDS)
    assert_close(cflow.reference_logits(model, IDS), expected)
    with cflow.Engine(model, context=100, sequences=2, threads=2) as engine:
        whole, other = engine.batch_logits([IDS, IDS[45:]])
        assert_close(whole, expected)
        assert_close(other, theirs(IDS[45:]))
        sequence = engine.sequence()
        sequence.append(IDS)
        for length in (70, 30):
            sequence.truncate(length)
            assert_close(sequence.append([7, 8]), theirs([*IDS[:length], 7, 8])[-1])


def test_a_wrong_guess_costs_only_itself(saved):
    folder, theirs = saved("mixture that sees")
    prompt = [*range(90), *IDS[:4]]  # whatever comes next has come before, so lookup guesses
    with cflow.Engine(cflow.load(folder), context=200, threads=1) as engine:
        sequence = engine.sequence()
        sequence.append(prompt)
        steps = set()  # on this clock every step costs the same, and a guess nothing
        engine._speculator.clock = lambda: steps.add(sequence.computed_tokens) or len(steps)
        tokens = sequence.generate(max_tokens=40, temperature=0, stop_at_eos=False, draft="lookup")
        ids = [token.id for token in tokens]
    assert ids == theirs([*prompt, *ids])[len(prompt) - 1 : -1].argmax(1).tolist()
    assert 1 < np.diff(sorted(steps)).max() <= 8


def test_the_knobs_files_and_the_disk_tier(saved, tmp_path):
    model = cflow.load(saved("mixture that sees")[0])
    turned = model.replace(dense_delay=1, expert_delay=2, top_k=3, skip_layers=[2])
    logits = logits_of(turned)
    assert_close(logits, cflow.reference_logits(turned, IDS))
    assert np.abs(logits - logits_of(model)).max() > 0.1
    rounded = turned.replace(quant="q8_0")
    cflow.save(rounded, tmp_path / "a.cflow")
    streamed = logits_of(cflow.load(tmp_path / "a.cflow"), threads=2, storage="disk", stream="all")
    np.testing.assert_array_equal(streamed, logits_of(rounded))


def test_a_checkpoint_in_bf16_with_a_layer_that_guesses(saved, tmp_path):
    folder, _ = saved("dense")
    tensors = {name: t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()}
    for name, stored in {
        "narrow": tensors | {"mtp.fc.weight": torch.ones(2, 2)},
        "widened": {name: tensor.float() for name, tensor in tensors.items()},
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_bytes((folder / "config.json").read_bytes())
        save_file(stored, tmp_path / name / "model.safetensors")
    narrow, widened = (cflow.load(tmp_path / name) for name in ("narrow", "widened"))
    assert narrow.quant == "bf16"
    np.testing.assert_array_equal(*(cflow.reference_logits(m, IDS) for m in (narrow, widened)))


def merged(tensors):
    """The newest converter joins matrices that read the same input."""
    for joint, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        for n in (0, 2):
            rows = [tensors.pop(f"blk.{n}.{part}.weight") for part in parts]
            tensors[f"blk.{n}.{joint}.weight"] = np.concatenate(rows)
    tensors["blk.3.nextn.enorm.weight"] = np.ones(72)


def test_a_gguf_with_joined_matrices_and_a_layer_that_guesses(saved, tmp_path):
    folder, theirs = saved("dense")
    keys = {"block_count": 4, "nextn_predict_layers": 1}
    keys["attention.recurrent_layers"] = [True, False, True, False]
    model = cflow.load(convert(folder, tmp_path / "a.gguf", keys=keys, change=merged))
    assert_close(logits_of(model), theirs(IDS))
    with pytest.raises(cflow.CflowError, match=r"no use for: .*blk\.3\.nextn"):
        cflow.load(convert(folder, tmp_path / "b.gguf", change=merged))


def test_an_early_gguf_of_qwen3_next(saved, tmp_path):
    """It has the checkpoint's fused input, and the shared expert's gate as a vector."""
    folder, theirs = saved("plain next")
    stored = load_file(folder / "model.safetensors")

    def change(tensors):
        for n in (0, 2):
            del tensors[f"blk.{n}.attn_qkv.weight"], tensors[f"blk.{n}.attn_gate.weight"]
            fused = stored[f"model.layers.{n}.linear_attn.in_proj_qkvz.weight"]
            tensors[f"blk.{n}.ssm_in.weight"] = fused.numpy()
        tensors |= {name: t.ravel() for name, t in tensors.items() if "inp_shexp" in name}

    model = cflow.load(convert(folder, tmp_path / "a.gguf", change=change))
    assert_close(logits_of(model), theirs(IDS))


@pytest.mark.slow
def test_llama_cpps_super_blocks_are_kept_as_they_are(saved, tmp_path):
    llama_cpp()
    mixed, again = tmp_path / "mixed.gguf", tmp_path / "again.gguf"
    quantise_file(convert(saved("wide")[0], tmp_path / "float.gguf"), mixed, "Q4_K_M")
    model = cflow.load(mixed)
    expected = cflow.reference_logits(model, IDS)
    assert np.corrcoef(logits_of(model).ravel(), expected.ravel())[0, 1] > 0.98
    export_gguf(model, again)
    before, after = ({t.name: t for t in gguf.GGUFReader(path).tensors} for path in (mixed, again))
    assert before.keys() == after.keys()
    assert before["blk.0.ssm_out.weight"].tensor_type.name == "Q4_K"
    for name in before:
        values = (gguf.dequantize(t[name].data, t[name].tensor_type) for t in (before, after))
        np.testing.assert_array_equal(*values)


def test_gguf_has_no_place_for_keys_and_values_of_two_sizes(saved, tmp_path):
    with pytest.raises(cflow.CflowError, match="qwen35moe, differs in value_dim"):
        export_gguf(cflow.load(saved("mixture that sees")[0]), tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ({"full_attention_interval": 0}, "full_attention_interval"),
        ({"mlp_only_layers": [1]}, "some layers have no experts"),
        ({"linear_num_value_heads": 5}, "5 value heads"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["next"] | changes))
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load_spec(tmp_path)
