"""From settings to a model: trained if there is one, and never loaded or tiled twice."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cflow
from cflow.formats.loading import is_config
from cflow.formats.shipped import nearest_shipped
from cflow.host.files import as_path
from cflow.model.model import TRAINED, Model
from cflow.model.spec import ModelSpec
from cflow_lab.settings import Settings
from cflow_lab.subject import BITS, Subject

OWN = "(from the notebook)"


class Shelf:
    """It keeps only the latest weights, so memory stays flat however the controls are moved."""

    def __init__(self, own: Model | ModelSpec | None = None) -> None:
        """`own` is a model or a spec made in a cell. It stands where `settings.model` is OWN."""
        self.own = own
        self._lock = threading.Lock()
        self._kept: tuple[object, Model] | None = None

    def subject(self, settings: Settings) -> Subject:
        with self._lock:
            return self._subject(settings)

    def _subject(self, settings: Settings) -> Subject:
        changes, quant, source = settings.wiring_changes, settings.quant, settings.model
        own = self.own if source == OWN else None
        if isinstance(own, Model):
            model = self._keep((OWN, quant), lambda: own.replace(quant=quant)).replace(**changes)
            python = _call("model.replace", quant=quant, **changes)
            return Subject(settings, model, f"Weights {model.origin}.", python)
        if own:
            return self._random(settings, own.replace(**changes), _call("spec.replace", **changes))
        if is_config(source):
            python = _call(_call("cflow.load_spec", source) + ".replace", **changes)
            return self._random(settings, cflow.load_spec(source).replace(**changes), python)
        if source:
            return self._loaded(settings, source, changes)
        spec = cflow.preset(settings.preset, size=settings.size, **changes)
        if settings.size == "tiny":
            return self._loaded(settings, *nearest_shipped(spec), shipped=True)
        python = _call("cflow.preset", settings.preset, size=settings.size, **changes)
        return self._random(settings, spec, python)

    def _loaded(
        self, settings: Settings, source: str, changes: dict[str, Any], *, shipped: bool = False
    ) -> Subject:
        quant = settings.quant
        changed_at = None
        with suppress(OSError, ValueError):  # training again replaces a checkpoint under its name
            changed_at = as_path(source).stat().st_mtime_ns
        stored = self._keep((source, changed_at, quant), lambda: cflow.load(source, quant=quant))
        model = stored.replace(**changes)
        note = f"Weights {model.origin}."
        if shipped and model.origin != TRAINED:
            note = (
                f"No checkpoint is trained for this setting, so the nearest one, {source}, runs "
                "rewired. The Train tab can train one."
            )
        elif shipped:
            note = f"The shipped checkpoint {source}, {TRAINED}."
        if quant == "ternary" and not model.spec.ternary:
            note += " They were not trained ternary, which ruins them."
        python = _call("cflow.load", source, quant=quant, **changes)
        return Subject(settings, model, note, python, source if shipped else "")

    def _random(self, settings: Settings, spec: ModelSpec, python: str) -> Subject:
        quant = settings.quant
        kept = self._keep(
            (spec._graph.stored, quant), lambda: cflow.random_model(spec, quant=quant)
        )
        note = "Random weights: the speed is real, the text would not be."
        python = f"cflow.random_model({python}, quant={quant!r})"
        return Subject(settings, Model(spec, kept._weights), note, python)

    def _keep(self, key: object, make: Callable[[], Model]) -> Model:
        if self._kept is None or self._kept[0] != key:
            self._kept = key, make()
        return self._kept[1]

    def forget(self) -> None:
        self._kept = None


def starting_point(model: Any, changes: dict[str, Any]) -> tuple[Shelf, Settings]:
    """Interpret the arguments of `Workbench` and `view`."""
    if isinstance(model, Model | ModelSpec):
        quant = model.quant if isinstance(model, Model) and model.quant in BITS else "q4_0"
        return Shelf(model), Settings(model=OWN, quant=quant).replace(**changes)
    if not isinstance(model, str):
        model = "" if model is None else str(as_path(model, "The model"))
    return Shelf(), Settings(model=model).moved(**changes)


def _call(function: str, *arguments: Any, **keywords: Any) -> str:
    """A call, as Python."""
    written = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
    return f"{function}({', '.join(written)})"
