"""An axis: the range that it covers, its ticks, and the pixel at which a value lands."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Tick = tuple[float, str]
_MARGIN = 0.06  # of the values' range, left free at each end


@dataclass(frozen=True)
class Axis:
    title: str  # with its unit
    log: bool = False
    zero: bool = False  # whether a linear axis must include 0
    span: tuple[float, float] | None = None  # by default it fits the values
    ticks: Sequence[Tick] | None = None  # by default they are round numbers

    def can_show(self, value: float) -> bool:
        return math.isfinite(value) and (value > 0 or not self.log)

    def range_for(self, values: Iterable[float]) -> tuple[float, float]:
        if self.span and self.span[0] < self.span[1] and all(map(self.can_show, self.span)):
            return self.span
        shown = [value for value in (*values, *(self.span or ())) if self.can_show(value)]
        if not shown:
            return (1, 10) if self.log else (0, 1)
        low, high = min(shown), max(shown)
        if self.log:
            factor = (high / low) ** _MARGIN if high > 1.001 * low else 2
            return low / factor, high * factor
        if self.zero:
            low, high = min(low, 0), max(high, 0)
        differ = not math.isclose(low, high, rel_tol=1e-6)
        margin = _MARGIN * (high - low) if differ else abs(high) / 10 or 1
        return (0 if self.zero and low == 0 else low - margin), high + margin


@dataclass(frozen=True)
class Scale:
    """An axis that is laid out: `low` lands on the pixel `start`, and `high` on `end`."""

    axis: Axis
    low: float
    high: float
    start: float
    end: float

    def pixel(self, value: float) -> float:
        if self.axis.log:
            share = math.log(value / self.low) / math.log(self.high / self.low)
        else:
            share = (value - self.low) / (self.high - self.low)
        return self.start + share * (self.end - self.start)

    def covers(self, value: float) -> bool:
        slack = 1e-9 * (self.low if self.axis.log else self.high - self.low)
        return self.low - slack <= value <= self.high + slack

    def ticks(self, spacing: float) -> list[Tick]:
        """The axis's own ticks, or round numbers that are about `spacing` pixels apart."""
        if self.axis.ticks is not None:
            return sorted(tick for tick in self.axis.ticks if self.covers(tick[0]))
        most = max(abs(self.end - self.start) / spacing, 2)
        if self.axis.log and self.high > 6 * self.low:
            values = self._powers_of_ten(most)
        else:
            values = self._even_steps(most)
        return [(value, _tick_text(value, values[-1])) for value in values]

    def _even_steps(self, most: float) -> list[float]:
        """Multiples of 1, 2 or 5 times a power of ten. There are always at least two."""
        least_step = (self.high - self.low) / most
        power = 10.0 ** math.floor(math.log10(least_step))
        steps = [power * digit for digit in (0.2, 0.5, 1, 2, 5, 10)]
        values: list[float] = []
        for step in steps:
            counts = range(math.floor(self.low / step), math.ceil(self.high / step) + 1)
            multiples = [count * step for count in counts if self.covers(count * step)]
            if len(multiples) >= 2:
                values = multiples
            if step >= least_step:
                break
        return values

    def _powers_of_ten(self, most: float) -> list[float]:
        """With twice and five times each power, if there is room for them."""
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        tens = [10.0**power for power in powers if self.covers(10.0**power)]
        finer = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
        finer = list(filter(self.covers, finer))
        if len(tens) < 2 or len(finer) <= most:
            return finer
        return tens[:: math.ceil(len(tens) / (most + 1))]


def _tick_text(value: float, largest: float) -> str:
    for unit, suffix, used_from in ((1e9, "G", 1e9), (1e6, "M", 1e6), (1e3, "k", 1e4)):
        if largest >= used_from and abs(value) >= unit:
            return f"{value / unit:.9g} {suffix}"
    return f"{value:,.9g}"
