"""Everything that the controls can set, as one value that can be checked, saved and replayed.

To add a setting, declare it here and use it. Its control, its check, its column in the results
and its part in telling one result from another need no further code.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

from cflow.errors import check_choice, check_int, check_number, require, use_plain_numbers
from cflow.formats.hub_id import parse_hub_id
from cflow.host.limits import usable_cores
from cflow.model.hyperparameters import MAX_LAYERS, ROUTINGS
from cflow.model.presets import PRESETS, SIZES
from cflow.model.spec import ModelSpec
from cflow.quants.formats import BLOCK, QUANTS
from cflow.runtime.options import ACTIVATIONS, MAX_THREADS, SCHEDULES, STORAGES
from cflow.weights.tiles import PANEL, ROW_MAJOR, Tile
from cflow_lab.state.declaration import (
    Check,
    Choice,
    Declaration,
    Obstacle,
    Slider,
    Switch,
    Text,
    declare,
)
from cflow_lab.state.rounding import STORED, USUAL_QUANT, names_a_gguf
from cflow_lab.state.wall import WALL, preset_spec

WIRING_KNOBS = ("dense_delay", "expert_delay", "routing", "top_k")
MAX_POSITION = 1 << 20

_OWN_MODEL: Obstacle = (lambda s: s.settings.model, "Empty the model box to choose a preset.")
_NO_EXPERTS: Obstacle = (lambda s: not s.has("experts"), "This model has no experts.")
_NO_DENSE: Obstacle = (lambda s: not s.has("dense"), "This model has no dense FFN.")
_NO_TILES: Obstacle = (lambda s: s.settings.row_major, "Row-major has no tiles.")
_NO_TEXT: Obstacle = (lambda s: not s.writer, "This model cannot write text.")
_NO_TEMPLATE: Obstacle = (lambda s: not s.can_chat, "This model has no chat template.")
_ALL_F32: Obstacle = (lambda s: s.model.quant == "f32", "f32 weights take f32 activations.")
_NO_DISK: Obstacle = (lambda s: not s.on_disk, "Nothing is on disk.")


def _ignored(knob: str) -> Obstacle:
    return (lambda s: s.ignores(knob), "This model's wiring ignores that delay or routing.")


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


_DELAY = Slider(lambda spec: range(spec.layers + 1), partial(check_int, low=0, high=MAX_LAYERS))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A wiring knob that is None is as the preset or the model has it."""

    preset: str = declare(
        "arch2_4_combined",
        "preset",
        Choice(PRESETS),
        "An architecture from the paper. standard is an ordinary transformer with experts",
        "model",
        [_OWN_MODEL],
    )
    size: str = declare(
        "tiny",
        "size",
        Choice([*SIZES, WALL], {"tiny": "tiny (trained)", WALL: "fitted to this CPU"}),
        "Only tiny is trained. The other sizes have random weights, for timing",
        "model",
        [_OWN_MODEL],
    )
    model: str = declare(
        "",
        "or model",
        Text("a path or a hub id"),
        "A file, a folder or a Hugging Face id, such as owner/name or owner/name-GGUF:Q4_K_M, in "
        "place of the preset. Press Enter to open it",
        "model",
    )
    dense_delay: int | None = declare(
        None,
        "δd",
        _DELAY,
        "Dense delay: each dense FFN reads an input that is this many layers old",
        "knobs",
        [_NO_DENSE, _ignored("dense_delay")],
        reminder="(dense)",
    )
    expert_delay: int | None = declare(
        None,
        "δe",
        _DELAY,
        "Expert delay: the experts' output is added this many layers late",
        "knobs",
        [_NO_EXPERTS, _ignored("expert_delay")],
        reminder="(experts)",
    )
    top_k: int | None = declare(
        None,
        "top-k",
        Slider(lambda spec: range(1, spec.experts + 1), partial(check_int, low=0)),
        "How many of a layer's experts each token uses",
        "knobs",
        [_NO_EXPERTS],
    )
    tile_rows: int = declare(
        128,
        "tile rows",
        Slider(lambda _: (8, 16, 32, 64, 128, 256, 512, 1024), _multiple_of(PANEL)),
        "A tile is a rectangle of weights that is stored and read as one piece. A multiple of 8",
        "knobs",
        [_NO_TILES],
    )
    tile_columns: int = declare(
        256,
        "tile columns",
        Slider(
            lambda _: (32, 64, 128, 256, 512, 1024, 4096, 16384),
            _multiple_of(BLOCK),
        ),
        "A tile is a rectangle of weights that is stored and read as one piece. A multiple of 32",
        "knobs",
        [_NO_TILES],
    )
    row_major: bool = declare(
        False,
        "row-major",
        Switch(),
        "Store each matrix one whole row after another, as the paper's baseline does",
        "knobs",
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
        "text",
    )
    prompt: str = declare(
        "Once upon a time",
        "prompt",
        Text(),
        "The start of the text, or a question. Press Enter to apply it",
        "text",
        [_NO_TEXT],
    )
    chat: bool = declare(
        False,
        "chat template",
        Switch(),
        "Wrap the prompt as a question, in the way that an instruction model was trained on",
        "more",
        [_NO_TEXT, _NO_TEMPLATE],
    )
    routing: str | None = declare(
        None,
        "routing",
        Choice(ROUTINGS),
        "Whether the router chooses experts after the dense FFN or before it",
        "more",
        [_NO_EXPERTS, _NO_DENSE, _ignored("routing")],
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
        [_ALL_F32],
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
        "ram", "storage", Choice(STORAGES), "Where the experts are kept", "more", [_NO_EXPERTS]
    )
    disk_gb_per_second: float = declare(
        0.0,
        "disk GB/s",
        Choice((0.0, 0.05, 0.2, 0.5, 1.0, 2.0), {0: "not capped"}, partial(check_number, low=0)),
        "Emulates a slower disk, by holding reads back to this speed",
        "more",
        [_NO_DISK],
    )

    def __post_init__(self) -> None:
        use_plain_numbers(self)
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
            # Weights that were trained ternary are run so, and no others are.
            if PRESETS[wanted.preset].get("ternary") and not wanted.model:
                follows["quant"] = "ternary"
            elif wanted.model and names_a_gguf(
                wanted.model
            ):  # whoever made the file has chosen its formats
                follows["quant"] = STORED
            elif self.quant in ("ternary", STORED):
                follows["quant"] = USUAL_QUANT
        elif wanted.size != self.size and not wanted.model:
            spec = preset_spec(wanted.preset, wanted.size)
            limits = {"dense_delay": spec.layers, "expert_delay": spec.layers}
            for knob, most in (limits | {"top_k": spec.experts}).items():
                if value := getattr(self, knob):
                    follows[knob] = min(value, most)
        return self.replace(**follows | changes)

    @property
    def tile(self) -> Tile:
        return ROW_MAJOR if self.row_major else (self.tile_rows, self.tile_columns)

    @property
    def wiring_changes(self) -> dict[str, Any]:
        return {
            knob: getattr(self, knob) for knob in WIRING_KNOBS if getattr(self, knob) is not None
        }


DECLARATIONS: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in dataclasses.fields(Settings)
}


def as_pasted(text: str) -> str:
    """A name or a path, without the spaces and the quotes that come with copying it."""
    text = text.strip()
    while len(text) > 1 and text[0] in "\"'`“‘" and text[-1] in "\"'`”’":
        text = text[1:-1].strip()
    short = text.removeprefix("https://huggingface.co/")
    return short if parse_hub_id(short) == parse_hub_id(text) else text
