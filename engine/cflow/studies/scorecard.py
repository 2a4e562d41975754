"""A claim, a card of claims, and how a measurement becomes a verdict."""

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

from cflow.measure.ratios import FASTER, Ratio, change

HOLDS = "holds"
FAILS = "does not hold"
INCONCLUSIVE = "inconclusive"
UNTESTABLE = "cannot be tested here"
_WORTHWHILE_GAIN = 1.05


@dataclass(frozen=True)
class Finding:
    ours: str
    method: str
    verdict: str


@dataclass(frozen=True)
class Claim:
    number: int
    claim: str
    paper: str
    ours: str
    method: str
    verdict: str


@dataclass(frozen=True)
class Scorecard:
    cpu: str
    quick: bool
    claims: tuple[Claim, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            **dataclasses.asdict(self),
            "claims": list(map(dataclasses.asdict, self.claims)),
        }

    def __repr__(self) -> str:
        mode = ", in quick mode" if self.quick else ""
        lines = [f"Claims tested on {self.cpu}{mode}. Ratios have 95% intervals."]
        for claim in self.claims:
            lines.append(f"\n{claim.number}. {claim.claim}: {claim.verdict.upper()}")
            parts = {"source": claim.paper, "ours": claim.ours, "method": claim.method}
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
