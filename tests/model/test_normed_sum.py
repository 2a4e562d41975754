"""What the knobs mean in Gemma 4's wiring, which normalises the sum of its FFN and its experts."""

import dataclasses

import numpy as np
import pytest
import torch

import cflow
from cflow.analysis.dry_run import decode_plan
from cflow.model.hyperparameters import per_layer
from cflow.model.maths import gelu_tanh, rms_norm
from cflow.reference import weights_of
from cflow.training.module import GraphModule
from cflow.weights.sources import Arrays

IDS = np.random.default_rng(0).integers(50, size=20).tolist()
SPEC = cflow.ModelSpec(
    wiring="normed_sum",
    width=72,
    layers=4,
    vocab_size=50,
    heads=4,
    head_dim=16,
    dense_width=40,
    dense_widths=(40, 40, 80, 80),
    experts=5,
    expert_width=24,
    top_k=3,
    routing="pre_dense",
    activation="geglu_tanh",
    post_norms=True,
    layer_scalars=True,
    layer_embedding_width=12,
    logit_cap=2.0,
)
KNOBS = [
    {},
    {"dense_delay": 1, "expert_delay": 2},
    {"expert_delay": [3, 0, 1, 1], "on_time_experts": 1, "routing": "post_dense"},
    {"expert_delay": 1, "top_k": 1, "routing": "layer_input", "skip_layers": [1]},
]


@pytest.fixture(scope="module")
def model():
    rng, values = np.random.default_rng(0), {}
    for name, tensor in SPEC.graph.tensors.items():
        deviation = tensor.shape[1] ** -0.5 if len(tensor.shape) == 2 else 0.2
        values[name] = rng.normal(0.7 * (tensor.kind == "gain"), deviation, tensor.full_shape)
    return cflow.Model(SPEC, Arrays({name: v.astype(np.float32) for name, v in values.items()}))


def logits_by_equations(model, spec):
    """The equations of docs/architecture.md. Only the usual sublayers are taken from the graph."""
    w = {name: model.weights.source.floats(t) for name, t in SPEC.graph.tensors.items()}

    def block(name, x, **changes):
        node = SPEC.graph[name]
        return dataclasses.replace(node, **changes).forward(
            weights_of(node, model.weights.source), x
        )

    def norm(name, x):
        return rms_norm(x, w[f"{name}.norm"], spec.norm_eps)

    def update(l, f, routed, strongest):
        total = norm(f"post_dense.{l}", f)
        if strongest:
            weaker = spec.top_k - strongest
            e = block(f"experts.{l}", routed, top_k=strongest, weaker=weaker)
            total = total + norm(f"post_experts.{l}", e)
        return norm(f"post_ffn.{l}", total)

    x = first = w["embedding"][IDS]
    projected = norm("post_projection", x @ w["projection.matrix"].T / 72**0.5)
    p = np.hsplit((projected + 12**0.5 * w["layer_table"][IDS]) / 2**0.5, 4)
    h, on_the_way = [], []
    for l, delay in enumerate(per_layer(spec, "expert_delay")):
        arrived = sum(c for due, c in on_the_way if due == l)
        if l in spec.skip_layers:
            h.append(x)
            y = x + arrived
        else:
            h.append(x + norm(f"post_attention.{l}", block(f"attention.{l}", x)))
            f = block(f"dense.{l}", h[l - spec.dense_delay] if l >= spec.dense_delay else first)
            after_dense = h[l] + update(l, f, None, 0)
            routed = {"layer_input": x, "pre_dense": h[l], "post_dense": after_dense}[spec.routing]
            u = update(l, f, routed, spec.on_time_experts if delay else spec.top_k)
            on_the_way.append((l + delay, update(l, f, routed, spec.top_k) - u))
            y = h[l] + u + arrived
            gated = gelu_tanh(y @ w[f"layer_embedding.{l}.gate"].T) * p[l]
            y = y + norm(f"post_layer_embedding.{l}", gated @ w[f"layer_embedding.{l}.down"].T)
        scalar = w[f"layer.{l}.scalar"]
        x, on_the_way = scalar * y, [(due, scalar * c) for due, c in on_the_way if due > l]
    x = x + sum(c for _, c in on_the_way)
    return 2 * np.tanh(norm("head", x) @ w["embedding"].T / 2)


@pytest.mark.parametrize("knobs", KNOBS, ids=str)
def test_numpy_torch_and_the_engine_follow_the_equations(model, knobs):
    changed = model.replace(**knobs)
    expected, graph = logits_by_equations(model, changed.spec), changed.spec.graph
    np.testing.assert_allclose(cflow.reference_logits(changed, IDS), expected, atol=1e-4)
    with cflow.Engine(changed, context=len(IDS)) as engine:
        np.testing.assert_allclose(engine.logits(IDS), expected, atol=1e-4)
    module = GraphModule(graph).requires_grad_(False)
    module.load_weights({name: model.weights.source.floats(t) for name, t in graph.tensors.items()})
    np.testing.assert_allclose(module(torch.tensor([IDS]))[0][0], expected, atol=1e-4)


def test_a_delay_changes_when_the_experts_are_added_and_not_what_they_add(model):
    """Nothing reads the stream between the last layer's experts and the head."""
    plain = model.spec.replace(layer_embedding_width=0)
    late = plain.replace(expert_delay=[0, 0, 0, 2])
    a, b = (
        cflow.reference_logits(cflow.Model(s, model.weights.source), IDS) for s in (plain, late)
    )
    assert "c[3]" in {node.name for node in late.graph.nodes}
    np.testing.assert_allclose(a, b, atol=1e-5)


def test_late_experts_run_only_when_they_are_due():
    model = cflow.random_model(SPEC.replace(expert_delay=2))
    plan = decode_plan(model, cflow.machine("r6i.8xlarge"), 0, {"storage": "disk"})
    order = [(task.node, task.operator) for task in plan.tasks]
    read, used = (order.index(("experts.0", operator)) for operator in ("read", "gate_up"))
    assert read < order.index(("dense.0", "down")) < order.index(("attention.2", "out")) < used


def test_a_token_reads_one_row_of_the_per_layer_table():
    small, large = (SPEC.replace(vocab_size=n, tied_head=False) for n in (64, 64_000))
    read = [cflow.traffic(spec, quant="q8_0").streamed_bytes for spec in (small, large)]
    head_row_bytes = 3 * 34  # 72 weights take three quant blocks
    assert read[1] - read[0] == (64_000 - 64) * head_row_bytes


def test_the_soft_cap_does_not_hide_logits_that_overflow(model):
    values = model.weights.source.values | {"head.norm": np.full(72, np.inf, np.float32)}
    engine = cflow.Engine(cflow.Model(SPEC, Arrays(values)), context=len(IDS))
    with engine, pytest.raises(cflow.CflowError, match="NaN"):
        engine.logits(IDS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"wiring": "delayed"}, "ignores layer_scalars"),
        ({"wiring": "delayed", "layer_scalars": False}, "ignores layer_embedding_width"),
        ({"dense_width": 64}, "dense_widths must"),
        ({"dense_widths": (40, 80)}, "dense_widths must"),
        ({"logit_cap": 0.0}, "logit_cap"),
    ],
)
def test_settings_that_do_not_fit_are_refused(changes, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        SPEC.replace(**changes)
