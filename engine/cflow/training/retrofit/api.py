"""`retrofit`: it checks the request, chooses the layers, and has `walk.py` repair the model."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from cflow.blocks.dense.node import Dense
from cflow.blocks.kinds import KINDS
from cflow.errors import brief, check_callback, check_int, require
from cflow.host.limits import require_memory
from cflow.measure.sensitivity import sensitivity, with_knobs_in
from cflow.measure.windows import scored_windows
from cflow.model.equivalence import same_function
from cflow.model.graph import Graph
from cflow.model.nodes import Block
from cflow.quants.formats import all_floats
from cflow.text.corpus import Text
from cflow.training.retrofit.walk import Walk
from cflow.weights.calibration import Calibrated
from cflow.weights.layout import Layout
from cflow.weights.model import RANDOM, REPAIRED, REWIRED, Model, check_model
from cflow.weights.sources import Progress, Quantised, Source

_CONTEXT = 512  # tokens in a window of the calibration text
_FEWEST_TOKENS = 64

_CHOOSING_WINDOWS, _CHOOSING_TOKENS = 8, 64  # the layers are ranked on so many short excerpts


def retrofit(
    model: Model,
    text: Text,
    *,
    dense_delay: int | None = None,
    expert_delay: int | None = None,
    layers: int | Sequence[int] | None = None,
    max_tokens: int = 16384,
    progress: Progress | None = None,
) -> Model:
    """The model with a delay in some layers, and with its weights fitted to that on `text`.

    The delay is `dense_delay=1` unless one is given. `layers` is a list of layers, or a count, and
    then those that suffer least from the delay are chosen: by default just over half of them. The
    weights keep their shapes and formats.
    """
    check_callback("progress", progress)
    check_model(model)
    require(
        model.origin != REWIRED,
        f"The weights of {model.spec.name} are {REWIRED}, so there is no original to repair them "
        "towards. Give the model as it was loaded, and let retrofit add the delay.",
    )
    for node in model.spec.graph.nodes:
        require(
            not (isinstance(node, Block) and (node.inputs[1:] or node.lender)),
            f"{model.spec.name} cannot be repaired block by block, because {node.name!r} reads "
            "more than the residual stream. Use cflow.train with a teacher instead.",
        )
    delays = _delays(model, dense_delay, expert_delay)
    candidates = _candidates(model, delays)
    wanted = _checked_layers(model, layers, candidates, delays)
    windows = calibration_windows(model, text, max_tokens)
    if not wanted:
        return model
    _require_memory(model, sum(map(len, windows)))

    # Progress counts a step for each layer that is tried, and then one for each block.
    trials = len(candidates) if isinstance(wanted, int) and wanted < len(candidates) else 0
    steps = trials + sum(isinstance(node, Block) for node in model.spec.graph.nodes)
    report = progress or (lambda *_: None)
    if trials:
        candidates = ranked_layers(
            model, windows, candidates, delays, lambda n, total: report(trials * n // total, steps)
        )
    if isinstance(wanted, int):
        wanted = candidates[:wanted]
    spec = with_knobs_in(model, wanted, delays).spec
    _require_same_blocks(model.spec.graph, spec.graph)

    source = model.weights.source
    walk = Walk(model.spec.graph, spec.graph, _unrounded(source), windows)
    repaired = walk.run(lambda blocks: report(trials + blocks, steps))
    origin = RANDOM if model.origin == RANDOM else REPAIRED
    card = dataclasses.replace(model.card, origin=origin)
    return Model(spec, _rounded_like(source, repaired), model.tokenizer, card)


def _delays(model: Model, dense_delay: object, expert_delay: object) -> dict[str, int]:
    given = {"dense_delay": dense_delay, "expert_delay": expert_delay}
    return {
        knob: check_int(knob, value, 0, model.spec.layers, "the number of layers")
        for knob, value in given.items()
        if value is not None
    } or {"dense_delay": 1}


def _candidates(model: Model, delays: dict[str, int]) -> list[int]:
    """The layers in which the delay changes something."""
    graph = model.spec.graph
    for knob, word in ((kind.delay_knob, kind.title) for kind in KINDS.values() if kind.delay_knob):
        own = [n.weights for n in graph.nodes if isinstance(n, Block) and n.delay_knob == knob]
        require(
            knob not in delays or own,
            f"{model.spec.name} has no {word}, so {knob} does not apply. A dense FFN takes "
            "dense_delay, and experts take expert_delay.",
        )
        require(
            knob not in delays or max(Counter(own).values()) == 1,
            f"The {word} of {model.spec.name} cannot be repaired, because several blocks share the "
            "same weights, and each would need another correction. Use cflow.train instead.",
        )
    return [
        layer
        for layer in range(model.spec.layers)
        if not same_function(with_knobs_in(model, [layer], delays).spec.graph, graph)
    ]


def _checked_layers(
    model: Model, layers: Any, candidates: list[int], delays: dict[str, int]
) -> int | list[int]:
    asked = " and ".join(f"{knob}={delay}" for knob, delay in delays.items())
    require(
        candidates,
        f"{asked} changes no layer of {model.spec.name}. Give a delay that it does not have yet.",
    )
    if layers is None:
        return len(candidates) // 2 + 1
    if not (isinstance(layers, list | tuple | range) or getattr(layers, "ndim", 0) == 1):
        why = f"so many layers can be given {asked}; or give a list of layers"
        return check_int("layers", layers, 0, len(candidates), why)
    numbers = {check_int("Each of layers", layer, 0, model.spec.layers - 1) for layer in layers}
    require(
        not numbers or numbers & set(candidates),
        f"{asked} changes none of the layers {brief(layers)}. Choose among {brief(candidates)}.",
    )
    return sorted(numbers)


def calibration_windows(model: Model, text: Text, max_tokens: int) -> list[list[int]]:
    check_int("max_tokens", max_tokens, _FEWEST_TOKENS)
    context = model.spec.context_within(_CONTEXT)
    windows = [ids[:-1] for ids in scored_windows(model, text, context, max_tokens)]
    tokens = sum(map(len, windows))
    require(
        tokens >= _FEWEST_TOKENS,
        f"The text has only {tokens} tokens, which is too few to fit weights to. Give a few "
        'thousand, such as the bundled text "mixed".',
    )
    return windows


def ranked_layers(
    model: Model,
    windows: list[list[int]],
    candidates: list[int],
    delays: dict[str, int],
    progress: Progress | None = None,
) -> list[int]:
    """The candidates, those that suffer least from the delay first, as measured on excerpts."""
    assert model.tokenizer  # or the text could not have been read
    spread = windows[:: -(-len(windows) // _CHOOSING_WINDOWS)]
    length = _CHOOSING_WINDOWS * _CHOOSING_TOKENS // len(spread)
    excerpts = [model.tokenizer.decode(ids[: length + 1]) for ids in spread]
    table = sensitivity(
        model.replace(quant="q8_0" if all_floats(model.quant) else None),
        excerpts,
        dense_delay=delays.get("dense_delay"),
        expert_delay=delays.get("expert_delay"),
        layers=candidates,
        context=model.spec.context_within(_CONTEXT),
        progress=progress,
    )
    return list(map(int, table.sort_values("kl", kind="stable")["layer"]))


def _require_same_blocks(trained: Graph, rewired: Graph) -> None:
    def blocks(graph: Graph) -> list[Block]:
        return [dataclasses.replace(n, inputs=("",)) for n in graph.nodes if isinstance(n, Block)]

    require(
        blocks(trained) == blocks(rewired),
        "This cannot be repaired block by block, because the delay also adds, splits or reorders "
        "blocks, as on_time_experts does. Use cflow.train with a teacher instead.",
    )


def _require_memory(model: Model, tokens: int) -> None:
    """The new matrices, and the values of about one layer of three models for every token."""
    graph, source = model.spec.graph, _unrounded(model.weights.source)
    layout = Layout.of(graph, source.quant_of, model.layout().tile)
    hidden = max((node.hidden for node in graph.nodes if isinstance(node, Dense)), default=0)
    features = hidden + model.spec.width
    require_memory(
        layout.size_bytes + 4 * tokens * (3 * hidden + 20 * model.spec.width) + 48 * features**2,
        "Repairing this model",
        "Lower max_tokens, or save the model in q8_0 and repair that file.",
    )


def _unrounded(source: Source) -> Source:
    """A model that is rounded as it is read still has its exact weights. Repairing those, and
    rounding afterwards, rounds each weight once and not twice."""
    return _unrounded(source.source) if isinstance(source, Quantised | Calibrated) else source


def _rounded_like(source: Source, repaired: Source) -> Source:
    if isinstance(source, Quantised | Calibrated):
        return dataclasses.replace(source, source=_rounded_like(source.source, repaired))
    return repaired
