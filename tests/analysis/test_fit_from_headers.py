"""`fit` on families that the engine cannot run: what their headers prove, and what they do not."""

import html
import json
import shlex
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import cflow
from cflow_lab.cli import main
from cflow_lab.views.hardware.will_it_fit import fit_answer
from slow_hub import slow_hub

LAPTOP = cflow.machine("laptop", cores=4, ghz=3, ram_gb=8, memory="DDR4-3200")
PLAIN = {
    "model_type": "strange",
    "hidden_size": 64,
    "vocab_size": 96,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
LAYER_VALUES = 2 * 2 * 32  # the keys and values of one of its layers, for one position
EMBEDDING = {"model.embed_tokens.weight": (96, 64)}
EXPERTS = {"model.layers.0.experts.gate_up_proj": (128, 128, 64)}
GEMMA_4 = {
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "num_hidden_layers": 4,
    "sliding_window": 16,
    "global_head_dim": 64,
    "num_global_key_value_heads": 3,
}


def fit(source, **options):
    return cflow.fit(source, **{"machine": LAPTOP, "context": 100} | options)


def folder(path, settings, shapes=EMBEDDING):
    (path / "config.json").write_text(json.dumps(PLAIN | settings))
    tensors = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}
    save_file(tensors, path / "model.safetensors")
    return path


def key_matrices(layers, rows=64):
    return EMBEDDING | {f"model.layers.{n}.self_attn.k_proj.weight": (rows, 64) for n in layers}


@pytest.mark.parametrize(
    ("settings", "values"),
    [
        ({}, 8 * LAYER_VALUES),
        ({"hybrid_override_pattern": "ME*M-*EM", "ssm_state_size": 8}, 2 * LAYER_VALUES),
        ({"full_attn_idxs": [2, 5, 6], "conv_L_cache": 3}, 3 * LAYER_VALUES),
        ({"full_attention_interval": 3}, 2 * LAYER_VALUES),
        ({"layer_types": ["mamba", "conv", "linear_attention", "attention"] * 2}, 2 * LAYER_VALUES),
        ({"head_dim": None, "attention_head_dim": 48}, 8 * 2 * 2 * 48),
        ({"kv_lora_rank": 20, "qk_rope_head_dim": 4}, 8 * 24),
        ({"num_attention_heads": None, "state_size": 16}, 0),
        (GEMMA_4, 3 * LAYER_VALUES + 2 * 3 * 64),
        (GEMMA_4 | {"num_kv_shared_layers": 2}, 2 * LAYER_VALUES),
    ],
)
def test_only_the_layers_that_attend_have_a_cache(tmp_path, settings, values):
    for source in (folder(tmp_path, settings), tmp_path / "config.json"):
        assert fit(source).kv_bytes == 2 * 100 * values


def test_a_window_shrinks_the_cache_only_of_layers_that_are_known_to_have_it(tmp_path):
    whole = 2 * 8000 * 8 * LAYER_VALUES
    unlisted = fit(folder(tmp_path, {"sliding_window": 16}), context=8000)
    assert unlisted.kv_bytes == whole
    assert "Which layers have its sliding window is unknown" in str(unlisted)
    listed = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 4}
    assert 0.5 < fit(folder(tmp_path, listed), context=8000).kv_bytes / whole < 0.53


def test_a_gguf_file_has_two_sizes_of_head_and_shared_layers(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "strange")
    writer.add_block_count(10)
    writer.add_head_count(8)
    writer.add_head_count_kv(1)
    attention = {"key_length": 64, "value_length": 64, "key_length_swa": 32, "value_length_swa": 32}
    for key, size in (attention | {"shared_kv_layers": 4, "sliding_window": 16}).items():
        writer.add_uint32(f"strange.attention.{key}", size)
    writer.add_array("strange.attention.sliding_window_pattern", [n % 5 != 4 for n in range(10)])
    for layer, rows in enumerate([32, 32, 32, 32, 64, 32]):
        writer.add_tensor(f"blk.{layer}.attn_k.weight", np.zeros((rows, 64), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert fit(path).kv_bytes == 2 * 100 * 2 * (5 * 32 + 64)


@pytest.mark.parametrize(
    ("settings", "shapes", "reason"),
    [
        ({"mamba_d_state": 16, "attn_layer_period": 4}, EMBEDDING, "which of the layers attend"),
        ({"layer_types": ["novel"] * 8}, EMBEDDING, "of the kind 'novel'"),
        ({"layer_types": ["attention"]}, EMBEDDING, "the kind of every layer"),
        ({"num_key_value_heads": [2, 2]}, EMBEDDING, "of every layer"),
        ({"global_head_dim": 64}, EMBEDDING, "two sizes of head"),
        ({"is_encoder_decoder": True}, EMBEDDING, "'is_encoder_decoder' is not understood"),
        ({"num_attention_heads": None}, EMBEDDING, "no number of heads"),
        ({"a_novel_key": [3, 7]}, key_matrices([3, 7]), "its key matrices"),
        ({}, key_matrices(range(8), rows=32), "its key matrices"),
    ],
)
def test_a_cache_that_is_not_proved_is_unknown(tmp_path, settings, shapes, reason):
    answer = fit(folder(tmp_path, settings, shapes))
    assert answer.weight_bytes == sum(2 * rows * columns for rows, columns in shapes.values())
    assert {answer.kv_bytes, answer.total_bytes, answer.fits, answer.tokens_per_second} == {None}
    assert reason in str(answer)
    assert "fits on laptop is unknown: it needs at least" in answer.verdict
    assert fit(tmp_path, machine=LAPTOP.replace(ram_bytes=1e8)).fits is False


def test_a_config_that_proves_nothing_is_refused_with_what_would_get_an_answer(tmp_path):
    folder(tmp_path, {"mamba_d_state": 16})
    with pytest.raises(cflow.CflowError, match=r"'strange' is unknown.* give the model's folder"):
        fit(tmp_path / "config.json")


@pytest.mark.parametrize("size", [-1, 1.5, "wide", 10**400])
def test_a_size_that_cannot_be_is_refused(tmp_path, size):
    with pytest.raises(cflow.CflowError, match="key_dim must be a whole number"):
        fit(folder(tmp_path, {"head_dim": size}))


def test_the_speed_is_the_bandwidth_over_the_bytes_that_a_token_reads(tmp_path):
    unread = ["model.embed_tokens_per_layer.weight", "model.vision_tower.fc.weight"]
    unread += ["mtp.fc.weight", "model.layers.8.mlp.up_proj.weight"]
    shapes = dict.fromkeys(unread, (96, 128)) | EMBEDDING | EXPERTS
    settings = GEMMA_4 | {"num_experts": 128, "top_k_experts": 8}
    rates = {"core_gb_per_second": 10, "cache_gb_per_second": (10, 10, 10)}
    uniform = replace(LAPTOP, speeds=replace(LAPTOP.speeds, **rates))
    answer = fit(folder(tmp_path, settings, shapes), machine=uniform, threads=1)
    weights = 96 * 64 + 8 * 128 * 64
    cached = 3 * 16 * LAYER_VALUES + 100 * 2 * 3 * 64
    assert answer.tokens_per_second == pytest.approx(10e9 / (2 * (weights + cached)))
    assert (answer.speeds_are_limits, answer.first_token_seconds) == (True, None)
    assert f"at most {answer.tokens_per_second:,.1f} tok/s" in str(answer)
    assert fit(tmp_path, expert_cache_bytes=1e6).on_disk.disk_bytes == 2 * 128 * 128 * 64


def test_an_encoder_is_stored_but_not_read(tmp_path):
    def speed(part):
        shapes = EMBEDDING | {f"{part}.layers.0.fc1.weight": (960, 64)}
        return fit(folder(tmp_path, {"is_encoder_decoder": True}, shapes)).first_tokens_per_second

    assert speed("encoder") == pytest.approx(11 * speed("decoder"))


@pytest.mark.parametrize(
    ("settings", "shapes", "reason"),
    [
        ({"num_experts": 128, "a_novel_top_k": 8}, EXPERTS, "how many experts a token chooses"),
        ({"num_experts": 128, "num_experts_per_tok": 8}, {}, "which tensors are its experts"),
    ],
)
def test_a_mixture_is_never_taken_for_a_dense_model(tmp_path, settings, shapes, reason):
    answer = fit(folder(tmp_path, settings, EMBEDDING | shapes))
    assert answer.fits
    assert answer.tokens_per_second is answer.first_tokens_per_second is None
    assert reason in str(answer)


def test_the_view_the_command_and_a_sweep_show_what_is_unknown(tmp_path, capsys):
    config = folder(tmp_path, {}) / "config.json"
    answer = fit_answer(fit(config), "it")
    assert "fits on it is unknown" in answer.title
    assert "weights unknown" in html.unescape(answer.html())
    assert "at most" in fit_answer(fit(tmp_path), "it").html()
    assert main(["fit", str(config), "--machine=xeon-e5-2650", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["weight_bytes"] is None
    table = cflow.sweep(config, {"machine": [LAPTOP], "context": [10]}, measure="fit")
    assert table.kv_bytes[0] == 2 * 10 * 8 * LAYER_VALUES
    assert table.total_bytes.isna().all()


@pytest.mark.parametrize(
    ("text", "reason"),
    [('{"guidance_scale": 2}', "guidance_scale"), ("{", "generation_config.json")],
)
def test_a_generation_config_that_load_refuses_is_noticed(tmp_path, text, reason):
    with slow_hub(tmp_path) as hub:
        hub.release()
        cflow.load(hub.repository)
    path = next(tmp_path.rglob("snapshots/*/config.json")).parent
    usual = fit(path)
    (path / "generation_config.json").unlink(missing_ok=True)
    (path / "generation_config.json").write_text(text)
    with pytest.raises(cflow.CflowError, match=reason):
        cflow.load(path)
    answer = fit(path)
    assert (usual.runs, answer.runs, answer.total_bytes) == (True, False, usual.total_bytes)
    assert reason in answer.assumptions[0]


def test_the_command_names_flags_that_generate_takes(capsys):
    question = "fit standard --machine xeon-e5-2650 --threads 1 --expert-cache-bytes 300kB"
    assert main([*question.split(), "--kv-cache=int8", "--context=64"]) == 0
    printed = capsys.readouterr().out
    assert "cflow.Engine" not in printed
    assert "give --hit-rate" in printed
    flags = printed.partition("`cflow-lab generate` with ")[2].rstrip(".\n")
    assert "--storage disk" in flags
    assert main(shlex.split(f"generate standard --prompt Once --max-tokens 1 {flags}")) == 0
