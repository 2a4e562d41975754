"""From settings to a subject, without loading or tiling the same weights twice."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import cflow
from cflow import CflowError, Model, ModelSpec
from cflow.errors import noted_warnings, require
from cflow.formats.loading import is_config
from cflow.formats.shipped import nearest_shipped
from cflow.host.files import as_path
from cflow.quants.formats import QUANTS
from cflow.weights.timing_models import QuickRandom
from cflow_lab.session.memory import Memory
from cflow_lab.session.python_source import (
    Name,
    call,
    knobs_written_out,
    spec_source,
    wiring_source,
)
from cflow_lab.session.rounding import STORED, USUAL_QUANT, rounding_for
from cflow_lab.session.settings import Settings
from cflow_lab.session.subject import Subject, WritingModel
from cflow_lab.session.wall import WALL, preset_spec, wall_geometry
from cflow_lab.session.wiring import BIAS_KNOBS, SPEC_KNOBS

OWN = "(from the notebook)"
Own = Model | ModelSpec


class _Kept(NamedTuple):
    key: object  # what it is
    model: Model
    warnings: tuple[str, ...]  # that were given while it was made


class Shelf:
    """The models that a session has opened.

    Besides the shipped checkpoints, which are small, it keeps only the latest weights. So memory
    stays flat however the controls are moved.
    """

    def __init__(self) -> None:
        self.own: dict[str, Own] = {}  # models made in a cell, by what stands in `settings.model`
        self._lock = threading.Lock()
        self._kept: dict[str, _Kept] = {}  # by their place on the shelf
        self._memory = Memory()

    def add(self, own: Own) -> str:
        name = f"{OWN} {len(self.own) + 1}" if self.own else OWN
        self.own[name] = own
        return name

    def first_settings(self, model: Any, start: Settings, changes: dict[str, Any]) -> Settings:
        """Interpret the arguments of `Workbench` and `view`."""
        given: dict[str, Any] = {}
        if isinstance(model, Model):
            given["quant"] = model.quant if model.quant in QUANTS else STORED
        if isinstance(model, Model | ModelSpec):
            given["model"] = self.add(model)
        elif model is not None:
            given["model"] = model if isinstance(model, str) else str(as_path(model, "The model"))
        return start.moved(**given | changes)

    def subject(self, settings: Settings) -> Subject:
        with self._lock:
            if settings.model.startswith(OWN):
                subject = self._from_notebook(settings)
            elif settings.model:
                subject = self._from_file(settings)
            else:
                subject = self._from_preset(settings)
        return replace(subject, memory=self._memory)

    def forget(self) -> None:
        self._kept, self.own = {}, {}

    def _from_preset(self, settings: Settings) -> Subject:
        name, size = settings.preset, settings.size
        own = preset_spec(name, size)
        changes = settings.changes_to(own)
        spec = own.replace(**changes)
        if size == "tiny":
            self._kept.pop("timed", None)
            writer = self._shipped(spec, settings)
            rewiring = nearest_shipped(spec)[1]
            rounding = _rounding(settings, spec)
            python = call("cflow.load", writer.checkpoint, **rounding, **rewiring)
            return Subject(settings, own, writer.model, writer, f"model = {python}")
        if size == WALL:
            size, changes = "large", wall_geometry(name) | changes
        python = f"spec = {call('cflow.preset', name, size=size, **changes)}"
        return self._random(settings, own, spec, python, self._stand_in(settings, spec))

    def _from_file(self, settings: Settings) -> Subject:
        source, quant = settings.model, settings.quant
        version = file_version(source)
        if is_config(source):
            spec = cflow.load_spec(source)
            changes = settings.changes_to(spec)
            python = f"spec = {call('cflow.load_spec', source)}{call('.replace', **changes)}"
            return self._random(settings, spec, spec.replace(**changes), python, version=version)
        key = source, version, quant, settings.expert_quant
        rounded = self._keep("timed", key, lambda: _rounded(cflow.load(source), settings))
        changes = settings.changes_to(rounded.spec)
        model = rounded.replace(**changes)
        rounding = _rounding(settings, model.spec) | model.rounding
        python = f"model = {call('cflow.load', source, **rounding, **changes)}"
        return Subject(
            settings,
            rounded.spec,
            model,
            _itself(model),
            python,
            version,
            head_quant=_spared(model, quant),
            warnings=self._kept["timed"].warnings,
        )

    def _from_notebook(self, settings: Settings) -> Subject:
        require(settings.model in self.own, "That model was made in another notebook.")
        own, quant = self.own[settings.model], settings.quant
        changes = settings.changes_to(own if isinstance(own, ModelSpec) else own.spec)
        if isinstance(own, ModelSpec):
            spec = own.replace(**changes)
            return self._random(settings, own, spec, spec_source(spec))
        rounding = _rounding(settings, own.spec)
        rounded = self._keep("timed", (settings.model, rounding), lambda: own.replace(**rounding))
        model = rounded.replace(**changes)
        python = _own_source(model, rounding | model.rounding)
        head_quant = _spared(model, quant)
        return Subject(settings, own.spec, model, _itself(model), python, head_quant=head_quant)

    def _stand_in(self, settings: Settings, spec: ModelSpec) -> WritingModel | None:
        """The small trained model of the same wiring, unless a knob is beyond its range."""
        knobs = {knob: getattr(spec, knob) for knob in (*SPEC_KNOBS, "wiring")}
        try:
            tiny = cflow.preset(settings.preset, size="tiny", **knobs)
            if spec.skip_layers and tiny.layers != spec.layers:  # one of 6 is not one of 24
                return None
            return self._shipped(tiny, settings)
        except CflowError:
            return None

    def _shipped(self, spec: ModelSpec, settings: Settings) -> WritingModel:
        name, changes = nearest_shipped(spec)
        key = _rounding(settings, spec)
        stored = self._keep(f"shipped {name}", key, lambda: _rounded(cflow.load(name), settings))
        if not spec.expert_delay:  # then every expert is on time, as in training
            changes.pop("on_time_experts", None)
        label = "a small model trained with these delays"
        if "skip_layers" in changes:
            label = "a small model trained with all its layers"
        elif changes.keys() - {"top_k", *BIAS_KNOBS}:
            label = "a small model trained with other delays or routing"
        elif "top_k" in changes:
            label += f" and top-{stored.spec.top_k}"
        if "cache_bias" in changes:
            label += ", without a cache bias"
        model = stored.replace(**changes)
        return WritingModel(model, label + _ruined(model), name)

    def _random(
        self,
        settings: Settings,
        own_spec: ModelSpec,
        spec: ModelSpec,
        python: str,
        writer: WritingModel | None = None,
        version: int = 0,
    ) -> Subject:
        quant = USUAL_QUANT if settings.quant == STORED else settings.quant

        experts = _rounding(settings.replace(quant=STORED), spec)

        def make() -> Model:
            if settings.size == WALL and not settings.model:
                return Model(spec, QuickRandom(spec, quant)).replace(**experts)
            return cflow.random_model(spec, quant=quant).replace(**experts)

        kept = self._keep("timed", (spec.graph.stored, quant, experts), make)
        python += f"\nmodel = cflow.random_model(spec, quant={quant!r})"
        python += call(".replace", **experts) if experts else ""
        return Subject(settings, own_spec, Model(spec, kept.weights), writer, python, version)

    def _keep(self, place: str, key: object, make: Callable[[], Model]) -> Model:
        if place not in self._kept or self._kept[place].key != key:
            with noted_warnings() as noted:
                model = make()
            self._kept[place] = _Kept(key, model, tuple(noted))
        return self._kept[place].model


def _rounding(settings: Settings, spec: ModelSpec) -> dict[str, str]:
    return rounding_for(settings.quant, settings.expert_quant if spec.graph.has_experts else "")


def _rounded(model: Model, settings: Settings) -> Model:
    return model.replace(**_rounding(settings, model.spec))


def _spared(model: Model, quant: str) -> str:
    """The output head's format, if the setting `quant` has left it in another one."""
    head_quant = model.rounding.get("head_quant", "")
    return "" if quant in (STORED, head_quant) else head_quant


def _itself(model: Model) -> WritingModel | None:
    if model.tokenizer is None or model.is_random:
        return None
    rewired = ", which was not trained for this wiring" if model.is_rewired else ""
    return WritingModel(model, f"this model{rewired}{_ruined(model)}")


def _ruined(model: Model) -> str:
    ruined = "ternary" in model.quant.split("+") and not model.spec.ternary
    return ", and ruined by rounding to ternary" if ruined else ""


def file_version(source: str) -> int:
    with suppress(OSError, ValueError):
        path = as_path(source)
        return max(file.stat().st_mtime_ns for file in (path, *path.glob("*")))
    return 0


def _own_source(model: Model, rounding: dict[str, str]) -> str:
    if model.source:
        knobs: dict[str, Any] = {knob: getattr(model.spec, knob) for knob in SPEC_KNOBS}
        if model.spec.graph == model.trained_graph:
            return f"model = {call('cflow.load', model.source, **rounding, **knobs)}"
        knobs |= knobs_written_out(model.spec)
        loaded = call("cflow.load", model.source, **rounding, **knobs, wiring=Name("wiring"))
        return f"{wiring_source(model.spec)}\nmodel = {loaded}"
    made = call("cflow.random_model", Name("spec"), quant=rounding.get("quant", USUAL_QUANT))
    if parts := {keyword: quant for keyword, quant in rounding.items() if keyword != "quant"}:
        made += call(".replace", **parts)
    lines = [spec_source(model.spec), f"model = {made}"]
    if not model.is_random:
        lines.insert(1, "# The weights were only in the notebook's memory. These time the same.")
    return "\n".join(lines)
