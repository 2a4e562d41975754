"""Nothing waits for ever on a thread that cannot start, be pinned or go on.

Each case runs in a process of its own, so that a hang ends with a report.
"""

import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="threads are pinned only on Linux")
def test_a_system_that_forbids_pinning_runs_unpinned(run_python):
    program = """
        import os, cflow
        from cflow.measure.machine.bandwidth import together

        def forbidden(*_):
            raise PermissionError

        os.sched_setaffinity = forbidden
        ran = []
        together(2, ran.append)
        with cflow.Engine(cflow.load("standard"), threads=2, pin=True) as engine:
            print(sorted(ran), len(list(engine.generate([1], max_tokens=3, stop_at_eos=False))))
    """
    assert run_python(program) == "[0, 1] 3\n"


@pytest.mark.parametrize(
    "action",
    [
        "together(4, print)",
        "cflow.Engine(model, threads=4)",
        "cflow.Engine(model, threads=1, storage='disk')",
    ],
)
def test_a_thread_that_cannot_start_is_an_error_that_leaves_no_others(run_python, action):
    program = f"""
        import threading, cflow
        from cflow.measure.machine.bandwidth import together

        model = cflow.load("standard")
        start, before = threading.Thread.start, threading.active_count()

        def start_only_two(thread):
            if threading.active_count() == before + 2:
                raise RuntimeError("can't start new thread")
            start(thread)

        threading.Thread.start = start_only_two
        try:
            {action}
        except cflow.CflowError as error:
            print(threading.active_count() - before, error)
    """
    assert run_python(program).startswith("0 The system would not start another thread")


def test_an_engine_collected_on_one_of_its_own_threads_ends_them_all(run_python):
    program = """
        import gc, threading, time, types, cflow

        gc.disable()
        engine = cflow.Engine(cflow.load("standard"), threads=4)
        engine.cycle = engine
        workers = engine.executor.workers
        while len(workers.parked) < 3:
            time.sleep(0.01)
        del engine
        # A collection can strike at any allocation, also while a helper holds its lock.
        workers._serve = types.SimpleNamespace(ctypes=lambda *_: gc.collect())
        workers._wake()
        for helper in workers.helpers:
            helper.join()
        print(threading.active_count())
    """
    assert run_python(program) == "1\n"
