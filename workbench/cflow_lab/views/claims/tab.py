"""The claims of the paper and of three related designs: as recorded, or as tested here."""

import json
from functools import partial
from typing import Any

import ipywidgets as widgets

import cflow
from cflow.errors import check_int
from cflow.studies.recorded import recorded
from cflow_lab.drawing.answer import Answer
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import Job
from cflow_lab.views.claims.scorecard_figure import scorecard_answer
from cflow_lab.views.claims.studies_figure import study_answer
from cflow_lab.widgets.download import Download
from cflow_lab.widgets.frame import button, show_if
from cflow_lab.widgets.tab import Tab
from cflow_lab.widgets.view import View


@question("Testing the claims", depends_on=(), timing="paused")
def _claims(_: Subject, job: Job) -> dict[str, Any]:
    return cflow.claims(quick=True, progress=job).to_json()


@question("Measuring", depends_on=(), timing="paused")
def _study(_: Subject, job: Job, name: str) -> dict[str, Any]:
    from cflow.studies.neighbours import run_study
    from cflow.studies.neighbours.study import Budget

    return run_study(name, Budget(progress=job))


class ScorecardView(View):
    def _build(self) -> list[Any]:
        self._number: int | None = None
        test = button("Test them here (a minute or two)", lambda: self._session.run(_claims))
        download = Download("Download as JSON", "claims.json", self._as_json)
        self._buttons = widgets.HBox([test, download])
        status = self._panel(lambda: self._status(_claims.key(self._subject.configuration)))
        return [self._buttons, status, self._panel(self._answer)]

    def narrow_to(self, number: int) -> None:
        self._number = check_int("claim", number, 1, len(recorded("claims")["claims"]))
        show_if(self._buttons, False)

    def _card(self) -> tuple[dict[str, Any], str]:
        tested = self._session.results.get(_claims, self._subject.configuration)
        return (tested, "Measured just now") if tested else (recorded("claims"), "Recorded")

    def _answer(self) -> Answer:
        card, basis = self._card()
        if self._number:
            card = card | {"claims": [card["claims"][self._number - 1]]}
        return scorecard_answer(card, basis, tall=self._alone)

    def _as_json(self) -> str:
        return json.dumps(self._card()[0], indent=2)


class _DesignView(View):
    """A study's recorded run stays on screen until a run here has finished."""

    _design = ""

    def _build(self) -> list[Any]:
        from cflow.studies.neighbours import DESIGNS, TRAINING

        parts: list[Any] = []
        for name in DESIGNS[self._design]:
            parts.append(self._panel(partial(self._study_answer, name)))
            if name not in TRAINING:
                run = button("Run a short version here", partial(self._session.run, _study, name))
                parts.append(widgets.HBox([run, self._panel(partial(self._progress, name))]))
        return parts

    def _study_answer(self, name: str) -> Answer:
        if tested := self._session.results.get(_study, self._subject.configuration, name):
            return study_answer(tested, "Measured just now")
        return study_answer(recorded("neighbours")[name], "Recorded")

    def _progress(self, name: str) -> str:
        return self._status(_study.key(self._subject.configuration, name))


class SiliconView(_DesignView):
    _design = "silicon"


class ResidentView(_DesignView):
    _design = "resident"


class HactView(_DesignView):
    _design = "hact"


TAB = Tab(
    "Claims",
    {
        "scorecard": ("Scorecard", ScorecardView),
        "silicon": ("SiliconLLM", SiliconView),
        "resident": ("Cache-resident", ResidentView),
        "hact": ("Training for the cache", HactView),
    },
)
