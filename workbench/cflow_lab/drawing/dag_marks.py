"""What the DAG adds when its layers differ: badges on delayed blocks, and gaps for lost layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cflow import ModelSpec
from cflow.model.hyperparameters import per_layer
from cflow_lab.drawing.markup import CENTRED, hover_title, text_at
from cflow_lab.session.layers import named_layers, runs_of

if TYPE_CHECKING:
    from cflow.model.nodes import Node


_ROOM_FOR_A_DIGIT = 16  # the narrowest block whose badge shows its delay


def uneven_delay(node: Node, spec: ModelSpec) -> int:
    """The block's delay, if the layers differ in it. Otherwise a slider says it, and this is 0."""
    delays = getattr(spec, node.delay_knob) if node.delay_knob else 0
    if not isinstance(delays, tuple):
        return 0
    on_time = per_layer(spec, "on_time_experts")[node.layer]
    is_on_time = node in [
        one for one in spec.graph.routed_nodes if one.stronger + one.top_k <= on_time
    ]
    return 0 if is_on_time else int(delays[node.layer])


def badge(x: float, y: float, block_width: float, delay: int) -> str:
    """A mark with a block's delay, on the lower right corner of the block at (x, y), or as a dot
    inside a narrow one."""
    if block_width < _ROOM_FOR_A_DIGIT:
        radius = min(block_width / 3, 2.6)
        return f'<circle class="cf-badge" cx="{x:.1f}" cy="{y + 5}" r="{radius:.1f}"/>'
    x, y = x + block_width / 2 - 1, y + 8
    disc = f'<circle class="cf-badge" cx="{x:.1f}" cy="{y}" r="5.5"/>'
    return disc + text_at(
        x, y + 3, str(delay), f'{CENTRED} class="cf-paper" fill="white" font-size="9"'
    )


def gaps(spec: ModelSpec, places: dict[str, tuple[float, float]]) -> list[str]:
    """A cross on the residual stream wherever it passes layers by."""
    crosses = []
    for run in runs_of(spec.skip_layers):
        sums = [n.name for n in spec.graph.nodes if n.is_junction and n.layer in run]
        if not sums:
            continue
        x, y = places[sums[0]]
        arms = f'd="M{x - 5:.1f},{y - 5} l10,10 m0,-10 l-10,10"'
        look = 'stroke="currentColor" stroke-width="2.5"'
        crosses.append(
            f"<path {arms} {look}>{hover_title(f'Left out: {named_layers(run)}')}</path>"
        )
    return crosses


def legend(spec: ModelSpec) -> str:
    """What the marks mean, in words that are short enough to share the caption's line."""
    parts = []
    if any(uneven_delay(node, spec) for node in spec.graph.nodes):
        parts.append("● is delayed.")
    if spec.skip_layers:
        parts.append("✕ is left out.")
    return " ".join(parts)
