"""Saving: what a killed save leaves, who may read the result, and replacing a file in use."""

import errno
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cflow
from cflow.host import files
from cflow.host.files import replacing

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
_SLOW_SAVE = """
import sys
from pathlib import Path
from cflow.host.files import replacing
with replacing(Path(sys.argv[1])) as partial:
    partial.write_text("slow")
    print(flush=True)
    sys.stdin.read()
"""


def save(path, text="new"):
    with replacing(path) as partial:
        partial.write_text(text)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def slow_save(tmp_path):
    """Another process, in the middle of saving `model`."""
    command = [sys.executable, "-c", _SLOW_SAVE, str(tmp_path / "model")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


@pytest.mark.parametrize("name", ["model", "other"])
def test_a_later_save_removes_what_a_killed_one_left(tmp_path, slow_save, name):
    slow_save.kill()
    slow_save.wait()
    slow_save.stdout.read()  # its end shows that the process's files are closed
    assert len(list(tmp_path.glob(".*.partial"))) == 2
    save(tmp_path / name)
    assert names(tmp_path) == [name]


def test_a_live_save_in_another_process_is_left_alone(tmp_path, slow_save):
    save(tmp_path / "model")
    slow_save.stdin.close()
    assert slow_save.wait() == 0
    assert (names(tmp_path), (tmp_path / "model").read_text()) == (["model"], "slow")


def test_a_live_save_in_this_process_is_left_alone(tmp_path):
    with replacing(tmp_path / "model") as partial:
        partial.write_text("outer")
        save(tmp_path / "model")
        save(tmp_path / "model")
    assert (names(tmp_path), (tmp_path / "model").read_text()) == (["model"], "outer")


def test_a_leftover_with_no_lock_goes_only_if_it_has_the_name_being_saved(tmp_path):
    foreign = [".film.0123abcd.partial", ".model[1].partial", "model[1].0123abcd.partial"]
    for name in [*foreign, ".model[1].0123abcd.partial"]:
        (tmp_path / name).touch()
    save(tmp_path / "model[1]")
    assert names(tmp_path) == sorted([*foreign, "model[1]"])


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666])
def test_a_file_keeps_its_mode_and_is_private_until_then(tmp_path, mode):
    path = tmp_path / "model"
    path.touch()
    path.chmod(mode)
    with replacing(path) as partial:
        partial.write_text("new")
        assert mode_of(partial) == 0o600
    assert (mode_of(path), path.read_text()) == (mode, "new")


@posix_only
def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "plain").touch()
    save(tmp_path / "model")
    assert mode_of(tmp_path / "model") == mode_of(tmp_path / "plain")


@posix_only
def test_the_groups_rights_never_go_to_another_group(tmp_path, monkeypatch):
    path = tmp_path / "model"
    path.touch()
    groups = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {path.stat().st_gid}
    if not groups:
        pytest.skip("this user is in only one group")
    os.chown(path, -1, group := groups.pop())
    path.chmod(0o640)
    save(path)
    assert (path.stat().st_gid, mode_of(path)) == (group, 0o640)

    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    save(path)
    assert mode_of(path) == 0o600


@pytest.mark.skipif(sys.platform != "linux", reason="the list is in Linux's form")
def test_an_access_control_list_is_kept(tmp_path):
    path, name = tmp_path / "model", "system.posix_acl_access"
    path.touch()
    # (tag, rights, id): the owner and the user 12345 may read, but the group and others may not.
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access_list = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in entries)
    try:
        os.setxattr(path, name, access_list)
    except OSError:
        pytest.skip("this file system has no access control lists")
    save(path)
    assert os.getxattr(path, name) == access_list


@pytest.fixture
def as_on_windows(monkeypatch):
    """There, renaming over an open file is refused."""

    def refuse(*arguments):
        raise PermissionError(errno.EACCES, "Access is denied")

    if sys.platform != "win32":
        monkeypatch.setattr(files, "_WINDOWS", True)
        monkeypatch.setattr(Path, "replace", refuse)
    return refuse


@pytest.mark.parametrize("suffix", [".safetensors", ".cflow"])
def test_saving_and_loading_one_name_again_and_again(tmp_path, shipped, request, suffix):
    """As Train, Open, Train does. Every model that was loaded on the way stays in use."""
    path, quants, loaded = tmp_path / f"model{suffix}", ["q4_0", "q8_0", "f32"], []
    head = shipped.spec.graph.tensors["embedding"]
    for quant in quants:
        cflow.save(shipped.replace(quant=quant), path)
        loaded.append(cflow.load(path))
        request.getfixturevalue("as_on_windows")
    assert [model.quant for model in loaded] == quants
    for quant in quants:
        np.testing.assert_array_equal(
            loaded.pop(0).weights.source.floats(head),
            shipped.replace(quant=quant).weights.source.floats(head),
        )
    cflow.save(shipped, path)
    assert names(tmp_path) == [path.name]


def test_a_file_that_another_program_holds_gets_a_clear_message(
    tmp_path, monkeypatch, as_on_windows
):
    path = tmp_path / "results.csv"
    path.write_text("old")
    if sys.platform != "win32":
        monkeypatch.setattr(Path, "rename", as_on_windows)
    with path.open(), pytest.raises(cflow.CflowError, match="Close that program"):
        save(path)
    assert (names(tmp_path), path.read_text()) == ([path.name], "old")
