"""Bytes per token, counted four ways."""

from collections import Counter

from cflow.analysis.traffic import Traffic, active_weights
from cflow.host.machine import size_text
from cflow.model.graph import Graph
from cflow_lab.figures.style import bar, heading, key, small


def traffic_panel(graph: Graph, traffic: Traffic, undelayed: Traffic | None, bits: int) -> str:
    def by_kind(names: set[str] | None = None) -> dict[str, float]:
        sizes: Counter[str] = Counter()
        for node in graph.nodes:
            if names is None or node.name in names:
                sizes[node.kind] += active_weights(node) * bits // 8
        return dict(+sizes)

    layers, full = by_kind(), traffic.streamed_bytes
    rows = [
        ("streamed", layers | {"the rest": full - traffic.layer_bytes}, full, None,
         "All that a token reads, with scales, routers, norms and the head. GB/s is based on this."),
        ("layers", layers, traffic.layer_bytes, None, "The paper's count: bare weights of every layer."),
        ("path", by_kind(set(traffic.critical_path)), traffic.path_bytes, undelayed and undelayed.path_bytes,
         "Along the heaviest chain of dependencies."),
    ]  # fmt: skip
    answer = f"{size_text(full)} a token"
    if traffic.law_bytes and undelayed and undelayed.law_bytes:
        law = "The paper's law: Σ max(attention, dense / (δd + 1), experts / (δe + 1))."
        rows.append(
            ("law", {"the rest": traffic.law_bytes}, traffic.law_bytes, undelayed.law_bytes, law)
        )
        answer += f"; the law's gain is {undelayed.law_bytes / traffic.law_bytes:.2f}×"
    bars = "".join(
        bar(name, parts, full, size_text(size), hover, mark)
        for name, parts, size, mark, hover in rows
    )
    note = "Analytic. Ticks are without delays, which move no fewer bytes. The paper's gain: 2.00×."
    return f'{heading(answer)}<div class="cf-bars">{bars}</div>{key([*layers, "the rest"])}{small(note)}'
