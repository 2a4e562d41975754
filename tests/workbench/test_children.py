"""Downloads and training in child processes, against a hub that stalls until it is released."""

import os
import subprocess
import sys
import time

import psutil
import pytest

import cflow
from cflow.formats.download import fetch
from cflow.formats.loading import is_downloaded
from cflow_lab.views.quality.training_process import TrainingProcess
from slow_hub import slow_hub

SMALL = cflow.preset("standard", size="tiny", layers=1, vocab_size=300, experts=0)
ENDLESS = {"tokens": 1 << 30, "batch": 2, "sequence": 16}


class Cancelled(Exception):
    pass


@pytest.fixture
def hub(tmp_path):
    with slow_hub(tmp_path) as hub:
        yield hub


def children(parent=None):
    found = psutil.Process(parent).children()
    return [child for child in found if is_running(child) and "-m cflow" in command(child)]


def command(process):
    return " ".join(process.cmdline())


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def unfinished(folder):
    return [*folder.rglob("*.incomplete"), *folder.rglob("*.partial")]


def patience():
    """A `check` that ends a test which would otherwise hang."""
    deadline = time.monotonic() + 120

    def check():
        assert time.monotonic() < deadline, "This is hanging."

    return check


def until(condition):
    check = patience()
    while not condition():
        check()
        time.sleep(0.02)


def is_midway(hub, received_bytes):
    small_bytes = sum(len(data) for name, data in hub.files.items() if name.endswith(".json"))
    return small_bytes < received_bytes < sum(map(len, hub.files.values()))


def test_a_download_reports_its_bytes_and_then_needs_no_network(hub):
    reports = []

    def report(received_bytes):
        reports.append(received_bytes)
        if is_midway(hub, received_bytes):
            hub.release()

    assert not is_downloaded(hub.repository)
    fetch(hub.repository, patience(), report)
    assert reports == sorted(reports)
    assert reports[-1] == sum(map(len, hub.files.values()))
    hub.requests.clear()
    fetch(hub.repository, pytest.fail, pytest.fail)
    model = cflow.load(hub.repository)
    assert (model.source, hub.requests) == (hub.repository, [])
    assert model.card.chat_template


def test_a_cancelled_download_leaves_no_process_and_no_half_file(hub, tmp_path):
    seen, waiting = [], patience()

    def check():
        waiting()
        if hub.stalled.is_set() and unfinished(tmp_path):
            seen.extend(children())
            if sys.platform != "win32":  # Ctrl-C goes to the kernel's process group
                assert os.getpgid(seen[0].pid) != os.getpgid(0)
            raise Cancelled

    with pytest.raises(Cancelled):
        fetch(hub.repository, check, lambda _: None)
    assert [child.is_running() for child in seen] == [False]
    assert not unfinished(tmp_path)
    assert not is_downloaded(hub.repository)
    hub.release()
    fetch(hub.repository, patience(), lambda _: None)
    assert is_downloaded(hub.repository)


def test_a_child_that_does_not_answer_is_killed(hub):
    seen = []

    def check():
        seen.extend(children())
        seen[0].suspend()
        raise Cancelled

    with pytest.raises(Cancelled):
        fetch(hub.repository, check, lambda _: None)
    assert not seen[0].is_running()


def test_a_failed_download_gives_the_childs_reason(hub):
    with pytest.raises(cflow.CflowError, match=r"^'nobody/nothing' is unknown"):
        fetch("nobody/nothing", patience(), lambda _: None)


def test_a_child_that_is_killed_is_reported(hub):
    with pytest.raises(cflow.CflowError, match="ended early"):
        fetch(hub.repository, lambda: [child.kill() for child in children()], lambda _: None)


def test_the_child_ends_when_its_parent_dies(hub, tmp_path):
    program = f"from cflow.formats.download import fetch; fetch({hub.repository!r}, int, int)"
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            until(hub.stalled.is_set)
            (child,) = children(parent.pid)
        finally:
            parent.kill()
    until(lambda: not is_running(child))
    assert not unfinished(tmp_path)


@pytest.mark.parametrize("moment", ["at once", "in the corpus"])
def test_training_stops_quietly_before_its_first_step(hub, tmp_path, moment):
    out = tmp_path / "run.safetensors"
    process = TrainingProcess(SMALL, corpus="tinystories", out=str(out), **ENDLESS)
    if moment == "in the corpus":
        until(hub.stalled.is_set)
        assert unfinished(tmp_path)
    process.stop()
    assert list(process.steps()) == []
    process.stop()  # too late, and harmless
    assert not (children() or unfinished(tmp_path) or out.exists())


@pytest.mark.slow
def test_training_that_has_stepped_is_saved_when_it_stops(hub, tmp_path):
    hub.release()
    out, steps = tmp_path / "run.safetensors", []
    process = TrainingProcess(SMALL, corpus="tinystories", out=str(out), **ENDLESS)
    for step in process.steps():
        steps.append(step)
        process.stop()
    training = cflow.load(out).card.training
    assert training["step"] == steps[-1].step == len(steps)
    assert training["training_loss"][0] == [1, round(steps[0].loss, 4)]


def test_a_refusal_to_train_gives_the_childs_reason(tmp_path):
    corpus, out = str(tmp_path / "missing.txt"), str(tmp_path / "run.safetensors")
    with pytest.raises(cflow.CflowError, match=r"^Cannot read"):
        list(TrainingProcess(SMALL, corpus=corpus, out=out).steps())
