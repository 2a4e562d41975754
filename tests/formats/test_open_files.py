"""A model keeps its file open: others read it at the same time, change it, or get it pickled."""

import json
import multiprocessing
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.host import direct_io, open_file
from cflow.host.open_file import OpenFile

KINDS = [".cflow", ".vflow", ".safetensors", ".gguf", "folder"]
SPEC = cflow.ModelSpec(
    width=64, layers=1, vocab_size=96, heads=4, dense_width=96, activation="swiglu"
)
HF_NAMES = {
    "embedding": "embed_tokens",
    "head.norm": "norm",
    "attention.0.norm": "layers.0.input_layernorm",
    "attention.0.query": "layers.0.self_attn.q_proj",
    "attention.0.key": "layers.0.self_attn.k_proj",
    "attention.0.value": "layers.0.self_attn.v_proj",
    "attention.0.out": "layers.0.self_attn.o_proj",
    "dense.0.norm": "layers.0.post_attention_layernorm",
    "dense.0.gate": "layers.0.mlp.gate_proj",
    "dense.0.up": "layers.0.mlp.up_proj",
    "dense.0.down": "layers.0.mlp.down_proj",
}
IDS = [1, 5, 9, 2]


def logits_of(model, **options):
    with cflow.Engine(model, threads=1, context=8, **options) as engine:
        return engine.logits(IDS)


def write(folder, kind, seed=0):
    """The file that holds the weights, and a function that loads them as Q4_0."""
    model = cflow.random_model(SPEC, seed=seed)
    folder.mkdir(exist_ok=True)
    path = source = folder / f"modèle{kind}"
    if kind == ".gguf":
        export_gguf(model, path)
    elif kind == "folder":
        path, source = folder / "model.safetensors", folder
        config = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 1}
        config |= {"vocab_size": 96, "num_attention_heads": 4, "intermediate_size": 96}
        config["tie_word_embeddings"] = True
        (folder / "config.json").write_text(json.dumps(config))
        tensors = SPEC.graph.tensors.items()
        save_file(
            {f"{HF_NAMES[n]}.weight": model.weights.source.floats(t) for n, t in tensors}, path
        )
    else:
        cflow.save(model, path)
    os.utime(path, (0, 0))  # so that even a coarse clock shows the next write
    return path, lambda: cflow.load(source, quant="q4_0")


def overwrite_a_byte(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def overwrite_and_put_the_time_back(path):
    if sys.platform == "win32":
        pytest.skip("Windows keeps no time of the last change of status")
    time.sleep(0.02)  # a tick of the file system's clock
    overwrite_a_byte(path)
    os.utime(path, (0, 0))


def cut_short(path):
    os.truncate(path, 5000)


DAMAGES = [cut_short, overwrite_a_byte, overwrite_and_put_the_time_back]


@pytest.mark.skipif(not hasattr(os, "pread"), reason="without it there is no fork either")
@pytest.mark.parametrize("lacking", [[], ["preadv"]])
@pytest.mark.parametrize("kind", KINDS)
def test_no_read_uses_the_position_that_a_fork_shares(tmp_path, monkeypatch, kind, lacking):
    opened, real = [], open_file._open_for_reading
    monkeypatch.setattr(
        open_file, "_open_for_reading", lambda path: opened.append(real(path)) or opened[-1]
    )
    monkeypatch.setattr(direct_io, "_open_direct", lambda _: None)
    for name in lacking:
        monkeypatch.delattr(os, name, raising=False)
    model = write(tmp_path, kind)[1]()
    logits_of(model, tile=(16, 64), storage="disk", stream="all")
    assert [os.lseek(descriptor, 0, os.SEEK_CUR) for descriptor in opened] == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_forked_workers_read_the_right_weights(run_python):
    program = """
        import multiprocessing, zlib, cflow
        model = cflow.load("arch2_4_combined")
        def checksum(_):
            tensors = model.spec.graph.tensors.values()
            return [zlib.crc32(model.weights.source.floats(t)) for t in tensors]
        with multiprocessing.get_context("fork").Pool(4) as pool:
            print(pool.map(checksum, range(16), 1) == [checksum(0)] * 16)
    """
    assert run_python(program) == "True\n"


def test_two_disk_readers_take_turns_where_reads_need_a_seek(tmp_path, monkeypatch):
    """As on Windows."""
    monkeypatch.setattr(direct_io, "_open_direct", lambda _: None)
    for name in ("preadv", "pread"):
        monkeypatch.delattr(os, name, raising=False)
    path = tmp_path / "pages"
    path.write_bytes(np.arange(64, dtype=np.uint8).repeat(4096).tobytes())
    file = OpenFile(path)
    readers = [direct_io.DirectFile(file, path) for _ in range(2)]

    class SlowSeeks:
        readinto, fileno, real_seek = file._raw.readinto, file._raw.fileno, file._raw.seek

        def seek(self, offset):
            self.real_seek(offset)
            time.sleep(0.001)

    def first_byte(page):
        target = np.empty(4096, np.uint8)
        readers[page % 2].read_into(target, page * 4096)
        return target[0]

    file._raw = SlowSeeks()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_byte, range(64))) == list(range(64))
    readers[0].close()
    assert first_byte(3) == 3


@pytest.mark.parametrize("small_bytes", [open_file.SMALL_FILE_BYTES, 0])
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_changes_after_loading_is_refused(
    tmp_path, monkeypatch, kind, damage, small_bytes
):
    monkeypatch.setattr(open_file, "SMALL_FILE_BYTES", small_bytes)
    path, load = write(tmp_path, kind)
    model = load()
    damage(path)
    for use in (
        lambda: cflow.Engine(model),
        lambda: cflow.Engine(model, tile=(16, 64)),
        lambda: cflow.Engine(model, storage="disk", stream="all"),
        lambda: cflow.save(model, tmp_path / "copy.cflow"),
        lambda: pickle.dumps(model),
    ):
        with pytest.raises(cflow.CflowError, match=r"shorter|overwritten"):
            use()


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_engine_in_ram_runs_on_whatever_happens_to_its_file(tmp_path, damage):
    path, load = write(tmp_path, ".cflow")
    with cflow.Engine(load()) as engine:
        expected = list(engine.generate(IDS, max_tokens=8))
        tokens = engine.generate(IDS, max_tokens=8)
        first = next(tokens)
        damage(path)
        assert [first, *tokens] == expected


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"storage": "disk"}, {"storage": "disk", "stream": "all"}])
def test_a_file_that_is_cut_in_the_middle_of_a_step_kills_no_process(run_python, options):
    program = f"""
        import os, threading, cflow
        spec = cflow.preset("standard", size="tiny", vocab_size=40_000)
        cflow.save(cflow.random_model(spec, quant="q8_0"), "m.cflow")
        with cflow.Engine(cflow.load("m.cflow"), threads=1, **{options}) as engine:
            engine.logits(range(256))
            threading.Timer(0.005, os.truncate, ["m.cflow", 0]).start()
            try:
                while os.path.getsize("m.cflow"):
                    engine.logits(range(256))
                engine.logits([1])
                print("it ran on")
            except cflow.CflowError as error:
                print(error)
    """
    assert ("shorter" if options else "it ran on") in run_python(program)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_streamed_file_that_changes_between_tokens_is_refused(tmp_path, damage):
    path, load = write(tmp_path, ".cflow")
    with cflow.Engine(load(), storage="disk", stream="all") as engine:
        tokens = engine.generate(IDS, max_tokens=8)
        next(tokens)
        damage(path)
        with pytest.raises(cflow.CflowError, match=r"shorter|overwritten"):
            list(tokens)


def test_a_file_that_changes_during_a_step_is_refused(tmp_path, monkeypatch):
    path, load = write(tmp_path, ".cflow")
    real, pending, lock = direct_io.DirectFile.read_into, [overwrite_a_byte], threading.Lock()

    def read_into(*arguments):
        with lock:
            while pending:
                pending.pop()(path)
        real(*arguments)

    with cflow.Engine(load(), storage="disk_blocking", stream="all", threads=1) as engine:
        monkeypatch.setattr(direct_io.DirectFile, "read_into", read_into)
        with pytest.raises(cflow.CflowError, match=r"overwritten"):
            engine.logits([1])


@pytest.mark.parametrize("small_bytes", [open_file.SMALL_FILE_BYTES, 0])
@pytest.mark.parametrize("kind", KINDS)
def test_new_permissions_renaming_and_replacing_do_no_harm(
    tmp_path, monkeypatch, kind, small_bytes
):
    monkeypatch.setattr(open_file, "SMALL_FILE_BYTES", small_bytes)
    path, load = write(tmp_path, kind)
    expected, models = logits_of(load()), [load() for _ in range(3)]
    path.chmod(0o640)
    np.testing.assert_array_equal(logits_of(models[0]), expected)
    path.rename(tmp_path / "elsewhere")
    np.testing.assert_array_equal(logits_of(models[1]), expected)
    write(tmp_path, kind, seed=1)
    np.testing.assert_array_equal(logits_of(models[2]), expected)
    assert not np.array_equal(logits_of(load()), expected)


@pytest.mark.parametrize("is_small", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_touch_is_forgiven_only_if_checksums_show_no_change(
    tmp_path, monkeypatch, kind, is_small
):
    monkeypatch.setattr(open_file, "SMALL_FILE_BYTES", 10**9 * is_small)
    path, load = write(tmp_path, kind)
    expected, model = logits_of(load()), load()
    os.utime(path)
    if is_small or kind not in (".gguf", "folder"):
        np.testing.assert_array_equal(logits_of(model), expected)
    else:
        with pytest.raises(cflow.CflowError, match="overwritten or touched"):
            logits_of(model)


@pytest.fixture
def models(tmp_path, shipped, story):
    loaded = [write(tmp_path / str(n), kind)[1]() for n, kind in enumerate(KINDS)]
    random = cflow.random_model(SPEC)
    return [
        *loaded,
        random,
        random.with_weights(random.weights.packed(SPEC.graph, (16, 64))),
        shipped.replace(top_k=3, dense_delay=2),
        cflow.calibrate(shipped.replace(quant="f32"), [story], max_tokens=8),
    ]


def test_any_model_pickles(models):
    for model in models:
        expected = logits_of(model, storage="disk", stream="all")
        copy = pickle.loads(pickle.dumps(model))
        assert (repr(copy), copy.source, copy.card) == (repr(model), model.source, model.card)
        np.testing.assert_array_equal(logits_of(copy), expected)


@pytest.mark.slow
def test_any_model_gives_the_same_logits_in_a_spawned_process(models, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # the new process imports this module
    expected = [logits_of(model) for model in models]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_equal(list(pool.map(logits_of, models)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_never_gets_the_weights_of_a_newer_file(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("CFLOW_CACHE", str(tmp_path / "cache"))
    path, load = write(tmp_path, kind)
    model = load()
    by_name = pickle.dumps(model)
    path.rename(tmp_path / "elsewhere")
    write(tmp_path, kind, seed=1)
    with pytest.raises(cflow.CflowError, match=r"shorter|overwritten"):
        pickle.loads(by_name)
    copy = pickle.loads(pickle.dumps(model))
    monkeypatch.undo()
    np.testing.assert_array_equal(logits_of(copy), logits_of(model))
