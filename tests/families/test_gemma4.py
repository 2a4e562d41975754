"""Gemma 4 in its three forms, judged by transformers and by llama.cpp on random weights."""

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
from cflow.measure.peers.llama_cpp import Llama, quantise_file
from cflow.plan.planner import make_plan
from family_checks import assert_close, engine_logits, torch_logits
from gguf_converter import convert, llama_cpp

IDS = np.random.default_rng(0).integers(90, size=80).tolist()  # past the window, and a chunk
SLIDING, FULL = "sliding_attention", "full_attention"
SHAPE = {  # as the published configs spell it
    "hidden_size": 72,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 24,
    "sliding_window": 11,
    "vocab_size": 90,
    "vocab_size_per_layer_input": 90,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
    },
}
DENSE = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 24}
SMALL = {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
FORMS = {"dense": DENSE, "mixture": DENSE | EXPERTS | {"enable_moe_block": True}, "small": SMALL}


def write_config(folder, settings, model_type="gemma4_text"):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | SHAPE | settings))


def write_model(folder, settings, model_type="gemma4_text"):
    """transformers' logits for a random model. It saves the config in its own spelling."""
    write_config(folder, settings, model_type)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.state_dict().values():  # the layer scalars are no parameters
        weight.normal_(0.7 * (weight.dim() == 1), 0.2)
    model.save_pretrained(folder)
    return model(torch.tensor([IDS])).logits[0].numpy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a form's name to a random model's folder, and the logits that transformers gives."""

    @functools.cache
    def save(form):
        folder = tmp_path_factory.mktemp(form)
        return folder, write_model(folder, FORMS[form])

    return save


logits_of = functools.partial(engine_logits, ids=IDS)


def assert_llama_cpp_gives(expected, path):
    llama_cpp()
    peer = Llama(Llama.load(str(path)), 256, 1, flash=False, f32_cache=True)
    peer.feed([IDS], 0)
    # llama.cpp looks GELU up in a table of float16.
    np.testing.assert_allclose(peer.logits(), expected[-1], atol=0.01, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_numpy_torch_and_the_engine_match_transformers(saved, form):
    folder, expected = saved(form)
    model = cflow.load(folder)
    assert_close(cflow.reference_logits(model, IDS), expected)
    assert_close(logits_of(model), expected)
    assert_close(torch_logits(model, IDS), expected)


@pytest.mark.parametrize("form", FORMS)
def test_the_published_spelling_of_the_config_gives_the_same_graph(saved, tmp_path, form):
    text = SHAPE | FORMS[form]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    assert cflow.load_spec(tmp_path / "config.json").graph == cflow.load_spec(saved(form)[0]).graph


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma4_text", FORMS["mixture"] | SMALL | {"attention_bias": True}),
        ("gemma4_text", {"layer_types": [FULL] * 4, "tie_word_embeddings": False}),
        ("gemma4_text", {"layer_types": None, "rope_parameters": None}),
        ("gemma4_text", {"num_global_key_value_heads": 1, "final_logit_softcapping": None}),
        ("gemma4_unified_text", DENSE | {"hidden_size_per_layer_input": 12}),
    ],
)
def test_other_configs_mean_what_they_mean_to_transformers(tmp_path, model_type, settings):
    expected = write_model(tmp_path, settings, model_type)
    assert_close(cflow.reference_logits(cflow.load(tmp_path), IDS), expected)
    write_config(tmp_path, settings, model_type)
    assert_close(cflow.reference_logits(cflow.load(tmp_path), IDS), expected)


@pytest.mark.parametrize("form", FORMS)
def test_a_gguf_gives_the_same_logits_here_and_in_llama_cpp(saved, tmp_path, form):
    folder, expected = saved(form)
    converted, exported = convert(folder, tmp_path / "converted.gguf"), tmp_path / "exported.gguf"
    export_gguf(cflow.load(folder), exported)
    a, b = (gguf.GGUFReader(path).tensors for path in (converted, exported))
    assert {t.name: t.data.tobytes() for t in a} == {t.name: t.data.tobytes() for t in b}
    for path in (converted, exported):
        assert_close(logits_of(cflow.load(path)), expected)
        assert_llama_cpp_gives(expected, path)


def test_a_gguf_may_keep_the_experts_gate_and_up_apart(saved, tmp_path):
    def split(tensors):
        for name in [name for name in tensors if "gate_up" in name]:
            for role, half in zip(("gate", "up"), np.split(tensors.pop(name), 2, 1), strict=True):
                tensors[name.replace("gate_up", role)] = half

    folder, expected = saved("mixture")
    assert_close(
        logits_of(cflow.load(convert(folder, tmp_path / "a.gguf", change=split))), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["mixture", "small"])
def test_a_mix_by_name_has_llama_cpps_own_formats(tmp_path, form):
    llama_cpp()
    wide = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256)
    wide |= {"head_dim": 64, "global_head_dim": 128}
    wide |= {"hidden_size_per_layer_input": 256} if form == "small" else {}
    write_model(tmp_path, FORMS[form] | wide)
    quantise_file(convert(tmp_path, tmp_path / "a.gguf"), tmp_path / "mixed.gguf", "Q4_K_M")
    theirs, ours = cflow.load(tmp_path / "mixed.gguf"), cflow.load(tmp_path, quant="Q4_K_M")
    differing = {
        name
        for name, tensor in ours.spec.graph.tensors.items()
        if tensor.kind == "matrix"
        and ours.weights.source.quant_of(tensor) != theirs.weights.source.quant_of(tensor)
    }
    assert differing == ({"projection.matrix"} if form == "small" else set())  # it keeps floats


def test_layers_that_share_a_cache_may_still_hold_keys_and_values(saved, tmp_path):
    """The published checkpoints do, and so do the GGUF files that were made from them."""
    folder, expected = saved("small")
    tensors = load_file(folder / "model.safetensors")
    for name in ("k_proj", "v_proj", "k_norm"):
        own = tensors[f"model.layers.1.self_attn.{name}.weight"]
        tensors[f"model.layers.3.self_attn.{name}.weight"] = -own
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    assert_close(logits_of(cflow.load(tmp_path)), expected)
    assert_close(logits_of(cflow.load(convert(tmp_path, tmp_path / "a.gguf"))), expected)


@pytest.mark.parametrize("form", ["mixture", "small"])
def test_truncate_batches_and_drafts_change_no_logit(saved, form):
    model = cflow.load(saved(form)[0])
    whole = logits_of(model)
    with cflow.Engine(model, context=len(IDS), sequences=2, threads=2) as engine:
        for logits in engine.batch_logits([IDS[:60], IDS[:20]]):
            np.testing.assert_array_equal(logits, whole[: len(logits)])
        sequence = engine.sequence()
        sequence.append(IDS[:70] + IDS[:5])
        sequence.truncate(40)
        np.testing.assert_array_equal(sequence.append(IDS[40:60]), whole[59])
    with cflow.Engine(model, context=len(IDS)) as engine:
        plain, drafted = (
            [token.id for token in engine.generate(IDS[:8] * 4, max_tokens=30, **options)]
            for options in ({"temperature": 0}, {"temperature": 0, "draft": model})
        )
    assert plain == drafted


@pytest.mark.parametrize(
    ("form", "knobs", "left_out"),
    [
        ("small", {}, {"attention.2", "attention.3", "dense.1", "dense.2", "dense.3"}),
        ("dense", {"dense_delay": 2}, {"dense.3"}),
        ("mixture", {"expert_delay": 1}, {"experts.2", "experts.3", "dense.3"}),
    ],
)
def test_a_prompt_stops_at_the_last_kv_cache_that_it_writes(saved, form, knobs, left_out):
    model = cflow.load(saved(form)[0], **knobs)
    ids = IDS * 4  # so that some steps need no logits at all
    with cflow.Engine(model, context=len(ids), threads=2) as engine:
        whole = engine.logits(ids)
    with cflow.Engine(model, context=len(ids), threads=2) as engine:
        sequence = engine.sequence()
        np.testing.assert_array_equal(sequence.append(ids[:-1]), whole[-2])
        np.testing.assert_array_equal(sequence.append(ids[-1:]), whole[-1])
        plan = make_plan(model.spec.graph, model.layout(), engine.options, tokens=32)
    products = [task for task in plan.tasks if task.weight_bytes and task.kind != "layer_embedding"]
    assert {task.node for task in products if task.operands.outputs_only} == {*left_out, "head"}


@pytest.mark.parametrize(
    ("form", "knobs"),
    [
        ("mixture", {"dense_delay": 1, "expert_delay": 2, "on_time_experts": 1, "top_k": 2}),
        ("small", {"dense_delay": 1, "skip_layers": [1]}),  # whose KV cache layer 3 reads
    ],
)
def test_the_knobs_survive_a_file_and_the_disk_tier(saved, tmp_path, form, knobs):
    folder, unchanged = saved(form)
    cflow.save(cflow.load(folder), tmp_path / "model.cflow")
    model = cflow.load(tmp_path / "model.cflow", **knobs)
    logits = logits_of(model)
    assert_close(logits, cflow.reference_logits(cflow.load(folder, **knobs), IDS))
    assert np.abs(logits - unchanged).max() > 0.05
    np.testing.assert_array_equal(logits_of(model, storage="disk", stream="all", threads=2), logits)


@pytest.mark.parametrize("form", FORMS)
def test_the_simulator_and_the_cost_model_know_every_task(saved, form):
    spec = cflow.load_spec(saved(form)[0])
    missed = cflow.misses(spec, machine="r6i.8xlarge", warm=False)
    assert all(missed.by_node[node.name][0] for node in spec.graph.nodes if node.paper_weights)
    uncapped = spec.replace(logit_cap=None)
    a, b = (cflow.predict(each, machine="r6i.8xlarge").seconds for each in (uncapped, spec))
    assert a < b


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (SMALL | {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"head_dim": 24}}}, "per_layer_config"),
        ({"per_layer_config": {n: {"intermediate_size": 8} for n in "13"}}, "per_layer_config"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"num_kv_shared_layers": 3}, "share a KV cache"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, settings, cause):
    write_config(tmp_path, settings)
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load_spec(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention.head_count_kv": [2, 1, 1, 1]}, "Layers of one type"),
        ({"attention.sliding_window_pattern": [True, False]}, "a value for each layer"),
        ({"rope.dimension_count_swa": 8}, "rope.dimension_count_swa"),
        ({"attention.shared_kv_layers": 1}, "must follow a windowed and a global layer"),
    ],
)
def test_what_is_not_implemented_in_a_gguf_is_refused_by_name(saved, tmp_path, keys, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load(convert(saved("dense")[0], tmp_path / "model.gguf", keys=keys))
