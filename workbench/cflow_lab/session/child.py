"""A job in a child process. Unlike a thread, a process can be ended whatever it is doing.

The child reads its job as one line of JSON, and answers with a line of JSON for each message.
Anything more on its input asks it to stop. So does the end of its input, which is what it sees if
the notebook's kernel dies.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil

from cflow.errors import CflowError, require

Message = dict[str, Any]
_UNFINISHED = (".incomplete", ".partial")  # the temporary files of the hub's client, and ours
_GRACE_SECONDS = 1.0


class Child:
    """The parent's end. It runs `module`, which calls `serve`. Use it in a `with` block, whose end
    asks the child to stop and waits for it."""

    def __init__(self, module: str, job: Message) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `__exit__` closes it
        # In a session of its own (on Windows, a group), interrupting a cell does not reach it.
        self._process = subprocess.Popen(
            [sys.executable, "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._tell(json.dumps(job))

    def messages(self, crashed: str) -> Iterator[Message]:
        """All that the child sends. If it dies without a word, the error starts with `crashed`."""
        for line in self._process.stdout or ():
            message = json.loads(line)
            require("error" not in message, message.get("error", ""))
            yield message
        if self._process.wait():
            self._errors.seek(0)
            last_words = self._errors.read().decode(errors="replace")[-400:]
            raise CflowError(f"{crashed} {last_words}".strip())

    def ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def stop(self) -> None:
        """Ask the child to stop, without waiting. Any thread may call this, at any time."""
        self._tell("stop")

    def end(self) -> None:
        """Ask the child to stop, so that it tidies up, and kill it if it does not answer."""
        self.stop()
        if not self.ends_within(_GRACE_SECONDS):
            self._process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        # On Windows a broken pipe is a plain OSError.
        with suppress(OSError), self._errors, self._process:
            pass  # leaving closes the pipes and the file, and waits for the child

    def _tell(self, line: str) -> None:
        with suppress(OSError, ValueError):  # the child has ended, or the pipe is closed
            print(line, file=self._process.stdin, flush=True)


def serve(
    work: Callable[[Message, Callable[[Message], None]], object], on_stop: Callable[[], None]
) -> None:
    """The child's end. It calls `work(job, send)`, and `on_stop` from another thread."""
    # Python cannot exit while a thread is reading a buffered file, so this one has no buffer.
    orders = os.fdopen(os.dup(0), "rb", buffering=0)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not be taken for a message

    def send(message: Message) -> None:
        with suppress(OSError):  # the parent has gone, and the work may still have to be saved
            print(json.dumps(message), file=answers, flush=True)

    def listen() -> None:
        orders.read(1)
        on_stop()

    job = json.loads(orders.readline())
    threading.Thread(target=listen, daemon=True).start()
    try:
        work(job, send)
    except CflowError as error:
        send({"error": str(error)})


def abandon() -> NoReturn:
    """End this process now. No `finally` block runs, so its half-written files are deleted here."""
    try:
        for file in psutil.Process().open_files():
            if file.path.endswith(_UNFINISHED):
                Path(file.path).unlink(missing_ok=True)
    finally:
        os._exit(0)
