"""llama.cpp's IQ4_NL, bit for bit: weight = scale * LEVELS[code].

Its bytes are Q4_0's. But its 16 levels are not evenly spaced ("NL" is for non-linear): they lie
closer together near zero, where most weights are.
"""

import numpy as np

from cflow.host.memory import Bytes
from cflow.quants import q4_0, search
from cflow.quants.base import Floats, Quant, in_blocks

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Where to try a quant block's extreme weight. A wider search lowers the error of the weights a
# little more, but raises that of the logits.
TARGETS = np.linspace(-134, -120, 8)


def encode(values: Floats) -> tuple[Floats, Bytes]:
    blocks = in_blocks(values)
    scales = search.best_scales(blocks, LEVELS, TARGETS)
    return scales, q4_0.packed(search.nearest_codes(blocks, scales, LEVELS))


QUANT = Quant(
    name="iq4_nl",
    bits=4,
    code_bytes=16,
    levels=LEVELS,
    encode=encode,
    decode=q4_0.decode,
    unpack=q4_0.unpack,
    row_major_stand_in="q8_0",
    gguf_type="IQ4_NL",
)
