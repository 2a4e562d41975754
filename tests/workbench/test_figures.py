"""The figures, checked by reading their SVG back. No widget and no browser is needed."""

import dataclasses
import random
import re
from itertools import combinations, pairwise, product
from xml.etree import ElementTree

import pytest

import cflow
from cflow.analysis.cost import Prediction
from cflow.analysis.expert_hits import CachePoint
from cflow.analysis.misses import Misses
from cflow.host.machine import Speeds, check_machine
from cflow.measure.counters import Counters
from cflow.measure.machine.cliffs import Cliff
from cflow.measure.machine.this_machine import MachineReport
from cflow.measure.timeline import DISK_STALL, WAIT, Span, Timeline
from cflow.studies.recorded import recorded
from cflow.studies.tile_grid import TilePoint
from cflow.weights.layout import Layout
from cflow.weights.sources import quant_for
from cflow_lab.drawing.answer import Answer, Picture
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import GREEN, RED, colour
from cflow_lab.drawing.dag import dag
from cflow_lab.drawing.export import svg_file
from cflow_lab.views.caches import l1_walk_figure as l1_walk
from cflow_lab.views.caches import misses_figure as misses
from cflow_lab.views.caches.layout_figure import layout_answer
from cflow_lab.views.caches.tile_map_figure import tile_map_answer
from cflow_lab.views.caches.traffic_figure import traffic_answer
from cflow_lab.views.claims.scorecard_figure import scorecard_answer
from cflow_lab.views.claims.studies_figure import study_answer
from cflow_lab.views.hardware.machine_figure import roofline_answer, sweep_answer
from cflow_lab.views.hardware.what_if_figure import what_if_answer
from cflow_lab.views.quality.loss_figure import loss_chart
from cflow_lab.views.quality.quality_figure import quality_answer, rewiring_answer
from cflow_lab.views.token.expert_cache_figure import expert_cache_answer
from cflow_lab.views.token.routing_figure import routing_answer
from cflow_lab.views.token.timeline_figure import timeline_answer

HOSTILE = "<script>\"&'\x00\x1b\ud800</svg>"
STYLES = ("line", "dashed", "dotted", "dots", "line+dots", "ring", "star")
SPEC = cflow.preset("standard", size="paper", dense_delay=1, expert_delay=2)
GRAPH = SPEC.graph
NODE = next(node.name for node in GRAPH.nodes if node.kind == "dense")
NO_DAG = Picture("", 600, 150)
PLAIN = Prediction(100.0, 0.01, 1.0, "a computer", False)
KERNELS = {
    "q4_0 × int8": 20.0,
    "q4_0 × f32": 6.0,
    "q8_0 × int8": 38.0,
    "q8_0 × f32": 12.0,
    "ternary × int8": 11.0,
    "f32 × f32": 45.0,
}
MISSES = Misses(
    900,
    300,
    None,
    {"weights": (600, 300), "activations": (200, 0), "KV cache": (100, 0)},
    {"up": (700, 200), "down": (200, 100)},
    ((900, 300),),
    "a computer",
    False,
)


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


def machine_report():
    speeds = Speeds(11, 20, (90, 60, 30), 1, 1, KERNELS, 1, 1, 1, 1, 1, 1, 1, "measured")
    xeon = check_machine("xeon-e5-2650")
    machine = dataclasses.replace(xeon, speeds=speeds)
    sweep = ((1 << 14, 90.0), (1 << 20, 30.0), (1 << 28, 10.0))
    return MachineReport(machine, "avx2", sweep, (Cliff(1 << 24, 30, 10),), 90.0, 250.0, None)


def recording(seconds, workers=1, *, disk=False):
    spans = [
        span
        for thread in (f"worker {number}" for number in range(workers))
        for span in (
            Span(thread, NODE, "dense", "up", 0, seconds / 2),
            Span(thread, NODE, DISK_STALL if disk else WAIT, "stop", seconds / 2, seconds),
        )
    ]
    if disk:
        spans += [Span(f"reader {n}", NODE, "read", "read", seconds / 2, seconds) for n in (0, 1)]
    return Timeline(tuple(spans), seconds, workers)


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


def test_the_roofline_names_its_kernels_without_overlap():
    (picture,) = roofline_answer(machine_report(), ("q4_0", 9.0)).pictures
    assert len(label_boxes(picture, KERNELS)) == len(KERNELS)
    assert_nothing_overlaps(picture, KERNELS, dots(picture, RED) + dots(picture, colour("other")))


def test_the_roofline_draws_the_roof_of_the_cache_that_fed_its_dots():
    report = dataclasses.replace(machine_report(), sweep=((1 << 18, 50.0), (1 << 28, 11.0)))
    (picture,) = roofline_answer(report, None).pictures
    roofs = {one.findtext("title"): one.get("points") for one in svg(picture).iter("polyline")}

    def dots_above(name):
        (x0, y0), (x1, y1) = (map(float, corner.split(",")) for corner in roofs[name].split())
        centres = dots(picture, RED) + dots(picture, colour("other"))
        return sum(y < y0 + (y1 - y0) * (x - x0) / (x1 - x0) - 1 for x, y in centres)

    assert dots_above("RAM roof") == sum(rate > 11 for rate in KERNELS.values())
    assert dots_above("cache roof") == 0


def test_quality_says_whose_it_is_and_rings_only_an_exact_checkpoint():
    study = recorded("quality")
    for answer in (quality_answer(study, ""), rewiring_answer(study)):
        assert "small shipped checkpoint" in answer.title and "TinyStories" in answer.caption
    cost = study["against_standard"]["held_out"]["ratios"]["arch2_4_combined"]
    assert f"({cost['low'] - 1:+.1%} to {cost['high'] - 1:+.1%})" in quality_answer(study, "").title
    assert not dots(quality_answer(study, "").pictures[0], RED)
    assert len(dots(quality_answer(study, "standard").pictures[0], RED)) == 1


def test_one_worker_in_ram_waits_neither_for_others_nor_for_a_disk():
    def shown(timeline, mode):
        return timeline_answer([("δe 0", timeline)], GRAPH, NO_DAG, None, mode).html()

    assert not re.search("each other|disk", shown(recording(0.01), "RAM"))
    assert "waited 50% of that time for the disk" in shown(recording(0.01, disk=True), "direct I/O")
    assert "each other" not in shown(recording(0.01, disk=True), "direct I/O")
    assert "50% of that time for each other" in shown(recording(0.01, 2), "RAM")


def test_timelines_share_one_scale_and_only_the_current_one_is_linked():
    current = recording(0.01)
    recordings = [("δe 2", current), ("δe 0", recording(0.03, disk=True))]
    answer = timeline_answer(recordings, GRAPH, NO_DAG, 0.01, "RAM")
    picture = answer.pictures[0]
    tasks = svg(picture).findall(f".//rect[@fill='{colour('dense')}'][title]")
    now, earlier = tasks
    assert float(earlier.get("width")) == pytest.approx(3 * float(now.get("width")), abs=0.1)
    assert now.get("x") == earlier.get("x")
    assert GRAPH.nodes[int(now.get("data-link"))].name == NODE and not earlier.get("data-link")
    assert "Earlier: δe 0 (30 ms)" in texts(picture)
    assert len(answer.rows) == len(current.spans)
    selectors = re.split(r",|\{.*?\} ?", answer.table_html.removeprefix("<style>"))[:-1]
    assert all(selector.startswith(".cf-panel:has(.cf-timeline)") for selector in selectors)


def cached_recording():
    """Experts that arrive in every way, for both nodes of a split layer."""
    ways = {
        "experts.0": ["hit"] * 3 + ["guess", "wasted"],
        "late_experts.0": ["hit", "read", "guess"],
    }
    spans = [
        Span("reader 0", node, "read", way, 0.001 * n, 0.001 * (n + (way != "hit")))
        for node in ways
        for n, way in enumerate(ways[node])
    ]
    spans.append(Span("worker 0", "experts.0", "experts", "guess router", 0, 0.001))
    return Timeline((*recording(0.01).spans, *spans), 0.01, 1)


def test_the_timeline_counts_and_draws_each_way_in_which_an_expert_arrives():
    graph = SPEC.replace(on_time_experts=1).graph
    answer = timeline_answer([("", cached_recording())], graph, NO_DAG, None, "direct I/O")
    assert answer.title.endswith(
        "It needed 7 experts: 4 found in the cache, 2 guessed and 1 read on demand, "
        "with 1 wasted read"
    )
    picture = answer.pictures[0]
    key = {"found in the cache", "right guess", "wasted read", "read on demand", "guessing"}
    assert key <= set(texts(picture))
    drawn = {
        way: svg(picture).findall(f".//rect[@fill='{colour(way)}'][title]")
        for way in ("hit", "guess", "wasted", "read")
    }
    assert [len(rects) for rects in drawn.values()] == [2, 2, 1, 1]
    three, one = (float(bar.get("height")) for bar in drawn["hit"])
    assert three == pytest.approx(3 * one, abs=0.2)
    places = {(rects[0].get("y"), rects[0].get("height")) for rects in drawn.values()}
    assert len(places) == 4  # so they can be told apart without their colours


def test_split_experts_share_a_band_and_keep_their_ranks():
    chosen = [{"e0": [3], "late": [1, 2], "e1": [0]}, {"e0": [1], "late": [3, 2], "e1": [0]}]
    answer = routing_answer(None, chosen, {"e0": 8, "e1": 8}, "random", {"e0": "late"})
    assert answer.title == "A token reads 4 of the 16 experts, but 2 tokens together read 4"
    assert answer.rows[2] == {"position": 0, "node": "late", "rank": 3, "expert": 2}
    assert {"added late", "top-3", "top-1"} <= set(texts(answer.pictures[0]))


def test_the_walk_follows_both_sliders():
    def activation_misses(tile):
        return l1_walk.frames(tile)[-1][1].misses[1]

    def drawn(tile):
        return l1_walk.walk_answer(l1_walk.frames(tile), 20, tile).pictures[0]

    taller = [(rows, 256) for rows in (8, 32, 128, 1024)]
    wider = [(128, columns) for columns in (32, 128, 512, 2048, 16384)]
    for tiles in (taller, wider):
        assert all(drawn(a) != drawn(b) for a, b in pairwise(tiles))
    usual = activation_misses((128, 256))
    assert activation_misses((1024, 256)) < usual < activation_misses((8, 256)) / 2
    assert activation_misses((128, 16384)) > 1.5 * usual
    frames = l1_walk.frames((128, 256))
    assert len(frames) == l1_walk.FRAMES and all(frame.done.all() for frame in frames[-1])
    assert frames[-1][0].misses[1] > 10 * usual


@pytest.mark.parametrize(
    ("gains", "has_dense", "unspoken", "named"),
    [
        ([[1, 1.4, 1.41]], True, "xpert|δe", "δd = 1"),
        ([[1], [1.1], [1.6]], False, "dense|δd", "δe = 2"),
    ],
)
def test_what_if_names_only_the_blocks_that_the_model_has(gains, has_dense, unspoken, named):
    kinds = {"has_dense": has_dense, "has_experts": not has_dense}
    answer = what_if_answer(gains, PLAIN, 2, disk="a disk of 0.5 GB/s", **kinds)
    assert not re.search(unspoken, answer.html() + str(answer.rows))
    assert named in answer.title and len(answer.rows) == 3


def test_traffic_counts_the_kv_cache_beside_the_weights():
    traffic = cflow.traffic(SPEC)
    plain = cflow.traffic(SPEC.replace(dense_delay=0, expert_delay=0))
    answer = traffic_answer(GRAPH, traffic, plain, 4, 3 << 20, 512)
    totals = {row["count"]: row["total_bytes"] for row in answer.rows}
    assert totals == {
        "streamed": traffic.streamed_bytes + (3 << 20),
        "layers": traffic.layer_bytes,
        "path": traffic.path_bytes,
        "law": 4.5 * 2**20,
    }
    assert "position 512, 3 MiB of KV cache" in answer.title and "2.00×" in answer.pictures[1].body
    kinds = "attention", "scan", "dense", "experts", "the rest", "KV cache", "the paper's formula"
    assert len(set(map(colour, kinds))) == len(kinds)


def test_without_a_tokenizer_the_columns_are_positions():
    answer = routing_answer(None, [{"e0": [3, 1]}] * 12, {"e0": 8}, "random")
    assert {"position in the text", "0", "5", "10"} <= set(texts(answer.pictures[0]))
    assert answer.rows[0] == {"position": 0, "node": "e0", "rank": 1, "expert": 3}
    assert len(svg(answer.pictures[0]).findall(f"rect[@fill='{GREEN}']")) == 12


def test_the_breakdown_has_a_row_for_each_operator():
    assert misses.breakdown_answer(MISSES).rows == [
        {"operator": "up", "l1": 700, "l2": 200, "l3": None},
        {"operator": "down", "l1": 200, "l2": 100, "l3": None},
    ]


def test_a_long_loss_curve_ends_at_its_newest_step():
    training = [(step, 5.0) for step in range(1, 2002)]
    picture = loss_chart(training, [(2001, 5.0)], 4000)
    corners = next(svg(picture).iter("polyline")).get("points").split()
    assert len(corners) <= 500
    assert tuple(map(float, corners[-1].split(","))) == dots(picture, RED)[0]


def every_answer():
    report, quality = machine_report(), recorded("quality")
    layout = Layout.of(GRAPH, lambda tensor: quant_for(tensor, "q4_0"), (128, 256))
    tiles = [TilePoint(tile, 1000, 5.0) for tile in product((16, 64), (64, 256))]
    timelines = [(HOSTILE, recording(0.01, 16, disk=True))] * 3
    yield sweep_answer(report)
    yield roofline_answer(report, None)
    yield quality_answer(quality, HOSTILE)
    yield rewiring_answer(quality)
    yield from (study_answer(study, "Recorded") for study in recorded("neighbours").values())
    yield scorecard_answer(recorded("claims") | {"cpu": HOSTILE}, "Recorded")
    yield tile_map_answer(tiles)
    yield routing_answer([HOSTILE], [{HOSTILE: [0]}], {HOSTILE: 2}, HOSTILE)
    yield layout_answer(GRAPH, {HOSTILE: layout})
    yield what_if_answer([[1, 1], [1, 2]], PLAIN, 1, disk=HOSTILE, has_dense=True, has_experts=True)
    yield misses.tiles_against_rows_answer(MISSES, MISSES, HOSTILE, 4096, report.machine)
    yield misses.papers_matrix_answer(MISSES, MISSES, HOSTILE)
    yield misses.breakdown_answer(MISSES)
    yield misses.counters_answer(Counters({"L1 read misses": 5.0}, {"cycles": HOSTILE}), MISSES)
    yield misses.counters_answer(Counters({}, {"cycles": HOSTILE}), MISSES)
    yield traffic_answer(GRAPH, cflow.traffic(SPEC), None, 4, 0, 0)
    yield timeline_answer(timelines, GRAPH, NO_DAG, None, HOSTILE)
    yield timeline_answer([("", cached_recording())] * 3, GRAPH, NO_DAG, None, "direct I/O")
    yield expert_cache_answer([CachePoint(0, 0, 0), CachePoint(9, 1, 1)], None, 8, HOSTILE)
    yield l1_walk.walk_answer(l1_walk.frames("row_major"), 0, "row_major")


def test_every_answer_gives_its_basis_and_its_numbers_and_saves_as_xml():
    for answer in every_answer():
        assert re.search("analytic|simulated|predicted|measured|recorded", answer.caption, re.I)
        assert answer.rows and len({tuple(row) for row in answer.rows}) == 1
        assert all(picture.width <= 600 for picture in answer.pictures)
        assert sum(picture.height for picture in answer.pictures) <= 360
        assert "<script" not in answer.html()
        ElementTree.fromstring(svg_file([answer]).encode())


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
