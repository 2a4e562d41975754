"""Inside one token: where its time goes, and which experts it chooses."""

import json
from dataclasses import replace
from itertools import islice
from typing import Any

import ipywidgets as widgets

from cflow.errors import CflowError
from cflow.measure.machine.this_machine import known_machine
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.dag import dag
from cflow_lab.session import questions
from cflow_lab.session.configuration import STEP_SETTINGS
from cflow_lab.views.token.experts import ExpertCacheView, ExpertsView
from cflow_lab.views.token.one_token_figure import one_token_answer
from cflow_lab.views.token.timeline_figure import timeline_answer
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import button
from cflow_lab.widgets.tab import Tab
from cflow_lab.widgets.view import View

_EARLIER_RECORDINGS = 2


class OneTokenView(View):
    def _answer(self) -> Answer:
        subject = self._subject
        return one_token_answer(subject.spec, subject.node_bytes, subject.settings.position)


class TimelineView(View):
    def _build(self) -> list[Any]:
        again = button("Record again", lambda: self._session.run(questions.recording))
        download = Download("Download for Perfetto", "token.json", self._trace_file)
        return [self._panel(self._answer), widgets.HBox([again, download])]

    def _answer(self) -> Answer:
        session, subject = self._session, self._subject
        now = subject.configuration
        timeline, storage_mode = session.ask(questions.recording)
        # Another model's token may be a thousand times as long, and could not share the axis.
        others = (
            (of, recorded[0])
            for of, recorded in session.results.newest(questions.recording)
            if of.name == now.name and of.key(STEP_SETTINGS) != now.key(STEP_SETTINGS)
        )
        earlier = list(islice(others, _EARLIER_RECORDINGS))
        recordings = [
            (now.changes(earlier[0][0], among=STEP_SETTINGS) if earlier else "", timeline)
        ]
        recordings += [(of.changes(now, among=STEP_SETTINGS), other) for of, other in earlier]
        predicted = session.peek(questions.predicted_speed) if known_machine() else None
        picture = dag(subject.graph, subject.traffic.critical_path)
        seconds = 1 / predicted if predicted else None
        answer = timeline_answer(recordings, subject.graph, picture, seconds, storage_mode)
        if now.drafts:
            return replace(answer, caption=f"A plain step, without drafting. {answer.caption}")
        return answer

    def _trace_file(self) -> str:
        self.wait()
        with self._session.lock:
            recorded = self._session.results.get(questions.recording, self._subject.configuration)
        if recorded is None:
            raise CflowError("Record a token first")
        return json.dumps(recorded[0].trace_events())


TAB = Tab(
    "Inside a token",
    {
        "timeline": ("Timeline", TimelineView),
        "experts": ("Experts chosen", ExpertsView),
        "expert_cache": ("Expert cache", ExpertCacheView),
    },
    only_alone={"one_token": OneTokenView},
)
