"""The store: whatever was measured, simulated or written, kept with the settings that gave it.

A view can only ask for a configuration's result, and gets that or nothing. So it has no way to show
one setting's number under another.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from cflow import machine
from cflow.measure.machine.this_machine import known_machine
from cflow_lab.session.configuration import FIGURE_SETTINGS, Configuration
from cflow_lab.session.drafting import Drafting
from cflow_lab.session.verdict import TOO_BUSY, Verdict

if TYPE_CHECKING:
    from cflow.measure.estimate import Ratio
    from cflow.measure.timeline import Timeline


Value = TypeVar("Value")
LIVE, PAUSED, IN_TURNS = "live", "drawing paused", "in turns, drawing paused"


@dataclass(frozen=True, eq=False)
class Question(Generic[Value]):
    """Something that takes time to find out."""

    compute: Callable[..., Value]  # (subject, job, *arguments)
    doing: str  # what the user reads meanwhile
    # By default a result depends on every setting, so that a new one can never be forgotten.
    depends_on: Collection[str] = FIGURE_SETTINGS
    timing: Literal["", "live", "paused"] = ""  # whether it is timed, and then with drawing or not
    uses_machine: bool = False  # whether it rests on the latest measurement of this computer

    @property
    def is_timed(self) -> bool:
        return bool(self.timing)

    @property
    def pauses_drawing(self) -> bool:
        return self.timing == "paused"

    def key(self, configuration: Configuration, *arguments: Hashable) -> Key:
        report = known_machine() if self.uses_machine else None
        return Key(self, configuration.key(self.depends_on), arguments, report and report.sweep)


class Key(NamedTuple):
    """What one result is stored under: its question, and all that its answer depends on."""

    question: Question[Any]
    settings: Hashable
    arguments: tuple[Hashable, ...]
    measured_machine: Hashable


def question(doing: str, **details: Any) -> Callable[[Callable[..., Value]], Question[Value]]:
    return lambda compute: Question(compute, doing, **details)


class ExpertUse(NamedTuple):
    """Where experts came from, measured as shares of the experts that the timed tokens needed."""

    cached: float  # found in the cache
    guessed: float  # read ahead, after a right guess
    wasted: float  # read after a wrong guess
    on_text: bool  # whether those tokens were real text, or random
    cache_bytes: int = 0  # the size of the engine's cache

    @property
    def read(self) -> float:
        return 1 - self.cached + self.wasted


@dataclass(frozen=True)
class DecodingSpeed:
    """A measured speed. The timeline is of one plain step, even with drafting."""

    tokens_per_second: float  # the median of the latest samples, or with drafting their mean
    latest: float  # the last sample alone
    method: str
    storage_mode: str
    timeline: Timeline  # of a typical token
    experts: ExpertUse | None = None  # with an expert cache or lookahead
    drafting: Drafting | None = None

    @property
    def steps_per_second(self) -> float:
        """The speed in steps. A step is one pass over the weights, however many tokens it
        yields."""
        return self.tokens_per_second / (self.drafting.tokens_per_step if self.drafting else 1)

    def step_bytes(self, of: Configuration) -> int:
        """What a plain step reads where this speed was timed. Checking guesses reads no less."""
        return of.sizes.weight_bytes + (self.drafting or of.sizes).kv_cache_bytes


@dataclass(frozen=True)
class Timing:
    """One row of the results: a measured speed."""

    configuration: Configuration
    tokens_per_second: float
    method: str  # LIVE, PAUSED or IN_TURNS
    storage_mode: str
    baseline: Timing | None = None  # what it took turns with
    ratio: Ratio | None = None
    experts: ExpertUse | None = None
    drafting: Drafting | None = None
    on_own_text: bool = False  # whether it wrote its text, as one that drafts always does
    outcome: str = ""  # what the ratio shows, such as FASTER


class Results:
    """Every answer and every speed so far, each under the configuration that gave it."""

    def __init__(self) -> None:
        self.cpu = machine().name
        self.timings: list[Timing] = []
        self.tried: dict[Hashable, Configuration] = {}  # in the order of their first use
        self._speeds: dict[Hashable, DecodingSpeed] = {}
        self._verdicts: dict[tuple[Hashable, Hashable], Verdict] = {}
        self._values: dict[Key, tuple[Configuration, Any]] = {}  # the newest last

    def get(
        self, question: Question[Value], configuration: Configuration, *arguments: Hashable
    ) -> Value | None:
        stored = self._values.get(question.key(configuration, *arguments))
        return stored[1] if stored else None

    def put(self, key: Key, configuration: Configuration, value: object) -> None:
        self._values.pop(key, None)
        self._values[key] = configuration, value

    def newest(self, question: Question[Value]) -> Iterator[tuple[Configuration, Value]]:
        """Every result of that question, the newest first."""
        return (kept for key, kept in reversed(self._values.items()) if key.question is question)

    def note_tried(self, configuration: Configuration) -> None:
        self.tried.setdefault(configuration.key(), configuration)

    def speed(self, configuration: Configuration) -> DecodingSpeed | None:
        """The latest speed, whether it was measured live or with drawing paused."""
        return self._speeds.get(configuration.key())

    def verdict(self, of: Configuration, opening: Configuration) -> Verdict | None:
        return self._verdicts.get((of.key(), opening.key()))

    def put_verdict(self, of: Configuration, opening: Configuration, verdict: Verdict) -> None:
        self._verdicts[of.key(), opening.key()] = verdict

    def forget_busy_verdicts(self) -> None:
        """Drop the verdicts of "too busy", so that those settings take turns again, when the
        computer may be quieter."""
        self._verdicts = {k: one for k, one in self._verdicts.items() if one.outcome != TOO_BUSY}

    def put_speed(
        self,
        configuration: Configuration,
        speed: DecodingSpeed,
        opening: Configuration | None = None,
    ) -> None:
        """Store a speed, and give it a row. The live run keeps one row for each configuration up to
        date. Other rows pile up. Once it has been set against the `opening`, the row holds the
        speeds of those turns."""
        self._speeds[configuration.key()] = speed
        timing = Timing(
            configuration,
            speed.tokens_per_second,
            speed.method,
            speed.storage_mode,
            experts=speed.experts,
            drafting=speed.drafting,
            on_own_text=bool(speed.drafting),
        )
        verdict = opening and self.verdict(configuration, opening)
        if opening and verdict and (turns := verdict.comparison):
            timing = replace(
                timing,
                tokens_per_second=turns.b_tokens_per_second,
                baseline=Timing(opening, turns.a_tokens_per_second, LIVE, ""),
                ratio=turns.ratio,
                outcome=verdict.outcome,
            )
        for index, other in enumerate(self.timings):
            if other.method == speed.method == LIVE and other.configuration.same_as(configuration):
                self.timings[index] = timing
                return
        self.timings.append(timing)
