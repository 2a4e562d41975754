"""What is known about one node of the DAG, in a sentence or two."""

from cflow.host.units import size_text
from cflow.model.nodes import Attention, Embedding, Experts, Node, Norm, Sum
from cflow_lab.drawing.markup import count_text, escape


def node_details(
    node: Node,
    sizes: tuple[int, int],
    misses: tuple[int, ...] | None,
    seconds: tuple[float, float] | None,
    how: str = "measured",
) -> str:
    """`sizes` are its bytes of weights and of KV cache, and `seconds` its computing and reading."""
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
    facts.append(f"{count_text(misses[0])} L1 misses (simulated)" if misses else "misses to come")
    if seconds is None:
        facts.append("not timed yet")
    elif seconds[1]:
        facts.append(f"{time_text(seconds[0])}, disk {time_text(seconds[1])} ({how})")
    else:
        facts.append(f"{time_text(seconds[0])} ({how})")
    return f"{name}: {escape(shapes)}. {escape('; '.join(facts))}."


def sum_text(node: Sum) -> str:
    """Such as "x[0] + 0.22 × attention.0"."""
    factors = node.factors or [1] * len(node.inputs)
    terms = " + ".join(
        name if factor == 1 else f"{factor:.3g} × {name}"
        for factor, name in zip(factors, node.inputs, strict=True)
    )
    return terms if node.scale == 1 else f"{node.scale:.3g} × ({terms})"


def time_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if seconds >= 1e-3:
        return f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"
    return f"{1e6 * seconds:.{0 if seconds >= 1e-5 or not seconds else 1}f} µs"
