"""What Windows does differently. These run everywhere, and under Wine in check_windows.sh."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cflow
from cflow.host.processes import Child

IDS = [1, 5, 9, 2]


def logits_of(model, **options):
    with cflow.Engine(model, **options) as engine:
        return engine.logits(IDS)


def test_two_disk_engines_share_one_model(tmp_path, shipped):
    """Windows has no preadv, and a seek by one engine must not move the other's read."""
    cflow.save(shipped, tmp_path / "model.cflow")
    model, expected = cflow.load(tmp_path / "model.cflow"), logits_of(shipped)

    def decode(_):
        with cflow.Engine(model, storage="disk", stream="all", threads=1) as engine:
            return [engine.logits(IDS) for _ in range(20)]

    with ThreadPoolExecutor(2) as pool:
        for runs in pool.map(decode, range(2)):
            np.testing.assert_array_equal(runs, [expected] * 20)


@pytest.mark.parametrize("suffix", [".safetensors", ".cflow"])
def test_a_checkpoint_is_saved_again_while_it_is_open(tmp_path, shipped, suffix):
    """Train, Open, Train does this. Windows will not simply replace a file that is in use."""
    path, other = tmp_path / f"model{suffix}", cflow.load("arch5")
    cflow.save(shipped, path)
    first = cflow.load(path)
    with cflow.Engine(first) as engine:
        cflow.save(other, path)
        second = cflow.load(path)
        cflow.save(shipped, path)
        np.testing.assert_array_equal(engine.logits(IDS), logits_of(shipped))
    np.testing.assert_array_equal(logits_of(second), logits_of(other))
    np.testing.assert_array_equal(logits_of(cflow.load(path)), logits_of(shipped))


def test_a_capped_disk_waits_only_on_the_fine_timer(monkeypatch, shipped):
    """Windows rounds every timed wait but time.sleep up to 15.6 ms. Wine does not, so this looks
    at which wait is used, and not at how long it takes."""
    sleeps, real = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (sleeps.append(seconds), real(seconds)))
    with cflow.Engine(shipped, storage="disk", disk_gb_per_second=0.001) as engine:
        np.testing.assert_array_equal(engine.logits(IDS), logits_of(shipped))
        assert "emulated" in engine.storage_mode
    assert sleeps


@pytest.mark.parametrize("command", [[], ["generate"]])
def test_help_can_be_piped(command):
    """A pipe on Windows has the old code page, which has no δ."""
    done = subprocess.run(
        [sys.executable, "-m", "cflow_lab", *command, "--help"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(b"usage: cflow-lab")


def test_a_child_that_has_ended_can_still_be_told_to_stop(tmp_path, monkeypatch):
    """Training and downloads run in a child. On Windows a broken pipe is a plain OSError."""
    program = "from cflow.host.processes import serve; serve(lambda job, send: send(job), print)"
    (tmp_path / "echo_job.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with Child("echo_job", {"name": "δ"}) as child:
        assert list(child.messages("It crashed.")) == [{"name": "δ"}]
