"""The line above the workbench: a hint, a refusal, or a download and the choice to make it."""

import ipywidgets as widgets

from cflow_lab.drawing.markup import notice
from cflow_lab.session.session import Session
from cflow_lab.session.settings import DECLARATIONS
from cflow_lab.widgets.assembly import button, show_if
from cflow_lab.widgets.panel import NOT_CURRENT


class Notices(widgets.HBox):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._text = widgets.HTML().add_class("cf-notice")
        self._accept = button("Download", session.accept_download, button_style="primary")
        self._cancel = button("Cancel the download", session.cancel_download)
        # If it grew with its label, the second half of a double click on Download would cancel.
        self._cancel.layout.min_width = "12.5em"
        super().__init__([self._text, self._accept, self._cancel])

    def redraw(self) -> None:
        session, incoming = self._session, self._session.incoming
        self._text.value = self._html()
        hinting = session.subject and session.settings.model == session.subject.settings.model
        mark = self._text.add_class if session.is_opening and hinting else self._text.remove_class
        mark(NOT_CURRENT)
        self._accept.description = f"Download {_decimal_size(incoming.total_bytes or 0)}"
        self._cancel.description = "Not now" if incoming.is_offered else "Cancel the download"
        show_if(self._accept, incoming.is_offered)
        show_if(self._cancel, incoming.settings)

    def _html(self) -> str:
        session = self._session
        error = notice(_with_labels(session.error))
        if awaited := session.incoming.settings:
            return error + notice(self._download_text(awaited.model), "hint")
        if error:
            return error
        subject = session.subject
        if subject is None or session.settings.model != subject.settings.model:
            return notice(f"Opening {session.settings.model or 'the model'}…", "hint")
        now, model = subject.configuration, subject.model
        about = (
            f"{now.name}: {model.spec.parameters / 1e6:,.1f} M parameters, weights {model.origin}."
        )
        if cap := now.values["disk_gb_per_second"]:
            about += f" Its experts come from an emulated disk of {cap:g} GB/s."
        text = session.remark or session.scenario.hint(now) or about
        remarks = text, subject.storage_remark, subject.formats_remark
        return notice(" ".join(filter(None, remarks)), "hint")

    def _download_text(self, model: str) -> str:
        incoming = self._session.incoming
        if not incoming.total_bytes:
            if incoming.received_bytes:
                return f"Fetching {model}: {_decimal_size(incoming.received_bytes)} so far."
            return f"Looking up {model}…"
        total = _decimal_size(incoming.total_bytes)
        if incoming.is_offered:
            below = " Below is still the model that was open." if self._session.subject else ""
            return f"{model} is a download of {total}, which is kept for next time.{below}"
        received = _decimal_size(min(incoming.received_bytes, incoming.total_bytes))
        meanwhile = " The model that is open can still be used." if self._session.subject else ""
        return f"Fetching {model}: {received} of {total} so far.{meanwhile}"


def _decimal_size(size_bytes: int) -> str:
    """A size in the units in which the hub gives sizes, and in which data plans are sold."""
    if size_bytes >= 999.5e6:
        return f"{size_bytes / 1e9:,.1f} GB"
    if size_bytes >= 999.5e3:
        return f"{size_bytes / 1e6:.0f} MB"
    return f"{size_bytes / 1e3:.0f} kB"


def _with_labels(message: str) -> str:
    """The message as the screen shows it. A message about a setting starts with its name in Python.
    Here it has its control's."""
    name, must, rest = message.partition(" must ")
    return f"{DECLARATIONS[name].label}{must}{rest}" if name in DECLARATIONS else message
