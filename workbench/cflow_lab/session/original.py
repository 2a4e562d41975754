"""The original model: the one that was loaded, before any control changed it."""

from dataclasses import dataclass, field

import cflow
from cflow.model.spec import ModelSpec
from cflow.weights.model import REWIRED, Model
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.rounding import STORED, rounding_for, unrounded
from cflow_lab.session.shelf import Shelf
from cflow_lab.session.subject import Subject


@dataclass(frozen=True)
class Original:
    """It says how to get the model, and holds none that the notebook does not hold."""

    source: str | Model  # what `cflow.load` takes, or a model that was made in a cell
    file_version: int = 0
    # The format of a repaired copy that is open in its place. That copy runs as it is stored.
    repaired_in: str = field(default="", compare=False)

    @classmethod
    def of(cls, configuration: Configuration, shelf: Shelf) -> "Original":
        """A preset's original is the checkpoint that was trained with the preset's own knobs."""
        settings = configuration.settings
        own = shelf.own.get(settings.model)
        if isinstance(own, Model):
            return cls(own.source if own.source and own.origin == REWIRED else own)
        return cls(settings.model or settings.preset, configuration.file_version)

    def stored(self) -> Model:
        """Any tiles that it needs are freed with it."""
        if isinstance(self.source, str):
            return cflow.load(self.source)
        model = unrounded(self.source)
        return model.with_weights(model.weights.source)

    def quant_beside(self, subject: Subject) -> str:
        quant = subject.settings.quant
        return self.repaired_in if quant == STORED and self.repaired_in else quant

    def rounded_like(self, subject: Subject) -> Model:
        """In the subject's formats. Where the weights are the same, both share one copy."""
        assert subject.writer
        stored, current = self.stored(), subject.writer.model
        if self.repaired_in or subject.writer.checkpoint not in ("", self.source):
            return stored.replace(**rounding_for(self.quant_beside(subject)))
        card, graph = stored.card, stored.trained_graph
        return Model(stored.spec, current.weights, current.tokenizer, card, graph)


@dataclass(frozen=True)
class Outline:
    """What the controls need to know of an original."""

    spec: ModelSpec
    quant: str
    size_bytes: int
    origin: str
