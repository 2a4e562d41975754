"""What is known about one node of the DAG, in a sentence or two."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cflow.host.units import size_text
from cflow.model.nodes import Mixer, Node
from cflow_lab.drawing.markup import count_text, escape
from cflow_lab.drawing.numbers import time_text

if TYPE_CHECKING:
    from cflow.analysis.misses import Misses
    from cflow.measure.timeline import Timeline


def node_details(
    node: Node,
    sizes: tuple[int, int],
    misses: Misses | None,
    token: Timeline | None,
    how: str = "measured",
) -> str:
    """HTML with a node's shapes, bytes, misses and time.

    `sizes` are its bytes of weights and of KV cache, and `how` says how the token was timed.
    """
    name = f"<b>{escape(node.name)}</b>"
    if node.is_junction:
        weights = "one weight" if node.tensors() else "no weights"
        return f"{name} adds {escape(node.summary())}: {node.width:,} numbers, {weights}."
    facts = [f"Reads {size_text(sizes[0])} of weights"]
    if isinstance(node, Mixer):
        facts[0] += f" and {size_text(sizes[1])} of {node.state_title}"
    if misses:
        facts.append(f"{count_text(misses.by_node.get(node.name, (0,))[0])} L1 misses (simulated)")
    else:
        facts.append("misses to come")
    if token:
        reading = token.read_seconds.get(node.name)
        disk = f", disk {time_text(reading)}" if reading else ""
        facts.append(f"{time_text(token.node_seconds.get(node.name, 0))}{disk} ({how})")
    else:
        facts.append("not timed yet")
    return f"{name}: {escape(node.summary())}. {escape('; '.join(facts))}."
