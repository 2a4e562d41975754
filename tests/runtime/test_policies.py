"""Eviction policies in the engine and in a replay, against plain transcriptions and brute force."""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
import pytest

import cflow
from cflow.analysis.expert_hits import ExpertHits
from cflow.measure.routing import choices
from cflow.runtime.disk.expert_cache import ExpertCache, frame_bytes
from equations import decoded_logits

IDS = np.random.default_rng(0).integers(2048, size=24).tolist()


def second_latest(use):
    score = use.notes.get("latest", 0)
    use.notes["latest"] = use.time
    return score


# What each policy thinks an expert is worth, given the times of its uses.
WORTH = {
    "lru": lambda times, now: times[-1],
    "lrfu": lambda times, now: sum(0.5 ** ((now - then) / 32) for then in times),
    second_latest: lambda times, now: [0, *times][-2],
}


def random_hits(seed, tokens, experts, top_ks, warm_up):
    """A routing with favourites, in which an expert takes one byte."""
    rng = np.random.default_rng(seed)
    banks = {f"experts.{layer}": k for layer, k in enumerate(top_ks)}
    chances = rng.dirichlet(np.full(experts, 2.0))
    routings = tuple(
        {bank: rng.choice(experts, k, False, chances).tolist() for bank, k in banks.items()}
        for _ in range(tokens)
    )
    sizes = dict.fromkeys(banks, experts)
    return ExpertHits(model="m", routings=routings, banks=sizes, frame_bytes=1, warm_up=warm_up)


def requests_of(hits):
    for now, routing in enumerate(hits.routings, 1):
        for bank, experts in routing.items():
            yield now, [(bank, expert) for expert in experts]


def plain_hit_rate(hits, frames, worth):
    cached, times, found = [], defaultdict(list), []  # the least recently used comes first
    for now, request in requests_of(hits):
        held = [key for key in request if key in cached]
        others = [key for key in cached if key not in request]
        for key in request:
            times[key].append(now)
            found += [key in cached] * (now > hits.warm_up)
            if key not in cached and len(held) < frames:
                if len(held) + len(others) == frames:
                    others.remove(min(others, key=lambda other: worth(times[other], now)))
                held.append(key)
        cached = others + [key for key in request if key in held]
    return sum(found) / len(found)


def best_hit_rate(hits, frames):
    """The best of all the ways to choose what is evicted."""
    requests = list(requests_of(hits))

    @cache
    def most_hits(place, cached):
        if place == len(requests):
            return 0
        now, request = requests[place]
        found = [key for key in request if key in cached]
        held = (found + [key for key in request if key not in cached])[:frames]
        others = cached - set(request)
        ways = combinations(others, min(len(others), frames - len(held)))
        later = max(most_hits(place + 1, frozenset((*held, *kept))) for kept in ways)
        return len(found) * (now > hits.warm_up) + later

    return most_hits(0, frozenset()) / sum(len(r) for now, r in requests if now > hits.warm_up)


@pytest.mark.parametrize("policy", WORTH)
@pytest.mark.parametrize("top_ks", [[1], [2, 2, 2], [4, 1, 2]])
def test_a_replay_hits_as_the_plain_transcription_does(policy, top_ks):
    hits = random_hits(0, 90, 8, top_ks, warm_up=10)
    for point in hits.curve(policy=policy):
        expected = plain_hit_rate(hits, point.cache_bytes, WORTH[policy])
        assert point.hit_rate == hits.hit_rate(point.cache_bytes, policy=policy) == expected


@pytest.mark.parametrize("top_ks", [[1], [2, 2], [3, 1], [1, 2]])
@pytest.mark.parametrize("warm_up", [0, 4])
def test_the_optimum_is_the_best_of_all_the_ways_to_evict(top_ks, warm_up):
    for seed in range(8):
        hits = random_hits(seed, 9, 4, top_ks, warm_up)
        for frames in range(7):
            best, optimal = best_hit_rate(hits, frames), hits.hit_rate(frames, policy="optimal")
            is_exact = frames >= max(top_ks) or len(set(top_ks)) == 1
            assert optimal == best if is_exact else optimal >= best


def test_the_cache_evicts_the_lowest_score_that_is_not_held():
    rng, scores, holds = np.random.default_rng(0), {}, defaultdict(list)
    cache = ExpertCache(6, lambda use: scores[use.bank, use.expert])
    for _ in range(5000):
        key, holder = ("bank", int(rng.integers(14))), int(rng.integers(5))
        scores[key], before = rng.random(), dict(cache.frame_of)
        held = {frame for frames in holds.values() for frame in frames}
        if (frame := cache.use(key)) is None:
            empty = set(range(6)) - set(before.values()) - held
            loose = sorted((k for k in before if before[k] not in held), key=scores.get)
            frame = cache.admit(key)
            assert frame in (empty or [before[loose[0]] if loose else None])
            others = {k: f for k, f in before.items() if f != frame}
            assert cache.frame_of == (before if frame is None else others | {key: frame})
        if frame is not None and rng.random() < 0.7:
            cache.hold(holder, frame)
            holds[holder].append(frame)
        if rng.random() < 0.3:
            cache.release(holder)
            holds.pop(holder, None)
        if rng.random() < 0.05:
            cache.evict(key)
    assert len(cache._heap) <= 5 * 6


@pytest.fixture(scope="module")
def model():
    return cflow.load("standard")


@pytest.fixture(scope="module")
def in_ram(model):
    with cflow.Engine(model) as engine:
        return engine.logits(IDS)


def with_policy(model, policy, frames=20, **options):
    size_bytes = frames * frame_bytes(model.layout())
    return cflow.Engine(
        model, storage="disk", expert_cache_bytes=size_bytes, expert_cache_policy=policy, **options
    )


def test_an_engine_hits_as_the_plain_transcription_does(model):
    rates = set()
    for policy, worth in WORTH.items():
        with with_policy(model, policy) as engine:
            hits = ExpertHits.of(model, choices(engine, IDS), warm_up=0)
            assert engine.expert_counts.hit_rate == plain_hit_rate(hits, 20, worth)
            rates.add(engine.expert_counts.hit_rate)
    assert len(rates) == len(WORTH)


@pytest.mark.parametrize(
    "policy",
    [lambda use: -use.time, lambda use: math.inf, lambda use: np.int64(use.expert) > 3],
    ids=["the latest", "none", "by number"],
)
def test_no_policy_changes_a_logit(model, in_ram, policy):
    with with_policy(model, policy, frames=7, lookahead=1) as engine:
        np.testing.assert_array_equal(decoded_logits(engine, IDS), in_ram)
        np.testing.assert_array_equal(engine.logits(IDS), in_ram)


def test_a_policy_may_be_an_object_that_cannot_be_hashed(model, in_ram):
    @dataclass
    class Counting:
        uses: int = 0

        def __call__(self, use):
            self.uses += use.tokens
            return use.time

    with with_policy(model, policy := Counting()) as engine:
        np.testing.assert_array_equal(engine.logits(IDS), in_ram)
    assert policy.uses == len(IDS) * 6 * 2


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (sys.exit, "raised SystemExit"),
        (interrupt, "raised KeyboardInterrupt"),
        (lambda: 10**400, "raised OverflowError"),
        (lambda: None, "returned None"),
        (lambda: "3", "returned '3'"),
        (lambda: (1, 2), r"returned \(1, 2\)"),
        (lambda: math.nan, "returned nan"),
    ],
)
def test_a_policy_that_fails_is_an_error_after_which_the_engine_goes_on(
    model, in_ram, fault, words
):
    faults = [fault]

    def flaky(use):
        return faults.pop()() if faults and (use.time, use.bank) == (5, "experts.3") else use.time

    message = rf"The eviction policy flaky {words}.* of experts\.3, at time 5\."
    with with_policy(model, flaky, lookahead=1, threads=2) as engine:
        with pytest.raises(cflow.CflowError, match=message):
            decoded_logits(engine, IDS)
        np.testing.assert_array_equal(decoded_logits(engine, IDS), in_ram)
    faults.append(fault)
    in_a_replay = pytest.raises(cflow.CflowError, match=message)
    with pytest.raises(KeyboardInterrupt) if fault is interrupt else in_a_replay:
        random_hits(0, 9, 4, [1] * 4, 0).hit_rate(3, policy=flaky)


def test_a_replay_asks_a_policy_once_for_each_use_however_many_sizes_it_tries():
    uses = []
    hits = random_hits(0, 9, 4, [2, 1], 0)
    hits.curve(policy=lambda use: uses.append(use[:4]) or 0)
    assert uses == [(*key, now, 1) for now, request in requests_of(hits) for key in request]


def test_the_engine_refuses_the_optimum_and_both_refuse_other_names(model):
    with pytest.raises(cflow.CflowError, match="cannot know what later tokens will choose"):
        with_policy(model, "optimal")
    with pytest.raises(cflow.CflowError, match="must be one of 'lrfu', 'lru', not 'fifo'"):
        with_policy(model, "fifo")
    with pytest.raises(cflow.CflowError, match="one of 'lrfu', 'lru', 'optimal', not None"):
        random_hits(0, 9, 4, [1], 0).curve(policy=None)
