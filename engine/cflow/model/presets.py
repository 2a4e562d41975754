"""The paper's architectures, each at several sizes."""

import functools
from typing import Any

from cflow.errors import check_choice
from cflow.model import wirings
from cflow.model.spec import ModelSpec


def _size(
    width: int, heads: int, layers: int, dense: int, expert: int, vocab: int
) -> dict[str, Any]:
    shape = {"width": width, "heads": heads, "layers": layers, "vocab_size": vocab}
    return shape | {"dense_width": dense, "experts": 8, "expert_width": expert, "top_k": 2}


SIZES: dict[str, dict[str, Any]] = {
    # The window is the length it is trained on, so a long story never meets an untrained distance.
    "tiny": _size(96, 3, 6, dense=384, expert=96, vocab=2048) | {"window": 256},
    "paper": _size(512, 8, 6, dense=2048, expert=512, vocab=50257),
    "large": _size(1024, 16, 6, dense=16384, expert=1024, vocab=50257),
    "deep": _size(1024, 16, 24, dense=8192, expert=256, vocab=2048),
    "8b": _size(8192, 64, 4, dense=32768, expert=4096, vocab=50257) | {"tied_head": False},
    "31b": _size(8192, 64, 16, dense=32768, expert=4096, vocab=50257) | {"tied_head": False},
}

_NO_EXPERTS: dict[str, Any] = {"experts": 0, "expert_width": 0, "top_k": 0}
PRESETS: dict[str, dict[str, Any]] = {
    "standard": {},
    "arch2_4_combined": {"dense_delay": 1, "expert_delay": 2},
    "arch2_4_sync": {"dense_delay": 1},
    "arch4_async_experts": {"expert_delay": 2, "routing": "pre_dense"},
    "arch1": {"wiring": wirings.two_streams, **_NO_EXPERTS},
    "arch3": {"wiring": wirings.register, **_NO_EXPERTS},
    "arch5": {"wiring": wirings.shared_blocks, **_NO_EXPERTS},
    "parallel_block": {"wiring": wirings.parallel, "dense_delay": 1},
    "ssm_ternary_moe": {"wiring": wirings.scans_and_experts, "activation": "drelu", "ternary": True}
    | {"dense_width": 0, "experts": 32, "top_k": 8, "window": 128},
}
# Where a preset departs from a size's geometry
_OWN_SIZES: dict[tuple[str, str], dict[str, Any]] = {
    **{
        ("arch5", size): {"dense_width": own["dense_width"] * 25 // 16}
        for size, own in SIZES.items()
    },
    ("ssm_ternary_moe", "tiny"): {"experts": 16, "expert_width": 64, "top_k": 4},
    ("ssm_ternary_moe", "paper"): {
        "width": 256,
        "heads": 4,
        "vocab_size": 1024,
        "expert_width": 128,
        "scan_state": 96,
    },
}


def preset(name: str, *, size: str = "paper", **changes: Any) -> ModelSpec:
    """One of the paper's architectures. Further keywords change fields, as `replace` does."""
    check_choice("The preset", name, PRESETS)
    check_choice("size", size, SIZES)
    return _unchanged(name, size).replace(**changes)


@functools.cache
def _unchanged(name: str, size: str) -> ModelSpec:
    return ModelSpec(name=name, **SIZES[size] | PRESETS[name] | _OWN_SIZES.get((name, size), {}))
