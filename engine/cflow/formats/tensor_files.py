"""Reading safetensors files, a few rows at a time, without torch."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.errors import CflowError, check_int, require
from cflow.formats.gguf.header import Header, Read, StoredTensor
from cflow.host.open_file import OpenFile
from cflow.quants import bf16

MAX_JSON_BYTES = 100_000_000  # the safetensors library's limit for a header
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


def read_safetensors_header(name: str, read: Read, file_bytes: int, shard: int = 0) -> Header:
    """The metadata and the tensors of a safetensors file, here or on a server. The file is the
    length of its header in 8 bytes, that header in JSON, and data.

    The library reads only whole local files, and does not say where a tensor lies.
    """
    broken = f"{name} is truncated or corrupt, or no safetensors file. Get a fresh copy."
    header_bytes = int.from_bytes(read(0, min(8, file_bytes)), "little")
    require(header_bytes <= min(MAX_JSON_BYTES, file_bytes - 8), broken)
    listed = json.loads(read(8, header_bytes))
    metadata = listed.pop("__metadata__", None) or {}
    tensors = {}
    for key, about in listed.items():
        start, end = (8 + header_bytes + at for at in about["data_offsets"])
        require(8 + header_bytes <= start <= end <= file_bytes, broken)
        shape = tuple(check_int(f"A size of {key!r}", size, 0) for size in about["shape"])
        tensors[key] = StoredTensor(key, shape, about["dtype"], start, end - start, shard)
    return Header(metadata, tensors)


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
        header = read_safetensors_header(
            str(path), lambda *extent: self.file.read(*extent).tobytes(), self.file.size_bytes
        )
        self.metadata, self.tensors = header.settings, header.tensors

    def read(
        self, name: str, rows: slice | None = None, index: int | None = None, *, widen: bool = True
    ) -> NDArray[Any]:
        """tensor[rows], or tensor[index, rows]. Floats come as float32, or without `widen` as they
        are stored, with bfloat16 in 16-bit integers."""
        stored = self.tensors[name]
        height, *rest = (stored.shape or (1,)) if index is None else stored.shape[1:]
        start, stop, _ = (rows or slice(None)).indices(height)
        dtype = np.dtype(_DTYPES[stored.type])
        row_bytes = math.prod(rest) * dtype.itemsize
        offset = stored.offset + ((index or 0) * height + start) * row_bytes
        data = self.file.read(offset, (stop - start) * row_bytes)
        values = data.view(dtype).reshape(stop - start, *rest)
        if not widen:
            return values
        if stored.type == "F8_E4M3":
            return _E4M3.take(values)
        if stored.type == "BF16":
            return bf16.decode(values)
        return values if stored.type == "U8" else values.astype(np.float32, copy=False)
