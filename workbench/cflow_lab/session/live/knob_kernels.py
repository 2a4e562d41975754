"""Compiling what the knobs will need, so that moving one does not wait for the compiler.

An engine compiles only the kernels that its plan names. Row-major has its own, for example.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from cflow.runtime.precompile import planned_kernels, warm
from cflow.weights.tiles import ROW_MAJOR
from cflow_lab.session.jobs import WORKER, Job
from cflow_lab.session.settings import Settings
from cflow_lab.session.subject import Subject

# Between them, these lead to each kernel that a tile, a schedule or a number of threads can.
_OPTION_MOVES: tuple[dict[str, Any], ...] = (
    {"tile": ROW_MAJOR},
    {"tile": Settings().tile, "threads": 1},
    {"tile": Settings().tile, "threads": 2},
    {"tile": (8, 32), "threads": 3, "schedule": "barrier"},
)


def warm_knobs(subject: Subject) -> Iterator[None]:
    """Compile what is missing. It yields after each piece of work, of a fraction of a second."""
    for move in _OPTION_MOVES:
        yield from warm(planned_kernels(subject.model, subject.engine_options | move))
        yield


class KnobWarmer:
    """A job that runs `warm_knobs` on the worker, one piece at a time. So nothing is timed
    meanwhile, and whatever the user asks for waits for one piece at most."""

    def __init__(self) -> None:
        self._latest: Hashable = None
        self._job: Job | None = None

    def start(self, subject: Subject) -> None:
        """Begin to compile for the subject. Nothing happens if only the knobs have moved since the
        last call."""
        given = subject.settings
        formats = given.quant, given.expert_quant, given.activations
        which = given.preset, given.size, given.model, formats, given.storage
        if which != self._latest:
            self.stop()
            self._latest, pieces = which, warm_knobs(subject)

            def work(job: Job) -> None:
                for _ in pieces:
                    WORKER.submit(job)  # it drops a job that has been cancelled
                    return

            self._job = Job("Preparing kernels for the knobs", work)
            WORKER.submit(self._job)

    def stop(self) -> None:
        if self._job:
            self._job.cancelled = True
        self._latest = self._job = None
