"""Runs on real models that the lessons show to everyone, since repeating them needs a download."""

from collections.abc import Sequence
from typing import Any

from cflow.measure.estimate import Ratio
from cflow.studies.pretrained.recorded_routing import recorded_hits
from cflow.studies.recorded import recorded
from cflow.studies.rules import TOLERABLE_KL
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, ORANGE, PLUM, RED
from cflow_lab.drawing.markup import table
from cflow_lab.drawing.numbers import ratio_text
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.quality.kl import KL_AXIS, STATE_COLOURS, kl_axis, kl_text
from cflow_lab.views.token.expert_cache import (
    Curves,
    ExpertCacheView,
    curves_of,
    expert_cache_answer,
)
from cflow_lab.widgets.view import View

_KNOB_COLOURS = {"lookahead": PLUM, "δe": RED, "top-k": ORANGE, "bias": GREEN, "expert_quant": BLUE}


@question("Replaying Granite's routing", depends_on=())
def _recorded_curves(_: Subject, job: Job, policy: Any) -> Curves:
    return curves_of(recorded_hits(), policy)


class RecordedHitsView(ExpertCacheView):
    def _answer(self) -> Answer:
        curves, record = self._session.ask(_recorded_curves, self.policy), recorded("expert_hits")
        source = f"{_name(record['hits'])} (recorded)"
        return expert_cache_answer(curves, None, recorded_hits().counted_tokens, source)


class RecordedRaceView(View):
    def _answer(self) -> Answer:
        return recorded_race_answer(recorded("delay_or_cache"))


class RecordedRetrofitView(View):
    def _answer(self) -> Answer:
        return recorded_retrofit_answer(recorded("retrofit"))


RECORDED_VIEWS: dict[str, type[View]] = {
    "recorded_expert_cache": RecordedHitsView,
    "recorded_race": RecordedRaceView,
    "recorded_retrofit": RecordedRetrofitView,
}


def recorded_race_answer(run: dict[str, Any]) -> Answer:
    """Each setting's gain in speed against its KL, with a line for each knob."""
    control, *others = run["entrants"]
    rows = [
        {name: one[name] for name in ("knob", "label", "tokens_per_second", "hit_rate")}
        | dict(zip(("kl", "kl_low", "kl_high"), one["kl"], strict=True))
        | dict(zip(("gain", "gain_low", "gain_high"), one["gain"], strict=True))
        for one in sorted(others, key=lambda one: one["kl"])
    ]
    across, floor = kl_axis([row["kl"] for row in rows])
    series = [
        Series(
            knob,
            [(max(row["kl"], floor), row["gain"]) for row in own],
            tint,
            "line+dots",
            hovers=[f"{r['label']}: {r['gain']:.2f}×, KL {kl_text(r['kl'])} nats" for r in own],
            intervals=[(row["gain_low"], row["gain_high"]) for row in own],
        )
        for knob, tint in _KNOB_COLOURS.items()
        if (own := [row for row in rows if row["knob"] == knob])
    ]
    best = max((row for row in rows if row["kl_high"] <= TOLERABLE_KL), key=lambda row: row["gain"])
    up, limit = Axis(f"speed over {control['label']}, ×"), (TOLERABLE_KL, "the limit")
    return Answer(
        f"Within a KL of {TOLERABLE_KL}, {best['label']} gained most: {best['gain']:.2f}× the "
        f"speed, at a KL of {kl_text(best['kl'])}",
        f"Recorded on {_name(run)} by python benchmarks/delay_or_cache.py.",
        [chart(series, across, up, height=270, marks=[limit])],
        f"Each setting has an expert cache of {run['memory_bytes'] / 1e6:.0f} MB. They decoded the "
        f"same {run['timed_tokens']:,} tokens in turns, on {run['threads']} threads of an "
        f"{run['cpu']}, by {run['storage_mode']}. The upright lines are 95% intervals.",
        rows,
    )


def recorded_retrofit_answer(record: dict[str, Any]) -> Answer:
    points, layers = record["points"], len(record["ranking"])
    named = min(points, key=lambda point: abs(point["count"] - layers / 2))
    rows = [_row(point) for point in points]
    delayed = [point for point in points if point["count"]]  # a log axis has no place for KL 0
    series = [_curve(state, delayed) for state in STATE_COLOURS]
    across = Axis(f"layers with δd = 1, out of {layers}", span=(0, layers + 1))
    method = (
        "The layers that suffer least when delayed alone come first. The repair was fitted on "
        f"{record['calibration_tokens']:,} tokens, and the KL was measured on other documents, "
        f"with the weights in {record['scored_in']}. The texts are {record['text']}. The critical "
        "path is analytic, at 4 bits a weight. The upright lines are 95% intervals."
    )
    if speed := record.get("speed"):
        method += (
            f" The speed was measured in {speed['quant']} on {speed['threads']} threads, in turns "
            "with the original, and comes with its 95% interval."
        )
    return Answer(
        f"With δd = 1 in {named['count']} of {layers} layers, the KL is "
        f"{named['untouched']['kl']:.2f} untouched and {named['repaired']['kl']:.2f} repaired",
        f"Recorded on {_name(record)} by {record['command']}.",
        [chart(series, across, Axis(KL_AXIS, log=True), height=260)],
        method,
        rows,
        _table(rows),
    )


def _curve(state: str, points: Sequence[dict[str, Any]]) -> Series:
    results = {point["count"]: point[state] for point in points}
    return Series(
        state,
        [(count, one["kl"]) for count, one in results.items()],
        STATE_COLOURS[state],
        "line+dots",
        hovers=[f"{n} layers, {state}: KL {kl_text(one['kl'])} nats" for n, one in results.items()],
        intervals=[(one["low"], one["high"]) for one in results.values()],
    )


def _name(record: dict[str, Any]) -> str:
    return str(record["model"]).rpartition("/")[2]


def _row(point: dict[str, Any]) -> Row:
    """One recorded point as a row of data. A point has a speed only once it has been timed."""
    ratio = point.get("speed", {}).get("ratio", {})
    return {
        "delayed_layers": point["count"],
        **{f"{state}_kl": point[state]["kl"] for state in STATE_COLOURS},
        "path_bytes": point["path_bytes"],
        **{f"speed_ratio_{end}": ratio.get(end) for end in ("value", "low", "high")},
    }


def _table(rows: Sequence[Row]) -> str:
    heads = ("Layers delayed", "KL untouched", "KL repaired", "Critical path, MB", "Speed")
    lines = [
        (
            row["delayed_layers"],
            float(row["untouched_kl"]),
            float(row["repaired_kl"]),
            row["path_bytes"] / 1e6,
            _speed_text(row),
        )
        for row in rows
    ]
    return table(heads, lines)


def _speed_text(row: Row) -> str:
    value, low, high = (row[f"speed_ratio_{end}"] for end in ("value", "low", "high"))
    return "not timed" if value is None else ratio_text(Ratio(value, low, high))
