"""How often an expert cache hits, against how many of the experts it holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cflow
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import GREY, RED, colour
from cflow_lab.session import questions
from cflow_lab.session.jobs import Job
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.analysis.expert_hits import CachePoint, ExpertHits


_EXAMPLE_SHARE = 0.5  # the cache that the title speaks of while there is none
_TICKS = [(percent, f"{percent}%") for percent in range(0, 101, 25)]
_REPLAYED_TOKENS = 256
NO_EXPERTS = Answer("This model has no experts, so every token reads the same weights")


def routing_source(subject: Subject) -> str:
    """Whose routers are followed, in words."""
    return subject.writer.label if subject.writer else f"weights that are {subject.model.origin}"


@question("Following the routers through a text", depends_on=questions.LOGIT_SETTINGS)
def _hits(subject: Subject, job: Job) -> tuple[ExpertHits, list[CachePoint]]:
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
    return hits, hits.curve()


class ExpertCacheView(View):
    def _answer(self) -> Answer:
        subject = self._subject
        if not subject.graph.has_experts:
            return NO_EXPERTS
        if not subject.writer:
            return Answer(
                "This model cannot read real text, so its routing says nothing of a cache"
            )
        hits, curve = self._session.ask(_hits)
        current = None
        if cache_bytes := subject.configuration.expert_cache_bytes:
            # By its share, since a stand-in's experts are smaller than those that are timed.
            experts = sum(hits.banks.values())
            share = experts * cache_bytes // subject.layout.bank_bytes / experts
            known = (point for point in curve if point.share == share)
            current = next(known, None) or hits.curve([share])[0]
        return expert_cache_answer(curve, current, hits.counted_tokens, routing_source(subject))


def expert_cache_answer(
    curve: Sequence[CachePoint], current: CachePoint | None, tokens: int, source: str
) -> Answer:
    """The hit rate against the cache's size. `current` is the cache in the settings, if there is
    one. `tokens` were counted."""
    named = current or min(curve, key=lambda point: abs(point.share - _EXAMPLE_SHARE))
    cache, hits = ("This cache", "hits") if current else ("A cache", "would hit")
    series = [
        Series("if routers chose at random", [(0, 0), (100, 100)], GREY, "dashed"),
        _series("the real routing", curve, colour("experts"), "line+dots"),
    ]
    if current:
        series.append(_series("this cache", [current], RED, "ring"))
    # The axes reach a little past their ticks, so that no dot sits on a label.
    across = Axis("size of the cache, as a share of all the experts", span=(-2, 102), ticks=_TICKS)
    up = Axis("hit rate", span=(-4, 104), ticks=_TICKS)
    return Answer(
        f"{cache} of {named.share:.0%} of the experts {hits} {named.hit_rate:.0%} of the time, "
        f"against {named.share:.0%} by chance",
        f"Simulated on the routing of {tokens:,} tokens in {source}.",
        [chart(series, across, up, height=270)],
        "A hit is a chosen expert that is already in RAM, and so is not read from the disk. The "
        "model read a bundled text, and its routers' choices were replayed through the engine's "
        "own cache policy at each size. The first half of the text only fills the cache, and is "
        "not counted. If routers chose at random, no policy could hit more often than the share "
        "of the experts that it holds. Lookahead's guesses are not part of the replay.",
        [
            {
                "cache_bytes": point.cache_bytes,
                "share_of_experts": point.share,
                "hit_rate": point.hit_rate,
                "uniform_hit_rate": point.share,
                "is_current": point == current,
            }
            for point in sorted({*curve, named})
        ],
    )


def _series(name: str, points: Sequence[CachePoint], tint: str, style: str) -> Series:
    return Series(
        name,
        [(100 * point.share, 100 * point.hit_rate) for point in points],
        tint,
        style,
        labels=[f"{point.hit_rate:.0%}" for point in points] if style == "ring" else (),
        hovers=[f"A cache of {p.share:.0%} of the experts hits {p.hit_rate:.1%}" for p in points],
    )
