"""The KV cache's bytes, against the plan's own count."""

import pytest

import cflow
from cflow.analysis.cost import kv_bytes
from cflow.analysis.subject import decode_plan
from cflow.analysis.traffic import kv_cache_bytes
from cflow.tasks.plan import Arena

XEON = cflow.machine("xeon-e5-2650")


@pytest.mark.parametrize("quant", ["f32", "q4_0"])
@pytest.mark.parametrize("position", [0, 255, 256, 1000])
@pytest.mark.parametrize("changes", [{}, {"window": None, "kv_heads": 1, "head_dim": 40}])
def test_each_node_reads_what_its_tasks_do(quant, position, changes):
    spec = cflow.preset("standard", size="tiny", layers=2, **changes)
    plan = decode_plan(cflow.random_model(spec, quant=quant), XEON, position, {"threads": 3})
    for node in spec.graph.nodes:
        planned = sum(kv_bytes(task, 1, position) for task in plan.tasks if task.node == node.name)
        assert kv_cache_bytes(node, position, quant) == planned
        assert bool(planned) == (node.kind == "attention")


def test_a_scan_reads_its_whole_state_at_any_position():
    spec = cflow.preset("ssm_ternary_moe", size="tiny", layers=2)  # no attention among these
    plan = decode_plan(cflow.random_model(spec), XEON, 0, {})
    for position in (0, 5000):
        read = sum(kv_cache_bytes(node, position, "q4_0") for node in spec.graph.nodes)
        assert read == plan.sizes[Arena.KV_CACHE] > 0
