"""Settings as they took effect, by which results are stored and told apart."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cflow.model.hyperparameters import PER_LAYER_KNOBS
from cflow_lab.session.drafting import OFF
from cflow_lab.session.layers import per_layer_change
from cflow_lab.session.settings import DECLARATIONS, Settings

if TYPE_CHECKING:
    from cflow.analysis.model_bytes import ModelBytes


SMALL_BYTES = 200e6  # of weights that load in a moment, and may be kept while they are not used
_PROMPT_LETTERS = 24
TEXT_SETTINGS = ("prompt", "chat")  # they change what is written, and so the speed of drafting
_SHORTHAND = "layer_range"  # all that it does shows in the delays of the layers
FIGURE_SETTINGS = frozenset(DECLARATIONS.keys() - {*TEXT_SETTINGS, _SHORTHAND})
STEP_SETTINGS = FIGURE_SETTINGS - {"draft"}  # for what is found out about one plain step


@dataclass(frozen=True)
class Configuration:
    """All that is worth keeping of a subject. It holds no weights, so it can be kept for ever."""

    settings: Settings  # as they were asked for
    values: dict[str, Any]  # as they took effect: with the preset's delays, the real threads...
    usual_values: dict[str, Any]  # of the same model, with no control moved
    file_version: int  # training again replaces a model's file under the same name
    sizes: ModelBytes[int]
    disk_bytes: int  # these two are for one token
    path_bytes: int
    expert_cache_bytes: int
    state_title: str  # what its mixers keep, such as "KV cache and state"

    @property
    def is_small(self) -> bool:
        """Whether its engine starts in a moment, and a second copy of its weights does no harm.

        Its speed then comes first. A larger model's other figures should not wait for minutes.
        """
        return self.sizes.weight_bytes < SMALL_BYTES

    @property
    def drafts(self) -> bool:
        return bool(self.values["draft"] != OFF)

    def key(self, names: Collection[str] = FIGURE_SETTINGS) -> Hashable:
        """A value that is equal for two configurations that agree in those settings."""
        if self.drafts and "draft" in names:
            names = {*names, *TEXT_SETTINGS}
        kept = tuple(v for name, v in self.values.items() if name in names and name != _SHORTHAND)
        return kept, self.file_version if "model" in names else 0

    def same_as(self, other: Configuration) -> bool:
        return self.key() == other.key()

    def changed_since(self, earlier: Configuration) -> list[str]:
        """The names of the settings that differ. One that does not apply on one side is left out,
        since it only follows from another change."""
        compared = {*FIGURE_SETTINGS, *(TEXT_SETTINGS if self.drafts and earlier.drafts else ())}
        names = [
            name
            for name, value in self.values.items()
            if name in compared
            and value != earlier.values[name]
            and None not in (value, earlier.values[name])
        ]
        if "model" not in names and self.file_version != earlier.file_version:
            names.insert(0, "model")
        return names

    def changes(
        self,
        earlier: Configuration,
        *,
        arrows: bool = False,
        among: Collection[str] = DECLARATIONS,
    ) -> str:
        """Such as "δd 1, top-k 4", or with `arrows` "δd 0 → 1, top-k 2 → 4"."""
        parts = []
        for name in (name for name in self.changed_since(earlier) if name in among):
            before, after = earlier.words(name), self.words(name)
            if name == "model" and before == after:
                after += " (another version of its file)"
            label = "model" if name == "model" else DECLARATIONS[name].label
            change = f"{before} → {after}" if arrows else after
            if name in PER_LAYER_KNOBS:
                values = earlier.values[name], self.values[name]
                change = per_layer_change(*values, arrows=arrows) or change
            parts.append(f"{label} {change}")
        return ", ".join(parts)

    @property
    def label(self) -> str:
        """The name of its results, such as "standard, tiny (trained): δd 1". It gives the model and
        what was changed in it, and so stays the same whatever is opened later."""
        model = short_name(self.values["model"]) or self.name
        changes = self.changes(replace(self, values=self.usual_values))
        if self.drafts:
            changes += f", prompt {self.words('prompt')}"
        return f"{model}: {changes}" if changes else model

    @property
    def name(self) -> str:
        """The name of its model."""
        return self.values["model"] or f"{self.values['preset']}, {self.words('size')}"

    def words(self, name: str) -> str:
        if name == "prompt":
            prompt = self.values[name]
            return f"“{prompt[:_PROMPT_LETTERS]}{'…' if prompt[_PROMPT_LETTERS:] else ''}”"
        return self.name if name == "model" else DECLARATIONS[name].words(self.values[name])


def short_name(source: str) -> str:
    """A model's name for a label. A file goes by its name, without its folder. A hub id keeps its
    owner."""
    return Path(source).name if Path(source).is_absolute() else source
