"""The experts that each token chooses, layer by layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import cflow
from cflow import Model
from cflow.measure.routing import Choices, logits_and_choices
from cflow.text.prompts import prompt_ids
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Chart, Trace, css_colour, plain
from cflow_lab.drawing.colours import GREEN, GREY, PLUM
from cflow_lab.drawing.markup import shortened
from cflow_lab.session import questions
from cflow_lab.session.configuration import TEXT_SETTINGS
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.views.token.expert_cache import NO_EXPERTS, ExpertCacheView, routing_source
from cflow_lab.widgets.panel import Content

if TYPE_CHECKING:
    from cflow.model.graph import Graph


_ROW_HEIGHT, _LAYER_HEIGHTS, _ALL_LAYERS_HEIGHT = 2.5, (38, 120), 240  # a row is one expert
_BAND = 0.9  # the share of a layer's height that its rows fill
_MOST_LAYERS, _MOST_CHOICES, _MOST_LETTERS = 6, 16, 10
_FIRST, _LATER, _LATE = "the router's first choice", "its other choices", "added late"
# Each mark's colour and its width. A late one is narrow, so that colour is not the only cue.
_MARKS = {_FIRST: (GREEN, 0.92), _LATER: (f"{GREEN}70", 0.92), _LATE: (PLUM, 0.5)}
_Ranking = list[tuple[str, int]]  # a router's choices, the best first, each after the node it is in
_TOKENS = 40


def _routed_model(subject: Subject) -> Model:
    """The model whose routers are followed. A trained model's choices mean something, so the small
    one stands in for random weights."""
    return subject.writer.model if subject.writer else subject.model


@question("Following the routers", depends_on=(*questions.LOGIT_SETTINGS, *TEXT_SETTINGS))
def _routing(subject: Subject, job: Job) -> tuple[list[str] | None, list[Choices]]:
    model = _routed_model(subject)
    tokenizer = model.tokenizer if subject.writer else None
    prompt = subject.settings.prompt[-256 * _TOKENS :] if tokenizer else ""  # only its end shows
    ids = prompt_ids(model, prompt or model.card.eos_ids[:1] or [0], 1 << 20)[-_TOKENS:]
    options = questions.writer_options(subject) if subject.writer else subject.engine_options
    with cflow.Engine(model, context=2 * _TOKENS, progress=job, **options) as engine:
        for token in engine.generate(
            ids,
            max_tokens=_TOKENS - len(ids),
            temperature=0.8 if tokenizer else 4.0,  # random weights must wander
            seed=0,
            stop_at_eos=False,
        ):
            ids.append(token.id)
            job(len(ids), _TOKENS)
        chosen = [choices for _, choices in logits_and_choices(engine, ids)]
    return [tokenizer.decode([token]) for token in ids] if tokenizer else None, chosen


def _bands(graph: Graph) -> tuple[dict[str, int], dict[str, str]]:
    """How many experts each router has, and the late node of each whose choices are split."""
    nodes = graph.routed_nodes
    strong = {(node.weights, node.inputs): node.name for node in nodes if not node.stronger}
    late = {
        strong[key]: node.name
        for node in nodes
        if node.stronger and (key := (node.weights, node.inputs)) in strong
    }
    return {node.name: node.experts for node in nodes if node.name not in late.values()}, late


class ExpertsView(ExpertCacheView):
    def _build(self) -> list[Any]:
        """The routing's panel, and alone also the cache's. A tab has no room for both figures, so
        there the cache has a button of its own."""
        panels = [self._panel(self._answer)]
        if self._alone:
            panels.append(self._panel(self._below, has_data=False))
        return panels

    def _below(self) -> Content:
        return super()._answer() if self._subject.graph.has_experts else ""

    def _answer(self) -> Answer:
        subject = self._subject
        if not subject.graph.has_experts:
            return NO_EXPERTS
        experts, late_nodes = _bands(_routed_model(subject).spec.graph)
        return routing_answer(
            *self._session.ask(_routing), experts, routing_source(subject), late_nodes
        )


def routing_answer(
    tokens: Sequence[str] | None,
    by_token: Sequence[Choices],
    experts: Mapping[str, int],
    source: str,
    late_nodes: Mapping[str, str] | None = None,
) -> Answer:
    """The experts that each token chose. `tokens` is None for a model with no tokenizer. `experts`
    says how many each node has.

    Where a layer's experts are split, `experts` has only the node that is on time, and `late_nodes`
    gives its partner, which runs the same router's weaker choices. The two share one band.
    """
    if not experts:
        return NO_EXPERTS
    late_nodes = late_nodes or {}
    rankings = [
        {node: _ranking(chosen, node, late_nodes) for node in experts} for chosen in by_token
    ]
    touched = {(node, expert) for one in rankings for node in one for _, expert in one[node]}
    each, total = sum(map(len, by_token[0].values())), sum(experts.values())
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
        f"but {len(by_token)} tokens together read {len(touched):,}",
        caption,
        [_chart(tokens, rankings, {node: experts[node] for node in shown}, height)],
        "In each layer a router scores all the experts for the token, and only the top-k are read. "
        "These are the choices that the engine made as it decoded. Each band is a layer.",
        rows,
    )


def _ranking(chosen: Choices, node: str, late_nodes: Mapping[str, str]) -> _Ranking:
    parts = [node, late_nodes[node]] if node in late_nodes else [node]
    return [(part, expert) for part in parts for expert in chosen[part]]


def _spread(names: list[str], most: int) -> list[str]:
    """At most so many names: the first, the last, and others evenly between them."""
    if len(names) <= most:
        return names
    return [names[round(n * (len(names) - 1) / (most - 1))] for n in range(most)]


def _chart(
    tokens: Sequence[str] | None,
    rankings: Sequence[Mapping[str, _Ranking]],
    experts: Mapping[str, int],
    band_height: float,
) -> Chart:
    """A band for each layer. Band n reaches from n to n + _BAND on the y axis, which points
    down."""
    traces = [
        trace
        for band, (node, count) in enumerate(experts.items())
        for trace in _band_traces(band, node, count, [one[node] for one in rankings])
    ]
    names = [trace["name"] for trace in traces]
    for n, trace in enumerate(traces):
        trace["showlegend"] = trace["name"] not in names[:n]
    top_k = {node: len(ranking) for node, ranking in rankings[0].items()}
    varies = len(set(top_k.values())) > 1
    labels = [f"{node} \ntop-{top_k[node]} " if varies else f"{node} " for node in experts]
    bands = Axis("", ticks=[(n + _BAND / 2, label) for n, label in enumerate(labels)]).layout()
    backdrop: dict[str, Any] = {"type": "rect", "layer": "below", "line": {"width": 0}}
    backdrop |= {"xref": "x domain", "x0": 0, "x1": 1, "fillcolor": css_colour(f"{GREY}20")}
    layout = {
        "barmode": "overlay",
        "xaxis": _token_axis(tokens, len(rankings)),
        "yaxis": bands | {"range": [len(experts) - 1 + _BAND, 0], "showgrid": False},
        "shapes": [backdrop | {"y0": n, "y1": n + _BAND} for n in range(len(experts))],
    }
    return Chart(traces, layout, height=band_height * len(experts) + 120)


def _band_traces(band: int, node: str, count: int, rankings: Sequence[_Ranking]) -> Iterator[Trace]:
    """A trace for each kind of mark. The node has `count` experts, and each token has a ranking."""
    marks = defaultdict(list)
    for position, ranking in enumerate(rankings):
        for rank, (part, expert) in enumerate(ranking[:_MOST_CHOICES]):
            marks[_LATE if part != node else _LATER if rank else _FIRST].append((position, expert))
    row = _BAND / count
    for name, placed in marks.items():
        tint, width = _MARKS[name]
        yield {
            "type": "bar",
            "name": name,
            "legendgroup": name,
            "x": [position for position, _ in placed],
            "base": [round(band + row * expert, 4) for _, expert in placed],
            "y": [round(row, 4)] * len(placed),
            "width": width,
            "marker": {"color": css_colour(tint), "line": {"width": 0}},
            "customdata": [expert for _, expert in placed],
            "hovertemplate": f"%{{x}}<br>{plain(node)}: expert %{{customdata}}<extra></extra>",
        }


def _token_axis(tokens: Sequence[str] | None, count: int) -> dict[str, Any]:
    span = -0.5, count - 0.5
    if not tokens:
        return Axis("position in the text", span=span).layout()
    shown = [shortened(token.replace("\n", "↵").strip() or "␣", _MOST_LETTERS) for token in tokens]
    axis = Axis("the text, token by token", span=span, ticks=list(enumerate(shown))).layout()
    return axis | {"tickangle": -90, "tickfont": {"size": 11}, "ticks": ""}
