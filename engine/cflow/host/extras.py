"""How to install an optional package into the Python that is running.

A bare `pip` often belongs to another Python: `make lab` starts .venv's without activating it.
"""

import importlib.util
import shlex
import sys

from cflow.errors import require

_TORCH = "torch>=2.6"
# They repeat pyproject.toml's extras, so that the command works outside the project's folder.
REQUIREMENTS = {
    "torch": (_TORCH,),
    "llama.cpp": ("llama-cpp-python>=0.3.16",),
    "transformers": (_TORCH, "transformers>=5"),
    "Dask": ("dask[distributed]>=2025.1",),
}
# PyPI's torch for Linux brings several GB of CUDA, which nothing here uses. Elsewhere it has none.
_CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def pip_install(*arguments: str) -> str:
    """A command to paste into a terminal."""
    words = [sys.executable, "-m", "pip", "install", *arguments]
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(f'"{word}"' if set(word) & set(" <>[]&()") else word for word in words)


def how_to_install(name: str) -> str:
    packages = REQUIREMENTS[name]
    commands = [pip_install(*packages)]
    if sys.platform == "linux" and _TORCH in packages:
        commands = [pip_install("--index-url", _CPU_TORCH_INDEX, _TORCH)]
        commands += [pip_install(package) for package in packages if package != _TORCH]
    return f"To install it, run this in a terminal: {' && '.join(commands)}"


def require_torch() -> None:
    require(importlib.util.find_spec("torch"), f"Training needs torch. {how_to_install('torch')}")
