"""Calibration: watching which inputs of each matrix are large on a text."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from cflow.blocks.experts.node import Experts
from cflow.errors import check_callback, require
from cflow.kernels.product import Matvec
from cflow.measure.windows import Tally, scored_windows
from cflow.model.graph import Graph
from cflow.plan.plan import Ref
from cflow.runtime.engine import Engine
from cflow.runtime.program import Program
from cflow.text.corpus import Text
from cflow.weights.calibration import Calibrated
from cflow.weights.model import Model, check_model, check_part_quants, spared_head_quant
from cflow.weights.sources import Progress

_CONTEXT = 512


def calibrate(
    model: Model,
    text: Text,
    *,
    head_quant: str | None = None,
    max_tokens: int = 4096,
    progress: Progress | None = None,
) -> Model:
    """The model in Q4_0, with each block's scale chosen to do the least harm on `text`."""
    check_callback("progress", progress)
    check_part_quants(head_quant=head_quant)
    check_model(model)
    context = model.spec.context_within(_CONTEXT)
    windows = [ids[:-1] for ids in scored_windows(model, text, context, max_tokens)]
    require(windows, "The text is too short to calibrate on. Give a few thousand tokens.")
    require(
        "q4_0" not in model.quant,
        "These weights are rounded to Q4_0 already. Calibrate the original, loaded without quant.",
    )
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
    tally = Tally(sum(map(len, windows)), progress)
    watched = model.replace(quant="q8_0")
    with (
        Engine(watched, activations="f32", schedule="barrier", context=context) as engine,
        engine.take_over() as executor,
    ):
        for ids in windows:
            for program, positions in executor.watch(ids):
                for name, x in _inputs(program, executor.graph, len(positions)):
                    squares[name] = squares[name] + np.square(x).sum(axis=0)
                tally.add(len(positions))
    importance = {name: (sums / tally.done).astype(np.float32) for name, sums in squares.items()}
    calibrated = model.with_weights(Calibrated(model.weights.source, importance))
    return calibrated.replace(head_quant=head_quant or spared_head_quant(model, "q4_0"))


def _inputs(program: Program, graph: Graph, tokens: int) -> Iterator[tuple[str, np.ndarray]]:
    """What each matrix met in the latest step, as [token, column]. Experts count as one."""
    for task in program.plan.tasks:
        op, node = task.operands, graph[task.node]
        if not isinstance(op, Matvec):
            continue
        role = "table" if node is graph.nodes[-1] else task.operator
        # Experts share their first input, and then each has a hidden vector of its own.
        count = tokens * node.top_k if isinstance(node, Experts) and role == "down" else tokens
        x = program.view(Ref(op.x.address), count * op.x.stride // 4, np.float32).reshape(count, -1)
        for part in program.plan.layout.entries_of(node)[role].fused.parts:
            yield part.name, x[:, : part.shape[1]]
