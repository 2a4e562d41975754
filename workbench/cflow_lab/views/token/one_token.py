"""A sketch of what a transformer does for one token, with the bytes that each part reads."""

from collections import Counter
from collections.abc import Iterator, Mapping

from cflow import ModelSpec
from cflow.host.units import size_text
from cflow.model.nodes import Mixer, Node
from cflow_lab.drawing.answer import Answer, Picture
from cflow_lab.drawing.charts import PAGE_WIDTH
from cflow_lab.drawing.colours import BLOCK_TITLES, GREY, colour, ink_on
from cflow_lab.drawing.markup import CENTRED, RIGHT_ALIGNED, counted, line, rect, text_at
from cflow_lab.widgets.view import View

# In pixels. The residual stream runs down the page, and the blocks stand on its right.
_LOOP_X, _STREAM_X, _BLOCK_X, _JOB_X = 22, 100, 150, 262
_BOX_WIDTH, _BOX_HEIGHT, _BLOCK_PITCH, _LAYER_TOP = 100, 26, 50, 80
_STROKE = 'fill="none" stroke="currentColor" stroke-width="1.2"'
_BOLD, _FAINT = 'font-weight="bold"', 'opacity=".75"'


class OneTokenView(View):
    def _answer(self) -> Answer:
        subject = self._subject
        return one_token_answer(subject.spec, subject.sizes.by_node, subject.settings.position)


def one_token_answer(
    spec: ModelSpec, node_bytes: Mapping[str, tuple[int, int]], position: int
) -> Answer:
    """The sketch of one token. `node_bytes` is what the token at `position` reads at each node:
    (weights, KV cache)."""
    weights: Counter[str] = Counter()
    kv_cache: Counter[str] = Counter()
    for node in spec.graph.nodes:
        weights[node.kind] += node_bytes[node.name][0]
        kv_cache[node.kind] += node_bytes[node.name][1]
    titles = {node.kind: node.title for node in spec.graph.nodes}
    rows = [
        {
            "part": titles[kind],
            "weight_bytes": size,
            "kv_cache_bytes": kv_cache[kind],
        }
        for kind, size in weights.items()
        if size
    ]
    return Answer(
        f"The token at position {position:,} reads {size_text(weights.total())} of weights and "
        f"{size_text(kv_cache.total())} of {spec.graph.state_title}",
        "Analytic. A block's bytes are added up over all the layers.",
        [_sketch(spec, weights, kv_cache)],
        "The bytes follow from the shapes of the matrices and from their number format. The sketch "
        "shows the blocks in the order of an ordinary transformer, and leaves out the norms, which "
        "rescale each block's input. The view “dag” draws a model's exact connections.",
        rows,
    )


def _sketch(spec: ModelSpec, weights: Counter[str], kv_cache: Counter[str]) -> Picture:
    nodes = spec.graph.nodes
    examples = {node.kind: node for node in nodes}
    blocks = [examples[kind] for kind in BLOCK_TITLES if kind in examples]
    layer_height = 24 + _BLOCK_PITCH * len(blocks)
    head_y = _LAYER_TOP + layer_height + 28
    last_y = head_y + 38
    layers = len({node.layer for node in nodes if node.kind in BLOCK_TITLES})
    box = _STREAM_X - 50, _LAYER_TOP, PAGE_WIDTH - _STREAM_X + 50, layer_height
    mixers = [block.title for block in blocks if block.lane == "mixers"]
    either = f", each with {' or '.join(mixers)}" if mixers[1:] else ""
    parts = [
        rect(*box, f'rx="6" fill="{GREY}" fill-opacity=".13"'),
        text_at(_BLOCK_X, _LAYER_TOP + 17, f"{counted(layers, 'layer')} like this{either}", _BOLD),
        text_at(_STREAM_X, 14, "the latest token", f"{CENTRED} {_BOLD}"),
        text_at(PAGE_WIDTH - 8, 14, "bytes read", f"{RIGHT_ALIGNED} {_FAINT}"),
        _arrow_down(20, 35),
        *_part(nodes[0], _STREAM_X - _BOX_WIDTH / 2, 48, weights, kv_cache),
        _arrow_down(61, head_y - _BOX_HEIGHT / 2, width=3),
        _upright(_STREAM_X - 24, _LAYER_TOP + layer_height / 2, "residual stream"),
        *_part(nodes[-1], _STREAM_X - _BOX_WIDTH / 2, head_y, weights, kv_cache),
        _arrow_down(head_y + _BOX_HEIGHT / 2, last_y - 8),
        text_at(_STREAM_X, last_y + 4, f"{spec.vocab_size:,} logits", f"{CENTRED} {_BOLD}"),
        text_at(_JOB_X, last_y + 4, "one score for each token of the vocabulary"),
        f'<path d="M{_STREAM_X - 54},{last_y} H{_LOOP_X} V10 h16" {_STROKE}/>',
        _tip(_LOOP_X + 20, 10, "right"),
        _upright(_LOOP_X - 8, last_y / 2, "choose the next token, and repeat"),
    ]
    for place, block in enumerate(blocks):
        y = _LAYER_TOP + 44 + _BLOCK_PITCH * place
        parts += [*_branch(y), *_part(block, _BLOCK_X, y, weights, kv_cache)]
    return Picture("".join(parts), PAGE_WIDTH, last_y + 12)


def _part(
    node: Node, left: float, y: float, weights: Counter[str], kv_cache: Counter[str]
) -> Iterator[str]:
    """One part of the sketch: its box, what it does, and what it reads."""
    kind, tint = node.kind, colour(node.kind)
    box = left, y - _BOX_HEIGHT / 2, _BOX_WIDTH, _BOX_HEIGHT
    yield rect(*box, f'rx="4" fill="{tint}"', f"{node.title}: {node.purpose}")
    yield text_at(left + _BOX_WIDTH / 2, y + 4, node.title, f'{CENTRED} fill="{ink_on(tint)}"')
    yield text_at(_JOB_X, y + 4, node.purpose)
    yield text_at(PAGE_WIDTH - 8, y + 4, f"{size_text(weights[kind])} of weights", RIGHT_ALIGNED)
    if isinstance(node, Mixer):
        kept = f"{size_text(kv_cache[kind])} of {node.state_title}"
        yield text_at(PAGE_WIDTH - 8, y + 19, kept, RIGHT_ALIGNED)


def _branch(y: float) -> Iterator[str]:
    """The arrows of one block. A block reads the stream, and its result is added to the stream a
    little further down."""
    sum_y = y + 21
    yield line(_STREAM_X, y - 4, _BLOCK_X - 4, y - 4, _STROKE)
    yield _tip(_BLOCK_X, y - 4, "right")
    yield f'<path d="M{_BLOCK_X + 20},{y + _BOX_HEIGHT / 2} V{sum_y} H{_STREAM_X + 12}" {_STROKE}/>'
    yield _tip(_STREAM_X + 8, sum_y, "left")
    disc = f'cx="{_STREAM_X}" cy="{sum_y}" r="8" stroke="currentColor"'
    yield f'<circle class="cf-paper" fill="white" {disc}/>'
    yield f'<path d="M{_STREAM_X - 4},{sum_y} h8 m-4,-4 v8" {_STROKE}/>'


def _arrow_down(top: float, bottom: float, width: float = 1.2) -> str:
    look = f'stroke="currentColor" stroke-width="{width}"'
    return line(_STREAM_X, top, _STREAM_X, bottom - 5, look) + _tip(_STREAM_X, bottom, "down")


def _tip(x: float, y: float, direction: str) -> str:
    turn = {"right": 0, "down": 90, "left": 180}[direction]
    place = f'transform="translate({x},{y}) rotate({turn})"'
    return f'<path d="M0,0 l-7,-4 v8 z" fill="currentColor" {place}/>'


def _upright(x: float, y: float, text: str) -> str:
    return text_at(0, 0, text, f'{CENTRED} transform="translate({x},{y:.1f}) rotate(-90)"')
