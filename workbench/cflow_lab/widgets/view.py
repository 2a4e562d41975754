"""A view is a few panels. A panel is a function from the session to what should be on screen."""

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from cflow import CflowError
from cflow.errors import require
from cflow.host.files import PathLike, as_path, replacing
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.charts import Chart
from cflow_lab.drawing.markup import escape, link, notice, waiting
from cflow_lab.report import described, html_page
from cflow_lab.session.agenda import CANCELLED
from cflow_lab.session.jobs import in_words
from cflow_lab.session.results import Key, Question, Value
from cflow_lab.session.session import NotYet, Session
from cflow_lab.session.subject import Subject
from cflow_lab.spreadsheet import as_csv
from cflow_lab.widgets.assembly import close_children, surround
from cflow_lab.widgets.link import Link
from cflow_lab.widgets.panel import NOT_CURRENT, Content, Panel
from cflow_lab.widgets.replacing import replace_earlier
from cflow_lab.widgets.still import Still

if TYPE_CHECKING:
    import pandas
    from plotly.graph_objects import Figure

_PICTURES, _KINDS = (".svg", ".png", ".pdf"), (".svg", ".png", ".pdf", ".html", ".csv")


class Missing(str):
    """HTML that says why an answer is not there."""

    cause = ""  # in plain words, if its work has failed

    def because(self, cause: str) -> "Missing":
        self.cause = cause
        return self


class View(widgets.VBox):
    """Some panels and controls that answer one question, in a tab of the workbench or alone."""

    def __init__(self, session: Session, *, alone: bool = False) -> None:
        super().__init__()
        self._session = session
        self._alone = alone
        self._panels: list[Panel] = []
        self._stills: list[Still] = []
        self._figure: tuple[list[Chart], Figure] | None = None
        self.children = self._build()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until the view has finished computing, and say whether that came in time."""
        return self._session.wait(seconds)

    @property
    def data(self) -> "pandas.DataFrame":
        """The numbers behind the view. If it has several figures, a column says whose a row is."""
        import pandas

        return pandas.DataFrame(self._rows())

    @property
    def figure(self) -> "Figure":
        """The view's charts as one plotly Figure, without the headline and the notes.

        It stays the same object for as long as the view shows the same numbers, so `save` keeps
        what you change in it.
        """
        figure = self._figure_of([answer for _, answer in self._finished_answers()])
        if figure is None:
            raise CflowError("This view has no chart. Use its data, or save it as a picture.")
        return figure

    def save(self, path: PathLike) -> None:
        """Write the view as a picture (.svg, .png, .pdf), a page (.html) or its numbers (.csv).

        A picture needs Chrome or Chromium, unless it is the .svg of a view that has no chart.
        """
        target = as_path(path)
        kind = target.suffix.lower()
        require(kind in _KINDS, f"The name {target.name!r} must end in {', '.join(_KINDS)}.")
        answers = [answer for _, answer in self._finished_answers()]
        require(answers, "This view has no result to save yet.")
        if kind in _PICTURES:
            from cflow_lab.drawing.picture_files import picture_file

            data = picture_file(answers, self._figure_of(answers), kind[1:])
        elif kind == ".csv":
            data = as_csv(self._rows()).encode()
        else:
            data = html_page(*self._described(), {"": [one.html() for one in answers]}).encode()
        with replacing(target) as partial:
            partial.write_bytes(data)

    def close(self) -> None:
        if getattr(self, "_alone", False):
            self._session.close()
        close_children(self)
        super().close()

    def _ipython_display_(self) -> None:
        self._link.expect_a_page()
        with self._session.lock:
            self._stills.append(Still(self, self._link.still_class, self._still_html()))

    # What a view defines

    def _build(self) -> list[Any]:
        """The view's children. Most views have one panel, which shows `_answer`."""
        return [self._panel(self._answer)]

    def _answer(self) -> Content:
        raise NotImplementedError

    def _update_controls(self) -> None:
        """Bring the view's own buttons and lists in line with the session."""

    def _clicked(self, verb: str, argument: str) -> None:
        """Handle a click in one of the view's drawings."""

    def _described(self) -> tuple[str, str]:
        """What a saved page is of, and the Python that gives its figures."""
        return described(self._session)

    def begin_alone(self) -> None:
        """Start the view's work. Alone, a view that measures does so without waiting for its
        button."""

    # What a view uses

    @property
    def _subject(self) -> Subject:
        return self._session.current

    def _panel(self, draw: Callable[[], Content], **details: bool) -> Panel:
        self._panels.append(Panel(draw, **details))
        return self._panels[-1]

    def _on_request(self, question: Question[Value], *arguments: Hashable) -> Value | None:
        """The result of a question that only a button asks. It raises NotYet during the work.

        If a control has moved since the button was pressed, the earlier work stays in sight, so
        that the user can still cancel it.
        """
        configuration, agenda = self._subject.configuration, self._session.agenda
        key = question.key(configuration, *arguments)
        if key in agenda.pending or key in agenda.failures:
            raise NotYet(key)
        result = self._session.results.get(question, configuration, *arguments)
        earlier = [other for other in agenda.pending if other.question is question]
        if result is None and earlier:
            raise NotYet(earlier[0])
        return result

    def _status(self, key: Key) -> str:
        """How a question stands that has no result, with a link to cancel or repeat it."""
        agenda, number = self._session.agenda, hash(key)
        if key in agenda.pending:
            return waiting(agenda.progress(key), link("Cancel", f"cancel:{number}"))
        if key not in agenda.failures:
            return ""
        message = agenda.failures[key].error
        kind = "waiting" if message == CANCELLED else "error"
        again = link("Try again", f"retry:{number}")
        return f'<p class="cf-{kind}">{escape(message)} {again}</p>'

    def _redraw_on_change(self, *controls: Any) -> None:
        for control in controls:
            control.observe(lambda _: self.redraw(), "value")

    # What the workbench calls

    def stand_alone(self) -> None:
        """Give it the surroundings that it would otherwise share with the rest of a workbench."""
        self._link = Link(self.click, lambda _: None)
        surround(self, list(self.children), self._link)
        replace_earlier(self)

    def raise_failure(self) -> None:
        """Raise the cause, if some of the view's work has failed."""
        list(self._finished_answers())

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
            for still in self._stills if self._session.agenda.is_done else ():
                still.update(self._still_html())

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
        """The view's answers, and why any is missing. Drawing also asks for the results that it
        lacks."""
        contents = map(self._content, self._panels)
        return [c if isinstance(c, str) else c.html() for c in contents if type(c) is not str]

    def _content(self, panel: Panel) -> Content:
        try:
            return panel.draw()
        except NotYet as missing:
            failure = self._session.agenda.failures.get(missing.key)
            return Missing(self._status(missing.key)).because(failure.error if failure else "")
        except Exception as error:  # one broken figure must not take the others with it
            return Missing(notice(in_words(error))).because(in_words(error))

    def _finished_answers(self) -> Iterator[tuple[Panel, Answer]]:
        self.redraw()  # a file that it reads may have changed
        self.wait()
        with self._session.lock:
            require(not self._session.closed, "This view is closed. Make a new one.")
            contents = [(panel, self._content(panel)) for panel in self._panels]
        for _, content in contents:
            if isinstance(content, Missing) and content.cause:
                raise CflowError(content.cause)
        return ((panel, answer) for panel, answer in contents if isinstance(answer, Answer))

    def _still_html(self) -> str:
        panels = (panel for panel in self._panels if panel.value)
        return "".join(f'<div class="cf-panel">{panel.value}</div>' for panel in panels)

    def _figure_of(self, answers: list[Answer]) -> "Figure | None":
        from cflow_lab.drawing.picture_files import figure_of

        charts = [one for answer in answers for one in answer.charts]
        if charts and (self._figure is None or self._figure[0] != charts):
            self._figure = charts, figure_of(charts)
        return self._figure[1] if charts and self._figure else None

    def _rows(self) -> list[Row]:
        answers = [a for panel, a in self._finished_answers() if panel.has_data and a.rows]
        if len(answers) == 1:
            return list(answers[0].rows)
        return [{"figure": answer.title, **row} for answer in answers for row in answer.rows]
