"""Claims, the figures that settle them, and the scorecard that lists them.

A claim holds its results as numbers. They are put into words here, and nowhere else.
"""

import dataclasses
import datetime
import functools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cflow.measure.estimate import Estimate
from cflow.studies.recorded import recorded

HOLDS = "holds"
FAILS = "does not hold"
INCONCLUSIVE = "inconclusive"
UNTESTABLE = "cannot be tested here"

# Where a figure comes from. Only a measured one is about the computer that ran the test.
MEASURED, RECORDED = "measured", "recorded"
SIMULATED, ANALYTIC, PREDICTED = "simulated", "analytic", "predicted"
PARTLY_RECORDED = "partly recorded"  # said only of a verdict, which rests on several figures
_NOTES = {
    RECORDED: "recorded earlier",
    PARTLY_RECORDED: "partly recorded earlier",
    SIMULATED: "simulated, so the same anywhere",
    ANALYTIC: "analytic, so the same anywhere",
    PREDICTED: "predicted",
}

# These tests train models, which takes minutes and a download. Only a recording runs them.
ALWAYS_RECORDED = (17, 19)
LEFT_OPEN = (6, 8, 21)  # the paper tested something else, could not tell, or did not ask
_OTHER_SOURCES = range(10, 20)  # the claims that are not about the cflow paper

Curves = dict[str, list[tuple[Any, float]]]  # the points of each curve, by its name


@dataclass(frozen=True)
class Figure:
    """One number that a test found. `low` and `high` are its 95% interval, if it has one."""

    name: str
    value: float
    low: float | None
    high: float | None
    unit: str  # "×" for a ratio, and "" for a plain number
    basis: str
    judged: bool = False  # whether the verdict rests on this figure

    def __str__(self) -> str:
        unit = self.unit if self.unit in ("", "×", "%") else f" {self.unit}"
        text = f"{self.name}: {self._digits(self.value)}{unit}"
        if self.low is not None and self.high is not None:
            text += f" ({self._digits(self.low)} to {self._digits(self.high)})"
        return text if self.basis == MEASURED else f"{text}, {self.basis}"

    def _digits(self, number: float) -> str:
        if self.unit == "×" and self.low is not None:
            return f"{number:.2f}"
        return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def figure(name: str, amount: float | Estimate, unit: str = "×", basis: str = MEASURED) -> Figure:
    """A Figure from an exact number, or from a value with its interval."""
    if isinstance(amount, Estimate):
        return Figure(name, amount.value, amount.low, amount.high, unit, basis)
    return Figure(name, amount, None, None, unit, basis)


@dataclass(frozen=True)
class Plot:
    """The curves of one chart, and the names of its axes."""

    x: str
    y: str
    curves: Curves
    log: str = ""  # which of "x" and "y" are logarithmic
    marks: list[tuple[float, str]] = field(default_factory=list)  # named places on the x axis


@dataclass(frozen=True)
class Claim:
    """A statement, and what a test of it found. Without a test, a claim has no figures."""

    number: int  # kept for ever, so a new claim goes at the end
    claim: str
    paper: str  # what the claim's source reports
    verdict: str = UNTESTABLE
    method: str = ""  # how the claim was tested, or why it could not be
    figures: tuple[Figure, ...] = ()
    plots: tuple[Plot, ...] = ()
    cpu: str = ""  # where the test ran
    date: str = ""

    def tested(
        self,
        verdict: str,
        *,
        judged: Iterable[Figure],
        others: Iterable[Figure] = (),
        method: str,
        plots: Iterable[Plot] = (),
    ) -> "Claim":
        """This claim with the results of a test. `judged` are the figures behind the verdict."""
        figures = (*(replace(one, judged=True) for one in judged), *others)
        return replace(self, verdict=verdict, method=method, figures=figures, plots=tuple(plots))

    def as_recorded(self) -> "Claim":
        """This claim as a later run shows it, without testing it again."""
        return replace(self, figures=tuple(replace(one, basis=RECORDED) for one in self.figures))

    @property
    def basis(self) -> str:
        """Where the verdict comes from, which follows from the figures that were judged."""
        bases = {one.basis for one in self.figures if one.judged}
        if len(bases) == 1:
            return bases.pop()
        return PARTLY_RECORDED if RECORDED in bases else MEASURED

    def to_json(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self)
        lists = {name: list(saved[name]) for name in ("figures", "plots")}
        return saved | lists | {"basis": self.basis}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Claim":
        fields = {one.name: saved[one.name] for one in dataclasses.fields(cls)}
        fields["figures"] = tuple(Figure(**one) for one in saved["figures"])
        fields["plots"] = tuple(Plot(**one) for one in saved["plots"])
        return cls(**fields)


def today() -> str:
    return datetime.date.today().isoformat()


@dataclass(frozen=True)
class Scorecard:
    """The claims that one run tested."""

    cpu: str
    quick: bool
    claims: tuple[Claim, ...]
    date: str = field(default_factory=today)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 2,
            "cpu": self.cpu,
            "date": self.date,
            "quick": self.quick,
            "claims": [claim.to_json() for claim in self.claims],
        }

    def __repr__(self) -> str:
        lines = [f"Claims tested {where_and_when(self)}. Brackets hold 95% intervals."]
        for claim in self.claims:
            judged, others = figures_in_words(claim)
            note = basis_in_words(claim)
            lines.append(f"\n{claim.number}. {claim.claim}")
            parts = {
                "verdict": [verdict_in_words(claim).upper() + (note and f" ({note})")],
                "source": [claim.paper],
                "ours": judged,
                "also": others,
                "method": [method_in_words(claim)],
            }
            for label, texts in parts.items():
                lines += _labelled(label, texts)
        return "\n".join(lines)


@functools.cache
def recorded_scorecard() -> Scorecard:
    """The full run that comes with the package."""
    saved = recorded("claims")
    claims = tuple(Claim.from_json(one) for one in saved["claims"])
    return Scorecard(saved["cpu"], saved["quick"], claims, saved["date"])


def verdict_in_words(claim: Claim) -> str:
    """The verdict as it is shown: beside the view of the claim's source."""
    if claim.verdict not in (HOLDS, FAILS):
        return claim.verdict
    if claim.number in LEFT_OPEN:
        return f"{'true' if claim.verdict == HOLDS else 'false'}; the paper left it open"
    source = "source" if claim.number in _OTHER_SOURCES else "paper"
    return f"{'agrees' if claim.verdict == HOLDS else 'disagrees'} with the {source}"


def basis_in_words(claim: Claim) -> str:
    """The note that goes with a verdict. A measured verdict needs none."""
    return _NOTES.get(claim.basis, "")


def figures_in_words(claim: Claim) -> tuple[list[str], list[str]]:
    """A line for each figure that was judged, and a line for each of the others."""
    judged = [str(one) for one in claim.figures if one.judged]
    return judged or ["No result."], [str(one) for one in claim.figures if not one.judged]


def method_in_words(claim: Claim) -> str:
    """The method, which names the earlier run if every figure comes from one."""
    if {one.basis for one in claim.figures} == {RECORDED}:
        return f"Recorded on {claim.cpu} on {claim.date}. {claim.method}"
    return claim.method


def where_and_when(card: Scorecard) -> str:
    return f"on {card.cpu} on {card.date}{', in quick mode' if card.quick else ''}"


def _labelled(label: str, texts: Sequence[str]) -> list[str]:
    """The lines of `texts`, wrapped, with `label` in the margin of the first."""
    lines = [line for text in texts for line in textwrap.wrap(text, 89, subsequent_indent="  ")]
    return [f"   {'' if index else label:<8}{line}" for index, line in enumerate(lines)]
