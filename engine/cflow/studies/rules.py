"""The rules that several claims share for turning measurements into a verdict."""

from collections.abc import Sequence

from cflow.measure.estimate import Ratio
from cflow.measure.ratios import FASTER, change
from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE

_WORTHWHILE_GAIN = 1.05
TOLERABLE_KL = 0.25  # in nats a token. It raises perplexity by roughly exp(0.25), or 28%


def verdict(*, holds: bool, fails: bool) -> str:
    if holds:
        return HOLDS
    return FAILS if fails else INCONCLUSIVE


def verdict_on_ratio(gain: Ratio) -> str:
    """The verdict on "it is faster", which fails only if a worthwhile gain is ruled out."""
    return verdict(holds=change(gain) == FASTER, fails=gain.high < _WORTHWHILE_GAIN)


def verdict_on_threshold(gain: Ratio, least: float) -> str:
    """The verdict on "the gain is at least `least`". The whole interval must lie on one side."""
    return verdict(holds=gain.low >= least, fails=gain.high < least)


def agreed(verdicts: Sequence[str]) -> str:
    """The verdict that all the parts of a test share. If they differ, the test is inconclusive."""
    return verdicts[0] if len(set(verdicts)) == 1 else INCONCLUSIVE
