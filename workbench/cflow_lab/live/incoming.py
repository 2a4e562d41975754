"""A model on its way from the hub, with the settings that take effect when it has arrived."""

import threading
from collections.abc import Callable

from cflow.formats.loading import is_hub_id
from cflow_lab.live.download import fetch
from cflow_lab.live.latest import Latest
from cflow_lab.state.settings import Settings


class Incoming:
    """Its methods are called with `lock` held, and so are the three functions that it is given."""

    def __init__(
        self,
        lock: threading.RLock,
        *,
        progressed: Callable[[], None],
        arrived: Callable[[Settings], None],
        failed: Callable[[str], None],
    ) -> None:
        self.settings: Settings | None = None  # None while nothing is being fetched
        self.received_bytes = 0
        self._lock = lock
        self._progressed, self._arrived, self._failed = progressed, arrived, failed
        self._fetched: set[str] = set()
        self._thread = Latest("download", self._fail, lock)

    def is_needed(self, settings: Settings) -> bool:
        return is_hub_id(settings.model) and settings.model not in self._fetched

    def start(self, settings: Settings) -> None:
        def job(check: Callable[[], None]) -> None:
            fetch(settings.model, check, self._report)
            with self._lock:
                check()
                assert self.settings
                self._fetched.add(settings.model)
                self._arrived(self.settings)

        self.settings, self.received_bytes = settings, 0
        self._thread.submit(job)

    def cancel(self) -> None:
        self.settings = None
        self._thread.submit(None)

    def _report(self, received_bytes: int) -> None:
        with self._lock:
            self.received_bytes = received_bytes
            self._progressed()

    def _fail(self, message: str) -> None:
        self.settings = None
        self._failed(message)
