import re
from xml.etree import ElementTree

import pytest

import cflow
import cflow_lab
from cflow_lab.drawing.dag import steps_of
from cflow_lab.widgets.assembly import descendants
from cflow_lab.widgets.download import Download
from lab import MARKUP, markup, open_view, press


def downloaded(view, label):
    buttons = (w for w in descendants(view) if isinstance(w, Download))
    return next(one for one in buttons if label in one.label).content()


def test_the_dag_draws_the_graphs_own_edges_and_lights_its_path():
    def own(net):
        x = net.embedding()
        return net.head(x + net.dense(x, name=MARKUP) + net.attention(x))

    for spec in (cflow.preset("arch2_4_combined", layers=32), cflow.preset("standard", wiring=own)):
        svg, path = markup(cflow_lab.view("dag", spec)), cflow.traffic(spec).critical_path
        assert svg.count("<path") == sum(len(node.inputs) for node in spec.graph.nodes)
        assert len(re.findall('<path [^>]*stroke="#e41a1c"', svg)) == len(path) - 1
        assert MARKUP not in svg
    for undelayed in ("standard", "arch1", "arch5", "ssm_ternary_moe"):
        assert "(delayed)" not in markup(cflow_lab.view("dag", preset=undelayed))
    svg = markup(cflow_lab.view("dag", cflow.preset("arch2_4_combined", layers=3)))
    assert set(re.findall(r"<title>(\S+) reads (\S+) .delayed", svg)) == {
        ("dense.0", "embedding"), ("dense.1", "h[0]"), ("dense.2", "h[1]"),
        ("x[3]", "experts.0"), ("final", "experts.1"), ("final", "experts.2"),
    }  # fmt: skip


@pytest.mark.parametrize("delays", [(0, 0), (1, 0), (0, 2), (1, 2), (3, 1)])
def test_blocks_in_one_column_never_wait_for_each_other(delays):
    graph = cflow.preset("standard", dense_delay=delays[0], expert_delay=delays[1]).graph
    steps, needs = steps_of(graph), {}
    for node in graph.nodes:
        needs[node.name] = set(node.inputs).union(*(needs[name] for name in node.inputs))
        if node.kind != "sum":
            assert all(steps[name] < steps[node.name] for name in needs[node.name])
    assert (steps["dense.3"] == steps["experts.2"]) == (delays[0] > 0)


def test_the_dag_fills_its_width_and_a_delay_shortens_its_bar():
    ends, bars = [], []
    for dense, experts in ((0, 0), (1, 0), (1, 2)):
        view = cflow_lab.view("dag", preset="standard", dense_delay=dense, expert_delay=experts)
        svg = ElementTree.fromstring(re.search("<svg.*</svg>", markup(view))[0])
        ends += [float(text.get("x")) for text in svg.iter("text") if text.text == "out"]
        bars += [float(r.get("width")) for r in svg.iter("rect") if r.get("fill") == "#e41a1c"]
    assert min(ends) > 0.94 * 600
    assert [18 * bar / bars[0] for bar in bars] == pytest.approx([18, 12, 7], abs=0.01)


def test_a_deep_dag_is_seen_whole_and_can_be_zoomed():
    view = cflow_lab.view("dag", cflow.preset("standard", layers=30))
    assert 'viewBox="0 0 600 ' in markup(view)
    assert ">D29<" not in markup(view)  # no room for labels
    for _ in range(3):
        press(view, "+")
    assert ">D29<" in markup(view)


def test_the_dag_downloads_as_an_svg_that_stands_alone(bench):
    svg = downloaded(open_view(bench, "share"), "DAG")
    labels = {text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")}
    assert {"in", "out", "A0", "D3", "E5"} <= labels
    assert "var(--" not in svg
