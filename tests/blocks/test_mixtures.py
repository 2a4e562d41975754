"""The variants of routers, experts and FFNs: NumPy, torch and the engine agree on each."""

import numpy as np
import pytest

import cflow
from blocks.test_reference_logits import IDS, assert_all_three_agree, with_large_weights
from cflow.runtime.options import options_for
from cflow.runtime.step_size import prompt_plan
from cflow.weights.sources import Arrays
from equations import decoded_logits, mean_kl

VARIANTS = {
    "own norm": {"router_norm": True, "expert_scales": True, "routing": "pre_dense"},
    "shared expert": {"shared_expert": True, "routing": "pre_dense", "dense_delay": 1},
    "biases": {"router_bias": True, "expert_bias": True, "activation": "clamped_swiglu"},
    "sigmoid": {"router_function": "sigmoid", "choice_bias": True, "routed_scale": 2.5},
}
ALL = {key: value for variant in VARIANTS.values() for key, value in variant.items()}


def mixture(**changes):
    shape = {"width": 44, "layers": 3, "vocab_size": 50, "heads": 2, "dense_width": 37}
    shape |= {"experts": 70, "expert_width": 35, "top_k": 5}
    return with_large_weights(cflow.ModelSpec(**shape | changes))


def with_tensors(model, change):
    values = model.weights.source.values
    return model.with_weights(Arrays({name: change(name, v) for name, v in values.items()}))


@pytest.mark.parametrize(
    "changes",
    [
        *VARIANTS.values(),
        ALL | {"expert_delay": 1, "on_time_experts": 2, "renormalise": False, "norm": "layer"},
        {"choice_bias": True, "renormalise": False},
    ],
)
def test_numpy_torch_and_the_engine_agree(changes):
    def past_the_clamp(name, values):
        return 25 * values if name.endswith(("gate_bias", "up_bias")) else values

    model = mixture(**changes)
    assert_all_three_agree(with_tensors(model, past_the_clamp))


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2, "tile": (8, 32)},
        {"storage": "disk", "stream": "all"},
        {"storage": "disk", "expert_cache_bytes": 1 << 20, "lookahead": 1},
    ],
)
def test_where_the_weights_are_kept_changes_no_logit(options, tmp_path):
    model = mixture(**ALL, expert_delay=1, on_time_experts=2)
    with cflow.Engine(model, threads=1, context=12) as engine:
        expected = engine.logits(IDS[:12])
    cflow.save(model, tmp_path / "mixture.cflow")
    with cflow.Engine(cflow.load(tmp_path / "mixture.cflow"), context=12, **options) as engine:
        np.testing.assert_array_equal(decoded_logits(engine, IDS[:12]), expected)


@pytest.mark.slow
def test_the_retrofit_repairs_a_delay_of_biased_experts(shipped, story):
    made = mixture(**ALL | {"dense_delay": 0}, experts=6, vocab_size=shipped.spec.vocab_size)
    model = cflow.Model(made.spec, made.weights, shipped.tokenizer, shipped.card)
    repaired = cflow.retrofit(model, [story], expert_delay=1, layers=[0, 1], max_tokens=1024)
    ids = shipped.tokenizer.encode(story).ids[:64]
    ideal = cflow.reference_logits(model, ids)
    delayed = model.replace(expert_delay=repaired.spec.expert_delay)
    after, before = (mean_kl(ideal, cflow.reference_logits(m, ids)) for m in (repaired, delayed))
    assert after < before


@pytest.mark.parametrize("score", [0.0, np.inf])
def test_equal_scores_choose_the_first_experts(score):
    def equal(name, values):
        return np.full_like(values, score if "bias" in name else 0) if "router" in name else values

    model = with_tensors(mixture(router_bias=True, router_function="sigmoid", layers=1), equal)
    routes = cflow.trace(model, IDS[:2]).routing
    assert routes["expert"].tolist() == [0, 1, 2, 3, 4] * 2


def test_a_damaged_router_gives_an_error_and_no_crash():
    model = with_tensors(mixture(), lambda name, v: v * np.nan if "router" in name else v)
    with cflow.Engine(model, context=2) as engine, pytest.raises(cflow.CflowError, match="NaN"):
        engine.logits(IDS[:2])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shared_expert": True, "dense_width": 0}, "dense FFN beside the experts"),
        ({"shared_expert": True, "dense_bias": True}, "cannot have a bias"),
        ({"router_function": "tanh"}, "router_function"),
    ],
)
def test_wrong_mixtures_are_refused(changes, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        mixture(**changes)


@pytest.mark.parametrize(("experts", "tokens"), [(8, 64), (32, 128), (512, 256)])
def test_a_prompts_steps_grow_with_the_experts(experts, tokens):
    model = cflow.random_model(mixture(experts=4, top_k=4).spec.replace(experts=experts))
    assert prompt_plan(model.spec.graph, model.layout(), options_for(model)).tokens == tokens
