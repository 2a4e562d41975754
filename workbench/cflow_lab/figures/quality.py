"""The recorded quality study."""

import math
from typing import Any

from cflow.host.units import MIB
from cflow_lab.figures.charts import Figure, axis, figure, series
from cflow_lab.figures.colours import BLUE, GREEN, GREY, ORANGE, RED
from cflow_lab.figures.markup import heading

Study = dict[str, Any]
Point = tuple[float, float]
_PLOT_WIDTH, _PLOT_HEIGHT = 480, 260  # in pixels, roughly
# Where the middle of a label lands, from its point
_SIDES = {
    "middle right": (18, 0),
    "middle left": (-18, 0),
    "top center": (0, 12),
    "bottom center": (0, -12),
}


def quality_chart(study: Study, current: str) -> tuple[str, Figure]:
    """Ours and the paper's perplexities have different vocabularies, so each gets its own panel."""
    rows = study["checkpoints"]
    by_name = {row["name"]: row for row in rows}
    plain, delayed = by_name["standard"], by_name["arch2_4_combined"]
    cost = delayed["float"]["perplexity"] / plain["float"]["perplexity"] - 1
    noise = max(max(runs) / min(runs) - 1 for runs in study["seeds"].values())
    title = heading(
        f"δd = 1 with δe = 2 shortens the path {plain['path_bytes'] / delayed['path_bytes']:.1f}× "
        f"and changes perplexity by {cost:+.1%}",
        f"Recorded, at tiny size, in float. Seeds alone differ by up to {noise:.1%}. Labels are "
        "δd/δe. The paper's models are larger and have "
        "another vocabulary, so only the order can be compared.",
    )

    ours = [(row["path_bytes"] / MIB, row["float"]["perplexity"]) for row in rows]
    published = [row for row in rows if row["paper_perplexity"]]
    theirs = [(row["path_bytes"] / MIB, row["paper_perplexity"]) for row in published]
    seeds = [
        (by_name[name]["path_bytes"] / MIB, value)
        for name, runs in study["seeds"].items()
        for value in runs[1:]
    ]
    data = [
        _dots("ours", ours, BLUE) | _labels(rows, ours, seeds),
        _dots("the paper's", theirs, ORANGE, xaxis="x2", yaxis="y2")
        | _labels(published, theirs, []),
        _dots("other seeds", seeds, GREY),
    ]
    if current in by_name:
        ring = {"color": RED, "symbol": "circle-open", "size": 14, "line": {"width": 2}}
        data.append(_dots("this setting", [ours[rows.index(by_name[current])]], RED, marker=ring))
    x, x2 = (
        axis("critical path at tiny size, MiB", domain=domain)
        for domain in ([0, 0.56], [0.66, 0.97])
    )
    return title, figure(
        data, x, axis("our perplexity"), 340, xaxis2=x2, yaxis2=axis("the paper's", anchor="x2")
    )


def _dots(name: str, points: list[Point], tint: str, **more: Any) -> dict[str, Any]:
    x, y = zip(*points, strict=True)
    return series(name, x, y, tint, "markers", cliponaxis=False, **more)


def _labels(rows: list[Any], points: list[Point], others: list[Point]) -> dict[str, Any]:
    """Each label goes to the side that is farthest from all points, and from the labels so far."""
    across, up = (max(values) - min(values) for values in zip(*points, strict=True))
    taken = [(_PLOT_WIDTH * x / across, _PLOT_HEIGHT * y / up) for x, y in points + others]
    sides = []
    for own in taken[: len(points)]:
        places = {side: (own[0] + right, own[1] + above) for side, (right, above) in _SIDES.items()}
        room = {
            side: min(math.hypot(x - p, 2 * (y - q)) for p, q in taken if (p, q) != own)
            for side, (x, y) in places.items()
        }
        sides.append(max(room, key=room.__getitem__))
        taken.append(places[sides[-1]])
    texts = {"text": [row["label"] for row in rows], "hovertext": [row["name"] for row in rows]}
    return texts | {"mode": "markers+text", "textposition": sides}


def rewiring_chart(study: Study) -> tuple[str, Figure]:
    top_k, damage = study["top_k"], study["rewired"]
    worst = next(row for row in damage if (row["dense_delay"], row["expert_delay"]) == (1, 2))
    title = heading(
        f"Adding δd = 1 and δe = 2 after training gives a perplexity of {worst['rewired']:.1f}; "
        f"training with them gives {worst['trained']:.1f}",
        "Recorded, as shipped. Right: arch2_4_combined, trained with top-2, decoded with other "
        "top-k.",
    )
    labels = [f"{row['dense_delay']}/{row['expert_delay']}" for row in damage]
    data = [
        {
            "type": "bar",
            "name": name,
            "x": labels,
            "y": [row[field] for row in damage],
            "marker": {"color": tint},
        }
        for name, field, tint in (
            ("trained with the delays", "trained", BLUE),
            ("delays added later", "rewired", RED),
        )
    ]
    data.append(
        series(
            "other top-k",
            [r["top_k"] for r in top_k],
            [r["perplexity"] for r in top_k],
            GREEN,
            xaxis="x2",
            yaxis="y2",
        )
    )
    more = {
        "xaxis2": axis("top-k", domain=[0.66, 1], dtick=1),
        "yaxis2": axis("perplexity", anchor="x2"),
    }
    return title, figure(
        data, axis("δd/δe", type="category", domain=[0, 0.56]), axis("perplexity"), 230, **more
    )
