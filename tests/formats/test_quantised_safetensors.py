"""FP8 and NVFP4 checkpoints. torch decodes FP8 for these tests, and the gguf package NVFP4."""

import json
import pickle

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cflow
from cflow.quants import bf16

IDS = list(range(3, 20))
FP8 = torch.float8_e4m3fn
CONFIG = {
    "hidden_size": 64,
    "head_dim": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "vocab_size": 90,
    "moe_intermediate_size": 128,
    "num_experts": 3,
    "num_experts_per_tok": 2,
}
LAPTOP = cflow.machine("A laptop", cores=4, ghz=3.5, ram_gb=16, memory="DDR4-3200")


def fp8_codes(*shape):
    """Any byte but the two that mean NaN."""
    return (torch.randint(127, shape) + 128 * torch.randint(2, shape)).to(torch.uint8).view(FP8)


def fp8(rows, columns, block, scale_name, **others):
    """Each function like this gives a module's stored tensors, and the weights that they mean."""
    codes, height, width = fp8_codes(rows, columns), block[0] or rows, block[1] or columns
    scales = (1 + torch.rand(-(-rows // height), -(-columns // width))) / 1000
    weights = codes.float() * torch.kron(scales, torch.ones(height, width))[:rows, :columns]
    return {
        "weight": codes,
        scale_name: scales.squeeze() if block[1] == 0 else scales,
    } | others, weights


def nvfp4(rows, columns):
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales, second = (1 + 400 * torch.rand(rows, columns // 16)).to(FP8), torch.tensor(3e-4)
    # GGUF has 4 scales and then their 64 codes, and pairs code n of a block with code n + 8.
    apart = torch.stack([codes & 15, codes >> 4], -1).reshape(rows, -1, 2, 8)
    paired = (apart[:, :, 0] | apart[:, :, 1] << 4).reshape(rows, -1, 32)
    blocks = torch.cat([scales.view(torch.uint8).reshape(rows, -1, 4), paired], -1)
    values = gguf.dequantize(blocks.reshape(rows, -1).numpy(), gguf.GGMLQuantizationType.NVFP4)
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": second}
    return stored | {"input_scale": torch.tensor(9.0)}, torch.from_numpy(values) * second


MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
KINDS = {
    "blocks": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 48]},
        lambda *shape: fp8(*shape, (128, 48), "weight_scale_inv"),
    ),
    "whole": (
        {"quant_method": "fp8", "weight_block_size": None},
        lambda *shape: fp8(*shape, (0, 0), "weight_scale_inv", activation_scale=torch.tensor(9.0)),
    ),
    "rows": (MODELOPT, lambda *shape: fp8(*shape, (1, 0), "weight_scale", k_scale=torch.ones(1))),
    "nvfp4": (MODELOPT | {"quant_algo": "NVFP4"}, nvfp4),
}


def write(folder, kind, change=lambda tensors: None, **settings):
    """A quantised mixture whose scales are in a shard of their own, and its twin in BF16."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**CONFIG)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "twin")
    plain, quantised = {}, {}
    for name, tensor in load_file(folder / "twin" / "model.safetensors").items():
        if "_proj" in name or "lm_head" in name:
            stored, weights = KINDS[kind][1](*tensor.shape)
            quantised |= {name.removesuffix("weight") + key: t.clone() for key, t in stored.items()}
            plain[name] = weights.bfloat16().contiguous()
        else:
            quantised[name] = plain[name] = torch.randn_like(tensor).bfloat16()
    change(quantised)
    save_file(plain, folder / "twin" / "model.safetensors")
    shards = {name: f"{'scale' in name}.safetensors" for name in quantised}
    for shard in set(shards.values()):
        save_file({n: t for n, t in quantised.items() if shards[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    given = config.to_dict() | {"quantization_config": KINDS[kind][0] | settings}
    (folder / "config.json").write_text(json.dumps(given))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_is_read_as_its_weights_in_bf16(tmp_path, kind):
    model, twin = cflow.load(write(tmp_path, kind)), cflow.load(tmp_path / "twin")
    source = pickle.loads(pickle.dumps(model.weights.source))
    for tensor in model.spec.graph.tensors.values():
        np.testing.assert_array_equal(source.floats(tensor), twin.weights.source.floats(tensor))
    with cflow.Engine(model, threads=1) as engine, cflow.Engine(twin, threads=1) as other:
        np.testing.assert_array_equal(engine.logits(IDS), other.logits(IDS))
    answers = [cflow.fit(folder, machine=LAPTOP) for folder in (tmp_path, tmp_path / "twin")]
    assert answers[0].runs
    assert answers[0].weight_bytes == answers[1].weight_bytes


def stack_experts(tensors):
    for end in ("", "_scale_inv"):
        for stacked, roles in (("gate_up", ["gate", "up"]), ("down", ["down"])):
            name = "model.layers.0.mlp.experts.{}.{}_proj.weight" + end
            experts = [torch.cat([tensors.pop(name.format(e, r)) for r in roles]) for e in range(3)]
            tensors[f"model.layers.0.mlp.experts.{stacked}_proj{end}"] = torch.stack(experts)


def test_experts_that_share_a_tensor_get_their_own_scales(tmp_path):
    model, twin = (
        cflow.load(write(tmp_path, "blocks", stack_experts)),
        cflow.load(tmp_path / "twin"),
    )
    np.testing.assert_array_equal(*(cflow.reference_logits(one, IDS) for one in (model, twin)))


@pytest.mark.parametrize("kind", ["blocks", "nvfp4"])
def test_rows_from_the_middle_of_a_block_get_their_own_scales(tmp_path, kind):
    model, twin = cflow.load(write(tmp_path, kind)), cflow.load(tmp_path / "twin")
    query = model.spec.graph.tensors["attention.0.query"]
    ours, theirs = (one.weights.source.read(query, None, slice(50, 131)) for one in (model, twin))
    np.testing.assert_array_equal(bf16.decode(ours.to_bytes()), bf16.decode(theirs.to_bytes()))


@pytest.mark.parametrize(
    ("kind", "change", "settings", "message"),
    [
        ("blocks", lambda t: None, {"weight_block_size": [16, 16]}, "do not fit their matrix"),
        ("blocks", lambda t: t.pop("lm_head.weight_scale_inv"), {}, "is F8_E4M3"),
        ("blocks", lambda t: None, {"fmt": "e5m2"}, "as 'e5m2'"),
        ("blocks", lambda t: None, {"quant_method": "awq"}, "as 'awq'"),
        ("nvfp4", lambda t: t.pop("lm_head.weight_scale_2"), {}, "do not fit their matrix"),
        ("nvfp4", lambda t: t.update({"lm_head.pre_quant_scale": torch.ones(64)}), {}, "no place"),
        ("nvfp4", lambda t: None, {"quantized_layers": {"a": {"quant_algo": "INT4"}}}, "'INT4'"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, kind, change, settings, message):
    with pytest.raises(cflow.CflowError, match=message):
        cflow.load(write(tmp_path, kind, change, **settings))
