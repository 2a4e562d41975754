"""A CPU engine for pipeline-native transformers, with instruments for the memory wall."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cflow.errors import CflowError

if TYPE_CHECKING:
    from cflow.formats.loading import load, load_spec, save
    from cflow.model.model import Model
    from cflow.model.net import Net
    from cflow.model.presets import preset
    from cflow.model.random_weights import random_model
    from cflow.model.spec import ModelSpec
    from cflow.runtime.engine import Engine, Token
    from cflow.training.api import train

# A name's module is imported when the name is first used, so that `import cflow` is instant.
_MODULES = {
    "Engine": "runtime.engine",
    "Model": "model.model",
    "ModelSpec": "model.spec",
    "Net": "model.net",
    "Token": "runtime.engine",
    "load": "formats.loading",
    "load_spec": "formats.loading",
    "preset": "model.presets",
    "random_model": "model.random_weights",
    "save": "formats.loading",
    "train": "training.api",
}
__all__ = ["CflowError"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'cflow' has no attribute {name!r}")
    return getattr(import_module(f"cflow.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
