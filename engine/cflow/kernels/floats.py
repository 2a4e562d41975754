"""The dot products of one quant block of float weights: f32, bf16 or f16.

Each column of 16 rows is widened to float32, which is exact, and multiplied by one activation of
each token. Every row and token has two chains of multiply-adds, over the even columns and over the
odd ones, which are added at the end. That order depends neither on the format nor on the number of
tokens, so a 16-bit model gives the very logits of its copy in f32, in a step of any size.
"""

from collections.abc import Callable

from cflow.quants.base import BLOCK, Quant
from cflow.simd.jit import target_features
from cflow.simd.system import floats
from cflow.simd.tuples import each
from cflow.simd.vector import F32x16, Vec, fma, helper, splat

# It takes eight registers of sums to keep the multipliers busy. With AVX2 a chain of 16 rows fills
# two, so two tokens run all their chains at once, and four take the even and the odd ones in turn.
# AVX-512 has room for all the chains of any group.
_TOKENS_AT_ONCE, MOST_FLOAT_TOKENS = (8, None) if "avx512f" in target_features() else (2, 4)


def float_dots(quant: Quant) -> Callable[..., Vec]:
    """`dots((a, b), xs)`: for each token, the 16 rows' products with its 32 floats at xs[token].
    The weights are the quant blocks at a and b, in two panels."""
    unpack, pair_bytes = quant.unpack, quant.panel_block_bytes // (BLOCK // 2)

    @helper
    def chains(a: int, b: int, xs: tuple[int, ...]) -> Vec:
        """Each token's sum over the even columns, and over the odd ones. The compiler leaves out
        the work for one of the two if the caller does not use it."""
        even = odd = each(_zeros, (xs,), ())
        for pair in range(BLOCK // 2):
            columns = unpack(a + pair * pair_bytes, b + pair * pair_bytes)
            even = each(_add_column, (even, xs), (columns[0], 2 * pair))
            odd = each(_add_column, (odd, xs), (columns[1], 2 * pair + 1))
        return even, odd

    @helper
    def dots(panels: tuple[int, int], xs: tuple[int, ...]) -> Vec:
        a, b = panels
        if len(xs) <= _TOKENS_AT_ONCE:
            return each(_sum, chains(a, b, xs), ())
        return each(_sum, (chains(a, b, xs)[0], chains(a, b, xs)[1]), ())

    return dots


@helper
def _zeros(x: int) -> Vec:
    return splat(F32x16, 0.0)


@helper
def _add_column(sums: Vec, x: int, weights: Vec, column: int) -> Vec:
    return fma(weights, floats(x)[column], sums)


@helper
def _sum(even: Vec, odd: Vec) -> Vec:
    return even + odd
