""".cflow, .vflow and checkpoints: what is saved comes back, and what is damaged is refused."""

import json
import os
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import cflow
from equations import random_case
from stored_files import header_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
SUFFIXES = [".cflow", ".vflow", ".safetensors"]


def logits_of(model, ids=(1, 5, 9, 2), **options):
    with cflow.Engine(model, **options) as engine:
        return engine.logits(ids)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("seed", range(6))
def test_logits_are_bit_identical_from_a_file(tmp_path, suffix, seed):
    case = random_case(seed, layers=5)
    model, path = (
        case.model.replace(quant=["f32", "q8_0", "q4_0"][seed % 3]),
        tmp_path / f"mon modèle{suffix}",
    )
    cflow.save(model, path, tile="stored" if suffix == ".safetensors" else case.tile)
    loaded = cflow.load(path)
    assert (loaded.spec, loaded.quant, loaded.origin) == (model.spec, model.quant, model.origin)
    np.testing.assert_array_equal(logits_of(loaded, tile=(16, 64)), logits_of(model))
    np.testing.assert_array_equal(logits_of(loaded), logits_of(model, tile=loaded.layout().tile))


def test_a_file_is_self_contained(tmp_path, shipped):
    cflow.save(shipped.replace(top_k=3), tmp_path / "story.cflow")
    loaded = cflow.load(tmp_path / "story.cflow")
    assert loaded.tokenizer.to_str() == shipped.tokenizer.to_str()
    assert loaded.origin == "trained for another wiring"
    stored = (tmp_path / "story.cflow").read_bytes()
    assert b'"wiring":"delayed"' in stored and b'"graph":{"nodes":' in stored
    np.testing.assert_array_equal(
        logits_of(loaded.replace(dense_delay=3)), logits_of(shipped.replace(top_k=3, dense_delay=3))
    )


def test_the_two_layouts_order_their_blocks_differently(tmp_path, shipped):
    def order(suffix):
        cflow.save(shipped, tmp_path / f"model{suffix}")
        entries = header_of((tmp_path / f"model{suffix}").read_bytes())["tensors"]
        names = [name for name in entries if name.endswith(".norm") and name[0] in "ad"]
        return " ".join(
            name[0] + name.split(".")[1]
            for name in sorted(names, key=lambda name: entries[name]["offset"])
        )

    assert order(".cflow") == "a0 d0 a1 d1 a2 d2 a3 d3 a4 d4 a5 d5"
    assert order(".vflow") == "a0 a1 a2 a3 d0 d1 d2 d3 a4 a5 d4 d5"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_version_1_files_open_for_ever(suffix):
    """The expected logits were computed by the torch module, not by the engine."""
    model, expected = (
        cflow.load(FIXTURES / f"version1{suffix}"),
        json.loads((FIXTURES / "version1_logits.json").read_text()),
    )
    assert (model.spec.dense_delay, model.spec.expert_delay, model.quant) == (1, 1, "q4_0")
    assert model.tokenizer.encode(expected["text"]).ids == expected["ids"]
    np.testing.assert_allclose(
        logits_of(model, expected["ids"], activations="f32")[-1], expected["logits"], atol=2e-3
    )


@pytest.mark.parametrize("suffix", [".cflow", ".vflow", ".safetensors"])
def test_version_2_files_open_for_ever(suffix):
    """They hold the formats and fields that version 2 added. The logits are the torch module's."""
    model = cflow.load(FIXTURES / f"version2{suffix}")
    expected = json.loads((FIXTURES / "version2_logits.json").read_text())
    assert model.quant == "q4_k+q5_0+q5_k+q6_k"
    found = logits_of(model.replace(quant="f32"), expected["ids"])[-1]
    np.testing.assert_allclose(found, expected["logits"], atol=1e-4)


def test_a_version_2_file_with_knobs_for_each_layer_opens_for_ever():
    """The logits are those of `equations.py`."""
    model = cflow.load(FIXTURES / "version2_knobs.safetensors")
    expected = json.loads((FIXTURES / "version2_knobs_logits.json").read_text())
    assert (model.spec.top_k, model.spec.skip_layers) == ((3, 2, 2), (1,))
    np.testing.assert_allclose(logits_of(model, expected["ids"])[-1], expected["logits"], atol=1e-4)


def test_a_version_2_file_of_a_retrofit_opens_for_ever():
    """It is the version 1 checkpoint, with a longer delay in layer 1."""
    model = cflow.load(FIXTURES / "version2_repaired.safetensors")
    original = cflow.load(FIXTURES / "version1.safetensors")
    assert model.origin == "repaired for this wiring"
    changed = {
        name
        for name, tensor in model.spec.graph.tensors.items()
        if (model.weights.source.floats(tensor) != original.weights.source.floats(tensor)).any()
    }
    assert model.spec.dense_delay == (1, 2)
    assert "dense.1.gate" in changed and "dense.0.gate" not in changed


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_version_3_files_open_for_ever(suffix):
    """They hold the weights of version 1, with a trained length and a rule for generation."""
    model = cflow.load(FIXTURES / f"version3{suffix}")
    expected = json.loads((FIXTURES / "version1_logits.json").read_text())
    assert model.spec.trained_context == 48
    assert model.card.generation == {"repetition_penalty": 1.25}
    found = logits_of(model, expected["ids"], activations="f32", storage="disk")[-1]
    np.testing.assert_allclose(found, expected["logits"], atol=2e-3)


def with_header(data, change):
    """A file whose header is changed, and whose checksum is right all the same."""
    data_bytes = struct.unpack_from("<Q", data, 16)[0]
    header = header_of(data)
    change(header)
    text = json.dumps(header).encode()
    return (
        data[:12]
        + struct.pack("<IQQ", zlib.crc32(text), data_bytes, len(text))
        + data[32 : 4096 + data_bytes]
        + text
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:5000], "truncated"),
        (lambda data: b"PK" + data, "not a .cflow"),
        (lambda data: data[:8] + struct.pack("<I", 4) + data[12:], "version 4, which is newer"),
        (lambda data: data[:16] + struct.pack("<Q", 1 << 62) + data[24:], "header describes"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (
            lambda data: with_header(
                data, lambda h: h["tensors"]["embedding"].update(offset=1 << 50)
            ),
            "misplaced",
        ),
        (
            lambda data: with_header(data, lambda h: h["graph"]["nodes"][1].update(heads=1 << 40)),
            "heads",
        ),
        (
            lambda data: with_header(
                data, lambda h: h["graph"]["nodes"][1].update(kind="os.system")
            ),
            "unknown",
        ),
        (
            lambda data: with_header(data, lambda h: h["banks"]["experts.0"]["offsets"].pop()),
            "lacks some experts",
        ),
    ],
)
def test_a_damaged_file_names_the_cause(tmp_path, damage, cause):
    (tmp_path / "bad.cflow").write_bytes(damage((FIXTURES / "version1.cflow").read_bytes()))
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.load(tmp_path / "bad.cflow")


@pytest.mark.slow
def test_any_flipped_bit_is_noticed(tmp_path):
    good, dice = (FIXTURES / "version1.vflow").read_bytes(), random.Random(0)
    for at in [*range(32), *dice.sample(range(len(good)), 200)]:
        (tmp_path / "bad.vflow").write_bytes(
            good[:at] + bytes([good[at] ^ 1 << dice.randrange(8)]) + good[at + 1 :]
        )
        with pytest.raises(cflow.CflowError):
            cflow.load(tmp_path / "bad.vflow")


@pytest.mark.slow
def test_a_header_with_any_wrong_value_is_refused_or_harmless(tmp_path):
    good, dice = (FIXTURES / "version1.cflow").read_bytes(), random.Random(0)
    values = [
        None,
        True,
        -1,
        0,
        1,
        3,
        64,
        4096,
        1 << 21,
        1 << 70,
        0.5,
        "",
        "f32",
        "embedding",
        [],
        [1],
        {},
    ]

    def mutate(header):
        parent, key = (
            header,
            dice.choice(
                ["graph"] * 6 + ["tensors", "tensors", "banks", "spec", "card", "tile", "checksums"]
            ),
        )
        while isinstance(child := parent[key], dict | list) and child and dice.random() < 0.95:
            parent, key = (
                child,
                dice.choice(list(child) if isinstance(child, dict) else range(len(child))),
            )
        parent[key] = dice.choice(values)

    refused = 0
    for number in range(400):
        path = tmp_path / f"{number}.cflow"
        path.write_bytes(with_header(good, mutate))
        try:
            with cflow.Engine(cflow.load(path), context=8) as engine:
                list(engine.generate("ab", max_tokens=2))
        except cflow.CflowError:
            refused += 1
    assert 250 < refused < 400


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_saving_another_model_over_a_loaded_file(tmp_path, shipped, suffix):
    path, expected = tmp_path / f"model{suffix}", logits_of(shipped)
    cflow.save(shipped, path)
    loaded = cflow.load(path)
    with cflow.Engine(loaded, storage="disk") as engine:
        cflow.save(shipped.replace(quant="f32"), path)
        np.testing.assert_array_equal(engine.logits([1, 5, 9, 2]), expected)
    np.testing.assert_array_equal(logits_of(loaded, storage="disk"), expected)
    assert cflow.load(path).quant == "f32"
    if os.name != "nt":  # there, an open file is only put aside
        assert list(tmp_path.iterdir()) == [path]


def test_ctrl_c_keeps_the_old_file(tmp_path, shipped):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    path = tmp_path / "model.cflow"
    path.write_bytes(old := (FIXTURES / "version1.cflow").read_bytes())
    with pytest.raises(KeyboardInterrupt):
        cflow.save(shipped, path, progress=interrupt)
    assert [(p, p.read_bytes()) for p in tmp_path.iterdir()] == [(path, old)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_keeps_the_old_file(tmp_path, shipped, suffix):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / f"model{suffix}", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(old := (FIXTURES / f"version1{suffix}").read_bytes())
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))  # writes past it really fail
    try:
        with pytest.raises(cflow.CflowError, match="Cannot write"):
            cflow.save(shipped, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(p, p.read_bytes()) for p in tmp_path.iterdir()] == [(path, old)]


@pytest.mark.slow
def test_saving_holds_one_tensor_at_a_time(tmp_path):
    import tracemalloc

    model = cflow.random_model(cflow.preset("standard", layers=16, vocab_size=512), quant="q8_0")
    logits_of(cflow.random_model(cflow.preset("standard", size="tiny"), quant="q8_0"))  # compiles
    tracemalloc.start()
    cflow.save(model, tmp_path / "model.cflow")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "model.cflow").stat().st_size / 8


def test_any_flipped_bit_in_a_checkpoint_is_noticed(tmp_path):
    path, dice = tmp_path / "model.safetensors", random.Random(0)
    cflow.save(cflow.load(FIXTURES / "version1.safetensors"), path)
    good = path.read_bytes()
    in_spec = good.index(b"1e-05") + 4
    for at in [in_spec, *dice.sample(range(len(good)), 150)]:
        bad = tmp_path / f"{at}.safetensors"
        bad.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        with pytest.raises(cflow.CflowError):
            cflow.load(bad)


def test_an_old_checkpoint_is_saved_again_with_checksums_and_the_same_tensors(tmp_path):
    def contents(path):
        with safe_open(path, framework="numpy") as file:
            return json.loads(file.metadata()["cflow"]), load_file(path)

    cflow.save(cflow.load(FIXTURES / "version1.safetensors"), tmp_path / "new.safetensors")
    old_header, old_tensors = contents(FIXTURES / "version1.safetensors")
    header, tensors = contents(tmp_path / "new.safetensors")
    assert header.keys() - old_header.keys() == {"checksums", "header_checksum", "wiring"}
    assert header["version"] == 3
    np.testing.assert_equal(tensors, old_tensors)
