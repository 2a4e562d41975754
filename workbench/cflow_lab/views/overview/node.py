"""What is known about one node of the DAG, in a sentence or two."""

from cflow.analysis import Misses
from cflow.blocks.attention.node import Attention
from cflow.blocks.embedding.node import Embedding
from cflow.blocks.experts.node import Experts
from cflow.blocks.norm.node import Norm
from cflow.blocks.sum.node import Sum
from cflow.host.units import size_text
from cflow.measure.timeline import Timeline
from cflow.model.nodes import Node
from cflow_lab.drawing.dag_marks import sum_text
from cflow_lab.drawing.markup import count_text, escape
from cflow_lab.drawing.numbers import time_text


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
    if isinstance(node, Sum):
        return f"{name} adds {escape(sum_text(node))}: {node.width:,} numbers, no weights."
    matrices = {role: t.shape for role, t in node.tensors().items() if t.kind == "matrix"}
    shapes = ", ".join(f"{role} {rows}×{columns}" for role, (rows, columns) in matrices.items())
    if isinstance(node, Experts):
        which = f"{node.top_k} of {node.experts} experts"
        if node.chosen > node.top_k:
            rank = "weakest" if node.stronger else "strongest"
            which = f"the {rank} {node.top_k} of {node.chosen} chosen"
        shapes = f"{which}, each {shapes}"
    if isinstance(node, Norm):
        shapes = f"{'RMS' if node.norm == 'rms' else 'layer'} norm of {node.width:,} numbers"
    if isinstance(node, Attention):
        shapes += f"; it sees the last {node.window:,} positions" if node.window else ""
        shapes += "" if node.rope_dims else "; it has no RoPE"
    if isinstance(node, Embedding) and node.positions:
        shapes += f"; it adds a learned vector for each of {node.positions:,} positions"
    facts = [f"Reads {size_text(sizes[0])} of weights"]
    if sizes[1]:
        facts[0] += (
            f" and {size_text(sizes[1])} of {'state' if node.kind == 'scan' else 'KV cache'}"
        )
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
    return f"{name}: {escape(shapes)}. {escape('; '.join(facts))}."
