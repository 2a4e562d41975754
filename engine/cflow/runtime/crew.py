"""An engine's threads as one unit: what they do after Ctrl-C, a failed read, a fork or `close`."""

from collections.abc import Sequence

from cflow.errors import CflowError, require
from cflow.host.threads import fork_depth, fork_safe_lock
from cflow.runtime.disk.disk_weights import DiskWeights
from cflow.runtime.disk.expert_cache import ExpertCache
from cflow.runtime.disk.reader import Reader
from cflow.runtime.options import Options
from cflow.runtime.program import Program, StepTokens
from cflow.runtime.workers import Workers


class Crew:
    """The workers, and the reader if the weights stay on disk."""

    def __init__(self, options: Options, weights: DiskWeights | None, frames: int) -> None:
        self._lock = fork_safe_lock()
        self._fork_depth = fork_depth()
        self.closed = False
        self._unsettled = False  # from the start of a step until it is done, or cleared away
        self.reader: Reader | None = None
        self.workers = Workers(options.threads, pin=options.pin, has_readers=bool(weights))
        try:
            if weights:
                cache = ExpertCache(frames, options.expert_cache_policy)
                self.reader = Reader(weights, self.workers, cache, options.disk_gb_per_second)
        except BaseException:
            self.close()
            raise

    def step(self, program: Program, groups: Sequence[StepTokens], first_output: int) -> None:
        """Run one step to its end, or raise. There is a group of tokens for each port."""
        with self._lock:
            if self.closed or self._unsettled or self._fork_depth != fork_depth():
                self._make_ready()
            if self.reader:
                self.reader.begin_step(program)
            # Only now is it certain that no thread is still at work on an earlier step.
            for port, step in enumerate(program.steps):
                step.write(groups[port], first_output)
            try:
                self._unsettled = True
                with self.workers.pinned():
                    done = self.workers.step(program)
                self._unsettled = not done
            finally:
                if self._unsettled and not self.closed:
                    self._settle()
            if self.reader:
                self.reader.check_file()  # a file that changed during the step may have spoilt it
                if not done and not self.closed:
                    self.reader.raise_error()
        if not done:
            raise CflowError("This Engine was closed while it was running.")

    def forget_programs(self) -> None:
        """Make the workers drop their programs. They hold on to each that they have run, and so to
        its weights."""
        with self._lock:
            if self._fork_depth == fork_depth() and not self.closed:
                self._settle()

    def require_open(self) -> None:
        if self.closed:
            raise CflowError("This Engine is closed. Make a new one.")

    def close(self) -> None:
        """End the threads. If Ctrl-C cuts this short, another call finishes it."""
        self.closed = True
        self.workers.abort()  # ends a step that another thread is running
        with self._lock:
            self.workers.close()  # first, since workers write to the reader's pipe
            if self.reader:
                self.reader.close()

    def _make_ready(self) -> None:
        """Before a step, deal with a fork, or with Ctrl-C that cut the last `_settle` short."""
        if self._fork_depth != fork_depth() and not self.closed:
            self._restart_in_child()
        if self._unsettled and not self.closed:
            self._settle()
        self.require_open()

    def _settle(self) -> None:
        """Clear away a step that was cut short, so that the next can run.

        Ctrl-C may strike here too, so each part must be safe to repeat from its beginning.
        """
        self._unsettled = True
        self.workers.halt()
        if self.reader:
            self.reader.drain()
            self.reader.program = None
        self.workers.recover()
        self._unsettled = False

    def _restart_in_child(self) -> None:
        """Start new threads in a forked child, which has a copy of the engine's memory but none of
        its threads."""
        require(
            not self.reader,
            "An Engine that reads from disk cannot be used in a forked process, because its reader "
            "threads stay in the parent. Make a new Engine in the child.",
        )
        try:
            self._unsettled = True  # another thread may have been in a step at the fork
            self._fork_depth = fork_depth()
            self.workers.abort()
            self.workers.start()
        except BaseException:  # a step could wait for ever for the helpers that are missing
            self.closed = True
            raise
