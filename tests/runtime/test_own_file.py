"""Experts that are read from the user's own file, or converted from it into a copy that is kept."""

import errno
import json
import os
import random
import shutil
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import cflow
from cflow.formats import copies
from cflow.formats.gguf.export import export_gguf
from cflow.host import direct_io, open_file
from cflow.runtime.disk import disk_weights, pieces
from cflow.simd.cache import root as kernel_folder
from cflow.weights import retiling
from cflow_lab.cli import main
from equations import decoded_logits

IDS = np.random.default_rng(0).integers(96, size=40).tolist()
CONFIG = {
    "model_type": "mixtral",
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "vocab_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 160,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
}
ANNOUNCED = r"being converted to q4_0.* takes 360 KiB in"


def write_checkpoint(folder, seed=0):
    shapes = {"model.embed_tokens": (96, 64), "model.norm": (64,), "lm_head": (96, 64)}
    for layer in (f"model.layers.{n}" for n in range(3)):
        shapes |= {f"{layer}.{norm}_layernorm": (64,) for norm in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{part}_proj": (64, 64) for part in "qkvo"}
        shapes[f"{layer}.block_sparse_moe.gate"] = 6, 64
        for expert in (f"{layer}.block_sparse_moe.experts.{n}" for n in range(6)):
            shapes |= {f"{expert}.w1": (160, 64), f"{expert}.w3": (160, 64)}
            shapes[f"{expert}.w2"] = 64, 160
    rng = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    values = {f"{k}.weight": rng.normal(0, 0.3, v).astype(np.float16) for k, v in shapes.items()}
    save_file(values, folder / "model.safetensors")
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, in which even a tiny model is worth a copy, and experts of many pieces."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(kernel_folder()))
    monkeypatch.setenv("CFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_weights, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(open_file, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(retiling, "_CHUNK_BYTES", 3000)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4096)
    return tmp_path / "cache"


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "mixture")


@pytest.fixture
def gguf(tmp_path, checkpoint):
    export_gguf(cflow.load(checkpoint, quant="q4_0"), tmp_path / "mixture.gguf")
    return tmp_path / "mixture.gguf"


def in_ram(model):
    with cflow.Engine(model) as engine:
        return engine.logits(IDS)


def watch_reads(monkeypatch, before):
    real = direct_io.DirectFile.read_into

    def read_into(file, target, offset):
        before(target, offset)
        real(file, target, offset)

    monkeypatch.setattr(direct_io.DirectFile, "read_into", read_into)


@pytest.mark.parametrize("kind", ["gguf", "checkpoint"])
def test_a_file_is_read_where_it_lies_with_the_same_logits(request, monkeypatch, cache, kind):
    model, rng = cflow.load(request.getfixturevalue(kind)), random.Random(0)
    expected, half = in_ram(model), model.layout().bank_bytes / 2

    def aligned_and_late(target, offset):
        assert offset % 4096 == len(target) % 4096 == target.ctypes.data % 4096 == 0
        time.sleep(rng.choice([0, 0, 0, 1e-4, 1e-3]))

    watch_reads(monkeypatch, aligned_and_late)
    for options in (
        {"storage": "disk", "threads": 2},
        {"storage": "disk", "expert_cache_bytes": half, "lookahead": 1, "threads": 2},
        {"storage": "disk", "lookahead": 2, "tile": (16, 32)},
        {"storage": "disk_blocking", "stream": "all"},
    ):
        with cflow.Engine(model, **options) as engine:
            np.testing.assert_array_equal(engine.logits(IDS), expected)
            np.testing.assert_array_equal(decoded_logits(engine, IDS[:10]), expected[:10])
            assert engine.disk_bytes
    assert not cache.exists()  # even a temporary copy would have made the folder


def test_only_the_chosen_experts_are_ever_read(monkeypatch, gguf):
    model, sizes, real = cflow.load(gguf), [], open_file.OpenFile.read_into
    monkeypatch.setattr(
        open_file.OpenFile,
        "read_into",
        lambda file, target, *rest: (sizes.append(len(target)), real(file, target, *rest)),
    )
    expert_bytes = 3 * 160 * 64 * 18 // 32
    with cflow.Engine(model, storage="disk") as engine:
        assert sum(sizes) <= gguf.stat().st_size - 3 * 6 * expert_bytes
        engine.logits([1])
        assert engine.disk_bytes == 3 * 2 * expert_bytes


def test_an_experts_pieces_are_read_at_the_same_time(monkeypatch, gguf):
    model = cflow.load(gguf, top_k=1)  # gate, up and down are two pieces each
    together = threading.Barrier(6, timeout=60)
    watch_reads(monkeypatch, lambda *_: together.wait())
    with cflow.Engine(model, storage="disk") as engine:
        np.testing.assert_array_equal(engine.logits(IDS[:1]), in_ram(model)[:1])


def test_gate_and_up_are_multiplied_while_down_is_read(monkeypatch, gguf):
    model = cflow.load(gguf)
    tensor = model.spec.graph.tensors["experts.0.down"]
    start = model.weights.source.file_rows(tensor).starts[0][1]
    seen = []
    with cflow.Engine(model, storage="disk", threads=1) as engine:
        program = engine.executor.decoder
        operators = [task.operator for task in program.plan.tasks]
        gate_up, down = operators.index("gate_up"), operators.index("down")

        def hold_down_back(target, offset):
            # Only a piece of down starts in a page that lies wholly within it.
            if start <= offset < start + 6 * 160 * 64 * 18 // 32 - 4096:
                limit = time.monotonic() + 60
                while not program.counters[gate_up] and time.monotonic() < limit:
                    time.sleep(0.001)
                seen.append((bool(program.counters[gate_up]), bool(program.counters[down])))

        watch_reads(monkeypatch, hold_down_back)
        np.testing.assert_array_equal(engine.logits(IDS[:1]), in_ram(model)[:1])
    assert set(seen) == {(True, False)}


def test_pieces_that_fail_leave_nothing_wrong_in_the_cache(monkeypatch, gguf):
    model, rng, failures = cflow.load(gguf), random.Random(0), 0
    expected = in_ram(model)

    def sometimes_fail(*_):
        if rng.random() < 0.02:
            raise OSError(errno.EIO, "Input/output error")

    watch_reads(monkeypatch, sometimes_fail)
    with cflow.Engine(model, storage="disk", expert_cache_bytes=150e3, lookahead=1) as engine:
        sequence = engine.sequence()
        while (position := len(sequence.ids)) < len(IDS):
            try:
                np.testing.assert_array_equal(sequence.append([IDS[position]]), expected[position])
            except cflow.CflowError as error:
                assert "mixture.gguf failed" in str(error) and "Input/output error" in str(error)
                failures += 1
    assert failures


@pytest.mark.parametrize("size_bytes", [None, 5000])
def test_a_gguf_that_changes_under_an_engine_is_noticed(gguf, size_bytes):
    os.utime(gguf, (0, 0))  # so that even a coarse clock shows the next write
    with cflow.Engine(cflow.load(gguf), storage="disk", expert_cache_bytes=1e6) as engine:
        engine.logits(IDS)
        with gguf.open("r+b") as file:
            file.truncate(size_bytes) if size_bytes else file.write(b"G")
        with pytest.raises(cflow.CflowError, match=r"shorter|overwritten"):
            engine.logits(IDS)


def copied(checkpoint):
    """The logits of an engine that has made the copy, or the rest of it."""
    with pytest.warns(UserWarning, match=ANNOUNCED):
        engine = cflow.Engine(cflow.load(checkpoint, quant="q4_0"), storage="disk")
    with engine:
        engine.executor.finish_copy()
        assert engine.storage_mode != disk_weights.CONVERTING
        return engine.logits(IDS)


def watch_writes(monkeypatch, before=lambda bank: None):
    written, real = [], copies.Copier._write

    def write(copier, bank):
        before(bank)
        real(copier, bank)
        written.append(bank)

    monkeypatch.setattr(copies.Copier, "_write", write)
    return written


def test_an_engine_answers_while_its_copy_is_made_and_the_next_finds_it(monkeypatch, checkpoint):
    model, gate = cflow.load(checkpoint, quant="q4_0"), threading.Semaphore(0)
    expected, written = in_ram(model), watch_writes(monkeypatch, lambda _: gate.acquire(timeout=60))
    with pytest.warns(UserWarning, match=ANNOUNCED):
        engine = cflow.Engine(model, storage="disk")
    with engine:
        for _ in range(3):
            np.testing.assert_array_equal(engine.logits(IDS), expected)
            assert engine.storage_mode == disk_weights.CONVERTING
            gate.release()
        with engine.take_over():  # an instrument waits for the copy
            assert len(written) == 3
    monkeypatch.setattr(pieces, "pack_entry", None)  # no miss is converted any more
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with cflow.Engine(cflow.load(checkpoint, quant="q4_0"), storage="disk") as engine:
            np.testing.assert_array_equal(engine.logits(IDS), expected)
    (copy,) = cflow.copies()
    assert (copy.is_complete, copy.quant, len(written)) == (True, "q4_0", 3)
    assert copy.source == str(checkpoint / "model.safetensors")


def test_a_copy_that_was_cut_short_goes_on_where_it_stopped(monkeypatch, checkpoint):
    expected = copied(checkpoint)
    (copy,) = cflow.copies()
    (copy.folder / "0.experts").rename(copy.folder / ".0.experts.0123abcd.partial")
    os.truncate(copy.folder / "2.experts", 5000)
    assert not cflow.copies()[0].is_complete
    written = watch_writes(monkeypatch)
    np.testing.assert_array_equal(copied(checkpoint), expected)
    assert sorted(written) == ["experts.0", "experts.2"]
    assert not list(copy.folder.glob("*.partial"))


def test_two_engines_share_the_work(monkeypatch, checkpoint):
    gate = threading.Event()
    written = watch_writes(monkeypatch, lambda _: gate.wait(60))
    with pytest.warns(UserWarning, match=ANNOUNCED):
        engines = [cflow.Engine(cflow.load(checkpoint, quant="q4_0"), storage="disk") for _ in "ab"]
    gate.set()
    for engine in engines:
        with engine:
            engine.executor.finish_copy()
            np.testing.assert_array_equal(engine.logits(IDS), in_ram(engine.model))
    assert len(written) == 3


def test_a_changed_source_gets_a_new_copy_in_place_of_the_old(tmp_path, checkpoint):
    path = checkpoint / "model.safetensors"
    before, times = copied(checkpoint), path.stat()
    weights = bytearray(path.read_bytes())
    tensor = cflow.load(checkpoint).spec.graph.tensors["experts.2.down"]
    for _, start in cflow.load(checkpoint).weights.source.file_rows(tensor).starts:
        weights[start : start + 64] = bytes(64)
    path.write_bytes(weights)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns + (os.name == "nt") * 10**9))
    after = copied(checkpoint)
    np.testing.assert_array_equal(after, in_ram(cflow.load(checkpoint, quant="q4_0")))
    assert not np.array_equal(after, before)
    assert len(cflow.copies()) == 1


def test_weights_that_were_rounded_twice_have_a_copy_of_their_own(checkpoint):
    once, twice = copied(checkpoint), cflow.load(checkpoint, quant="q8_0").replace(quant="q4_0")
    with pytest.warns(UserWarning, match=ANNOUNCED):
        engine = cflow.Engine(twice, storage="disk", disk_gb_per_second=10)
    with engine:
        assert [copy.is_complete for copy in cflow.copies()] == [True, True]
        np.testing.assert_array_equal(engine.logits(IDS), in_ram(twice))
        assert not np.array_equal(engine.logits(IDS), once)


def test_a_damaged_copy_is_refused(checkpoint):
    copied(checkpoint)
    path = cflow.copies()[0].folder / "1.experts"
    data = np.fromfile(path, np.uint8)
    data[:-100:5000] ^= 1
    data.tofile(path)
    with (
        cflow.Engine(cflow.load(checkpoint, quant="q4_0"), storage="disk") as engine,
        pytest.raises(cflow.CflowError, match=r"1\.experts is corrupt.*copies --remove mixture-"),
    ):
        engine.logits(IDS)


def test_without_room_for_a_copy_the_engine_says_so_and_still_answers(monkeypatch, checkpoint):
    usage, model = shutil.disk_usage(checkpoint), cflow.load(checkpoint, quant="q4_0")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 20))
    with pytest.warns(UserWarning, match="needs 360 KiB.* only 1 MiB free"):
        engine = cflow.Engine(model, storage="disk")
    with engine, engine.take_over():
        assert not cflow.copies()
    with pytest.warns(UserWarning), cflow.Engine(model, storage="disk") as engine:
        np.testing.assert_array_equal(engine.logits(IDS), in_ram(model))


def test_random_weights_leave_no_copy(checkpoint):
    with cflow.Engine(cflow.random_model(cflow.load_spec(checkpoint)), storage="disk") as engine:
        engine.logits(IDS)
        assert not cflow.copies()


def test_the_command_lists_and_removes_copies_and_an_open_engine_goes_on(capsys, checkpoint):
    expected = copied(checkpoint)
    (copy,) = cflow.copies()
    with cflow.Engine(cflow.load(checkpoint, quant="q4_0"), storage="disk") as engine:
        assert main(["copies"]) == 0
        assert f"{copy.name}\n  360 KiB of q4_0, complete" in capsys.readouterr().out
        assert main(["copies", "--remove", copy.name, "another"]) == 1
        assert "no copy named 'another'" in capsys.readouterr().err and cflow.copies()
        if os.name != "nt":
            assert main(["copies", "--remove", "all", "--json"]) == 0
            assert json.loads(capsys.readouterr().out)[0]["name"] == copy.name
            assert not cflow.copies() and not copy.folder.exists()
        np.testing.assert_array_equal(engine.logits(IDS), expected)


def test_trying_many_tiles_keeps_two_copies_and_no_open_file(checkpoint):
    engines = []
    for rows in (8, 16, 32, 64):
        model = cflow.load(checkpoint, quant="q4_0")
        with (
            pytest.warns(UserWarning, match="being converted"),
            cflow.Engine(model, storage="disk", tile=(rows, 32)) as engine,
        ):
            engine.executor.finish_copy()
        engines.append(engine)
    assert [copy.is_complete for copy in cflow.copies()] == [True, True]
    assert not [file for file in psutil.Process().open_files() if ".experts" in file.path]
