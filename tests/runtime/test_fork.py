"""A forked child uses an engine or is told why not, and never disturbs its parent's."""

import os
import textwrap

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import gc, os, signal, sys, threading, cflow

model = cflow.load("arch2_4_combined")

def in_child(action):
    sys.stdout.flush()
    faulthandler.cancel_dump_traceback_later()  # a child would wait for its thread at exit
    if not (child := os.fork()):
        signal.alarm(120)
        action()
        sys.exit()  # an ordinary exit, which runs finalizers
    faulthandler.dump_traceback_later(300, exit=True)
    assert os.waitpid(child, 0)[1] == 0

def use():
    try:
        print((engine.logits([1, 2]) == expected).all(), threading.active_count())
    except cflow.CflowError as error:
        print(error)
"""


@pytest.fixture
def run(run_python):
    return lambda program: run_python(PRELUDE + textwrap.dedent(program)).splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_child_is_refused_a_disk_engine_and_leaves_its_parent_alone(run, threads):
    refusal, *rest = run(f"""
        engine = cflow.Engine(model, storage="disk", threads={threads})
        expected = engine.logits([1, 2])

        def drop():
            del globals()["engine"]
            gc.collect()

        def replace():
            globals()["engine"] = cflow.Engine(model, storage="disk", threads={threads})
            use()

        for action in (use, lambda: None, lambda: engine.close(), drop, replace):
            in_child(action)
            use()
    """)
    assert "Make a new Engine in the child" in refusal
    assert rest == [f"True {threads + 5}"] * 6  # with four readers and their dispatcher


@pytest.mark.parametrize("schedule", ["dataflow", "decoupled"])
def test_a_child_can_use_an_engine_that_another_thread_was_running(run, schedule):
    lines = run(f"""
        engine = cflow.Engine(model, threads=2, schedule={schedule!r})
        expected = engine.logits([1, 2])
        workers, inside, forked = engine.executor.workers, threading.Event(), threading.Event()
        real = workers._run

        class Stalling:
            address = real.address

            def ctypes(address, ticket, worker, _):
                status = real.ctypes(address, ticket, worker, 1)  # one shard at a time
                if threading.current_thread() is other:
                    inside.set()
                    forked.wait()
                return status

        workers._run = Stalling
        other = threading.Thread(target=use)
        other.start()
        inside.wait()
        in_child(use)
        in_child(engine.close)
        forked.set()
        other.join()
    """)
    assert lines == ["True 2", "True 3"]


@pytest.mark.slow
def test_a_child_can_make_an_engine_while_another_thread_was_tiling_or_compiling(run):
    lines = run("""
        import time
        from cflow.simd import jit

        with cflow.Engine(cflow.load("arch2_4_combined"), threads=1) as engine:
            expected = engine.logits([1, 2])
        inside, forked = threading.Event(), threading.Event()

        def stall(*_):
            inside.set()
            forked.wait()

        def compile_slowly():
            with jit._compiling():
                inside.set()
                time.sleep(0.3)

        def make():
            jit.callback.cache_clear()
            globals()["engine"] = cflow.Engine(model, threads=1)
            use()

        for task in (
            lambda: cflow.Engine(model, progress=stall).close(),
            compile_slowly,
        ):
            other = threading.Thread(target=task)
            other.start()
            inside.wait()
            in_child(make)
            forked.set()
            other.join()
            inside.clear()
    """)
    assert lines == ["True 1"] * 2
