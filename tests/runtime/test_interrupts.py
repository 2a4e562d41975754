"""After any number of Ctrl-Cs an engine gives the right logits, and it always closes."""

import threading
import time

import pytest

import cflow


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("storage", ["ram", "disk"])
def test_a_thousand_interrupts_at_random_moments(run_python, storage, threads):
    """Each of the four cases has a quarter of them."""
    program = f"import interrupts; interrupts.check(250, 7, {storage=}, {threads=})"
    assert run_python(program) == "closed right\n"


@pytest.mark.slow
def test_interrupts_leave_nothing_wrong_in_the_expert_cache(run_python):
    options = "storage='disk', threads=2, expert_cache_bytes=200_000, lookahead=1"
    assert run_python(f"import interrupts; interrupts.check(250, 8, {options})") == "closed right\n"


def test_after_an_interrupt_at_any_one_place_another_thread_can_use_the_engine(run_python):
    program = """
        import itertools, threading, time, cflow, interrupts
        from concurrent.futures import ThreadPoolExecutor

        engine = cflow.Engine(cflow.load("arch2_4_combined"), threads=2, context=8)
        expected = engine.logits([1])
        workers = engine.executor.workers
        for place in itertools.count():
            workers.halt()
            while not workers.parked:  # so that the step has to wake the helper
                time.sleep(0.001)
            workers.recover()
            raised, _ = interrupts.interrupt_at_places(lambda: engine.logits([1]), [place])
            with ThreadPoolExecutor() as other:
                assert (other.submit(engine.logits, [1]).result() == expected).all()
            if not raised:
                break
        engine.close()
        print(place > 10, threading.active_count())
    """
    assert run_python(program) == "True 1\n"


@pytest.mark.slow
def test_an_interrupt_while_a_draft_model_is_taken_on_leaves_no_read_behind(run_python):
    """The first interrupt tries every early place, where the threads are involved, and some later
    ones. The second comes while an expert is being read. That read must be over when the call
    ends, or it would land in a later step."""
    program = """
        import itertools, queue, signal, threading, time, cflow, interrupts

        model = cflow.random_model(cflow.preset("standard", size="tiny", layers=1, top_k=1))
        small = cflow.random_model(cflow.preset("arch3", size="tiny", layers=1))
        engine = cflow.Engine(model, threads=1, context=8, storage="disk")
        expected = engine.logits([1])
        (file,) = engine.executor.reader._weights._direct.values()
        read_into, armed, reading = file.read_into, [], []
        noticed = queue.SimpleQueue()

        def on_ctrl_c(*_):
            noticed.put(None)
            raise KeyboardInterrupt

        def interrupted_read(*arguments):
            if armed:
                reading.append(armed.pop())
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                noticed.get()
                time.sleep(0.01)
                reading.pop()
            return read_into(*arguments)

        file.read_into = interrupted_read
        signal.signal(signal.SIGINT, on_ctrl_c)
        for place in itertools.chain(range(300), itertools.count(300, 25)):
            draft = small.replace()
            take_on = lambda: engine.generate([1], draft=draft)
            raised, _ = interrupts.interrupt_at_places(take_on, [place])
            try:
                armed.append(True)
                engine.logits([2])
            except KeyboardInterrupt:
                assert not reading, place
            assert not armed
            assert (engine.logits([1]) == expected).all(), place
            if not raised:
                break
        engine.close()
        print(place > 10)
    """
    assert run_python(program) == "True\n"


@pytest.mark.slow
def test_a_second_interrupt_at_any_place_of_the_clean_up_leaves_the_engine_usable(run_python):
    program = """
        import cflow, interrupts

        model = cflow.random_model(cflow.preset("standard", size="tiny", layers=2))
        with cflow.Engine(model, threads=2, context=8, storage="disk") as engine:
            expected = engine.logits([1])
            work = lambda: engine.logits([2, 3])
            work()
            _, places = interrupts.interrupt_at_places(work, [])
            twice = 0
            for first in range(places):
                for second in range(20):
                    twice += interrupts.interrupt_at_places(work, [first, second])[0] == 2
                    assert (engine.logits([1]) == expected).all(), (first, second)
        print(twice > 100)
    """
    assert run_python(program) == "True\n"


def test_the_emulated_disk_sleeps_precisely_and_close_cancels_it(monkeypatch, shipped):
    """`time.sleep` is the only timed wait that Windows does not round up."""
    sleeping, sleep, errors = threading.Event(), time.sleep, []

    def watched(seconds):
        if threading.current_thread().name.startswith("cflow-reader"):
            sleeping.set()
        sleep(seconds)

    def work():
        with pytest.raises(cflow.CflowError) as caught:
            engine.logits([1])
        errors.append(str(caught.value))

    monkeypatch.setattr(time, "sleep", watched)
    with cflow.Engine(shipped, storage="disk", disk_gb_per_second=1) as engine:
        engine.executor.reader._disk_free_at = float("inf")  # only cancelling ends this wait
        caller = threading.Thread(target=work)
        caller.start()
        assert sleeping.wait(120)
    caller.join()
    assert errors == ["This Engine was closed while it was running."]
    assert not any(thread.is_alive() for thread in engine.executor.reader.threads)
