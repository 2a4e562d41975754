"""One node's forward pass on the whole calibration text, whose windows lie one after another."""

from collections.abc import Callable, Sequence

import numpy as np

from cflow.blocks.embedding.node import Embedding
from cflow.model.maths import Floats
from cflow.quants.formats import Blocks
from cflow.weights.sources import Source, row_chunks


def by_window(function: Callable[[Floats], Floats], x: Floats, lengths: Sequence[int]) -> Floats:
    """`function` of each window of x [token, width], since each starts from an empty context."""
    return np.vstack([function(window) for window in np.split(x, np.cumsum(lengths)[:-1])])


def embed(node: Embedding, source: Source, windows: Sequence[Sequence[int]]) -> Floats:
    """The embedding's output. Its whole table would be large, so only the text's rows are kept."""
    tensors = node.tensors()
    table = tensors.pop("table")
    used, kept = np.unique(np.concatenate(windows)), []
    for rows in row_chunks(table):
        part = source.read(table, None, rows)
        floats = part.floats(node.width) if isinstance(part, Blocks) else part
        kept.append(floats[used[(rows.start <= used) & (used < rows.stop)] - rows.start])
    w = {role: source.floats(tensor) for role, tensor in tensors.items()} | {
        "table": np.vstack(kept)
    }
    return np.vstack([node.forward(w, np.searchsorted(used, ids)) for ids in windows])
