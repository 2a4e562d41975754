"""Checks that are repeated in other processes, for other instruction sets."""

import gguf
import numpy as np

from cflow.kernels import lookup, reference
from cflow.kernels.arithmetic import arithmetic_of
from cflow.kernels.groups import group_kernel
from cflow.kernels.panels import tile_kernel
from cflow.kernels.product import TileJob
from cflow.kernels.row_major import row_major_kernel
from cflow.kernels.step import (
    INT7_TABLES,
    INT8,
    INT8_HALF_SUMS,
    INT8_SMALL_PAIRS,
    TABLE_BYTES,
    activation_parts,
    store_block,
)
from cflow.quants.formats import QUANTS, Blocks, quantise
from cflow.simd.jit import callback, instruction_set
from cflow.simd.vector import F32x32, I16x32, from_halves, load, store, to_halves
from cflow.weights.tiles import pack
from equations import assert_engine_matches, random_case


def _quantise_row(row, blocks, form):
    for block in range(blocks):
        store_block(row, blocks, block, load(F32x32, row + 128 * block), form)
    return 0


def _convert(floats, halves, count, narrow):
    for i in range(0, count, 32):
        if narrow:
            store(halves + 2 * i, to_halves(load(F32x32, floats + 4 * i)))
        else:
            store(floats + 4 * i, from_halves(load(I16x32, halves + 2 * i)))
    return 0


def check_quantised_matvecs(kinds=("int8", "f32"), quants=("q4_0", "q8_0")):
    rng, rows, blocks = np.random.default_rng(0), 24, 7  # an odd panel, and a row with a short tail
    x = rng.normal(size=(4, 32 * blocks)).astype(np.float32)
    weights = rng.normal(size=(rows, 32 * blocks)).astype(np.float32)
    x[1], weights[0], weights[1] = 3, 1, -1  # the largest sums that the integers can reach
    weights[2, 1:] = -weights[2, 0]
    memory = np.zeros((4, activation_parts(blocks)[-1]), np.uint8)
    memory[:, : 128 * blocks] = x.view(np.uint8)
    for row in memory:
        callback(_quantise_row).ctypes(row.ctypes.data, blocks, INT8)
    steps = np.abs(x.reshape(4, blocks, 32)).max(-1, keepdims=True) / 127
    inputs = {"f32": x, "int8": (np.rint(x.reshape(4, blocks, 32) / steps) * steps).reshape(4, -1)}
    for quant in quants:
        matrix = quantise(weights, quant)
        for kind in kinds:
            kernels = [(tile_kernel(arithmetic_of(quant, kind)), (rows, 32 * blocks), 1)]
            if kind in QUANTS[quant].row_major:
                kernels.append((row_major_kernel(quant, kind), "row_major", 1))
            if kind == "int8":
                kernels += [
                    (group_kernel(arithmetic_of(quant, "int8"), n), (rows, 32 * blocks), n)
                    for n in (2, 4)
                ]
            for kernel, tile, count in kernels:
                out = _multiply(kernel, matrix, tile, memory, count)
                expected = inputs[kind].astype(np.float64) @ matrix.floats(32 * blocks).T
                np.testing.assert_allclose(
                    out, expected, atol=2e-4, rtol=1e-6, err_msg=kernel.__name__
                )
                plain = [reference.matvec(matrix, token, kind) for token in x]
                np.testing.assert_allclose(
                    out, plain, atol=2e-4, rtol=1e-6, err_msg=kernel.__name__
                )


# Where a block of each GGUF format has its fp16 numbers.
_FP16_AT = {"q5_0": [0], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208], "q3_k": [108]}
_FP16_AT |= {"q2_k": [80, 82], "iq4_nl": [0], "iq4_xs": [0], "mxfp4": [], "q5_1": [0, 2]}
GGUF_FORMATS = tuple(_FP16_AT)


def random_gguf_rows(quant, rows, columns, seed=0):
    """Any bytes at all, but for finite fp16 factors; and what the gguf package makes of them."""
    kind = gguf.GGMLQuantizationType[quant.upper()]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 256, (rows, columns // weights, size), np.uint8)
    data[0] = 0xFF  # the largest codes, for sums that might overflow
    data[1], data[2] = 0, 0x77  # the same for formats whose codes stand for levels
    if quant == "mxfp4":
        data[..., 0] = rng.integers(115, 125, data.shape[:2])
    for at in _FP16_AT[quant]:
        factors = rng.normal(0, 1e-3, (*data.shape[:2], 1)).astype(np.float16)
        data[..., at : at + 2] = factors.view(np.uint8)
    data = data.reshape(rows, -1)
    return data, gguf.dequantize(data, kind)


def check_gguf_formats(kinds=("int8", "f32"), quants=GGUF_FORMATS):
    """A vector with a single 1 in it picks one column, so each kernel shows every weight as it
    unpacks it. Dense vectors then check the sums."""
    rows, blocks = 24, 16
    for quant in quants:
        dense = np.random.default_rng(0).integers(-127, 128, (4, 32 * blocks))
        dense[:, ::32], dense[0] = 127, 127
        if QUANTS[quant].needs_small_pairs:  # up to the largest sums that rounding can leave
            dense[:, 1::2] = dense[:, 1::2].clip(-135 - dense[:, ::2], 135 - dense[:, ::2])
        data, expected = random_gguf_rows(quant, rows, 32 * blocks)
        matrix = Blocks.from_bytes(quant, data)
        kernels = [(tile_kernel(arithmetic_of(quant, kind)), 1) for kind in kinds] + [
            (group_kernel(arithmetic_of(quant, "int8"), 4), 4)
        ]
        for kernel, count in kernels:
            columns = [
                _times(kernel, matrix, x, count) for x in np.eye(32 * blocks).reshape(-1, 4, 512)
            ]
            np.testing.assert_array_equal(np.vstack(columns).T, expected, err_msg=kernel.__name__)
            wanted = dense @ expected.T.astype(np.float64)
            found = _times(kernel, matrix, dense, count)
            np.testing.assert_allclose(found, wanted, atol=1e-6 * np.abs(wanted).max())


def check_small_pairs():
    """IQ4's largest level, times activations whose neighbours add up to the most that they can."""
    matrix = quantise(np.ones((8, 128), np.float32), "iq4_nl")
    matrix.codes[:], matrix.scales[:] = 0xFF, 1
    x = np.random.default_rng(0).normal(size=(64, 128)).astype(np.float32)
    x[0], x[1], x[2] = 3, -3, np.tile([67.5, 66.5], 64)
    memory = np.zeros((len(x), activation_parts(4)[-1] + 16), np.uint8)
    memory[:, :512] = x.view(np.uint8)
    for row in memory:
        callback(_quantise_row).ctypes(row.ctypes.data, 4, INT8_SMALL_PAIRS)
    found = _multiply(tile_kernel(arithmetic_of("iq4_nl", "int8")), matrix, (8, 128), memory, 1)
    np.testing.assert_allclose(found[:3, 0], 113 * x[:3].sum(axis=1), rtol=0.008)
    plain = [reference.matvec(matrix, token) for token in x[3:]]
    np.testing.assert_allclose(found[3:], plain, atol=1e-3)


def check_mxfp4_exponents():
    """Each of the 256 exponents with each code. The least give subnormal weights, and the greatest
    infinite ones."""
    data = np.empty((256, 17), np.uint8)
    data[:, 0], data[:, 1:] = np.arange(256), np.arange(16) * 15 + 15
    data = data.reshape(64, -1)
    matrix = Blocks.from_bytes("mxfp4", data)
    with np.errstate(over="ignore"):
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType.MXFP4)
        np.testing.assert_array_equal(matrix.floats(128), expected)
    for kind in ("int8", "f32"):
        found = _times(tile_kernel(arithmetic_of("mxfp4", kind)), matrix, np.eye(128), 1)
        np.testing.assert_array_equal(found.T, expected)


def _times(kernel, matrix, integers, count):
    """Some vectors of whole numbers, stored with a scale of exactly 1, times the matrix."""
    rows, blocks = matrix.scales.shape
    codes, scales, sums, half_sums = activation_parts(blocks)
    memory = np.zeros((len(integers), half_sums + 4 * blocks), np.uint8)
    memory[:, :codes] = integers.astype(np.float32).view(np.uint8)
    if np.abs(integers).max() == 127:
        for row in memory:
            callback(_quantise_row).ctypes(row.ctypes.data, blocks, INT8_HALF_SUMS)
    else:
        halves = (-8 * integers.reshape(-1, blocks, 2, 16).sum(axis=3)).astype(np.int32)
        memory[:, codes:scales] = integers.astype(np.int8).view(np.uint8)
        memory[:, scales:sums].view(np.float32)[:] = 1
        memory[:, sums:half_sums].view(np.int32)[:] = halves.sum(axis=2)
        memory[:, half_sums:].view(np.int16)[:] = halves.reshape(len(integers), -1)
    return _multiply(kernel, matrix, (rows, 32 * blocks), memory, count)


def _multiply(kernel, matrix, tile, x, count):
    """The matrix as one tile times some rows of activations, `count` of them in each call."""
    rows, blocks = matrix.scales.shape
    packed = np.empty(rows * QUANTS[matrix.quant].row_bytes(blocks), np.uint8)
    pack(matrix, tile, packed)
    out, picks = np.zeros((len(x), rows), np.float32), np.arange(len(x))
    for first in range(0, len(x), count):
        inputs = x.ctypes.data, x.strides[0], picks[first:].ctypes.data
        outputs = out[first].ctypes.data, out.strides[0]
        job = np.array(
            TileJob(packed.ctypes.data, rows, blocks, 0, blocks, *inputs, *outputs, 4096, 0)
        )
        callback(kernel).ctypes(job.ctypes.data)
    return out


def check_ternary_kernels():
    """With a ±63 in every block the activations' scale is 1, so the results are whole numbers."""
    rng, rows, blocks = np.random.default_rng(0), 24, 7
    trits, x = rng.integers(-1, 2, (rows, 32 * blocks)), rng.integers(-63, 64, 32 * blocks)
    x[::32], x[:64], trits[0], trits[1] = -63, 63, 1, -1
    expected = [sum(int(w) * int(a) for w, a in zip(row, x, strict=True)) for row in trits]
    memory = np.zeros(activation_parts(blocks)[-1] + TABLE_BYTES * blocks, np.uint8)
    memory[: 128 * blocks] = x.astype(np.float32).view(np.uint8)
    callback(_quantise_row).ctypes(memory.ctypes.data, blocks, INT7_TABLES)
    matrix, whole = quantise(trits.astype(np.float32), "ternary"), (rows, 32 * blocks)
    for kernel, tile, count in (
        (tile_kernel(arithmetic_of("ternary", "int8")), whole, 1),
        (tile_kernel(lookup.ARITHMETIC), whole, 1),
        (group_kernel(arithmetic_of("ternary", "int8"), 4), whole, 4),
        (row_major_kernel("ternary", "int8"), "row_major", 1),
    ):
        out = _multiply(kernel, matrix, tile, np.tile(memory, (4, 1)), count)
        assert out.tolist() == [expected] * 4, kernel.__name__


def check_large_groups(quants=("q4_0", "q6_k")):
    """Beyond four tokens, AVX2 takes them in two turns. The bits are those of a token alone."""
    rng = np.random.default_rng(0)
    x = rng.integers(-127, 128, (7, 512))
    x[:, ::32] = 127
    for quant in quants:
        matrix = quantise(rng.normal(size=(24, 512)).astype(np.float32), quant)
        alone = _times(tile_kernel(arithmetic_of(quant, "int8")), matrix, x, 1)
        np.testing.assert_array_equal(
            _times(group_kernel(arithmetic_of(quant, "int8"), 7), matrix, x, 7), alone
        )


def check_fp16_conversions():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    wide = np.empty(len(every), np.float32)
    callback(_convert).ctypes(wide.ctypes.data, every.ctypes.data, len(every), 0)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide, every.astype(np.float32))
        ties = (wide + np.roll(wide, 1)) / 2
        floats = np.concatenate(
            [wide, ties, np.nextafter(ties, np.float32(0)), wide * np.float32(1.37)]
        )
        narrow = np.empty(len(floats), np.float16)
        callback(_convert).ctypes(floats.ctypes.data, narrow.ctypes.data, len(floats), 1)
        np.testing.assert_array_equal(narrow, floats.astype(np.float16))


HALF_FORMATS = ("bf16", "f16")


def check_half_formats():
    """Every one of the 65,536 numbers, through each kernel. A row holds only one, since an infinity
    would spoil its neighbours. It meets a 1, and the rows take the 32 columns in turn."""
    every = np.arange(1 << 16, dtype=np.uint16)
    rows = np.zeros((len(every), 32), np.uint16)
    rows[every, (every + every // 32) % 32] = every
    x = np.zeros((6, activation_parts(1)[-1] // 4), np.float32)
    x[:, :32] = 1
    for quant in HALF_FORMATS:
        kind, arithmetic = gguf.GGMLQuantizationType[quant.upper()], arithmetic_of(quant, "f32")
        matrix = Blocks.from_bytes(quant, rows.view(np.uint8))
        expected = gguf.dequantize(every.view(np.uint8), kind)
        np.testing.assert_array_equal(matrix.floats(32), gguf.dequantize(rows.view(np.uint8), kind))
        for kernel, tile, count in (
            (tile_kernel(arithmetic), rows.shape, 1),
            (group_kernel(arithmetic, 6), rows.shape, 6),
            (row_major_kernel(quant, "f32"), "row_major", 1),
        ):
            found = _multiply(kernel, matrix, tile, x, count)
            # Row-major reads a short row's last quant block again, and an infinity times 0 is NaN.
            kept = np.isfinite(expected) | (tile != "row_major")
            for token in found:
                np.testing.assert_array_equal(token[kept], expected[kept], err_msg=kernel.__name__)


def check_path(*, whole):
    """Only the integer dot product and fp16 differ by path. `whole` runs the engine too."""
    check_fp16_conversions()
    check_half_formats()
    check_quantised_matvecs(["int8"])
    check_gguf_formats()
    check_mxfp4_exponents()
    check_small_pairs()
    check_large_groups()
    check_ternary_kernels()
    for seed in range(10 * whole):
        assert_engine_matches(random_case(seed))
    print(instruction_set())
