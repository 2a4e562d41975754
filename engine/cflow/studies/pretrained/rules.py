"""How the measurements of these two claims become verdicts."""

from collections.abc import Sequence

from cflow.measure.estimate import Estimate, Ratio
from cflow.studies.scorecard import FAILS, HOLDS, INCONCLUSIVE, verdict, verdict_on_ratio

TOLERABLE_KL = 0.25  # in nats a token. It raises perplexity by roughly exp(0.25), or 28%


def verdict_on_repair(repaired: Estimate) -> str:
    """For the claim that a delay cannot be added afterwards."""
    return verdict(holds=repaired.low > TOLERABLE_KL, fails=repaired.high <= TOLERABLE_KL)


def verdict_on_race(gains: Sequence[Ratio], loss: Estimate) -> str:
    """For the claim that δe beats lookahead. `gains` are its speeds over lookahead's, one for each
    size of memory. It has to be faster at all of them, and to leave a model worth running."""
    speed = agreed([verdict_on_ratio(gain) for gain in gains])
    return verdict(
        holds=speed == HOLDS and loss.high <= TOLERABLE_KL,
        fails=speed == FAILS or loss.low > TOLERABLE_KL,
    )


def agreed(verdicts: Sequence[str]) -> str:
    return verdicts[0] if len(set(verdicts)) == 1 else INCONCLUSIVE
