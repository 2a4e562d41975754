"""The link between a workbench or a lone view and the page that shows it.

Each side has to know whether the other is still there. So the kernel sends a heartbeat, and the
page answers it. A page that hears none says "Run this cell again", and a kernel that gets no answer
stops the live run, which nobody could see or stop.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from cflow_lab.drawing.scripts import CHART_SCRIPT, packed_plotly
from cflow_lab.session.jobs import EXITING, THREAD_PREFIX

BEAT_SECONDS = 1.5
SILENCE_SECONDS = 8.0  # after which either side takes the other to be gone


class Link(anywidget.AnyWidget):
    """An unseen widget that carries the heartbeat and the clicks. A drawing marks what can be
    clicked with data-click="verb:argument"."""

    _esm = CHART_SCRIPT + (Path(__file__).parent / "link.js").read_text(encoding="utf-8")
    still_class = traitlets.Unicode().tag(sync=True)  # of the output that stands in when it is dead
    silence_seconds = traitlets.Float(SILENCE_SECONDS).tag(sync=True)

    def __init__(
        self, on_click: Callable[[str, str], None], on_watched: Callable[[bool], None]
    ) -> None:
        """Make a link that has no page yet. `on_watched` is told whenever the last page goes, or
        one comes back."""
        super().__init__()
        self.still_class = f"cf-still-{self.model_id}"
        self._on_click, self._on_watched = on_click, on_watched
        self._answered_at: float | None = None  # None until there is a page to expect
        self._closing = threading.Event()
        self.on_msg(lambda _, message, __: self._receive(message))

    def expect_a_page(self) -> None:
        is_first, self._answered_at = self._answered_at is None, time.monotonic()
        if is_first and not EXITING.is_set():
            threading.Thread(target=self._beat, name=f"{THREAD_PREFIX}link", daemon=True).start()

    def close(self) -> None:
        if hasattr(self, "_closing"):
            self._closing.set()
        super().close()

    def _receive(self, message: dict[str, Any]) -> None:
        if "click" in message:
            self._on_click(*str(message["click"]).partition(":")[::2])
        elif message.get("wants") == "plotly":
            self.send({"plotly": True}, [packed_plotly()])
        else:  # the answer to a heartbeat
            self.expect_a_page()

    def _beat(self) -> None:
        was_watched = True
        while not self._closing.wait(BEAT_SECONDS) and not EXITING.is_set():
            self.send({})
            is_watched = time.monotonic() - (self._answered_at or 0) < SILENCE_SECONDS
            if is_watched != was_watched:
                was_watched = is_watched
                self._on_watched(is_watched)
