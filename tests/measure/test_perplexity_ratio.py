"""Ratios of perplexities, and their intervals over the text."""

import math

import numpy as np
import pytest

import cflow
from cflow.measure.perplexity import Perplexity, ScoredDocument
from cflow.studies.checkpoint_quality import against_standard
from cflow.studies.recorded import recorded
from cflow.text.corpus import documents_of


def scored(documents):
    """A result with these losses for the tokens of each document."""
    return Perplexity.of([ScoredDocument([0] * len(one), one) for one in documents], 1, "trained")


def test_a_documents_windows_are_added_up(shipped):
    documents = [*documents_of("stories")[:2], "", "Tom ran."]
    losses = [one.losses for one in cflow.perplexity(shipped, documents, context=50).documents]
    alone = [cflow.perplexity(shipped, [one], context=50) for one in documents if one]
    assert list(map(len, losses)) == [one.tokens for one in alone]
    assert [math.exp(np.mean(one)) for one in losses] == pytest.approx(
        [one.perplexity for one in alone]
    )
    cut = cflow.perplexity(shipped, documents, context=50, max_tokens=len(losses[0]) + 60)
    assert [len(one.losses) for one in cut.documents] == [len(losses[0]), 60]


def test_the_interval_holds_the_true_ratio_19_times_in_20():
    """Documents differ much in length and in difficulty, and the true ratio is e ** 0.02."""
    rng = np.random.default_rng(0)
    hits = 0
    for _ in range(1000):
        tokens = rng.integers(50, 400, 24)
        loss, extra = rng.normal(2.5, 0.4, 24), rng.normal(0.02, 0.06, 24)
        above, below = (
            scored([[mean] * count for mean, count in zip(means, tokens, strict=True)])
            for means in (loss + extra, loss)
        )
        ratio = above.over(below)
        hits += ratio.low < math.exp(0.02) < ratio.high
    assert 925 < hits < 970


@pytest.mark.parametrize("lengths", [[128], [165, 5]])
def test_so_does_the_interval_of_one_or_two_documents(lengths):
    """Each token's extra loss is shared with its three neighbours."""
    rng = np.random.default_rng(0)
    below, hits = scored([np.full(count, 3.0) for count in lengths]), 0
    for _ in range(1000):
        noise = [np.convolve(rng.normal(0, 0.2, n + 3), np.ones(4), "valid") for n in lengths]
        ratio = scored([3.02 + one for one in noise]).over(below)
        hits += ratio.low < math.exp(0.02) < ratio.high
    assert 925 < hits < 970


def test_one_token_gives_a_ratio_but_no_bound():
    ratio = scored([[3.0]]).over(scored([[2.0]]))
    assert (ratio.value, ratio.low, ratio.high) == (pytest.approx(math.e), 0, math.inf)


def test_losses_that_cannot_be_paired_are_refused(shipped):
    short, long = [2.0] * 10, [2.0] * 20
    with pytest.raises(cflow.CflowError, match="different tokens"):
        scored([short, long]).over(scored([long, short]))
    one, other = (
        cflow.perplexity(shipped, [story], max_tokens=20) for story in documents_of("stories")[:2]
    )
    with pytest.raises(cflow.CflowError, match="different tokens"):
        one.over(other)  # though there are as many
    with pytest.raises(cflow.CflowError, match="not float"):
        one.over(other.perplexity)


def test_the_recorded_intervals_are_those_of_the_shipped_checkpoints():
    study, name = recorded("quality"), "arch2_4_combined"
    again = against_standard({one: cflow.load(one) for one in ("standard", name)}, "stories")
    stories, held_out = (study["against_standard"][text] for text in ("stories", "held_out"))
    assert again["ratios"][name] == pytest.approx(stories["ratios"][name], abs=0.003)
    scores = {row["name"]: row["shipped"]["perplexity"] for row in study["checkpoints"]}
    standard = scores.pop("standard")
    assert {one: ratio["value"] for one, ratio in held_out["ratios"].items()} == pytest.approx(
        {one: score / standard for one, score in scores.items()}, abs=0.002
    )
