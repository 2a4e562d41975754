"""Charts are valid plotly figures of the numbers that they are given, and show text as text."""

import colorsys
import html
from xml.etree import ElementTree

import pytest

import cflow
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, ORANGE, RED
from cflow_lab.drawing.dag import dag
from cflow_lab.drawing.picture_files import figure_of, svg_file
from lab import figures

HOSTILE = "<a href='x'>\"&\x00\x1b\ud800</cf-chart>"
STYLES = ("line", "dashed", "dotted", "dots", "line+dots", "ring", "star")


def figure(*arguments, **options):
    (only,) = figures(chart(*arguments, **options).html())
    return only


def test_a_chart_holds_its_points_and_its_axes():
    x = Axis("time, s", span=(0, 10), ticks=[(0, "left"), (10, "right")])
    y = Axis("speed", log=True, span=(1, 100))
    drawn = figure([Series("ours", [(0, 1), (2.5, 10)], RED, "dots")], x, y, marks=[(5, "L1")])
    (trace,) = drawn.data
    assert (trace.name, trace.x, trace.y) == ("ours", (0, 2.5), (1, 10))
    assert trace.hovertext == (
        "ours<br>time, s: left<br>speed: 1",
        "ours<br>time, s: 2.5<br>speed: 10",
    )
    assert (drawn.layout.yaxis.type, drawn.layout.yaxis.range) == ("log", (0, 2))
    assert drawn.layout.shapes[0].x0 == drawn.layout.annotations[0].x == 5


def test_a_mark_on_a_logarithmic_axis_has_its_label_beside_its_line():
    layout = figure([], Axis("x", log=True), Axis("y"), marks=[(1000, "L2")]).layout
    assert layout.shapes[0].x0 == pytest.approx(10 ** layout.annotations[0].x)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    "points", [[], [(3, 3)], [(0, 0), (0, 0)], [(1, 1e-9), (2, float("nan")), (3, float("inf"))]]
)
def test_awkward_points_still_make_json_that_a_browser_reads(points, log):
    series = [Series("", points, f"{RED}80", style) for style in STYLES]
    drawn = figure(series, Axis("x", log=log, span=(0, 3)), Axis("y", log=log, zero=True))
    finite = [y if y < float("inf") else None for _, y in points]
    assert [list(trace.y) for trace in drawn.data] == [finite] * len(STYLES)


def test_series_of_one_name_share_an_entry_in_the_legend():
    names = ["a", "", "a", "b"]
    drawn = figure([Series(name, [(0, 0)], RED) for name in names], Axis("x"), Axis("y"))
    assert [trace.name for trace in drawn.data if trace.showlegend] == ["a", "b"]
    assert drawn.data[0].legendgroup == drawn.data[2].legendgroup != drawn.data[1].legendgroup


def test_an_interval_becomes_an_error_bar():
    series = Series("KL", [(1, 5)], RED, "dots", intervals=[(4, 8)])
    bars = figure([series], Axis("x"), Axis("y")).data[0].error_y
    assert (bars.arrayminus, bars.array) == ((1,), (3,))


def test_several_charts_make_one_figure_in_which_each_keeps_its_axes():
    upper = chart([Series("a", [(1, 2)], RED)], Axis("x"), Axis("first", log=True))
    lower = chart([Series("b", [(3, 4)], GREEN)], Axis("x"), Axis("second"), marks=[(3, "here")])
    both = figure_of([upper, lower])
    assert [(trace.yaxis, trace.legend) for trace in both.data] == [
        ("y", "legend"),
        ("y2", "legend2"),
    ]
    assert (both.layout.yaxis.type, both.layout.yaxis2.title.text) == ("log", "second")
    assert both.layout.yaxis2.domain[1] < both.layout.yaxis.domain[0]
    assert (both.layout.shapes[0].xref, both.layout.shapes[0].yref) == ("x2", "y2 domain")


def test_a_chart_shows_hostile_text_as_text():
    series = [Series(HOSTILE, [(1, 1)], RED, "dots", [HOSTILE], [HOSTILE], [HOSTILE])]
    picture = chart(series, Axis(HOSTILE), Axis(HOSTILE), marks=[(1, HOSTILE)])
    assert ElementTree.fromstring(picture.html().encode()).tag == "cf-chart"
    (drawn,) = figures(picture.html())
    trace, layout = drawn.data[0], drawn.layout
    texts = trace.name, *trace.text, *trace.hovertext, layout.xaxis.title.text
    for text in (*texts, layout.annotations[0].text):
        assert "<" not in text
        assert html.unescape(text) == "<a href='x'>\"&���</cf-chart>"


def test_a_control_character_in_a_nodes_name_leaves_the_svg_valid():
    spec = cflow.preset(
        "standard",
        size="tiny",
        wiring=lambda net: net.head(net.dense(net.embedding(), name="a\x0bb")),
    )
    picture = dag(spec.graph, cflow.traffic(spec).critical_path)
    svg = ElementTree.fromstring(svg_file([Answer("A DAG", "analytic", [picture])]).encode())
    assert "a\ufffdb" in "".join(svg.itertext())


@pytest.mark.parametrize(("tint", "degrees"), [(RED, 0), (ORANGE, 35), (GREEN, 150), (BLUE, 210)])
def test_a_colour_has_the_hue_by_which_the_lessons_name_it(tint, degrees):
    hue = 360 * colorsys.rgb_to_hsv(*bytes.fromhex(tint[1:]))[0]
    assert abs((hue - degrees + 180) % 360 - 180) < 15
