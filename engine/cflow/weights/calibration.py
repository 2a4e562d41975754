"""Better Q4_0 in the same bytes: it searches for each quant block's best scale.

An error in a weight matters as much as the activation that it multiplies. So the scale is the
one that minimises Σ importance * (weight - scale * code)², where a column's importance is its
mean squared activation on some text.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cflow.model.nodes import Tensor
from cflow.quants import q4_0
from cflow.quants.base import in_blocks
from cflow.quants.formats import Blocks, Floats, quantise
from cflow.simd.jit import jitted
from cflow.weights.sources import Derived

# What the quant block's extreme weight is scaled to before rounding. Plain rounding uses -8.
_TARGETS = np.concatenate([np.linspace(-9.4, -6.6, 15), np.linspace(6.6, 7.4, 5)]).astype(
    np.float32
)


@dataclass
class Calibrated(Derived):
    """Another source, rounded to Q4_0 with the scales that suit its columns' importance."""

    importance: dict[str, Floats]  # by tensor, for each of its columns
    exceptions: dict[str, str] = field(default_factory=dict)  # a matrix's name -> its own format

    def quant_of(self, tensor: Tensor) -> str:
        return self.exceptions.get(tensor.name, q4_0.QUANT.name)

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        values = self.source.read(tensor, expert, rows)
        if tensor.kind != "matrix":
            return values
        # An embedding has no importance: it is looked up, not multiplied.
        if tensor.name not in self.importance or self.quant_of(tensor) != q4_0.QUANT.name:
            return quantise(values, self.quant_of(tensor))
        floats = values.floats(tensor.shape[1]) if isinstance(values, Blocks) else values
        return weighted_q4_0(floats, self.importance[tensor.name])


def weighted_q4_0(values: Floats, importance: Floats) -> Blocks:
    blocks = in_blocks(values)
    scales = np.empty(blocks.shape[:2], np.float32)
    codes = np.empty(blocks.shape, np.uint8)
    # A column that was silent on this text may not be on another, so none counts for nothing.
    weights = in_blocks((importance + 1e-4 * importance.mean() + 1e-20)[None].astype(np.float32))[0]
    _search(blocks, weights, _TARGETS, scales, codes)
    return Blocks(q4_0.QUANT.name, scales.astype(np.float16), q4_0.packed(codes))


@jitted
def _search(
    blocks: Floats, importance: Floats, targets: Floats, scales: Floats, codes: NDArray[np.uint8]
) -> None:
    """Try each target, and keep each quant block's best. For given codes the best scale is Σ w·x·q
    / Σ w·q², and it saves (Σ w·x·q)² / Σ w·q²."""
    inverses, products, squares = np.empty((3, len(targets)), np.float32)
    low, high = np.float32(-8), np.float32(7)
    for row in range(blocks.shape[0]):
        for block in range(blocks.shape[1]):
            x = blocks[row, block]
            w = importance[block]
            extreme = np.float32(0)
            for j in range(32):
                extreme = x[j] if abs(x[j]) > abs(extreme) else extreme
            for t in range(len(targets)):
                inverses[t] = targets[t] / extreme if abs(extreme) > 1e-20 else 0
                products[t] = squares[t] = 0
            for j in range(32):
                for t in range(len(targets)):  # innermost, so that it becomes vector code
                    q = min(max(np.rint(x[j] * inverses[t]), low), high)
                    products[t] += w[j] * x[j] * q
                    squares[t] += w[j] * q * q
            best, saving = 0, 0.0
            for t in range(len(targets)):
                if squares[t] > 0 and products[t] * (products[t] / squares[t]) > saving:
                    best = t
                    saving = products[t] * (products[t] / squares[t])
            scales[row, block] = products[best] / squares[best] if saving else 0
            for j in range(32):
                codes[row, block, j] = (
                    np.int32(min(max(np.rint(x[j] * inverses[best]), low), high)) + 8
                )
