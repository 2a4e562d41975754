"""The figures by which a configuration is judged, as far as they are known."""

from dataclasses import dataclass

from cflow.analysis.misses import Misses
from cflow.measure.quality import perplexity_of
from cflow.measure.ratios import Ratio, paired_ratio
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.results import Speed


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
