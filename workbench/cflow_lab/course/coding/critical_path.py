"""Lesson 5's exercise: `critical_path(costs, inputs)`, on random DAGs and on a real model's."""

from collections.abc import Callable
from functools import partial

import numpy as np

import cflow
from cflow.host.units import MIB
from cflow_lab.course.coding.trial import Case, Function, expect_numbers

Costs = dict[str, float]
Inputs = dict[str, list[str]]
_NAMES = "abcdefghijklmnopq"


def try_critical_path(function: Function) -> None:
    random = np.random.default_rng(5)
    cases = [_random_dag(random, blocks) for blocks in (1, 3, 4, 4, 5, 5, 7, 11, 13, 17)]
    rights = [max(_totals(**case.arguments).values()) for case in cases]
    for delay in (0, 1):
        spec = cflow.preset("standard", size="paper", layers=3, dense_delay=delay)
        nodes = spec.graph.nodes
        costs = {node.name: node.paper_weights / 2 / MIB for node in nodes}  # at 4 bits a weight
        inputs = {node.name: list(node.inputs) for node in nodes}
        cases.append(Case(f"a model with δd = {delay}", {"costs": costs, "inputs": inputs}))
        rights.append(cflow.traffic(spec).path_bytes / MIB)
    expect_numbers(function, cases, rights, _SLIPS)


def _random_dag(random: np.random.Generator, blocks: int) -> Case:
    """A DAG that may have several starts and ends, equal costs, and costs of 0."""
    names = random.permutation(list(_NAMES[:blocks])).tolist()
    costs = {name: int(random.integers(8)) for name in names}
    inputs = {
        name: [earlier for earlier in names[:place] if random.random() < 0.4]
        for place, name in enumerate(names)
    }
    about = f"costs = {costs} and inputs = {inputs}" if blocks <= 7 else f"{blocks} blocks"
    return Case(about, {"costs": costs, "inputs": inputs})


def _totals(costs: Costs, inputs: Inputs, join: Callable[[list[float]], float] = max) -> Costs:
    """The cost of the heaviest chain that ends at each block, unless `join` is another function."""
    totals: Costs = {}
    for name, cost in costs.items():
        totals[name] = cost + join([totals[earlier] for earlier in inputs[name]] or [0])
    return totals


def _joined_by(join: Callable[[list[float]], float], costs: Costs, inputs: Inputs) -> float:
    return max(_totals(costs, inputs, join).values())


_SLIPS: dict[str, Function] = {
    "That is the sum of all the blocks. Only those of one chain count.": lambda costs, _: sum(
        costs.values()
    ),
    "Inputs run at the same time, so take their largest total and not their sum.": partial(
        _joined_by, sum
    ),
    "A block must wait for the slowest of its inputs, and not the fastest.": partial(
        _joined_by, min
    ),
    "That is the chain which ends at the last block. The heaviest may end at any block.": (
        lambda costs, inputs: list(_totals(costs, inputs).values())[-1]
    ),
    "You counted the blocks of the longest chain. Add up their costs.": lambda costs, inputs: (
        _joined_by(max, dict.fromkeys(costs, 1), inputs)
    ),
    "You looked only one step back. Use an input's total, and not just its own cost.": (
        lambda costs, inputs: max(
            costs[name] + max(map(costs.get, inputs[name]), default=0) for name in costs
        )
    ),
}
