"""A view is a few panels. A panel is a function from the session to what should be on screen."""

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from cflow.errors import require
from cflow.host.files import PathLike, as_path, replacing
from cflow_lab.drawing.answer import Answer, Row, svg_file
from cflow_lab.drawing.markup import escape, notice
from cflow_lab.report import described, html_page
from cflow_lab.session.agenda import CANCELLED
from cflow_lab.session.latest import in_words
from cflow_lab.session.results import Key, Question, Value
from cflow_lab.session.session import NotYet, Session
from cflow_lab.session.subject import Subject
from cflow_lab.spreadsheet import as_csv
from cflow_lab.widgets.frame import close_children

if TYPE_CHECKING:
    import pandas

Content = Answer | str  # a string is HTML that has no numbers to take away
NOT_CURRENT = "cf-not-current"  # the style sheet greys out such a panel, and labels it


class Missing(str):
    """HTML that says why an answer is not there."""


class Panel(widgets.HTML):
    def __init__(
        self, draw: Callable[[], Content], *, live: bool = False, has_data: bool = True
    ) -> None:
        """A `live` panel is redrawn for every sample of the live run."""
        super().__init__()
        self.draw, self.live, self.has_data = draw, live, has_data
        self.add_class("cf-panel")


class View(widgets.VBox):
    """It answers one question, in a tab of the workbench or alone."""

    def __init__(self, session: Session, *, alone: bool = False) -> None:
        super().__init__()
        self._session = session
        self._alone = alone
        self._panels: list[Panel] = []
        self.children = self._build()

    def wait(self, seconds: float | None = None) -> bool:
        """Until the view has finished computing. Says whether that came in time."""
        return self._session.wait(seconds)

    @property
    def data(self) -> "pandas.DataFrame":
        """The numbers behind the view. If it has several figures, a column says whose a row is."""
        import pandas

        return pandas.DataFrame(self._rows())

    def save(self, path: PathLike) -> None:
        """Write the view as a picture (.svg), a page (.html) or its numbers (.csv)."""
        target = as_path(path)
        kind = target.suffix.lower()
        require(
            kind in (".svg", ".html", ".csv"),
            f"The name {target.name!r} must end in .svg, .html or .csv.",
        )
        answers = [answer for _, answer in self._finished_answers()]
        require(answers, "This view has no result to save yet.")
        if kind == ".csv":
            text = as_csv(self._rows())
        elif kind == ".svg":
            text = svg_file(answers)
        else:
            text = html_page(*self._described(), {"": [answer.html() for answer in answers]})
        with replacing(target) as partial:
            partial.write_bytes(text.encode())

    def close(self) -> None:
        if getattr(self, "_alone", False):
            self._session.close()
        close_children(self)
        super().close()

    # What a view defines

    def _build(self) -> list[Any]:
        """Its children. Most views have one panel, which shows `_answer`."""
        return [self._panel(self._answer)]

    def _answer(self) -> Content:
        raise NotImplementedError

    def _update_controls(self) -> None:
        """Bring its own buttons and lists in line with the session."""

    def _clicked(self, verb: str, argument: str) -> None:
        """Something in one of its drawings was clicked."""

    def _described(self) -> tuple[str, str]:
        """For a saved page: what it is of, and the Python that gives its figures."""
        return described(self._session)

    def begin_alone(self) -> None:
        """Alone, a view that measures does so without waiting for its button."""

    # What a view uses

    @property
    def _subject(self) -> Subject:
        return self._session.current

    def _panel(self, draw: Callable[[], Content], **details: bool) -> Panel:
        self._panels.append(Panel(draw, **details))
        return self._panels[-1]

    def _on_request(self, question: Question[Value], *arguments: Hashable) -> Value | None:
        """The result of a question that only a button asks. While that is under way, NotYet."""
        configuration, agenda = self._subject.configuration, self._session.agenda
        key = question.key(configuration, *arguments)
        if key in agenda.pending or key in agenda.failures:
            raise NotYet(key)
        return self._session.results.get(question, configuration, *arguments)

    def _status(self, key: Key) -> str:
        """How a question stands that has no result, with a link to cancel or repeat it."""
        agenda, number = self._session.agenda, hash(key)
        if key in agenda.pending:
            cancel = link("Cancel", f"cancel:{number}")
            return f'<p class="cf-waiting">{escape(agenda.progress(key))} {cancel}</p>'
        if key not in agenda.failures:
            return ""
        message = agenda.failures[key].message
        kind = "waiting" if message == CANCELLED else "error"
        again = link("Try again", f"retry:{number}")
        return f'<p class="cf-{kind}">{escape(message)} {again}</p>'

    def _redraw_on_change(self, *controls: Any) -> None:
        for control in controls:
            control.observe(lambda _: self.redraw(), "value")

    # What the workbench calls

    def redraw(self, routine: bool = False) -> None:
        with self._session.lock:
            if self._session.closed or self._session.subject is None:
                return
            if self._session.is_opening:
                self.mark_not_current()
                return
            if not routine:
                self._update_controls()
            for panel in self._panels:
                if panel.live or not routine:
                    content = self._content(panel)
                    panel.value = content if isinstance(content, str) else content.html()
                    panel.remove_class(NOT_CURRENT)

    def mark_not_current(self) -> None:
        for panel in self._panels:
            panel.add_class(NOT_CURRENT)

    def click(self, verb: str, argument: str) -> None:
        with self._session.lock:
            agenda = self._session.agenda
            keys = [
                key for key in (*agenda.pending, *agenda.failures) if str(hash(key)) == argument
            ]
            if verb == "cancel" and keys:
                agenda.cancel(keys[0])
            elif verb == "retry" and keys and keys[0] in agenda.failures:
                agenda.failures[keys[0]].again()
            elif self._session.subject:
                self._clicked(verb, argument)
            self._session.changed()

    def for_the_report(self) -> list[str]:
        """Its answers, and why any is missing. Drawing also asks for the results that it lacks."""
        contents = map(self._content, self._panels)
        return [c if isinstance(c, str) else c.html() for c in contents if type(c) is not str]

    def _content(self, panel: Panel) -> Content:
        try:
            return panel.draw()
        except NotYet as missing:
            return Missing(self._status(missing.key))
        except Exception as error:  # one broken figure must not take the others with it
            return Missing(notice(in_words(error)))

    def _finished_answers(self) -> Iterator[tuple[Panel, Answer]]:
        self.redraw()  # a file that it reads may have changed
        self.wait()
        with self._session.lock:
            require(not self._session.closed, "This view is closed. Make a new one.")
            contents = [(panel, self._content(panel)) for panel in self._panels]
        return ((panel, answer) for panel, answer in contents if isinstance(answer, Answer))

    def _rows(self) -> list[Row]:
        answers = [a for panel, a in self._finished_answers() if panel.has_data and a.rows]
        if len(answers) == 1:
            return list(answers[0].rows)
        return [{"figure": answer.title, **row} for answer in answers for row in answer.rows]


def link(label: str, click: str) -> str:
    attributes = f'data-click="{escape(click)}" tabindex="0" role="button"'
    return f'<span class="cf-link" {attributes}>{escape(label)}</span>'
