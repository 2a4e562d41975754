"""Olmo 3, the dense Granite 4, and the text halves of Mistral 3 and Qwen3-VL."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cflow
from cflow.formats.hf.model import folder_of
from cflow.formats.loading import is_downloaded
from cflow.measure.peers.llama_cpp import Llama
from family_checks import assert_close, engine_logits, torch_logits
from gguf_converter import convert, llama_cpp

IDS = np.random.default_rng(0).integers(90, size=70).tolist()  # past every window, and YaRN's start
REAL_GRANITE = "ibm-granite/granite-4.0-350m"
SHAPE = {
    "hidden_size": 72,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "vocab_size": 90,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
GROWING = YARN | {"rope_theta": 50.0, "mscale": 1.0, "mscale_all_dim": 0.7}
GROWING["llama_4_scaling_beta"] = 0.3
PIXTRAL = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
PIXTRAL |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
TOWER |= {"out_hidden_size": 72, "deepstack_visual_indexes": [0], "num_position_embeddings": 4}
MROPE = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN = SHAPE | {"head_dim": 16, "rope_scaling": MROPE}
GRANITE = SHAPE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 3,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 40,
    "position_embedding_type": "rope",
    "mamba_n_heads": 2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.7,
}
# As the published configs spell them, with what has its default left out.
CONFIGS = {
    "olmo3": SHAPE
    | {"model_type": "olmo3", "num_hidden_layers": 5, "sliding_window": 11, "rope_scaling": YARN},
    "mistral": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": SHAPE | {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
        "vision_config": PIXTRAL,
    },
    "ministral3": {
        "model_type": "mistral3",
        "tie_word_embeddings": True,
        "text_config": SHAPE
        | {"model_type": "ministral3", "head_dim": 16, "rope_parameters": GROWING},
        "vision_config": PIXTRAL,
    },
    "qwen3_vl": {"model_type": "qwen3_vl", "text_config": QWEN, "vision_config": TOWER},
    "qwen3_vl_moe": {
        "model_type": "qwen3_vl_moe",
        # With this width, the fused gate and up of an expert are square.
        "text_config": QWEN
        | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 36},
        "vision_config": TOWER,
    },
    "granite": GRANITE,
}
VARIANTS = {
    "olmo3_listed": CONFIGS["olmo3"]
    | {"layer_types": ["full_attention", *["sliding_attention"] * 4], "attention_bias": True},
    "ministral3_alone": SHAPE | {"model_type": "ministral3", "sliding_window": 11},
}


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a name to a random model's folder, and the logits that transformers gives."""

    @functools.cache
    def save(name):
        folder, given = tmp_path_factory.mktemp(name), (CONFIGS | VARIANTS)[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**copy.deepcopy(given))
        kind = "ImageTextToText" if "text_config" in given else "CausalLM"
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
        for key, weight in model.requires_grad_(False).named_parameters():
            weight.normal_(float(key.endswith("norm.weight")), 0.2)
        model.save_pretrained(folder)
        if name == "qwen3_vl_moe":  # as it was published
            stored = load_file(folder / "model.safetensors")
            turned = {
                n: t.transpose(1, 2).contiguous() for n, t in stored.items() if "experts" in n
            }
            save_file(stored, folder / "upright")
            save_file(stored | turned, folder / "turned")
            (folder / "turned").replace(folder / "model.safetensors")
        return folder, model(torch.tensor([IDS])).logits[0].numpy()

    return save


logits_of = functools.partial(engine_logits, ids=IDS)


@pytest.mark.parametrize("name", CONFIGS | VARIANTS)
def test_numpy_torch_and_the_engine_match_transformers(saved, tmp_path, name):
    folder, expected = saved(name)
    model = cflow.load(folder)
    assert_close(cflow.reference_logits(model, IDS), expected)
    assert_close(logits_of(model), expected)
    assert_close(torch_logits(model, IDS), expected)
    as_published = write_config(tmp_path, (CONFIGS | VARIANTS)[name])
    assert cflow.load_spec(as_published).graph == model.spec.graph


def test_fused_experts_are_read_either_way_round(saved, tmp_path):
    folder, expected = saved("qwen3_vl_moe")
    write_config(tmp_path, CONFIGS["qwen3_vl_moe"])
    (tmp_path / "model.safetensors").write_bytes((folder / "upright").read_bytes())
    assert_close(cflow.reference_logits(cflow.load(tmp_path), IDS), expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_gguf_gives_the_same_logits_here_and_in_llama_cpp(saved, tmp_path, name):
    llama_cpp()
    folder, expected = saved(name)
    cflow.save(cflow.load(folder), tmp_path / "saved.gguf")
    for path in (convert(folder, tmp_path / "converted.gguf"), tmp_path / "saved.gguf"):
        assert_close(logits_of(cflow.load(path)), expected)
        peer = Llama(Llama.load(str(path)), 256, 1, flash=False, f32_cache=True)
        peer.feed([IDS], 0)
        assert_close(peer.logits(), expected[-1])


@pytest.mark.parametrize("name", ["olmo3", "ministral3"])
def test_truncate_batches_and_drafts_change_no_logit(saved, name):
    model = cflow.load(saved(name)[0])
    whole = logits_of(model)
    with cflow.Engine(model, context=len(IDS), sequences=2) as engine:
        for logits in engine.batch_logits([IDS[:60], IDS[:20]]):
            np.testing.assert_array_equal(logits, whole[: len(logits)])
        sequence = engine.sequence()
        sequence.append(IDS[:30] + IDS[:35])
        sequence.truncate(30)
        np.testing.assert_array_equal(sequence.append(IDS[30:]), whole[-1])
        plain, drafted = (
            [
                token.id
                for token in engine.generate(IDS[:7] * 4, max_tokens=30, temperature=0, draft=draft)
            ]
            for draft in (None, model)
        )
    assert plain == drafted


@pytest.mark.parametrize("name", ["olmo3", "ministral3", "qwen3_vl_moe"])
def test_the_knobs_a_file_the_disk_tier_and_the_analyses(saved, tmp_path, name):
    folder, unchanged = saved(name)
    knobs = {"expert_delay": 1, "top_k": 2} if "moe" in name else {"dense_delay": 1}
    cflow.save(cflow.load(folder), tmp_path / "model.cflow")
    model = cflow.load(tmp_path / "model.cflow", **knobs)
    logits = logits_of(model)
    assert_close(logits, cflow.reference_logits(cflow.load(folder, **knobs), IDS))
    assert np.abs(logits - unchanged).max() > 0.05
    np.testing.assert_array_equal(logits_of(model, storage="disk", stream="all"), logits)
    missed = cflow.misses(model.spec, machine="r6i.8xlarge", warm=False).by_node
    assert all(missed[node.name][0] for node in model.spec.graph.nodes if node.paper_weights)
    assert cflow.fit(folder, machine="r6i.8xlarge", **knobs).runs


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layer_types": ["attention", "mamba", "attention"]}, "Mamba-2 layers and experts"),
        ({"num_local_experts": 4}, "Mamba-2 layers and experts"),
        ({"position_embedding_type": "nope"}, "without RoPE"),
    ],
)
def test_the_rest_of_granite_4_is_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load_spec(write_config(tmp_path, GRANITE | settings))


@pytest.mark.slow
@pytest.mark.skipif(not is_downloaded(REAL_GRANITE), reason="it is too large to download for this")
def test_the_real_granite_4_matches_transformers(hub_model, story):
    model = hub_model(REAL_GRANITE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(model))
    ids = tokenizer.encode(story)
    assert model.tokenizer.encode(story).ids == ids
    judge = transformers.AutoModelForCausalLM.from_pretrained(folder_of(model), dtype=torch.float32)
    with torch.no_grad(), cflow.Engine(model.replace(quant="f32"), context=32) as engine:
        expected = judge(torch.tensor([ids[:32]])).logits[0]
        np.testing.assert_allclose(engine.logits(ids[:32]), expected, atol=0.01, rtol=0)
