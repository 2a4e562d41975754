"""Retrofitting a delay: the fit, the blocks that it runs, and the model that comes out."""

import pickle
from functools import partial

import numpy as np
import pytest

import cflow
from cflow.blocks.head.node import Head
from cflow.formats.container import open_container
from cflow.model.nodes import Block
from cflow.reference import weights_of
from cflow.text.corpus import halves
from cflow.training.retrofit import one_block
from cflow.training.retrofit.ridge import ridge
from cflow.training.retrofit.walk import Walk
from cflow.weights.sources import Arrays
from cflow_lab.cli import main

CALIBRATION, HELD_OUT = halves("stories")
FAMILIES = {
    "llama": {"activation": "swiglu"},
    "gpt2": {"activation": "gelu", "norm": "layer", "dense_bias": True, "learned_positions": 200}
    | {"qkv_bias": True, "out_bias": True},
    "gemma": {"activation": "geglu_tanh", "post_norms": True, "embedding_scale": 3.0},
    "gemma4": {"wiring": "normed_sum", "post_norms": True, "layer_scalars": True},
    "granite": {"residual_scale": 0.22, "experts": 3, "top_k": 3, "expert_width": 32},
    "parallel": {"wiring": "parallel", "activation": "drelu"},
}


def family(name):
    """Random weights, with gains and biases that are not 1 and 0."""
    shape = {"width": 32, "layers": 3, "vocab_size": 200, "heads": 2, "dense_width": 64}
    spec, rng = cflow.ModelSpec(**shape | FAMILIES[name]), np.random.default_rng(3)

    def values(tensor):
        deviation = tensor.shape[-1] ** -0.5
        return rng.normal(tensor.kind == "gain", deviation, tensor.full_shape).astype(np.float32)

    return cflow.Model(spec, Arrays({key: values(t) for key, t in spec.graph.tensors.items()}))


def logits_of(model, ids=(5, 60, 100, 8, 9)):
    with cflow.Engine(model) as engine:
        return engine.logits(list(ids))


def kl(model, reference):
    return cflow.divergence(model, reference, HELD_OUT, context=256, max_tokens=1024).kl


@pytest.fixture(scope="module")
def original():
    return cflow.load("standard")


@pytest.fixture(scope="module")
def repaired(original):
    return cflow.retrofit(original, CALIBRATION, layers=[2, 3, 4])


def test_ridge_finds_a_planted_map_and_leaves_noise_alone():
    rng = np.random.default_rng(0)
    a, b, noise = (rng.standard_normal((2000, n), np.float32) for n in (30, 10, 8))
    planted = rng.standard_normal((40, 8), np.float32)
    errors, weights = np.hstack([a, b]) @ planted, np.ones((2000, 1), np.float32)
    errors[:5], weights[:5] = 1000, 1e-6  # tokens with almost no weight must not matter
    np.testing.assert_allclose(np.vstack(ridge([a, b], errors, weights)), planted, atol=0.05)
    fitted = ridge([a, b], noise, weights)
    assert fitted is None or np.abs(np.vstack(fitted)).max() < 0.02


@pytest.mark.parametrize("name", FAMILIES)
def test_a_block_alone_computes_what_it_does_in_the_whole_model(name):
    model = family(name)
    windows = [list(range(70)), list(range(150, 100, -1))]
    traces = [cflow.trace(model, ids) for ids in windows]
    graph, source = model.spec.graph, model.weights.source

    def check(values, node, tolerance):
        expected = np.vstack([trace.hidden(node.name) for trace in traces])
        assert np.linalg.norm(values - expected) <= tolerance * np.linalg.norm(expected), node.name

    check(one_block.embed(graph.nodes[0], source, windows), graph.nodes[0], 1e-6)
    for node in graph.nodes:
        if isinstance(node, Block) and not isinstance(node, Head) and node.layer == 1:
            x = np.vstack([trace.hidden(node.inputs[0]) for trace in traces])
            forward = partial(node.forward, weights_of(node, source))
            check(one_block.by_window(forward, x, [70, 50]), node, 1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_comes_closer_to_its_original_on_new_tokens(name):
    model, rng = family(name), np.random.default_rng(1)
    delayed = model.replace(dense_delay=[0, 1, 1])
    *windows, ids = rng.integers(200, size=(25, 100)).tolist()
    walk = Walk(model.spec.graph, delayed.spec.graph, model.weights.source, windows)
    mended = delayed.with_weights(walk.run(lambda blocks: None))
    before, after = (
        np.square(logits_of(each, ids) - logits_of(model, ids)).mean() for each in (delayed, mended)
    )
    assert after < 0.8 * before


def test_a_rounded_mixture_is_repaired_in_the_same_bytes(original, repaired):
    untouched = original.replace(dense_delay=[0, 0, 1, 1, 1, 0])
    assert repaired.spec == untouched.spec
    assert kl(repaired, original) < 0.8 * kl(untouched, original)
    assert (repaired.quant, repaired.layout()) == (original.quant, untouched.layout())
    np.testing.assert_array_equal(logits_of(original), logits_of(cflow.load("standard")))


def test_delayed_experts_are_repaired(original):
    mended = cflow.retrofit(original, CALIBRATION, expert_delay=1, layers=[1, 2, 3])
    untouched = original.replace(expert_delay=[0, 1, 1, 1, 0, 0])
    assert mended.spec == untouched.spec
    assert kl(mended, original) < 0.9 * kl(untouched, original)


def test_a_count_takes_the_layers_that_suffer_least(original):
    calls = []
    mended = cflow.retrofit(
        original, CALIBRATION, layers=3, max_tokens=512, progress=lambda *call: calls.append(call)
    )
    alone = cflow.sensitivity(original, HELD_OUT, dense_delay=1, context=256, max_tokens=512).kl
    chosen = np.array(mended.spec.dense_delay) == 1
    assert chosen.sum() == 3
    assert not chosen[alone.argmax()] and chosen[alone.argmin()]
    assert calls == sorted(calls) and {total for _, total in calls} == {calls[-1][0]}


@pytest.mark.parametrize("suffix", [".cflow", ".vflow", ".safetensors"])
def test_the_origin_is_truthful_also_after_saving(tmp_path, repaired, suffix):
    cflow.save(repaired, tmp_path / f"model{suffix}")
    loaded = cflow.load(tmp_path / f"model{suffix}")
    np.testing.assert_array_equal(logits_of(loaded), logits_of(repaired))
    for model in (repaired, loaded, pickle.loads(pickle.dumps(repaired))):
        assert model.origin == model.replace(quant="q8_0").origin == "repaired for this wiring"
        assert model.replace(dense_delay=0).origin == "trained for another wiring"
    assert repaired.source == ""


def test_a_repaired_model_is_saved_in_a_version_that_knows_its_origin(tmp_path, repaired):
    cflow.save(repaired, tmp_path / "a.cflow")
    assert open_container(tmp_path / "a.cflow").version == 3


def test_a_model_that_is_rounded_as_it_is_read_is_rounded_only_once(original):
    floats = {
        name: original.weights.source.floats(t) for name, t in original.spec.graph.tensors.items()
    }
    exact = original.with_weights(Arrays(floats))
    first, second = (
        cflow.retrofit(model, CALIBRATION, layers=[4], max_tokens=256)
        for model in (exact, exact.replace(quant="q8_0"))
    )
    assert (first.quant, second.quant) == ("f32", "q8_0")
    np.testing.assert_array_equal(logits_of(first.replace(quant="q8_0")), logits_of(second))


def test_a_16_bit_model_is_repaired_in_its_own_format(original):
    repaired = cflow.retrofit(
        original.replace(quant="bf16"), CALIBRATION, layers=[4], max_tokens=256
    )
    assert repaired.quant == "bf16"
    np.testing.assert_array_equal(logits_of(repaired), logits_of(repaired.replace(quant="f32")))


def test_the_callback_can_cancel(original):
    def cancel(done, total):
        if done == 5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        cflow.retrofit(original, CALIBRATION, layers=[1], max_tokens=64, progress=cancel)
    assert cflow.retrofit(original, CALIBRATION, layers=0) is original


@pytest.mark.parametrize(
    ("name", "knobs", "options", "message"),
    [
        ("standard", {}, {"layers": 7}, "layers must be a whole number from 0 to 6"),
        ("standard", {}, {"layers": [6]}, "Each of layers"),
        ("standard", {}, {"layers": "12"}, "or give a list of layers"),
        ("standard", {}, {"dense_delay": 0}, "changes no layer"),
        ("standard", {}, {"layers": 1, "text": ["Too short."]}, "too few"),
        ("standard", {"dense_delay": 1}, {"layers": 1}, "no original"),
        ("standard", {"on_time_experts": 1}, {"layers": [1], "expert_delay": 1}, "splits"),
        ("arch5", {}, {"layers": 1}, "share the same weights"),
        ("arch1", {}, {"expert_delay": 1}, "has no experts"),
        ("ssm_ternary_moe", {}, {"layers": 1}, "has no dense FFN"),
    ],
)
def test_what_cannot_be_done_is_refused(name, knobs, options, message):
    with pytest.raises(cflow.CflowError, match=message):
        cflow.retrofit(cflow.load(name, **knobs), **{"text": CALIBRATION} | options)


def test_the_command(tmp_path, capsys, story_file):
    flags = ["--text", "stories", "--max-tokens", "256", "--layers", "1,3-4"]
    flags += ["--held-out", str(story_file)]
    assert main(["retrofit", "standard", str(tmp_path / "a.gguf"), *flags]) == 1
    assert main(["retrofit", "standard", str(tmp_path / "a.cflow"), *flags]) == 0
    assert cflow.load(tmp_path / "a.cflow").spec.dense_delay == (0, 1, 0, 1, 1, 0)
    output = capsys.readouterr()
    assert "cannot be saved as a.gguf" in output.err
    assert "Untouched: KL" in output.out and "Repaired: KL" in output.out


@pytest.mark.parametrize("changes", [{"layer_embedding_width": 8}, {"shared_kv_layers": 1}])
def test_a_block_that_reads_more_than_the_stream_is_refused(changes):
    model = cflow.random_model(family("gemma4").spec.replace(**changes))
    with pytest.raises(cflow.CflowError, match="reads more than the residual stream"):
        cflow.retrofit(model, CALIBRATION)
