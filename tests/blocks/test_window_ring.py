"""The ring that is a windowed layer's KV cache, and RoPE beyond its table."""

import numpy as np
import pytest

import cflow
from blocks.test_reference_logits import with_large_weights
from cflow.blocks.attention.node import Attention
from cflow.model.isolated import only_blocks
from cflow.model.net import Net
from cflow.model.nodes import STEP_POSITIONS

IDS = np.random.default_rng(0).integers(50, size=1000).tolist()
SPEC = only_blocks(Net.attention, width=32, layers=2, vocab_size=50, head_dim=32)


def windowed(window, quant="f32"):
    return cflow.random_model(SPEC.replace(heads=4, kv_heads=2, window=window), quant=quant)


@pytest.mark.parametrize(
    ("quant", "window", "options"),
    [
        ("f32", 66, {"storage": "disk", "stream": "all"}),  # which takes the largest steps
        ("q8_0", 67, {"kv_layout": "strided"}),
        ("q8_0", 5, {"kv_cache": "int8"}),
    ],
)
def test_a_ring_gives_the_bits_of_a_cache_that_keeps_everything(
    monkeypatch, quant, window, options
):
    model, options = windowed(window, quant), options | {"context": len(IDS), "sequences": 2}
    with monkeypatch.context() as patch:
        patch.setattr(Attention, "cached_chunks", lambda node, context: -(-context // 64))
        with cflow.Engine(model, **options) as engine:
            expected, whole_bytes = engine.logits(IDS), len(engine.executor.kv_cache)
    with cflow.Engine(model, **options) as engine:
        assert len(engine.executor.kv_cache) < whole_bytes / 2
        np.testing.assert_array_equal(engine.logits(IDS), expected)
        with engine.take_over() as executor:  # the second step starts at the end of a chunk
            for start, stop in ((0, 63 + 2 * 64), (63 + 2 * 64, len(IDS))):
                step = [(IDS[at], at, 1) for at in range(start, stop)]
                logits = np.concatenate([part.copy() for part in executor.forward(step)])
                np.testing.assert_array_equal(logits, expected[start:stop])


@pytest.mark.parametrize("window", [1, 64, 66, 67, 128])
def test_a_ring_claims_to_go_back_just_when_it_holds_the_window(window):
    node = windowed(window).spec.graph["attention.0"]
    places = node.cached_chunks(10_000)
    for written in range(1, 700, 3):
        held = {chunk % places: chunk for chunk in range(-(-written // 64))}.values()
        for position in range(written):
            is_held = max(position + 1 - window, 0) // 64 in held
            assert node.can_rewind(written, position) == is_held
            assert is_held or written - position > node.rewind_positions


@pytest.mark.parametrize(
    ("length", "kept", "is_recomputed"),
    [(380, 1, False), (900, 900 - STEP_POSITIONS, False), (900, 500, True)],
)
def test_truncate_is_exact_and_costs_nothing_within_the_ring(length, kept, is_recomputed):
    with cflow.Engine(windowed(66), context=len(IDS)) as engine:
        expected = engine.logits([*IDS[:kept], 7])[-1]
        sequence = engine.sequence()
        sequence.append(IDS[:length])
        sequence.truncate(kept)
        np.testing.assert_array_equal(sequence.append([7]), expected)
        assert sequence.computed_tokens == length + 1 + kept * is_recomputed


def test_wrong_guesses_change_nothing_while_the_ring_comes_round():
    model, how = windowed(66), {"max_tokens": 500, "temperature": 1.0, "seed": 0}
    with cflow.Engine(model, context=len(IDS), threads=1) as engine:
        plain, drafted = (
            list(engine.generate(IDS[:300], draft=draft, **how)) for draft in (None, windowed(5))
        )
    assert [token.id for token in drafted] == [token.id for token in plain]
    assert 0 < sum(token.drafted for token in drafted) < len(drafted) / 2


def test_a_long_context_takes_memory_only_for_its_global_layers():
    model = cflow.random_model(windowed(1024).spec.replace(global_layers=(1,)))
    short, long = (cflow.fit(model, machine="xeon-e5-2650", context=n) for n in (2**13, 2**18))
    position_bytes = 2 * 2 * 32 * 2  # a key and a value for each of two heads, in float16
    assert long.kv_bytes == (2**18 + 1024 + STEP_POSITIONS + 64) * position_bytes
    assert long.total_bytes - short.total_bytes <= long.kv_bytes - short.kv_bytes


def test_rope_goes_on_beyond_its_table():
    scaled = {"rope_dims": 20, "rope_gain": 1.3, "rope_scaling": (1.0, 3.0) * 5}
    model = with_large_weights(SPEC.replace(layers=1, heads=2, window=8, **scaled))
    ids = (IDS * 5)[:4200]
    with cflow.Engine(model, context=len(ids), threads=2) as engine:
        found = engine.logits(ids)
    # With a window and RoPE, only distances matter, so the text's end may stand at position 0.
    expected = cflow.reference_logits(model, ids[4000:])
    np.testing.assert_allclose(found[4008:], expected[8:], atol=1e-4)
