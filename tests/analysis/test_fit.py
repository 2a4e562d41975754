"""`fit`, held to what an engine really allocates, to files, and to llama.cpp's quantiser."""

import dataclasses
import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.measure import prediction
from cflow.plan.plan import Arena
from cflow.runtime.snapshots import StateCopier
from cflow_lab.cli import main
from slow_hub import slow_hub

LAPTOP = cflow.machine("laptop", cores=4, ghz=3, ram_gb=8, memory="DDR4-3200")
LLAMA = cflow.ModelSpec(
    width=256, layers=2, vocab_size=320, heads=4, kv_heads=2, dense_width=256, activation="swiglu"
)
CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def fit(source, **options):
    return cflow.fit(source, **{"machine": LAPTOP} | options)


def written(path, data):
    path.write_text(json.dumps(data))
    return path


@pytest.mark.parametrize("asked", [{}, {"expert_cache_bytes": 0}, {"expert_cache_bytes": 50_000}])
def test_the_sizes_are_those_that_an_engine_allocates(shipped, asked):
    answer = fit("arch2_4_combined", context=200, threads=1, **asked)
    placement = answer.on_disk or answer
    options = placement.engine_options if asked else {"context": 200, "threads": 1}
    with cflow.Engine(shipped, **options) as engine:
        engine.logits(range(20))  # a prompt: a few tokens would get a small plan of their own
        executor = engine.executor
        assert placement.weight_bytes + placement.disk_bytes == executor.packed.layout.size_bytes
        # A file pads the weights up to the page at which its experts begin, and the RAM does not.
        assert 0 <= placement.weight_bytes - executor.packed.data.nbytes < (4096 if asked else 1)
        assert placement.kv_bytes + placement.state_bytes == executor.kv_cache.nbytes
        held = executor.reader.queue._frames.nbytes if asked else 0
        held += StateCopier(executor).new_buffer().nbytes  # a chat's snapshot
        for program in (executor.decoder, executor._prompt_program):
            held += program.arenas[Arena.STATE].nbytes + program.plan.sizes[Arena.DISK_BUFFERS]
        assert placement.buffer_bytes == held


def test_recurrent_states_are_not_counted_as_kv_cache():
    sizes = {"width": 64, "layers": 2, "heads": 2, "dense_width": 64, "vocab_size": 256}
    hybrid = cflow.ModelSpec(**sizes, layer_kinds=("delta_net", "attention"))
    short, long = (
        cflow.fit(hybrid, quant="q8_0", machine="xeon-e5-2650", context=n) for n in (128, 256)
    )
    assert (short.kv_bytes, long.kv_bytes) == (128 * 2 * 64 * 2, 256 * 2 * 64 * 2)
    assert short.state_bytes == long.state_bytes >= 2 * 32 * 32 * 4  # a matrix for each head
    assert "Recurrent states" in repr(short)


def test_llama_3_8b_has_its_known_sizes(tmp_path):
    config = written(tmp_path / "config.json", CONFIG)
    answer = fit(config, quant="Q4_K_M", context=8192)
    assert answer.weight_bytes == pytest.approx(4.92e9, rel=0.03)  # the published file
    assert answer.kv_bytes == 32 * 8192 * 2 * 1024 * 2
    assert answer.fits
    assert answer.runs
    assert answer.tokens_per_second < answer.first_tokens_per_second < 51.2e9 / 4.6e9
    assert not fit(config, quant="Q4_K_M", context=32768).fits
    as_loaded = fit(config)
    assert as_loaded.weight_bytes == pytest.approx(4 * 8.03e9, rel=0.001)
    assert "does not fit" in str(as_loaded)
    assert "float32" in as_loaded.assumptions[0]


def test_a_mixture_that_does_not_fit_leaves_its_experts_on_disk():
    spec = cflow.preset("standard", size="8b")
    assert fit(spec).on_disk is None
    small = LAPTOP.replace(ram_bytes=4.5e9)
    answer = fit(spec, machine=small, context=64)
    assert not answer.fits
    assert answer.on_disk.fits
    assert answer.on_disk.disk_bytes == 4 * 8 * 3 * 8192 * 4096 * 18 // 32
    assert answer.resident_bytes == answer.on_disk.total_bytes < answer.usable_bytes
    assert answer.on_disk.expert_cache_bytes > 0
    expected = cflow.predict(spec, machine=small, position=63, **answer.on_disk.engine_options)
    assert answer.on_disk.tokens_per_second == expected.tokens_per_second
    assert "only with its experts on disk" in str(answer)


def test_head_quant_changes_only_the_head():
    plain, precise = (fit(LLAMA, quant="q4_0", head_quant=head) for head in (None, "q8_0"))
    assert precise.weight_bytes - plain.weight_bytes == pytest.approx(320 * 256 / 2, abs=4096)


@pytest.mark.parametrize("stored", ["f32", "q8_0", "q6_k"])
@pytest.mark.parametrize("formats", [{"quant": "q4_0"}, {"quant": "q4_0", "head_quant": "q4_0"}])
def test_an_imported_head_is_rounded_as_load_rounds_it(tmp_path, stored, formats):
    export_gguf(cflow.random_model(LLAMA, quant=stored), path := tmp_path / "model.gguf")
    loaded = cflow.load(path, **formats)
    for source in (path, cflow.load(path)):
        answer = fit(source, **formats)
        assert (answer.quant, answer.weight_bytes) == (loaded.quant, loaded.layout().size_bytes)


def test_a_config_keeps_a_precise_head_and_a_shipped_checkpoint_does_not(tmp_path):
    assert fit(written(tmp_path / "config.json", CONFIG), quant="q4_0").quant == "q4_0+q8_0"
    assert fit("standard", quant="q4_0").quant == "q4_0"


def test_the_context_stops_at_the_trained_length_or_is_said_to_pass_it(tmp_path):
    strange = strange_gguf(tmp_path / "strange.gguf", context_length=512)
    for source in (LLAMA.replace(trained_context=512), strange):
        usual, longer = fit(source), fit(source, context=513)
        assert (usual.context, usual.beyond_trained_context) == (512, False)
        assert "trained for" not in usual.verdict
        assert longer.to_json()["beyond_trained_context"]
        assert "trained for only 512 tokens" in longer.verdict


def test_yarn_stretches_the_trained_length_of_an_unknown_family(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    stretched = {"model_type": "strange", "max_position_embeddings": 512, "rope_scaling": rope}
    written(tmp_path / "config.json", CONFIG | stretched)
    save_file({"lm_head.weight": np.zeros((96, 256), np.float16)}, tmp_path / "model.safetensors")
    assert fit(tmp_path).trained_context == 2048


def test_a_prompt_shares_the_weights_and_skips_the_head():
    spec = LLAMA.replace(vocab_size=500_000)
    one, many = (fit(spec, context=512, prompt_tokens=count) for count in (1, 512))
    assert one.first_token_seconds == pytest.approx(1 / one.first_tokens_per_second, rel=0.05)
    assert one.first_token_seconds < many.first_token_seconds < 20 * one.first_token_seconds


def test_query_heads_that_share_a_kv_head_share_its_loads():
    """Four heads in a group cost more than one head, and less than four heads of their own."""
    slow = LAPTOP.replace(attend_seconds=1e-7)
    alone, grouped, apart = (
        1
        / fit(
            LLAMA.replace(heads=heads, kv_heads=kv, head_dim=64), machine=slow, threads=1
        ).tokens_per_second
        for heads, kv in ((1, 1), (4, 1), (4, 4))
    )
    assert grouped / alone == pytest.approx(1 + 3 * slow.speeds.grouped_query_share, rel=0.01)
    assert apart / alone == pytest.approx(4, rel=0.01)


def test_a_gguf_file_is_sized_as_it_loads(tmp_path):
    path = tmp_path / "mixed.gguf"
    export_gguf(cflow.random_model(LLAMA).replace(head_quant="q8_0"), path)
    answer = fit(path)
    assert answer.weight_bytes == cflow.load(path).layout().size_bytes
    assert (answer.quant, answer.runs) == ("q4_0+q8_0", True)


@pytest.mark.parametrize("knobs", [{"skip_layers": [1]}, {"dense_delay": 1}])
def test_knobs_rewire_a_file_as_they_do_for_load(tmp_path, knobs):
    export_gguf(cflow.random_model(LLAMA, quant="q8_0"), path := tmp_path / "model.gguf")
    answer, loaded = fit(path, threads=4, **knobs), fit(cflow.load(path, **knobs), threads=4)
    assert answer == loaded
    assert answer.tokens_per_second != fit(path, threads=4).tokens_per_second


def test_knobs_rewire_a_checkpoint_a_model_and_a_spec():
    model = cflow.load("standard")
    assert fit("standard", top_k=1) == fit(model, top_k=1) == fit(model.replace(top_k=1))
    assert fit(model.spec, top_k=1) == fit(model.spec.replace(top_k=1)) != fit(model.spec)


def test_nothing_is_downloaded(tmp_path):
    with slow_hub(tmp_path) as hub:
        hub.release()
        answer = fit(hub.repository, quant="q8_0")
        assert not list(tmp_path.rglob("model.safetensors"))
        assert answer.weight_bytes == cflow.load(hub.repository, quant="q8_0").layout().size_bytes


def strange_gguf(path, **settings):
    writer = gguf.GGUFWriter(path, "strange")
    sizes = {"block_count": 3, "embedding_length": 64, "attention.head_count": 4} | settings
    for key, value in sizes.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"strange.{key}", value)
    writer.add_tensor("token_embd.weight", np.zeros((100, 64), np.float16))
    writer.add_tensor("blk.0.ffn_up_exps.weight", np.zeros((16, 4096, 64), np.float16))
    writer.add_tensor("output_norm.weight", np.zeros(64, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("settings", "values"),
    [
        ({}, 3 * 4 * 2 * 16),
        ({"attention.head_count_kv": [2, 0, 1]}, 3 * 2 * 16),
        ({"attention.key_length": 48, "attention.value_length": 32}, 3 * 4 * 80),
        ({"attention.kv_lora_rank": 20, "rope.dimension_count": 4}, 3 * 24),
        ({"attention.head_count": 0}, 0),
    ],
)
def test_an_unknown_gguf_family_gives_its_sizes(tmp_path, settings, values):
    answer = fit(strange_gguf(tmp_path / "strange.gguf", **settings), context=1000)
    assert not answer.runs
    assert answer.weight_bytes == 2 * 64 * (100 + 16 * 4096) + 4 * 64
    assert answer.kv_bytes == 2 * 1000 * values
    assert "'strange' is unknown" in answer.assumptions[0]
    assert "KV cache" in str(answer.assumptions)


def test_an_unknown_family_cannot_be_rewired(tmp_path):
    with pytest.raises(cflow.CflowError, match="Leave top_k out"):
        fit(strange_gguf(tmp_path / "strange.gguf"), top_k=1)


def test_an_unknown_mixture_reads_only_its_chosen_experts(tmp_path):
    small = LAPTOP.replace(ram_bytes=2**20)
    few, many = (
        fit(
            strange_gguf(tmp_path / f"{k}.gguf", expert_count=16, expert_used_count=k),
            machine=small,
            context=1,
        )
        for k in (2, 8)
    )
    assert few.on_disk.disk_bytes == 2 * 16 * 4096 * 64
    assert few.tokens_per_second / many.tokens_per_second == pytest.approx(4, rel=0.05)


def test_an_unknown_mixture_gets_a_cache_too(tmp_path):
    path = strange_gguf(tmp_path / "strange.gguf", expert_count=16, expert_used_count=2)
    expert_bytes = 2 * 16 * 4096 * 64
    in_ram = fit(path, context=1)
    half = fit(path, context=1, expert_cache_bytes=expert_bytes / 2).on_disk
    waiting = 1 / half.tokens_per_second - 1 / in_ram.tokens_per_second
    assert waiting == pytest.approx(expert_bytes / 8 / 2 / 2e9)
    small = LAPTOP.replace(ram_bytes=int((in_ram.total_bytes - 1e6) / 0.9))
    answer = fit(path, context=1, machine=small)
    assert answer.on_disk.total_bytes == answer.usable_bytes
    with pytest.raises(cflow.CflowError, match="Leave lookahead out"):
        fit(path, lookahead=1)


def test_an_unknown_safetensors_family_gives_its_sizes(tmp_path):
    config = written(tmp_path / "config.json", CONFIG | {"model_type": "strange"})
    alone = fit(config)  # a config alone does not say which tensors there are
    assert (alone.weight_bytes, alone.total_bytes, alone.fits) == (None, None, None)
    assert "'strange' is unknown" in alone.assumptions[0]
    shapes = {"model.embed_tokens.weight": (96, 256), "model.layers.0.mlp.up_proj.weight": (8, 256)}
    tensors = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert fit(tmp_path).weight_bytes == 2 * 104 * 256
    assert fit(tmp_path / "model.safetensors", context=10).kv_bytes == 32 * 10 * 2 * 1024 * 2
    assert fit(tmp_path, quant="q4_0").weight_bytes == 8 * (96 * 34 + 8 * 18)
    assert fit(tmp_path, quant="q4_0", head_quant="q4_0").weight_bytes == 8 * 104 * 18


def test_expert_quant_is_counted_with_a_graph_and_from_headers_alone(tmp_path):
    spec = cflow.preset("standard", size="paper")  # its experts are far larger than their padding
    plain, small = (fit(spec, quant="q8_0", expert_quant=quant) for quant in (None, "q4_0"))
    blocks = spec.layers * spec.experts * 3 * spec.width * spec.expert_width // 32
    assert plain.weight_bytes - small.weight_bytes == pytest.approx(blocks * (34 - 18), rel=0.01)
    written(tmp_path / "config.json", CONFIG | {"model_type": "strange"})
    names = "model.layers.0.mlp.experts.0.up_proj.weight", "model.layers.0.mlp.up_proj.weight"
    save_file({n: np.zeros((8, 256), np.float16) for n in names}, tmp_path / "model.safetensors")
    assert fit(tmp_path, expert_quant="q4_0").weight_bytes == 8 * (8 * 18 + 256 * 2)
    assert fit(tmp_path, quant="Q8_0", expert_quant="q4_0").weight_bytes == 8 * 8 * (18 + 34)


def test_a_rope_that_cannot_be_run_is_sized_by_fit_and_refused_elsewhere(tmp_path, capsys):
    plain = written(tmp_path / "plain.json", CONFIG)
    strange = written(tmp_path / "strange.json", CONFIG | {"rope_scaling": {"rope_type": "new"}})
    answer = fit(strange, quant="q8_0")
    assert (answer.runs, answer.total_bytes) == (False, fit(plain, quant="q8_0").total_bytes)
    assert "'new'" in answer.assumptions[0]
    assert main(["inspect", str(strange)]) == 1
    assert "'new' is not implemented" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "IQ2_XS"}, "give the GGUF file"),
        ({"contxt": 8}, "not 'contxt'"),
        ({"quant": 4}, "quant must be one of"),
        ({"head_quant": "q9"}, "head_quant must be one of"),
        ({"expert_quant": "q9"}, "expert_quant must be one of"),
        ({"expert_quant": "q4_0"}, "has no experts"),
        ({"expert_cache_bytes": 1e9}, "has no experts"),
        ({"context": 0}, "context must be"),
        ({"context": 8, "prompt_tokens": 9}, "within the context"),
        ({"threads": 5}, "the cores of laptop"),
        ({"machine": "laptop"}, "or a JSON file"),
    ],
)
def test_what_cannot_be_answered_is_refused(options, message):
    with pytest.raises(cflow.CflowError, match=message):
        fit(LLAMA, **options)


def test_a_model_with_learned_positions_has_no_more_context():
    spec = LLAMA.replace(learned_positions=128)
    assert fit(spec).context == 128
    with pytest.raises(cflow.CflowError, match="from 1 to 128"):
        fit(spec, context=129)


def test_this_computer_times_a_format_when_a_model_needs_it(monkeypatch):
    measured = LAPTOP.replace(core_gb_per_second=1e4, shared_gb_per_second=1e4)
    monkeypatch.setattr(prediction, "this_machine", lambda: SimpleNamespace(machine=measured))
    monkeypatch.setattr(prediction, "further_kernel_rate", lambda *_: 0.001)
    here = dataclasses.replace(LAPTOP, cores=1, speeds=None)
    answer = fit(LLAMA, machine=here, quant="q6_k", context=1)
    assert answer.tokens_per_second == pytest.approx(1e6 / answer.weight_bytes, rel=0.05)


def test_this_computer_times_16_bit_matrices_beside_quantised_ones(monkeypatch):
    """gpt-oss is published so, in BF16 and MXFP4."""
    monkeypatch.setattr(prediction, "this_machine", lambda: SimpleNamespace(machine=LAPTOP))
    here = dataclasses.replace(LAPTOP, cores=1, speeds=None)
    mixed = fit(LLAMA, machine=here, quant="q4_0", head_quant="bf16", context=1)
    assert mixed.tokens_per_second > 0


def test_the_command(tmp_path, capsys):
    LAPTOP.save(path := tmp_path / "laptop.json")
    question = ["fit", "standard", "--quant=q4_0", "--head-quant=q8_0", "--context=100"]
    expected = fit("standard", quant="q4_0", head_quant="q8_0", context=100)
    assert main([*question, f"--machine={path}"]) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    assert (
        main([*question, "--cores=4", "--ghz=3", "--ram-gb=8", "--memory=DDR4-3200", "--json"]) == 0
    )
    printed = json.loads(capsys.readouterr().out)
    assert printed["total_bytes"] == expected.total_bytes
    assert printed["tokens_per_second"] == expected.tokens_per_second
    assert main([*question, "--ghz=3"]) == 1
    assert "A data sheet needs" in capsys.readouterr().err


def test_the_commands_take_head_quant(tmp_path):
    out = tmp_path / "small.cflow"
    assert main(["convert", "standard", "--size=tiny", "--head-quant=q8_0", str(out)]) == 0
    assert cflow.load(out).quant == "q4_0+q8_0"


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["model.embed_tokens.weight"], "has no output head"),
        (["model.embed_tokens.weight", "lm_head.weight"], "lacks the tensor"),
    ],
)
def test_a_folder_that_load_refuses_is_not_said_to_run(tmp_path, names, reason):
    written(tmp_path / "config.json", CONFIG | {"tie_word_embeddings": False})
    table = np.zeros((CONFIG["vocab_size"], CONFIG["hidden_size"]), np.float16)
    save_file(dict.fromkeys(names, table), tmp_path / "model.safetensors")
    with pytest.raises(cflow.CflowError, match=reason):
        cflow.load(tmp_path)
    answer = fit(tmp_path)
    assert not answer.runs
    assert reason in answer.assumptions[0]
