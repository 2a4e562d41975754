"""Hub ids as people write them, and headers without weights, against a stand-in for the hub."""

import json
import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load, save

import cflow
from cflow.formats.download import download_bytes, fetch
from cflow.formats.gguf.export import export_gguf
from cflow.formats.headers import read_headers
from cflow.formats.loading import is_downloaded, is_hub_id
from cflow.formats.model_files import files_in_repository
from cflow.hub.client import download_files
from cflow.hub.ids import HubId, parse_hub_id
from slow_hub import COMMIT, REPOSITORY, slow_hub

SPEC = cflow.ModelSpec(
    width=64,
    layers=1,
    vocab_size=8192,
    heads=4,
    dense_width=64,
    activation="swiglu",
    tied_head=False,
    rope_scaling=(1.0, 1.0, 2.0, 3.0, 8.0, 8.0, 8.0, 8.0),
)
SHARDS = [f"Q8_0/m[1]-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
NAMES = [
    *("README.md", "config.json", "mmproj-F16.gguf", "mmproj-m-Q4_K_M.gguf", "imatrix.gguf"),
    *("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-IQ4_XS.gguf", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf"),
    *("m-f16.q2_k.gguf", "m-BF16.gguf", "m-UD-Q4_K_XL.gguf", "Q6_K/m.gguf", *SHARDS),
]


def copy_gguf(source, target, architecture="llama", split=0):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, architecture, split_max_tensors=split)
    for name, field in reader.fields.items():
        if name.startswith("llama."):
            key = name.replace("llama", architecture)
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder like a GGUF repository, with one model in three quantisations."""
    folder, whole = tmp_path_factory.mktemp("published"), tmp_path_factory.mktemp("q8") / "m.gguf"
    (folder / "Q8_0").mkdir()
    export_gguf(cflow.random_model(SPEC, quant="q4_0"), folder / "m-Q4_0.gguf")
    export_gguf(cflow.random_model(SPEC, quant="f32"), folder / "m-F32.gguf")
    export_gguf(cflow.random_model(SPEC, quant="q8_0"), whole)
    copy_gguf(whole, folder / "Q8_0" / "m[1]-Q8_0.gguf", split=5)
    (folder / "mmproj-m-Q4_0.gguf").write_bytes(b"no language model")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


@pytest.fixture
def hub(tmp_path):
    with slow_hub(tmp_path) as hub:
        hub.release()
        yield hub


@pytest.fixture
def gguf_hub(hub, published):
    paths = (path for path in published.rglob("*") if path.is_file())
    hub.files = {path.relative_to(published).as_posix(): path.read_bytes() for path in paths}
    return hub


def cached_files(folder):
    snapshot = (
        folder / "hub" / f"models--{REPOSITORY.replace('/', '--')}" / "snapshots" / ("1" * 40)
    )
    return sorted(p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file())


def assert_is_the_model(model, quant):
    expected = cflow.random_model(SPEC, quant=quant).weights.source
    assert (model.quant, model.spec.graph.tensors) == (quant, SPEC.graph.tensors)
    for tensor in SPEC.graph.tensors.values():
        np.testing.assert_array_equal(model.weights.source.floats(tensor), expected.floats(tensor))


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("a/b:q4_k_m", {"tag": "q4_k_m"}),
        ("hf.co/a/b:Q4_K_M", {"tag": "Q4_K_M"}),
        ("a/b/c d/e.GGUF", {"path": "c d/e.GGUF"}),
        ("a/b/blob/main/e.gguf", {"path": "e.gguf"}),
        ("hf://a/b/e.gguf", {"path": "e.gguf"}),
        ("https://huggingface.co/a/b", {}),
        ("https://huggingface.co/a/b/#usage", {}),
        ("https://huggingface.co/a/b/tree/main", {}),
        ("https://huggingface.co/a/b/blob/main/config.json", {}),
        ("https://huggingface.co/a/b/tree/main/Q8_0", {"path": "Q8_0"}),
        ("https://huggingface.co/a/b?show_file_info=c%2Fe.gguf", {"path": "c/e.gguf"}),
        ("huggingface.co/a/b/resolve/main/e%201.gguf?download=true", {"path": "e 1.gguf"}),
        ("hf.co/a/b/blob/refs%2Fpr%2F1/e.gguf", {"path": "e.gguf", "revision": "refs/pr/1"}),
    ],
)
def test_the_forms_of_a_hub_id(source, parts):
    assert parse_hub_id(source) == HubId("a/b", **parts)
    assert is_hub_id(source)


def test_a_local_path_is_no_hub_id_even_if_it_is_mistyped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "first").mkdir(parents=True)
    paths = ["runs/first/modle.gguf", "../a/b.gguf", "a/b/../c.gguf", "C:/a/b.gguf", "a/b/c.cflow"]
    for source in [*paths, "a/b:", "hf.co/datasets/a/b", "https://example.org/a/b"]:
        assert not is_hub_id(source), source


@pytest.mark.parametrize(
    ("ending", "files"),
    [
        (":Q4_K_M", ["m-Q4_K_M.gguf"]),
        (":q4_0", ["m-Q4_0.gguf"]),
        (":Q2_K", ["m-f16.q2_k.gguf"]),
        (":Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (":Q6_K", ["Q6_K/m.gguf"]),
        (":m-bf16.gguf", ["m-BF16.gguf"]),
        ("/M-iq4_xs.gguf", ["m-IQ4_XS.gguf"]),
        (":Q8_0", SHARDS),
        (f"/{SHARDS[1]}", SHARDS),
        ("/tree/main/Q8_0", SHARDS),
    ],
)
def test_an_id_picks_its_own_files(ending, files):
    assert files_in_repository(parse_hub_id(f"hf.co/a/b{ending}"), NAMES) == files


@pytest.mark.parametrize("ending", ["", ":Q4_K", ":Q4_XS", ":F16", ":K_M"])
def test_nothing_is_picked_by_accident(ending):
    with pytest.raises(cflow.CflowError, match=r"'a/b:Q4_K_M', from BF16, IQ4_XS, Q2_K, Q4_0, "):
        files_in_repository(parse_hub_id(f"a/b{ending}"), NAMES)


def test_two_models_in_one_quantisation_and_a_missing_file_are_refused():
    with pytest.raises(cflow.CflowError, match=r"no file 'other.gguf'.*m-Q4_K_M.gguf"):
        files_in_repository(HubId("a/b", path="other.gguf"), NAMES)
    with pytest.raises(cflow.CflowError, match=r"2 GGUF models in Q4_0.*1b-Q4_0.gguf, 3b-Q4_0"):
        files_in_repository(HubId("a/b", tag="Q4_0"), ["1b-Q4_0.gguf", "3b-Q4_0.gguf"])
    with pytest.raises(cflow.CflowError, match=r"lacks.*00003-of"):
        files_in_repository(HubId("a/b"), SHARDS[:2])


@pytest.mark.parametrize(
    ("source", "quant", "files"),
    [
        (f"{REPOSITORY}:q4_0", "q4_0", ["m-Q4_0.gguf"]),
        (f"{REPOSITORY}:Q8_0", "q8_0", SHARDS),
        (f"https://huggingface.co/{REPOSITORY}/blob/main/m-F32.gguf", "f32", ["m-F32.gguf"]),
    ],
)
def test_only_the_model_is_downloaded_and_only_once(gguf_hub, tmp_path, source, quant, files):
    assert not is_downloaded(source)
    assert download_bytes(source) == sum(len(gguf_hub.files[name]) for name in files)
    model = cflow.load(source)
    assert_is_the_model(model, quant)
    assert cached_files(tmp_path) == files
    gguf_hub.requests.clear()
    assert_is_the_model(cflow.load(model.source), quant)
    assert cflow.load_spec(source) == model.spec
    assert read_headers(source).format == "gguf"
    assert (is_downloaded(source), download_bytes(source), gguf_hub.requests) == (True, 0, [])


def test_a_mirror_whose_api_is_out_of_step_with_its_files_gives_one_commit(gguf_hub):
    gguf_hub.refusals = {f"/tree/{COMMIT}": (404, {})}
    assert_is_the_model(cflow.load(f"{REPOSITORY}:Q8_0"), "q8_0")
    assert {f"/{REPOSITORY}/resolve/{COMMIT}/{name}" for name in SHARDS[1:]} <= {*gguf_hub.requests}


def test_a_listed_file_that_the_hub_lacks_is_named(hub):
    hub.refusals = {"model.safetensors": (404, {"X-Error-Code": "EntryNotFound"})}
    with pytest.raises(cflow.CflowError, match=r"but not its file 'model\.safetensors'"):
        cflow.load(REPOSITORY)


def test_files_of_another_commit_do_not_make_a_download_complete(hub, monkeypatch):
    huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
    hub.refusals = {"/resolve/main/": (403, {})}
    monkeypatch.setattr("slow_hub.COMMIT", "2" * 40)
    with pytest.raises(cflow.CflowError, match="could not be downloaded"):
        download_files(parse_hub_id(REPOSITORY), ["config.json", "model.safetensors"])


def test_a_bare_repository_means_its_only_model_whatever_is_cached(gguf_hub):
    cflow.load(f"{REPOSITORY}:Q4_0")
    assert not is_downloaded(REPOSITORY)
    with pytest.raises(cflow.CflowError, match=r"3 GGUF models.*F32, Q4_0, Q8_0"):
        cflow.load(REPOSITORY)
    gguf_hub.files = {name: data for name, data in gguf_hub.files.items() if "Q8_0" in name}
    assert_is_the_model(cflow.load(REPOSITORY), "q8_0")
    assert is_downloaded(REPOSITORY)


def test_a_model_that_another_program_cached_loads_offline(gguf_hub, monkeypatch):
    huggingface_hub.hf_hub_download(REPOSITORY, "m-Q4_0.gguf")
    huggingface_hub.hf_hub_download(REPOSITORY, SHARDS[0])
    assert [is_downloaded(REPOSITORY + end) for end in (":Q4_0", ":Q8_0")] == [True, False]
    assert download_bytes(f"{REPOSITORY}:Q8_0") == sum(len(gguf_hub.files[n]) for n in SHARDS[1:])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for ending in (":Q4_0", "/m-Q4_0.gguf"):
        assert_is_the_model(cflow.load(REPOSITORY + ending), "q4_0")
    with pytest.raises(cflow.CflowError, match="could not be downloaded"):
        cflow.load(f"{REPOSITORY}:Q8_0")


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_headers_and_specs_need_no_weights(gguf_hub, published, tmp_path, takes_ranges):
    gguf_hub.takes_ranges = takes_ranges
    for tag, names in {"F32": ["m-F32.gguf"], "Q8_0": SHARDS}.items():
        found = read_headers(f"{REPOSITORY}:{tag}").tensors.values()
        assert {(t.name, t.shape, t.type, t.size_bytes) for t in found} == {
            (t.name, tuple(t.shape[::-1]), t.tensor_type.name, t.n_bytes)
            for name in names
            for t in gguf.GGUFReader(published / name).tensors
        }
        assert cflow.load_spec(f"{REPOSITORY}:{tag}") == cflow.load(published / names[0]).spec
    assert not cached_files(tmp_path)
    sent_bytes = gguf_hub.sent_bytes[f"/{REPOSITORY}/resolve/main/m-F32.gguf"]
    assert (0 < sent_bytes < len(gguf_hub.files["m-F32.gguf"])) == takes_ranges


def test_an_unknown_family_has_headers_but_is_not_downloaded(hub, published, tmp_path):
    copy_gguf(published / "m-Q4_0.gguf", tmp_path / "other.gguf", "other")
    hub.files = {"other.gguf": (tmp_path / "other.gguf").read_bytes()}
    assert read_headers(REPOSITORY).settings["other.embedding_length"] == 64
    with pytest.raises(cflow.CflowError, match="'other' is unknown"):
        cflow.load(REPOSITORY)
    assert not cached_files(tmp_path)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_headers_of_safetensors_here_and_on_the_hub(hub, tmp_path, shards):
    arrays = load(hub.files["model.safetensors"])
    if shards > 1:
        del hub.files["model.safetensors"]
        where = {name: f"model-{n % shards}.safetensors" for n, name in enumerate(arrays)}
        hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": where}).encode()
        for file in set(where.values()):
            hub.files[file] = save({n: a for n, a in arrays.items() if where[n] == file})
    hub.files["config.json"] = b'{"model_type": "other"}'
    (folder := tmp_path / "copy").mkdir()
    for name, data in hub.files.items():
        (folder / name).write_bytes(data)
    for headers in map(read_headers, (REPOSITORY, folder)):
        assert (headers.format, headers.settings) == ("safetensors", {"model_type": "other"})
        assert {n: (t.shape, t.type, t.size_bytes) for n, t in headers.tensors.items()} == {
            name: (array.shape, "F32", array.nbytes) for name, array in arrays.items()
        }
    assert sum(hub.sent_bytes.values()) < 10_000
    path = max(folder.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(cflow.CflowError, match="truncated"):
        read_headers(folder)


@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "older", None])
def test_a_download_is_complete_with_any_tokenizer_or_none(hub, tmp_path, tokenizer):
    cflow.load("standard").tokenizer.model.save(str(tmp_path))
    older = {name: (tmp_path / name).read_bytes() for name in ("vocab.json", "merges.txt")}
    hub.files["tokenizer_config.json"] = b'{"tokenizer_class": "GPT2Tokenizer"}'
    if tokenizer != "tokenizer.json":
        del hub.files["tokenizer.json"]
    needed = hub.files | (older if tokenizer == "older" else {})
    others = ["pytorch_model.bin", "onnx/config.json", "model.fp16.safetensors", "m-Q4_0.gguf"]
    hub.files = needed | (older if tokenizer else {}) | dict.fromkeys(others, b"not needed")
    assert download_bytes(REPOSITORY) == sum(map(len, needed.values()))
    assert (cflow.load(REPOSITORY).tokenizer is None) == (tokenizer is None)
    assert cached_files(tmp_path) == sorted(needed)
    assert is_downloaded(REPOSITORY)


@pytest.mark.parametrize("where", ["/api/", "/resolve/"])
@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(401, "GatedRepo", "is gated"), (401, "RepoNotFound", "is unknown"), (403, "", "was refused")],
)
def test_a_refusal_passes_on_the_servers_reason(hub, where, status, code, cause):
    hub.refusals = {where: (status, {"X-Error-Code": code, "X-Error-Message": "Ask Ann first."})}
    for attempt in (cflow.load, read_headers):
        with pytest.raises(cflow.CflowError, match=f"{cause}.*{status}: .Ask Ann first"):
            attempt(REPOSITORY)


def test_a_folder_that_holds_one_gguf_model(published, tmp_path):
    assert_is_the_model(model := cflow.load(published / "Q8_0"), "q8_0")
    assert_is_the_model(cflow.load(model.source), "q8_0")
    with pytest.raises(cflow.CflowError, match=r"2 GGUF models.*m-F32.gguf, m-Q4_0.gguf"):
        cflow.load(published)
    shutil.copytree(published, tmp_path / "one")
    (tmp_path / "one" / "m-F32.gguf").unlink()
    assert_is_the_model(cflow.load(tmp_path / "one"), "q4_0")
    assert cflow.load_spec(tmp_path / "one").rope_scaling == SPEC.rope_scaling
    assert read_headers(tmp_path / "one").name == "m-Q4_0"


@pytest.mark.slow
def test_the_workbench_counts_only_the_bytes_of_this_download(gguf_hub):
    cflow.load(f"{REPOSITORY}:F32")
    source, reports = f"hf.co/{REPOSITORY}:Q8_0", []
    announced = download_bytes(source)
    fetch(source, lambda: None, reports.append)
    assert reports[-1] == announced == sum(len(gguf_hub.files[name]) for name in SHARDS)
    assert is_downloaded(source)
