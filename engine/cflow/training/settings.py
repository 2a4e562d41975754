"""What a training run is given, and what it reports. Neither needs torch."""

from dataclasses import dataclass

from cflow.errors import check_int, check_number, use_plain_numbers


@dataclass(frozen=True)
class Settings:
    """The defaults are those of the shipped checkpoints."""

    tokens: int = 2_097_152
    batch: int = 8
    sequence: int = 256
    learning_rate: float = 0.008
    seed: int = 0

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        for name, least in (("tokens", 1), ("batch", 1), ("sequence", 2), ("seed", 0)):
            check_int(name, getattr(self, name), least, 1 << 62)
        check_number("learning_rate", self.learning_rate, 0, above=True)

    @property
    def steps(self) -> int:
        return -(-self.tokens // (self.batch * self.sequence))


# The defaults for a model that is trained already. The rate above would wreck what it knows.
FINE_TUNING = Settings(tokens=262_144, batch=4, learning_rate=0.0005)


@dataclass(frozen=True)
class Corpus:
    label: str
    documents: list[str]
    held_out: list[str]
    file_bytes: int  # the size of its file, or 0 if it has none


@dataclass(frozen=True)
class TrainingStep:
    """Losses are in nats per token: cross-entropies, or KL divergences if there is a teacher."""

    step: int
    steps: int
    loss: float
    validation_loss: float | None
