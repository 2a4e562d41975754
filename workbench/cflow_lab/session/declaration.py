"""How a setting is declared. Its check, its control and its labels all follow from this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cflow.errors import check_choice, check_int, require
from cflow.model.hyperparameters import MAX_LAYERS
from cflow_lab.session.layers import layers_text, per_layer_text

if TYPE_CHECKING:
    from cflow.model.spec import ModelSpec
    from cflow_lab.session.subject import Subject

Check = Callable[[str, Any], object]  # takes the setting's name and a value, and may raise
Obstacle = tuple[Callable[["Subject"], object], str]  # when a setting does not apply, and why


@dataclass(frozen=True)
class Choice:
    """A drop-down list. With a `check`, Python may also give values that are not listed."""

    values: Iterable[Any]
    names: dict[Any, str] = field(default_factory=dict)  # where the value itself says too little
    check: Check | None = None
    share_of: Callable[[Subject], int] | None = None  # if the values are shares of so many bytes


@dataclass(frozen=True)
class Slider:
    """A slider over some whole numbers, beside a box into which others can be typed."""

    steps: Callable[[ModelSpec], Sequence[int]]
    check: Check
    per_layer: bool = False  # whether Python may also give a number for each layer


@dataclass(frozen=True)
class LayerRange:
    """A box for a first and a last layer, such as "2-4". None stands for all layers."""


@dataclass(frozen=True)
class LayerList:
    """A box for some layers' numbers, such as "2, 5-7"."""


@dataclass(frozen=True)
class Switch:
    """A check box."""


@dataclass(frozen=True)
class Text:
    placeholder: str = ""


@dataclass(frozen=True)
class Declaration:
    default: Any
    label: str
    control: Choice | Slider | LayerRange | LayerList | Switch | Text
    help: str
    group: str  # where its control stands: among the large "knobs", or behind "more"
    obstacles: Sequence[Obstacle] = ()
    reminder: str = ""  # follows the label on the control, where that is only a symbol
    meaning: str = ""  # a few words under a large knob

    def check(self, name: str, value: Any) -> None:
        if value is None and self.default is None:
            return
        match self.control:
            case Choice(values, _, None):
                check_choice(name, value, list(values))
            case Slider(_, check, True) if isinstance(value, tuple):
                for layer, number in enumerate(value):
                    check(f"{name}[{layer}]", number)
            case LayerRange():
                is_pair = isinstance(value, tuple) and len(value) == 2
                require(is_pair, f"{name} must be a first and a last layer, such as (2, 4).")
                first = check_int(f"The first layer of {name}", value[0], 0, MAX_LAYERS)
                check_int(f"The last layer of {name}", value[1], first, MAX_LAYERS)
            case LayerList():
                require(isinstance(value, tuple), f"{name} must be a list of layers' numbers.")
                for layer in value:
                    check_int(f"Each of {name}", layer, 0, MAX_LAYERS)
            case Choice(_, _, check) | Slider(_, check) if check:
                check(name, value)
            case Switch():
                check_choice(name, value, (True, False))
            case Text():
                require(isinstance(value, str), f"{name} must be text.")

    def words(self, value: Any) -> str:
        """A value, as its control shows it."""
        match self.control:
            case Choice(_, names) if value in names:
                return names[value]
            case Choice(_, _, _, share_of) if share_of:
                return f"{100 * value:.3g}%"
            case Slider(_, _, True) if value is not None:
                return per_layer_text(value)
            case LayerList():
                return layers_text(value) or "none"
            case Switch():
                return "on" if value else "off"
        return f"{value:g}" if isinstance(value, float) else str(value)


def declare(default: Any, *details: Any, **more: Any) -> Any:
    """A dataclass field that carries its Declaration."""
    return field(default=default, metadata={"declaration": Declaration(default, *details, **more)})
