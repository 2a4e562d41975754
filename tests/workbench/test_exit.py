"""A program ends, quietly, whatever the widgets that it left open are doing."""

import pytest

# Python reports an error during its exit on stderr, and still returns 0.
PRELUDE = """
import os, threading, time, cflow_lab
os.dup2(1, 2)
"""

LEFT_OPEN = {
    "loading": "bench = cflow_lab.Workbench()",
    "stopped": """
bench = cflow_lab.Workbench(size="tiny", start=False)
bench.wait()
""",
    "decoding from disk": """
bench = cflow_lab.Workbench(storage="disk")
bench.wait()
""",
    "in a job that cannot be cancelled": """
bench, started = cflow_lab.Workbench(size="tiny", start=False), threading.Event()
from cflow_lab.session.jobs import WORKER
from cflow_lab.session.jobs import Job
WORKER.submit(Job("Sleeping", lambda _: (started.set(), time.sleep(3600))))
started.wait()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("state", LEFT_OPEN)
def test_a_program_ends_with_a_workbench_open(run_python, state):
    assert run_python(f"{PRELUDE}{LEFT_OPEN[state]}\nprint('the end')") == "the end\n"


def test_exit_cancels_jobs_waits_for_them_and_starts_no_more(run_python):
    program = """
        import threading, time
        from cflow_lab.session.jobs import Job, Runner

        jobs, other, started = Runner("one"), Runner("other"), threading.Event()

        def work(job):
            started.set()
            try:
                while True:
                    job.check()
                    time.sleep(0.01)
            finally:
                other.submit(Job("Late", lambda _: print("too late")))
                other.wait()
                print("tidied up")

        jobs.submit(Job("Waiting", work))
        started.wait()
    """
    assert run_python(program) == "tidied up\n"
