"""Training in a process of its own, so that the notebook never imports torch."""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import cflow
from cflow import ModelSpec
from cflow.host.processes import Child, Message, abandon, serve
from cflow.training.settings import TrainingStep

_CRASHED = "Training ended early, perhaps for lack of memory. It resumes from its last checkpoint."


class TrainingProcess:
    """A child process that trains a model. `arguments` are those of `cflow.train`."""

    def __init__(self, spec: ModelSpec, **arguments: Any) -> None:
        self._child = Child(__name__, spec.to_json() | {"arguments": arguments})

    def steps(self) -> Iterator[TrainingStep]:
        """Each step as it ends. There is none if the run was finished already, or if it is stopped
        before its first step."""
        with self._child:
            for message in self._child.messages(_CRASHED):
                yield TrainingStep(**message)

    def stop(self) -> None:
        """The step in hand ends, and a checkpoint is saved. Before the first step there is nothing
        to save, so the process ends at once, even in the middle of downloading the corpus."""
        self._child.stop()


def _main() -> None:
    has_stepped, should_stop = threading.Event(), threading.Event()

    def train(job: Message, send: Callable[[Message], None]) -> None:
        def report(step: TrainingStep) -> bool:
            has_stepped.set()
            send(dataclasses.asdict(step))
            return not should_stop.is_set()

        cflow.train(ModelSpec.from_json(job), on_step=report, **job["arguments"])

    def stop() -> None:
        if not has_stepped.is_set():
            abandon()
        should_stop.set()

    serve(train, stop)


if __name__ == "__main__":
    _main()
