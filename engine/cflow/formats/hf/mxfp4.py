"""MXFP4 as a safetensors checkpoint has it: a matrix is two tensors of bytes.

`name_blocks` holds 16 bytes for each 32 weights, and `name_scales` their shared power of two. Those
are the very numbers of our format, so nothing is rounded. Only the order of the codes differs.
"""

import numpy as np

from cflow.families.family import Config
from cflow.host.memory import Bytes
from cflow.quants import q4_0
from cflow.quants.formats import BLOCK, Blocks


def is_declared(config: Config) -> bool:
    """Whether a config.json says that its experts are stored in this way."""
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"


def shapes(shape: list[int]) -> tuple[list[int], list[int]]:
    """The shapes of the codes and of the scales that hold weights of this shape."""
    blocks = [*shape[:-1], -(-shape[-1] // BLOCK)]
    return [*blocks, BLOCK // 2], blocks


def to_blocks(codes: Bytes, scales: Bytes) -> Blocks:
    """Some rows, from [row, block, byte] and [row, block]. A byte holds two neighbouring weights,
    the first in its lower half."""
    in_order = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, BLOCK)
    return Blocks("mxfp4", scales, q4_0.packed(in_order))
