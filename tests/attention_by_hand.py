"""Attention for one token, and the 8-bit KV cache's rounding. This uses nothing from cflow."""

import numpy as np


def attention(queries, keys, values, window=None):
    """The newest token's attention over the KV cache.

        out[h] = softmax(K q[h] / √dim) V

    `queries` is [head, dim], and so is the result. `keys` and `values` are [position, KV head,
    dim], and end with the newest token's own. Queries and keys are already rotated by RoPE. With
    fewer KV heads than heads, each serves a group of neighbouring heads (grouped-query attention).
    """
    if window:
        keys, values = keys[-window:], values[-window:]
    heads, dim = queries.shape
    group = heads // keys.shape[1]
    out = np.empty_like(queries)
    for head in range(heads):
        scores = keys[:, head // group] @ queries[head] / np.sqrt(dim)  # [position]
        weights = np.exp(scores - scores.max())  # less the largest, so that exp cannot overflow
        out[head] = weights / weights.sum() @ values[:, head // group]
    return out


def hadamard_matrix(dim):
    """The rotation of an 8-bit KV cache: a Hadamard matrix for each group of dimensions. A group's
    size is the largest power of two that divides `dim`."""
    group = np.ones((1, 1))
    while dim % (2 * len(group)) == 0:
        group = np.kron([[1, 1], [1, -1]], group) / np.sqrt(2)
    return np.kron(np.eye(dim // len(group)), group).astype(np.float32)


def rounded_for_cache(vectors):
    """Values as an 8-bit KV cache holds them: rotated, then int8 codes and a scale for each vector.
    Of a key, only the rest beside its anchor is rounded in this way (see `kv_int8.py`)."""
    rotation = hadamard_matrix(vectors.shape[-1])
    rotated = vectors @ rotation
    scales = np.maximum(np.abs(rotated).max(axis=-1, keepdims=True), 1e-30) / 127
    return scales * np.rint(rotated / scales) @ rotation
