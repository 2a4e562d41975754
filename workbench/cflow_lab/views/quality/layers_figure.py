"""Which layers suffer least from a change, and what a repair has won back."""

import dataclasses
import math
from collections.abc import Sequence

from cflow_lab.drawing.answer import Answer, Row, SideBySide
from cflow_lab.drawing.bars import Columns, column_chart
from cflow_lab.drawing.cards import Change, card
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, GREY, RED
from cflow_lab.drawing.markup import counted
from cflow_lab.drawing.numbers import perplexity_text
from cflow_lab.session.layers import named_layers
from cflow_lab.session.scores import Delays, Repair
from cflow_lab.session.settings import DECLARATIONS
from cflow_lab.views.quality.divergence_figure import (
    KL_AXIS,
    KL_MEANING,
    divergence_row,
    interval_text,
    kl_axis,
    kl_text,
    original_row,
    whisker,
)

_NAMED = 3  # layers in the title


def sensitivity_answer(
    rows: Sequence[Row], change: str, tint: str, text_name: str, basis: str
) -> Answer:
    """`rows` are those of `cflow.sensitivity`. `change` is what was done, such as "δd = 1"."""
    ranked = sorted(rows, key=lambda row: row["kl"])
    least, worst = ranked[: min(_NAMED, max(len(ranked) - 1, 1))], ranked[-1]
    y, floor = kl_axis([row["kl"] for row in rows])
    highs = [row["high"] for row in rows if math.isfinite(row["high"])]
    if not y.log and (top := max([worst["kl"], *highs])):  # so that no ring sits on a label
        y = dataclasses.replace(y, span=(-0.06 * top, 1.06 * top))
    hovers = [
        f"Layer {row['layer']}: KL {kl_text(row['kl'])}, and the same next token "
        f"{row['same_argmax']:.0%} of the time"
        for row in rows
    ]
    points = {row["layer"]: (row["layer"], max(row["kl"], floor)) for row in rows}
    series = [
        *(whisker(row["layer"], row["low"], row["high"], floor) for row in rows),
        Series("suffer least", [points[row["layer"]] for row in least], RED, "ring"),
        Series("one layer changed alone", list(points.values()), tint, "dots", hovers=hovers),
    ]
    last = max(points)
    ticks = [(layer, str(layer)) for layer in range(0, last + 1, 1 + last // 16)]
    named = ", ".join(str(row["layer"]) for row in least)
    suffer = f"Layers {named} suffer" if len(least) > 1 else f"Layer {named} suffers"
    if unchanged := [row["layer"] for row in rows if row["kl"] == 0]:
        basis += f" In {named_layers(unchanged)}, this changes no logit."
    return Answer(
        f"{suffer} least from {change} (KL {kl_text(least[0]['kl'])} at best), "
        f"and layer {worst['layer']} most (KL {kl_text(worst['kl'])})",
        f"Measured on {worst['tokens']:,} tokens of {text_name}. {basis}",
        [chart(series, Axis("layer", span=(-0.5, last + 0.5), ticks=ticks), y, height=280)],
        f"Each point is the original model with only that layer changed. {KL_MEANING} The grey "
        "lines are 95% intervals. Changing several layers together usually costs more than the "
        "sum of their points.",
        [{**row, "change": change, "text": text_name} for row in rows],
    )


def delays_text(delays: Delays) -> str:
    """Such as "δd = 1 and δe = 2"."""
    return " and ".join(f"{DECLARATIONS[knob].label} = {delay}" for knob, delay in delays)


def repair_text(repair: Repair) -> str:
    among = counted(repair.all_layers, "layer")
    return f"{delays_text(repair.delays)} in {len(repair.layers)} of {among}"


def repair_answer(repair: Repair, basis: str) -> Answer:
    before, after = repair.untouched, repair.repaired
    verb = "lowers" if after.kl < before.kl else "does not lower"
    delayed = ", ".join(map(str, repair.layers))
    about = {**dict(repair.delays), "delayed_layers": delayed, "text": repair.text.name}
    rows = [
        {"model": "original", **original_row(after), "text": repair.text.name},
        {"model": "untouched", **divergence_row(before), **about},
        {"model": "repaired", **divergence_row(after), **about, "file": str(repair.path)},
    ]
    pictures = [
        column_chart([_columns(rows, field)], "", axis, width=290, height=180)
        for field, axis in (
            ("kl", Axis(KL_AXIS)),
            ("perplexity", Axis("perplexity", log=before.perplexity > 20 * after.perplexity)),
        )
    ]
    was = (
        f"untouched: {kl_text(before.kl)}",
        f"the same next token; was {before.same_argmax:.0%}",
        f"untouched: {perplexity_text(before.perplexity)}",
    )
    cards = [
        card("kl", "KL, nats", kl_text(after.kl), Change(was[0]), "", interval_text(after)),
        card("same", "", f"{after.same_argmax:.1%}", Change(was[1]), ""),
        card("unsure", "perplexity", perplexity_text(after.perplexity), Change(was[2]), ""),
    ]
    return Answer(
        f"With {repair_text(repair)}, the repair {verb} the KL: from "
        f"{kl_text(before.kl)} to {kl_text(after.kl)}",
        f"Measured on {after.tokens:,} held-out tokens of {repair.text.name}. {basis}",
        [SideBySide(pictures)],
        f"The delayed layers are {delayed}. “Untouched” has the same delays and the original "
        "weights. The repair corrects the weights by least squares, with no training, so that "
        "each block's output comes close to the original model's. It reads at most "
        f"{repair.most_tokens:,} tokens. A fifth of the "
        "text is held out: it is used neither to choose the layers nor to fit them. The repaired "
        f"model is scored as it is in its file. {KL_MEANING} Untouched it has the "
        f"{interval_text(before)}, and repaired the {interval_text(after)}.",
        rows,
        lead_html=f'<div class="cf-cards cf-short">{"".join(cards)}</div>',
    )


def _columns(rows: Sequence[Row], field: str) -> Columns:
    return Columns("", {row["model"]: row[field] for row in rows}, BLUE if field == "kl" else GREY)
