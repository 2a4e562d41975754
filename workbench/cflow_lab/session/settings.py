"""Everything that the controls can set, as one value that can be checked, saved and replayed.

To add a setting, declare it here and use it. Its control, its check, its column in the results
and its part in telling one result from another need no further code.
"""

# ruff: noqa: RUF009 - `declare` makes a field, whose default is never mutable

from __future__ import annotations

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from cflow import ModelSpec
from cflow.errors import CflowError, check_choice, check_int, require
from cflow.fields import Count, Meta, NonNegativeFloat, Share, check_fields
from cflow.formats.loading import is_hub_model_or_gguf, shortest_name
from cflow.host.limits import usable_cores
from cflow.model.hyperparameters import LISTED_KNOBS, MAX_LAYERS, ROUTINGS, per_layer
from cflow.model.presets import PRESETS, SIZES
from cflow.quants.formats import BLOCK, QUANTS, general_quants
from cflow.runtime.options import (
    ACTIVATIONS,
    MAX_LOOKAHEAD,
    MAX_THREADS,
    OPTIONS,
    SCHEDULES,
    STORAGES,
)
from cflow.weights.mixes import MIXES, quant_named
from cflow.weights.tiles import PANEL, ROW_MAJOR, Tile
from cflow_lab.session import obstacles
from cflow_lab.session.declaration import (
    Choice,
    Declaration,
    LayerList,
    LayerRange,
    Slider,
    Switch,
    TextBox,
    declare,
)
from cflow_lab.session.drafting import DRAFT_MODEL, LOOKUP, OFF
from cflow_lab.session.layers import as_tuple, largest
from cflow_lab.session.rounding import QUANT_LABELS, STORED, USUAL_QUANT
from cflow_lab.session.wall import WALL, preset_spec
from cflow_lab.session.wiring import DELAYS, READINGS, SPEC_KNOBS, WIRING_KNOBS, reading_of

MAX_POSITION = 1 << 20


_Layers = Annotated[int, Meta(ge=0, le=MAX_LAYERS)]  # a layer's number, or a number of layers
_TileSide = Annotated[int, Meta(ge=1, le=1 << 24)]


def _thread_choices() -> list[int]:
    cores = usable_cores()
    return sorted({0, 1, 2, cores, *(n for n in (3, 4, 6, 8, 12, 16, 24, 32, 64) if n < cores)})


def _position_steps(spec: ModelSpec) -> list[int]:
    last = (spec.graph.max_context or MAX_POSITION) - 1
    return sorted({min(step, last) for step in (0, 64, 256, 1024, 2048, 4096, 8192, 16384)})


_DELAY = Slider(lambda spec: range(spec.layers + 1))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the controls say. A wiring knob that is None is as the preset or the model has it."""

    preset: str = declare(
        "arch2_4_combined",
        "preset",
        Choice(PRESETS),
        "An architecture from the paper. standard is an ordinary transformer with experts",
        [obstacles.OWN_MODEL],
    )
    size: str = declare(
        "tiny",
        "size",
        Choice([*SIZES, WALL], {"tiny": "tiny (trained)", WALL: "fitted to this CPU"}),
        "Only tiny is trained. The other sizes have random weights, for timing",
        [obstacles.OWN_MODEL],
    )
    model: str = declare(
        "",
        "or model",
        TextBox("a path or a hub id"),
        "A file, a folder or a Hugging Face id, such as owner/name or owner/name-GGUF:Q4_K_M, in "
        "place of the preset. Press Enter to open it",
    )
    dense_delay: _Layers | tuple[_Layers, ...] | None = declare(
        None,
        "δd",
        _DELAY,
        "Dense delay: each dense FFN reads an input that is this many layers old",
        [obstacles.NO_DENSE, obstacles.ignored("dense_delay")],
        reminder="dense delay",
        meaning="Lets dense blocks start early",
    )
    expert_delay: _Layers | tuple[_Layers, ...] | None = declare(
        None,
        "δe",
        _DELAY,
        "Expert delay: the experts' output is added this many layers late",
        [obstacles.NO_EXPERTS, obstacles.ignored("expert_delay")],
        reminder="expert delay",
        meaning="Lets the experts finish late",
    )
    layer_range: tuple[_Layers, ...] | None = declare(
        None,
        "in layers",
        LayerRange(),
        "The first and the last layer to which δd and δe apply, such as 2-4. The others have no "
        "delay",
        [obstacles.NO_DELAYS],
    )
    top_k: Count | tuple[Count, ...] | None = declare(
        None,
        "top-k",
        Slider(lambda spec: range(1, spec.experts + 1)),
        "How many of a layer's experts each token uses",
        [obstacles.NO_EXPERTS],
        meaning="How many experts each token uses",
    )
    tile_rows: _TileSide = declare(
        128,
        "tile rows",
        Slider(lambda _: (8, 16, 32, 64, 128, 256, 512, 1024)),
        "A tile is a rectangle of weights that is stored and read as one piece. A multiple of 8",
        [obstacles.NO_TILES],
    )
    tile_columns: _TileSide = declare(
        256,
        "tile columns",
        Slider(lambda _: (32, 64, 128, 256, 512, 1024, 4096, 16384)),
        "A tile is a rectangle of weights that is stored and read as one piece. A multiple of 32",
        [obstacles.NO_TILES],
    )
    row_major: bool = declare(
        False,
        "row-major",
        Switch(),
        "Store each matrix one whole row after another, as the paper's baseline does",
        reminder="(no tiles)",
    )
    position: Annotated[int, Meta(ge=0, le=MAX_POSITION)] = declare(
        64,
        "position",
        Slider(_position_steps),
        "How many tokens came before. Attention reads their keys and values from the KV cache",
    )
    prompt: str = declare(
        "Once upon a time",
        "prompt",
        TextBox(),
        "The start of the text, or a question. Press Enter to apply it",
        [obstacles.NO_TEXT],
    )
    draft: str = declare(
        OFF,
        "draft",
        Choice((OFF, LOOKUP, DRAFT_MODEL)),
        "Guesses a few tokens, and checks them all in one step. lookup copies them from earlier "
        "text, and model asks a small shipped model. The text stays the same",
        [obstacles.NO_TEXT, obstacles.STAND_IN_WRITES, obstacles.CANNOT_REWIND],
    )
    chat: bool = declare(
        False,
        "chat template",
        Switch(),
        "Wrap the prompt as a question, in the way that an instruction model was trained on",
        [obstacles.NO_TEXT, obstacles.NO_TEMPLATE],
    )
    on_time_experts: Count | tuple[Count, ...] | None = declare(
        None,
        "experts on time",
        Slider(lambda spec: range(largest(spec.top_k) + 1)),
        "How many of a token's strongest experts ignore δe. Only the weaker ones are late",
        [obstacles.NO_EXPERTS, obstacles.NONE_LATE, obstacles.ignored("on_time_experts")],
    )
    skip_layers: tuple[_Layers, ...] | None = declare(
        None,
        "skip layers",
        LayerList(),
        "The layers that are not run, such as 2, 5-7. They count from 0. Press Enter to apply it",
    )
    wiring: str | None = declare(
        None,
        "wiring",
        Choice(READINGS),
        "Two readings of the paper. With δd = 1, a dense FFN reads the stream after the last "
        "layer's attention (delayed), or its own layer's input, as attention does (parallel)",
        [obstacles.NO_DENSE, obstacles.OTHER_WIRING],
    )
    routing: str | None = declare(
        None,
        "routing",
        Choice(ROUTINGS),
        "What the experts read: the stream after the dense FFN, the stream before it, or the "
        "layer's input, before attention too",
        [obstacles.NO_EXPERTS, obstacles.ignored("routing")],
    )
    quant: str = declare(
        USUAL_QUANT,
        "weights",
        Choice([*QUANTS, *MIXES, STORED], QUANT_LABELS),
        "The format to which the weights are rounded, or a GGUF mix of formats. “As stored” leaves "
        "a file's formats alone",
    )
    expert_quant: str = declare(
        "",
        "experts in",
        Choice(["", *general_quants()], {"": "the same"}),
        "A format for the experts alone. Smaller experts are quicker to read, and more fit a cache",
        [obstacles.NO_EXPERTS],
    )
    activations: str = declare(
        "int8",
        "activations",
        Choice(ACTIVATIONS),
        "The format of the vectors that the weights multiply. The paper uses f32",
        [obstacles.ALL_FLOATS],
    )
    threads: Annotated[int, Meta(ge=0, le=MAX_THREADS)] = declare(
        0,
        "threads",
        Choice(_thread_choices(), {0: "automatic"}),
        "How many threads compute",
    )
    schedule: str = declare(
        "dataflow",
        "schedule",
        Choice(SCHEDULES),
        "dataflow lets independent blocks overlap; barrier runs one at a time",
    )
    storage: str = declare(
        "auto",
        "storage",
        Choice(STORAGES),
        "Where the experts are kept. auto leaves them on the disk if a model does not fit in RAM",
        [obstacles.NO_EXPERTS],
    )
    ram_bytes: Annotated[int, Meta(ge=0)] = declare(
        0,
        "max RAM",
        Choice([n * 10**9 for n in (0, 2, 4, 8, 16, 32)], {0: "all that is free"}, are_bytes=True),
        "The most RAM that this notebook's process may take, with Python itself",
    )
    disk_gb_per_second: NonNegativeFloat = declare(
        0.0,
        "disk GB/s",
        Choice((0.0, 0.05, 0.2, 0.5, 1.0, 2.0), {0: "not capped"}),
        "Emulates a slower disk, by holding reads back to this speed",
        [obstacles.NO_DISK],
    )
    expert_cache: Share = declare(
        0.0,
        "expert cache",
        Choice(
            (0.0, 0.125, 0.25, 0.5, 0.75, 1.0),
            {0: "none"},
            share_of=lambda subject: subject.layout.bank_bytes,
        ),
        "The share of all the experts' bytes that RAM may keep from one token to the next",
        [obstacles.NO_DISK, obstacles.CHOSEN_FOR_YOU],
    )
    lookahead: Annotated[int, Meta(ge=0, le=MAX_LOOKAHEAD)] = declare(
        0,
        "lookahead",
        Choice(range(5), {0: "off"}),
        "Runs each router this many layers early, and starts to read the experts that it guesses",
        [obstacles.NO_DISK, obstacles.CHOSEN_FOR_YOU],
    )
    cache_bias: Share | tuple[Share, ...] | None = declare(
        None,
        "cache bias",
        Choice((0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4), {0: "off"}),
        "Makes each router prefer the experts that it has used of late, so that fewer are read "
        "from the disk. It changes the answer",
        [obstacles.NO_EXPERTS],
    )
    cached_experts: Count | None = declare(
        None,
        "cached experts",
        Slider(lambda spec: range(1, spec.experts + 1)),
        "How many of a layer's experts the bias prefers. Match it to what the expert cache holds",
        [obstacles.NO_EXPERTS, obstacles.NO_BIAS],
    )

    def __post_init__(self) -> None:
        for name in (*LISTED_KNOBS, "skip_layers", "layer_range"):
            object.__setattr__(self, name, as_tuple(getattr(self, name)))
        if self.draft is None:  # as the engine spells it
            object.__setattr__(self, "draft", OFF)
        if self.expert_quant is None:
            object.__setattr__(self, "expert_quant", "")
        budget = OPTIONS["ram_bytes"].checked("ram_bytes", self.ram_bytes or None)
        object.__setattr__(self, "ram_bytes", budget or 0)
        with suppress(CflowError):  # any other name is checked next
            object.__setattr__(self, "quant", quant_named(self.quant))
        self._check_names()
        check_fields(self)
        for name, step in (("tile_rows", PANEL), ("tile_columns", BLOCK)):
            side = getattr(self, name)
            below = max(side // step, 1) * step
            require(
                below == side,
                f"{name} must be a multiple of {step}. Try {below} or {below + step}.",
            )
        if (span := self.layer_range) is not None:
            require(len(span) == 2, "layer_range must be a first and a last layer, such as (2, 4).")
            check_int("The last layer of layer_range", span[1], span[0], MAX_LAYERS)
        object.__setattr__(self, "model", as_pasted(self.model))

    def _check_names(self) -> None:
        """Check that a setting that is chosen by name takes only those in its list."""
        for name, declaration in DECLARATIONS.items():
            control, value = declaration.control, getattr(self, name)
            is_unset = value is None and name in WIRING_KNOBS
            if isinstance(control, Choice) and not is_unset:
                names = [one for one in control.values if isinstance(one, str)]
                if names:
                    check_choice(name, value, names)

    def replace(self, **changes: Any) -> Settings:
        for name in changes:
            check_choice("A setting", name, DECLARATIONS)
        return dataclasses.replace(self, **changes)

    def moved(self, **changes: Any) -> Settings:
        """A copy with these changes, and with what follows from a change of model or of size."""
        wanted = self.replace(**changes)
        follows: dict[str, Any] = {}
        if (wanted.preset, wanted.model) != (self.preset, self.model):
            # A model that has a chat template answers nothing without it.
            follows = dict.fromkeys(WIRING_KNOBS) | {"chat": bool(wanted.model), "expert_quant": ""}
            if wanted.model and self.draft == DRAFT_MODEL:  # it may have another tokenizer
                follows["draft"] = OFF
            # Weights that were trained ternary are run so, and no others are.
            if PRESETS[wanted.preset].get("ternary") and not wanted.model:
                follows["quant"] = "ternary"
            elif wanted.model and is_hub_model_or_gguf(wanted.model):
                follows["quant"] = STORED  # whoever published it has chosen its formats
            elif self.quant in ("ternary", STORED):
                follows["quant"] = USUAL_QUANT
        elif wanted.size != self.size and not wanted.model:
            follows = self._fitted_to(preset_spec(wanted.preset, wanted.size))
        elif wanted.layer_range != self.layer_range:  # it takes over from layers chosen one by one
            listed = (knob for knob in DELAYS if isinstance(getattr(self, knob), tuple))
            follows = {knob: largest(getattr(self, knob)) for knob in listed}
        return self.replace(**follows | changes)

    def _fitted_to(self, spec: ModelSpec) -> dict[str, Any]:
        """What has to change for another size. Chosen layers mean nothing at another depth."""
        same_depth = spec.layers == preset_spec(self.preset, self.size).layers
        follows: dict[str, Any] = {} if same_depth else {"layer_range": None, "skip_layers": None}
        for knob in (*LISTED_KNOBS, "cached_experts"):
            most, value = spec.layers if knob in DELAYS else spec.experts, getattr(self, knob)
            if isinstance(value, tuple) and same_depth:
                follows[knob] = tuple(min(number, most) for number in value)
            elif value:
                follows[knob] = min(largest(value), most)
        return follows

    @property
    def tile(self) -> Tile:
        return ROW_MAJOR if self.row_major else (self.tile_rows, self.tile_columns)

    def changes_to(self, spec: ModelSpec) -> dict[str, Any]:
        """The keywords of `replace` that give these settings' wiring to a model that has `spec`."""
        given = {knob: getattr(self, knob) for knob in (*SPEC_KNOBS, "wiring")}
        changes = {knob: value for knob, value in given.items() if value is not None}
        require(
            not self.wiring or reading_of(spec),
            f"{spec.name} has a wiring of its own, so wiring={self.wiring!r} does not apply.",
        )
        if self.layer_range:
            first, last = self.layer_range
            check_int("The last layer of layer_range", last, 0, spec.layers - 1)
            for knob in (knob for knob in DELAYS if not isinstance(given[knob], tuple)):
                own = per_layer(spec, knob) if given[knob] is None else [given[knob]] * spec.layers
                if any(own):
                    changes[knob] = [d if first <= n <= last else 0 for n, d in enumerate(own)]
        return changes


DECLARATIONS: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in dataclasses.fields(Settings)
}


def as_pasted(text: str) -> str:
    """A name or a path, without the spaces and the quotes that come with copying it."""
    text = text.strip()
    while len(text) > 1 and text[0] in "\"'`“‘" and text[-1] in "\"'`”’":
        text = text[1:-1].strip()
    return shortest_name(text)
