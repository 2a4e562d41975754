"""The first screen: three large figures, a sentence, the DAG, the live chart and some text."""

from typing import Any

import ipywidgets as widgets

from cflow.measure.machine.bandwidth import read_speed, touched_memory
from cflow.measure.machine.this_machine import known_machine
from cflow.weights.model import RANDOM
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.cards import empty_card, row_of
from cflow_lab.drawing.markup import escape
from cflow_lab.session import questions
from cflow_lab.session.configuration import STEP_SETTINGS
from cflow_lab.session.drafting import DRAFT_MODEL
from cflow_lab.session.live.conversation import text
from cflow_lab.session.live.decoder import SAMPLE_SECONDS
from cflow_lab.session.results import LIVE, Speed, question
from cflow_lab.session.scores import Scores
from cflow_lab.session.session import NotYet
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import Job
from cflow_lab.views.overview import headline
from cflow_lab.views.overview.dag import DagView
from cflow_lab.views.overview.drafting import marked_text
from cflow_lab.views.overview.explanation import explanation
from cflow_lab.views.overview.speed import disk_limit, live_chart, reading_caption
from cflow_lab.views.overview.story import story_answer
from cflow_lab.widgets.frame import show_if
from cflow_lab.widgets.panel import Content
from cflow_lab.widgets.tab import Tab

_ROOF_BYTES, _ROOF_ATTEMPTS = 256_000_000, 4


@question("Measuring how fast memory can be read", depends_on=["threads"])
def _read_speed(subject: Subject, _: Job, size_bytes: int, _attempt: int) -> float:
    return read_speed(touched_memory(size_bytes), subject.configuration.values["threads"], trials=1)


class Overview(DagView):
    def _build(self) -> list[Any]:
        figures = self._panel(self._figures, live=True).add_class("cf-figures")
        the_dag = super()._build()
        chart = self._panel(self._chart, live=True).add_class("cf-live")
        self._topic: object = None
        self._follow_ups: tuple[str, ...] = ()
        self._next_question = widgets.Text(
            placeholder="Ask a follow-up question", continuous_update=False
        )
        self._next_question.add_class("cf-follow-up")
        self._next_question.observe(lambda change: self._follow_up(change.new), "value")
        story = widgets.VBox([self._panel(self._text, live=True), self._next_question])
        return [figures, *the_dag, widgets.GridBox([chart, story]).add_class("cf-bottom")]

    def _figures(self) -> Answer:
        session = self._session
        now = questions.scores(session.results, self._subject.configuration)
        opening = questions.scores(session.results, session.history.opening or now.configuration)
        cards = self._speed(now, opening), self._misses(now, opening), self._quality(now, opening)
        sentence = explanation(now, self._before(now))
        return Answer("", table_html=row_of(cards) + headline.sentence_html(sentence))

    def _before(self, now: Scores) -> Scores | None:
        """The last other settings that were timed. Those that a slider only passed were not."""
        session = self._session
        others = [c for c in reversed(session.history.visited) if not c.same_as(now.configuration)]
        timed = [c for c in others if session.results.speed(c)]
        earlier = timed if timed and (now.speed or session.live.running) else others
        return questions.scores(session.results, earlier[0]) if earlier else None

    def _speed(self, now: Scores, opening: Scores) -> str:
        if not now.speed or self._session.speed_key in self._session.agenda.failures:
            running = self._session.live.running  # the views are drawn before a sample is asked for
            advice = "Waiting to be timed." if running else "Press Start to measure it."
            why = self._status(self._session.speed_key) or _waiting(advice)
            return empty_card("speed", "tokens/s", why)
        how = "live" if now.speed.method == LIVE and self._session.live.running else "earlier"
        how = how if now.speed.method == LIVE else "with drawing paused"
        is_random = self._subject.model.origin == RANDOM
        return headline.speed_card(now, opening, f"Measured {how}", is_random=is_random)

    def _misses(self, now: Scores, opening: Scores) -> str:
        if not now.misses:
            why = self._status(questions.misses.key(now.configuration))
            return empty_card("misses", "L1 misses", why)
        return headline.misses_card(now, opening)

    def _quality(self, now: Scores, opening: Scores) -> str:
        writer = self._subject.writer
        if not writer or not now.quality:
            why = self._status(questions.quality.key(now.configuration))
            none = _waiting("No trained model has this wiring.")
            return empty_card("quality", "perplexity", why if writer else none)
        return headline.quality_card(now, opening, f"Measured on {writer.label}")

    def _chart(self) -> Answer:
        session, now = self._session, self._subject.configuration
        speed = session.results.speed(now)
        title = reading_caption(now, speed, self._at_least())
        limit = self._limit(speed) if speed else None
        predicted = None
        if speed and known_machine() and not now.drafts:
            predicted = session.peek(questions.predicted_speed)
        picture = live_chart(session.live.samples, SAMPLE_SECONDS, now, limit, predicted)
        return Answer("", title, [picture])

    def _at_least(self) -> str:
        """Guessed tokens may choose further experts, and a draft model has weights of its own."""
        subject = self._subject
        reads_more = subject.has("experts") or subject.settings.draft == DRAFT_MODEL
        return "at least " if reads_more else ""

    def _limit(self, speed: Speed) -> tuple[str, float] | None:
        """The speed of doing nothing but read: the experts from disk, or everything from memory.
        It limits the steps in a second, so drafting can pass it in tokens."""
        session, now = self._session, self._subject.configuration
        if now.disk_bytes:
            if now.drafts and self._subject.keeps_experts:  # a plain step's hit rate is not known
                return None
            return disk_limit(now, speed)
        size, plain = speed.step_bytes(now), now.key(STEP_SETTINGS)
        alike = (
            x for of, x in session.live.samples if of.key(STEP_SETTINGS) == plain and not of.drafts
        )
        if not (rate := self._memory_roof(max([speed.steps_per_second, *alike]) * size / 1e9)):
            return None
        name = "memory's limit for steps" if now.drafts else f"memory's limit, {rate:.0f} GB/s"
        return name, 1e9 * rate / size

    def _memory_roof(self, reached: float) -> float | None:
        """In GB/s. Steps that pass a roof show that it was measured in a busy moment."""
        now = self._subject.configuration
        size = min(now.weight_bytes + now.kv_cache_bytes, _ROOF_BYTES)
        for attempt in range(_ROOF_ATTEMPTS):
            rate = self._session.peek(_read_speed, size, attempt)
            if not rate or rate >= reached:
                return rate
        return None

    def _text(self) -> Content:
        subject = self._subject
        if not subject.writer:
            return _waiting("There is no text: this model has random weights or no tokenizer.")
        asked = [subject.settings.prompt, *self._follow_ups]
        replies, status = self._replies()
        written = [escape(reply or " (The model wrote nothing.)") for reply in replies]
        caption = ""
        speed = self._session.results.speed(subject.configuration)
        if speed and speed.drafting:
            written[:1] = [marked_text(speed.drafting.text)]
            caption = "Written while timed. Underlined: accepted guesses"
        return story_answer(subject, asked, written, caption, status)

    def _replies(self) -> tuple[list[str], str]:
        """As many as there are so far, and how the last one stands."""
        session, now = self._session, self._subject.configuration
        try:
            return session.ask(text, session.chat, *self._follow_ups), ""
        except NotYet as missing:
            pending = session.agenda.pending.get(missing.key)
            if pending and pending.job.so_far:
                return pending.job.so_far, ""
            if not self._follow_ups:
                raise
            earlier = session.results.get(text, now, session.chat, *self._follow_ups[:-1])
            return earlier or [], self._status(missing.key)

    def _follow_up(self, words: str) -> None:
        with self._session.lock:
            if words.strip():
                failures = self._session.agenda.failures
                if any(key.question is text for key in failures):  # it replaces one that failed
                    self._follow_ups = self._follow_ups[:-1]
                    self._session.agenda.forget(text)
                self._follow_ups += (words,)
                self._next_question.value = ""
                self.redraw()

    def _update_controls(self) -> None:
        """The same questions are put again when a knob moves, but not after another first one."""
        super()._update_controls()
        subject = self._subject
        topic = subject.settings.model, subject.settings.prompt, subject.is_chat
        if topic != self._topic:
            self._topic, self._follow_ups = topic, ()
        show_if(self._next_question, subject.is_chat)


def _waiting(words: str) -> str:
    return f'<p class="cf-waiting">{escape(words)}</p>'


TAB = Tab("Overview", {"overview": ("", Overview)}, only_alone={"dag": DagView})
