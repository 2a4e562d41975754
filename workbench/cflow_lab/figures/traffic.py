"""Bytes per token, counted four ways."""

from collections import Counter

from cflow.analysis.traffic import Traffic, active_weights
from cflow.host.units import size_text
from cflow.model.graph import Graph
from cflow_lab.figures.markup import bar, bars, heading, key, small

_MEANINGS = {
    "streamed": "All that a token reads, with scales, routers, norms and head. GB/s rests on this.",
    "layers": "The paper's count: the bare weights of every layer.",
    "path": "Along the heaviest chain of dependencies.",
    "law": "The paper's law: Σ max(attention, dense / (δd + 1), experts / (δe + 1)).",
}


def traffic_panel(graph: Graph, traffic: Traffic, undelayed: Traffic | None, bits: int) -> str:
    def by_kind(names: set[str] | None = None) -> dict[str, float]:
        sizes: Counter[str] = Counter()
        for node in graph.nodes:
            if names is None or node.name in names:
                sizes[node.kind] += active_weights(node) * bits // 8
        return dict(+sizes)

    def row(name: str, parts: dict[str, float], size: int, undelayed_size: int | None) -> str:
        return bar(name, parts, full, size_text(size), _MEANINGS[name], undelayed_size)

    layers = by_kind()
    full = traffic.streamed_bytes
    law = traffic.law_bytes
    path = by_kind(set(traffic.critical_path))
    plain_path = undelayed.path_bytes if undelayed else None
    answer = f"{size_text(full)} a token"
    rows = [row("streamed", layers | {"the rest": full - traffic.layer_bytes}, full, None)]
    rows.append(row("layers", layers, traffic.layer_bytes, None))
    rows.append(row("path", path, traffic.path_bytes, plain_path))
    if law:
        plain_law = undelayed.law_bytes if undelayed else None
        rows.append(row("law", {"the rest": law}, law, plain_law))
        answer += f"; the law's gain is {plain_law / law:.2f}×" if plain_law else ""
    note = small(f"Analytic. {_ticks(undelayed)}")
    return heading(answer) + bars(rows) + key([*layers, "the rest"]) + note


def _ticks(undelayed: Traffic | None) -> str:
    if undelayed is None:
        return ""
    path = f"Ticks are without delays: path {size_text(undelayed.path_bytes)}"
    if not undelayed.law_bytes:
        return f"{path}."
    law = size_text(undelayed.law_bytes)
    return f"{path}, law {law}. The law is the paper's best case, and it reports 2.00×."
