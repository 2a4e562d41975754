"""A claim, a card of claims, and how a measurement becomes a verdict."""

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

from cflow.measure.compare import SMALLEST_DIFFERENCE
from cflow.measure.ratios import Ratio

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
        lines = [
            f"Claims tested on {self.cpu}{', in quick mode' * self.quick}. Ratios have 95% "
            "intervals."
        ]
        for claim in self.claims:
            lines.append(f"\n{claim.number}. {claim.claim}: {claim.verdict.upper()}")
            for label, text in (
                ("source", claim.paper),
                ("ours", claim.ours),
                ("method", claim.method),
            ):
                lines.append(
                    textwrap.fill(
                        text, 100, initial_indent=f"   {label:<8}", subsequent_indent=" " * 11
                    )
                )
        return "\n".join(lines)


def verdict_on_ratio(gain: Ratio) -> str:
    """For the claim that something is faster. It fails only if a worthwhile gain is ruled out."""
    if gain.low > 1 and gain.value > 1 + SMALLEST_DIFFERENCE:
        return HOLDS
    return FAILS if gain.high < _WORTHWHILE_GAIN else INCONCLUSIVE
