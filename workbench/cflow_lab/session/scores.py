"""The figures by which a configuration is judged, as far as they are known."""

from dataclasses import dataclass

from cflow.analysis.misses import Misses
from cflow.measure.perplexity import Perplexity
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.results import DecodingSpeed


@dataclass(frozen=True)
class Scores:
    configuration: Configuration
    speed: DecodingSpeed | None
    misses: Misses | None
    quality: Perplexity | None  # on the bundled stories
