"""What is known about one node of the DAG, in a sentence or two."""

from cflow.host.units import size_text
from cflow.model.nodes import Experts, Node, Norm, Sum
from cflow_lab.figures.markup import count_text, escape


def node_details(
    node: Node,
    sizes: tuple[int, int],
    misses: tuple[int, ...] | None,
    seconds: tuple[float, float] | None,
) -> str:
    """`sizes` are its bytes of weights and of KV cache, and `seconds` its computing and reading."""
    name = f"<b>{escape(node.name)}</b>"
    if isinstance(node, Sum):
        return f"{name} adds {escape(' + '.join(node.inputs))}: {node.width:,} numbers, no weights."
    matrices = {role: t.shape for role, t in node.tensors().items() if t.kind == "matrix"}
    shapes = ", ".join(f"{role} {rows}×{columns}" for role, (rows, columns) in matrices.items())
    if isinstance(node, Experts):
        shapes = f"{node.top_k} of {node.experts} experts, each {shapes}"
    if isinstance(node, Norm):
        shapes = f"{'RMS' if node.norm == 'rms' else 'layer'} norm of {node.width:,} numbers"
    facts = [f"Reads {size_text(sizes[0])} of weights"]
    if sizes[1]:
        facts[0] += (
            f" and {size_text(sizes[1])} of {'state' if node.kind == 'scan' else 'KV cache'}"
        )
    facts.append(f"{count_text(misses[0])} L1 misses (simulated)" if misses else "misses to come")
    if seconds is None:
        facts.append("not timed yet")
    elif seconds[1]:
        facts.append(f"{time_text(seconds[0])}, disk {time_text(seconds[1])} (measured)")
    else:
        facts.append(f"{time_text(seconds[0])} (measured)")
    return f"{name}: {escape(shapes)}. {escape('; '.join(facts))}."


def time_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if seconds >= 1e-3:
        return f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"
    return f"{1e6 * seconds:.{0 if seconds >= 1e-5 or not seconds else 1}f} µs"
