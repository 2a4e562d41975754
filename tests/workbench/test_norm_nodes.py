"""A norm that is a node of its own, in the DAG and in the exported program."""

import cflow
from cflow_lab.drawing.dag import dag, step_count
from cflow_lab.session.python_source import spec_source
from cflow_lab.views.overview.node_details import node_details


def post_norm(net):
    x = net.embedding()
    for _ in net.layers():
        x = net.norm(x + net.dense(x))
    return net.head(x)


SPEC = cflow.preset("standard", size="tiny", layers=2, wiring=post_norm)


def test_the_dag_draws_and_describes_a_norm():
    assert 'data-click="node:norm.1"' in dag(SPEC.graph, ()).body
    assert step_count(SPEC.graph) == 4
    assert "RMS norm of 96 numbers" in node_details(SPEC.graph["norm.1"], (384, 0), None, None)


def test_the_exported_program_builds_the_same_norms():
    names = {"cflow": cflow}
    exec(spec_source(SPEC), names)
    assert names["spec"].graph == SPEC.graph
