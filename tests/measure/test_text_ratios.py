"""Ratios of perplexities, and their intervals over the text."""

import math

import numpy as np
import pytest

import cflow
from cflow.measure.text_ratios import (
    DocumentLoss,
    document_losses,
    overall_perplexity,
    perplexity_ratio,
)
from cflow.studies.against_standard import against_standard
from cflow.studies.recorded import recorded
from cflow.text.corpus import documents_of


def test_a_documents_windows_are_added_up(shipped):
    documents = [*documents_of("stories")[:2], "", "Tom ran."]
    losses = document_losses(shipped, documents, context=50)
    alone = [cflow.perplexity(shipped, [one], context=50) for one in documents if one]
    assert [loss.tokens for loss in losses] == [one.tokens for one in alone]
    assert [overall_perplexity([loss]) for loss in losses] == pytest.approx(
        [one.perplexity for one in alone]
    )
    cut = document_losses(shipped, documents, context=50, max_tokens=losses[0].tokens + 60)
    assert [loss.tokens for loss in cut] == [losses[0].tokens, 60]


def test_the_interval_holds_the_true_ratio_19_times_in_20():
    """Documents differ much in length and in difficulty, and the true ratio is e ** 0.02."""
    rng = np.random.default_rng(0)
    hits = 0
    for _ in range(1000):
        tokens = rng.integers(50, 400, 24)
        nats = tokens * rng.normal(2.5, 0.4, 24)
        extra = tokens * rng.normal(0.02, 0.06, 24)
        above, below = (list(map(DocumentLoss, n, tokens)) for n in (nats + extra, nats))
        ratio = perplexity_ratio(above, below)
        hits += ratio.low < math.exp(0.02) < ratio.high
    assert 925 < hits < 970


def test_losses_that_cannot_be_paired_are_refused():
    short, long = DocumentLoss(20.0, 10), DocumentLoss(40.0, 20)
    with pytest.raises(cflow.CflowError, match="different tokens"):
        perplexity_ratio([short, long], [long, short])
    with pytest.raises(cflow.CflowError, match="two documents"):
        perplexity_ratio([short], [short])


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
