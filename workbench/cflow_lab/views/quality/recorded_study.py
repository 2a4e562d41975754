"""The view “What delays cost”: a recorded study of the shipped checkpoints, whatever is loaded."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cflow.host.units import KIB
from cflow.studies.recorded import as_percent, recorded
from cflow_lab.drawing.answer import Answer, Row, SideBySide
from cflow_lab.drawing.charts import PAGE_WIDTH, Axis, Series, Trace, chart, plain
from cflow_lab.drawing.colours import BLUE, GREEN, GREY, ORANGE, RED
from cflow_lab.widgets.view import View

Study = dict[str, Any]
_PLAIN, _DELAYED = "standard", "arch2_4_combined"
_LEFT_WIDTH = 380
_RIGHT_WIDTH = PAGE_WIDTH - _LEFT_WIDTH
# Where a dot's label goes. The dots of the other checkpoints are too close together for one.
_LABEL_PLACES = dict.fromkeys(("0/0", "2/0", "2/2", "0/2 pre"), "bottom center")
_LABEL_PLACES |= dict.fromkeys(("1/1", "arch1", "arch3", "parallel", "ssm"), "top center")
_LABEL_PLACES |= {"1/2": "middle right", "1/0": "middle right", "arch5": "middle left"}
_CAPTION = "Recorded on 400 held-out TinyStories, not on the model or the text that you chose."
_PERPLEXITY = (
    "Perplexity says how many tokens a model is, in effect, choosing between, so lower is better. "
    "It depends on the text, so these figures differ from those on other stories."
)


class QualityView(View):
    def _build(self) -> list[Any]:
        rewiring = partial(rewiring_answer, recorded("quality"))
        return [self._panel(self._answer), self._panel(rewiring)]

    def _answer(self) -> Answer:
        """The study, with the current setting marked. Only a checkpoint that runs exactly as it was
        trained is the current setting."""
        writer = self._subject.writer
        exact = writer.checkpoint if writer and not writer.model.is_rewired else ""
        return quality_answer(recorded("quality"), exact)


def quality_answer(study: Study, current: str) -> Answer:
    """Perplexity against the critical path. `current` names the checkpoint that is exactly the
    current setting, or is "" if none is."""
    rows = {one["name"]: _checkpoint_row(one) for one in study["checkpoints"]}
    plain, delayed = rows[_PLAIN], rows[_DELAYED]
    held_out, stories = (study["against_standard"][text] for text in ("held_out", "stories"))
    cost, cost_on_stories = (as_percent(text["ratios"][_DELAYED]) for text in (held_out, stories))
    noise = max(max(runs) / min(runs) - 1 for runs in study["seeds"].values())
    seeds = [
        {**rows[name], "seed": seed, "perplexity": value}
        | {"shipped_perplexity": None, "paper_perplexity": None}
        for name, runs in study["seeds"].items()
        for seed, value in enumerate(runs[1:], 1)
    ]
    ours = [_dots("other seeds", seeds, "perplexity", GREY)]
    if current in rows:
        ours.append(_dots("this setting", [rows[current]], "perplexity", RED, "ring"))
    published = [row for row in rows.values() if row["paper_perplexity"]]
    # The two perplexities are over different vocabularies, so they cannot share an axis.
    left = chart(
        [*ours, _dots("ours, as δd/δe", list(rows.values()), "perplexity", BLUE)],
        Axis("our critical path, KiB"),
        Axis("our perplexity, before quantisation"),
        width=_LEFT_WIDTH,
        height=320,
    )
    right = chart(
        [_dots("the paper's models", published, "paper_perplexity", ORANGE)],
        Axis("our critical path, KiB"),
        Axis("the paper's perplexity"),
        width=_RIGHT_WIDTH,
        height=320,
    )
    left.data[-1].update(_labels(list(rows.values())))
    right.data[-1].update(_labels(published), textposition="top center")
    pictures = [left, right]
    return Answer(
        f"In the small shipped checkpoints, δd = 1 with δe = 2 changes perplexity by {cost} "
        f"and makes the critical path {plain['path_bytes'] / delayed['path_bytes']:.1f}× shorter",
        _CAPTION,
        [SideBySide(pictures)],
        f"{_PERPLEXITY} A label such as 1/2 gives δd and δe, and hovering names any dot. The dots "
        "were scored in float, before quantisation. The title is for the checkpoints as shipped, "
        "with a 95% interval over the "
        f"stories. On the {stories['documents']} stories that come with cflow, the change is "
        f"{cost_on_stories}: a short text cannot show so small a gap. Runs that differ only in "
        f"their seed are up to {noise:.1%} apart, so dots that are closer than that are tied. "
        "The paper's models are larger and have another vocabulary, so only their order can be "
        "compared with ours.",
        [*rows.values(), *seeds],
    )


def _checkpoint_row(checkpoint: dict[str, Any]) -> Row:
    return {
        "checkpoint": checkpoint["name"],
        "label": checkpoint["label"],
        "seed": 0,
        "path_bytes": checkpoint["path_bytes"],
        "perplexity": checkpoint["float"]["perplexity"],
        "shipped_perplexity": checkpoint["shipped"]["perplexity"],
        "paper_perplexity": checkpoint["paper_perplexity"],
    }


def _dots(name: str, rows: Sequence[Row], field: str, tint: str, style: str = "dots") -> Series:
    points = [(row["path_bytes"] / KIB, row[field]) for row in rows]
    hovers = [
        f"{row['label']}: {row['checkpoint']}\nperplexity {y:.2f}\ncritical path {x:.0f} KiB"
        for row, (x, y) in zip(rows, points, strict=True)
    ]
    return Series(name, points, tint, style, hovers=hovers)


def _labels(rows: Sequence[Row]) -> Trace:
    """The keys of a trace that write the labels beside its dots. The spaces clear a ring."""
    labels = [row["label"] for row in rows]
    return {
        "mode": "markers+text",
        "text": [plain(f" {label} ") if label in _LABEL_PLACES else "" for label in labels],
        "textposition": [_LABEL_PLACES.get(label, "top center") for label in labels],
        "cliponaxis": False,
    }


def rewiring_answer(study: Study) -> Answer:
    by_delays = {f"{row['dense_delay']}/{row['expert_delay']}": row for row in study["rewired"]}
    kinds = {"trained": ("trained with delays", BLUE), "rewired": ("delays added later", RED)}
    dots = [
        Series(name, list(enumerate(row[field] for row in by_delays.values())), tint, "dots")
        for field, (name, tint) in kinds.items()
    ]
    delays = Axis("δd/δe, in layers", ticks=list(enumerate(by_delays)))
    top_k = [(row["top_k"], row["perplexity"]) for row in study["top_k"]]
    pictures = [
        chart(dots, delays, Axis("perplexity"), width=_LEFT_WIDTH),
        chart(
            [Series("trained with top-2", top_k, GREEN, "line+dots")],
            Axis("top-k when decoding", ticks=[(k, str(k)) for k, _ in top_k]),
            Axis("perplexity"),
            width=_RIGHT_WIDTH,
        ),
    ]
    rows = [
        _change_row(name, row["dense_delay"], row["expert_delay"], 2, row[field])
        for field, (name, _) in kinds.items()
        for row in study["rewired"]
    ]
    rows += [_change_row("top-k changed later", 1, 2, k, value) for k, value in top_k]
    main = by_delays["1/2"]
    return Answer(
        f"A small shipped checkpoint has a perplexity of {main['trained']:.1f} if it was trained "
        f"with δd = 1 and δe = 2, but {main['rewired']:.1f} if they are added later",
        _CAPTION,
        [SideBySide(pictures)],
        f"{_PERPLEXITY} On the left, delays are added to the checkpoint {_PLAIN}, which was "
        f"trained without any. On the right, {_DELAYED} decodes with more or fewer experts than "
        "it was trained with. All are scored as they are shipped, in Q4_0.",
        rows,
    )


def _change_row(case: str, dense: int, expert: int, top_k: int, perplexity: float) -> Row:
    delays = {"dense_delay": dense, "expert_delay": expert}
    return {"case": case, **delays, "top_k": top_k, "perplexity": perplexity}
