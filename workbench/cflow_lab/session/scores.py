"""The figures by which a configuration is judged, as far as they are known."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cflow.analysis.misses import Misses
from cflow.measure.divergence import Divergence
from cflow.measure.quality import perplexity_of
from cflow.measure.ratios import Ratio, paired_ratio
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.original import Original
from cflow_lab.session.results import Speed
from cflow_lab.session.texts import Corpus

Delays = tuple[tuple[str, int], ...]  # such as (("dense_delay", 1),)


@dataclass(frozen=True)
class Quality:
    """Measured on the bundled stories."""

    stories: tuple[tuple[float, int], ...]  # (nats, tokens) of each

    @property
    def perplexity(self) -> float:
        nats, tokens = map(sum, zip(*self.stories, strict=True))
        return perplexity_of(nats, tokens)

    def is_comparable(self, other: "Quality") -> bool:
        """Perplexities mean the same only if the same text was cut into the same tokens."""
        return [n for _, n in self.stories] == [n for _, n in other.stories]

    def over(self, other: "Quality") -> Ratio:
        """The interval comes from how the ratio varies from story to story."""
        value = self.perplexity / other.perplexity
        if len(self.stories) < 3:
            return Ratio(value, value, value)
        ours, theirs = ([perplexity_of(*story) for story in q.stories] for q in (self, other))
        ratio = paired_ratio(ours, theirs)
        return Ratio(value, value * ratio.low / ratio.value, value * ratio.high / ratio.value)


@dataclass(frozen=True)
class Scores:
    configuration: Configuration
    speed: Speed | None
    misses: Misses | None
    quality: Quality | None


class Candidate(NamedTuple):
    """A token that may come next, and its probability in each model."""

    token_id: int
    text: str
    original: float
    current: float


@dataclass(frozen=True)
class NextToken:
    candidates: tuple[Candidate, ...]  # the likeliest of both models
    kl: float  # over the whole vocabulary, in nats


@dataclass(frozen=True)
class Repair:
    """A finished retrofit. Its weights are only in their file, so it can be kept for ever."""

    path: Path
    size_bytes: int
    delays: Delays
    layers: tuple[int, ...]  # that have them
    all_layers: int
    most_tokens: int  # that it was fitted on
    original: Original
    original_quant: str  # in which it was scored
    text: Corpus
    untouched: Divergence  # both from the original, on held-out text
    repaired: Divergence
