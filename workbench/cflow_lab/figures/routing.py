"""The experts that each token chooses, layer by layer."""

from collections.abc import Mapping, Sequence

from cflow.measure.routing import Choices, experts_touched
from cflow_lab.figures.colours import GREEN, GREY
from cflow_lab.figures.markup import drawing, heading, rect, text_at

_WIDTH, _LEFT, _TOP, _LAYER_HEIGHT = 720, 70, 52, 48
_MOST_LAYERS, _MOST_CHOICES = 6, 16


def routing_panel(
    tokens: Sequence[str], choices: Sequence[Choices], experts: Mapping[str, int], origin: str
) -> str:
    """`experts` says how many each node has."""
    each, total = sum(map(len, choices[0].values())), sum(experts.values())
    answer = (
        f"Each token reads {each} of the {total} experts, "
        f"and {len(tokens)} tokens touch {experts_touched(choices)} of them"
    )
    detail = (
        f"Measured; weights {origin}. A column is a token, a band a layer, and a row an expert. "
        "The strongest green is the router's first choice."
    )
    if len(experts) > _MOST_LAYERS:
        detail += f" The first {_MOST_LAYERS} layers are shown."
    step = (_WIDTH - _LEFT - 30) / len(tokens)
    parts = []
    for column, token in enumerate(tokens):
        slant = f'transform="translate({_LEFT + step * (column + 0.6):.1f},{_TOP - 4}) rotate(-50)"'
        parts.append(text_at(0, 0, token[:9], slant))
    top = _TOP
    for node, count in list(experts.items())[:_MOST_LAYERS]:
        parts.append(text_at(0, top + _LAYER_HEIGHT / 2 + 4, node[:11]))
        backdrop = f'fill="{GREY}" opacity=".12"'
        parts.append(rect(_LEFT, top, step * len(tokens), _LAYER_HEIGHT, backdrop))
        row = _LAYER_HEIGHT / count
        for column, (token, chosen) in enumerate(zip(tokens, choices, strict=True)):
            for rank, expert in enumerate(chosen[node][:_MOST_CHOICES]):
                box = _LEFT + step * column, top + row * expert, step - 1, max(row, 1)
                look = f'fill="{GREEN}" opacity="{0.45 if rank else 1}"'
                parts.append(rect(*box, look, f"{token!r} chose expert {expert}"))
        top += _LAYER_HEIGHT + 6
    return heading(answer, detail) + drawing("".join(parts), _WIDTH, top)
