"""A sweep is resumed only while all that its rows came from is as it was."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load, save

import cflow
import slow_hub as stand_in
from cflow.formats import places
from cflow.formats.gguf.export import export_gguf
from cflow.formats.shipped import shipped_path
from cflow.studies.sweeps.point import METHODS
from cflow.weights.sources import Arrays

TINY = cflow.preset("standard", size="tiny")
LLAMA = cflow.ModelSpec(
    width=64, layers=1, vocab_size=320, heads=2, dense_width=64, activation="swiglu"
)
XEON = "xeon-e5-2650"


@pytest.fixture
def sweep(tmp_path):
    def run(base, measure="predict", **grid):
        out = tmp_path / "sweep.jsonl"
        return cflow.sweep(base, {"machine": XEON} | grid, measure=measure, out=out)

    return run


def flip_a_bit(path, offset):
    """In place, and with the file's times put back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def refused():
    return pytest.raises(cflow.CflowError, match="have changed since")


def test_one_bit_anywhere_in_a_large_gguf(tmp_path, sweep):
    export_gguf(cflow.random_model(LLAMA), path := tmp_path / "model.gguf")
    os.truncate(path, 200 << 20)
    assert sweep(path).equals(sweep(path))
    flip_a_bit(path, 2 << 20)
    with refused():
        sweep(path)


def test_a_later_shard_of_a_gguf(tmp_path, sweep, monkeypatch):
    shards = [tmp_path / f"model-0000{number}-of-00002.gguf" for number in (1, 2)]
    for shard in shards:
        shard.write_bytes(b"GGUF and its tensors")
    monkeypatch.setattr("cflow.studies.sweeps.point._model", lambda *_: cflow.random_model(LLAMA))
    sweep(tmp_path)  # a folder stands for its only GGUF model
    shards[1].write_bytes(b"GGUF and other tensors")
    with refused():
        sweep(tmp_path)


@pytest.mark.parametrize(
    "name", ["second.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_each_file_of_a_folder(tmp_path, sweep, name):
    with stand_in.slow_hub(tmp_path) as hub:
        files = hub.files | {"chat_template.jinja": b"{{ messages }}"}
    tensors = load(files.pop("model.safetensors"))
    shard_of = {key: f"{'second' if 'mlp' in key else 'first'}.safetensors" for key in tensors}
    for shard in set(shard_of.values()):
        files[shard] = save({key: tensors[key] for key in tensors if shard_of[key] == shard})
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shard_of}).encode()
    (folder := tmp_path / "model").mkdir()
    for file, data in files.items():
        (folder / file).write_bytes(data)
    first = sweep(folder)
    (folder / "notes.json").write_text("{}")
    assert sweep(folder).equals(first)
    (folder / name).write_bytes(files[name][:-1] + b"?")
    with refused():
        sweep(folder)


@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_one_weight_of_a_models_last_expert(sweep, quant):
    model = cflow.load("standard")
    values = {name: model.weights.source.floats(t) for name, t in model.spec.graph.tensors.items()}

    def as_they_are():
        return model.with_weights(Arrays(values)).replace(quant=quant)

    assert sweep(as_they_are()).equals(sweep(as_they_are()))
    values["experts.5.down"][-1, -1, -1] += 1
    with refused():
        sweep(as_they_are())


def test_a_models_tokenizer(sweep):
    sweep(model := cflow.load("standard"))
    model.tokenizer.add_tokens(["<new>"])
    with refused():
        sweep(model)


def test_a_setting_of_a_spec_that_is_not_in_its_graph(sweep):
    sweep(TINY.replace(trained_context=128), "fit")
    with refused():
        sweep(TINY.replace(trained_context=64), "fit")


def test_the_bases_own_wiring_where_it_differs_only_at_a_point(sweep):
    def base(scale):
        def mine(net):
            x = net.embedding()
            return net.head(x + scale ** net.knob("dense_delay") * net.dense(x))

        return LLAMA.replace(wiring=mine)

    assert sweep(base(2), dense_delay=1).equals(sweep(base(2), dense_delay=1))
    with pytest.raises(cflow.CflowError, match="wiring of the base has changed"):
        sweep(base(3), dense_delay=1)


def test_a_shipped_checkpoint(sweep, monkeypatch):
    sweep("standard")
    monkeypatch.setattr(places, "shipped_path", lambda _: shipped_path("arch1"))
    with refused():
        sweep("standard")


@pytest.mark.parametrize("measure", ["predict", "fit"])
def test_a_new_commit_on_the_hub(tmp_path, sweep, monkeypatch, measure):
    with stand_in.slow_hub(tmp_path) as hub:
        hub.release()
        assert sweep(hub.repository, measure).equals(sweep(hub.repository, measure))
        assert any(tmp_path.rglob("model.safetensors")) == (measure != "fit")
        weights = load(hub.files["model.safetensors"])
        halved = {name: values.astype(np.float16) for name, values in weights.items()}
        hub.files["model.safetensors"] = save(halved)
        monkeypatch.setattr(stand_in, "COMMIT", "2" * 40)
        shutil.rmtree(tmp_path / "hub", ignore_errors=True)
        with refused():
            sweep(hub.repository, measure)


def test_a_model_that_is_gone(tmp_path, sweep):
    export_gguf(cflow.random_model(LLAMA), path := tmp_path / "model.gguf")
    sweep(path)
    path.unlink()
    with pytest.raises(cflow.CflowError, match="can no longer read the model"):
        sweep(path)


def test_a_new_method(sweep, monkeypatch):
    sweep(TINY)
    monkeypatch.setitem(METHODS, "predict", METHODS["predict"] + 1)
    with pytest.raises(cflow.CflowError, match="another release's method"):
        sweep(TINY)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="This system has no named pipes.")
def test_a_pipe_cannot_be_known_again_and_is_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "corpus.txt")
    with pytest.raises(cflow.CflowError, match="Save the text in a file"):
        cflow.sweep(TINY, {"corpus": pipe}, measure="training", out=tmp_path / "sweep.jsonl")
