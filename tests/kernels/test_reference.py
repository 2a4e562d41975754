"""The fast kernels, held to `kernels/reference.py`."""

import numpy as np
import pytest

import cflow
from attention_by_hand import attention
from cflow.kernels import reference
from cflow.model.isolated import one_matrix, only_blocks
from cflow.model.net import Net
from cflow.quants.formats import QUANTS
from cflow.weights.model import Model
from cflow.weights.sources import Quantised


class _Everywhere(Quantised):
    """Every matrix in one format, even if that is meant only for feed-forward ones."""

    def quant_of(self, tensor):
        return self.quant


def _rms_norm(x, gain, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps)) * gain


def _cases():
    for name, quant in QUANTS.items():
        for activations in sorted({quant.activations(kind) for kind in ("int8", "f32")}):
            # Each format costs seconds to compile.
            is_rare = name not in ("f32", "q8_0", "q4_0", "ternary") and activations == "f32"
            marks = [pytest.mark.slow] if is_rare else []
            yield pytest.param(name, activations, (16, 64), marks=marks)
            if not quant.row_major_stand_in:
                yield name, activations, "row_major"


@pytest.mark.parametrize(("quant", "activations", "tile"), list(_cases()))
def test_embedding_and_matvec(quant, activations, tile):
    """Five tokens take the group loop and the tile loop. One token alone takes the twin loop."""
    columns = 768 if QUANTS[quant].factors else 210  # super-blocks have to be whole
    spec, ids = one_matrix(rows=88, columns=columns), [3, 87, 9, 0, 44]
    source = _Everywhere(cflow.random_model(spec, quant="f32").weights.source, quant)
    table = source.blocks(spec.graph.tensors["embedding"], None)
    gain = source.floats(spec.graph.tensors["head.norm"])
    x = _rms_norm(table.floats(columns)[ids], gain, spec.norm_eps)
    expected = [reference.matvec(table, token, activations) for token in x]
    model = Model(spec, source)
    with cflow.Engine(model, activations=activations, tile=tile, read_streams=2) as engine:
        np.testing.assert_allclose(engine.logits(ids), expected, atol=2e-4)
        np.testing.assert_allclose(engine.logits(ids[:1]), expected[:1], atol=2e-4)


@pytest.mark.parametrize(("kv_heads", "window"), [(4, None), (2, None), (2, 70)])
def test_attention(kv_heads, window):
    """Over three chunks of the KV cache, so that the online softmax has pieces to merge."""
    heads, dim, ids = 4, 24, [(7 * i) % 50 for i in range(150)]
    spec = only_blocks(Net.attention, width=64, layers=1, vocab_size=50, head_dim=dim)
    spec = spec.replace(heads=heads, kv_heads=kv_heads, window=window)
    model = cflow.random_model(spec, quant="f32")
    w = {name: model.weights.source.floats(t) for name, t in spec.graph.tensors.items()}

    def rope(x):
        speeds = spec.rope_theta ** (-np.arange(dim // 2) / (dim // 2))
        turns = np.exp(1j * np.arange(len(ids))[:, None, None] * speeds)
        turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["embedding"][ids]
    normed = _rms_norm(x, w["attention.0.norm"], spec.norm_eps)
    q, k, v = (
        (normed @ w[f"attention.0.{role}"].T).reshape(len(ids), -1, dim)
        for role in ("query", "key", "value")
    )
    q, k = rope(q), rope(k)
    mixed = [attention(q[t], k[: t + 1], v[: t + 1], window) for t in range(len(ids))]
    x = x + np.reshape(mixed, (len(ids), -1)) @ w["attention.0.out"].T
    expected = _rms_norm(x, w["head.norm"], spec.norm_eps) @ w["embedding"].T
    with cflow.Engine(model, context=160) as engine:
        np.testing.assert_allclose(engine.logits(ids), expected, atol=2e-4)
