import random
import re
from itertools import combinations, product
from xml.etree import ElementTree

import pytest

import cflow
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import GREEN, RED
from cflow_lab.drawing.dag import dag
from cflow_lab.drawing.export import svg_file

HOSTILE = "<script>\"&'\x00\x1b\ud800</svg>"


STYLES = ("line", "dashed", "dotted", "dots", "line+dots", "ring", "star")


def svg(picture):
    return ElementTree.fromstring(picture.html())


def texts(picture):
    return [text.text for text in svg(picture).iter("text")]


def dots(picture, tint):
    """Their centres. Those in the key are drawn around (0, 0), and are left out."""
    circles = [one for one in svg(picture).iter("circle") if tint in one.attrib.values()]
    centres = [(float(one.get("cx")), float(one.get("cy"))) for one in circles]
    return [centre for centre in centres if centre != (0, 0)]


def label_boxes(picture, labels):
    """At 6.5 px a letter, and not by the estimate that placed them."""
    return [
        (float(text.get("x")), float(text.get("y")) - 4, 3.25 * len(text.text), 6)
        for text in svg(picture).iter("text")
        if text.text in labels
    ]


def assert_nothing_overlaps(picture, labels, centres):
    boxes = label_boxes(picture, labels)
    for a, b in [*combinations(boxes, 2), *product(boxes, [(x, y, 4, 4) for x, y in centres])]:
        assert abs(a[0] - b[0]) >= a[2] + b[2] or abs(a[1] - b[1]) >= a[3] + b[3]
    for x, y, across, up in boxes:
        assert across <= x <= picture.width - across and up <= y <= picture.height - up


def test_a_point_lands_where_the_ticks_say():
    x = Axis("x", span=(0, 10), ticks=[(0, "left"), (10, "right")])
    y = Axis("y", log=True, span=(1, 100), ticks=[(1, "low"), (100, "high")])
    picture = chart([Series("", [(0, 1), (10, 100), (2.5, 10), (11, 10)], RED, "dots")], x, y)
    (left, bottom), (right, top), point = dots(picture, RED)  # the fourth is off the axis
    assert point == pytest.approx((left + (right - left) / 4, (bottom + top) / 2), abs=0.1)
    ticks = {text.text: text for text in svg(picture).iter("text")}
    assert float(ticks["left"].get("x")) == left < right
    assert float(ticks["high"].get("y")) - 4 == pytest.approx(top) and top < bottom


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    "points",
    [[], [(3, 3)], [(0, 0), (0, 0)], [(1, 5), (2, 5)], [(1, 1e-9), (2, float("nan")), (3, 1e9)]],
)
def test_a_small_chart_copes_with_awkward_points(points, log):
    series = [Series("", points, RED, style) for style in STYLES]
    y = Axis("tokens per second", log=log, zero=True)
    picture = chart(series, Axis("x", log=log), y, width=290, height=125)
    assert not re.search("nan|inf", picture.body)
    assert all(0 < x < 290 and 0 < y < 125 for x, y in dots(picture, RED))


@pytest.mark.parametrize("seed", range(20))
def test_labels_cover_no_label_and_no_dot(seed):
    chance = random.Random(seed)
    points = [(chance.gauss(0, 1), chance.random()) for _ in range(chance.randint(3, 40))]
    labels = [f"{'p' * chance.randint(1, 9)}{number}" for number in range(len(points))]
    width, height = chance.choice([(290, 125), (600, 240)])
    series = [Series("", points, RED, "dots", labels)]
    picture = chart(series, Axis("x"), Axis("y"), width=width, height=height)
    assert label_boxes(picture, labels)
    assert_nothing_overlaps(picture, labels, dots(picture, RED))


@pytest.mark.parametrize(
    ("cover", "style", "widths"),
    [
        ([(0, 0), (5, 5), (10, 10)], "line+dots", [6, 2]),
        ([(0, 0.02), (10, 10.02)], "line", [6, 2]),  # the same line, through other points
        ([(0, 0), (10, 10)], "dashed", [2, 2]),  # the lower one shows between the dashes
        ([(0, 10), (5, 5), (10, 0)], "line", [2, 2]),  # they only cross
        ([(0, 1), (10, 11)], "line", [2, 2]),
    ],
)
def test_a_line_that_another_would_hide_is_drawn_wider(cover, style, widths):
    below = Series("below", [(0, 0), (5, 5), (10, 10)], RED, "line+dots")
    picture = chart([below, Series("above", cover, GREEN, style)], Axis("x"), Axis("y"))
    assert [float(one.get("stroke-width")) for one in svg(picture).iter("polyline")] == widths


def test_three_equal_lines_all_show():
    series = [Series(name, [(0, 0), (1, 1)], RED) for name in "abc"]
    lines = svg(chart(series, Axis("x"), Axis("y"))).iter("polyline")
    assert [float(one.get("stroke-width")) for one in lines] == [10, 6, 2]


def test_of_two_marks_that_collide_the_later_keeps_its_label():
    marks = [(1, "first"), (5, "second"), (5.1, "third")]
    shown = texts(chart([], Axis("x", span=(0, 10)), Axis("y"), marks=marks))
    assert {"first", "second", "third"} & set(shown) == {"first", "third"}


def test_a_dot_with_a_click_is_a_button():
    series = [Series("", [(1, 1), (2, 2)], RED, "dots", hovers=['"one"'], clicks=["a&b"])]
    (button,) = svg(chart(series, Axis("x"), Axis("y"))).findall(".//*[@data-click]")
    expected = {"data-click": "a&b", "tabindex": "0", "role": "button", "aria-label": '"one"'}
    assert expected.items() <= button.attrib.items()


def test_a_chart_shows_hostile_text_as_text():
    series = [Series(HOSTILE, [(1, 1)], RED, "dots", [HOSTILE], [HOSTILE], [HOSTILE])]
    picture = chart(series, Axis(HOSTILE), Axis(HOSTILE), marks=[(1, HOSTILE)])
    ElementTree.fromstring(svg_file([Answer(HOSTILE, HOSTILE, [picture])]).encode())
    assert texts(picture).count("<script>\"&'���</svg>") == 5


def test_a_control_character_in_a_nodes_name_leaves_the_svg_valid():
    spec = cflow.preset(
        "standard",
        size="tiny",
        wiring=lambda net: net.head(net.dense(net.embedding(), name="a\x0bb")),
    )
    picture = dag(spec.graph, cflow.traffic(spec).critical_path)
    svg = ElementTree.fromstring(svg_file([Answer("A DAG", "analytic", [picture])]).encode())
    assert "a\ufffdb" in "".join(svg.itertext())
