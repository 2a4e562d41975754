"""Safetensors checkpoints in FP8 or NVFP4, which are formats for GPUs, read as if they were BF16.

In both, a weight is a small float times the scale of its block, and the scales are a tensor of
their own beside the matrix.

    FP8    8 bits (E4M3). A block is the whole matrix, a row, or a square such as 128×128.
    NVFP4  4 bits (E2M1), two to a byte. A block is 16 weights of a row. Its scale is itself in FP8,
           so the whole matrix has a second scale.

"E4M3" means a sign, 4 bits of exponent and 3 of mantissa. A CPU has no such arithmetic, so we
multiply the scales in as we read. GPUs also round the activations and the KV cache, by further
scales in the file. We keep those values at our own precision, and need none of those scales.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.errors import brief, check_int, require
from cflow.families.family import Config
from cflow.formats.gguf.header import StoredTensor
from cflow.formats.tensor_files import TensorFile, small_floats
from cflow.quants import bf16
from cflow.quants.formats import Floats

Listing = Mapping[str, tuple[list[int], str]]  # a stored tensor's name -> its shape and type

# The quant_method of transformers' own FP8, of NVIDIA's tool, and of gpt-oss (see mxfp4.py).
_METHODS = ("fp8", "modelopt", "mxfp4")
_MODELOPT_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
_ACTIVATION_SCALES = ("input_scale", "activation_scale", ".k_scale", ".v_scale")
_FLOATS = ("F32", "F16", "BF16")
_NVFP4_BLOCK = 16
_E2M1 = small_floats(exponent_bits=2, mantissa_bits=1)
# A byte -> the two weights that it holds. The first is in its lower half.
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)


def check_quantisation(config: Config, name: str) -> None:
    """Raise if the config says that its weights are quantised in a way that is not read."""
    if not (given := config.get("quantization_config")):
        return
    method = given.get("quant_method")
    known: tuple[str, ...] = _METHODS
    kinds = [method]
    if method == "modelopt":
        parts = given, *(given.get("quantized_layers") or {}).values()
        kinds, known = [part.get("quant_algo") for part in parts], _MODELOPT_ALGORITHMS
    elif method == "fp8" and given.get("fmt", "e4m3") != "e4m3":
        kinds = [given["fmt"]]
    for kind in kinds:
        require(
            kind in known,
            f"{name} is stored quantised by another tool, as {brief(kind)}, which is not "
            "implemented. Use the original, or a GGUF file of it.",
        )


@dataclass(frozen=True)
class ScaledMatrix:
    """A matrix of small floats, or one for each expert, and the tensors that hold its scales."""

    name: str
    shape: list[int]  # in weights, and not in bytes
    scales: str
    block: tuple[int, int] | None  # the rows and columns that share a scale. None for all of them
    second_scale: str | None = None  # only NVFP4 has one

    def values(self, files: Mapping[str, TensorFile], rows: slice, index: int | None) -> Floats:
        codes = files[self.name].read(self.name, rows, index)
        if self.second_scale:
            codes = _E2M1_PAIRS.take(codes, axis=0).reshape(len(codes), -1)
        values: Floats = codes * self._scales_of(files, rows, index)
        if self.second_scale:
            values *= files[self.second_scale].read(self.second_scale).item()
        return values

    def _scales_of(self, files: Mapping[str, TensorFile], rows: slice, index: int | None) -> Any:
        file = files[self.scales]
        if self.block is None:
            return file.read(self.scales).ravel()[index or 0]
        height, width = self.block
        blocks = np.arange(*rows.indices(self.shape[-2])) // height
        scales = file.read(self.scales, slice(int(blocks[0]), int(blocks[-1]) + 1), index)
        scales = scales.reshape(len(scales), -1)[blocks - blocks[0]]
        return scales.repeat(width, axis=1)[:, : self.shape[-1]]


@dataclass(frozen=True)
class Dequantised:
    """What stands in for the file of a `ScaledMatrix`: it reads that as a file of BF16 would."""

    matrix: ScaledMatrix
    files: Mapping[str, TensorFile]  # by a tensor's name, since the scales may be in another shard

    def read(
        self, name: str, rows: slice | None = None, index: int | None = None, *, widen: bool = True
    ) -> NDArray[Any]:
        halves = bf16.narrow(self.matrix.values(self.files, rows or slice(None), index))
        return bf16.decode(halves.view(np.uint8)) if widen else halves


def as_read(
    tensors: Mapping[str, StoredTensor], config: Config
) -> tuple[Listing, dict[str, ScaledMatrix]]:
    """The tensors as they appear once their scales are multiplied in, and the scaled ones."""
    stored = {name: (list(tensor.shape), tensor.type) for name, tensor in tensors.items()}
    given = config.get("quantization_config")
    if not given:
        return stored, {}
    found = (_scaled(name, stored, given.get("weight_block_size")) for name in stored)
    scaled = {matrix.name: matrix for matrix in found if matrix}
    spent = {name for matrix in scaled.values() for name in (matrix.scales, matrix.second_scale)}
    listing = {
        name: (scaled[name].shape, "BF16") if name in scaled else about
        for name, about in stored.items()
        if name not in spent and not name.endswith(_ACTIVATION_SCALES)
    }
    return listing, scaled


def _scaled(name: str, stored: Listing, block_size: list[int] | None) -> ScaledMatrix | None:
    shape, dtype = stored[name]
    # Despite its name, transformers' "scale_inv" multiplies the weights too.
    scales = next((name + end for end in ("_scale_inv", "_scale") if name + end in stored), None)
    if scales is None or len(shape) < 2 or dtype not in ("F8_E4M3", "U8"):
        return None
    (*experts, rows, columns), (found, scale_type) = shape, stored[scales]
    misfit = (
        f"The scales {scales!r}, which are {scale_type} of the shape {found}, do not fit their "
        f"matrix, which is {dtype} of the shape {shape}. Only FP8 and NVFP4 are read."
    )
    if dtype == "U8":
        second_shape, second_type = stored.get(scales + "_2", ([0], ""))
        require(math.prod(second_shape) == 1 and second_type in _FLOATS, misfit)
        expected = [*experts, rows, 2 * columns / _NVFP4_BLOCK]
        require(found == expected and scale_type == "F8_E4M3", misfit)
        shape = [*experts, rows, 2 * columns]
        return ScaledMatrix(name, shape, scales, (1, _NVFP4_BLOCK), scales + "_2")
    require(scale_type in _FLOATS, misfit)
    if math.prod(found) == math.prod(experts):
        return ScaledMatrix(name, shape, scales, None)
    height, width = (check_int("weight_block_size", n, 1) for n in block_size or (1, columns))
    expected = [*experts, math.ceil(rows / height), math.ceil(columns / width)]
    require(found == expected or [*found, 1] == expected, misfit)
    return ScaledMatrix(name, shape, scales, (height, width))
