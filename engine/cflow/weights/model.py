"""`Model`: a spec, its weights, and what it takes to turn text into tokens."""

from __future__ import annotations

import dataclasses
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cflow.errors import check_choice, require
from cflow.model.graph import Graph
from cflow.model.nodes import FeedForward
from cflow.model.spec import ModelSpec
from cflow.quants.formats import QUANTS
from cflow.weights.layout import Layout
from cflow.weights.sources import Quantised, Source, Weights
from cflow.weights.tiles import Tile

if TYPE_CHECKING:
    from tokenizers import Tokenizer

RANDOM, TRAINED, REWIRED = "random", "trained for this wiring", "trained for another wiring"
_BLOCK_OF_KNOB = {"top_k": "experts", "expert_delay": "experts", "dense_delay": "dense"}


@dataclass(frozen=True)
class Card:
    """What travels with a model besides its numbers. All of it is plain JSON."""

    origin: str = RANDOM
    start_id: int | None = None  # the token that documents were trained to follow, if any
    eos_ids: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # for the chat template
    training: dict[str, Any] = field(default_factory=dict)


class Model:
    """Made by `cflow.load`, `cflow.random_model` or `cflow.train`. Weights are read when needed."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Source | Weights,
        tokenizer: Tokenizer | None = None,
        card: Card | None = None,
        trained_graph: Graph | None = None,
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self.card = card or Card()
        self.weights = weights if isinstance(weights, Weights) else Weights(weights)
        self.trained_graph = trained_graph or spec.graph
        # What `cflow.load` takes to get these weights again: a shipped checkpoint's name, a hub id
        # or an absolute path. It is "" for weights that were made or changed in memory.
        self.source = ""

    @property
    def spec(self) -> ModelSpec:
        return self._spec

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @property
    def quant(self) -> str:
        """How the matrices are stored, such as "q4_0", or "q4_0+q8_0" for a mixed file."""
        matrices = (t for t in self.spec.graph.tensors.values() if t.kind == "matrix")
        quants = {self.weights.source.quant_of(tensor) for tensor in matrices}
        leading = {quant for quant in quants if QUANTS[quant].companion}  # they imply the rest
        return "+".join(sorted(leading or quants))

    @property
    def origin(self) -> str:
        """One of "random", "trained for this wiring" or "trained for another wiring"."""
        rewired = self.spec.graph.nodes != self.trained_graph.nodes
        return REWIRED if rewired and self.card.origin == TRAINED else self.card.origin

    def replace(self, *, quant: str | None = None, **changes: Any) -> Model:
        """The same weights in another `quant`, or wired with other delays, routing or top_k."""
        spec = self.spec.replace(**changes) if changes else self.spec
        for knob, kind in _BLOCK_OF_KNOB.items():
            require(
                spec.graph.has(kind) or not changes.get(knob),
                f"{spec.name} has no {kind} block, so {knob} does not apply. Leave it out.",
            )
        require(
            spec.graph.stored == self.spec.graph.stored,
            f"Changing {', '.join(changes)} needs other weights than {spec.name} has. "
            "Change the spec instead, and train it or give it to cflow.random_model.",
        )
        weights = self.weights
        if quant is not None and quant != self.quant:
            check_choice("quant", quant, QUANTS)
            untrained = any(isinstance(n, FeedForward) and not n.ternary for n in spec.graph.nodes)
            if QUANTS[quant].companion and untrained and self.card.origin != RANDOM:
                warnings.warn(
                    f"{spec.name} was not trained {quant}, so this will ruin it.", stacklevel=2
                )
            weights = Weights(Quantised(weights.source, quant))
        model = Model(spec, weights, self.tokenizer, self.card, self.trained_graph)
        model.source = self.source
        return model

    def with_weights(self, source: Source) -> Model:
        return Model(self.spec, source, self.tokenizer, self.card, self.trained_graph)

    def layout(self, tile: Tile | None = None) -> Layout:
        return self.weights.layout(self.spec.graph, tile or self.weights.stored_tile)

    def stored_card(self) -> Card:
        return dataclasses.replace(self.card, origin=self.origin)

    def __repr__(self) -> str:
        size = f"{self.spec.parameters / 1e6:,.1f} M parameters"
        return f"<Model {self.spec.name}: {size}, {self.quant}, weights {self.origin}>"


def check_model(model: object) -> None:
    require(
        isinstance(model, Model),
        f"Expected a Model, not {type(model).__name__}. Use cflow.load or cflow.random_model.",
    )
