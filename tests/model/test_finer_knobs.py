"""Knobs for each layer, experts that stay on time, layers left out, and wirings of one's own."""

import numpy as np
import pytest
import torch

import cflow
from cflow.training.module import GraphModule
from equations import assert_engine_matches, logits_by_equations, per_layer_case

IDS = [5, 60, 700, 8, 9]


def logits_of(model, **options):
    with cflow.Engine(model, **options) as engine:
        return engine.logits(IDS)


@pytest.mark.parametrize("seed", range(12))
def test_the_engine_and_torch_follow_the_equations(seed):
    case = per_layer_case(seed)
    assert_engine_matches(case)
    expected, clear = logits_by_equations(case.spec, case.weights, case.ids)
    module = GraphModule(case.spec.graph)
    module.load_weights(case.weights)
    logits = module(torch.tensor([case.ids]))[0][0].detach().numpy()
    np.testing.assert_allclose(logits[:clear], expected[:clear], atol=1e-3, rtol=0)


@pytest.mark.parametrize("suffix", [".cflow", ".vflow", ".safetensors"])
def test_they_are_saved_and_can_still_be_changed(tmp_path, shipped, suffix):
    knobs = {"dense_delay": [0, 1, 0, 2, 1, 1], "top_k": [3, 2, 4, 3, 2, 1], "skip_layers": [2]}
    model = shipped.replace(**knobs, on_time_experts=1, routing="layer_input")
    cflow.save(model, tmp_path / f"model{suffix}")
    loaded = cflow.load(tmp_path / f"model{suffix}")
    assert loaded.spec == model.spec
    np.testing.assert_array_equal(logits_of(loaded), logits_of(model))
    np.testing.assert_array_equal(
        logits_of(loaded.replace(top_k=2)), logits_of(model.replace(top_k=2))
    )
    with pytest.raises(cflow.CflowError, match="needs other weights"):
        loaded.replace(skip_layers=[])


@pytest.mark.parametrize(
    "changes",
    [
        {"dense_delay": [1] * 6, "top_k": np.full(6, 3)},
        {"dense_delay": [0, 1, 1, 1, 1, 1]},
        {"routing": "layer_input"},
        {"on_time_experts": 1},
        {"skip_layers": [3]},
    ],
)
def test_a_file_keeps_each_knob(tmp_path, shipped, changes):
    model = shipped.replace(**changes)
    cflow.save(model, tmp_path / "model.cflow")
    assert cflow.load(tmp_path / "model.cflow").spec == model.spec


@pytest.mark.parametrize("storage", ["ram", "disk"])
def test_a_layer_that_was_left_out_can_be_put_back(storage):
    expected = logits_of(cflow.load("standard"))
    shorter = cflow.load("standard", skip_layers=[1, 4])
    assert np.abs(logits_of(shorter, storage=storage) - expected).max() > 0.1
    whole = shorter.replace(skip_layers=[])
    np.testing.assert_array_equal(logits_of(whole, storage=storage), expected)
    assert cflow.traffic(shorter.spec).layer_bytes * 6 == cflow.traffic(whole.spec).layer_bytes * 4


@pytest.mark.parametrize("name", ["arch1", "arch3", "arch5", "parallel_block"])
def test_every_wiring_delays_only_the_layers_that_are_named(name):
    none, every, one = (
        cflow.preset(name, dense_delay=delay).graph for delay in (0, 2, [0, 0, 0, 2, 0, 0])
    )
    for layer in range(6):
        expected = (every if layer == 3 else none)[f"dense.{layer}"]
        assert one[f"dense.{layer}"].inputs == expected.inputs
    assert one["dense.3"].inputs != none["dense.3"].inputs


def test_a_trace_ranks_late_experts_after_those_on_time(shipped):
    whole = cflow.trace(shipped.replace(top_k=4), IDS).routing.query("layer == 0")
    split = cflow.trace(shipped.replace(top_k=4, on_time_experts=3), IDS).routing.query(
        "layer == 0"
    )
    assert split.drop(columns="node").equals(whole.drop(columns="node"))
    assert set(split.query("rank == 3").node) == {"late_experts.0"}


@pytest.mark.parametrize(
    ("wiring", "routing", "shift", "mebibytes"),
    [
        ("delayed", "post_dense", 0, [16.5, 9.0, 6.75]),
        ("parallel", "post_dense", 0, [16.5, 13.5, 9.75]),
        ("parallel", "layer_input", 1, [9.0, 5.25, 5.25]),
    ],
)
def test_the_three_readings_of_the_paper(wiring, routing, shift, mebibytes):
    standard = cflow.preset("standard", wiring=wiring, routing=routing)
    specs = [
        standard.replace(dense_delay=dense + shift, expert_delay=expert)
        for dense, expert in [(0, 0), (1, 0), (1, 2)]
    ]
    assert [cflow.traffic(spec).path_bytes / 2**20 for spec in specs] == mebibytes


def test_the_original_wiring_written_again_is_not_another_wiring():
    def ordinary(net, scale=1):
        x = net.embedding()
        for _ in net.layers():
            x = net.attention(x) + x
            x = x + scale * net.dense(x)
            x = x + net.experts(x)
        return net.head(x)

    model = cflow.load("standard")
    assert model.replace(wiring=ordinary).origin == "trained for this wiring"
    assert model.replace(expert_delay=1, on_time_experts=2).origin == "trained for this wiring"
    for changes in ({"wiring": lambda net: ordinary(net, 0.5)}, {"skip_layers": [5]}, {"top_k": 3}):
        assert model.replace(**changes).origin == "trained for another wiring"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dense_delay": [0, 1]}, "2 numbers, but there are 6 layers"),
        ({"top_k": [2, 2, 2, 9, 2, 2]}, r"top_k\[3\] must be a whole number from 1 to 8"),
        ({"expert_delay": [0.5] * 6}, r"expert_delay\[0\] must be a whole number"),
        ({"dense_delay": {0: 1}}, "dense_delay must be a whole number"),
        ({"on_time_experts": 9}, "from 0 to 8"),
        ({"skip_layers": [6]}, "from 0 to 5"),
        ({"skip_layers": 3}, "must be a list"),
        ({"wiring": "ladder"}, "must be one of 'delayed'"),
    ],
)
def test_a_wrong_value_names_its_cause(shipped, changes, message):
    with pytest.raises(cflow.CflowError, match=message):
        shipped.replace(**changes)


def test_a_wiring_of_ones_own_is_told_how_to_read_a_list():
    def own(net):
        x = [net.embedding()]
        for l in net.layers():
            x.append(net.dense(x[max(l - net.spec.dense_delay, 0)]))
        return net.head(x[-1])

    with pytest.raises(cflow.CflowError, match=r'net.knob\("dense_delay"\)'):
        cflow.preset("standard", wiring=own, dense_delay=[0, 0, 0, 1, 1, 1])
    with pytest.raises(cflow.CflowError, match="no residual connection"):
        cflow.preset("standard", wiring=own, skip_layers=[2])


@pytest.mark.parametrize(
    "is_late",
    [
        lambda net: net.spec.dense_delay,
        lambda net: net.spec.dense_delay == 1,
        lambda net: net.spec.dense_delay != 0,
        lambda net: net.knob("dense_delay"),  # before the loop, where there is no layer yet
    ],
)
def test_a_list_is_never_silently_taken_for_one_number(is_late):
    def own(net):
        x, late = net.embedding(), bool(is_late(net))
        for _ in net.layers():
            h = x + net.attention(x)
            x = h + net.dense(x if late else h)
        return net.head(x)

    spec = cflow.preset("standard", wiring=own, dense_delay=1)
    with pytest.raises(cflow.CflowError, match=r'net.knob\("dense_delay"\)'):
        spec.replace(dense_delay=[1, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(
    "changes", [{"skip_layers": [0]}, {"skip_layers": [2]}, {"top_k": [1, 2, 2, 2, 2, 2]}]
)
def test_a_wiring_that_names_no_layers_takes_no_settings_for_them(changes):
    def own(net):
        x = net.embedding()
        for _ in range(net.spec.layers):
            x = x + net.experts(x)
        return net.head(x)

    spec = cflow.preset("standard", wiring=own)
    with pytest.raises(cflow.CflowError, match=r"loop over net.layers\(\)"):
        spec.replace(**changes)


def test_pruning_counts_both_parts_of_split_experts():
    whole = cflow.load("standard", quant="q8_0")
    split = whole.replace(expert_delay=1, on_time_experts=1)
    pruned = (
        cflow.prune(model, "stories", budget_bytes=700_000, method="magnitude")
        for model in (whole, split)
    )
    first, second = (model.spec.parameters for model in pruned)
    assert first == second < whole.spec.parameters
