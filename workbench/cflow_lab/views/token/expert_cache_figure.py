"""How often an expert cache hits, against how many of the experts it holds."""

from collections.abc import Sequence

from cflow.analysis.expert_hits import CachePoint
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Series, chart
from cflow_lab.drawing.colours import GREY, RED, colour

_EXAMPLE_SHARE = 0.5  # the cache that the title speaks of while there is none
_TICKS = [(percent, f"{percent}%") for percent in range(0, 101, 25)]


def expert_cache_answer(
    curve: Sequence[CachePoint], current: CachePoint | None, tokens: int, source: str
) -> Answer:
    """`current` is the cache in the settings, if there is one. `tokens` were counted."""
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
