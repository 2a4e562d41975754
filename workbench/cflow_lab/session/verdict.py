"""The verdict on a move: whether some settings are faster than the opening ones.

The two take short turns, so that a busy moment falls on both. The interval is worked out only after
fixed numbers of blocks of turns, and those looks share a 1% chance of error between them. So
looking again cannot breed false alarms. The first look that decides is the last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cflow.measure.compare import Block, Comparison, comparison_of
from cflow.measure.estimate import Ratio
from cflow.measure.ratios import FASTER, NO_DIFFERENCE, SLOWER

if TYPE_CHECKING:
    from cflow.measure.timeline import Timeline


TOO_BUSY, UNPAIRED = "too busy to tell", "unpaired"
LOOKS = (5, 9, 15, 24, 40, 64)  # in blocks
CONFIDENCE = 0.99
# Two engines may hold their weights in faster or slower memory, which no number of turns averages
# away. So the whole interval of a change has to lie beyond this factor.
_LEAST_CHANGE = 1.03
_ALIKE = 1.1  # an interval within this factor of 1 shows that there is no change worth having
_PATIENCE_SECONDS = 15  # a look that comes later is the last, since large models have slow turns


@dataclass(frozen=True)
class Verdict:
    """How a comparison stands, in which a is the opening settings and b the others."""

    comparison: Comparison | None = None  # at the latest look
    outcome: str = ""  # FASTER, SLOWER, NO_DIFFERENCE, TOO_BUSY or UNPAIRED; "" while it is open
    blocks: tuple[Block, ...] = ()
    seconds: float = 0  # that the blocks took
    timelines: tuple[Timeline, Timeline] | None = None  # a token of each, from the same turns

    def after(self, block: Block, seconds: float) -> Verdict:
        """This verdict with one more block, which took that long."""
        longer = replace(self, blocks=(*self.blocks, block), seconds=self.seconds + seconds)
        if len(longer.blocks) not in LOOKS:
            return longer
        comparison = comparison_of(longer.blocks, 1 - (1 - CONFIDENCE) / len(LOOKS))
        is_last = len(longer.blocks) == LOOKS[-1] or longer.seconds > _PATIENCE_SECONDS
        outcome = _outcome(comparison.ratio) or (TOO_BUSY if is_last else "")
        return replace(longer, comparison=comparison, outcome=outcome)

    @property
    def is_under_strain(self) -> bool:
        """Whether it is still open after the looks that a quiet computer needs."""
        return not self.outcome and len(self.blocks) >= LOOKS[2]


def verdict_on(blocks: Sequence[Block]) -> Verdict:
    """The verdict on turns that are all over, and so need only one look."""
    comparison = comparison_of(blocks, CONFIDENCE)
    return Verdict(comparison, _outcome(comparison.ratio) or TOO_BUSY, tuple(blocks))


def unpaired_ratio(speed: float, opening_speed: float) -> Ratio:
    """The ratio of speeds that were timed at different moments. Nothing bounds the drift between
    them."""
    return Ratio(speed / opening_speed, 0, math.inf)


def unpaired(opening_speed: float, speed: float) -> Verdict:
    return Verdict(Comparison(opening_speed, speed, unpaired_ratio(speed, opening_speed)), UNPAIRED)


def _outcome(ratio: Ratio) -> str:
    if ratio.low > _LEAST_CHANGE:
        return FASTER
    if ratio.high < 1 / _LEAST_CHANGE:
        return SLOWER
    return NO_DIFFERENCE if ratio.low > 1 / _ALIKE and ratio.high < _ALIKE else ""
