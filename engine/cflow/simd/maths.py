"""exp and the activation functions, a vector at a time."""

from cflow.simd.vector import Vec, fma, helper, maximum, minimum, reinterpret, splat_like

# Adding 1.5 * 2**23 to a small float rounds it to an integer, and leaves that in its lowest bits.
ROUNDER = 12582912.0
ROUNDER_BITS = 0x4B400000
FUNCTIONS = ("none", "relu", "silu", "gelu_tanh", "gelu")
NONE, RELU, SILU, GELU_TANH, GELU = range(len(FUNCTIONS))


@helper
def exp(x: Vec) -> Vec:
    """e**x = 2**n * e**r, with n whole and |r| <= ln(2) / 2. Good to about 2e-7.

    x is clamped, so that no result is infinite, and none so small that it slows the CPU down.
    """
    x = minimum(maximum(x, -60.0), 80.0)
    shifted = fma(x, 1.4426950408889634, ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # ln 2 in two parts, to keep r exact
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return series * reinterpret((reinterpret(shifted) + 127) << 23)


@helper
def sigmoid(x: Vec) -> Vec:
    return splat_like(x, 1.0) / (exp(x * -1.0) + 1.0)


@helper
def softplus(x: Vec) -> Vec:
    """max(x, 0) + log(1 + e**-|x|), with log(1 + t) = 2 * atanh(t / (2 + t)) as a series."""
    t = exp(minimum(x, x * -1.0))
    s = t / (t + 2.0)
    square = s * s
    series = fma(fma(fma(square, 1 / 13, 1 / 11), square, 1 / 9), square, 1 / 7)
    return fma(
        fma(fma(fma(series, square, 1 / 5), square, 1 / 3), square, 1.0), s * 2.0, maximum(x, 0.0)
    )


@helper
def activate(function: int, x: Vec) -> Vec:
    if function == RELU:
        return maximum(x, 0.0)
    if function == GELU:
        # x * Φ(x) = max(x, 0) - |x| * Φ(-|x|), with the tail by Abramowitz and Stegun's 26.2.17.
        size = maximum(x, x * -1.0)
        t = splat_like(x, 1.0) / fma(size, 0.2316419, 1.0)
        series = fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782)
        tail = fma(series, t, 0.319381530) * t * exp(x * x * -0.5) * 0.3989422804014327
        return maximum(x, 0.0) - size * tail
    # SILU and GELU_TANH are both x * sigmoid(inner).
    inner = x if function == SILU else x * fma(x * x, 0.07135481627, 1.5957691216)
    return x / (exp(inner * -1.0) + 1.0)
