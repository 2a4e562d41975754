"""Every setting that was tried, as a point of speed against quality and as a row in a table."""

from collections.abc import Sequence

from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, RED
from cflow_lab.drawing.markup import count_text, escape
from cflow_lab.drawing.numbers import perplexity_text, speed_text
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.scores import Scores

_HEADER = ("", "Settings", "tokens/s", "L1 misses", "perplexity")
_WITH_DRAFTING = "With drafting, where the speed holds only for the text that was written"


def tried_answer(tried: dict[int, Scores], now: Configuration, opening: Configuration) -> Answer:
    """`tried` is by each setting's number, which a click reports."""
    names = {number: settings_name(one.configuration, opening) for number, one in tried.items()}
    drafted = {number: one for number, one in tried.items() if one.configuration.drafts}
    plain = {number: one for number, one in tried.items() if number not in drafted}
    timed = {number: one.speed.tokens_per_second for number, one in plain.items() if one.speed}
    apart = " without drafting" if drafted else ""
    title = f"No setting{apart} has been timed yet"
    title += ". Set draft to off, and press Start" if now.drafts else ". Press Start"
    if timed:
        best = max(timed, key=timed.__getitem__)
        title = (
            f"Setting {best} is the fastest so far{apart}, at {speed_text(timed[best])} tokens/s"
        )
    caption = "Click a point or a row to go back to its settings."
    rows = "".join(_row(n, names[n], one, now) for n, one in reversed(plain.items()))
    if drafted:
        rows += f'<tr><th></th><th colspan="{len(_HEADER) - 1}">{_WITH_DRAFTING}</th></tr>'
        rows += "".join(_row(n, names[n], one, now) for n, one in reversed(drafted.items()))
    header = "".join(
        f'<th class="{"cf-number" if n > 1 else ""}">{name}</th>' for n, name in enumerate(_HEADER)
    )
    return Answer(
        title,
        caption,
        [chart(*_plot(plain, names, now), height=200)],
        method="Speed and perplexity are measured, and misses are simulated. Where the weights are "
        "random, the perplexity is that of the small trained model with the same wiring. The plot "
        "leaves out models with another tokenizer, since their perplexities cannot be compared, "
        "and speeds with drafting.",
        table_html=f'<table class="cf-tried"><tr>{header}</tr>{rows}</table>',
    )


def settings_name(configuration: Configuration, opening: Configuration) -> str:
    if configuration.same_as(opening):
        name = f"the opening settings: {configuration.name}"
    else:
        name = configuration.changes(opening) or configuration.name
    if configuration.drafts and "draft" not in configuration.changed_since(opening):
        name += f", draft {configuration.words('draft')}"
    if (
        configuration.drafts
        and configuration.values["prompt"] != opening.values["prompt"]
        and not opening.drafts
    ):
        name += f", prompt {configuration.words('prompt')}"
    return name


def _plot(
    tried: dict[int, Scores], names: dict[int, str], now: Configuration
) -> tuple[list[Series], Axis, Axis]:
    """Only perplexities of the same tokens can share an axis, so the current model's are drawn."""
    scored = [one for one in tried.values() if one.quality]
    reference = next((one for one in scored if one.configuration.same_as(now)), None)
    like = (reference or scored[-1]).quality if scored else None
    points = {
        number: (one.speed.tokens_per_second, one.quality.perplexity)
        for number, one in tried.items()
        if one.speed and one.quality and like and one.quality.is_comparable(like)
    }
    dots = Series(
        "",
        list(points.values()),
        BLUE,
        "dots",
        labels=[str(number) for number in points],
        hovers=[f"{number}: {names[number]}" for number in points],
        clicks=[f"go:{number}" for number in points],
    )
    here = [point for n, point in points.items() if tried[n].configuration.same_as(now)]
    wide = [bool(values) and max(values) > 20 * min(values) for values in _columns(points)]
    x = Axis(
        "tokens per second, measured (the best is at the bottom right)",
        log=wide[0],
        zero=not wide[0],
    )
    y = Axis("perplexity", log=wide[1])
    ring = Series("" if now.drafts else "current settings", here, RED, "ring")
    return [ring, dots], x, y


def _columns(points: dict[int, tuple[float, float]]) -> list[Sequence[float]]:
    return [[point[side] for point in points.values()] for side in (0, 1)]


def _row(number: int, name: str, one: Scores, now: Configuration) -> str:
    figures = (
        speed_text(one.speed.tokens_per_second) if one.speed else "–",
        count_text(one.misses.l1) if one.misses else "–",
        perplexity_text(one.quality.perplexity) if one.quality else "–",
    )
    if drafting := one.speed and one.speed.drafting:
        looping = ", on a text that repeats itself" if drafting.repeats_itself else ""
        name += f"; {drafting.tokens_per_step:.1f} tokens a step{looping}"
    current = one.configuration.same_as(now)
    cells = f"<td>{number}</td><td>{escape(name)}{' (current)' if current else ''}</td>"
    cells += "".join(f'<td class="cf-number">{figure}</td>' for figure in figures)
    look = ' class="cf-here"' if current else ""
    return f'<tr{look} data-click="go:{number}:row" tabindex="0">{cells}</tr>'
