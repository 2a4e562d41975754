"""The three figures by which a configuration is judged, as far as they are known."""

import math
from dataclasses import dataclass

from cflow.analysis.misses import Misses
from cflow.measure.ratios import Ratio, paired_ratio
from cflow_lab.state.results import Speed
from cflow_lab.state.subject import Configuration


@dataclass(frozen=True)
class Quality:
    """Measured on the bundled stories."""

    stories: tuple[tuple[float, int], ...]  # (nats, tokens) of each

    @property
    def perplexity(self) -> float:
        nats, tokens = map(sum, zip(*self.stories, strict=True))
        return math.exp(min(nats / tokens, 700))

    def is_comparable(self, other: "Quality") -> bool:
        """Perplexities mean the same only if the same text was cut into the same tokens."""
        return [n for _, n in self.stories] == [n for _, n in other.stories]

    def over(self, other: "Quality") -> Ratio:
        """The interval comes from how the ratio varies from story to story."""
        value = self.perplexity / other.perplexity
        if len(self.stories) < 3:
            return Ratio(value, value, value)
        ours, theirs = ([math.exp(min(a / n, 700)) for a, n in q.stories] for q in (self, other))
        ratio = paired_ratio(ours, theirs)
        return Ratio(value, value * ratio.low / ratio.value, value * ratio.high / ratio.value)


@dataclass(frozen=True)
class Scores:
    configuration: Configuration
    speed: Speed | None
    misses: Misses | None
    quality: Quality | None
