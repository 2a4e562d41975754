"""Calibration: watching which inputs of each matrix are large on a text."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from cflow.errors import check_callback, require
from cflow.formats.corpus import Text
from cflow.kernels.matvec import Matvec
from cflow.measure.quality import scored_windows
from cflow.model.graph import Graph
from cflow.model.nodes import Experts
from cflow.runtime.engine import Engine
from cflow.runtime.planner import make_plan
from cflow.runtime.program import Program
from cflow.tasks.plan import Ref
from cflow.weights.calibration import Calibrated
from cflow.weights.model import Model
from cflow.weights.sources import Progress

_CONTEXT, _ROWS = 512, 32


def calibrate(
    model: Model, text: Text, *, max_tokens: int = 4096, progress: Progress | None = None
) -> Model:
    """The model in Q4_0, with each block's scale chosen to do the least harm on `text`."""
    check_callback("progress", progress)
    scored = scored_windows(model, text, _CONTEXT, max_tokens, count_bytes=False)
    windows = [ids[:-1] for ids, _ in scored]
    require(windows, "The text is too short to calibrate on. Give a few thousand tokens.")
    require(
        "q4_0" not in model.quant,
        "These weights are rounded to Q4_0 already. Calibrate the original, loaded without quant.",
    )
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
    done, total = 0, sum(map(len, windows))
    watched = model.replace(quant="q8_0")
    with Engine(watched, activations="f32", schedule="barrier", context=_CONTEXT) as engine:
        executor = engine._executor
        graph, layout = executor.graph, executor.packed.layout
        program = executor.bind(make_plan(graph, layout, executor.options, _ROWS, keep_all=True))
        for ids in windows:
            for start in range(0, len(ids), _ROWS):
                rows = [(ids[at], at, 0) for at in range(start, min(start + _ROWS, len(ids)))]
                executor.run(program, [rows], 0)
                for name, x in _inputs(program, graph, len(rows)):
                    squares[name] = squares[name] + np.square(x).sum(axis=0)
                done += len(rows)
                if progress:
                    progress(done, total)
    importance = {name: (summed / done).astype(np.float32) for name, summed in squares.items()}
    return model.with_weights(Calibrated(model.weights.source, importance))


def _inputs(program: Program, graph: Graph, rows: int) -> Iterator[tuple[str, np.ndarray]]:
    """What each matrix met in the latest step, as [row, column]. A node's experts count as one."""
    for task in program.plan.tasks:
        op, node = task.operands, graph[task.node]
        if not isinstance(op, Matvec):
            continue
        role = "table" if node.kind == "head" else task.operator
        # Experts share their first input, and then each has a hidden row of its own.
        count = rows * node.top_k if isinstance(node, Experts) and role == "down" else rows
        x = program.view(Ref(op.x), count * op.x_stride // 4, np.float32).reshape(count, -1)
        for part in program.plan.layout.entries_of(node)[role].fused.parts:
            yield part.name, x[:, : part.shape[1]]
