"""A hub that is busy or out of reach, a cache that is partly filled, and a mistyped path."""

import json
import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import _http
from safetensors.numpy import load, save

import cflow
from cflow.formats.download import download_bytes
from cflow.formats.headers import read_headers
from cflow.formats.loading import is_downloaded
from slow_hub import REPOSITORY, slow_hub

GENERATION = "generation_config.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The stand-in, and a client that does not wait between its tries."""
    clock = SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None})
    monkeypatch.setattr(_http, "time", clock)
    with slow_hub(tmp_path) as hub:
        hub.release()
        yield hub
    huggingface_hub.close_session()  # it has read this test's proxies


@pytest.fixture
def dead_address():
    with socket.socket() as closed:  # bound and not listening, so it refuses connections
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


def go_offline():
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # the stand-in puts it back


def cache_all_but(hub, lacking):
    """As another program would. It returns the cached folder."""
    paths = [huggingface_hub.hf_hub_download(REPOSITORY, n) for n in hub.files if n != lacking]
    return Path(paths[0]).parent


def embedding(model):
    return model.weights.source.floats(model.spec.graph.tensors["embedding"])


@pytest.mark.parametrize("lacking", [GENERATION, "tokenizer_config.json", "tokenizer.json"])
def test_a_partly_cached_model_is_completed(hub, lacking):
    hub.files[GENERATION] = b'{"eos_token_id": 7}'
    folder = cache_all_but(hub, lacking)
    assert not is_downloaded(REPOSITORY)
    assert download_bytes(REPOSITORY) == len(hub.files[lacking])
    cflow.load(REPOSITORY)
    assert {path.name for path in folder.iterdir()} == set(hub.files)
    hub.requests.clear()
    cflow.load(REPOSITORY)
    assert hub.requests == []


@pytest.mark.parametrize("obstacle", ["offline", "the file is refused"])
def test_a_partly_cached_model_that_cannot_be_completed_is_refused(hub, obstacle):
    hub.files[GENERATION] = b'{"eos_token_id": 7}'
    folder = cache_all_but(hub, GENERATION)
    hub.refusals = {GENERATION: (403, {})}
    if obstacle == "offline":
        go_offline()
    with pytest.raises(cflow.CflowError, match=f"has the weights but not {GENERATION}") as refusal:
        cflow.load(REPOSITORY)
    assert str(refusal.value).endswith(str(folder))
    assert cflow.load(folder).spec.width == read_headers(REPOSITORY).settings["hidden_size"]


@pytest.mark.parametrize("program", ["hf download", "transformers"])
def test_a_cache_that_another_program_knows_to_be_whole_loads_offline(hub, program):
    if program == "hf download":
        huggingface_hub.snapshot_download(REPOSITORY)
    else:  # it asks for each file that a model may have
        cache_all_but(hub, None)
        with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(REPOSITORY, GENERATION)
    go_offline()
    assert is_downloaded(REPOSITORY)
    assert cflow.load(REPOSITORY).tokenizer is not None


@pytest.mark.parametrize("inside", ["", "step-9/"])
def test_the_index_says_which_files_are_shards(hub, tmp_path, inside):
    arrays = load(hub.files.pop("model.safetensors"))
    where = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(arrays)}
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": where}).encode()
    for file in set(where.values()):
        hub.files[file] = save({name: arrays[name] for name in arrays if where[name] == file})
    needed = {inside + name: data for name, data in hub.files.items()}
    source = f"hf://{REPOSITORY}/tree/main/{inside}"

    hub.files = {name: data for name, data in needed.items() if "part-1" not in name}
    with pytest.raises(cflow.CflowError, match=r"lacks.*part-1\.safetensors', a shard"):
        cflow.load(source)
    hub.files = needed | {f"{inside}model-fp16-00001.safetensors": b"not needed"}
    assert download_bytes(source) == sum(map(len, needed.values()))
    np.testing.assert_array_equal(
        embedding(cflow.load(source)), arrays["model.embed_tokens.weight"]
    )
    assert is_downloaded(source)
    next(tmp_path.glob(f"hub/*/snapshots/*/{inside}part-1.safetensors")).unlink()
    assert not is_downloaded(source)


def test_a_busy_hub_is_asked_again_but_not_for_ever(hub):
    hub.busy = [429, 503]
    assert read_headers(REPOSITORY).tensors.keys() == load(hub.files["model.safetensors"]).keys()
    assert hub.busy == []
    hub.busy = 100 * [429]
    with pytest.raises(cflow.CflowError, match=r"answered 429.*too many requests"):
        read_headers(REPOSITORY)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ("socks", "proxy must begin with"),
        ("socks5", "SOCKS proxy.*socksio"),
        ("http", "check the proxy, or correct ALL_PROXY"),
    ],
)
def test_a_proxy_that_fails_is_named_without_its_password(hub, dead_address, scheme, cause):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("ALL_PROXY", f"{scheme}://ann:secret@{dead_address}")
        patch.setitem(sys.modules, "socksio", None)
        huggingface_hub.close_session()
        with pytest.raises(cflow.CflowError, match=cause) as failure:
            cflow.load(REPOSITORY)
    assert "secret" not in str(failure.value)


def test_other_failures_are_told_apart(hub, dead_address, tmp_path):
    (tmp_path / "hub").write_text("a file, where the cache's folder should be")
    with pytest.raises(cflow.CflowError, match=r"cache in .* cannot be written"):
        cflow.load(REPOSITORY)
    hub.refusals = {"/api/": (407, {})}
    with pytest.raises(cflow.CflowError, match="a proxy wants a password"):
        cflow.load(REPOSITORY)
    huggingface_hub.constants.ENDPOINT = f"http://{dead_address}"
    with pytest.raises(cflow.CflowError, match=r"127\.0\.0\.1 failed.*Check the network"):
        cflow.load(REPOSITORY)
    go_offline()
    with pytest.raises(cflow.CflowError, match="HF_HUB_OFFLINE"):
        cflow.load(REPOSITORY)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("checkpoints/my_model", "checkpoints/my-model"),
        ("checkpionts/my-model", "checkpoints/my-model"),
        ("checkpoints/my_model/weights.gguf", "checkpoints/my-model/weights.gguf"),
        ("checkpoints/my-model/wieghts.gguf", "checkpoints/my-model/weights.gguf"),
        ("./checkpoints/My_Model", "checkpoints/my-model"),
        ("checkpoints/other:Q4_K_M", None),
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, typed, meant):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoints" / "my-model").mkdir(parents=True)
    (tmp_path / "checkpoints" / "my-model" / "weights.gguf").touch()
    for attempt in (cflow.load, cflow.load_spec, read_headers):
        with pytest.raises(cflow.CflowError, match="no such file or folder") as refusal:
            attempt(typed)
        guess = f"Did you mean {os.path.normpath(meant)!r}?" if meant else "Did you mean"
        assert (guess in str(refusal.value)) == bool(meant)
    assert (download_bytes(typed), hub.requests) == (0, [])


def test_an_address_reaches_the_hub_past_a_folder_of_the_owners_name(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / REPOSITORY.partition("/")[0]).mkdir()
    with pytest.raises(cflow.CflowError, match=f"write 'hf://{REPOSITORY}'"):
        cflow.load(REPOSITORY)
    stored = load(hub.files["model.safetensors"])["model.embed_tokens.weight"]
    np.testing.assert_array_equal(embedding(cflow.load(f"hf://{REPOSITORY}")), stored)
