"""Reading safetensors files, a few rows at a time, without torch."""

import json
import math
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cflow.errors import CflowError, require
from cflow.host.files import read_bytes

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1"}


class TensorFile:
    """The library checks the file, but cannot hand NumPy bfloat16, so the rows are read here.
    Plain reads also keep a large checkpoint out of memory, where a mapping would linger."""

    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        read_bytes(path, 64)  # a missing file and a Git LFS pointer each get their own message
        try:
            self.metadata: dict[str, str] = safe_open(path, framework="numpy").metadata() or {}
        except (SafetensorError, OSError) as error:
            raise CflowError(
                f"{path} is truncated or corrupt, or no safetensors file ({error}). Get a fresh "
                "copy."
            ) from None
        self._path = path
        self._file = path.open("rb")
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        header_bytes = int.from_bytes(self._file.read(8), "little")
        self.tensors: dict[str, dict[str, Any]] = json.loads(self._file.read(header_bytes))
        self.tensors.pop("__metadata__", None)
        self._data_start = 8 + header_bytes

    def read(self, name: str, rows: slice | None = None, index: int | None = None) -> NDArray[Any]:
        """tensor[rows], or tensor[index, rows]. Floats come as float32."""
        about = self.tensors[name]
        height, *rest = about["shape"] if index is None else about["shape"][1:]
        start, stop, _ = (rows or slice(None)).indices(height)
        values = np.empty((stop - start, *rest), _DTYPES[about["dtype"]])
        skipped = ((index or 0) * height + start) * math.prod(rest) * values.itemsize
        with self._lock:
            self._file.seek(self._data_start + about["data_offsets"][0] + skipped)
            count = self._file.readinto(values.data)
        require(count == values.nbytes, f"{self._path} has become shorter since it was opened.")
        if about["dtype"] == "BF16":  # the upper half of a float32
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values if about["dtype"] == "U8" else values.astype(np.float32, copy=False)
