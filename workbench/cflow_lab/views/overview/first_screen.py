"""The first screen: three large figures, a verdict, two small charts, the DAG and some text."""

from itertools import zip_longest
from typing import Any

import ipywidgets as widgets

from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.cards import empty_card, row_of
from cflow_lab.drawing.markup import escape, waiting
from cflow_lab.session import questions
from cflow_lab.session.live.conversation import GO_ON, text
from cflow_lab.session.scores import Scores
from cflow_lab.session.session import NotYet
from cflow_lab.views.overview import headline
from cflow_lab.views.overview.dag import DagView
from cflow_lab.views.overview.live_chart import live_answer
from cflow_lab.views.overview.speed import speed_card, token_answer, verdict_line
from cflow_lab.views.overview.story import endings, marked_text, story_answer
from cflow_lab.widgets.assembly import show_if
from cflow_lab.widgets.panel import Content


class Overview(DagView):
    def _build(self) -> list[Any]:
        figures = self._panel(self._figures, live=True).add_class("cf-figures")
        the_dag = super()._build()
        chart = self._panel(lambda: live_answer(self._session), live=True).add_class("cf-live")
        token = self._panel(lambda: token_answer(self._session), live=True).add_class("cf-token")
        self._topic: object = None
        self._follow_ups: tuple[str, ...] = ()
        self._next_question = widgets.Text(
            placeholder="Ask a follow-up question", continuous_update=False
        )
        self._next_question.add_class("cf-follow-up")
        self._next_question.observe(lambda change: self._follow_up(change.new), "value")
        story = widgets.VBox([self._panel(self._text, live=True), self._next_question])
        parts = [figures, token, chart, *the_dag, story.add_class("cf-story")]
        return [widgets.GridBox(parts).add_class("cf-overview")]

    def _figures(self) -> Answer:
        session = self._session
        now = questions.scores(session.results, self._subject.configuration)
        opening = questions.scores(session.results, session.history.opening or now.configuration)
        cards = (
            speed_card(session, self._status),
            self._misses(now, opening),
            self._quality(now, opening),
        )
        return Answer("", table_html=row_of(cards) + verdict_line(session))

    def _misses(self, now: Scores, opening: Scores) -> str:
        if not now.misses:
            why = self._status(questions.misses.key(now.configuration))
            return empty_card("misses", "L1 misses", why)
        return headline.misses_card(now, opening)

    def _quality(self, now: Scores, opening: Scores) -> str:
        writer = self._subject.writer
        if not writer or not now.quality:
            why = self._status(questions.quality.key(now.configuration))
            none = waiting(self._subject.why_no_writer)
            return empty_card("quality", "perplexity", why if writer else none)
        return headline.quality_card(now, opening, f"Measured on {writer.label}")

    def _text(self) -> Content:
        subject = self._subject
        if not subject.writer:
            return waiting(f"There is no text. {subject.why_no_writer}")
        asked = [subject.settings.prompt, *self._follow_ups]
        replies, status = self._replies()
        written = [escape(reply) for reply in replies]
        caption = ""
        speed = self._session.results.speed(subject.configuration)
        if speed and speed.drafting:
            written[:1] = [marked_text(speed.drafting.text)]
            caption = "Written while timed. Underlined: accepted guesses"
        ends = endings(asked, replies, is_chat=subject.is_chat)
        written = [one + end for one, end in zip_longest(written, ends, fillvalue="")]
        return story_answer(subject, asked, written, caption, status)

    def _replies(self) -> tuple[list[str], str]:
        """The replies, as many as there are so far, and how the last one stands."""
        session, now = self._session, self._subject.configuration
        try:
            return session.ask(text, session.chat, *self._follow_ups), ""
        except NotYet as missing:
            pending = session.agenda.pending.get(missing.key)
            if pending and pending.so_far:
                return pending.so_far, ""
            if not self._follow_ups:
                raise
            earlier = session.results.get(text, now, session.chat, *self._follow_ups[:-1])
            return earlier or [], self._status(missing.key)

    def _clicked(self, verb: str, argument: str) -> None:
        if verb == "go-on":
            self._ask(GO_ON)
        else:
            super()._clicked(verb, argument)

    def _follow_up(self, words: str) -> None:
        if words.strip():
            self._next_question.value = ""
            self._ask(words)

    def _ask(self, words: str) -> None:
        with self._session.lock:
            failures = self._session.agenda.failures
            if any(key.question is text for key in failures):  # it replaces one that failed
                self._follow_ups = self._follow_ups[:-1]
                self._session.agenda.forget(text)
            self._follow_ups += (words,)
            self.redraw()

    def _update_controls(self) -> None:
        """Keep the chat in line with the settings. The same questions are put again when a knob
        moves, but not after another first one."""
        super()._update_controls()
        subject = self._subject
        topic = subject.settings.model, subject.settings.prompt, subject.is_chat
        if topic != self._topic:
            self._topic, self._follow_ups = topic, ()
        show_if(self._next_question, subject.is_chat)
