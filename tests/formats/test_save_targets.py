"""No save replaces the weights that it is made from, or those of another program."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import cflow

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_refused(save, path, cause):
    before = path.read_bytes()
    with pytest.raises(cflow.CflowError, match=cause):
        save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("suffix", [".cflow", ".vflow", ".safetensors"])
@pytest.mark.parametrize("changes", [{}, {"quant": "q8_0"}, {"dense_delay": 2}])
def test_a_model_does_not_replace_its_own_source(tmp_path, suffix, changes):
    path = Path(shutil.copy(FIXTURES / f"version1{suffix}", tmp_path))
    model = cflow.load(path, **changes)
    assert_refused(lambda target: cflow.save(model, target), path, "is made from")


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege there")
def test_nor_does_it_under_another_name(tmp_path):
    path = Path(shutil.copy(FIXTURES / "version1.cflow", tmp_path))
    model = cflow.load(path)
    (tmp_path / "link.cflow").symlink_to(path)
    assert_refused(lambda target: cflow.save(model, target), tmp_path / "link.cflow", "made from")
    moved = path.rename(tmp_path / "moved.cflow")
    assert_refused(lambda target: cflow.save(model, target), moved, "made from")


def test_another_programs_weights_are_kept(tmp_path, shipped):
    save_file({"weight": np.ones(4, np.float32)}, tmp_path / "theirs.safetensors")
    (tmp_path / "misnamed.cflow").write_bytes(b"GGUF" + bytes(100))
    for path in list(tmp_path.iterdir()):
        assert_refused(lambda target: cflow.save(shipped, target), path, "not written by cflow")


def test_a_checkpoint_does_not_hide_the_shards_of_a_folder(tmp_path, shipped):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(cflow.CflowError, match="would be taken for the weights"):
        cflow.save(shipped, tmp_path / "model.safetensors")
    cflow.save(shipped, tmp_path / "rounded.safetensors")


def test_a_result_that_is_no_model_does_not_replace_one(tmp_path):
    path = Path(shutil.copy(FIXTURES / "version1.safetensors", tmp_path))
    assert_refused(cflow.machine("xeon-e5-2650").save, path, "holds a model's weights")


def test_a_full_disk_is_described_in_a_unit_that_shows_it(tmp_path, shipped, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=200 * 1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(cflow.CflowError, match=r"takes 1\.\d+ MiB, .* only 200 KiB free"):
        cflow.save(shipped, tmp_path / "model.cflow")
