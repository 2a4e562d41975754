import pytest

import cflow_lab
from cflow_lab.session import questions
from cflow_lab.session.live import decoder, live_run, timers
from lab import our_threads, settled, until


@pytest.fixture
def workbench(monkeypatch):
    """Makes workbenches, stopped unless asked otherwise, and sees that they leave no thread.

    Unless a test asks for more, they open on the tiny model, which is quick.
    """
    monkeypatch.setattr(decoder, "SAMPLE_SECONDS", 0.02)
    monkeypatch.setattr("cflow.measure.compare._TURN_SECONDS", 0.001)
    monkeypatch.setattr(timers, "_CACHED_TURN_SECONDS", 0.001)
    monkeypatch.setattr(live_run, "_DRAWING_SECONDS", 0)
    monkeypatch.setattr(questions, "_QUALITY_WORK", 0)  # the fewest tokens, 128
    made = []

    def make(*model, start=False, wait=True, **settings):
        settings = settings or {"size": "tiny"}
        made.append(cflow_lab.Workbench(*model, start=start, **settings))
        if wait:
            settled(made[-1])
        return made[-1]

    yield make
    for bench in made:
        bench.close()
    until(lambda: not our_threads())


@pytest.fixture
def bench(workbench):
    return workbench()
