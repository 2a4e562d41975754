"""How to install an optional package into the Python that is running.

A bare `pip` often belongs to another Python: `make lab` starts .venv's without activating it.
"""

import shlex
import sys

# They repeat pyproject.toml's extras, so that the command works outside the project's folder.
REQUIREMENTS = {
    "torch": ("torch>=2.6",),
    "llama.cpp": ("llama-cpp-python>=0.3.16",),
    "transformers": ("torch>=2.6", "transformers>=5"),
    "Dask": ("dask[distributed]>=2025.1",),
}


def pip_install(*arguments: str) -> str:
    """A command to paste into a terminal."""
    words = [sys.executable, "-m", "pip", "install", *arguments]
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(f'"{word}"' if set(word) & set(" <>[]&()") else word for word in words)


def how_to_install(name: str) -> str:
    return f"To install it, run this in a terminal: {pip_install(*REQUIREMENTS[name])}"
