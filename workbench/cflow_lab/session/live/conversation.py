"""The text on the first screen: a story that continues the prompt, or a chat."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cflow
from cflow.text.prompts import prompt_ids
from cflow_lab.session.configuration import TEXT_SETTINGS
from cflow_lab.session.jobs import WORKER, Job
from cflow_lab.session.live.writing import PROMPT_TOKENS, TEXT_TOKENS, require_prompt
from cflow_lab.session.memory import CHAT_TOKENS
from cflow_lab.session.questions import LOGIT_SETTINGS, writer_options
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject

if TYPE_CHECKING:
    from cflow.runtime.reply import Reply


GO_ON = ""  # in place of a question, it asks for more of the last reply


class CutShort(str):
    """A reply that the model had not finished."""

    is_final = False  # the context is full, so it cannot go on


class OpenChat:
    """A chat whose engine stays open, so that a follow-up question costs only its own tokens."""

    def __init__(self) -> None:
        self._engine: cflow.Engine | None = None
        self._questions: list[str] = []
        self._replies: list[str] = []

    def replies(self, subject: Subject, job: Job, questions: list[str]) -> list[str]:
        """The reply to each question. Only the worker's thread calls this."""
        assert subject.writer
        if self._engine is None or self._questions != questions[: len(self._questions)]:
            self.close()
            options = writer_options(subject)
            model = subject.writer.model
            context = model.spec.context_within(CHAT_TOKENS)
            self._engine = cflow.Engine(model, context=context, progress=job, **options)
            self._sequence = self._engine.sequence()
        try:
            for asked in questions[len(self._questions) :]:
                self._replies.append(self._reply_to(asked, subject, job))
                self._questions.append(asked)
        except BaseException:  # half a reply must not stay in the history
            self.close()
            raise
        return list(self._replies)

    def _reply_to(self, asked: str, subject: Subject, job: Job) -> str:
        options = {"max_tokens": TEXT_TOKENS, **subject.sampling}
        if asked != GO_ON:
            return _write(self._sequence.chat(asked, **options), job, self._replies)
        last = self._replies[-1]
        if not isinstance(last, CutShort) or last.is_final:  # as it may be after a knob has moved
            return ""
        return _write(self._sequence.generate(**options), job, self._replies)

    def end(self) -> None:
        """End the chat, whose engine belongs to settings that are gone. Any thread may call
        this."""
        WORKER.submit(Job("Ending the chat", lambda _: self.close()), urgent=True)

    def close(self) -> None:
        """End the chat at once. Only the worker's thread calls this."""
        if self._engine:
            self._engine.close()
            del self._sequence
        self._engine, self._questions, self._replies = None, [], []


@question("Writing", depends_on=(*LOGIT_SETTINGS, *TEXT_SETTINGS))
def text(subject: Subject, job: Job, chat: OpenChat, *follow_ups: str) -> list[str]:
    """What follows the prompt, and then what follows each further question."""
    assert subject.writer
    model, prompt = subject.writer.model, subject.settings.prompt
    require_prompt(subject)
    if subject.is_chat:
        return chat.replies(subject, job, [prompt, *follow_ups])
    ids = prompt_ids(model, prompt, PROMPT_TOKENS)
    options = writer_options(subject)
    context = model.spec.context_within(len(ids) + TEXT_TOKENS)
    with cflow.Engine(model, context=context, progress=job, **options) as engine:
        return [_write(engine.generate(ids, max_tokens=TEXT_TOKENS, **subject.sampling), job, [])]


def _write(tokens: Reply, job: Job, earlier: list[str]) -> str:
    written = ""
    for done, token in enumerate(tokens):
        written += token.text
        job.so_far = [*earlier, written]
        job(done, TEXT_TOKENS)
    if tokens.finish_reason not in ("max_tokens", "context_full"):
        return written
    cut = CutShort(written)
    cut.is_final = tokens.finish_reason == "context_full"
    return cut
