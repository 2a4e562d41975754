"""Attention: its teams of workers, the tokens that share a step, and the 8-bit KV cache."""

import random

import numpy as np
import pytest

import attention_by_hand as by_hand
import cflow
from cflow.analysis.cost import kv_bytes
from cflow.analysis.model_bytes import kv_cache_bytes
from cflow.model.isolated import only_blocks
from cflow.model.net import Net
from cflow.plan.plan import Arena
from cflow.plan.planner import make_plan
from cflow.runtime.options import options_for
from equations import decoded_logits

IDS = [(7 * i + i // 50) % 50 for i in range(200)]  # over four chunks of the KV cache
LAPTOP = cflow.machine(cores=4, ghz=3, ram_gb=16, memory="DDR4-3200")


def attention_only(heads, kv_heads, head_dim=32, quant="f32", layers=1, **settings):
    spec = only_blocks(Net.attention, width=64, layers=layers, vocab_size=50, head_dim=head_dim)
    return cflow.random_model(spec.replace(heads=heads, kv_heads=kv_heads, **settings), quant=quant)


def plan_of(model, tokens=1, **options):
    return make_plan(model.spec.graph, model.layout(), options_for(model, **options), tokens)


@pytest.mark.parametrize("tokens", [1, 4, 64])
@pytest.mark.parametrize(
    ("threads", "kv_heads", "teams"),
    [(2, 8, 2), (8, 8, 8), (8, 4, 4), (16, 4, 4), (16, 8, 8), (16, 6, 2), (12, 8, 4), (8, 3, 1)],
)
def test_a_team_waits_only_for_its_own_heads(threads, kv_heads, teams, tokens):
    plan = plan_of(attention_only(4 * kv_heads, kv_heads), tokens, threads=threads)
    tasks, head_rows = plan.tasks, 6 * 32
    attends = [index for index, task in enumerate(tasks) if task.operator == "attend"]
    assert len(attends) == teams
    assert [worker for i in attends for worker in tasks[i].owners] == list(range(threads))
    heads = [range(tasks[i].operands.first_head, tasks[i].operands.last_head) for i in attends]
    assert [head for part in heads for head in part] == list(range(kv_heads))
    for index, part in zip(attends, heads, strict=True):
        before = [task for i, task in enumerate(tasks) if plan.closures[index] >> i & 1]
        (qkv,), (rope,) = ([t for t in before if t.operator == name] for name in ("qkv", "rope"))
        rows = qkv.operands.rows.first, qkv.operands.rows.last
        assert rows == (part.start * head_rows, part.stop * head_rows)
        assert (rope.operands.first_head, rope.operands.last_head) == (part.start, part.stop)
        assert {*qkv.owners, *rope.owners} <= set(tasks[index].owners)
    out = next(index for index, task in enumerate(tasks) if task.operator == "out")
    assert plan.closures[out] == (1 << out + 1) - 1  # it waits for every task before it


@pytest.mark.parametrize("kv_cache", ["float", "int8"])
@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "window"), [(4, 64, None), (3, 64, 70), (2, 40, None)]
)
def test_no_way_of_sharing_out_the_work_changes_a_logit(kv_cache, kv_heads, head_dim, window):
    model = attention_only(2 * kv_heads, kv_heads, head_dim, "q8_0", layers=2, window=window)
    dice, common = random.Random(kv_heads), {"kv_cache": kv_cache, "context": len(IDS)}
    with cflow.Engine(model, threads=1, **common) as engine:
        expected = decoded_logits(engine, IDS)
    for options in [
        {"threads": 2, "kv_layout": "strided"},
        {"threads": 3, "schedule": "barrier"},
        {"threads": 8},
        {"threads": 16},
    ]:
        with cflow.Engine(model, sequences=3, **options, **common) as engine:
            np.testing.assert_array_equal(engine.logits(IDS), expected)
            texts = [IDS[:length] for length in (66, 3, 65)]
            for logits, text in zip(engine.batch_logits(texts), texts, strict=True):
                np.testing.assert_array_equal(logits, expected[: len(text)])
            with engine.take_over() as executor:
                start = 0
                while start < len(IDS):
                    stop = min(start + dice.choice([1, 2, 3, 5, 8, 9, 30]), len(IDS))
                    step = [(IDS[at], at, 1) for at in range(start, stop)]
                    logits = np.concatenate([part.copy() for part in executor.forward(step)])
                    np.testing.assert_array_equal(logits, expected[start:stop])
                    start = stop


@pytest.mark.parametrize(("head_dim", "window"), [(64, None), (24, 70), (96, None), (128, 70)])
def test_the_8_bit_cache_matches_numpy(head_dim, window):
    model = attention_only(4, 2, head_dim, window=window)
    spec = model.spec
    w = {name: model.weights.source.floats(t) for name, t in spec.graph.tensors.items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + spec.norm_eps) * w[name]

    def rope(x):
        half = head_dim // 2
        angles = np.arange(len(IDS))[:, None, None] * spec.rope_theta ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["embedding"][IDS]
    normed = norm(x, "attention.0.norm")
    q, k, v = (
        (normed @ w[f"attention.0.{role}"].T).reshape(len(IDS), -1, head_dim)
        for role in ("query", "key", "value")
    )
    q, k = rope(q), rope(k)

    def logits(k, v):
        mixed = [by_hand.attention(q[t], k[: t + 1], v[: t + 1], window) for t in range(len(IDS))]
        y = x + np.reshape(mixed, (len(IDS), -1)) @ w["attention.0.out"].T
        return norm(y, "head.norm") @ w["embedding"].T

    with cflow.Engine(model, kv_cache="int8", context=len(IDS)) as engine:
        found = engine.logits(IDS)
        keys, values = (part[: len(IDS), :, :head_dim] for part in stored_vectors(engine, head_dim))
    rotation = by_hand.hadamard_matrix(head_dim)
    np.testing.assert_allclose(rotation @ rotation, np.eye(head_dim), atol=1e-6)
    anchors = keys[np.arange(len(IDS)) // 64 * 64]
    factors = (np.vecdot(k @ rotation, anchors) / np.vecdot(anchors, anchors))[..., None]
    factors[::64] = 0
    for exact, kept, stored in ((k, factors * anchors, keys), (v, 0, values)):
        step = np.abs(exact @ rotation - kept).max(axis=-1, keepdims=True) / 127
        assert (np.abs(stored - exact @ rotation) <= 0.51 * step).all()
    keys, values = keys @ rotation, values @ rotation
    # A number that lies half-way between two codes may go either way, and changes its whole vector.
    assert np.isclose(values, by_hand.rounded_for_cache(v), atol=1e-5).mean() > 0.98
    np.testing.assert_allclose(found, logits(keys, values), atol=2e-4)
    assert np.abs(found - logits(k, v)).max() > 2e-3  # so the rounding is being tested


def stored_vectors(engine, head_dim):
    """The keys and the values in an 8-bit cache of two heads, still rotated, each as [position,
    head, dim]."""
    dim = -(-head_dim // 32) * 32
    keys = [("keys", "i1", (dim, 64)), ("key_words", "u4", (1, 64))]
    values = [("values", "i1", (64, dim)), ("value_scales", "f4", (64, 1))]
    chunks = engine.executor.kv_cache.view(keys + values).reshape(2, -1)
    scales, factors = (chunks["key_words"] & 0xFFFF0000), (chunks["key_words"] << 16)
    rests = chunks["keys"] * scales.view("f4")
    parts = (
        (rests + factors.view("f4") * rests[..., :1]).swapaxes(2, 3),
        chunks["values"] * chunks["value_scales"],
    )
    return [part.reshape(2, -1, dim).swapaxes(0, 1) for part in parts]


def test_every_instrument_counts_the_8_bit_caches_bytes():
    model, context = attention_only(4, 2, 64, "q8_0"), 1024
    size_bytes = context * 2 * 2 * (64 + 4)  # a key and a value for each of two heads, with scales
    options = {"kv_cache": "int8", "context": context, "threads": 1}
    plan = plan_of(model, **options)
    node = next(node for node in model.spec.graph.nodes if node.kind == "attention")
    assert plan.sizes[Arena.KV_CACHE] == size_bytes
    assert sum(kv_bytes(task, 1, context - 1) for task in plan.tasks) == size_bytes
    assert kv_cache_bytes(node, context - 1, "q8_0", kv_cache="int8") == size_bytes
    assert cflow.fit(model, machine=LAPTOP, **options).kv_bytes == size_bytes
    at_depth = {"machine": LAPTOP, "position": context - 1, "threads": 1}
    narrow, wide = (
        cflow.misses(model, warm=False, kv_cache=kind, **at_depth).by_operator["attention attend"]
        for kind in ("int8", "float")
    )
    saved_lines = (context * 2 * 2 * 64 * 2 - size_bytes) // 64
    assert wide[-1] - narrow[-1] == pytest.approx(saved_lines, rel=0.01)
    slow_memory = LAPTOP.replace(attend_seconds=1e-13)
    narrow, wide = (
        cflow.predict(model, kv_cache=kind, **at_depth | {"machine": slow_memory}).seconds
        for kind in ("int8", "float")
    )
    assert narrow < wide
