"""A workbench's state as a JSON file. docs/formats.md describes it."""

import dataclasses
import json
from contextlib import suppress
from typing import Any

import cflow
from cflow import CflowError, Model, ModelSpec
from cflow.errors import require
from cflow.formats.loading import is_downloaded
from cflow.host.files import PathLike, as_path, check_version, malformed, read_json
from cflow_lab.session.settings import Settings
from cflow_lab.session.shelf import OWN, Own, Shelf
from cflow_lab.session.wiring import SPEC_KNOBS

STATE_VERSION = 4
_FORMAT = "cflow-lab state"


def state_text(settings: Settings, shelf: Shelf) -> str:
    """The file's contents. A model that was made in a notebook is described in it too."""
    state: dict[str, Any] = {"format": _FORMAT, "version": STATE_VERSION}
    state["settings"] = dataclasses.asdict(settings)
    if settings.model in shelf.own:
        state["notebook_model"] = _describe(shelf.own[settings.model], settings)
    return json.dumps(state, indent=2) + "\n"


def load_state(
    path: PathLike, shelf: Shelf, current: Settings, *, may_download: bool = True
) -> tuple[Settings, str]:
    """The settings, and a remark if the model that they were saved with cannot be had."""
    state = read_json(as_path(path))
    with malformed(path, "workbench state"):
        require(state.get("format") == _FORMAT, "This is not a saved workbench state.")
        check_version(state["version"], STATE_VERSION, "state")
        usual = Settings(storage="ram") if state["version"] < 4 else Settings()  # there was no auto
        settings = usual.replace(**state["settings"])
        if not settings.model.startswith(OWN):
            return settings, ""
        if "notebook_model" in state:
            source = state["notebook_model"]["source"]
            if not may_download and not is_downloaded(source):
                remark = "For the saved model's own wiring and formats, load that state once more."
                return settings.replace(model=source), remark
            name, remark = _restore(state["notebook_model"], settings, shelf)
            return settings.replace(model=name), remark
    if settings.model in shelf.own:
        return settings, ""
    open_now = {name: getattr(current, name) for name in ("preset", "size", "model")}
    remark = (
        "That state was saved with a model from a notebook, which it does not describe. Its other "
        "settings are applied to the model that was open."
    )
    return settings.replace(**open_now), remark


def _describe(own: Own, settings: Settings) -> dict[str, Any]:
    """A notebook's model as JSON. The knobs are applied, since a wiring's own code is not saved,
    only the graph it gave."""
    spec = own if isinstance(own, ModelSpec) else own.spec
    with suppress(CflowError):  # knobs that do not suit it
        spec = spec.replace(**settings.changes_to(spec))
    trained = isinstance(own, Model) and not own.is_random
    source = own.source if isinstance(own, Model) else ""
    described = spec.to_json() | {"trained": trained, "source": source}
    if isinstance(own, Model) and source:
        described["rounding"] = own.rounding
    return dict(json.loads(json.dumps(described)))  # as it will be when it is read back


def _restore(described: dict[str, Any], settings: Settings, shelf: Shelf) -> tuple[str, str]:
    for name, own in shelf.own.items():
        # An older state names neither the wiring nor the rounding.
        ours = _describe(own, settings)
        if all(ours.get(key) == value for key, value in described.items() if key != "wiring"):
            return name, ""
    spec = ModelSpec.from_json(described)
    if described["source"]:
        knobs = {knob: getattr(spec, knob) for knob in SPEC_KNOBS}
        rounding = described.get("rounding", {})
        loaded = cflow.load(described["source"], wiring=spec.wiring, **rounding, **knobs)
        return shelf.add(loaded), ""
    remark = (
        "The saved model's weights were only in its notebook's memory, so it has random ones here. "
        "Its speed and its misses are the same."
    )
    return shelf.add(spec), remark if described["trained"] else ""
