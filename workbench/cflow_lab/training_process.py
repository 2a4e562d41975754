"""Training in a process of its own, so that the notebook never imports torch.

The child reads its job as one line of JSON, prints a line for each step, and stops, saving a
checkpoint, when its input closes. That is also what happens if the notebook's kernel dies.
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cflow
from cflow.errors import CflowError, require
from cflow.model.spec import ModelSpec, spec_from_json, spec_to_json
from cflow.training.settings import TrainingStep


class TrainingProcess:
    def __init__(self, spec: ModelSpec, **arguments: Any) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `steps` closes it
        command = [sys.executable, "-m", __name__]
        pipe = subprocess.PIPE
        # In a session of its own, interrupting a cell does not reach it.
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._errors, text=True, start_new_session=True
        )
        print(
            json.dumps(spec_to_json(spec) | {"arguments": arguments}),
            file=self._process.stdin,
            flush=True,
        )

    def steps(self) -> Iterator[TrainingStep]:
        with self._errors, self._process:
            for line in self._process.stdout or ():
                message = json.loads(line)
                require("error" not in message, message.get("error", ""))
                yield TrainingStep(**message)
            if self._process.wait():
                self._errors.seek(0)
                raise CflowError(
                    "Training ended early, perhaps for lack of memory. It resumes from its last "
                    f"checkpoint. {self._errors.read().decode(errors='replace')[-400:]}"
                )

    def stop(self) -> None:
        if self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()


def _main() -> None:
    job = json.loads(sys.stdin.readline())
    listener = threading.Thread(target=sys.stdin.buffer.raw.read, daemon=True)  # type: ignore[union-attr]
    listener.start()

    def report(step: TrainingStep) -> bool:
        with suppress(OSError):
            print(json.dumps(dataclasses.asdict(step)), flush=True)
        return listener.is_alive()

    try:
        cflow.train(spec_from_json(job), on_step=report, **job["arguments"])
    except CflowError as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    _main()
