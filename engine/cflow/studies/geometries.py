"""Shapes of well-known models, to time with random weights or to predict."""

from typing import Any

from cflow.model.spec import ModelSpec
from cflow.model.wirings import parallel


def _llama(
    name: str, width: int, layers: int, heads: int, kv_heads: int, vocab_size: int, **more: Any
) -> ModelSpec:
    shape: dict[str, Any] = {"width": width, "layers": layers, "heads": heads, "kv_heads": kv_heads}
    return ModelSpec(name=name, vocab_size=vocab_size, activation="swiglu", **shape, **more)


GEOMETRIES = {
    spec.name: spec
    for spec in (
        _llama("smollm2-135m", 576, 30, 9, 3, 49152, dense_width=1536),
        _llama("dense-1.1b", 2048, 22, 32, 4, 32000, dense_width=5632, tied_head=False),
        _llama(
            "moe-1.4b",
            1024,
            24,
            16,
            8,
            49152,
            dense_width=0,
            experts=32,
            expert_width=512,
            top_k=8,
            tied_head=False,
        ),
        _llama("llama-3.2-3b", 3072, 28, 24, 8, 128256, dense_width=8192),
        _llama("llama-2-7b", 4096, 32, 32, 32, 32000, dense_width=11008, tied_head=False),
    )
}
GEOMETRIES["pythia-160m"] = ModelSpec(
    name="pythia-160m",
    wiring=parallel,
    dense_delay=1,
    width=768,
    layers=12,
    heads=12,
    dense_width=3072,
    vocab_size=50304,
    activation="gelu",
    norm="layer",
    rope_dims=16,
    qkv_bias=True,
    out_bias=True,
    dense_bias=True,
    tied_head=False,
)
