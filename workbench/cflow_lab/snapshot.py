"""What the live run reports, whole, a few times a second."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    seconds: float  # of decoding, since the first sample
    tokens_per_second: float  # from the median time of the compiled step
    streamed_bytes: int
    quant: str
    roof_gb_per_second: float
    predicted: float | None
    change: str  # what was changed just before this sample, if anything

    @property
    def gb_per_second(self) -> float:
        return self.tokens_per_second * self.streamed_bytes / 1e9


@dataclass(frozen=True)
class Snapshot:
    status: str = "Stopped."
    error: str = ""
    loading: bool = False  # a new setting is slow to start, so the samples are all of earlier ones
    samples: tuple[Sample, ...] = ()
    prompt: str = ""
    text: str = ""
    storage_mode: str = "RAM"
    threads: int = 1
