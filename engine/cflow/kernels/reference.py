"""What the fast matrix product computes, in plain NumPy. Read this file first in this folder.

The engine never calls it. The tests hold the fast kernels to it, and they differ from it only in
the order in which they add floats.
"""

import numpy as np
from numpy.typing import NDArray

from cflow.quants.base import PAIR_LIMIT, Floats, Quant, in_blocks
from cflow.quants.formats import QUANTS, Blocks


def quantise_activations(x: Floats, quant: Quant) -> tuple[Floats, NDArray[np.int32]]:
    """x ≈ scale * code, with one scale for each quant block of 32 values, as `quant` wants them.

    Returns the scales, [quant block], and the codes, [quant block, 32].
    """
    blocks = in_blocks(x[None])[0]
    limit = 2 ** (quant.activation_bits - 1) - 1  # 127 for 8 bits
    scales = np.maximum(np.abs(blocks).max(axis=1), 1e-30) / limit
    if quant.needs_small_pairs:
        pair_sums = blocks[:, 0::2] + blocks[:, 1::2]
        scales = np.maximum(scales, np.abs(pair_sums).max(axis=1) / PAIR_LIMIT)
    return scales, np.rint(blocks / scales[:, None]).astype(np.int32)


def matvec(matrix: Blocks, x: Floats, activations: str = "int8") -> Floats:
    """y = W x, the GEMV in which decoding spends most of its time. `panels.py` is the fast form.

    In quant block b of row r, a weight is scale[r, b] * (code[r, b, j] - zero_point). If x is
    quantised too, both scales move out of the inner sum, and what is left is all integers:

        y[r] = Σ_b scale[r, b] * x_scale[b] * Σ_j (code[r, b, j] - zero_point) * x_code[b, j]

    The zero point moves out as well, so that the CPU can multiply the codes as they are stored:

        Σ_j (code - zero_point) * x_code  =  Σ_j code * x_code  -  zero_point * Σ_j x_code

    Formats with super-blocks differ in two ways. Each half of a quant block may have its own scale,
    so the sums here go over halves. And a minimum may be taken from every weight, which takes
    minimum * Σ x from the sum. Where a format has levels, levels[code] stands for the code.
    """
    quant = QUANTS[matrix.quant]
    if quant.activations(activations) == "f32":
        return matrix.floats(len(x)) @ x
    x_scales, x_codes = quantise_activations(x, quant)
    x_codes = x_codes.reshape(-1, 2, 16)  # [quant block, half, 16]
    codes = quant.decode(matrix.codes).reshape(-1, *x_codes.shape)  # and a row first
    codes = np.array(quant.levels)[codes] if quant.levels else codes
    dots = (codes * x_codes).sum(axis=3) - quant.zero_point * x_codes.sum(axis=2)
    scales, minimums = matrix.terms()
    sums = (scales * dots - minimums * x_codes.sum(axis=2)).sum(axis=2)
    y: Floats = (x_scales * sums).sum(axis=1).astype(np.float32)
    return y
