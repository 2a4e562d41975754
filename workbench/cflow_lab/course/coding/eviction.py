"""Lesson 4's exercise: `policy(use)`, an eviction policy that has to beat LRU on a real routing."""

import dataclasses
from functools import cache

from cflow import CflowError
from cflow.analysis.expert_hits import ExpertHits
from cflow.studies.pretrained.recorded_routing import recorded_hits
from cflow_lab.course.coding.trial import Function, errors_as_hints, expect

_SHARE = 0.5  # of the experts, that the cache holds
_TARGET = 0.25  # how much of the way from LRU's hit rate to the optimum's a policy must go
_LAYER_STRIDE = 4  # a quarter of the layers make the trial quick, and unlike the lesson's chart


def try_policy(function: Function) -> None:
    usual, changing = _routings()
    theirs, lru, target = _hit_rates(function, usual, "Granite's routing")
    figures = f"Your policy hits {theirs:.1%}, LRU {lru:.1%}, and the target is {target:.1%}."
    if theirs < target:
        expect(
            theirs != lru,
            f"{figures} Yours is LRU, which also decides between equal scores. Let the score "
            "depend on the expert's earlier uses, which you can keep in `use.notes`.",
        )
        opposite = _hit_rates(lambda use: -function(use), usual, "Granite's routing")[0]
        expect(
            opposite < target,
            f"{figures} The lowest score is evicted, so give a high one to an expert that is worth "
            "keeping.",
        )
    expect(
        theirs >= target,
        f"{figures} One or two uses say little. Favour the experts that are chosen often.",
    )
    theirs, lru, target = _hit_rates(function, changing, "a change of topic")
    expect(
        theirs >= target,
        f"After a change of topic your policy hits {theirs:.1%}, LRU {lru:.1%}, and the target is "
        f"{target:.1%}. Old favourites stay for too long. A score changes only when its expert is "
        "used, so recent uses must give higher scores than old ones did.",
    )


def _hit_rates(function: Function, hits: ExpertHits, about: str) -> tuple[float, float, float]:
    """The student's hit rate, LRU's, and the target."""
    cache_bytes = _SHARE * hits.expert_bytes
    with errors_as_hints(function, about):
        try:
            theirs = hits.hit_rate(cache_bytes, policy=function)
        except CflowError as error:  # its cause knows the student's line
            raise error.__cause__ or error from None
    lru, optimal = (hits.hit_rate(cache_bytes, policy=name) for name in ("lru", "optimal"))
    return theirs, lru, lru + _TARGET * (optimal - lru)


@cache
def _routings() -> tuple[ExpertHits, ExpertHits]:
    """Some of Granite's layers, and the same with other favourites once the warm-up has ended."""
    whole = recorded_hits()
    banks = dict(list(whole.banks.items())[::_LAYER_STRIDE])
    usual = tuple({bank: routing[bank] for bank in banks} for routing in whole.routings)
    renumbered = tuple(
        {bank: [(expert + 1) % banks[bank] for expert in routing[bank]] for bank in banks}
        for routing in usual[whole.warm_up :]
    )
    return (
        dataclasses.replace(whole, banks=banks, routings=usual),
        dataclasses.replace(whole, banks=banks, routings=usual[: whole.warm_up] + renumbered),
    )
