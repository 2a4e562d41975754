"""From settings to a model: trained if there is one, and never loaded or tiled twice."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cflow
from cflow.analysis.cost import Prediction
from cflow.analysis.traffic import QUANT_OF_BITS, Traffic
from cflow.formats.shipped import nearest_shipped
from cflow.host.files import as_path
from cflow.model.model import TRAINED, Model
from cflow.model.presets import PRESETS
from cflow.model.spec import ModelSpec
from cflow_lab.settings import Settings

BITS = {quant: bits for bits, quant in QUANT_OF_BITS.items()}
OWN = "(from the notebook)"


@dataclass(frozen=True)
class Subject:
    """What the views look at."""

    settings: Settings
    model: Model
    note: str  # where the weights come from
    python: str  # an expression for the model
    checkpoint: str = ""  # the shipped one in use, if any

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @property
    def engine_options(self) -> dict[str, Any]:
        return self.settings.engine_options(has_experts=self.has("experts"))

    @property
    def traffic(self) -> Traffic:
        return cflow.traffic(self.spec, bits=BITS[self.settings.quant])

    def predicted(self, position: int = 32) -> Prediction:
        """By the cost model, which cannot play more threads than there are cores."""
        options = self.engine_options
        options["threads"] = min(self.settings.threads, cflow.machine().cores) or None
        return cflow.predict(self.model, position=position, **options)

    def has(self, kind: str) -> bool:
        return any(node.kind == kind for node in self.spec._graph.nodes)

    def as_python(self) -> str:
        """A program that runs these settings."""
        settings = self.settings
        prompt = (
            repr(settings.prompt) + ", chat=True" * settings.chat if self.model.tokenizer else "[1]"
        )
        options = "".join(
            f"    {name!r}: {value!r},\n" for name, value in self.engine_options.items()
        )
        shown = "token.text, end=''" if self.model.tokenizer else "token.id, end=' '"
        return (
            f"import cflow\n\nmodel = {self.python}\n"
            f"print(cflow.traffic(model.spec, bits={BITS[settings.quant]}))\n"
            f"options = {{\n{options}}}\n"
            "with cflow.Engine(model, **options) as engine:\n"
            f"    for token in engine.generate({prompt}, temperature=0.8, seed=0):\n"
            f"        print({shown})\n"
        )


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
        changes, quant = settings.wiring_changes, settings.quant
        own = self.own if settings.model == OWN else None
        if isinstance(own, Model):
            model = self._keep((OWN, quant), lambda: own.replace(quant=quant)).replace(**changes)
            return Subject(
                settings,
                model,
                f"Weights {model.origin}.",
                f"model.replace(quant={quant!r}{_keywords(changes)})",
            )
        if own:
            return self._random(
                settings, own.replace(**changes), f"spec.replace({_keywords(changes)[2:]})"
            )
        if settings.model.lower().endswith(".json"):
            spec = cflow.load_spec(settings.model).replace(**changes)
            return self._random(
                settings,
                spec,
                f"cflow.load_spec({settings.model!r}).replace({_keywords(changes)[2:]})",
            )
        if settings.model:
            return self._loaded(settings, settings.model, changes)
        spec = cflow.preset(settings.preset, size=settings.size, **changes)
        if settings.size == "tiny":
            name, differences = nearest_shipped(spec)
            return self._loaded(settings, name, differences, shipped=True)
        return self._random(
            settings,
            spec,
            f"cflow.preset({settings.preset!r}, size={settings.size!r}{_keywords(changes)})",
        )

    def _loaded(
        self, settings: Settings, source: str, changes: dict[str, Any], *, shipped: bool = False
    ) -> Subject:
        quant = settings.quant
        changed_at = None
        with suppress(OSError, ValueError):  # training again replaces a checkpoint under its name
            changed_at = as_path(source).stat().st_mtime_ns
        model = self._keep(
            (source, changed_at, quant), lambda: cflow.load(source, quant=quant)
        ).replace(**changes)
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
        python = f"cflow.load({source!r}, quant={quant!r}{_keywords(changes)})"
        return Subject(settings, model, note, python, source if shipped else "")

    def _random(self, settings: Settings, spec: ModelSpec, python: str) -> Subject:
        quant = settings.quant
        kept = self._keep(
            (spec._graph.stored, quant), lambda: cflow.random_model(spec, quant=quant)
        )
        note = "Random weights: the speed is real, the text would not be."
        return Subject(
            settings,
            Model(spec, kept._weights),
            note,
            f"cflow.random_model({python}, quant={quant!r})",
        )

    def _keep(self, key: object, make: Any) -> Model:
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
    source = "" if model in (None, "") else str(as_path(model, "The model"))
    quant = "ternary" if PRESETS.get(str(changes.get("preset")), {}).get("ternary") else "q4_0"
    return Shelf(), Settings(
        model=model if isinstance(model, str) else source, quant=quant
    ).replace(**changes)


def _keywords(options: dict[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in options.items())
