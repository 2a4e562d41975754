import numpy as np
import pytest

import cflow
from cflow.formats.loading import model_named
from cflow.quants.formats import quantise
from cflow.weights.model import TRAINED, Card, Model
from cflow.weights.sources import Quantised

pytestmark = pytest.mark.filterwarnings("error")


def imported(tied=False):
    spec = cflow.preset("standard", size="tiny", layers=1, tied_head=tied)
    return Model(spec, cflow.random_model(spec, quant="f32").weights, card=Card(TRAINED))


def assert_rounded_once(model, original, quant, head_quant):
    graph = model.spec.graph
    for tensor in graph.tensors.values():
        if tensor.kind == "matrix":
            wanted = head_quant if tensor.name == graph.nodes[-1].table else quant
            values = original.weights.source.floats(tensor).reshape(-1, tensor.shape[1])
            assert model.weights.source.quant_of(tensor) == wanted
            np.testing.assert_array_equal(
                model.weights.source.floats(tensor).reshape(values.shape),
                quantise(values, wanted).floats(tensor.shape[1]),
            )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("suffix", [".cflow", ".safetensors"])
def test_the_head_has_its_own_format_which_survives_saving(tmp_path, tied, suffix):
    original = imported(tied)
    cflow.save(original, tmp_path / f"f32{suffix}")
    model = cflow.load(tmp_path / f"f32{suffix}", quant="q4_0", head_quant="q8_0")
    cflow.save(model, tmp_path / f"rounded{suffix}")
    for copy in (model, cflow.load(tmp_path / f"rounded{suffix}")):
        assert copy.quant == "q4_0+q8_0"
        assert_rounded_once(copy, original, "q4_0", "q8_0")


@pytest.mark.parametrize(("asked", "taken"), [("q4_k", "q5_0"), ("q6_k", "q8_0")])
def test_a_head_that_is_too_narrow_for_super_blocks_takes_their_stand_in(asked, taken):
    original = imported()
    assert_rounded_once(original.replace(quant="q4_0", head_quant=asked), original, "q4_0", taken)


def test_a_new_head_leaves_the_other_exceptions_as_they_are():
    original = imported()
    query = original.spec.graph.tensors["attention.0.query"]
    mixed = original.with_weights(Quantised(original.weights.source, "q4_0", {query.name: "q8_0"}))
    assert mixed.replace(head_quant="f32").weights.source.quant_of(query) == "q8_0"


def test_head_quant_alone_changes_only_the_head():
    original = imported()
    assert_rounded_once(original.replace(head_quant="q8_0"), original, "f32", "q8_0")
    assert original.replace(head_quant="f32").weights is original.weights
    assert model_named("standard", "tiny", None, head_quant="q8_0").quant == "q4_0+q8_0"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("quant", ["q4_0", "q5_0"])
def test_an_imported_head_keeps_8_bits_unless_the_user_asks_otherwise(tied, quant):
    original = imported(tied)
    rounded = original.replace(quant=quant)
    assert_rounded_once(rounded, original, quant, "q8_0")
    assert_rounded_once(rounded.replace(head_quant=quant), original, quant, quant)
    assert_rounded_once(original.replace(quant=quant, head_quant=quant), original, quant, quant)


def test_a_head_that_is_rounded_already_is_not_rounded_again():
    original = imported()
    rounded = original.replace(head_quant="q5_0").replace(quant="q4_0")
    assert_rounded_once(rounded, original, "q4_0", "q5_0")


@pytest.mark.slow
def test_calibrating_spares_the_head_too(story):
    own = cflow.load("standard", quant="f32")
    original = Model(own.spec, own.weights, own.tokenizer, Card(TRAINED))
    plain = cflow.calibrate(original, [story], max_tokens=8, head_quant="q4_0").weights.source
    spared = cflow.calibrate(original, [story], max_tokens=8).weights.source
    precise = original.replace(quant="q8_0").weights.source
    for name, tensor in own.spec.graph.tensors.items():
        expected = precise if name == own.spec.graph.nodes[-1].table else plain
        np.testing.assert_array_equal(spared.floats(tensor), expected.floats(tensor))


def test_weights_that_were_made_here_are_rounded_throughout():
    assert cflow.load("standard", quant="f32").replace(quant="q4_0").quant == "q4_0"
    assert cflow.random_model(imported().spec, quant="f32").replace(quant="q4_0").quant == "q4_0"


@pytest.mark.parametrize("wrong", ["ternary", "Q8", 8])
def test_a_format_that_no_head_can_have_is_refused(wrong):
    with pytest.raises(cflow.CflowError, match="head_quant must be one of"):
        imported().replace(head_quant=wrong)


@pytest.mark.filterwarnings("default")
def test_a_precise_head_saves_pythia(hub_model, story):
    model = hub_model("EleutherAI/pythia-160m")
    saved, ruined = model.replace(quant="q4_0"), model.replace(quant="q4_0", head_quant="q4_0")
    precise, saved, ruined = (
        cflow.perplexity(each, [story[:600]], threads=1).perplexity
        for each in (model.replace(quant="q8_0"), saved, ruined)
    )
    assert saved < 2 * precise < ruined
