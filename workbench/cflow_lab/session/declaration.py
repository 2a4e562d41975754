"""How a setting is declared. Its control and its labels follow from this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cflow_lab.session.layers import layers_text, per_layer_text

if TYPE_CHECKING:
    from cflow import ModelSpec
    from cflow_lab.session.subject import Subject

Obstacle = tuple[Callable[["Subject"], object], str]  # when a setting does not apply, and why


@dataclass(frozen=True)
class Choice:
    """A drop-down list. If it holds numbers, Python may also give those between them."""

    values: Iterable[Any]
    names: dict[Any, str] = field(default_factory=dict)  # where the value itself says too little
    share_of: Callable[[Subject], int] | None = None  # if the values are shares of so many bytes
    are_bytes: bool = False


@dataclass(frozen=True)
class Slider:
    """A slider over some whole numbers, beside a box into which others can be typed."""

    steps: Callable[[ModelSpec], Sequence[int]]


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
class TextBox:
    """A box for one line of text."""

    placeholder: str = ""


@dataclass(frozen=True)
class Declaration:
    """How a setting is shown: its control, its words, and when it does not apply."""

    label: str
    control: Choice | Slider | LayerRange | LayerList | Switch | TextBox
    help: str
    obstacles: Sequence[Obstacle] = ()
    reminder: str = ""  # follows the label on the control, where that is only a symbol
    meaning: str = ""  # a few words under the control, which only the large knobs have

    @property
    def is_large(self) -> bool:
        """Whether its control is always in sight. The others are behind "More settings"."""
        return bool(self.meaning)

    def words(self, value: Any) -> str:
        """A value, as its control shows it."""
        match self.control:
            case Choice(_, names) if value in names:
                return names[value]
            case Choice(_, _, share_of) if share_of:
                return f"{100 * value:.3g}%"
            case Choice(are_bytes=True):
                return f"{value / 1e9:.3g} GB"
            case Slider() if value is not None:
                return per_layer_text(value)
            case LayerList():
                return layers_text(value) or "none"
            case Switch():
                return "on" if value else "off"
        return f"{value:g}" if isinstance(value, float) else str(value)


def declare(default: Any, *details: Any, **more: Any) -> Any:
    """A dataclass field that carries its Declaration."""
    return field(default=default, metadata={"declaration": Declaration(*details, **more)})
