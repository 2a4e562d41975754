"""The KV cache's bytes, against the plan's own count."""

import pytest

import cflow
from cflow.analysis.cost import kv_bytes
from cflow.analysis.dry_run import decode_plan
from cflow.analysis.model_bytes import kv_cache_bytes
from cflow.plan.plan import Arena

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


def test_any_number_of_bits_or_a_quant():
    spec = cflow.preset("standard")
    four, scaled = cflow.traffic(spec), cflow.traffic(spec, bits=4.5)
    assert scaled.layer_bytes == four.layer_bytes * 4.5 / 4
    assert scaled.streamed_bytes == four.streamed_bytes  # Q4_0 takes 4.5 bits with its scales
    assert cflow.traffic(spec, bits=16).path_bytes == 4 * four.path_bytes
    assert cflow.traffic(spec, quant="q4_0") == four
    for options in ({"bits": 0}, {"bits": "4"}, {"quant": "q9"}, {"bits": 4, "quant": "q4_0"}):
        with pytest.raises(cflow.CflowError):
            cflow.traffic(spec, **options)


def test_a_mix_lies_between_its_formats():
    spec = cflow.preset("standard")
    low, mix, high = (cflow.traffic(spec, quant=quant) for quant in ("q4_k", "Q4_K_M", "q6_k"))
    assert low.layer_bytes < mix.layer_bytes < high.layer_bytes
    assert low.streamed_bytes < mix.streamed_bytes < high.streamed_bytes
