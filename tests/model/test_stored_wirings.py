"""How a stored graph finds its wiring again, and knobs that a wiring ignores."""

import hashlib
import json
import pickle
from itertools import product

import numpy as np
import pytest

import cflow
from cflow.formats.shipped import shipped_specs
from cflow.model import wirings
from cflow.model.hyperparameters import Hyperparameters, settings_of
from cflow.model.net import Net
from cflow.model.presets import PRESETS
from cflow.model.spec import ModelSpec
from cflow.weights.sources import Arrays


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


@pytest.mark.parametrize("describe", [ModelSpec.to_json, ModelSpec.identity])
def test_the_stored_graph_wins_over_an_edited_wiring(monkeypatch, describe):
    spec = tiny("arch2_4_combined")
    data = describe(spec)
    monkeypatch.setitem(wirings.BUILT_IN, "delayed", wirings.parallel)
    monkeypatch.setitem(wirings.BUILT_IN, "another", wirings.delayed)  # never to be tried
    loaded = ModelSpec.from_json(data)
    assert loaded.graph == spec.graph
    with pytest.raises(cflow.CflowError, match="stored as a graph"):
        loaded.replace(dense_delay=2)


def test_a_wiring_of_a_later_release_loads_as_its_graph():
    spec = tiny()
    assert ModelSpec.from_json(spec.identity() | {"wiring": "not yet written"}) == spec


def as_the_first_release_stored(settings, wiring):
    """That release stored knobs that the wiring ignores, and no wiring's name."""
    graph = Net(Hyperparameters(**settings)).build(wiring)
    return {"spec": settings, "graph": graph.to_json()}


def test_a_file_without_a_name_gets_the_wiring_that_the_first_release_gave_it():
    """That release took the first built-in wiring that gave the stored graph. If that one ignores
    a stored knob, the file opens as its graph."""

    def stored_with(settings, wiring):
        try:
            return as_the_first_release_stored(settings, wiring)
        except cflow.CflowError:
            return None

    shapes = [(n, dense, expert) for n in (1, 2, 3) for dense in range(n + 1) for expert in (0, 1)]
    for name, (layers, dense, expert), experts in product(PRESETS, shapes, (8, 0)):
        if name.startswith("arch2") or (name == "ssm_ternary_moe" and not experts):
            continue
        knobs = {"dense_delay": dense, "expert_delay": expert, "top_k": 1, "expert_width": 8}
        settings = settings_of(tiny(name)) | knobs | {"layers": layers, "experts": experts}
        data = as_the_first_release_stored(settings, tiny(name).wiring)
        first = next(w for w in wirings.BUILT_IN.values() if stored_with(settings, w) == data)
        loaded = ModelSpec.from_json(data)
        assert loaded.graph.to_json() == data["graph"]
        if loaded.wiring is not first:
            with pytest.raises(cflow.CflowError, match="ignores"):
                cflow.ModelSpec(**settings, wiring=first)


def test_the_shipped_checkpoints_keep_their_wirings():
    for name, spec in shipped_specs().items():
        assert cflow.load_spec(name).wiring is spec.wiring


def test_a_specs_identity_is_the_first_releases():
    text = json.dumps([tiny(name).identity() for name in ("standard", "ssm_ternary_moe")])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "6a8d3793f07f54cd"


def deaf(net):
    x = net.embedding()
    return net.head(x + net.dense(x) + net.experts(x, top_k=2))


@pytest.mark.parametrize(
    "knob",
    [
        {"dense_delay": 1},
        {"expert_delay": [0, 0, 0, 1, 1, 1]},
        {"top_k": 1},
        {"routing": "pre_dense"},
        {"residual_scale": 0.5},
        {"post_norms": True},
    ],
    ids=str,
)
def test_a_knob_that_a_wiring_ignores_is_refused_but_its_files_open(knob):
    def deaf_in_layers(net):
        x = net.embedding()
        for _ in net.layers():
            x = x + net.dense(x) + net.experts(x, top_k=2)
        return net.head(x)

    spec = tiny(wiring=deaf_in_layers)
    for change in (
        lambda: spec.replace(**knob),
        lambda: cflow.ModelSpec(**settings_of(spec) | knob, wiring=deaf_in_layers),
        lambda: cflow.random_model(spec).replace(**knob),
    ):
        with pytest.raises(cflow.CflowError, match=f"ignores {next(iter(knob))}="):
            change()
    stored = as_the_first_release_stored(settings_of(spec) | knob, deaf_in_layers)
    assert ModelSpec.from_json(stored).replace(name="mine").graph == spec.graph


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("arch1", {"expert_delay": 1}, "no experts"),
        ("arch3", {"top_k": 1}, "no experts"),
        ("arch5", {"routing": "layer_input"}, "no experts"),
        ("ssm_ternary_moe", {"dense_delay": 1}, "no dense"),
        ("arch2_4_combined", {"wiring": "register"}, "ignores expert_delay=2"),
        ("arch2_4_sync", {"wiring": "scans_and_experts"}, "ignores dense_delay=1"),
    ],
)
def test_a_built_in_wiring_refuses_a_knob_that_it_has_no_block_for(name, changes, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        tiny(name, **changes)


def test_a_knob_that_a_wiring_reads_is_accepted():
    def needs_a_delay(net):
        x = [net.embedding()]
        x.append(x[0] + net.experts(x[0]))
        return net.head(x[1] + net.dense(x[1 // net.spec.dense_delay]))

    spec = tiny(wiring=needs_a_delay, dense_delay=1).replace(dense_delay=2, top_k=1)
    assert spec.graph["dense.0"].inputs == ("embedding",)
    assert (
        "dense_delay"
        in tiny("arch2_4_combined", wiring=deaf, dense_delay=0, expert_delay=0).graph.knobs
    )
    # The first layer has nothing earlier to read, so this delay is obeyed and changes nothing.
    assert tiny("arch1", dense_delay=[1, 0, 0, 0, 0, 0]).graph.nodes == tiny("arch1").graph.nodes


@pytest.mark.parametrize("name", ["standard", "arch1", "arch3", "arch5", "ssm_ternary_moe"])
def test_a_built_in_wiring_scales_every_update_and_can_normalise_it(name):
    """Halving each update gives what halving each block's last matrix gives."""
    spec = tiny(name, ternary=False)
    model = cflow.random_model(spec, quant="f32")
    halved = {
        key: model.weights.source.floats(tensor) / (2 if key.endswith((".out", ".down")) else 1)
        for key, tensor in spec.graph.tensors.items()
    }
    logits = []
    for each in (model.replace(residual_scale=0.5), model.with_weights(Arrays(halved))):
        with cflow.Engine(each, threads=1) as engine:
            logits.append(engine.logits([5, 6, 7]))
    np.testing.assert_allclose(*logits, atol=1e-4)
    graph = spec.replace(post_norms=True).graph
    blocks = {node.name for node in graph.nodes if node.kind in ("attention", "scan", "dense")}
    assert {node.kind for node in graph.nodes if blocks & set(node.inputs)} == {"norm"}
