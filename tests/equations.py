"""The design's equations in plain NumPy and float64. It knows nothing of graphs, plans or tiles."""

import math
from dataclasses import dataclass

import numpy as np

import cflow
from cflow.weights.model import Model
from cflow.weights.sources import Arrays


@dataclass
class Case:
    spec: cflow.ModelSpec
    weights: dict
    ids: list
    tile: object
    threads: int

    @property
    def model(self):
        return Model(self.spec, Arrays(self.weights))


def random_case(seed, **changes):
    """A small spec with awkward sizes, its weights, some tokens, and a ragged tile."""
    rng = np.random.default_rng(seed)

    def pick(low, high):
        return int(rng.integers(low, high + 1))

    layers, experts, kv_heads = pick(1, 4), pick(1, 6), pick(1, 3)
    settings = {
        "width": pick(20, 150),
        "layers": layers,
        "vocab_size": pick(11, 200),
        "heads": kv_heads * pick(1, 4),
        "kv_heads": kv_heads,
        "head_dim": int(rng.choice([6, 16, 32, 40, 64, 96])),
        "dense_width": pick(9, 200),
        "experts": experts,
        "expert_width": pick(5, 70),
        "top_k": pick(1, experts),
        "dense_delay": pick(0, layers),
        "expert_delay": pick(0, layers),
        "routing": ["post_dense", "pre_dense"][seed % 2],
        "window": [None, None, 7, 70][pick(0, 3)],
    }
    spec = cflow.ModelSpec(**settings | changes)
    tile = "row_major" if seed % 5 == 4 else (8 * pick(1, 9), 32 * pick(1, 4))
    ids = rng.integers(spec.vocab_size, size=[9, 75, 140][seed % 3]).tolist()
    return Case(spec, _weights(spec, rng), ids, tile, pick(1, 3))


def per_layer_case(seed):
    """A random case in which every layer has knobs of its own, and one may be left out."""
    rng = np.random.default_rng([seed, 1])
    return random_case(
        seed,
        layers=5,
        experts=6,
        dense_delay=rng.integers(0, 3, 5),
        expert_delay=rng.integers(0, 4, 5),
        top_k=rng.integers(1, 7, 5),
        on_time_experts=rng.integers(0, 4, 5),
        skip_layers=rng.integers(0, 5, seed % 3),
        routing=["post_dense", "pre_dense", "layer_input"][seed // 2 % 3],
    )


def _weights(spec, rng):
    width, queries, keys = spec.width, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    experts, wide, narrow = spec.experts, spec.dense_width, spec.expert_width
    shapes = {"embedding": (spec.vocab_size, width), "head.norm": (width,)}
    for l in range(spec.layers):
        blocks = {
            "attention": {
                "query": (queries, width),
                "key": (keys, width),
                "value": (keys, width),
                "out": (width, queries),
            },
            "dense": {"gate": (wide, width), "up": (wide, width), "down": (width, wide)},
            "experts": {
                "router": (experts, width),
                "gate": (experts, narrow, width),
                "up": (experts, narrow, width),
                "down": (experts, width, narrow),
            },
        }
        for block, roles in blocks.items():
            shapes |= {
                f"{block}.{l}.{role}": shape for role, shape in (roles | {"norm": (width,)}).items()
            }
    return {
        name: (
            rng.normal(1, 0.2, shape)
            if len(shape) == 1
            else rng.normal(0, shape[-1] ** -0.5, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def logits_by_equations(spec, weights, ids):
    """The logits, and how many leading positions come before any nearly tied routing."""
    w = {name: value.astype(np.float64) for name, value in weights.items()}
    time, clear = len(ids), len(ids)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + spec.norm_eps) * w[f"{name}.norm"]

    def softmax(x):
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def geglu(x, gate, up, down):
        a = x @ gate.T
        return (0.5 * a * (1 + np.vectorize(math.erf)(a / math.sqrt(2))) * (x @ up.T)) @ down.T

    def rope(x):
        half = spec.head_dim // 2
        turns = np.exp(
            1j * np.arange(time)[:, None, None] * spec.rope_theta ** (-np.arange(half) / half)
        )
        turned = (x[..., :half] + 1j * x[..., half:]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    def attention(x, name):
        q, k, v = (
            (norm(x, name) @ w[f"{name}.{role}"].T).reshape(time, -1, spec.head_dim)
            for role in ("query", "key", "value")
        )
        k, v = (np.repeat(part, spec.heads // spec.kv_heads, axis=1) for part in (rope(k), v))
        distance = np.arange(time)[:, None] - np.arange(time)
        scores = np.einsum("thd,shd->hts", rope(q), k) / math.sqrt(spec.head_dim)
        scores[:, (distance < 0) | (distance >= (spec.window or time))] = -np.inf
        return np.einsum("hts,shd->thd", softmax(scores), v).reshape(time, -1) @ w[f"{name}.out"].T

    def dense(x, name):
        return geglu(norm(x, name), *(w[f"{name}.{role}"] for role in ("gate", "up", "down")))

    def experts(x, name, top_k, first, last):
        """Of the top_k experts, those whose rank is in [first, last)."""
        nonlocal clear
        x = norm(x, name)
        p = softmax(x @ w[f"{name}.router"].T)
        ranked = -np.sort(-p)
        for edge in {first, last, top_k} - {0, spec.experts}:
            clear = min([clear, *np.flatnonzero(ranked[:, edge - 1] - ranked[:, edge] < 1e-5)])
        rank = np.argsort(np.argsort(-p, kind="stable"))
        p = p / ranked[:, :top_k].sum(-1, keepdims=True) * ((first <= rank) & (rank < last))
        return sum(
            p[:, e, None] * geglu(x, *(w[f"{name}.{role}"][e] for role in ("gate", "up", "down")))
            for e in range(spec.experts)
        )

    knobs = (spec.dense_delay, spec.expert_delay, spec.top_k, spec.on_time_experts)
    by_layer = zip(*(np.broadcast_to(knob, spec.layers) for knob in knobs), strict=True)
    x, h, due = [w["embedding"][ids]], [], [0] * 2 * spec.layers
    for l, (dense_delay, expert_delay, top_k, on_time) in enumerate(by_layer):
        kept, on_time = l not in spec.skip_layers, min(on_time, top_k)
        h.append(x[l] + kept * attention(x[l], f"attention.{l}"))
        f = kept * dense(h[l - dense_delay] if l >= dense_delay else x[0], f"dense.{l}")
        routed = {"post_dense": h[l] + f, "pre_dense": h[l], "layer_input": x[l]}[spec.routing]
        if on_time:
            due[l] += kept * experts(routed, f"experts.{l}", top_k, 0, on_time)
        due[l + expert_delay] += kept * experts(routed, f"experts.{l}", top_k, on_time, top_k)
        x.append(h[l] + f + due[l])
    return norm(x[-1] + sum(due[spec.layers :]), "head") @ w["embedding"].T, clear


def assert_engine_matches(case, **options):
    expected, clear = logits_by_equations(case.spec, case.weights, case.ids)
    assert clear > 0
    with cflow.Engine(
        case.model, tile=case.tile, threads=case.threads, context=160, **options
    ) as engine:
        np.testing.assert_allclose(
            engine.logits(case.ids)[:clear], expected[:clear], atol=1e-3, rtol=0
        )


def mean_kl(reference, logits):
    def log_softmax(x):
        x = x.astype(np.float64) - x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    p, q = log_softmax(reference), log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def decoded_logits(engine, ids):
    """Token by token, as generation does it. `Engine.logits` takes many at a time."""
    sequence = engine.sequence()
    return np.stack([sequence.append([token]) for token in ids])
