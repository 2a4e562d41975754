"""Opening safetensors files without torch."""

from pathlib import Path
from typing import Any

from cflow.errors import CflowError
from cflow.host.files import read_bytes


def open_safetensors(path: Path) -> Any:
    import ml_dtypes  # noqa: F401 - importing it teaches NumPy bfloat16
    from safetensors import SafetensorError, safe_open

    read_bytes(path, 64)  # a missing file and a Git LFS pointer each get their own message
    try:
        return safe_open(path, framework="numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise CflowError(
            f"{path} is truncated or corrupt, or no safetensors file ({error}). Get a fresh copy."
        ) from None
