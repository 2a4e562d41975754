"""The recorded quality study, and a training run's loss."""

import math
from collections.abc import Sequence
from typing import Any

from cflow.host.units import MIB
from cflow.training.settings import TrainingStep
from cflow_lab.figures.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Figure,
    axis,
    figure,
    heading,
    series,
)

Study = dict[str, Any]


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

    def points(
        name: str, chosen: list[Any], y: list[float], tint: str, **more: Any
    ) -> dict[str, Any]:
        x = [row["path_bytes"] / MIB for row in chosen]
        labels = [row["label"] for row in chosen]
        hover: dict[str, Any] = {
            "hovertext": [row["name"] for row in chosen],
            "textposition": _sides(x, y),
        }
        return series(
            name, x, y, tint, "markers+text", text=labels, cliponaxis=False, **hover, **more
        )

    published = [row for row in rows if row["paper_perplexity"]]
    data = [
        points("ours", rows, [row["float"]["perplexity"] for row in rows], BLUE),
        points(
            "the paper's",
            published,
            [row["paper_perplexity"] for row in published],
            ORANGE,
            xaxis="x2",
            yaxis="y2",
        ),
    ]
    seeds = [
        (by_name[name]["path_bytes"] / MIB, value)
        for name, runs in study["seeds"].items()
        for value in runs[1:]
    ]
    across, up = zip(*seeds, strict=True)
    data.append(series("other seeds", across, up, GREY, "markers"))
    if row := by_name.get(current):
        ring = {"color": RED, "symbol": "circle-open", "size": 16, "line": {"width": 2}}
        data.append(
            series(
                "running now",
                [row["path_bytes"] / MIB],
                [row["float"]["perplexity"]],
                RED,
                "markers",
                marker=ring,
            )
        )
    x, x2 = (
        axis("critical path at tiny size, MiB", domain=domain)
        for domain in ([0, 0.56], [0.66, 0.97])
    )
    return title, figure(
        data, x, axis("our perplexity"), 340, xaxis2=x2, yaxis2=axis("the paper's", anchor="x2")
    )


def _sides(x: list[float], y: list[float]) -> list[str]:
    """Each label goes to the side that is farthest from the other points and the labels so far."""
    points = [
        (480 * a / (max(x) - min(x)), 260 * b / (max(y) - min(y)))
        for a, b in zip(x, y, strict=True)
    ]  # in pixels
    offsets = {
        "middle right": (18, 0),
        "middle left": (-18, 0),
        "top center": (0, 12),
        "bottom center": (0, -12),
    }
    taken = list(points)
    sides = []
    for a, b in points:
        places = {side: (a + right, b + up) for side, (right, up) in offsets.items()}
        room = {
            side: min(math.hypot(u - p, 2 * (v - q)) for p, q in taken if (p, q) != (a, b))
            for side, (u, v) in places.items()
        }
        sides.append(max(room, key=room.__getitem__))
        taken.append(places[sides[-1]])
    return sides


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


def loss_chart(steps: Sequence[TrainingStep]) -> Figure:
    checked = [step for step in steps if step.validation_loss is not None]
    shown = steps[:: 1 + len(steps) // 500]
    data = [
        series(
            "training", [s.step for s in shown], [round(s.loss, 4) for s in shown], BLUE, "lines"
        ),
        series(
            "held-out text", [s.step for s in checked], [s.validation_loss for s in checked], RED
        ),
    ]
    return figure(data, axis("step", range=[0, steps[-1].steps]), axis("loss, nats per token"))
