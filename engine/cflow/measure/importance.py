"""Calibration: watching which inputs of each matrix are large on a text."""

from collections import defaultdict

import numpy as np

from cflow.errors import require
from cflow.kernels.matvec import Matvec
from cflow.measure.quality import Text, scored_windows
from cflow.model.model import Model
from cflow.model.weighted_rounding import Calibrated
from cflow.model.weights import Progress
from cflow.runtime.engine import Engine
from cflow.runtime.plan import Ref
from cflow.runtime.planner import make_plan

_CONTEXT, _ROWS = 512, 32


def calibrate(
    model: Model, text: Text, *, max_tokens: int = 4096, progress: Progress | None = None
) -> Model:
    """The model in Q4_0, with each block's scale chosen to do the least harm on `text`."""
    windows = [ids[:-1] for ids, _ in scored_windows(model, text, _CONTEXT, max_tokens)]
    require(windows, "The text is too short to calibrate on. Give a few thousand tokens.")
    require(
        "q4_0" not in model.quant,
        "These weights are rounded to Q4_0 already. Calibrate the original, loaded without quant.",
    )
    graph, done = model.spec._graph, 0
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
    with Engine(
        model.replace(quant="q8_0"), activations="f32", schedule="barrier", context=_CONTEXT
    ) as engine:
        executor = engine._executor
        plan = make_plan(graph, executor.packed.layout, executor.options, _ROWS, keep_all=True)
        program = executor.bind(plan)
        for ids in windows:
            for start in range(0, len(ids), _ROWS):
                rows = [(ids[at], at, 0) for at in range(start, min(start + _ROWS, len(ids)))]
                executor.run(program, [rows], 0)
                for task in plan.tasks:
                    if not isinstance(op := task.operands, Matvec):
                        continue
                    node = graph[task.node]
                    fused = plan.layout.entries_of(node)[
                        "table" if node.kind == "head" else task.operator
                    ].fused
                    count = len(rows) * (
                        plan.ports[0].chosen[node.name][1] if op.slots and not op.function else 1
                    )
                    x = program.view(Ref(op.x), count * op.x_stride // 4, np.float32).reshape(
                        count, -1
                    )
                    seen = np.square(x[:, : fused.parts[0].shape[1]]).sum(axis=0)
                    for part in fused.parts:  # a node's experts share one importance
                        squares[part.name] = squares[part.name] + seen
                done += len(rows)
                if progress:
                    progress(done, sum(map(len, windows)))
    importance = {name: (total / done).astype(np.float32) for name, total in squares.items()}
    source = Calibrated(model._weights.source, importance)
    return Model(model.spec, source, model.tokenizer, model._card, model._trained_graph)
