"""gpt-oss and LFM2's mixture, against transformers. test_gguf_families.py has their GGUF files."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.measure.peers.llama_cpp import Llama
from cflow.training.module import GraphModule
from family_checks import assert_close
from gguf_converter import convert, llama_cpp

IDS = np.random.default_rng(0).integers(3, 90, size=80).tolist()
SHAPE = {"vocab_size": 90, "num_hidden_layers": 3, "num_experts_per_tok": 3}
GPT_OSS = SHAPE | {"model_type": "gpt_oss", "hidden_size": 44, "intermediate_size": 37}
GPT_OSS |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
GPT_OSS |= {"num_local_experts": 7, "sliding_window": 11}
LFM2 = SHAPE | {"model_type": "lfm2_moe", "hidden_size": 72, "intermediate_size": 50}
LFM2 |= {"num_attention_heads": 3, "num_key_value_heads": 1, "moe_intermediate_size": 21}
LFM2 |= {"layer_types": ["conv", "full_attention", "conv"], "num_experts": 7}
CONFIGS = {
    "gpt-oss": GPT_OSS,
    "lfm2": LFM2 | {"num_dense_layers": 1, "routed_scaling_factor": 1.7},
    "lfm2 without": LFM2
    | {"num_dense_layers": 0, "use_expert_bias": False, "norm_topk_prob": False},
}


def write_model(folder, config):
    """A random model of transformers'. Its config.json has only the keys given."""
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder),
        experts_implementation="eager",  # the default refuses odd widths
    )
    for name, weight in theirs.eval().requires_grad_(False).state_dict().items():
        deviation = 5 if name.endswith("gate_up_proj_bias") else 0.2  # so that some are clamped
        weight.normal_(float(name.endswith("norm.weight")), deviation)
    theirs.save_pretrained(folder)
    saved = cflow.load_spec(folder)
    (folder / "config.json").write_text(json.dumps(config))
    assert cflow.load_spec(folder) == saved
    return theirs


def logits_of(theirs, ids):
    return theirs(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def engine_logits(model, **options):
    with cflow.Engine(model, context=len(IDS), **options) as engine:
        return engine.logits(IDS)


@pytest.fixture(scope="module", params=CONFIGS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    theirs = write_model(folder, CONFIGS[request.param])
    return cflow.load(folder), theirs


def test_numpy_torch_and_the_engine(pair):
    model, theirs = pair
    expected, graph = logits_of(theirs, IDS), model.spec.graph
    assert_close(cflow.reference_logits(model, IDS), expected)
    assert_close(engine_logits(model), expected)
    module = GraphModule(graph)
    module.load_weights({name: model.weights.source.floats(t) for name, t in graph.tensors.items()})
    logits = module(torch.tensor([IDS]))[0][0]
    assert_close(logits.detach(), expected)
    logits.sum().backward()
    assert all(weight.grad is not None for weight in module.parameters())  # as the optimiser needs


def test_a_batch_truncate_and_guesses(pair):
    model, theirs = pair
    prompts = [IDS[:30], IDS[30:35]]
    with cflow.Engine(model, context=120, sequences=2) as engine:
        for ids, logits in zip(prompts, engine.batch_logits(prompts), strict=True):
            assert_close(logits, logits_of(theirs, ids))
        sequence = engine.sequence()
        sequence.append(IDS)
        sequence.truncate(3)
        sequence.append(list(range(90)))  # whatever comes next has come before, so lookup guesses
        tokens = sequence.generate(max_tokens=12, temperature=0, stop_at_eos=False, draft="lookup")
        made = [token.id for token in tokens]
        expected = logits_of(theirs, [*sequence.ids, 5])
        assert made == expected[92:-2].argmax(1).tolist()
        assert_close(sequence.append([5]), expected[-1])


def test_the_knobs_the_disk_and_the_instruments(pair, tmp_path):
    model = pair[0].replace(expert_delay=1, on_time_experts=1, top_k=2)
    expected = engine_logits(model)
    assert_close(expected, cflow.reference_logits(model, IDS))
    cflow.save(model, tmp_path / "a.cflow")
    disk = {"storage": "disk", "expert_cache_bytes": 1 << 18, "lookahead": 1}
    np.testing.assert_array_equal(engine_logits(cflow.load(tmp_path / "a.cflow"), **disk), expected)
    assert cflow.misses(model.spec, machine="r6i.8xlarge", warm=False).by_operator["experts down"]
    assert cflow.traffic(model.spec).layer_bytes < cflow.traffic(pair[0].spec).layer_bytes


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A gpt-oss whose experts are random MXFP4, and what transformers unpacks that to."""
    folder = tmp_path_factory.mktemp("mxfp4")
    config = GPT_OSS | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    theirs, stored = write_model(folder, config), load_file(folder / "model.safetensors")
    for name, weight in theirs.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = stored.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            stored[f"{name}_blocks"] = codes = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = scales = torch.randint(120, 124, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(codes, scales, dtype=torch.float32))
    save_file(stored, folder / "model.safetensors")
    config |= {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, theirs


def test_mxfp4_is_kept_without_loss(packed):
    folder, theirs = packed
    model = cflow.load(folder)
    assert model.quant == "f32+mxfp4"
    up = model.weights.source.floats(model.spec.graph.tensors["experts.2.up"])
    np.testing.assert_array_equal(up, theirs.model.layers[2].mlp.experts.gate_up_proj.mT[:, 1::2])
    assert_close(cflow.reference_logits(model, IDS), logits_of(theirs, IDS))
    logits = engine_logits(model, activations="f32")  # which leaves a 16-bit KV cache
    np.testing.assert_allclose(logits, logits_of(theirs, IDS), atol=0.02, rtol=0)


@pytest.mark.slow
def test_llama_cpp_runs_the_mxfp4_that_is_exported(packed, tmp_path):
    llama_cpp()
    model = cflow.load(packed[0])
    export_gguf(model, tmp_path / "a.gguf")
    again = cflow.load(tmp_path / "a.gguf")
    assert again.quant == model.quant
    assert_close(cflow.reference_logits(again, IDS), logits_of(packed[1], IDS))
    peer = Llama(Llama.load(str(tmp_path / "a.gguf")), 256, 1, flash=False, f32_cache=True)
    peer.feed([IDS[:4]], 0)  # it rounds activations, and its YaRN drifts from ours with distance
    assert np.corrcoef(peer.logits(), logits_of(packed[1], IDS[:4])[-1])[0, 1] > 0.999


def test_mxfp4_without_its_scales_is_refused(packed, tmp_path):
    stored = load_file(packed[0] / "model.safetensors")
    del stored["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((packed[0] / "config.json").read_text())
    with pytest.raises(cflow.CflowError, match=r"lacks the tensor .*down_proj_scales"):
        cflow.load(tmp_path)


def test_a_gguf_from_before_yarn_truncate_has_the_published_rope(tmp_path):
    theirs = write_model(tmp_path, GPT_OSS)
    theirs.config.rope_parameters.pop("truncate")
    expected = cflow.load_spec(tmp_path).rope_scaling
    theirs.config.save_pretrained(tmp_path)
    found = cflow.load_spec(convert(tmp_path, tmp_path / "a.gguf")).rope_scaling
    assert found == pytest.approx(expected)


def test_another_clamp_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS | {"swiglu_limit": 10.0}))
    with pytest.raises(cflow.CflowError, match=r"swiglu_limit = 10\.0 is not implemented"):
        cflow.load_spec(tmp_path)
