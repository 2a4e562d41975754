"""What the views look at: settings, and the models that they stand for."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal

import cflow
from cflow import CflowError, Engine, Model, ModelSpec
from cflow.analysis.model_bytes import ModelBytes
from cflow.errors import check_int, require
from cflow.host.open_file import SMALL_FILE_BYTES
from cflow.host.units import size_text
from cflow.model.hyperparameters import ROUTINGS
from cflow.quants.formats import BLOCK, QUANTS, all_floats
from cflow.runtime.options import options_for
from cflow.weights.tiles import tile_blocks
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.drafting import DRAFT_CHECKPOINT, DRAFT_MODEL, LOOKUP, OFF
from cflow_lab.session.layers import named_layers, per_layer_text
from cflow_lab.session.memory import Memory, budget_bytes
from cflow_lab.session.rounding import STORED, USUAL_QUANT
from cflow_lab.session.settings import DECLARATIONS, Settings
from cflow_lab.session.wall import SLOW_DISK, WALL
from cflow_lab.session.wiring import DELAYS, SPEC_KNOBS, knob_of, reading_of

if TYPE_CHECKING:
    from cflow.analysis.traffic import Traffic
    from cflow.model.graph import Graph
    from cflow.weights.layout import Layout
    from cflow.weights.sources import Progress


_UNEVEN_NAMES = {
    "dense_delay": "δd",
    "expert_delay": "δe",
    "top_k": "Top-k",
    "on_time_experts": "The number of experts on time",
    "cache_bias": "The cache bias",
}


@dataclass(frozen=True)
class WritingModel:
    """The trained model that writes the text and is scored for perplexity."""

    model: Model
    label: str
    checkpoint: str = ""  # the shipped one that it is, or that it was rewired from


@dataclass(frozen=True)
class Subject:
    """Some settings, with the models that they stand for."""

    settings: Settings
    own_spec: ModelSpec  # as the preset or the file has it, before any knob was moved
    model: Model  # the one that is timed and simulated
    writer: WritingModel | None  # that model, or a small trained stand-in if its weights are random
    python: str  # statements that define `model`
    file_version: int = 0
    head_quant: str = ""  # if the workbench has kept the head more precise than the rest
    warnings: tuple[str, ...] = ()  # that `cflow.load` gave for its file
    memory: Memory = dataclasses.field(default_factory=Memory, compare=False)  # its workbench's

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @property
    def graph(self) -> Graph:
        return self.spec.graph

    @property
    def expert_quant(self) -> str:
        """The format that the settings give to the experts alone, or "" if there is none."""
        return self.settings.expert_quant if self.graph.has_experts else ""

    @cached_property
    def main_quant(self) -> str:
        """One format that can stand for the model's. A file may mix several."""
        if self.settings.quant in QUANTS:
            return self.settings.quant
        if self.model.quant in QUANTS:
            return self.model.quant
        counts = self.model.weights_by_format()
        return max(counts, key=counts.__getitem__, default=self.model.quant.split("+")[0])

    @cached_property
    def bits(self) -> float:
        """The bits of a weight's code, without its share of the scales. For mixed formats it is the
        mean."""
        if self.model.quant in QUANTS:
            return QUANTS[self.model.quant].bits
        counts = self.model.weights_by_format() or Counter([self.main_quant])
        mean = sum(QUANTS[quant].bits * count for quant, count in counts.items()) / counts.total()
        return int(mean) if mean.is_integer() else round(mean, 2)

    @cached_property
    def layout(self) -> Layout:
        return self.model.layout(self.settings.tile)

    @cached_property
    def formats_remark(self) -> str:
        """What `load` warned of, and what became of the weights where no control shows it."""
        quant, columns = self.settings.quant, self.settings.tile_columns
        own, held = set(self.model.quant.split("+")), self.layout.quants
        sentences = list(self.warnings)
        if self.head_quant:
            sentences.append(
                f"The weights are rounded to {quant}, but the output head only to "
                f"{self.head_quant}."
            )
        if self.expert_quant:
            sentences.append(f"With experts in {self.expert_quant}, it runs in {_listed(own)}.")
        elif quant == STORED:
            sentences.append(f"The weights run as they are stored, in {_listed(own)}.")
        elif quant not in QUANTS:
            sentences.append(f"The mix {quant} gives this model matrices in {_listed(own)}.")
        elif stand_ins := own - {quant, self.head_quant, QUANTS[quant].companion}:
            sentences.append(
                f"Matrices whose rows do not suit {quant} are in {_listed(stand_ins)}."
            )
        if self.settings.row_major:
            if widened := own - held:
                sentences.append(
                    f"Row-major has no kernel for {_listed(widened)}, so that takes more bytes."
                )
        elif wide := {name for name in held if BLOCK * tile_blocks(columns, name) != columns}:
            widest = max(BLOCK * tile_blocks(columns, name) for name in wide)
            sentences.append(f"Tiles of {_listed(wide)} are widened to {widest:,} columns.")
        return " ".join(sentences)

    @property
    def layers_remark(self) -> str:
        """Which layers differ from the others. A slider can show only one number."""
        values = {knob: getattr(self.spec, knob) for knob in _UNEVEN_NAMES}
        sentences = [
            f"{_UNEVEN_NAMES[knob]} is {per_layer_text(value)}."
            for knob, value in values.items()
            if isinstance(value, tuple)
        ]
        if self.spec.skip_layers:
            sentences.append(f"Left out: {named_layers(self.spec.skip_layers)}.")
        return " ".join(sentences)

    @cached_property
    def fills_memory(self) -> bool:
        """Whether storage="auto" has left the experts on the disk. An engine's cache then takes all
        the memory that is left, so only one engine is open at a time.

        Random weights have no file to stay in, and would first be written to one. So they go to
        the disk only for a budget that the user has set.
        """
        settings, model = self.settings, self.model
        self.memory.note_opened(model, settings.tile)
        may_move = settings.storage == "auto" and (settings.ram_bytes or not model.is_random)
        if not (may_move and self.graph.has_experts):
            return False
        return self.memory.leaves_experts_on_disk(model, settings)

    @property
    def why_no_writer(self) -> str:
        """Why it has no text and no quality, in a sentence."""
        if not self.model.is_random:
            return "This model has no tokenizer."
        if self.settings.model:
            return "This model has random weights."
        return "No trained model has this wiring."

    @property
    def storage_remark(self) -> str:
        budget, experts = self.settings.ram_bytes, size_text(self.layout.bank_bytes)
        room = DECLARATIONS["ram_bytes"].words(budget) if budget else "the free memory"
        remarks = []
        if self.fills_memory:
            remarks += [f"It does not fit in {room}, so its {experts} of experts stay on the disk."]
        is_rounded = self.model.source and self.model.rounding.keys() & {"quant", "expert_quant"}
        if self.on_disk and is_rounded and self.layout.bank_bytes > SMALL_FILE_BYTES:
            remarks += [f"A rounded copy of {experts} is kept: see “cflow-lab copies”."]
        return " ".join(remarks)

    @property
    def on_disk(self) -> bool:
        is_asked = self.settings.storage not in ("auto", "ram") and self.graph.has_experts
        return is_asked or self.fills_memory

    @property
    def keeps_experts(self) -> bool:
        """Whether experts from the disk outlast their use. Lookahead needs a small cache too."""
        is_asked = self.on_disk and bool(self.settings.expert_cache or self.settings.lookahead)
        return is_asked or self.fills_memory

    @property
    def writes_itself(self) -> bool:
        """Whether the text comes from the model that is timed, and not from a stand-in."""
        return bool(self.writer and self.writer.model is self.model)

    @property
    def draft(self) -> Literal["lookup"] | Model | None:
        """The draft, as `generate` takes it. It is None where drafting does not apply."""
        if self.settings.draft == OFF or "draft" in self.why_disabled:
            return None
        return "lookup" if self.settings.draft == LOOKUP else _draft_model()

    @property
    def can_chat(self) -> bool:
        return bool(self.writer and self.writer.model.card.chat_template)

    @property
    def is_chat(self) -> bool:
        return self.settings.chat and self.can_chat

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling options of `generate`. A question gets the likeliest answer. A story is
        sampled, or it would repeat itself."""
        return {} if self.is_chat else {"temperature": 0.7, "top_p": 0.9, "seed": 0}

    def ignores(self, knob: str) -> bool:
        """Whether the wiring refuses another value of that knob, or gives the same graph."""
        if self.spec.wiring_name:
            return False
        others = ROUTINGS if knob == "routing" else [int(not getattr(self.spec, knob))]
        changes: list[dict[str, Any]] = [{knob: other} for other in others]
        try:
            return all(self.spec.replace(**change).graph == self.graph for change in changes)
        except CflowError:
            return True

    def can_delay(self, knob: str) -> bool:
        return not any(holds(self) for holds, _ in DECLARATIONS[knob].obstacles)

    @cached_property
    def why_disabled(self) -> dict[str, str]:
        """The first reason for each setting that does not apply."""
        return {
            name: reason
            for name, declaration in DECLARATIONS.items()
            for holds, reason in reversed(declaration.obstacles)
            if holds(self)
        }

    @cached_property
    def traffic(self) -> Traffic:
        """The analytic bytes of a token. Its streamed bytes are this model's own, whatever formats
        it mixes."""
        counted = cflow.traffic(self.spec, bits=self.bits)
        return dataclasses.replace(counted, streamed_bytes=self.sizes.weight_bytes)

    @cached_property
    def undelayed(self) -> ModelSpec | None:
        try:
            return self.spec.replace(dense_delay=0, expert_delay=0)
        except CflowError:  # a stored graph cannot be rewired
            return None

    @cached_property
    def sizes(self) -> ModelBytes[int]:
        return self.sizes_at(self.settings.position)

    def sizes_at(self, position: int) -> ModelBytes:
        return ModelBytes.of(self.model, self.layout, position)

    @property
    def engine_options(self) -> dict[str, Any]:
        """The settings that apply, as the Engine takes them."""
        settings = self.settings
        options: dict[str, Any] = {"tile": settings.tile, "schedule": settings.schedule}
        options["activations"] = "f32" if all_floats(self.model.quant) else settings.activations
        if settings.threads:
            options["threads"] = settings.threads
        options["storage"] = "ram"
        if settings.ram_bytes or self.fills_memory:
            options["ram_bytes"] = budget_bytes(settings)
        if self.fills_memory:
            options["storage"] = "disk"  # each engine sizes its own cache, from the budget
        elif self.on_disk:
            options["storage"], options["lookahead"] = settings.storage, settings.lookahead
            options["expert_cache_bytes"] = int(settings.expert_cache * self.layout.bank_bytes)
        if self.on_disk and settings.disk_gb_per_second:
            options["disk_gb_per_second"] = settings.disk_gb_per_second
        return options

    @cached_property
    def configuration(self) -> Configuration:
        options = options_for(self.model, **self.engine_options)
        if limit := self.graph.max_context:
            why = f"this model has only {limit:,} positions"
            check_int("position", self.settings.position, 0, limit - 1, why)
        if self.draft and self.settings.draft == DRAFT_MODEL:
            require(
                _vocabulary(self.model) == _vocabulary(_draft_model()),
                "The draft model knows only the shipped models' tokenizer. Set draft to lookup.",
            )
        values = dataclasses.asdict(self.settings) | _wiring_values(self.spec)
        values |= dict.fromkeys(self.why_disabled.keys() - set(DELAYS))
        values |= {name: getattr(options, name) for name in ("threads", "activations", "storage")}
        values["draft"] = self.settings.draft if self.draft else OFF
        if self.settings.quant == STORED:
            values["quant"] = self.model.quant
        return Configuration(
            self.settings,
            values,
            self._usual_values(),
            self.file_version,
            sizes=self.sizes,
            disk_bytes=self.sizes.expert_bytes if self.on_disk else 0,
            path_bytes=self.traffic.path_bytes,
            expert_cache_bytes=options.expert_cache_bytes,
            state_title=self.graph.state_title,
        )

    def _usual_values(self) -> dict[str, Any]:
        """The settings' values for this model when no control has been moved."""
        usual = dataclasses.asdict(Settings(storage="ram")) | _wiring_values(self.own_spec)
        usual |= {name: getattr(self.settings, name) for name in ("preset", "size", "model")}
        if self.settings.size == WALL and not self.settings.model:
            usual |= SLOW_DISK | {"threads": 1}
        if not self.settings.threads:  # however many are chosen automatically, that is usual
            usual["threads"] = None
        return usual

    def engine(self, progress: Progress, context: int | None = None) -> Engine:
        """A new engine with these settings. By default its context just reaches the position in the
        settings."""
        context = context or self.settings.position + 1
        return Engine(self.model, context=context, progress=progress, **self.engine_options)


def _wiring_values(spec: ModelSpec) -> dict[str, Any]:
    return {knob: knob_of(spec, knob) for knob in SPEC_KNOBS} | {"wiring": reading_of(spec)}


@cache
def _draft_model() -> Model:
    return cflow.load(DRAFT_CHECKPOINT, quant=USUAL_QUANT)


def _vocabulary(model: Model) -> object:
    return model.spec.vocab_size, model.tokenizer and model.tokenizer.get_vocab()


def _listed(quants: set[str]) -> str:
    return " + ".join(sorted(quants))
