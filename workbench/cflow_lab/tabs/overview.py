"""The first screen: three large figures, a sentence, the DAG, the live chart and some text."""

from typing import Any

import ipywidgets as widgets

from cflow.host.units import size_text
from cflow.measure.machine.bandwidth import read_speed, touched_memory
from cflow.measure.machine.this_machine import known_machine
from cflow.weights.model import RANDOM
from cflow_lab.figures import headline
from cflow_lab.figures.answer import Answer
from cflow_lab.figures.drafting import marked_text
from cflow_lab.figures.explanation import explanation
from cflow_lab.figures.markup import count_text, counted, escape
from cflow_lab.figures.speed import live_chart
from cflow_lab.live import questions
from cflow_lab.live.conversation import text
from cflow_lab.live.decoder import SAMPLE_SECONDS
from cflow_lab.live.session import NotYet
from cflow_lab.live.worker import Job
from cflow_lab.state.configuration import STEP_SETTINGS
from cflow_lab.state.drafting import DRAFT_MODEL
from cflow_lab.state.results import LIVE, Speed, question
from cflow_lab.state.scores import Scores
from cflow_lab.state.subject import Subject
from cflow_lab.tabs.dag import DagView
from cflow_lab.widgets.frame import show_if
from cflow_lab.widgets.tab import Tab
from cflow_lab.widgets.view import Content

_ROOF_BYTES, _ROOF_ATTEMPTS = 256_000_000, 4
_TWO_LINES = 190  # characters, on a laptop. A longer sentence gets smaller type, to save room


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
        html = f'<div class="cf-cards">{"".join(cards)}</div>'
        look = "cf-why cf-long" if len(sentence) > _TWO_LINES else "cf-why"
        return Answer("", table_html=f'{html}<p class="{look}">{escape(sentence)}</p>')

    def _before(self, now: Scores) -> Scores | None:
        """The last other settings that were timed. Those that a slider only passed were not."""
        session = self._session
        others = [c for c in reversed(session.history.visited) if not c.same_as(now.configuration)]
        timed = [c for c in others if session.results.speed(c)]
        earlier = timed if timed and (now.speed or session.live.running) else others
        return questions.scores(session.results, earlier[0]) if earlier else None

    def _speed(self, now: Scores, opening: Scores) -> str:
        if not now.speed or self._session.speed_key in self._session.agenda.failures:
            why = self._status(self._session.speed_key) or _waiting("Press Start to measure it.")
            return headline.empty_card("speed", "tokens/s", why)
        how = "live" if now.speed.method == LIVE and self._session.live.running else "earlier"
        how = how if now.speed.method == LIVE else "with drawing paused"
        basis = "; random weights" if self._subject.model.origin == RANDOM else ""
        method = "The median time of one decoding step, on random tokens."
        if use := now.speed.experts:
            tokens = "real text" if use.on_text else "random tokens"
            basis = f"{basis} and tokens" if basis else f"; {tokens}"
            basis += f", {use.cached:.0%} cache hits"
            method = f"The mean time of one decoding step, on {tokens}, after the cache has filled."
        if drafting := now.speed.drafting:
            basis = f"; its own text, {drafting.accepted:.0%} guessed"
            method = "The tokens that it wrote over the time that they took, guessing included."
        threads = counted(now.configuration.values["threads"], "thread")
        return headline.card(
            "speed",
            "tokens/s",
            headline.speed_text(now.speed.tokens_per_second),
            headline.speed_change(now, opening),
            f"Measured {how} on {threads}{basis}",
            f"{method} Weights come by {now.speed.storage_mode}.",
        )

    def _misses(self, now: Scores, opening: Scores) -> str:
        if not now.misses:
            why = self._status(questions.misses.key(now.configuration))
            return headline.empty_card("misses", "L1 misses", why)
        outer = [f"L{level} {count_text(n)}" for level, n in enumerate(now.misses.levels[1:], 2)]
        return headline.card(
            "misses",
            "L1 misses",
            count_text(now.misses.l1),
            headline.misses_change(now, opening),
            f"Simulated, for one token.\n{', '.join(outer)}",
            "A miss is a read that a cache could not serve. L1 is the smallest and fastest cache.",
        )

    def _quality(self, now: Scores, opening: Scores) -> str:
        writer = self._subject.writer
        if not writer or not now.quality:
            why = self._status(questions.quality.key(now.configuration))
            none = _waiting("No trained model has this wiring.")
            return headline.empty_card("quality", "perplexity", why if writer else none)
        return headline.card(
            "quality",
            "perplexity",
            headline.perplexity_text(now.quality.perplexity),
            headline.quality_change(now, opening),
            f"Measured on {writer.label}",
            "How unsure the model is of the next token in some short stories. Lower is better.",
        )

    def _chart(self) -> Answer:
        session, now = self._session, self._subject.configuration
        speed = session.results.speed(now)
        title = f"{size_text(now.weight_bytes)} of weights + {size_text(now.kv_cache_bytes)} of KV"
        limit = predicted = None
        if speed:
            rate = speed.steps_per_second * speed.step_bytes(now) / 1e9
            if now.drafts:
                title = f"A step reads {self._at_least()}{size_text(speed.step_bytes(now))}"
            title += f", at {rate:.{1 if rate >= 1 else 2}f} GB/s"
            limit = self._limit(speed)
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
            cap = now.values["disk_gb_per_second"]
            if now.drafts and self._subject.keeps_experts:  # a plain step's hit rate is not known
                return None
            read = now.disk_bytes * (speed.experts.read if speed.experts else 1)
            name = "the disk's limit for steps" if now.drafts else "the emulated disk's limit"
            return (name, 1e9 * cap / read) if cap and read else None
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
        caption = f"Written by {'the small trained' if subject.writer.checkpoint else 'this'} model"
        speed = self._session.results.speed(subject.configuration)
        if speed and speed.drafting:
            written[:1] = [marked_text(speed.drafting.text)]
            caption = "Written while timed. Underlined: accepted guesses"
        gap = "\n" if subject.is_chat else ""
        turns = [
            f"<b>{escape(words)}</b>{gap}{reply}"
            for words, reply in zip(asked, written, strict=False)
        ]
        story = "\n".join(turns) + status
        look = "cf-text cf-chat" if self._follow_ups else "cf-text"
        html = f'<div class="{look}" tabindex="0"><div>{story}</div></div>'
        return Answer("", caption, table_html=html)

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
