"""Controls that choose the text to measure on: a bundled one, a pasted one or an uploaded file."""

from collections.abc import Callable

import ipywidgets as widgets

from cflow import CflowError
from cflow_lab.drawing.markup import notice
from cflow_lab.session.session import Session
from cflow_lab.session.texts import Corpus, bundled
from cflow_lab.widgets.assembly import button, show_if
from cflow_lab.widgets.compatibility import take_uploads


class TextChoice(widgets.VBox):
    def __init__(self, session: Session, on_change: Callable[[], None]) -> None:
        self._session, self._on_change = session, on_change
        self._listed: list[Corpus] = []
        self._is_updating = False
        self._choice = widgets.Dropdown(description="text").add_class("cf-text-choice")
        self._choice.observe(lambda _: self._chosen(), "index")
        self._upload = widgets.FileUpload(description="Upload", layout={"flex": "none"})
        self._upload.observe(lambda _: self._uploaded(), "value")
        self._box = widgets.Textarea(
            placeholder="Type or paste a few paragraphs.", rows=4, layout={"width": "auto"}
        ).add_class("cf-own-text")
        self._editor = widgets.VBox([self._box, button("Use this text", self._pasted)])
        self._message = widgets.HTML()
        own = button("Type or paste", lambda: show_if(self._editor, self._editor.layout.display))
        row = widgets.HBox([self._choice, own, self._upload]).add_class("cf-row")
        show_if(self._editor, False)
        super().__init__([row, self._editor, self._message])

    def update(self) -> None:
        """Show the session's texts and its choice. Another view may have chosen a text, and another
        model may suit another."""
        texts = self._session.texts
        self._listed, self._is_updating = [*bundled(), *texts.given], True
        try:
            names = tuple(one.name for one in self._listed)
            if self._choice.options != names:
                self._choice.options = names
            self._choice.index = self._listed.index(texts.for_subject(self._session.current))
        finally:
            self._is_updating = False

    def _chosen(self) -> None:
        with self._session.lock:
            if not self._is_updating and self._choice.index is not None:
                self._session.texts.chosen = self._listed[self._choice.index]
                self._message.value = ""
                self._on_change()

    def _pasted(self) -> None:
        if self._take(self._box.value.encode(errors="replace"), "your text"):
            show_if(self._editor, False)

    def _uploaded(self) -> None:
        for name, content in take_uploads(self._upload):
            self._take(content, name)

    def _take(self, content: bytes, name: str) -> bool:
        with self._session.lock:
            try:
                remark = self._session.texts.add_bytes(content, name)
            except CflowError as error:
                self._message.value = notice(f"{error} The last good text is kept.")
                return False
            self._message.value = notice(remark, "hint")
            self._on_change()
            return True
