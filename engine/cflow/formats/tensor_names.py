"""What the readers of GGUF and of safetensors share, to find our tensors among a file's."""

import numpy as np
from numpy.typing import NDArray

from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec


def stored_rows(rows: NDArray[np.int64], runs: tuple[int, ...], part: int) -> NDArray[np.int64]:
    """Where these rows of one part lie in a tensor whose parts take turns, with those `runs`."""
    turns, within = np.divmod(rows, runs[part])
    return turns * sum(runs) + sum(runs[:part]) + within


def key_of(tensor: Tensor) -> tuple[str, str | None]:
    """Our tensor's key in a table of stored names, and its layer: "dense.3.up_bias" gives
    ("dense.up", "3")."""
    words = tensor.name.removesuffix("_bias").split(".")
    layer = words.pop(1) if len(words) == 3 else None
    return ".".join(words), layer


def with_spare_tensors(spec: ModelSpec) -> ModelSpec:
    """The spec whose tensors a file may hold. A layer that reads another's KV cache may still have
    matrices for keys and values of its own, which nothing uses."""
    return spec.replace(shared_kv_layers=0) if spec.shared_kv_layers else spec
