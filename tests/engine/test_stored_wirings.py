"""How a stored graph finds its wiring again, and knobs that a wiring ignores."""

import hashlib
import json
import pickle
import warnings
from itertools import product

import pytest

import cflow
from cflow.formats.shipped import shipped_specs
from cflow.model import wirings
from cflow.model.presets import PRESETS
from cflow.model.spec import describe_spec, spec_from_json, spec_to_json


def tiny(name="standard", **changes):
    return cflow.preset(name, size="tiny", **changes)


@pytest.mark.parametrize("suffix", [".cflow", ".safetensors"])
def test_a_file_keeps_its_wiring_where_another_gives_the_same_graph(tmp_path, suffix):
    spec = tiny("parallel_block", dense_delay=0, layers=2)
    assert spec.graph == tiny(layers=2).graph
    cflow.save(cflow.random_model(spec), tmp_path / f"model{suffix}")
    loaded = cflow.load(tmp_path / f"model{suffix}", dense_delay=1)
    assert loaded.spec.graph == tiny("parallel_block", layers=2).graph
    assert pickle.loads(pickle.dumps(spec)).wiring is wirings.parallel


@pytest.mark.parametrize("describe", [describe_spec, spec_to_json])
def test_the_stored_graph_wins_over_an_edited_wiring(monkeypatch, describe):
    spec = tiny("arch2_4_combined")
    data = describe(spec)
    monkeypatch.setitem(wirings.BUILT_IN, "delayed", wirings.parallel)
    monkeypatch.setitem(wirings.BUILT_IN, "another", wirings.delayed)  # never to be tried
    loaded = spec_from_json(data)
    assert loaded.graph == spec.graph
    with pytest.raises(cflow.CflowError, match="stored as a graph"):
        loaded.replace(dense_delay=2)


def test_a_wiring_of_a_later_release_loads_as_its_graph():
    spec = tiny()
    assert spec_from_json(spec_to_json(spec) | {"wiring": "not yet written"}) == spec


def test_a_file_without_a_name_gets_the_wiring_that_the_first_release_gave_it():
    """That release took the first built-in wiring that gave the stored graph."""

    def graph_with(spec, wiring):
        try:
            return spec.replace(wiring=wiring).graph
        except cflow.CflowError:
            return None

    shapes = [(n, dense, expert) for n in (1, 2, 3) for dense in range(n + 1) for expert in (0, 1)]
    for name, (layers, dense, expert), experts in product(PRESETS, shapes, (8, 0)):
        if name.startswith("arch2") or (name == "ssm_ternary_moe" and not experts):
            continue
        knobs = {"dense_delay": dense, "expert_delay": expert, "top_k": 1, "expert_width": 8}
        spec = tiny(name, layers=layers, experts=experts, **knobs)
        first = next(w for w in wirings.BUILT_IN.values() if graph_with(spec, w) == spec.graph)
        assert spec_from_json(spec_to_json(spec)).wiring is first, spec


def test_the_shipped_checkpoints_keep_their_wirings():
    for name, spec in shipped_specs().items():
        assert cflow.load_spec(name).wiring is spec.wiring


def test_a_specs_identity_is_the_first_releases():
    text = json.dumps([spec_to_json(tiny(name)) for name in ("standard", "ssm_ternary_moe")])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "6a8d3793f07f54cd"


def deaf(net):
    x = net.embedding()
    return net.head(x + net.dense(x) + net.experts(x, top_k=2))


@pytest.mark.parametrize("knob", ["dense_delay", "expert_delay", "top_k"])
def test_a_knob_that_a_wiring_ignores_gives_a_warning(knob):
    spec = tiny(wiring=deaf)
    for change in (
        lambda: spec.replace(**{knob: 1}),
        lambda: tiny(wiring=deaf, **{knob: 1}),
        lambda: cflow.random_model(spec).replace(**{knob: 1}).spec,
    ):
        with pytest.warns(UserWarning, match=f"{knob}=1 has no effect"):
            assert change().graph == spec.graph


def test_a_knob_that_a_wiring_reads_or_that_is_unchanged_gives_none():
    def needs_a_delay(net):
        x = [net.embedding()]
        x.append(x[0] + net.experts(x[0]))
        return net.head(x[1] + net.dense(x[1 // net.spec.dense_delay]))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tiny(wiring=needs_a_delay, dense_delay=1).replace(dense_delay=2, top_k=1)
        tiny("arch2_4_combined", wiring=deaf).replace(dense_delay=1, expert_delay=0, top_k=2)
        tiny("arch1", expert_delay=1)
