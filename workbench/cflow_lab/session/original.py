"""The original model: the one that was loaded, before any control changed it."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import cflow
from cflow import CflowError, Model, ModelSpec
from cflow.formats.loading import is_downloaded
from cflow.host.files import as_path, malformed, read_json, replacing
from cflow_lab.session.configuration import Configuration, short_name
from cflow_lab.session.rounding import STORED, rounding_for
from cflow_lab.session.shelf import Shelf, file_version
from cflow_lab.session.subject import Subject

_NOTE_SUFFIX, _NOTE_VERSION = ".original.json", 1


@dataclass(frozen=True)
class Original:
    """How to get the original model. It holds no weights that the notebook does not hold."""

    source: str | Model  # what `cflow.load` takes, or a model that was made in a cell
    file_version: int = 0
    # The format of a repaired copy that is open in its place. That copy runs as it is stored.
    repaired_in: str = field(default="", compare=False)

    @classmethod
    def of(cls, configuration: Configuration, shelf: Shelf) -> Self:
        """The original of a configuration's model. A preset's original is the checkpoint that was
        trained with the preset's own knobs. A repair's is the model that it was made from, if a
        note beside its file says which."""
        settings = configuration.settings
        own = shelf.own.get(settings.model)
        if isinstance(own, Model):
            return cls(own.source if own.source and own.is_rewired else own)
        return cls._noted_beside(configuration) or cls(
            settings.model or settings.preset, configuration.file_version
        )

    @property
    def name(self) -> str:
        """What to call the original. A file goes by its own name, since a repair's spec has the
        name of its original."""
        return short_name(self.source) if isinstance(self.source, str) else self.source.spec.name

    def note_beside(self, repair: Path) -> None:
        """Record for a later session that `repair` was made from this model. The note has a file of
        its own, so that a model that is passed on names none of its maker's folders."""
        if isinstance(self.source, str):
            source = self.stored().source  # it means the same in any working folder
            note = {"version": _NOTE_VERSION, "source": source, "repaired_in": self.repaired_in}
            note |= {
                "source_version": self.file_version,
                "repair_version": file_version(str(repair)),
            }
            with replacing(repair.with_name(repair.name + _NOTE_SUFFIX)) as partial:
                partial.write_text(json.dumps(note, indent=2), encoding="utf-8")

    @classmethod
    def _noted_beside(cls, configuration: Configuration) -> Self | None:
        """The original that a note beside the model's file names. A note holds only for as long as
        both models are as they were."""
        path = configuration.settings.model + _NOTE_SUFFIX
        with suppress(CflowError), malformed(path, "note"):
            note = read_json(as_path(path))
            source = note["source"]
            now = _NOTE_VERSION, file_version(source), configuration.file_version
            is_current = now == (note["version"], note["source_version"], note["repair_version"])
            if is_current and is_downloaded(source):
                return cls(source, note["source_version"], note["repaired_in"])
        return None

    def stored(self) -> Model:
        """The original as it is stored. Any tiles that it needs are freed with it."""
        if isinstance(self.source, str):
            return cflow.load(self.source)
        model = self.source.unrounded()
        return model.with_weights(model.weights.source)

    def quant_beside(self, subject: Subject) -> str:
        quant = subject.settings.quant
        return self.repaired_in if quant == STORED and self.repaired_in else quant

    def rounded_like(self, subject: Subject) -> Model:
        """The original in the subject's formats. Where the weights are the same, both share one
        copy."""
        assert subject.writer
        stored, current = self.stored(), subject.writer.model
        if self.repaired_in or subject.writer.checkpoint not in ("", self.source):
            return stored.replace(**rounding_for(self.quant_beside(subject), subject.expert_quant))
        card, graph = stored.card, stored.trained_graph
        return Model(stored.spec, current.weights, current.tokenizer, card, graph)


@dataclass(frozen=True)
class Outline:
    """What the controls need to know of an original."""

    spec: ModelSpec
    quant: str
    size_bytes: int
    is_rewired: bool
    is_repaired: bool
