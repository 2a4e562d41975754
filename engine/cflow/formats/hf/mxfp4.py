"""MXFP4 as a safetensors checkpoint has it: a matrix is two tensors of bytes.

`name_blocks` holds 16 bytes for each 32 weights, and `name_scales` their shared power of two. Those
are the very numbers of our format, so nothing is rounded. Only the order of the codes differs.
"""

from dataclasses import dataclass

import numpy as np

from cflow.families.family import Config
from cflow.host.memory import Bytes
from cflow.quants.formats import BLOCK
from cflow.simd.jit import jitted
from cflow.weights.retiling import FilePlace

_CODE_BYTES = BLOCK // 2
_BLOCK_BYTES = 1 + _CODE_BYTES


def is_declared(config: Config) -> bool:
    """Whether a config.json says that its experts are stored in this way."""
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"


def shapes(shape: list[int]) -> tuple[list[int], list[int]]:
    """The shapes of the codes and of the scales that hold weights of this shape."""
    blocks = [*shape[:-1], -(-shape[-1] // BLOCK)]
    return [*blocks, _CODE_BYTES], blocks


@dataclass(frozen=True)
class Reordered:
    """The two tensors, read as if they were one of a GGUF file. So they load as that does."""

    codes: FilePlace
    scales: FilePlace

    def fill(self, target: Bytes, offset: int) -> None:
        """Read whole quant blocks, each as its scale and then its codes."""
        first, count = offset // _BLOCK_BYTES, len(target) // _BLOCK_BYTES
        codes, scales = np.empty(count * _CODE_BYTES, np.uint8), np.empty(count, np.uint8)
        self.codes[0].fill(codes, self.codes[1] + first * _CODE_BYTES)
        self.scales[0].fill(scales, self.scales[1] + first)
        _reorder(codes, scales, target)


@jitted
def _reorder(codes: Bytes, scales: Bytes, target: Bytes) -> None:
    """Byte j of a checkpoint's block holds weights 2j and 2j + 1, and in GGUF weights j and j + 16.
    In both, the first is in the lower half."""
    for block in range(len(scales)):
        source, start = block * _CODE_BYTES, block * _BLOCK_BYTES
        target[start] = scales[block]
        for j in range(_CODE_BYTES // 2):
            early, late = codes[source + j], codes[source + _CODE_BYTES // 2 + j]
            target[start + 1 + 2 * j] = early & 0x0F | (late & 0x0F) << 4
            target[start + 2 + 2 * j] = early >> 4 | late & 0xF0
