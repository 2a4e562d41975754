"""Bytes per token, counted four ways."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

import cflow
from cflow.host.units import size_text
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.bars import Bar, size_unit, stacked_bars
from cflow_lab.drawing.colours import RED
from cflow_lab.drawing.markup import escape
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.analysis.traffic import Traffic
    from cflow.model.graph import Graph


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


class TrafficView(View):
    def _answer(self) -> Answer:
        subject = self._subject
        plain = cflow.traffic(subject.undelayed, bits=subject.bits) if subject.undelayed else None
        kv_bytes, position = subject.configuration.sizes.kv_cache_bytes, subject.settings.position
        return traffic_answer(
            subject.graph, subject.traffic, plain, subject.bits, kv_bytes, position
        )


def traffic_answer(
    graph: Graph,
    traffic: Traffic,
    undelayed: Traffic | None,
    bits: float,
    kv_cache_bytes: int,
    position: int,
) -> Answer:
    """A token's bytes, counted four ways. `kv_cache_bytes` is what a token at `position` reads of
    the KV cache."""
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
    bars = [Bar(_LABELS[name], counts[name], _MEANINGS[name], plain.get(name)) for name in counts]
    unit = size_unit("bytes per token", totals["streamed"])
    title = f"A token reads {size_text(traffic.streamed_bytes)} of weights"
    if kv_cache_bytes:
        title += f" and, at position {position:,}, {size_text(kv_cache_bytes)} of KV cache"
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
    return Answer(
        title,
        caption,
        [stacked_bars(bars, unit, tick_name="without delays", tick_tint=RED, row_height=40)],
        " ".join(_MEANINGS[name] for name in counts),
        rows,
        _gains(traffic, undelayed) if undelayed else "",
    )


def _by_kind(graph: Graph, names: Collection[str], bits: float) -> dict[str, float]:
    weights: Counter[str] = Counter()
    for node in graph.nodes:  # in the graph's order, so that every bar is stacked alike
        weights[node.kind] += node.paper_weights if node.name in names else 0
    return {kind: count * bits / 8 for kind, count in weights.items() if count}


def _gains(traffic: Traffic, undelayed: Traffic) -> str:
    """What the delays change, as paragraphs of HTML."""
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
    return "".join(f"<p>{escape(sentence)}</p>" for sentence in sentences)
