"""A claim, a card of claims, and how a measurement becomes a verdict."""

import dataclasses
import datetime
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cflow.measure.estimate import Ratio
from cflow.measure.ratios import FASTER, change

HOLDS = "holds"
FAILS = "does not hold"
INCONCLUSIVE = "inconclusive"
UNTESTABLE = "cannot be tested here"
_WORTHWHILE_GAIN = 1.05

# What a verdict rests on. Only a measured one is a finding about the computer that ran the test.
MEASURED, RECORDED, PARTLY_RECORDED = "measured", "recorded", "partly recorded"
SIMULATED, ANALYTIC, PREDICTED = "simulated", "analytic", "predicted"
NOTES = {
    RECORDED: "recorded earlier",
    PARTLY_RECORDED: "partly recorded earlier",
    SIMULATED: "simulated, so the same anywhere",
    ANALYTIC: "analytic, so the same anywhere",
    PREDICTED: "predicted",
}
_OTHER_SOURCES = range(10, 20)  # the rows that are not about the cflow paper
_LEFT_OPEN = (6, 8, 21)  # the paper tested something else, could not tell, or did not ask


@dataclass(frozen=True)
class Finding:
    ours: str
    method: str
    verdict: str


@dataclass(frozen=True)
class Claim:
    """`verdict` is about the sentence in `claim`. `agreement` sets it beside the source's view."""

    number: int
    claim: str
    paper: str
    ours: str
    method: str
    verdict: str
    basis: str = MEASURED

    @property
    def agreement(self) -> str:
        if self.number in _LEFT_OPEN and self.verdict in (HOLDS, FAILS):
            return f"{'true' if self.verdict == HOLDS else 'false'}; the paper left it open"
        return agreement_with("source" if self.number in _OTHER_SOURCES else "paper", self.verdict)

    @property
    def recorded(self) -> bool:
        """Whether the verdict rests on a run that came with the package, in whole or in part."""
        return self.basis in (RECORDED, PARTLY_RECORDED)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"agreement": self.agreement, "recorded": self.recorded}

    @classmethod
    def from_json(cls, row: Mapping[str, Any]) -> "Claim":
        return cls(**{field.name: row[field.name] for field in dataclasses.fields(cls)})


def agreement_with(source: str, verdict: str) -> str:
    """The verdict on a claim that `source` makes, in the words in which it is shown."""
    words = {HOLDS: f"agrees with the {source}", FAILS: f"disagrees with the {source}"}
    return words.get(verdict, verdict)


def today() -> str:
    return datetime.date.today().isoformat()


@dataclass(frozen=True)
class Scorecard:
    cpu: str
    quick: bool
    claims: tuple[Claim, ...]
    date: str = dataclasses.field(default_factory=today)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "cpu": self.cpu,
            "date": self.date,
            "quick": self.quick,
            "claims": [claim.to_json() for claim in self.claims],
        }

    def __repr__(self) -> str:
        mode = ", in quick mode" if self.quick else ""
        lines = [f"Claims tested on {self.cpu} on {self.date}{mode}. Ratios have 95% intervals."]
        for claim in self.claims:
            note = f" ({NOTES[claim.basis]})" if claim.basis in NOTES else ""
            lines.append(f"\n{claim.number}. {claim.claim}")
            parts = {
                "verdict": claim.agreement.upper() + note,
                "source": claim.paper,
                "ours": claim.ours,
                "method": claim.method,
            }
            for label, text in parts.items():
                first = f"   {label:<8}"
                lines += textwrap.wrap(
                    text, 100, initial_indent=first, subsequent_indent=" " * len(first)
                )
        return "\n".join(lines)


def verdict_on_ratio(gain: Ratio) -> str:
    """For the claim that something is faster. It fails only if a worthwhile gain is ruled out."""
    return verdict(holds=change(gain) == FASTER, fails=gain.high < _WORTHWHILE_GAIN)


def verdict_on_threshold(gain: Ratio, least: float) -> str:
    """For the claim that a gain is at least so large. The whole interval must lie on one side."""
    return verdict(holds=gain.low >= least, fails=gain.high < least)


def verdict(*, holds: bool, fails: bool) -> str:
    if holds:
        return HOLDS
    return FAILS if fails else INCONCLUSIVE
