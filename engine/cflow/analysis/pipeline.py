"""Cache-resident inference, predicted: a model cut into stages, each in one socket's cache.

A stage takes its bytes over the bandwidth of wherever they fit, or its arithmetic if that is
slower. With p stages a token passes through all p, and a batch leaves every stage time. Keeping
all stages busy takes p batches in flight, so a stage's KV cache does not shrink with p: it has
1/p of the layers, for p times the sequences.
"""

from typing import Any

from cflow.analysis.cost import Prediction, kv_bytes, overlapped
from cflow.analysis.dry_run import decode_plan
from cflow.analysis.rates import batch_cost, kernel_gb_per_second, memory_rate
from cflow.errors import check_int
from cflow.host.machine import Machine
from cflow.weights.model import Model

_HOP_SECONDS = 1e-6  # for a token's activations to reach the next socket


def predict_pipeline(
    machine: Machine, model: Model, position: int, stages: int, options: dict[str, Any]
) -> Prediction:
    speeds = machine.speeds
    check_int("sockets", stages, 1, model.spec.layers, "a stage needs at least one layer")
    plan = decode_plan(model, machine, position, {"threads": machine.cores} | options)
    cores, batch = plan.options.threads, plan.tokens
    check_int("threads", cores, 1, machine.cores, "the cores of one socket")
    assert speeds
    weights = sum(task.weight_bytes for task in plan.tasks) / stages
    cached = sum(kv_bytes(task, batch, position) for task in plan.tasks)  # held by each stage
    moving = (weights + cached / stages) / memory_rate(machine, weights + cached, cores, cores)
    how = plan.options.activations, isinstance(plan.options.tile, str)
    digesting = sum(
        batch_cost(speeds, task.quant, batch)
        * task.weight_bytes
        / (1e9 * kernel_gb_per_second(speeds, task.quant, *how))
        for task in plan.tasks
        if task.quant
    )
    arithmetic = digesting / stages
    arithmetic += speeds.attend_seconds * cached / stages / plan.options.kv_bytes
    work = overlapped(arithmetic, moving) / cores
    steps = len({(task.node, task.operator) for task in plan.tasks}) / stages
    stage = work + steps * (speeds.wait_seconds + speeds.small_task_seconds) + _HOP_SECONDS
    return Prediction(
        batch / stage, stages * stage, work / stage, f"{stages} × {machine.name}", True
    )
