"""Bytes per token, counted four ways."""

from collections import Counter
from collections.abc import Collection

from cflow.analysis.traffic import Traffic, active_weights
from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow_lab.drawing.answer import PAGE_WIDTH, Answer, Picture
from cflow_lab.drawing.bars import Bar, stacked_bars
from cflow_lab.drawing.labels import LINE_HEIGHT, wrapped
from cflow_lab.drawing.markup import text_at

_LABELS = {
    "streamed": "all that is read",
    "layers": "the blocks' weights",
    "path": "the critical path",
    "law": "the paper's formula",
}
_MEANINGS = {
    "streamed": "Beside the blocks' weights, a token reads the KV cache and the rest: the output "
    "head, the norms, any routers and the quantisation scales.",
    "layers": "The paper counts only the blocks' weights, without their scales.",
    "path": "The critical path is the heaviest chain of blocks that must run one after another.",
    "law": "In the paper's formula, a layer costs max(attention, dense / (δd + 1), experts / "
    "(δe + 1)). It assumes that a layer's blocks run side by side even without delays, so it can "
    "be less than the critical path. The paper reports a gain of 2.00× for δd = 1 with δe = 2.",
}


def traffic_answer(
    graph: Graph,
    traffic: Traffic,
    undelayed: Traffic | None,
    bits: float,
    kv_cache_bytes: int,
    position: int,
) -> Answer:
    """`kv_cache_bytes` is what a token at `position` reads of the KV cache."""
    layers = _by_kind(graph, {node.name for node in graph.nodes}, bits)
    rest = traffic.streamed_bytes - traffic.layer_bytes
    counts = {
        "streamed": layers | {"the rest": rest, "KV cache": kv_cache_bytes},
        "layers": layers,
        "path": _by_kind(graph, traffic.critical_path, bits),
    }
    if traffic.law_bytes:
        counts["law"] = {"the paper's formula": traffic.law_bytes}
    totals = {name: round(sum(parts.values())) for name, parts in counts.items()}
    plain = {"path": undelayed.path_bytes, "law": undelayed.law_bytes} if undelayed else {}
    bars = []
    for name, parts in counts.items():
        sizes = ", ".join(f"{kind}: {size_text(size)}" for kind, size in parts.items())
        hover = f"{_MEANINGS[name]}\n{sizes}"
        bars.append(Bar(_LABELS[name], parts, size_text(totals[name]), hover, plain.get(name)))
    title = f"A token reads {size_text(traffic.streamed_bytes)} of weights"
    if kv_cache_bytes:
        title += f" and, at position {position:,}, {size_text(kv_cache_bytes)} of KV cache"
    pictures = [stacked_bars(bars, tick_name="without delays", row_height=24)]
    if undelayed:
        pictures.append(_gains(traffic, undelayed))
    rows = [
        {
            "count": name,
            "total_bytes": totals[name],
            "weight_bytes": totals[name] - parts.get("KV cache", 0),
            "kv_cache_bytes": parts.get("KV cache", 0),
            **{f"{kind}_bytes": round(parts.get(kind, 0)) for kind in layers},
            "undelayed_bytes": plain.get(name),
        }
        for name, parts in counts.items()
    ]
    caption = f"Analytic, at {bits:g} bits a weight. A delay shortens the path but saves no bytes."
    return Answer(title, caption, pictures, " ".join(_MEANINGS[name] for name in counts), rows)


def _by_kind(graph: Graph, names: Collection[str], bits: float) -> dict[str, float]:
    weights: Counter[str] = Counter()
    for node in graph.nodes:  # in the graph's order, so that every bar is stacked alike
        weights[node.kind] += active_weights(node) if node.name in names else 0
    return {kind: count * bits / 8 for kind, count in weights.items() if count}


def _gains(traffic: Traffic, undelayed: Traffic) -> Picture:
    """What the delays change, in words."""
    sentences = []
    for subject, now, before in (
        ("The critical path is", traffic.path_bytes, undelayed.path_bytes),
        ("The paper's formula gives", traffic.law_bytes, undelayed.law_bytes),
    ):
        if now and before and now != before:
            sentences.append(
                f"{subject} {size_text(now)} with these delays and {size_text(before)} without, "
                f"a gain of {before / now:.2f}×."
            )
    lines = [line for sentence in sentences for line in wrapped(sentence, PAGE_WIDTH)]
    body = "".join(text_at(0, LINE_HEIGHT * n, line) for n, line in enumerate(lines, 1))
    return Picture(body, PAGE_WIDTH, LINE_HEIGHT * len(lines) + 5)
