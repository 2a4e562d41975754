"""A hash of the logits for each preset, weight format, layout and storage.

A change that should not alter any answer must print the same lines before and after it. Only the
public API is used, so `PYTHONPATH=OTHER/engine` gives another checkout's hashes. They differ from
one instruction set to another, so compare runs from one computer.
"""

import argparse
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import cflow

PRESETS = [
    "standard",
    "arch2_4_combined",
    "arch2_4_sync",
    "arch4_async_experts",
    "arch1",
    "arch3",
    "arch5",
    "parallel_block",
    "ssm_ternary_moe",
]
QUANTS = ("f32", "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k", "ternary")
# The K-quants need rows of 256 weights.
SHAPE = {"width": 256, "heads": 4, "layers": 3, "dense_width": 512, "expert_width": 256}
SPECS: dict[str, dict[str, Any]] = {
    "gpt-like": {"norm": "layer", "learned_positions": 128, "rope_dims": 0, "activation": "gelu"}
    | {"qkv_bias": True, "out_bias": True, "dense_bias": True, "tied_head": False},
    "gemma-like": {"post_norms": True, "qk_norm": "head", "kv_heads": 1, "window": 16}
    | {"embedding_scale": 16.0, "global_layers": (2,), "local_rope_theta": 500.0},
    "granite-like": {"residual_scale": 0.22, "logit_scale": 0.2, "score_scale": 0.02}
    | {"top_k": 3, "on_time_experts": 1, "renormalise": False, "skip_layers": (1,)},
}
LAYOUTS: tuple[dict[str, Any], ...] = (
    {"tile": (16, 64), "read_streams": 1},
    {"tile": "row_major"},
    {"activations": "f32"},
    {"kv_cache": "int8"},
    {"kv_layout": "strided", "schedule": "decoupled", "threads": 2},
    {"schedule": "barrier", "threads": 3},
    {"storage": "disk", "expert_cache_bytes": 1e6, "lookahead": 1},
    {"storage": "disk_blocking", "stream": "all"},
)
Case = tuple[str, cflow.ModelSpec, str, dict[str, Any]]  # a name, a spec, a format and options


def cases() -> Iterator[Case]:
    for name in PRESETS:
        for quant in ("q4_0", "f32"):
            yield name, cflow.preset(name, size="tiny"), quant, {}
    spec = cflow.preset("arch2_4_combined", size="tiny", **SHAPE)
    for name, changes in SPECS.items():
        yield name, spec.replace(**changes), "q4_0", {}
    for options in LAYOUTS:
        yield "mixture", spec, "q4_0", options
    for quant in QUANTS:
        yield "mixture", spec, quant, {"threads": 2}
    for quant in ("f32", "q8_0", "ternary"):
        yield "mixture", spec, quant, {"tile": "row_major"}
    yield "mixture", spec, "ternary", {"ternary_kernel": "lookup"}


def hash_of(model: cflow.Model, options: dict[str, Any]) -> str:
    """The hash covers a prompt, a step of three tokens, a single token, and a batch."""
    ids = np.random.default_rng(0).integers(model.spec.vocab_size, size=90).tolist()
    with cflow.Engine(model, context=128, sequences=2, **options) as engine:
        logits = [engine.logits(ids)]
        sequence = engine.sequence()
        logits += [sequence.append(part) for part in (ids[:70], ids[70:73], ids[73:74])]
        logits += engine.batch_logits([ids[:5], ids[5:9]])
    return hashlib.sha256(b"".join(each.tobytes() for each in logits)).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the lines that contain this text")
    wanted = parser.parse_args().only
    for name, spec, quant, options in cases():
        if wanted in (title := f"{name} {quant} {options}"):
            print(hash_of(cflow.random_model(spec, quant=quant), options), title, flush=True)


if __name__ == "__main__":
    main()
