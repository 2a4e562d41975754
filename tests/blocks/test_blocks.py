"""The table of kinds of block, and a norm as a node of its own."""

import ast
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import cflow
import cflow_lab
from cflow.analysis.accesses import shard_traces
from cflow.analysis.cost import kv_bytes
from cflow.analysis.dry_run import decode_plan
from cflow.blocks.kinds import KINDS, MIXERS, SUBLAYERS
from cflow.model.nodes import Mixer
from cflow.plan.runs import Moment
from cflow.training.module import GraphModule
from cflow.weights.model import Model
from cflow.weights.sources import Arrays

WIDTH = 72  # not a whole number of vectors, so that padding matters
MACHINE = "r6i.8xlarge"
IDS = [3, 1, 4, 1, 5, 9, 2, 6]


def with_norms(net):
    """Norms that read the embedding, a block, a sum and a norm; and that are read by a block, a
    sum, a norm and the head."""
    x = net.norm(net.embedding(), name="first")
    x = net.norm(x + net.norm(net.dense(x), name="after"), name="stream")
    return net.head(net.norm(x, name="last", norm="layer", norm_eps=0.1))


def small_spec(wiring=with_norms, **changes):
    shape = {"width": WIDTH, "layers": 1, "vocab_size": 50, "heads": 2, "dense_width": 40}
    return cflow.ModelSpec(wiring=wiring, activation="relu", **shape, **changes)


def random_weights(spec):
    rng = np.random.default_rng(0)
    tensors = spec.graph.tensors
    return {name: rng.normal(0.1, 0.5, t.shape).astype(np.float32) for name, t in tensors.items()}


def transcription(weights, kind):
    """`with_norms`, in float64."""
    w = {name: values.astype(np.float64) for name, values in weights.items()}

    def norm(x, name, kind=kind, eps=1e-5):
        if kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * w[f"{name}.norm"]
        return x + w[f"{name}.norm_bias"] if kind == "layer" else x

    x = norm(w["embedding"][IDS], "first")
    f = np.maximum(norm(x, "dense.0") @ w["dense.0.up"].T, 0) @ w["dense.0.down"].T
    x = norm(x + norm(f, "after"), "stream")
    return norm(norm(x, "last", "layer", 0.1), "head") @ w["embedding"].T


def logits_of(model, **options):
    with cflow.Engine(model, context=16, **options) as engine:
        return engine.logits(IDS)


@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_norm_nodes_follow_their_equations_in_the_engine_and_in_torch(kind):
    spec = small_spec(norm=kind)
    weights = random_weights(spec)
    expected = transcription(weights, kind)
    logits = logits_of(Model(spec, Arrays(weights)))
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    module = GraphModule(spec.graph)
    module.load_weights(weights)
    np.testing.assert_allclose(module(torch.tensor([IDS]))[0][0].detach(), expected, atol=2e-4)


@pytest.mark.parametrize("suffix", [".cflow", ".vflow", ".safetensors"])
def test_norm_nodes_survive_a_file_and_the_disk_tier(tmp_path, suffix):
    model = cflow.random_model(small_spec())
    cflow.save(model, tmp_path / f"norms{suffix}")
    loaded = cflow.load(tmp_path / f"norms{suffix}")
    assert loaded.spec.graph == model.spec.graph
    streamed = logits_of(loaded, storage="disk", stream="all", threads=2)
    np.testing.assert_array_equal(streamed, logits_of(model))


def test_a_norm_node_is_counted_in_traffic_misses_and_time():
    plain = small_spec(lambda net: net.head(net.embedding()))
    normed = small_spec(lambda net: net.head(net.norm(net.embedding())))
    gain_bytes = 4 * 96  # padded to whole vectors
    assert cflow.traffic(normed).streamed_bytes == cflow.traffic(plain).streamed_bytes + gain_bytes
    assert cflow.traffic(normed).layer_bytes == 0
    missed = cflow.misses(normed, machine=MACHINE, warm=False).by_node["norm.0"][0]
    assert missed == -(-4 * WIDTH // 64)  # the gain; its input has just been written
    before, after = (cflow.predict(spec, machine=MACHINE).seconds for spec in (plain, normed))
    assert after > before


def test_a_norm_keeps_its_inputs_width():
    def narrow(net):
        return net.head(net.dense(net.norm(net.dense(net.embedding(), width=8))))

    assert small_spec(narrow).graph["norm.0"].width == 8
    with pytest.raises(cflow.CflowError, match="is a norm, so its width"):
        small_spec(lambda net: net.head(net.norm(net.embedding(), width=8)))


def plan_of(spec):
    return decode_plan(cflow.random_model(spec), cflow.machine(MACHINE), 0, {})


def test_a_sum_is_fused_with_the_norm_node_that_reads_it():
    tasks = plan_of(small_spec()).tasks
    assert "sum" not in {task.operator for task in tasks}
    assert [task.node for task in tasks if getattr(task.operands, "total", 0)] == ["stream"]


@pytest.mark.parametrize("kind", KINDS.values())
def test_every_kind_has_one_home_with_all_its_parts(kind):
    assert kind.__module__ == f"cflow.blocks.{kind.kind}.node"
    assert callable(kind.home("tasks").lower) and callable(kind.home("in_torch").forward)
    assert kind.title and kind.purpose


def test_two_kinds_may_have_operators_of_one_name(monkeypatch):
    spec = small_spec(lambda net: net.head(net.block("short_conv", net.embedding())))
    before = cflow.misses(spec, machine=MACHINE, warm=False)
    for kind in KINDS.keys() - {"short_conv"}:
        monkeypatch.setitem(KINDS[kind].home("tasks").OPERATORS, "gate", None)
    assert cflow.misses(spec, machine=MACHINE, warm=False) == before


@pytest.mark.parametrize("kind", SUBLAYERS)
def test_a_nodes_statement_makes_the_node_again(kind):
    sizes = {"experts": 3, "expert_width": 8, "top_k": 2}
    inputs = "net.embedding()"
    if kind == "layer_embedding":
        inputs += ", net.value('embedding')"
    options = f", hidden={WIDTH}" if kind == "layer_embedding" else ""
    spec = small_spec(
        lambda net: net.head(eval(f"net.block({kind!r}, {inputs}{options})")), **sizes
    )
    line = spec.graph.nodes[1].statement(inputs)
    assert small_spec(lambda net: net.head(eval(line)), **sizes).graph == spec.graph


@pytest.mark.parametrize("options", [{}, {"scale": 3.0}, {"width": 32}])
def test_an_embeddings_statement_keeps_its_scale_and_its_width(options):
    spec = small_spec(lambda net: net.head(net.embedding(**options)), tied_head=False)
    line = spec.graph.nodes[0].statement("")
    assert small_spec(lambda net: net.head(eval(line)), tied_head=False).graph == spec.graph


def test_a_mixer_that_does_not_say_whether_it_can_be_rewound_cannot_be_made():
    @dataclass(frozen=True, kw_only=True)
    class Forgetful(Mixer):
        def apply(self, w, x):
            return x

        def state_bytes(self, context, value_bytes):
            return 4

        state_read_bytes = state_bytes

    with pytest.raises(TypeError, match="rewind_positions"):
        Forgetful(**vars(small_spec().graph["after"]))


def test_a_task_with_no_entry_is_refused_by_the_simulator_and_the_cost_model():
    plan = plan_of(small_spec())
    task = replace(plan.tasks[0], operator="novel")
    with pytest.raises(NotImplementedError, match="'novel'"):
        list(shard_traces(plan, task, 0, Moment(0, 0, {})))
    with pytest.raises(NotImplementedError, match="'novel'"):
        kv_bytes(task, 1, 0)


def test_results_call_attentions_main_task_attend():
    spec = small_spec(lambda net: net.head(net.attention(net.embedding())))
    assert "attend" in {task.operator for task in plan_of(spec).tasks}
    assert "attention attend" in cflow.misses(spec, machine=MACHINE).by_operator
    with cflow.Engine(cflow.random_model(spec)) as engine:
        assert "attend" in {span.operator for span in cflow.timeline(engine).spans}


@pytest.mark.parametrize("divisor", [0, "2"])
def test_a_value_cannot_be_divided_by_nonsense(divisor):
    with pytest.raises(cflow.CflowError, match="'embedding' can be divided only"):
        small_spec(lambda net: net.head(net.embedding() / divisor))


def names_of_kinds_tested_in(source):
    """Kinds' names that it compares with a `.kind`, and mixers' classes that it imports."""
    classes = {kind.__name__ for kind in MIXERS.values()}
    for part in ast.walk(ast.parse(source)):
        if isinstance(part, ast.ImportFrom):
            yield from (alias.name for alias in part.names if alias.name in classes)
        elif isinstance(part, ast.Compare) and "kind" in ast.unparse(part):
            words = (word.value for word in ast.walk(part) if isinstance(word, ast.Constant))
            yield from (word for word in words if word in KINDS)


def test_no_code_outside_a_kinds_home_tests_for_its_name():
    offender = "from nodes import Scan\nif node.kind in ('dense', 'other'): pass"
    assert list(names_of_kinds_tested_in(offender)) == ["Scan", "dense"]
    found = {
        path.name: names
        for package in (cflow, cflow_lab)
        for path in Path(package.__file__).parent.rglob("*.py")
        if not path.is_relative_to(Path(cflow.__file__).parent / "blocks")
        and (names := list(names_of_kinds_tested_in(path.read_text(encoding="utf-8"))))
    }
    assert not found
