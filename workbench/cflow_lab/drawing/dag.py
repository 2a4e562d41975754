"""The dependency graph of one token. Time runs from left to right, in steps.

Each block stands in the first step at which its input is ready. So blocks that can run side by
side stand in one column, and a delay leaves fewer steps.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from cflow import ModelSpec
from cflow.host.units import size_text
from cflow.model.hyperparameters import per_layer
from cflow.model.nodes import LANES, Mixer, Node
from cflow_lab.drawing import dag_marks
from cflow_lab.drawing.answer import Answer, Picture
from cflow_lab.drawing.charts import PAGE_WIDTH
from cflow_lab.drawing.colours import GREY, RED, colour, ink_on
from cflow_lab.drawing.dag_key import with_key, with_length
from cflow_lab.drawing.markup import CENTRED, counted, escape, hover_title, rect, text_at
from cflow_lab.session.subject import Subject

if TYPE_CHECKING:
    from cflow.analysis.traffic import Traffic
    from cflow.model.graph import Graph


_TOP_LANE, _LANE_PITCH, _LOWEST_LANE = 16, 23, 100
_LANE_NAMES = {"stream": "sums", "dense": "dense FFN"}
_LEFT, _BOX_HEIGHT = 68, 20
_NARROWEST_LABELLED = 21
_RULER_HEIGHT = 4  # more room at the top, for the layers' numbers where blocks have no labels


def steps_of(graph: Graph) -> dict[str, int]:
    """The step of each node. A sum takes no time, so it has the step of its last input. The norm
    of a block's output counts as a part of that block, as the norm of its input does."""
    return _steps_and_owners(graph)[0]


def _steps_and_owners(graph: Graph) -> tuple[dict[str, int], dict[str, Node]]:
    """A node's owner is the node that it is drawn as a part of, which is usually itself. But Gemma
    normalises and adds blocks' outputs before they reach the residual stream. Those norms and sums
    belong to the last of their blocks."""
    steps: dict[str, int] = {}
    owners: dict[str, Node] = {}
    taken: set[tuple[str, int]] = set()
    for node in graph.nodes:
        step = max((steps[name] for name in node.inputs), default=-1)
        sources = [owners[name] for name in node.inputs]
        owners[node.name] = node
        if (node.is_cap or node.is_junction) and all(each.lane != "stream" for each in sources):
            owners[node.name] = max(sources, key=lambda n: (steps[n.name], LANES.index(n.lane)))
        elif not node.is_junction:
            step += 1
            while (node.lane, step) in taken:  # a lane has room for one block in a step
                step += 1
            taken.add((node.lane, step))
        steps[node.name] = step
    return steps, owners


def step_count(graph: Graph) -> int:
    """The number of steps in the DAG, without the embedding and the head."""
    return steps_of(graph)[graph.nodes[-1].name] - 1


def subject_dag(subject: Subject, *, zoom: float = 1, selected: str = "") -> Answer:
    path = subject.traffic.critical_path
    picture = dag(subject.graph, path, zoom=zoom, selected=selected, spec=subject.spec)
    undelayed = (subject.undelayed or subject.spec).graph
    picture = with_length(picture, _LEFT, step_count(subject.graph), step_count(undelayed))
    return dag_answer(subject.spec, subject.traffic, picture, subject.sizes.by_node)


def dag_answer(
    spec: ModelSpec, traffic: Traffic, picture: Picture, node_bytes: dict[str, tuple[int, int]]
) -> Answer:
    graph = spec.graph
    steps, owners = _steps_and_owners(graph)
    blocks = sum(node.lane != "stream" for node in graph.nodes)
    size, share = size_text(traffic.path_bytes), traffic.path_bytes / max(traffic.layer_bytes, 1)
    title = f"{counted(blocks, 'block')} in {counted(step_count(graph), 'step')}: "
    title += f"the critical path carries {size}, {share:.0%} of the bare weights"
    rows = [
        {
            "node": node.name,
            "kind": node.kind,
            "layer": node.layer,
            "step": steps[node.name],
            "inputs": " ".join(node.inputs),
            "weight_bytes": node_bytes[node.name][0],
            "kv_cache_bytes": node_bytes[node.name][1],
            "on_critical_path": node.name in traffic.critical_path,
        }
        for node in graph.nodes
    ]
    caption = (
        "Analytic. Bare weights leave out scales, routers and the head. With those, a token reads "
        f"{size_text(traffic.streamed_bytes)}. {dag_marks.legend(spec)}"
    ).strip()
    if any(node.is_cap and owners[node.name] is not node for node in graph.nodes):
        caption += " A grey cap is the norm of a block's output."
    return Answer(title, caption, [with_key(picture)], rows=rows)


def dag(
    graph: Graph,
    critical_path: tuple[str, ...],
    *,
    zoom: float = 1,
    selected: str = "",
    spec: ModelSpec | None = None,
) -> Picture:
    """The picture of a graph. With the graph's `spec`, layers that differ from the others are
    marked."""
    steps, owners = _steps_and_owners(graph)
    step_width = zoom * (PAGE_WIDTH - _LEFT) / (step_count(graph) + 2)
    ruler_room = _RULER_HEIGHT if step_width < _NARROWEST_LABELLED else 0
    lanes = {lane: y + ruler_room for lane, y in _lane_heights(graph).items()}
    places = _places(graph, steps, owners, step_width, lanes)
    drawing = _Drawing(graph, owners, critical_path, places, step_width, spec)
    height = max(lanes.values()) + 19
    parts = [
        text_at(0, y + 4, _lane_name(graph, lane), 'opacity=".75"') for lane, y in lanes.items()
    ]
    crowd = Counter(steps[node.name] for node in graph.nodes if node.lane != "stream")
    for step in (step for step, blocks in crowd.items() if blocks > 1):
        box = _LEFT + step_width * (step + 0.04), 0, step_width * 0.92, height - 6
        hover = f"{crowd[step]} blocks can run side by side in step {step}"
        parts.append(rect(*box, f'rx="3" fill="{GREY}" fill-opacity=".22"', hover))
    parts += drawing.edges()
    parts += [drawing.node(node, node.name == selected) for node in graph.nodes]
    parts += dag_marks.gaps(spec, places) if spec else []
    width = max(PAGE_WIDTH, _LEFT + step_width * (step_count(graph) + 2))
    return Picture("".join(parts), width, height, scrolls=width > PAGE_WIDTH + 1)


def _lane_name(graph: Graph, lane: str) -> str:
    """The title of what stands in the lane, or for several kinds of mixer their abbreviations."""
    nodes = {node.kind: node for node in graph.nodes if node.lane == lane}.values()
    if mixers := [node for node in nodes if isinstance(node, Mixer)]:
        return "/".join(node.abbreviation for node in mixers) if mixers[1:] else mixers[0].title
    return _LANE_NAMES.get(lane, lane)


def _lane_heights(graph: Graph) -> dict[str, int]:
    """The y of each lane. Only lanes that hold something are drawn. Five stand closer, so that the
    screen fits."""
    used = sorted({node.lane for node in graph.nodes}, key=LANES.index)
    pitch = min(_LANE_PITCH, (_LOWEST_LANE - _TOP_LANE) // max(len(used) - 1, 1))
    return {lane: _TOP_LANE + pitch * place for place, lane in enumerate(used)}


def _places(
    graph: Graph,
    steps: dict[str, int],
    owners: dict[str, Node],
    step_width: float,
    lanes: dict[str, int],
) -> dict[str, tuple[float, float]]:
    """The x and y of each node. A block stands in the middle of its step, and the sums that follow
    it at the step's end."""
    sums = Counter(steps[n.name] for n in graph.nodes if n.is_junction and owners[n.name] is n)
    seen: Counter[int] = Counter()
    places = {}
    for node in graph.nodes:
        step, within = steps[node.name], 0.5
        owner = owners[node.name]
        if owner is not node:  # it is a cap on its block's right end
            within += (_block_width(step_width) + _cap_width(step_width)) / 2 / step_width
        elif node.is_junction:
            seen[step] += 1
            within = 1 - 0.7 * (sums[step] - seen[step]) / (sums[step] + 1)
        places[node.name] = _LEFT + step_width * (step + within), float(lanes[owner.lane])
    return places


def _block_width(step_width: float) -> float:
    return min(0.8 * step_width, 30)


def _cap_width(step_width: float) -> float:
    return min(0.16 * step_width, 6)


@dataclass(frozen=True)
class _Drawing:
    graph: Graph
    owners: dict[str, Node]
    critical_path: tuple[str, ...]
    places: dict[str, tuple[float, float]]
    step_width: float
    spec: ModelSpec | None

    @property
    def _scale(self) -> float:
        """A factor for the thickness of lines. Lines and dots get thinner when many layers are seen
        at once."""
        return min(max(self.step_width / _NARROWEST_LABELLED, 0.45), 1)

    def edges(self) -> list[str]:
        graph, lit = self.graph, set(pairwise(self.critical_path))
        plain: list[str] = []
        heavy: list[str] = []  # drawn last, so that no other edge hides them
        latest = graph.nodes[0].name
        for node in graph.nodes:
            for source in map(graph.__getitem__, node.inputs):
                on_path = (source.name, node.name) in lit
                delayed = self._is_delayed(source, node, latest)
                (heavy if on_path else plain).append(self._edge(source, node, on_path, delayed))
            if self.owners[node.name].lane == "stream":
                latest = node.name
        return plain + heavy

    def node(self, node: Node, selected: bool) -> str:
        x, y = self.places[node.name]
        on_path = node.name in self.critical_path
        if node.is_junction and self.owners[node.name] is node:
            look = f'r="{3 * self._scale:.1f}" fill="{RED if on_path else GREY}"'
            shape = f'<circle cx="{x:.1f}" cy="{y}" {look}/>'
            words, focus = f"{node.name} = {node.summary()}", ""
        else:
            shape = self._block(node, x, y, on_path, selected)
            words = node.name
            if self.spec and (delay := dag_marks.uneven_delay(node, self.spec)):
                shape += dag_marks.badge(x, y, _block_width(self.step_width), delay)
                words += f", delayed by {counted(delay, 'layer')}"
            focus = f'tabindex="0" role="button" aria-label="{escape(words)}"'
        marks = f'data-click="node:{escape(node.name)}" {focus}'
        return f"<g {marks}>{hover_title(words)}{shape}</g>"

    def _is_delayed(self, source: Node, target: Node, latest: str) -> bool:
        """Whether an edge is delayed: it leads to a block that reads an older stream than there is,
        or an output that is added late."""
        graph = self.graph
        if self.owners[target.name] is not target:
            return False
        if self.spec and self.spec.wiring_name and target.lane != "stream":
            reads_late = target.delay_knob == "dense_delay"  # experts are added late instead
            return reads_late and per_layer(self.spec, "dense_delay")[target.layer] > 0
        if target.lane != "stream":
            on_time = graph.delays and not graph.delays[0]  # however many streams the wiring has
            return not on_time and source.lane == "stream" and source.name != latest
        late = target.layer > self.owners[source.name].layer or (
            target.name == "final" and source.name not in graph[latest].inputs
        )
        return self.owners[source.name].lane != "stream" and late

    def _edge(self, source: Node, target: Node, on_path: bool, delayed: bool) -> str:
        (x0, y0), (x1, y1) = self.places[source.name], self.places[target.name]
        owner = self.owners[source.name]
        block = owner if owner.lane != "stream" else target
        if y0 == y1:
            route = f"L{x1:.1f},{y1}"
        elif block is target:  # leave the stream at once, and come to the block from its side
            route = f"C{x0:.1f},{y1 - 0.25 * (y1 - y0):.1f} {x0:.1f},{y1} {x1:.1f},{y1}"
        else:  # a late output swings out, so that it passes under the blocks between
            swing = y0 + (30 if y0 > y1 else -30) * delayed
            route = f"C{x1:.1f},{swing} {x1:.1f},{y0 + (swing - y0) * 0.8:.1f} {x1:.1f},{y1}"
        tint, thickness = (colour(block.kind), 1.6) if delayed else (GREY, 1)
        if on_path:
            tint, thickness = RED, 2.5
        look = f'fill="none" stroke="{tint}" stroke-width="{thickness * self._scale:.2g}"'
        words = f"{target.name} reads {source.name}"
        if delayed:
            look += ' stroke-dasharray="5 3"'
            words += " (delayed)"
        return f'<path d="M{x0:.1f},{y0} {route}" {look}>{hover_title(words)}</path>'

    def _ruler_mark(self, node: Node, x: float, y: float) -> str:
        """A layer's number, or nothing. Where blocks are too narrow for labels, every fifth layer's
        number stands above them."""
        if not isinstance(node, Mixer) or node.layer % 5:
            return ""
        return text_at(x, y - _BOX_HEIGHT / 2 - 1, str(node.layer), f'{CENTRED} font-size="9"')

    def _block(self, node: Node, x: float, y: float, on_path: bool, selected: bool) -> str:
        label = f"{node.initial}{node.layer}" if node.inputs else "in"
        label = "out" if node is self.graph.nodes[-1] else label
        is_cap = self.owners[node.name] is not node
        width = (_cap_width if is_cap else _block_width)(self.step_width)
        box = x - width / 2, y - _BOX_HEIGHT / 2, width, _BOX_HEIGHT
        tint = colour(node.kind)
        opacity, ink = (1, ink_on(tint)) if on_path else (0.3, "currentColor")
        outline = 'stroke="currentColor" stroke-width="2.5"' if selected else f'stroke="{tint}"'
        corners = f'rx="{min(width / 4, 4):.1f}"'
        shape = rect(*box, f'{corners} class="cf-paper" fill="white"')
        shape += rect(*box, f'{corners} fill="{tint}" fill-opacity="{opacity}" {outline}')
        if label[1:].isdigit() and 6.5 * 2 <= width < 6.5 * len(label):
            label = label[1:]  # its lane says what it is
        if width < 6.5 * len(label):
            return shape + self._ruler_mark(node, x, y)
        return shape + text_at(x, y + 4, label, f'{CENTRED} fill="{ink}" font-size="11"')
