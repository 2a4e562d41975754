"""The figures by which a configuration is judged, as far as they are known."""

from dataclasses import dataclass

from cflow.analysis.misses import Misses
from cflow.measure.ratios import Ratio
from cflow.measure.text_ratios import DocumentLoss, overall_perplexity, perplexity_ratio
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.results import Speed


@dataclass(frozen=True)
class Quality:
    """Measured on the bundled stories."""

    stories: tuple[DocumentLoss, ...]

    @property
    def perplexity(self) -> float:
        return overall_perplexity(self.stories)

    def is_comparable(self, other: "Quality") -> bool:
        """Perplexities mean the same only if the same text was cut into the same tokens."""
        return [n for _, n in self.stories] == [n for _, n in other.stories]

    def over(self, other: "Quality") -> Ratio:
        """The interval comes from how the ratio varies from story to story."""
        if len(self.stories) > 1:
            return perplexity_ratio(self.stories, other.stories)
        value = self.perplexity / other.perplexity  # it is exact for that one story
        return Ratio(value, value, value)


@dataclass(frozen=True)
class Scores:
    configuration: Configuration
    speed: Speed | None
    misses: Misses | None
    quality: Quality | None
