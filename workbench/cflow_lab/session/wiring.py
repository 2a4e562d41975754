"""Which settings rewire a model, and which reading of the paper a model follows."""

from cflow import ModelSpec

DELAYS = ("dense_delay", "expert_delay")
SPEC_KNOBS = (*DELAYS, "routing", "top_k", "on_time_experts", "skip_layers")  # fields of a spec
WIRING_KNOBS = (*SPEC_KNOBS, "wiring", "layer_range")  # all that rewire a model
READINGS = ("delayed", "parallel")  # the wirings that differ only in what a dense FFN reads


def reading_of(spec: ModelSpec) -> str | None:
    return spec.wiring_name if spec.wiring_name in READINGS else None
