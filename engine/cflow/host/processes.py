"""Child processes: starting one, talking to it, and ending it.

Unlike a thread, a process has its own memory and thread pools, and can be ended whatever it is
doing. Each is a fresh program: a fork is not safe beside threads, and `multiprocessing` would run
the user's script again.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, Self

from cflow.errors import CflowError, require

Message = dict[str, Any]
Send = Callable[[Message], None]
_UNFINISHED = (".incomplete", ".partial")  # the temporary files of the hub's client, and ours
_GRACE_SECONDS = 1.0
_WATCH_SECONDS = 0.02


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that runs a module. With -P, no file in the current folder can hide another."""
    return [sys.executable, "-P", "-m", module, *arguments]


def start(
    command: Sequence[str | Path],
    variables: Mapping[str, str] | None = None,
    *,
    detached: bool = False,
    idle: bool = False,
    **streams: Any,
) -> "subprocess.Popen[str]":
    """Start a program, with `variables` added to its environment.

    A Python child finds the same modules as this process. `streams` are Popen's `stdin`, `stdout`
    and `stderr`: pipes carry text, and a stream that is not given is the null device. Ctrl-C does
    not reach a `detached` child. An `idle` one has the lowest priority.
    """
    environment = dict(os.environ)
    if command[0] == sys.executable:
        paths = [*sys.path, environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    windows_flags = 0
    if sys.platform == "win32":
        windows_flags = subprocess.CREATE_NO_WINDOW
        windows_flags |= subprocess.CREATE_NEW_PROCESS_GROUP if detached else 0
        windows_flags |= subprocess.IDLE_PRIORITY_CLASS if idle else 0
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | streams
    process = subprocess.Popen(
        command,
        env=environment | dict(variables or {}),
        encoding="utf-8",
        errors="replace",
        start_new_session=detached,
        creationflags=windows_flags,
        **streams,
    )
    if idle and sys.platform != "win32":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, 19)
    return process


class Child:
    """The parent's end of a conversation with a module that calls `serve`.

    Each message is one line of JSON, and the first is the job. Use a child in a `with` block, whose
    end asks the child to stop and waits for it.
    """

    def __init__(
        self,
        module: str,
        job: Message,
        variables: Mapping[str, str] | None = None,
        *,
        detached: bool = True,
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `__exit__` closes it
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = start(
            python_command(module), variables, detached=detached, stderr=self._log, **streams
        )
        self.send(job)

    def send(self, message: Message) -> None:
        with suppress(OSError, ValueError):  # the child has ended, or the pipe is closed
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def receive(self) -> Message | None:
        """The child's next message, or None if it has ended. Its CflowError is raised here."""
        assert self._process.stdout
        message: Message | None = json.loads(self._process.stdout.readline() or "null")
        if message:
            require("error" not in message, message.get("error", ""))
        return message

    def messages(self, crashed: str) -> Iterator[Message]:
        """All that the child sends. If it dies without a word, the error starts with `crashed`."""
        yield from iter(self.receive, None)
        status, log = self.outcome()
        require(not status, f"{crashed} {log[-400:]}".strip())

    def outcome(self) -> tuple[int, str]:
        """The child's exit status and all that it printed, once it has ended."""
        status = self._process.wait()
        self._log.seek(0)
        return status, self._log.read().decode(errors="replace")

    def ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def stop(self) -> None:
        """Ask a child that has an `on_stop` to stop, without waiting. Any thread may call this."""
        self.send({})

    def end(self) -> None:
        """Ask the child to stop, so that it tidies up, and kill it if it does not answer."""
        self.stop()
        if not self.ends_within(_GRACE_SECONDS):
            self.kill()

    def kill(self) -> None:
        self._process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        # On Windows a broken pipe is a plain OSError.
        with suppress(OSError), self._log, self._process:
            pass  # leaving closes the pipes and the file, and waits for the child


def serve(
    work: Callable[[Message, Send], object], on_stop: Callable[[], None] | None = None
) -> None:
    """The child's end of the conversation, which calls `work(message, send)` for each message.

    With `on_stop`, there is only one job, and another thread calls `on_stop` if a second message
    comes or the input ends. The input ends when the parent dies.
    """
    # Python cannot exit while a thread is reading a buffered file, so this one has no buffer.
    orders = os.fdopen(os.dup(0), "rb", buffering=0)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not be taken for a message

    def send(message: Message) -> None:
        with suppress(OSError):  # the parent has gone, and the work may still have to be saved
            print(json.dumps(message), file=answers, flush=True)

    def listen(stop: Callable[[], None]) -> None:
        orders.read(1)
        stop()

    try:
        for line in orders:
            if on_stop:
                threading.Thread(target=listen, args=(on_stop,), daemon=True).start()
            work(json.loads(line), send)
            if on_stop:
                return
    except CflowError as error:
        send({"error": str(error)})


def end_with(process_id: int, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Make this process end at once when that one has ended, or when it is no longer wanted."""
    import psutil

    def watch() -> None:
        with suppress(psutil.Error, OSError):  # `status` raises if the process has gone entirely
            other = psutil.Process(process_id)
            while is_wanted() and other.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_WATCH_SECONDS)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def abandon() -> NoReturn:
    """End this process now. No `finally` block runs, so its half-written files are deleted here."""
    import psutil

    try:
        for file in psutil.Process().open_files():
            if file.path.endswith(_UNFINISHED):
                Path(file.path).unlink(missing_ok=True)
    finally:
        os._exit(0)
