"""Everything that the controls can set, as one value that can be checked, saved and replayed.

To add a setting, declare it here and use it. Its control, its check, its column in the results
and its part in telling one result from another need no further code.
"""

# ruff: noqa: RUF009 - `declare` makes a field, whose default is never mutable

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

from cflow.errors import check_choice, check_int, check_number, require, use_plain_numbers
from cflow.formats.loading import names_a_gguf
from cflow.formats.places import hub_id_of
from cflow.host.limits import usable_cores
from cflow.model.hyperparameters import MAX_LAYERS, PER_LAYER_KNOBS, ROUTINGS, PerLayer, per_layer
from cflow.model.presets import PRESETS, SIZES
from cflow.model.spec import ModelSpec
from cflow.quants.formats import BLOCK, QUANTS
from cflow.runtime.options import ACTIVATIONS, MAX_THREADS, OPTIONS, SCHEDULES, STORAGES
from cflow.weights.tiles import PANEL, ROW_MAJOR, Tile
from cflow_lab.session import obstacles
from cflow_lab.session.declaration import (
    Check,
    Choice,
    Declaration,
    LayerList,
    LayerRange,
    Slider,
    Switch,
    Text,
    declare,
)
from cflow_lab.session.drafting import DRAFT_MODEL, LOOKUP, OFF
from cflow_lab.session.layers import as_tuple, largest
from cflow_lab.session.rounding import STORED, USUAL_QUANT
from cflow_lab.session.wall import WALL, preset_spec
from cflow_lab.session.wiring import DELAYS, READINGS, SPEC_KNOBS, WIRING_KNOBS, reading_of

MAX_POSITION = 1 << 20


def _multiple_of(step: int) -> Check:
    def check(name: str, value: Any) -> None:
        below = check_int(name, value, step, 1 << 24) // step * step
        require(
            below == value, f"{name} must be a multiple of {step}. Try {below} or {below + step}."
        )

    return check


def _thread_choices() -> list[int]:
    cores = usable_cores()
    return sorted({0, 1, 2, cores, *(n for n in (3, 4, 6, 8, 12, 16, 24, 32, 64) if n < cores)})


def _position_steps(spec: ModelSpec) -> list[int]:
    last = (spec.graph.max_context or MAX_POSITION) - 1
    return sorted({min(step, last) for step in (0, 64, 256, 1024, 2048, 4096, 8192, 16384)})


_DELAY = Slider(
    lambda spec: range(spec.layers + 1), partial(check_int, low=0, high=MAX_LAYERS), per_layer=True
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A wiring knob that is None is as the preset or the model has it."""

    preset: str = declare(
        "arch2_4_combined",
        "preset",
        Choice(PRESETS),
        "An architecture from the paper. standard is an ordinary transformer with experts",
        "more",
        [obstacles.OWN_MODEL],
    )
    size: str = declare(
        "tiny",
        "size",
        Choice([*SIZES, WALL], {"tiny": "tiny (trained)", WALL: "fitted to this CPU"}),
        "Only tiny is trained. The other sizes have random weights, for timing",
        "more",
        [obstacles.OWN_MODEL],
    )
    model: str = declare(
        "",
        "or model",
        Text("a path or a hub id"),
        "A file, a folder or a Hugging Face id, such as owner/name or owner/name-GGUF:Q4_K_M, in "
        "place of the preset. Press Enter to open it",
        "more",
    )
    dense_delay: PerLayer | None = declare(
        None,
        "δd",
        _DELAY,
        "Dense delay: each dense FFN reads an input that is this many layers old",
        "knobs",
        [obstacles.NO_DENSE, obstacles.ignored("dense_delay")],
        reminder="dense delay",
        meaning="Lets dense blocks start early",
    )
    expert_delay: PerLayer | None = declare(
        None,
        "δe",
        _DELAY,
        "Expert delay: the experts' output is added this many layers late",
        "knobs",
        [obstacles.NO_EXPERTS, obstacles.ignored("expert_delay")],
        reminder="expert delay",
        meaning="Lets the experts finish late",
    )
    layer_range: tuple[int, int] | None = declare(
        None,
        "in layers",
        LayerRange(),
        "The first and the last layer to which δd and δe apply, such as 2-4. The others have no "
        "delay",
        "more",
        [obstacles.NO_DELAYS],
    )
    top_k: PerLayer | None = declare(
        None,
        "top-k",
        Slider(lambda spec: range(1, spec.experts + 1), partial(check_int, low=0), per_layer=True),
        "How many of a layer's experts each token uses",
        "knobs",
        [obstacles.NO_EXPERTS],
        meaning="How many experts each token uses",
    )
    tile_rows: int = declare(
        128,
        "tile rows",
        Slider(lambda _: (8, 16, 32, 64, 128, 256, 512, 1024), _multiple_of(PANEL)),
        "A tile is a rectangle of weights that is stored and read as one piece. A multiple of 8",
        "more",
        [obstacles.NO_TILES],
    )
    tile_columns: int = declare(
        256,
        "tile columns",
        Slider(
            lambda _: (32, 64, 128, 256, 512, 1024, 4096, 16384),
            _multiple_of(BLOCK),
        ),
        "A tile is a rectangle of weights that is stored and read as one piece. A multiple of 32",
        "more",
        [obstacles.NO_TILES],
    )
    row_major: bool = declare(
        False,
        "row-major",
        Switch(),
        "Store each matrix one whole row after another, as the paper's baseline does",
        "more",
        reminder="(no tiles)",
    )
    position: int = declare(
        64,
        "position",
        Slider(
            _position_steps,
            partial(check_int, low=0, high=MAX_POSITION),
        ),
        "How many tokens came before. Attention reads their keys and values from the KV cache",
        "more",
    )
    prompt: str = declare(
        "Once upon a time",
        "prompt",
        Text(),
        "The start of the text, or a question. Press Enter to apply it",
        "more",
        [obstacles.NO_TEXT],
    )
    draft: str = declare(
        OFF,
        "draft",
        Choice((OFF, LOOKUP, DRAFT_MODEL)),
        "Guesses a few tokens, and checks them all in one step. lookup copies them from earlier "
        "text, and model asks a small shipped model. The text stays the same",
        "more",
        [obstacles.NO_TEXT, obstacles.STAND_IN_WRITES, obstacles.CANNOT_REWIND],
    )
    chat: bool = declare(
        False,
        "chat template",
        Switch(),
        "Wrap the prompt as a question, in the way that an instruction model was trained on",
        "more",
        [obstacles.NO_TEXT, obstacles.NO_TEMPLATE],
    )
    on_time_experts: PerLayer | None = declare(
        None,
        "experts on time",
        Slider(
            lambda spec: range(largest(spec.top_k) + 1), partial(check_int, low=0), per_layer=True
        ),
        "How many of a token's strongest experts ignore δe. Only the weaker ones are late",
        "more",
        [obstacles.NO_EXPERTS, obstacles.NONE_LATE, obstacles.ignored("on_time_experts")],
    )
    skip_layers: tuple[int, ...] | None = declare(
        None,
        "skip layers",
        LayerList(),
        "The layers that are not run, such as 2, 5-7. They count from 0. Press Enter to apply it",
        "more",
    )
    wiring: str | None = declare(
        None,
        "wiring",
        Choice(READINGS),
        "Two readings of the paper. With δd = 1, a dense FFN reads the stream after the last "
        "layer's attention (delayed), or its own layer's input, as attention does (parallel)",
        "more",
        [obstacles.NO_DENSE, obstacles.OTHER_WIRING],
    )
    routing: str | None = declare(
        None,
        "routing",
        Choice(ROUTINGS),
        "What the experts read: the stream after the dense FFN, the stream before it, or the "
        "layer's input, before attention too",
        "more",
        [obstacles.NO_EXPERTS, obstacles.ignored("routing")],
    )
    quant: str = declare(
        USUAL_QUANT,
        "weights",
        Choice([*QUANTS, STORED], {STORED: "as stored"}),
        "The format to which the weights are rounded. “As stored” leaves a file's formats alone",
        "more",
    )
    activations: str = declare(
        "int8",
        "activations",
        Choice(ACTIVATIONS),
        "The format of the vectors that the weights multiply. The paper uses f32",
        "more",
        [obstacles.ALL_F32],
    )
    threads: int = declare(
        0,
        "threads",
        Choice(_thread_choices(), {0: "automatic"}, partial(check_int, low=0, high=MAX_THREADS)),
        "How many threads compute",
        "more",
    )
    schedule: str = declare(
        "dataflow",
        "schedule",
        Choice(SCHEDULES),
        "dataflow lets independent blocks overlap; barrier runs one at a time",
        "more",
    )
    storage: str = declare(
        "ram",
        "storage",
        Choice(STORAGES),
        "Where the experts are kept",
        "more",
        [obstacles.NO_EXPERTS],
    )
    disk_gb_per_second: float = declare(
        0.0,
        "disk GB/s",
        Choice((0.0, 0.05, 0.2, 0.5, 1.0, 2.0), {0: "not capped"}, partial(check_number, low=0)),
        "Emulates a slower disk, by holding reads back to this speed",
        "more",
        [obstacles.NO_DISK],
    )
    expert_cache: float = declare(
        0.0,
        "expert cache",
        Choice(
            (0.0, 0.125, 0.25, 0.5, 0.75, 1.0),
            {0: "none"},
            partial(check_number, low=0, high=1),
            share_of=lambda subject: subject.layout.bank_bytes,
        ),
        "The share of all the experts' bytes that RAM may keep from one token to the next",
        "more",
        [obstacles.NO_DISK],
    )
    lookahead: int = declare(
        0,
        "lookahead",
        Choice(range(5), {0: "off"}, OPTIONS["lookahead"].checked),
        "Runs each router this many layers early, and starts to read the experts that it guesses",
        "more",
        [obstacles.NO_DISK],
    )

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        for name in (*PER_LAYER_KNOBS, "skip_layers", "layer_range"):
            object.__setattr__(self, name, as_tuple(getattr(self, name)))
        if self.draft is None:  # as the engine spells it
            object.__setattr__(self, "draft", OFF)
        for name, declaration in DECLARATIONS.items():
            declaration.check(name, getattr(self, name))
        object.__setattr__(self, "model", as_pasted(self.model))

    def replace(self, **changes: Any) -> Settings:
        for name in changes:
            check_choice("A setting", name, DECLARATIONS)
        return dataclasses.replace(self, **changes)

    def moved(self, **changes: Any) -> Settings:
        """Like `replace`, with what follows from a change of model or of size."""
        wanted = self.replace(**changes)
        follows: dict[str, Any] = {}
        if (wanted.preset, wanted.model) != (self.preset, self.model):
            # A model that has a chat template answers nothing without it.
            follows = dict.fromkeys(WIRING_KNOBS) | {"chat": bool(wanted.model)}
            if wanted.model and self.draft == DRAFT_MODEL:  # it may have another tokenizer
                follows["draft"] = OFF
            # Weights that were trained ternary are run so, and no others are.
            if PRESETS[wanted.preset].get("ternary") and not wanted.model:
                follows["quant"] = "ternary"
            elif wanted.model and names_a_gguf(wanted.model):
                follows["quant"] = STORED  # whoever made the file has chosen its formats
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
        for knob in PER_LAYER_KNOBS:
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
    short = text.removeprefix("https://huggingface.co/")
    return short if hub_id_of(short) == hub_id_of(text) else text
