"""Matrix-vector products as a student might write them. They differ in their order of access."""

import numpy as np
from numba import njit


def page_aligned(shape, dtype=np.float32, seed=0):
    """A random array that starts on a page, as the simulator takes every array to."""
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size_bytes + 4096, np.uint8)
    array = memory[-memory.ctypes.data % 4096 :][:size_bytes].view(dtype).reshape(shape)
    array[...] = np.random.default_rng(seed).integers(-3, 4, shape)
    return array


@njit
def by_rows(w, x, y):
    for i in range(w.shape[0]):
        total = np.float32(0)
        for j in range(w.shape[1]):
            total += w[i, j] * x[j]
        y[i] += total


@njit
def by_columns(w, x, y):
    for j in range(w.shape[1]):
        for i in range(w.shape[0]):
            y[i] += w[i, j] * x[j]


@njit
def in_tiles(w, x, y):
    for start in range(0, w.shape[1], 256):
        for i in range(w.shape[0]):
            row, total = w[i], np.float32(0)
            for j in range(start, min(start + 256, len(x))):
                total += row[j] * x[j]
            y[i] += total


@njit
def four_rows(w, x, y):
    for i in range(0, w.shape[0], 4):
        for j in range(w.shape[1]):
            for k in range(i, i + 4):
                y[k] += w[k, j] * x[j]


@njit
def strided(w, x, y):
    for i in range(w.shape[0]):
        for first in range(8):
            for j in range(first, w.shape[1], 8):
                y[i] += w[i, j] * x[j]


@njit
def back_and_forth(w, x, y):
    columns = w.shape[1]
    for i in range(w.shape[0]):
        for k in range(columns):
            j = -1 - k if i % 2 else k
            y[i] += w[i, j] * x[j]


KERNELS = (by_rows, by_columns, in_tiles, four_rows, strided, back_and_forth)
