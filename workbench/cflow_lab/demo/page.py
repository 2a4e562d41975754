"""A recording as one HTML file. The workbench's figures draw every point here, in Python, and the
page's script only picks among the pieces."""

from __future__ import annotations

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from cflow.errors import require
from cflow.weights.tiles import tile_name
from cflow_lab.demo.grid import OPENING, ROUNDS, SCENARIO, Grid, Point
from cflow_lab.demo.recording import Record, Recording, record
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.cards import row_of
from cflow_lab.drawing.dag import subject_dag
from cflow_lab.drawing.markup import counted, escape, notice
from cflow_lab.drawing.scripts import STYLE, chart_scripts
from cflow_lab.session.scenarios import BACK_TO_SLOW_DISK, TRY_ORDINARY
from cflow_lab.session.settings import DECLARATIONS
from cflow_lab.session.tile_size import TILE_HELP, TILE_LABEL, spelt
from cflow_lab.views.overview import headline
from cflow_lab.views.overview.live_chart import disk_limit, reading_caption, rounds_chart
from cflow_lab.views.overview.node_details import node_details
from cflow_lab.views.overview.sentence import move_sentence, sentence_html
from cflow_lab.views.overview.speed import card_of, tokens_answer
from cflow_lab.views.overview.story import story_answer

if TYPE_CHECKING:
    from cflow.weights.sources import Progress


MOST_BYTES = 8_000_000
_POINT_BYTES, _DAG_BYTES = 20_000, 25_000  # a little more than each adds to a page
_HERE = Path(__file__).parent


def demo_page(grid: Grid, progress: Progress, rounds: int = ROUNDS) -> bytes:
    """Record the grid on this CPU, and give the file's contents."""
    points = grid.points
    dags = {(point.dense_delay, point.expert_delay, point.top_k) for point in points}
    expected_bytes = len(chart_scripts()) + len(points) * _POINT_BYTES + len(dags) * _DAG_BYTES
    _require_small(expected_bytes, grid)  # before the wait
    page = page_html(record(grid, rounds, progress)).encode()
    _require_small(len(page), grid)
    return page


def _require_small(size_bytes: int, grid: Grid) -> None:
    require(
        size_bytes < MOST_BYTES,
        f"A demo of {len(grid.points):,} settings takes about {size_bytes / 1e6:,.1f} MB, and the "
        f"limit is {MOST_BYTES / 1e6:g} MB. Give the knobs fewer values.",
    )


def page_html(recording: Recording) -> str:
    grid, opening = recording.grid, recording.records[OPENING]
    numbers: dict[str, int] = {}  # each distinct piece of HTML is stored once

    def stored(pieces: dict[str, str]) -> dict[str, int]:
        return {name: numbers.setdefault(html, len(numbers)) for name, html in pieces.items()}

    points = {
        point.name: {
            "panels": stored(_panels(one, recording.records[point.opening])),
            "nodes": stored(_nodes(one)),
        }
        for point, one in recording.records.items()
    }
    data = {
        "steps": [[knob, list(map(spelt, grid.steps(knob)))] for knob in Point._fields],
        "labels": {
            knob: list(map(tile_name if knob == "tile" else str, grid.steps(knob)))
            for knob in Point._fields
        },
        "switchLabels": {"disk": TRY_ORDINARY, "ram": BACK_TO_SLOW_DISK},
        "opening": OPENING.name,
        "points": points,
        "pieces": list(numbers),
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return environment.from_string(_source("page.html")).render(
        style=STYLE + _source("page.css"),
        script=_source("page.js"),
        chart_scripts=chart_scripts(),
        data=data,
        steps=SCENARIO.steps,
        sliders=_sliders(grid),
        cpu=recording.cpu,
        date=recording.date.isoformat(),
        disk_gb_per_second=f"{opening.subject.settings.disk_gb_per_second:g}",
        settings=len(points),
        rounds=counted(len(opening.rounds), "round"),
        version=version("cflow-lab"),
    )


def _source(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _sliders(grid: Grid) -> list[dict[str, Any]]:
    declared = {knob: DECLARATIONS[knob] for knob in ("dense_delay", "expert_delay", "top_k")}
    texts = {knob: (d.label, d.help) for knob, d in declared.items()}
    texts["tile"] = TILE_LABEL, TILE_HELP
    return [
        {"knob": knob, "label": label, "help": meaning, "last": len(grid.steps(knob)) - 1}
        for knob, (label, meaning) in texts.items()
    ]


def _panels(one: Record, opening: Record) -> dict[str, str]:
    """The HTML of one point's panels, by the id of the element that shows each."""
    subject, now, of = one.subject, one.scores, one.scores.configuration
    assert now.speed and opening.scores.speed and subject.writer
    first, tokens = opening.scores.configuration, [("opening", opening.scores.speed.timeline)]
    opening_speeds, speeds = zip(*one.rounds, strict=True)
    if one is opening:
        verdict, opening_speeds = None, ()
    else:
        tokens.append(("now", now.speed.timeline))
        verdict = replace(one.verdict, timelines=(tokens[0][1], tokens[1][1]))
    cards = (
        card_of(of, first, now.speed, verdict, "Recorded", is_random=True),
        headline.misses_card(now, opening.scores),
        headline.quality_card(now, opening.scores, f"Recorded on {subject.writer.label}"),
    )
    chart = rounds_chart(speeds, opening_speeds, disk_limit(of, now.speed))
    return {
        "hint": notice(SCENARIO.hint(of), "hint"),
        "cards": row_of(cards),
        "sentence": sentence_html(move_sentence(of, first, now.speed, verdict)),
        "token": replace(tokens_answer(*tokens), caption="One token, recorded").html(),
        "dag": subject_dag(subject).html(),
        "chart": Answer("", reading_caption(of, now.speed), [chart]).html(),
        "story": story_answer(subject, [subject.settings.prompt], [escape(one.story)]).html(),
    }


def _nodes(one: Record) -> dict[str, str]:
    """What a click on each node of the DAG shows."""
    subject, speed, misses = one.subject, one.scores.speed, one.scores.misses
    assert speed
    return {
        name: node_details(subject.graph[name], sizes, misses, speed.timeline, "recorded")
        for name, sizes in subject.sizes.by_node.items()
    }
