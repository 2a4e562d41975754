"""The figures by which a configuration is judged, as far as they are known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cflow_lab.session.configuration import Configuration
from cflow_lab.session.results import DecodingSpeed

if TYPE_CHECKING:
    from cflow.analysis.misses import Misses
    from cflow.measure.perplexity import Perplexity


@dataclass(frozen=True)
class Scores:
    configuration: Configuration
    speed: DecodingSpeed | None
    misses: Misses | None
    quality: Perplexity | None  # on the bundled stories
