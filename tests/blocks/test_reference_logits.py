"""`cflow.reference_logits`, the engine and the torch module compute one function."""

import numpy as np
import pytest

import cflow
from cflow.blocks.kinds import MIXERS, SUBLAYERS
from cflow.model.presets import PRESETS
from cflow.weights.sources import Arrays
from equations import logits_by_equations, per_layer_case, random_case
from family_checks import torch_logits

IDS = np.random.default_rng(0).integers(50, size=70).tolist()  # past a chunk of the KV cache


def with_large_weights(spec, seed=0):
    """Every block moves the logits, and no gain or bias is 1 or 0."""
    rng = np.random.default_rng(seed)

    def values(tensor):
        deviation = tensor.shape[1] ** -0.5 if len(tensor.shape) == 2 else 0.3
        return rng.normal(tensor.kind == "gain", deviation, tensor.full_shape).astype(np.float32)

    return cflow.Model(spec, Arrays({name: values(t) for name, t in spec.graph.tensors.items()}))


def assert_all_three_agree(model):
    reference = cflow.reference_logits(model, IDS)
    assert (reference.dtype, reference.shape) == (np.float32, (len(IDS), model.spec.vocab_size))
    with cflow.Engine(model, context=len(IDS)) as engine:
        np.testing.assert_allclose(engine.logits(IDS), reference, atol=1e-3, rtol=0)
    np.testing.assert_allclose(torch_logits(model, IDS), reference, atol=1e-3, rtol=0)


def random_spec(seed):
    """Blocks of any kind, each of which reads any earlier stream and may be added late."""
    sizes = np.random.default_rng(seed)

    def wiring(net):
        rng = np.random.default_rng(seed)  # a spec calls its wiring more than once
        streams, late = [net.embedding()], []
        for _ in net.layers():
            for kind in rng.permutation([k for k in SUBLAYERS if k != "layer_embedding"]):
                y = net.block(str(kind), streams[rng.integers(len(streams))])
                y = net.norm(y) if rng.random() < 0.2 else y
                if rng.random() < 0.3:
                    late.append(y)
                else:
                    streams.append(streams[-1] + float(rng.uniform(0.5, 1.5)) * y)
        return net.head(net.sum(streams[-1], *late, scale=0.5))

    def one_of(*choices):
        return choices[sizes.integers(len(choices))]

    return cflow.ModelSpec(
        wiring=wiring,
        width=int(sizes.integers(20, 90)),
        layers=2,
        vocab_size=50,
        heads=4,
        kv_heads=one_of(2, 4),
        head_dim=16,
        dense_width=int(sizes.integers(9, 70)),
        experts=5,
        expert_width=int(sizes.integers(9, 40)),
        top_k=one_of(1, 2, 5),
        renormalise=one_of(True, False),
        activation=one_of("geglu", "geglu_tanh", "swiglu", "reglu", "drelu", "gelu", "relu"),
        norm=one_of("rms", "layer"),
        qk_norm=one_of(None, "head", "all"),
        rope_dims=one_of(0, 8, None),
        window=one_of(None, 7),
        qkv_bias=one_of(True, False),
        dense_bias=one_of(True, False),
        tied_head=one_of(True, False),
        learned_positions=one_of(0, len(IDS)),
        embedding_scale=one_of(1.0, 3.0),
        logit_scale=one_of(1.0, 0.5),
    )


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset(name):
    assert_all_three_agree(with_large_weights(cflow.preset(name, size="tiny", vocab_size=50)))


def test_sublayers_may_have_a_norm_only_after_them():
    spec = cflow.preset("standard", size="tiny", vocab_size=50, width=40, heads=2, layers=2)
    spec = spec.replace(experts=0, pre_norms=False, post_norms=True)
    gains = {name for name in spec.graph.tensors if name.endswith(".0.norm")}
    assert gains == {"post_attention.0.norm", "post_dense.0.norm"}
    assert_all_three_agree(with_large_weights(spec))


def test_the_first_layers_may_be_dense_and_the_others_experts():
    spec = cflow.preset("arch2_4_combined", size="tiny", vocab_size=50, layers=4, dense_layers=2)
    names = [node.name for node in spec.graph.nodes if node.kind in ("dense", "experts")]
    assert names == ["dense.0", "dense.1", "experts.2", "experts.3"]
    assert_all_three_agree(with_large_weights(spec))
    with pytest.raises(cflow.CflowError, match="ignores dense_layers"):
        cflow.preset("ssm_ternary_moe", size="tiny", dense_width=32, dense_layers=1)


@pytest.mark.parametrize("seed", range(24))
def test_random_wirings(seed):
    assert_all_three_agree(with_large_weights(random_spec(seed), seed))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("make", [random_case, per_layer_case])
def test_the_reference_follows_the_equations(make, seed):
    case = make(seed)
    expected, clear = logits_by_equations(case.spec, case.weights, case.ids)
    found = cflow.reference_logits(case.model, case.ids)
    assert clear > 0
    np.testing.assert_allclose(found[:clear], expected[:clear], atol=1e-4, rtol=0)


def test_a_quantised_model_is_read_as_it_is_stored(shipped):
    text = "Once upon a time there was a little girl."
    reference = cflow.reference_logits(shipped, text)
    with cflow.Engine(shipped, activations="f32") as engine:  # which leaves a 16-bit KV cache
        np.testing.assert_allclose(engine.logits(text), reference, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [([], "empty"), ([2048], "out of range"), ([-1], "out of range"), ([1] * 9000, "8,192")],
)
def test_wrong_ids_are_refused(shipped, ids, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.reference_logits(shipped, ids)


def mixed_spec(kinds, name="standard"):
    return cflow.preset(name, size="tiny", vocab_size=50, layers=len(kinds), layer_kinds=kinds)


@pytest.mark.parametrize("name", ["arch2_4_combined", "arch1", "arch3", "ssm_ternary_moe"])
def test_a_spec_says_which_mixer_each_layer_has(name, tmp_path):
    model = with_large_weights(mixed_spec(list(MIXERS), name))
    assert [node.kind for node in model.spec.graph.nodes if node.kind in MIXERS] == list(MIXERS)
    assert_all_three_agree(model)
    cflow.save(model, tmp_path / "mixed.cflow")
    assert cflow.load(tmp_path / "mixed.cflow", skip_layers=[0]).spec.layer_kinds == tuple(MIXERS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_kinds": ["scan"]}, "names 1 kinds, but there are 6 layers"),
        ({"layer_kinds": ["dense"] * 6}, "Each of layer_kinds must be one of 'attention'"),
        ({"layer_kinds": "scan"}, "layer_kinds must be a list"),
        ({"layer_kinds": ["scan"] * 6, "wiring": "shared_blocks"}, "ignores layer_kinds"),
    ],
)
def test_wrong_layer_kinds_are_refused(changes, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.preset("standard", size="tiny", **changes)


@pytest.mark.parametrize("kind", MIXERS)
def test_no_mixer_keeps_a_stale_state_after_truncate(kind):
    model, rng = with_large_weights(mixed_spec([kind] * 2)), np.random.default_rng(1)
    with cflow.Engine(model, context=200) as engine:
        sequence = engine.sequence()
        sequence.append(IDS)
        for back in (1, 2, 15, 16, 17, 3, 9, 9, 18, 40):  # some go back twice in a row
            sequence.truncate(len(sequence.ids) - back)
            logits = sequence.append(rng.integers(50, size=rng.choice([1, back + 5])).tolist())
            expected = cflow.reference_logits(model, sequence.ids)[-1]
            np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
            if len(sequence.ids) < 45:
                sequence.append(IDS[:45])
