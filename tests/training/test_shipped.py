"""The shipped checkpoints: against torch, and against their own record."""

from itertools import product

import numpy as np
import pytest
import torch

import cflow
from cflow.formats.shipped import nearest_shipped, shipped_path, shipped_specs
from cflow.studies.recorded import recorded
from cflow.training.weights import module_of


def by_torch(model, ids):
    graph, module = model.spec.graph, module_of(model).requires_grad_(False)
    values, _ = module.values(torch.tensor(ids))
    return values["head"].flatten(0, 1).numpy(), values[graph.nodes[-1].inputs[0]].flatten(
        0, 1
    ).numpy()


def by_engine(model, ids):
    logits, streams = [], []
    with cflow.Engine(model, context=256) as engine:
        program = engine.executor.decoder
        port = program.plan.ports[0]
        final = model.spec.graph.nodes[-1].inputs[0]
        for row in ids:
            sequence = engine.sequence()
            for token in row:
                logits.append(sequence.append([token]))
                streams.append(program.matrix(*port.values[final], model.spec.width)[0].copy())
    return np.stack(logits), np.stack(streams)


@pytest.mark.parametrize("name", shipped_specs())
def test_checkpoint_matches_torch(name, story):
    model = cflow.load(name)
    assert (model.spec, model.quant, model.origin) == (
        shipped_specs()[name],
        "ternary" if model.spec.ternary else "q4_0",
        "trained for this wiring",
    )
    ids = np.resize(model.tokenizer.encode(story).ids, (4, 250)).tolist()
    expected, expected_stream = by_torch(model, ids)
    np.testing.assert_allclose(
        by_engine(model.replace(quant="f32"), ids[:1])[0], expected[:250], atol=1e-3
    )

    logits, stream = by_engine(model, ids)
    norm_error = np.abs(
        np.linalg.norm(stream, axis=1) / np.linalg.norm(expected_stream, axis=1) - 1
    ).mean()
    shared = np.mean(
        [
            len(set(a) & set(b))
            for a, b in zip(np.argsort(-logits)[:, :32], np.argsort(-expected)[:, :32], strict=True)
        ]
    )
    same = np.mean(logits.argmax(1) == expected.argmax(1))
    print(
        f"{name}: residual norm off by {norm_error:.2%}, {shared:.1f} of the top 32, the same "
        f"argmax at {same:.1%}"
    )
    assert norm_error < 0.01
    assert shared >= 29
    assert same >= 0.95


def test_every_checkpoint_predicts_a_new_story(story_file):
    assert all(
        cflow.perplexity(cflow.load(name), story_file).bits_per_byte < 1.25
        for name in shipped_specs()
    )


def test_the_set_is_whole_and_small():
    assert [row["name"] for row in recorded("quality")["checkpoints"]] == list(shipped_specs())
    assert sum(shipped_path(name).stat().st_size for name in shipped_specs()) < 25e6
    plain = cflow.preset("standard", size="tiny")
    for dense, expert in product(range(3), repeat=2):
        assert nearest_shipped(plain.replace(dense_delay=dense, expert_delay=expert))[1] == {}
    assert nearest_shipped(plain.replace(dense_delay=5, top_k=3)) == (
        "dense2_expert0",
        {"dense_delay": 5, "top_k": 3},
    )


def test_calibration_beats_plain_rounding(tmp_path, story):
    """On the float weights of a checkpoint that is blurred, so that it is not Q4_0 already."""
    from cflow.weights.model import Model
    from cflow.weights.sources import Arrays
    from equations import mean_kl

    base, rng = cflow.load("standard"), np.random.default_rng(0)
    weights = {
        name: base.weights.source.floats(tensor) for name, tensor in base.spec.graph.tensors.items()
    }
    blurred = {
        name: (w * rng.normal(1, 0.1, w.shape)).astype(np.float32) for name, w in weights.items()
    }
    model = Model(base.spec, Arrays(blurred), base.tokenizer, base.card)
    documents = story.split("<|endoftext|>")
    cflow.save(cflow.calibrate(model, documents[1:]), tmp_path / "better.cflow")
    exact, plain, better = (
        cflow.Engine(m).logits(documents[0])
        for m in (model, model.replace(quant="q4_0"), cflow.load(tmp_path / "better.cflow"))
    )
    assert mean_kl(exact, better) < 0.95 * mean_kl(exact, plain)
