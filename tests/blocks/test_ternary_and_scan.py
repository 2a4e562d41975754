"""Ternary kernels against whole numbers, and the selective scan against transformers and torch."""

import numpy as np
import pytest
import torch
import transformers

import cflow
from cflow.blocks.scan.in_torch import _Recurrence
from cflow.blocks.scan.in_torch import forward as selective_scan
from cflow.blocks.torch_maths import Pass
from cflow.quants.formats import quantise
from cflow.weights.tiles import pack, unpack
from equations import decoded_logits, random_case
from family_checks import torch_logits
from kernel_checks import check_ternary_kernels

SPEC = cflow.preset("ssm_ternary_moe", size="tiny", vocab_size=100, expert_delay=1, window=20)
IDS = np.random.default_rng(0).integers(100, size=90).tolist()


def test_both_ternary_kernels_equal_a_scalar_integer_dot_product():
    check_ternary_kernels()


def test_ternary_rounding_is_stable_and_takes_about_two_bits():
    values = np.random.default_rng(0).normal(size=(16, 250)).astype(np.float32)
    scales, once = np.abs(values).mean(1, keepdims=True), quantise(values, "ternary")
    np.testing.assert_array_equal(
        once.floats(250), np.clip(np.rint(values / scales), -1, 1) * scales.astype(np.float16)
    )
    np.testing.assert_array_equal(quantise(once.floats(250), "ternary").to_bytes(), once.to_bytes())
    data = np.empty(16 * (256 // 4 + 4), np.uint8)
    for tile in ((8, 96), "row_major"):
        pack(once, tile, data)
        np.testing.assert_array_equal(
            unpack(data, "ternary", 16, 8, tile).floats(250), once.floats(250)
        )


@pytest.mark.slow
def test_the_scan_matches_transformers_mamba_mixer():
    from transformers.models.mamba.modeling_mamba import MambaMixer

    torch.manual_seed(0)
    node = SPEC.graph["scan.0"]
    config = transformers.MambaConfig(
        hidden_size=96, state_size=node.state, time_step_rank=node.rank, conv_kernel=node.taps
    )
    mixer = MambaMixer(config, 0).eval().requires_grad_(False)
    for weight in mixer.parameters():
        weight.normal_(0, 0.2)
    weights = {
        "expand": mixer.in_proj.weight,
        "convolution": mixer.conv1d.weight[:, 0].T.flatten(),
        "convolution_bias": mixer.conv1d.bias,
        "select": mixer.x_proj.weight,
        "step": mixer.dt_proj.weight.T.flatten(),
        "step_bias": mixer.dt_proj.bias,
        "rate": mixer.A_log.exp().T.flatten(),
        "skip": mixer.D,
        "out": mixer.out_proj.weight,
    }
    x = torch.randn(2, 40, 96)
    torch.testing.assert_close(
        selective_scan(node, weights, Pass(), x), mixer(x), atol=1e-3, rtol=1e-4
    )


def test_the_scans_written_gradient_is_right():
    torch.manual_seed(0)
    inputs = [
        -torch.rand(3, 4),
        torch.rand(5, 2, 4),
        torch.randn(5, 2, 4),
        torch.randn(5, 2, 3),
        torch.randn(5, 2, 3),
    ]
    assert torch.autograd.gradcheck(
        _Recurrence.apply, [x.double().requires_grad_() for x in inputs]
    )


def test_the_engine_matches_torch_and_no_knob_changes_it(tmp_path):
    model = cflow.random_model(SPEC, quant="ternary")
    expected = torch_logits(model, IDS)
    np.testing.assert_allclose(
        cflow.Engine(model.replace(quant="f32")).logits(IDS), expected, atol=1e-3
    )
    for tile in ((24, 64), "row_major"):  # its cache is in f16
        np.testing.assert_allclose(
            cflow.Engine(model, activations="f32", tile=tile).logits(IDS), expected, atol=0.01
        )
    usual = cflow.Engine(model, threads=1).logits(IDS)
    cflow.save(model, tmp_path / "model.vflow")
    for source, options in [
        (model, {"threads": 3, "ternary_kernel": "lookup", "tile": (8, 32)}),
        (cflow.load(tmp_path / "model.vflow"), {"threads": 2, "storage": "disk", "stream": "all"}),
    ]:
        with cflow.Engine(source, **options) as engine:
            np.testing.assert_array_equal(engine.logits(IDS), usual)
            np.testing.assert_array_equal(decoded_logits(engine, IDS), usual)
    with cflow.Engine(model, sequences=2, threads=2, schedule="decoupled") as engine:
        np.testing.assert_array_equal(engine.batch_logits([IDS[::-1], IDS])[1], usual)


def test_a_scans_memory_does_not_grow_with_the_context():
    model = cflow.random_model(SPEC.replace(layers=5))
    assert len({cflow.Engine(model, context=n).executor.kv_cache.nbytes for n in (8, 8000)}) == 1
    assert cflow.misses(model, position=9).l1 == cflow.misses(model, position=5000).l1


def test_ternarising_a_model_not_trained_for_it_warns(shipped, recwarn):
    cflow.load("ssm_ternary_moe", quant="f32").replace(quant="ternary")
    assert not recwarn
    with pytest.warns(UserWarning, match="not trained ternary"):
        shipped.replace(quant="ternary")


@pytest.mark.parametrize("seed", [1, 2])
def test_the_strided_cache_gives_the_same_logits(seed):
    case = random_case(seed, kv_heads=3, heads=6)
    for model in (case.model, case.model.replace(quant="q8_0")):
        blocks, strided = (
            cflow.Engine(model, kv_layout=layout, threads=2).logits(case.ids)
            for layout in ("blocks", "strided")
        )
        np.testing.assert_array_equal(strided, blocks)
