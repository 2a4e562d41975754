"""`Model`: a spec, its weights, and what it takes to turn text into tokens."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cflow.blocks.dense.node import FeedForward
from cflow.errors import CflowError, check_choice, require, warn
from cflow.model.equivalence import same_function
from cflow.model.graph import Graph
from cflow.model.nodes import Tensor
from cflow.model.spec import ModelSpec
from cflow.quants.formats import QUANTS, general_quants
from cflow.weights.calibration import Calibrated
from cflow.weights.layout import Layout, stage_major
from cflow.weights.mixes import quant_named, rounded
from cflow.weights.packing import Weights
from cflow.weights.sources import Quantised, Source, quant_for
from cflow.weights.tiles import Tile

if TYPE_CHECKING:
    from tokenizers import Tokenizer

RANDOM, TRAINED, REWIRED = "random", "trained for this wiring", "trained for another wiring"
REPAIRED = "repaired for this wiring"  # by cflow.retrofit


@dataclass(frozen=True)
class Card:
    """What travels with a model besides its numbers. All of it is plain JSON."""

    origin: str = RANDOM
    start_id: int | None = None  # the token that documents were trained to follow, if any
    eos_ids: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # for the chat template
    training: dict[str, Any] = field(default_factory=dict)
    # The author's rules on which tokens may come and where a reply ends, by transformers' names.
    generation: dict[str, Any] = field(default_factory=dict)
    tokenizer_problem: str = ""  # why its files gave no tokenizer, and the remedy

    @property
    def is_imported(self) -> bool:
        """Whether the weights were first trained elsewhere, even if they were fine-tuned here."""
        return self.origin != RANDOM and bool(self.training.get("imported", not self.training))


class Model:
    """A spec with its weights and tokenizer, from `cflow.load`, `cflow.random_model` or
    `cflow.train`. Weights are read when needed."""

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

    def no_tokenizer_error(self, remedy: str) -> CflowError:
        """The error for whatever needs text. It repeats the cause, which loading gave only as a
        warning."""
        sentences = f"{self.spec.name} has no tokenizer.", remedy, self.card.tokenizer_problem
        return CflowError(" ".join(filter(None, sentences)))

    @property
    def quant(self) -> str:
        """How the matrices are stored, such as "q4_0", or "q4_0+q8_0" for a mixed file."""
        matrices = (t for t in self.spec.graph.tensors.values() if t.kind == "matrix")
        quants = {self.weights.source.quant_of(tensor) for tensor in matrices}
        implied = {QUANTS[quant].companion for quant in quants}
        return "+".join(sorted(quant for quant in quants if quant not in implied))

    @property
    def origin(self) -> str:
        """One of "random", "trained for this wiring", "repaired for this wiring" or "trained for
        another wiring"."""
        rewired = not same_function(self.spec.graph, self.trained_graph)
        return REWIRED if rewired and self.card.origin != RANDOM else self.card.origin

    @property
    def is_random(self) -> bool:
        return self.card.origin == RANDOM

    @property
    def is_rewired(self) -> bool:
        """Whether the weights were trained for another wiring, and not repaired for this one."""
        return self.origin == REWIRED

    @property
    def is_repaired(self) -> bool:
        return self.origin == REPAIRED

    @property
    def rounding(self) -> dict[str, str]:
        """The keywords of `cflow.load` or `replace` that give this model's formats again."""
        source = self.weights.source
        if not isinstance(source, Quantised):
            return {}
        rounding = {"quant": source.quant} if source.quant else {}
        if head_of(self).name in source.exceptions:
            rounding["head_quant"] = source.quant_of(head_of(self))
        experts = {t: source.quant_of(t) for t in self._experts() if t.name in source.exceptions}
        for quant in set(experts.values()):  # all but one are stand-ins, in narrow matrices
            if all(quant_for(tensor, quant) == own for tensor, own in experts.items()):
                rounding["expert_quant"] = quant
        return rounding

    def unrounded(self) -> Model:
        """The model as it was before its latest `rounding`."""
        source = self.weights.source
        return self.with_weights(source.source) if isinstance(source, Quantised) else self

    def weights_by_format(self) -> Counter[str]:
        """How many of the layers' weights that a token reads are in each format."""
        counts: Counter[str] = Counter()
        for node in self.spec.graph.nodes[1:-1]:  # without the embedding and the head
            for tensor in node.tensors().values():
                if tensor.kind == "matrix":
                    copies = getattr(node, "top_k", 1) if tensor.experts else 1
                    rows, columns = tensor.shape
                    counts[self.weights.source.quant_of(tensor)] += copies * rows * columns
        return counts

    def replace(
        self,
        *,
        quant: str | None = None,
        head_quant: str | None = None,
        expert_quant: str | None = None,
        **changes: Any,
    ) -> Model:
        """The same weights in another `quant`, or with another wiring, delays, routing, top_k,
        on_time_experts, cache_bias, cached_experts or skip_layers.

        `head_quant` gives the output head a format of its own. A tied head is also the embedding.
        Without it, an imported model's head is not rounded below 8 bits, unless `quant` is a GGUF
        mix such as "Q4_K_M", which chooses a format for each matrix as llama.cpp does.
        `expert_quant` gives the routed experts a format of their own.
        """
        spec = self.spec.replace(**changes) if changes else self.spec
        available = self.trained_graph.stored | self.spec.graph.stored  # with skipped layers'
        require(
            all(available.get(name) == group for name, group in spec.graph.stored.items())
            and _same_weights_but_for_skipped(spec, self.spec),
            f"Changing {', '.join(changes)} needs other weights than {spec.name} has. "
            "Change the spec instead, and train it or give it to cflow.random_model.",
        )
        weights = self._rounded(None if quant == self.quant else quant, head_quant, expert_quant)
        model = Model(spec, weights, self.tokenizer, self.card, self.trained_graph)
        model.source = self.source
        return model

    def _rounded(
        self, quant: str | None, head_quant: str | None, expert_quant: str | None
    ) -> Weights:
        source, head = self.weights.source, head_of(self)
        check_part_quants(head_quant=head_quant, expert_quant=expert_quant)
        if quant is not None:
            quant = quant_named(quant)
            head_quant = head_quant or spared_head_quant(self, quant)
        own_formats = {head: quant_for(head, head_quant)} if head_quant else {}
        if expert_quant:
            require(self._experts(), f"{self.spec.name} has no experts. Leave expert_quant out.")
            own_formats |= {tensor: quant_for(tensor, expert_quant) for tensor in self._experts()}
        exceptions = {tensor.name: own for tensor, own in own_formats.items()}
        if quant is not None:
            nodes = self.spec.graph.nodes
            untrained = any(isinstance(n, FeedForward) and not n.ternary for n in nodes)
            is_coarse = quant in QUANTS and QUANTS[quant].companion
            if is_coarse and untrained and self.card.origin != RANDOM:
                warn(
                    f"{self.spec.name} was not trained {quant}, so this will ruin it.", stacklevel=3
                )
            graph, is_random = self.trained_graph, self.is_random
            return Weights(
                rounded(source, self.spec, graph, quant, exceptions, is_random=is_random)
            )
        if all(source.quant_of(tensor) == own for tensor, own in own_formats.items()):
            return self.weights
        if isinstance(source, Quantised | Calibrated):  # it still has the weights before rounding
            return Weights(dataclasses.replace(source, exceptions=source.exceptions | exceptions))
        return Weights(Quantised(source, None, exceptions))

    def _experts(self) -> list[Tensor]:
        """The routed experts' matrices, also those of the layers that are left out."""
        tensors = self.trained_graph.tensors | self.spec.graph.tensors
        return [tensor for tensor in tensors.values() if tensor.experts and tensor.kind == "matrix"]

    def with_weights(self, source: Source) -> Model:
        return Model(self.spec, source, self.tokenizer, self.card, self.trained_graph)

    def layout(self, tile: Tile | None = None) -> Layout:
        graph = self.spec.graph
        return self.weights.layout(graph, tile or self.weights.stored_tile(graph))

    def file_layout(self, suffix: str, tile: Tile) -> Layout:
        """The layout of a ".cflow" or a ".vflow", which hold the same tiles in different orders."""
        graph = self.spec.graph
        order = stage_major(graph) if suffix == ".vflow" else None
        return Layout.of(graph, self.weights.source.quant_of, tile, order)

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


def check_part_quants(**given: str | None) -> None:
    """Check the values of some of PART_QUANTS."""
    for keyword, value in given.items():
        if value is not None:
            check_choice(keyword, value, general_quants())


def default_head_quant(quant: str) -> str | None:
    """The format of an imported model's output head, if it is not `quant` like the other matrices.

    An error in the head goes straight into the logits, and at 4 bits that ruins some models. A
    mix has its own rule for the head.
    """
    return "q8_0" if quant in QUANTS and QUANTS[quant].bits < 8 else None


def spared_head_quant(model: Model, quant: str) -> str | None:
    """`default_head_quant` for this model. One that was trained here needs no such care, and a head
    that is rounded already has nothing to gain from another format."""
    spared = default_head_quant(quant)
    if spared is None or not model.card.is_imported:
        return None
    stored = model.weights.source.quant_of(head_of(model))
    return spared if QUANTS[stored].is_float else stored


def head_of(model: Model) -> Tensor:
    return model.spec.graph.nodes[-1].tensors()["table"]


def _same_weights_but_for_skipped(a: ModelSpec, b: ModelSpec) -> bool:
    if a.skip_layers != b.skip_layers:  # else leave them: a stored graph cannot be wired again
        a, b = a.replace(skip_layers=()), b.replace(skip_layers=())
    return a.graph.stored == b.graph.stored
