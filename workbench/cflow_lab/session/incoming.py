"""A model on its way from the hub, with the settings that take effect when it has arrived."""

import threading
from collections.abc import Callable
from enum import Enum, auto

from cflow.formats.download import download_bytes, fetch
from cflow.formats.loading import is_hub_id
from cflow_lab.session.jobs import Job, Runner
from cflow_lab.session.settings import Settings


class Consent(Enum):
    """What a download needs before it starts. Its size is stated first in every case."""

    GIVEN = auto()  # a script has named the model, and may have nobody to click for it
    CLICK = auto()
    CLICK_OR_WAIT = auto()  # a script that waits for the model wants it


class Incoming:
    """The download of one model at a time. Its methods are called with `lock` held, and so are the
    three functions that it is given."""

    def __init__(
        self,
        lock: threading.RLock,
        *,
        changed: Callable[[bool], None],
        arrived: Callable[[Settings], None],
        failed: Callable[[str], None],
    ) -> None:
        """Make one that is idle. `changed` is told whether the change was only routine."""
        self.settings: Settings | None = None  # None while no model is wanted from the hub
        self.consent = Consent.GIVEN
        self.total_bytes: int | None = None  # of what is missing; None until the hub has said
        self.received_bytes = 0
        self._lock = lock
        self._changed, self._arrived, self._failed = changed, arrived, failed
        self._fetched: set[str] = set()
        self._runner = Runner("download")

    @property
    def is_offered(self) -> bool:
        """The size is on screen, and nothing more happens until the user has decided."""
        return bool(self.settings and self.total_bytes) and self.consent is not Consent.GIVEN

    @property
    def is_busy(self) -> bool:
        return self.settings is not None and not self.is_offered

    def is_needed(self, settings: Settings) -> bool:
        return is_hub_id(settings.model) and settings.model not in self._fetched

    def start(self, settings: Settings, consent: Consent) -> None:
        def look_up(job: Job) -> None:
            total_bytes = download_bytes(settings.model)
            with self._lock:
                job.check()
                self.total_bytes = total_bytes
                if self.is_offered:
                    self._changed(False)
                    return
                self._changed(True)
            self._fetch(settings.model, job)

        self.settings, self.consent = settings, consent
        self.total_bytes, self.received_bytes = None, 0
        self._submit(look_up)

    def accept(self) -> None:
        """Agree to the download. Before the size is known, this lets the download start as soon as
        it is."""
        was_offered, self.consent = self.is_offered, Consent.GIVEN
        if self.settings and was_offered:
            model = self.settings.model
            self._submit(lambda job: self._fetch(model, job))
            self._changed(False)

    def cancel(self) -> None:
        self.settings = None
        self._runner.cancel_all()

    def _submit(self, work: Callable[[Job], None]) -> None:
        self._runner.replace(Job("Downloading", work, self._fail, self._lock))

    def _fetch(self, model: str, job: Job) -> None:
        fetch(model, job.check, self._report)
        with self._lock:
            job.check()
            assert self.settings
            self._fetched.add(model)
            self._arrived(self.settings)

    def _report(self, received_bytes: int) -> None:
        with self._lock:
            self.received_bytes = received_bytes
            self._changed(True)

    def _fail(self, message: str) -> None:
        self.settings = None
        self._failed(message)
