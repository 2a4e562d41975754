"""Which settings rewire a model, and which reading of the paper a model follows."""

from typing import Any

from cflow import ModelSpec

DELAYS = ("dense_delay", "expert_delay")
BIAS_KNOBS = ("cache_bias", "cached_experts")
# These are fields of a spec.
SPEC_KNOBS = (*DELAYS, "routing", "top_k", "on_time_experts", "skip_layers", *BIAS_KNOBS)
WIRING_KNOBS = (*SPEC_KNOBS, "wiring", "layer_range")  # all that rewire a model
READINGS = ("delayed", "parallel")  # the wirings that differ only in what a dense FFN reads


def knob_of(spec: ModelSpec, knob: str) -> Any:
    """One of SPEC_KNOBS, as it takes effect. A spec may leave `cached_experts` to its routers."""
    if knob == "cached_experts":
        return max((node.cache_size for node in spec.graph.routed_nodes), default=0)
    return getattr(spec, knob)


def reading_of(spec: ModelSpec) -> str | None:
    return spec.wiring_name if spec.wiring_name in READINGS else None
