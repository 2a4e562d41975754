"""How often an expert cache hits, against how many of the experts it holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cflow
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import BLUE, GREY, ORANGE, PLUM, RED, colour
from cflow_lab.session import questions
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.analysis.expert_hits import CachePoint, ExpertHits
    from cflow.runtime.disk.policies import Policy


Curves = dict[str, list["CachePoint"]]  # by the column of the view's data that each fills
# For each policy: its name in the legend, its colour and its line.
_LOOKS = {
    "optimal_hit_rate": ("the optimum, a bound", PLUM, "dotted"),
    "hit_rate": ("the engine's policy", colour("experts"), "line"),
    "lru_hit_rate": ("LRU", ORANGE, "line"),
    "your_hit_rate": ("your policy", BLUE, "dots"),  # which hide no line
}
_SHARES = [n / 32 for n in range(33)]  # close enough to show that LRU rises in steps
_EXAMPLE_SHARE = 0.5  # the cache that the title speaks of while there is none
_TICKS = [(percent, f"{percent}%") for percent in range(0, 101, 25)]
_REPLAYED_TOKENS = 256
NO_EXPERTS = Answer("This model has no experts, so every token reads the same weights")


def routing_source(subject: Subject) -> str:
    """Whose routers are followed, in words."""
    return subject.writer.label if subject.writer else f"weights that are {subject.model.origin}"


def curves_of(hits: ExpertHits, policy: Policy | None, shares: Sequence[float] = _SHARES) -> Curves:
    """The curves of the built-in policies, and of the user's `policy` unless that is None."""
    curves = {
        "optimal_hit_rate": hits.curve(shares, policy="optimal"),
        "hit_rate": hits.curve(shares),
        "lru_hit_rate": hits.curve(shares, policy="lru"),
    }
    if policy is not None:
        curves["your_hit_rate"] = hits.curve(shares, policy=policy)
    return curves


@question("Following the routers through a text", depends_on=questions.LOGIT_SETTINGS)
def _hits(subject: Subject, job: Job, policy: Policy | None) -> tuple[ExpertHits, Curves]:
    """The routers' choices on a text, and the hit rate of each size of cache. The shipped models
    know only stories."""
    assert subject.writer
    hits = cflow.expert_hits(
        subject.writer.model,
        "stories" if subject.writer.checkpoint else "mixed",
        max_tokens=_REPLAYED_TOKENS,
        context=_REPLAYED_TOKENS // 2,
        progress=job,
        **questions.writer_options(subject),
    )
    return hits, curves_of(hits, policy)


class ExpertCacheView(View):
    policy: Policy | None = None  # the user's own, to be drawn beside the built-in ones

    def _answer(self) -> Answer:
        subject = self._subject
        if not subject.graph.has_experts:
            return NO_EXPERTS
        if not subject.writer:
            return Answer(
                "This model cannot read real text, so its routing says nothing of a cache"
            )
        hits, curves = self._session.ask(_hits, self.policy)
        current = None
        if cache_bytes := subject.configuration.expert_cache_bytes:
            # By its share, since a stand-in's experts are smaller than those that are timed.
            experts = sum(hits.banks.values())
            share = experts * cache_bytes // subject.layout.bank_bytes / experts
            current = curves_of(hits, self.policy, shares=[share])
        return expert_cache_answer(curves, current, hits.counted_tokens, routing_source(subject))


def expert_cache_answer(curves: Curves, current: Curves | None, tokens: int, source: str) -> Answer:
    """The hit rate against the cache's size. `current` has one point of each curve, for the cache
    in the settings, if there is one. `tokens` were counted."""
    rows = _rows(curves) | _rows(current or {})
    example = min(rows, key=lambda share: abs(share - _EXAMPLE_SHARE))
    share = current["hit_rate"][0].share if current else example
    series = [Series("by chance", [(0, 0), (100, 100)], GREY, "dashed")]
    series += [_series(points, *_LOOKS[column]) for column, points in curves.items()]
    if current:
        series.append(_series(current["hit_rate"], "this cache", RED, "ring"))
    # The axes reach a little past their ticks, so that no dot sits on a label.
    across = Axis("size of the cache, as a share of all the experts", span=(-2, 102), ticks=_TICKS)
    up = Axis("hit rate", span=(-4, 104), ticks=_TICKS)
    return Answer(
        _title(rows[share], is_current=bool(current)),
        f"Simulated on the routing of {tokens:,} tokens in {source}.",
        [chart(series, across, up, height=270)],
        "A hit is a chosen expert that is already in RAM, and so is not read from the disk. The "
        "model read a bundled text, and its routers' choices were replayed through each eviction "
        "policy at each size. The first half of the text only fills the cache, and is not counted. "
        "The engine evicts the expert that has lately been chosen least often, and LRU the one "
        "that was chosen least recently. The optimum evicts the one that will be needed last, "
        "which no engine can know. If routers chose at random, a cache could expect to hit only "
        "the share of the experts that it holds. Lookahead's guesses are not part of the replay.",
        [rows[size] | {"is_current": bool(current) and size == share} for size in sorted(rows)],
    )


def _title(row: dict[str, float], *, is_current: bool) -> str:
    share, ours, best = row["share_of_experts"], row["hit_rate"], row["optimal_hit_rate"]
    if "your_hit_rate" in row:
        return (
            f"With {share:.0%} of the experts cached, your policy hits {row['your_hit_rate']:.1%}, "
            f"the engine's {ours:.1%} and the optimum {best:.1%}"
        )
    cache, hits = ("This cache", "hits") if is_current else ("A cache", "would hit")
    return (
        f"{cache} of {share:.0%} of the experts {hits} {ours:.0%} of the time, against "
        f"{best:.0%} at best"
    )


def _rows(curves: Curves) -> dict[float, dict[str, float]]:
    """The view's data for each share of the experts."""
    rows: dict[float, dict[str, float]] = {}
    for column, points in curves.items():
        for size_bytes, share, hit_rate in points:
            row = {"cache_bytes": size_bytes, "share_of_experts": share, "uniform_hit_rate": share}
            rows.setdefault(share, row)[column] = hit_rate
    return rows


def _series(points: Sequence[CachePoint], name: str, tint: str, style: str) -> Series:
    return Series(
        name,
        [(100 * point.share, 100 * point.hit_rate) for point in points],
        tint,
        style,
        labels=[f"{point.hit_rate:.0%}" for point in points] if style == "ring" else (),
        hovers=[f"{name}: {p.hit_rate:.1%} with {p.share:.0%} of the experts" for p in points],
    )
