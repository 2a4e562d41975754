"""`expert_quant` gives the routed experts a format of their own."""

import numpy as np
import pytest

import cflow
from cflow.quants.formats import quantise
from cflow_lab.cli import main
from equations import mean_kl


@pytest.fixture(scope="module")
def original():
    return cflow.random_model(cflow.preset("standard", size="tiny", layers=2), quant="f32")


def assert_rounded_once(model, original, rest, experts):
    for tensor in model.spec.graph.tensors.values():
        if tensor.kind == "matrix":
            values = original.weights.source.floats(tensor).reshape(-1, tensor.shape[1])
            expected = quantise(values, experts if tensor.experts else rest)
            np.testing.assert_array_equal(
                model.weights.source.floats(tensor).reshape(values.shape),
                expected.floats(tensor.shape[1]),
            )


def test_only_the_experts_change_and_always_from_the_original(original):
    alone = original.replace(expert_quant="q4_0")
    assert_rounded_once(alone, original, "f32", "q4_0")
    assert alone.rounding == {"quant": "f32", "expert_quant": "q4_0"}
    again = original.replace(quant="q4_0", skip_layers=[1]).replace(expert_quant="q8_0")
    assert_rounded_once(again.replace(skip_layers=[]), original, "q4_0", "q8_0")
    assert again.rounding == {"quant": "q4_0", "expert_quant": "q8_0"}
    assert original.replace(expert_quant="f32").weights is original.weights


def test_rounding_names_the_format_and_not_the_stand_in_of_narrow_matrices(original):
    model = cflow.random_model(original.spec.replace(expert_width=256), quant="f32")
    model = model.replace(expert_quant="q4_k")
    assert (model.quant, model.rounding["expert_quant"]) == ("f32+q4_k+q5_0", "q4_k")


def test_convert_writes_it_and_the_engine_runs_it(original, tmp_path):
    source, out = str(tmp_path / "f32.cflow"), str(tmp_path / "mixed.cflow")
    cflow.save(original, source)
    assert main(["convert", source, out, "--quant=q8_0", "--expert-quant=q4_0"]) == 0
    model, ids = cflow.load(out), [1, 2, 3]
    assert_rounded_once(model, original, "q8_0", "q4_0")
    with cflow.Engine(model, context=3) as engine:
        assert mean_kl(cflow.reference_logits(model, ids), engine.logits(ids)) < 1e-3


def test_a_sweep_takes_it(original, tmp_path):
    grid = {"expert_quant": ["q8_0", "q4_0"], "machine": "xeon-e5-2650", "context": 8}
    table = cflow.sweep(original, grid, measure="fit", out=tmp_path / "sweep.jsonl")
    assert table["stored_as"].tolist() == ["f32+q8_0", "f32+q4_0"]
