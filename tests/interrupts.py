"""Ctrl-C at random moments. Run it in a process of its own, so that a hang ends with a report.

A real signal nearly always arrives while compiled code runs. So half of the interrupts are
instead raised at a chosen one of the places where Python looks for signals: as a function is
entered, and as a C function returns.
"""

import contextlib
import random
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

import cflow

IDS = [5, 6]
_WATCHED = (str(Path(cflow.__file__).parent / "runtime"), threading.__file__, contextlib.__file__)


def interrupt_at_places(action, gaps):
    """Raise after each gap, which counts places. Returns how many were raised and passed."""
    gaps, raised, passed = list(gaps), 0, 0

    def profile(frame, event, _):
        nonlocal raised, passed
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(_WATCHED):
            passed += 1
            if gaps:
                gaps[0] -= 1
                if gaps[0] < 0:
                    del gaps[0]
                    raised += 1
                    raise KeyboardInterrupt

    try:
        sys.settrace(lambda *_: sys.setprofile(profile))  # Python drops a hook that has raised
        action()
    except KeyboardInterrupt:
        sys.last_traceback = sys.exc_info()[2]  # as in a notebook, it keeps its frames alive
    finally:
        sys.settrace(None)
        sys.setprofile(None)
    return raised, passed


def interrupt_by_signals(action, gaps):
    """Raise after each gap, in seconds. Returns how many were raised."""
    gaps, raised, armed = list(gaps), 0, True

    def handler(*_):
        nonlocal raised
        if armed:
            raised += 1
            if gaps:
                signal.setitimer(signal.ITIMER_REAL, gaps.pop(0))
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, gaps.pop(0))
            action()
        finally:
            armed = False
    except KeyboardInterrupt:
        pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    return raised


def check(count, seed, **options):
    dice, outcomes = random.Random(seed), Counter()
    model = cflow.load("arch2_4_combined")

    def new_engine():
        return cflow.Engine(model, context=8, **options)

    def work():
        engine.logits(IDS)

    engine = new_engine()
    expected = engine.logits(IDS)
    started = time.perf_counter()
    _, places = interrupt_at_places(work, [])
    seconds = time.perf_counter() - started
    while outcomes.total() < count:
        closing, more = dice.random() < 0.1, dice.choice([0, 1, 1, 2])
        action = engine.close if closing else work
        if dice.random() < 0.5 or not hasattr(signal, "setitimer"):
            gaps = [dice.randrange(30 if closing else places)]
            raised, _ = interrupt_at_places(action, gaps + dice.choices(range(25), k=more))
        else:
            gaps = [dice.uniform(1e-6, 3e-4 if closing else min(seconds, 0.01))]
            gaps += [dice.uniform(1e-6, 1e-4) for _ in range(more)]
            raised = interrupt_by_signals(action, gaps)
        try:
            np.testing.assert_array_equal(engine.logits(IDS), expected)
            outcome = "right"
        except cflow.CflowError as error:
            assert "is closed" in str(error), error
            assert closing, "no number of Ctrl-Cs may close the engine"
            outcome = "closed"
        if raised:
            outcomes[outcome] += 1
        if outcome == "closed" or dice.random() < 0.05:
            engine.close()
            engine = new_engine()
    engine.close()
    while threading.active_count() > 1:  # a thread that never ends trips the watchdog
        time.sleep(0.01)
    print(*sorted(outcomes))
