"""The experts that each token chooses, layer by layer."""

from collections.abc import Iterator, Mapping, Sequence

from cflow.measure.routing import Choices
from cflow_lab.drawing.answer import PAGE_WIDTH, Answer, Picture
from cflow_lab.drawing.colours import GREEN, GREY, PLUM
from cflow_lab.drawing.labels import drawn_key, row_of_labels, shortened, swatch, text_width
from cflow_lab.drawing.markup import CENTRED, rect, text_at

_TOP, _LAYER_GAP = 80, 5
_ROW_HEIGHT, _LAYER_HEIGHTS, _ALL_LAYERS_HEIGHT = 2.5, (38, 120), 240  # a row is one expert
_TOKEN_WIDTH, _LEAST_STEP = 58, 12  # what an upright token takes, along it and across it
_MOST_LAYERS, _MOST_CHOICES = 6, 16
_FIRST, _LATER, _DELAYED = GREEN, f"{GREEN}70", PLUM
_Ranking = list[tuple[str, int]]  # a router's choices, the best first, each after the node it is in


def routing_answer(
    tokens: Sequence[str] | None,
    choices: Sequence[Choices],
    experts: Mapping[str, int],
    source: str,
    late_nodes: Mapping[str, str] | None = None,
) -> Answer:
    """`tokens` is None for a model with no tokenizer. `experts` says how many each node has.

    Where a layer's experts are split, `experts` has only the node that is on time, and `late_nodes`
    gives its partner, which runs the same router's weaker choices. The two share one band.
    """
    if not experts:
        return Answer("This model has no experts, so every token reads the same weights")
    late_nodes = late_nodes or {}
    rankings = [
        {node: _ranking(chosen, node, late_nodes) for node in experts} for chosen in choices
    ]
    touched = {(node, expert) for one in rankings for node in one for _, expert in one[node]}
    each, total = sum(map(len, choices[0].values())), sum(experts.values())
    caption = f"Measured on {source}. A column is a token, and a row an expert."
    height = min(max(_ROW_HEIGHT * max(experts.values()), _LAYER_HEIGHTS[0]), _LAYER_HEIGHTS[1])
    shown = _spread(list(experts), min(_MOST_LAYERS, int(_ALL_LAYERS_HEIGHT / height)))
    if len(shown) < len(experts):
        caption += f" {len(shown)} of the {len(experts)} layers are shown."
    rows = [
        {"position": position, **({"token": tokens[position]} if tokens else {})}
        | {"node": node, "rank": rank, "expert": expert}
        for position, by_band in enumerate(rankings)
        for ranking in by_band.values()
        for rank, (node, expert) in enumerate(ranking, 1)
    ]
    return Answer(
        f"A token reads {each:,} of the {total:,} experts, "
        f"but {len(choices)} tokens together read {len(touched):,}",
        caption,
        [_picture(tokens, rankings, {node: experts[node] for node in shown}, height)],
        "In each layer a router scores all the experts for the token, and only the top-k are read. "
        "These are the choices that the engine made as it decoded. Each band is a layer.",
        rows,
    )


def _ranking(chosen: Choices, node: str, late_nodes: Mapping[str, str]) -> _Ranking:
    parts = [node, late_nodes[node]] if node in late_nodes else [node]
    return [(part, expert) for part in parts for expert in chosen[part]]


def _spread(names: list[str], most: int) -> list[str]:
    """The first, the last, and others evenly between them."""
    if len(names) <= most:
        return names
    return [names[round(n * (len(names) - 1) / (most - 1))] for n in range(most)]


def _picture(
    tokens: Sequence[str] | None,
    choices: Sequence[Mapping[str, _Ranking]],
    experts: Mapping[str, int],
    height: float,
) -> Picture:
    names = {node: shortened(node, 110) for node in experts}
    left = max(map(text_width, names.values())) + 8
    step = (PAGE_WIDTH - left) / len(choices)
    key = [("the router's first choice", swatch(_FIRST)), ("its other choices", swatch(_LATER))]
    if any(choices[0][node][-1][0] != node for node in experts):
        key.append(("added late", rect(-1, -5, 5, 10, f'fill="{_DELAYED}"')))
    top_k_varies = len({len(ranking) for ranking in choices[0].values()}) > 1
    parts = [drawn_key(key, left, PAGE_WIDTH)[0]]
    top: float = _TOP if tokens else 52
    parts += _column_labels(tokens, len(choices), left, step, top - 4)
    for node, count in experts.items():
        parts.append(text_at(0, top + height / 2 + (-3 if top_k_varies else 4), names[node]))
        if top_k_varies:
            parts.append(text_at(0, top + height / 2 + 12, f"top-{len(choices[0][node])}"))
        backdrop = f'fill="{GREY}" opacity=".12"'
        parts.append(rect(left, top, PAGE_WIDTH - left, height, backdrop))
        row = height / count
        for position, chosen in enumerate(choices):
            who = repr(tokens[position]) if tokens else f"The token at position {position}"
            for rank, (part, expert) in enumerate(chosen[node][:_MOST_CHOICES]):
                width = (0.92 if part == node else 0.5) * step  # so colour is not the only cue
                box = left + step * position, top + row * expert, width, max(row, 1)
                tint, hover = _LATER if rank else _FIRST, f"{who} chose expert {expert}"
                if part != node:
                    tint, hover = _DELAYED, f"{hover}, which is added late"
                parts.append(rect(*box, f'fill="{tint}"', hover))
        top += height + _LAYER_GAP
    return Picture("".join(parts), PAGE_WIDTH, top)


def _column_labels(
    tokens: Sequence[str] | None, count: int, left: float, step: float, y: float
) -> Iterator[str]:
    if not tokens:
        yield text_at((left + PAGE_WIDTH) / 2, y - 16, "position in the text", CENTRED)
        places = [(left + step * (n + 0.5), str(n)) for n in range(0, count, 5)]
        yield row_of_labels(places, y, PAGE_WIDTH)
        return
    for position in range(0, count, int(_LEAST_STEP // step) + 1):
        turned = f'transform="translate({left + step * (position + 0.5) + 3:.1f},{y}) rotate(-90)"'
        yield text_at(
            0, 0, shortened(tokens[position].replace("\n", "↵").strip(), _TOKEN_WIDTH), turned
        )
