import re
from dataclasses import replace
from itertools import product
from xml.etree import ElementTree

import cflow
from cflow.analysis.expert_hits import CachePoint
from cflow.measure.counters import Counters
from cflow.studies.recorded import recorded
from cflow.studies.scorecard import recorded_scorecard
from cflow.studies.small_studies import TilePoint
from cflow.weights.layout import Layout
from cflow.weights.sources import quant_for
from cflow_lab.drawing.answer import Picture
from cflow_lab.drawing.picture_files import svg_file
from cflow_lab.views.caches import l1_walk, misses
from cflow_lab.views.caches.layout import layout_answer
from cflow_lab.views.caches.tile_map import tile_map_answer
from cflow_lab.views.caches.tiles_against_rows import tiles_against_rows_answer
from cflow_lab.views.caches.traffic import traffic_answer
from cflow_lab.views.claims.designs import claim_answer
from cflow_lab.views.claims.scorecard import scorecard_answer
from cflow_lab.views.hardware.machine import roofline_answer, sweep_answer
from cflow_lab.views.hardware.what_if import what_if_answer
from cflow_lab.views.quality.recorded_study import quality_answer, rewiring_answer
from cflow_lab.views.token.expert_cache import expert_cache_answer
from cflow_lab.views.token.experts import routing_answer
from cflow_lab.views.token.timeline import timeline_answer
from lab import figures
from made_up import GRAPH, MISSES, NO_DAG, PLAIN, SPEC, cached_recording, machine_report, recording

HOSTILE = "<script>\"&'\x00\x1b\ud800</svg>"


def every_answer():
    report, quality = machine_report(), recorded("quality")
    layout = Layout.of(GRAPH, lambda tensor: quant_for(tensor, "q4_0"), (128, 256))
    tiles = [TilePoint(tile, 1000, 5.0) for tile in product((16, 64), (64, 256))]
    timelines = [(HOSTILE, recording(0.01, 16, disk=True))] * 3
    yield sweep_answer(report)
    yield roofline_answer(report, None)
    yield quality_answer(quality, HOSTILE)
    yield rewiring_answer(quality)
    yield from (claim_answer(one, "Recorded") for one in recorded_scorecard().claims if one.plots)
    yield scorecard_answer(replace(recorded_scorecard(), cpu=HOSTILE), "Recorded")
    yield tile_map_answer(tiles, cflow.machine())
    yield routing_answer([HOSTILE], [{HOSTILE: [0]}], {HOSTILE: 2}, HOSTILE)
    yield layout_answer(GRAPH, {HOSTILE: layout})
    yield what_if_answer([[1, 1], [1, 2]], PLAIN, 1, disk=HOSTILE, has_dense=True, has_experts=True)
    yield tiles_against_rows_answer(MISSES, MISSES, HOSTILE, 4096, report.machine)
    yield misses.papers_matrix_answer(MISSES, MISSES, HOSTILE)
    yield misses.breakdown_answer(MISSES, cflow.machine())
    yield misses.counters_answer(Counters({"L1 read misses": 5.0}, {"cycles": HOSTILE}), MISSES)
    yield misses.counters_answer(Counters({}, {"cycles": HOSTILE}), MISSES)
    yield traffic_answer(GRAPH, cflow.traffic(SPEC), None, 4, 0, 0)
    yield timeline_answer(timelines, GRAPH, NO_DAG, None, HOSTILE)
    yield timeline_answer([("", cached_recording())] * 3, GRAPH, NO_DAG, None, "direct I/O")
    curve = [CachePoint(0, 0, 0), CachePoint(9, 1, 1)]
    curves = dict.fromkeys(["hit_rate", "lru_hit_rate", "optimal_hit_rate"], curve)
    yield expert_cache_answer(curves, None, 8, HOSTILE)
    yield l1_walk.walk_answer(l1_walk.snapshots((128, 256)), 0, (128, 256))


def height_on_a_laptop(picture):
    """A tab is 700 px wide there. A diagram is scaled up to fill it, and a chart is not."""
    return picture.height * (700 / 600 if isinstance(picture, Picture) else 1)


def test_every_answer_gives_its_basis_and_its_numbers_and_saves_as_xml():
    for answer in every_answer():
        assert re.search("analytic|simulated|predicted|measured|recorded", answer.caption, re.I)
        assert answer.rows and len({tuple(row) for row in answer.rows}) == 1
        rows = [getattr(picture, "parts", [picture]) for picture in answer.pictures]
        assert all(sum(one.width for one in row) <= 600 for row in rows)
        assert sum(max(map(height_on_a_laptop, row)) for row in rows) <= 420
        assert "<script" not in answer.html()
        ElementTree.fromstring(svg_file([answer]).encode())


def test_every_chart_is_a_valid_figure_with_a_named_axis_a_legend_and_hover_texts():
    for answer in every_answer():
        for figure in figures(answer.html()):
            assert figure.layout.xaxis.title.text or figure.layout.yaxis.title.text
            assert any(trace.name and trace.showlegend is not False for trace in figure.data)
            assert all(trace.hovertext is not None or trace.hovertemplate for trace in figure.data)
