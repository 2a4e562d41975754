"""Whether a model fits a machine's RAM, and how fast it would be there."""

from collections.abc import Iterator, Sequence

from cflow.analysis.fit import Fit, OnDisk, Placement
from cflow.host.units import size_text
from cflow_lab.drawing.answer import PAGE_WIDTH, Answer, Picture, Row
from cflow_lab.drawing.colours import GREY, RED, colour
from cflow_lab.drawing.labels import LINE_HEIGHT, drawn_key, row_of_labels, swatch, wrapped
from cflow_lab.drawing.markup import hover_title, line, rect, text_at
from cflow_lab.drawing.numbers import speed_text, time_text

_IN_RAM, _ON_DISK = "all in RAM", "experts on disk"
_BAR_HEIGHT = 22
_MEANINGS = {
    "weights": "The weights that stay in RAM",
    "KV cache": "The keys and values of a full context",
    "expert cache": "The experts that are kept in RAM from one token to the next",
    "the program": "Python, the kernels, the tokenizer and the engine's buffers",
}
_METHOD = (
    "No weights are read. The sizes come from the plans that an engine would run, and the cost "
    "model plays those plans at the machine's speeds. The KV cache grows with the context, and "
    "each token reads it, so decoding slows down as the context fills. The engine's options are "
    "its defaults, whatever the controls on the left say. A GiB is what a shop calls a GB of RAM."
)


def fit_answer(fit: Fit, machine: str) -> Answer:
    """`machine` is what to call it in a sentence."""
    placements: dict[str, Placement] = {_IN_RAM: fit}
    if fit.on_disk:
        placements[_ON_DISK] = fit.on_disk
    shown = fit.on_disk if fit.on_disk and fit.on_disk.fits else fit
    formats = fit.quant.replace("+", " + ")
    return Answer(
        _title(fit, machine),
        f"In {formats}, with a context of {fit.context:,} tokens. Sizes are analytic, and speeds "
        f"are predicted. {fit.about_context}".strip(),
        [_numbers(fit, shown), _bars(fit, placements), _assumed(fit.assumptions)],
        _METHOD,
        [row for name, placement in placements.items() for row in _rows(fit, name, placement)],
    )


def _title(fit: Fit, machine: str) -> str:
    needs = f"it needs {size_text(fit.total_bytes)}, and {size_text(fit.usable_bytes)} is usable"
    if fit.fits:
        title = f"Yes, {fit.model} fits on {machine}: {needs}"
    elif fit.on_disk and fit.on_disk.fits:
        title = f"Only with its experts on disk does {fit.model} fit on {machine}"
    else:
        title = f"No, {fit.model} does not fit on {machine}: {needs}"
    return title if fit.runs else f"{title}. But cflow cannot run this model"


def _parts(placement: Placement) -> dict[str, int]:
    parts = {"weights": placement.weight_bytes, "KV cache": placement.kv_bytes}
    if isinstance(placement, OnDisk) and placement.expert_cache_bytes:
        parts["expert cache"] = placement.expert_cache_bytes
    return parts | {"the program": placement.total_bytes - sum(parts.values())}


def _numbers(fit: Fit, shown: Placement) -> Picture:
    """Three large figures. A model that does not fit has no speed on this machine."""
    where = "of RAM" if shown is fit else "of RAM, with experts on disk"
    figures = [
        (size_text(shown.total_bytes), where, f"of the machine's {size_text(fit.ram_bytes)}")
    ]
    if shown.fits and shown.tokens_per_second:
        empty = speed_text(shown.first_tokens_per_second)
        figures += [
            (
                speed_text(shown.tokens_per_second),
                "tokens/s, predicted",
                f"{empty} with an empty context",
            ),
            (
                time_text(shown.first_token_seconds),
                "to the first token, predicted",
                f"after a prompt of {fit.prompt_tokens:,}",
            ),
        ]
    else:
        would = "" if shown.fits else f"{speed_text(fit.tokens_per_second)} predicted with more RAM"
        figures += [("–", "tokens/s", would), ("–", "to the first token", "")]
    width = PAGE_WIDTH / len(figures)
    parts = []
    for place, (number, unit, detail) in enumerate(figures):
        x = width * place
        parts += [
            rect(x, 3, width - 6, 66, f'rx="4" fill="{GREY}" fill-opacity=".1"'),
            text_at(x + 7, 31, number, 'font-size="26" font-weight="bold"'),
            text_at(x + 7, 47, unit),
            text_at(x + 7, 62, detail, 'font-size="11" opacity=".8"'),
        ]
    return Picture("".join(parts), PAGE_WIDTH, 74)


def _bars(fit: Fit, placements: dict[str, Placement]) -> Picture:
    """Each bar lies on a box that stands for the RAM, so one that does not fit sticks out."""
    scale = (PAGE_WIDTH - 2) / max(fit.ram_bytes, fit.total_bytes)
    limit = 1 + scale * fit.usable_bytes
    parts: list[str] = []
    top = 0.0
    for name, placement in placements.items():
        sizes = _parts(placement)
        if len(placements) > 1:
            left_out = f", where they take {size_text(placement.disk_bytes)}"
            label = f"With {name}{left_out if placement.disk_bytes else ''}"
            if isinstance(placement, OnDisk) and placement.expert_cache_bytes:
                label += f", and a cache that is taken to hit {placement.hit_rate:.0%}"
            parts.append(text_at(0, top + 14, label, 'font-weight="bold"'))
            top += 18
        key = [(f"{kind} {size_text(size)}", swatch(colour(kind))) for kind, size in sizes.items()]
        key_body, height = drawn_key(key, 0, PAGE_WIDTH, top)
        top += height + 5
        ram = f"The machine has {size_text(fit.ram_bytes)} of RAM"
        box = 1, top, scale * fit.ram_bytes, _BAR_HEIGHT + 8
        parts += [key_body, rect(*box, f'fill="{GREY}" fill-opacity=".1"', ram)]
        x = 1.0
        for kind, size in sizes.items():
            hover = f"{_MEANINGS[kind]}: {size_text(size)}"
            width = max(scale * size, 1) if size else 0
            parts.append(rect(x, top + 4, width, _BAR_HEIGHT, f'fill="{colour(kind)}"', hover))
            x += width
        parts.append(rect(*box, 'fill="none" stroke="currentColor"'))
        bottom = top + _BAR_HEIGHT + 8
        dashes = f'stroke="{RED}" stroke-width="2" stroke-dasharray="4 2"'
        parts.append(line(limit, top - 2, limit, bottom + 3, dashes))
        top = bottom + 2
    label = f"{size_text(fit.usable_bytes)} is usable, of {size_text(fit.ram_bytes)} of RAM"
    why = hover_title("The rest of the RAM is left to the operating system")
    parts.append(f"<g>{why}{row_of_labels([(limit, label)], top + 14, PAGE_WIDTH)}</g>")
    return Picture("".join(parts), PAGE_WIDTH, top + 20)


def _assumed(sentences: Sequence[str]) -> Picture:
    """As a picture, so that a saved figure does not lose them."""
    parts = [text_at(0, 11, "What was assumed", 'font-size="11" font-weight="bold"')]
    y = 11
    for sentence in sentences:
        parts.append(text_at(0, y + LINE_HEIGHT - 2, "•", 'font-size="11"'))
        for text in wrapped(sentence, (PAGE_WIDTH - 10) * 12 / 11):
            y += LINE_HEIGHT - 2
            parts.append(text_at(10, y, text, 'font-size="11"'))
    return Picture("".join(parts), PAGE_WIDTH, y + 5)


def _rows(fit: Fit, name: str, placement: Placement) -> Iterator[Row]:
    for part, size in _parts(placement).items():
        yield {
            "placement": name,
            "part": part,
            "size_bytes": size,
            "total_bytes": placement.total_bytes,
            "usable_bytes": fit.usable_bytes,
            "ram_bytes": fit.ram_bytes,
            "fits": placement.fits,
            "predicted_tokens_per_second": placement.tokens_per_second,
            "predicted_first_token_seconds": placement.first_token_seconds,
            "assumed_hit_rate": placement.hit_rate if isinstance(placement, OnDisk) else None,
            "model": fit.model,
            "quant": fit.quant,
            "context": fit.context,
            "prompt_tokens": fit.prompt_tokens,
            "machine": fit.machine,
        }
