"""Specs, wirings, traffic and quantisation."""

import json
import pickle
from itertools import product

import gguf
import numpy as np
import pytest

import cflow
from cflow.model.presets import PRESETS, SIZES
from cflow.quants.formats import quantise
from cflow.weights.calibration import weighted_q4_0
from cflow.weights.tiles import pack, unpack

MIB = 1 << 20


@pytest.mark.parametrize(
    ("name", "law", "path"),
    [
        ("standard", 9, 16.5),
        ("arch2_4_combined", 4.5, 6.75),
        ("arch2_4_sync", 4.5, 9),
        ("arch4_async_experts", 9, 12),
    ],
)
def test_traffic_gives_the_papers_table(name, law, path):
    traffic = cflow.traffic(cflow.preset(name, size="paper"))
    assert (traffic.layer_bytes, traffic.law_bytes, traffic.path_bytes) == (
        16.5 * MIB,
        law * MIB,
        path * MIB,
    )


def test_the_reconstructed_presets_and_the_large_sizes_give_the_papers_figures():
    laws = [
        cflow.traffic(cflow.preset(name)).law_bytes / MIB for name in ("arch1", "arch3", "arch5")
    ]
    assert laws == pytest.approx([9, 9, 14.06], abs=0.005)
    assert [
        cflow.preset("standard", size=s).parameters / 1e9 for s in ("8b", "31b")
    ] == pytest.approx([8.34, 30.9], abs=0.02)


def test_streamed_bytes_count_everything():
    matrices = 6 * (4 * 512**2 + 3 * 512 * 2048 + 2 * 3 * 512**2) + 50264 * 512 + 512
    floats = 6 * (3 * 512 + 8 * 512) + 512
    assert (
        cflow.traffic(cflow.preset("standard")).streamed_bytes == matrices * 18 // 32 + 4 * floats
    )


def test_a_delay_never_lengthens_the_path_and_moves_no_fewer_bytes():
    for name, size in product(PRESETS, SIZES):
        spec = cflow.preset(name, size=size, dense_delay=0, expert_delay=0)
        plain = cflow.traffic(spec)
        blocks = {"dense_delay": "dense", "expert_delay": "experts"}
        knobs = [
            knob for knob, kind in blocks.items() if kind in {n.kind for n in spec.graph.nodes}
        ]
        for delay in (1, spec.layers):
            late = cflow.traffic(spec.replace(**dict.fromkeys(knobs, delay)))
            assert late.path_bytes <= plain.path_bytes
            assert late.streamed_bytes == plain.streamed_bytes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dense_delay": 7}, "dense_delay.*0 to 6"),
        ({"expert_delay": -1}, "expert_delay"),
        ({"top_k": 9}, "top_k.*1 to 8"),
        ({"top_k": 0}, "top_k"),
        ({"top_k": True}, "top_k"),
        ({"layers": 0}, "layers"),
        ({"width": 100}, "cannot be split"),
        ({"kv_heads": 3}, "kv_heads"),
        ({"head_dim": 7}, "even"),
        ({"routing": "late"}, "routing"),
        ({"activation": "tanh"}, "activation"),
        ({"norm_eps": float("nan")}, "norm_eps"),
        ({"delay": 1}, "has no 'delay'"),
        ({"size": "huge"}, "size"),
    ],
)
def test_impossible_specs(changes, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.preset("standard", **changes)


def cycle(net):
    early = net.dense(net.embedding() + net.value("late"), name="early")
    return net.head(net.dense(early, name="late"))


def mismatch(net):
    x = net.embedding()
    return net.head(net.sum(x, net.dense(x, width=64), name="merged"))


def shared_unequally(net):
    x = net.dense(net.embedding(), weights="one", name="first")
    return net.head(net.dense(x, weights="one", hidden=64))


@pytest.mark.parametrize(
    ("wiring", "cause"),
    [
        (cycle, "cycle.*'late' reads 'early'"),
        (mismatch, "mismatch at 'merged'"),
        (shared_unequally, "mismatch at 'first'"),
        (lambda net: net.head(net.value("ghost")), "'head' reads 'ghost'"),
        (
            lambda net: net.head(
                net.attention(
                    net.attention(net.embedding()), weights="attention.0", heads=6, head_dim=16
                )
            ),
            "'attention.0' shares",
        ),
        (
            lambda net: net.head(
                net.dense(net.dense(net.embedding()), weights="dense.0", activation="relu")
            ),
            "another kind of activation",
        ),
        (lambda net: net.embedding(), "must end with"),
        (lambda net: net.head(net.dense(3)), "'dense.0' was given 3"),
        (lambda net: net.head(net.dense(net.embedding(), hiden=3)), "no option 'hiden'"),
    ],
)
def test_a_bad_wiring_names_the_node(wiring, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.preset("standard", size="tiny", wiring=wiring)


def test_a_wiring_travels_as_its_graph():
    def own(net):
        x = net.embedding()
        return net.head(sum([x, net.experts(x) / 2]) - net.dense(x, hidden=np.int64(8)))

    spec = cflow.preset("standard", size="tiny", wiring=own, top_k=np.int64(3))
    arrived = pickle.loads(pickle.dumps(spec))
    assert arrived == spec != spec.replace(wiring=cflow.preset("standard").wiring)
    assert json.dumps(spec.graph.to_json())
    assert cflow.traffic(arrived).law_bytes is None
    assert arrived.replace(top_k=1) == spec.replace(top_k=1)
    with pytest.raises(cflow.CflowError, match="stored as a graph"):
        arrived.replace(dense_delay=1)


@pytest.mark.parametrize("quant", ["q4_0", "q8_0"])
def test_rounding_is_llama_cpps_bit_for_bit(quant):
    values = np.random.default_rng(0).standard_t(3, (64, 256)).astype(np.float32)
    values[0], values[1] = 0, np.round(values[1])  # an empty block, and ties between + and -
    kind = gguf.GGMLQuantizationType[quant.upper()]
    ours, theirs = quantise(values, quant), gguf.quantize(values, kind)
    np.testing.assert_array_equal(ours.to_bytes(), theirs)
    np.testing.assert_array_equal(ours.floats(256), gguf.dequantize(theirs, kind))
    np.testing.assert_array_equal(quantise(ours, "q8_0").floats(256), ours.floats(256))


@pytest.mark.parametrize("seed", range(12))
def test_tiling_loses_nothing(seed):
    rng = np.random.default_rng(seed)
    rows, blocks, height, width = map(int, rng.integers(1, 9, 4))
    matrix = quantise(
        rng.normal(size=(8 * rows, 32 * blocks - 5)).astype(np.float32),
        ["f32", "q8_0", "q4_0"][seed % 3],
    )
    for tile in ((8 * height, 32 * width), "row_major"):
        data = np.empty(matrix.to_bytes().size, np.uint8)
        pack(matrix, tile, data)
        np.testing.assert_array_equal(
            unpack(data, matrix.quant, 8 * rows, blocks, tile).to_bytes(), matrix.to_bytes()
        )


def test_weighted_rounding_lowers_the_weighted_error_in_valid_q4_0():
    rng = np.random.default_rng(0)
    values, importance = (
        rng.normal(size=(64, 96)).astype(np.float32),
        rng.lognormal(0, 2, 96).astype(np.float32),
    )

    def errors(blocks):
        decoded = gguf.dequantize(blocks.to_bytes(), gguf.GGMLQuantizationType.Q4_0)
        return (importance * (decoded - values) ** 2).reshape(64, 3, 32).sum(-1)

    searched = errors(weighted_q4_0(values, importance))
    assert (searched <= 1.01 * errors(quantise(values, "q4_0"))).all()  # fp16 rounds the scale
    assert searched.sum() < errors(weighted_q4_0(values, np.ones(96, np.float32))).sum()


@pytest.mark.parametrize("size", ["tiny", "paper"])
def test_random_weights_spread_their_routing(size):
    seen = set()
    with cflow.Engine(cflow.random_model(cflow.preset("standard", size=size))) as engine:
        for _ in engine.generate([1], max_tokens=64, temperature=1, seed=0):
            seen |= {
                (node, e)
                for node, chosen in engine.executor.chosen_experts().items()
                for e in chosen
            }
    assert len(seen) == 6 * 8


@pytest.mark.parametrize("odd", [{"renormalise": 1}, {"scan_state": None}, {"scan_state": 16.0}])
def test_a_file_opens_with_an_odd_value_that_no_block_takes(tmp_path, odd):
    cflow.save(cflow.random_model(cflow.preset("arch3", size="tiny", **odd)), tmp_path / "a.cflow")
    spec = cflow.load_spec(tmp_path / "a.cflow")
    assert {key: getattr(spec, key) for key in odd} == odd
