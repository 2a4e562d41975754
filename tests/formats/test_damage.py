"""A file of any size is verified as it is read, so damaged weights are never run or saved again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import cflow
from stored_files import offset_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPEC = cflow.preset("standard", size="tiny", layers=2)
IDS = list(range(1, 41))  # enough tokens to choose every expert
WAYS_TO_RUN = [
    {},
    {"tile": (16, 64)},
    {"storage": "disk"},
    {"storage": "disk_blocking", "stream": "all"},
    {"storage": "disk", "expert_cache_bytes": 1e6, "lookahead": 1},
]


@pytest.fixture(autouse=True)
def every_file_is_too_large_to_verify_on_loading(monkeypatch):
    monkeypatch.setattr("cflow.formats.container.VERIFY_ON_LOAD_BYTES", 0)


@pytest.fixture
def path(tmp_path):
    cflow.save(cflow.random_model(SPEC), tmp_path / "model.cflow")
    return tmp_path / "model.cflow"


def flip_a_bit(path, tensor, expert=None):
    data = bytearray(path.read_bytes())
    data[offset_of(data, tensor, expert) + 20] ^= 1
    path.write_bytes(data)


def logits_of(model, ids=IDS, **options):
    with cflow.Engine(model, threads=1, **options) as engine:
        return engine.logits(ids)


@pytest.mark.parametrize("options", WAYS_TO_RUN)
@pytest.mark.parametrize(
    "place", [("embedding",), ("dense.1.norm",), ("dense.1.down",), ("experts.1.down", 3)]
)
def test_damaged_weights_are_not_run(path, place, options):
    flip_a_bit(path, *place)
    model = cflow.load(path)
    for _ in range(2):  # the first failure must not leave them counted as verified
        with pytest.raises(cflow.CflowError, match="checksum of its weights"):
            logits_of(model, **options)


def test_a_damaged_expert_does_not_stay_in_the_cache(path):
    flip_a_bit(path, "experts.1.down", 3)
    with cflow.Engine(cflow.load(path), **WAYS_TO_RUN[-1]) as engine:
        for _ in range(2):
            with pytest.raises(cflow.CflowError, match="checksum of its weights"):
                engine.logits(IDS)


@pytest.mark.parametrize("options", WAYS_TO_RUN)
def test_an_older_file_is_verified_too(tmp_path, options):
    path = Path(shutil.copy(FIXTURES / "version1.cflow", tmp_path))
    flip_a_bit(path, "experts.0.down", 1)
    with pytest.raises(cflow.CflowError, match="checksum of its weights"):
        logits_of(cflow.load(path), [1, 2, 3], **options)


@pytest.mark.parametrize("suffix", [".cflow", ".vflow", ".safetensors"])
def test_damage_does_not_get_new_checksums(path, suffix):
    flip_a_bit(path, "experts.1.down", 3)
    with pytest.raises(cflow.CflowError, match="checksum of its weights"):
        cflow.save(cflow.load(path), path.with_name(f"copy{suffix}"))
    assert list(path.parent.iterdir()) == [path]


def test_verifying_reads_nothing_twice(path, monkeypatch):
    """Neither the weights of an engine in RAM, nor the experts of one that leaves them on disk."""
    expected = logits_of(cflow.random_model(SPEC))
    with cflow.Engine(cflow.load(path), threads=1, storage="disk") as engine:
        monkeypatch.delattr("cflow.host.open_file.OpenFile.checksum")
        np.testing.assert_array_equal(engine.logits(IDS), expected)
    np.testing.assert_array_equal(logits_of(cflow.load(path)), expected)
