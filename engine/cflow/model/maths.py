"""The functions that forward passes are written with, in plain NumPy. Values are [position, width].

`torch_maths.py` in `blocks/` has the same for training, and `simd/maths.py` for the kernels.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Weights = Mapping[str, Floats]  # one node's, by role


def linear(w: Weights, role: str, x: Floats) -> Floats:
    """W x + bias at each position. This product is where decoding spends most of its time."""
    y = x @ w[role].T
    return y + w[f"{role}_bias"] if f"{role}_bias" in w else y


def rms_norm(x: Floats, gain: Floats, eps: float) -> Floats:
    """x / sqrt(mean(x²) + eps) * gain, for each run of len(gain) values."""
    runs = x.reshape(len(x), -1, len(gain))
    y: Floats = runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + eps) * gain
    return y.reshape(x.shape)


def softmax(scores: Floats) -> Floats:
    """exp(score) / Σ exp(score). The largest is taken off first, so that exp cannot overflow."""
    powers: Floats = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def causal_convolution(x: Floats, table: Floats) -> Floats:
    """A weighted sum of each channel's last few values. `table` is flat, as [tap, channel], and
    its last tap weighs the newest position. Before position 0 there are zeros."""
    taps = table.reshape(-1, x.shape[1])
    earlier = np.pad(x, ((len(taps) - 1, 0), (0, 0)))
    y: Floats = np.sum([tap * earlier[k : k + len(x)] for k, tap in enumerate(taps)], axis=0)
    return y


def relu(x: Floats) -> Floats:
    return np.maximum(x, 0)


def sigmoid(x: Floats) -> Floats:
    """1 / (1 + exp(-x)), written with tanh, which cannot overflow."""
    y: Floats = (1 + np.tanh(x / 2)) / 2
    return y


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def gelu(x: Floats) -> Floats:
    """x * Φ(x), where Φ is the normal distribution. NumPy lacks it, so its tail Φ(-|x|) comes from
    Abramowitz and Stegun's formula 26.2.17, which is good to 1e-7."""
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = (((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t
    tail = (series + 0.319381530) * t * np.exp(-x * x / 2) / (2 * np.pi) ** 0.5
    y: Floats = x * np.where(x < 0, tail, 1 - tail)
    return y


def gelu_tanh(x: Floats) -> Floats:
    """The cheaper approximation of GELU that GPT-2 and Gemma were trained with."""
    y: Floats = x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2
    return y


FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    "relu": relu,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
}
