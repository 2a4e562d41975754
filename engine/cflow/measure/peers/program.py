"""Running a user's program: its output, memory and libraries, or a clear error if it fails."""

import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cflow.errors import CflowError, require
from cflow.host.processes import start
from cflow.measure.peers.fairness import huge_page_variables

# Looking at the process takes time from it, so we look less often the longer it runs.
_FIRST_LOOK_SECONDS, _LONGEST_WAIT_SECONDS = 0.01, 0.25


@dataclass
class Finished:
    output: str = ""
    log: str = ""
    peak_bytes: int = 0  # the most that was resident at any look
    libraries: tuple[Path, ...] = ()  # the files that it had mapped at the last look


def run_program(
    program: Path,
    arguments: Sequence[str],
    *,
    most_seconds: float = float("inf"),
    list_libraries: bool = False,
) -> Finished:
    """Run a program to its end. However this call ends, Ctrl-C included, so has the program."""
    import psutil

    try:
        pipe = subprocess.PIPE
        process = start([program, *arguments], huge_page_variables(), stdout=pipe, stderr=pipe)
    except OSError as error:
        raise CflowError(
            f"Cannot run {program}: {error.strerror}. Give a program that was built for this "
            "computer, and that you may execute."
        ) from error
    finished, wait, started = Finished(), _FIRST_LOOK_SECONDS, time.monotonic()
    with process:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    finished.output, finished.log = process.communicate(timeout=wait)
                    break
                require(
                    time.monotonic() - started < most_seconds,
                    f"{program} gave no answer to {' '.join(arguments)} in {most_seconds:g} s.",
                )
                _look(process.pid, finished, list_libraries)
                wait = min(1.5 * wait, _LONGEST_WAIT_SECONDS)
        finally:
            if process.poll() is None:
                with suppress(psutil.Error):  # A script may have started the real program.
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
                process.kill()
                process.wait()
    require(
        not process.returncode,
        f"{program} {_ending(process.returncode)} It was given: {' '.join(arguments)}\n"
        f"{(finished.log or finished.output).strip()[-600:]}".strip(),
    )
    return finished


def _look(pid: int, finished: Finished, list_libraries: bool) -> None:
    import psutil

    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        family = [parent]
        if list_libraries:
            family += parent.children(recursive=True)
        resident = sum(member.memory_info().rss for member in family)
        finished.peak_bytes = max(finished.peak_bytes, resident)
        if list_libraries and hasattr(parent, "memory_maps"):  # macOS does not tell
            mapped = tuple(Path(part.path) for member in family for part in member.memory_maps())
            finished.libraries = mapped or finished.libraries


def _ending(status: int) -> str:
    if status == -signal.SIGILL:
        return "crashed, because it was built for instructions that this CPU lacks."
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})."
    return f"stopped with status {status}."
