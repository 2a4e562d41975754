"""Reading safetensors files, a few rows at a time, without torch."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.errors import CflowError
from cflow.host.open_file import OpenFile
from cflow.quants import bf16

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1", "F8_E4M3": "u1"}


def small_floats(*, exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """The value of each code of a floating-point format that has no infinities."""
    exponent, mantissa = np.divmod(
        np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits
    )
    bias = (1 << (exponent_bits - 1)) - 1
    # An exponent of 0 marks the subnormal numbers, which have no leading 1.
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (exponent.clip(1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E4M3 = small_floats(exponent_bits=4, mantissa_bits=3)
_E4M3[[0x7F, 0xFF]] = np.nan


class TensorFile:
    """An open safetensors file.

    The library checks the file, but cannot hand NumPy bfloat16, so the rows are read here. Plain
    reads also keep a large checkpoint out of memory, where a mapping would linger.
    """

    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        self.file = OpenFile(path)
        try:
            safe_open(path, framework="numpy")
        except (SafetensorError, OSError) as error:
            raise CflowError(
                f"{path} is truncated or corrupt, or no safetensors file ({error}). Get a fresh "
                "copy."
            ) from None
        header_bytes = int.from_bytes(self.file.read(0, 8).tobytes(), "little")
        header = json.loads(self.file.read(8, header_bytes).tobytes())
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.tensors: dict[str, dict[str, Any]] = header
        self._data_start = 8 + header_bytes

    def extent(self, name: str) -> tuple[int, int]:
        """Where a tensor starts in the file, and its size in bytes."""
        start, end = self.tensors[name]["data_offsets"]
        return self._data_start + start, end - start

    def read(
        self, name: str, rows: slice | None = None, index: int | None = None, *, widen: bool = True
    ) -> NDArray[Any]:
        """tensor[rows], or tensor[index, rows]. Floats come as float32, or without `widen` as they
        are stored, with bfloat16 in 16-bit integers."""
        about = self.tensors[name]
        height, *rest = (about["shape"] or [1]) if index is None else about["shape"][1:]
        start, stop, _ = (rows or slice(None)).indices(height)
        dtype = np.dtype(_DTYPES[about["dtype"]])
        row_bytes = math.prod(rest) * dtype.itemsize
        offset = self.extent(name)[0] + ((index or 0) * height + start) * row_bytes
        data = self.file.read(offset, (stop - start) * row_bytes)
        values = data.view(dtype).reshape(stop - start, *rest)
        if not widen:
            return values
        if about["dtype"] == "F8_E4M3":
            return _E4M3.take(values)
        if about["dtype"] == "BF16":
            return bf16.decode(values)
        return values if about["dtype"] == "U8" else values.astype(np.float32, copy=False)
