"""The settings cache_bias, cached_experts and expert_quant."""

import pytest

import cflow
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import Shelf
from lab import control, open_view, settled

KNOBS = {"cache_bias": 0.3, "cached_experts": 3, "quant": "q8_0", "expert_quant": "q4_0"}


def logits(model):
    with cflow.Engine(model) as engine:
        return engine.logits(range(1, 12))


@pytest.mark.parametrize("which", [{"preset": "standard"}, {"model": "standard"}])
def test_they_give_the_model_that_load_gives_and_so_does_their_python(which):
    subject, scope = Shelf().subject(Settings(**which, **KNOBS)), {"cflow": cflow}
    exec(subject.python, scope)
    expected = logits(cflow.load("standard", **KNOBS))
    assert (logits(subject.model) == expected).all() and (logits(scope["model"]) == expected).all()


def test_random_weights_take_them_too_and_a_dense_model_ignores_the_format():
    subject, scope = Shelf().subject(Settings(size="paper", **KNOBS)), {"cflow": cflow}
    exec(subject.python, scope)
    assert subject.model.quant == scope["model"].quant == "q4_0+q8_0"
    assert Shelf().subject(Settings(preset="arch1", expert_quant="q8_0")).model.quant == "q4_0"


def test_their_controls_follow_and_the_quality_tab_sees_the_bias(workbench):
    bench = workbench(preset="standard")
    assert control(bench, "cached_experts").disabled
    control(bench, "cache_bias").value = 0.4
    settled(bench)
    assert control(bench, "cached_experts").value == 4
    assert open_view(bench, "divergence").data.kl.iloc[-1] > 1e-3
    assert "The cache bias is" in settled(bench, cache_bias=[0, 0, 0.1, 0.1, 0.25, 0.25])
    assert control(bench, "cache_bias").value == 0.25


@pytest.mark.parametrize("bias", [0.2, (0, 0, 0.1, 0.1, 0.2, 0.2)])
def test_a_bias_outlasts_a_change_of_size(bias):
    assert Settings(cache_bias=bias).moved(size="paper").cache_bias == bias
    assert Settings(cache_bias=bias).moved(size="deep").cache_bias == 0.2
