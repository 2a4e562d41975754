"""What a training run is given, and what it reports. Neither needs torch."""

from dataclasses import dataclass
from typing import Annotated

from cflow.fields import Meta, PositiveFloat, check_fields

_MOST = 1 << 62


@dataclass(frozen=True)
class TrainingSettings:
    """The length of a run, the shape of its batches and its learning rate. The defaults are those
    of the shipped checkpoints."""

    tokens: Annotated[int, Meta(ge=1, le=_MOST)] = 2_097_152
    batch: Annotated[int, Meta(ge=1, le=_MOST)] = 8
    sequence: Annotated[int, Meta(ge=2, le=_MOST)] = 256
    learning_rate: PositiveFloat = 0.008
    seed: Annotated[int, Meta(ge=0, le=_MOST)] = 0

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def steps(self) -> int:
        return -(-self.tokens // (self.batch * self.sequence))


# The defaults for a model that is trained already. The rate above would wreck what it knows.
FINE_TUNING = TrainingSettings(tokens=262_144, batch=4, learning_rate=0.0005)


@dataclass(frozen=True)
class SplitCorpus:
    """A corpus, divided into the text to train on and the text to validate on."""

    label: str
    documents: list[str]
    held_out: list[str]


@dataclass(frozen=True)
class TrainingStep:
    """The report of one step. Losses are in nats per token: cross-entropies, or KL divergences if
    there is a teacher."""

    step: int
    steps: int
    loss: float
    validation_loss: float | None
