"""Kernels are compiled before the user needs them, and never beside a timing."""

import os
import subprocess
import sys
import time

import pytest
from numba.core import event

import cflow
import cflow_lab
from cflow.runtime import precompile
from cflow.simd import cache, jit
from cflow_lab.cli import main
from cflow_lab.session.live import knob_kernels, warm_up
from lab import PATIENCE


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def started(monkeypatch):
    """The processes that are started during the test."""
    processes, real = [], subprocess.Popen

    def popen(*arguments, **options):
        processes.append(real(*arguments, **options))
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", popen)
    yield processes
    for process in processes:
        process.kill()
        process.wait()


def test_knobs_never_compile(monkeypatch):
    """The first settings' speed starts the warming. It is then given every kernel that the knobs
    lead to, whatever earlier tests have left in the cache."""
    warmed, finished, real = set(), [], knob_kernels.warm_knobs

    def warm_knobs(subject):
        yield from real(subject)
        finished.append(subject)

    monkeypatch.setattr(knob_kernels, "warm_knobs", warm_knobs)
    monkeypatch.setattr(knob_kernels, "warm", lambda ks: warmed.update(ks) or precompile.warm(ks))
    bench = cflow_lab.Workbench("arch2_4_combined")
    try:
        deadline = time.monotonic() + PATIENCE
        while not finished:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert bench.wait(PATIENCE)
    finally:
        bench.close()
    with event.install_recorder("numba:run_pass") as passes:
        for number, tile in enumerate([(8, 32), (256, 1024), "row_major"], 1):
            delays = {"dense_delay": number, "expert_delay": 2 * number}
            model = finished[0].model.replace(top_k=2 * number, **delays)
            with cflow.Engine(model, tile=tile, threads=number, schedule="barrier") as engine:
                engine.logits(range(20))
                for program in (engine.executor.decoder, engine.executor.for_prompts()):
                    plan = program.plan
                    assert {*plan.kernels, *(task.kernel for task in plan.tasks)} <= warmed
    assert not passes.buffer


def test_the_warm_up_ends_when_another_process_wants_a_kernel(empty_cache, started):
    warm_up.start()
    assert cache.WarmUp.permit().exists() and started[0].poll() is None
    assert jit.callback(lambda x: x + 1).ctypes(1) == 2
    assert started[0].wait(PATIENCE) == 0
    assert not warm_up._receipt().exists()


def test_the_warm_up_ends_with_its_server(empty_cache, started):
    server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    warm_up.start(server.pid)
    server.kill()
    assert started[1].wait(PATIENCE) == 0
    assert not warm_up._receipt().exists()


def test_the_command_starts_it_unless_it_has_been_done(empty_cache, started, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command changes PATH
    monkeypatch.setattr(os, "execv", lambda *_: None)
    monkeypatch.setattr(subprocess, "call", lambda _: 0)
    for _ in range(2):
        assert main(["lab", f"--folder={tmp_path / 'mine'}"]) == 0
        assert len(started) == 1
        warm_up._receipt().touch()


def test_it_does_not_start_without_a_cache(tmp_path, started, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    warm_up.start()
    assert not started


@pytest.mark.slow
def test_after_the_warm_up_the_first_screens_compile_nothing(empty_cache, started, run_python):
    warm_up.start()
    assert started[0].wait(600) == 0 and warm_up._receipt().exists()
    compiled = run_python("""
        from numba.core import event
        import cflow_lab

        with event.install_recorder("numba:run_pass") as passes:
            for settings in ({}, {"size": "tiny"}):
                bench = cflow_lab.Workbench(**settings)
                bench.wait()
                bench.set(row_major=True, top_k=3, expert_delay=1)
                bench.wait()
                bench.close()
        print(sorted({step.data["qualname"] for _, step in passes.buffer}))
    """)
    assert compiled.strip() == "[]"
