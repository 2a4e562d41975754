"""The search for the front of speed against quality, with few passes over the text.

The formats take their turns from the smallest, and each is converted once. Within a format, a
greedy climb turns the knobs one notch at a time. It takes the notch that gains the most predicted
speed for its KL, for as long as the limit allows.

Small changes add up: the KL of several is about the sum of theirs. So each notch is scored only
once, and alone. Only the finalists are then scored as they are, on held-out text, and timed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cflow.analysis.expert_hits import ExpertHits, bank_sizes
from cflow.errors import CflowError
from cflow.studies.recommending.formats import Keywords, Placed
from cflow.studies.recommending.trials import HELD_OUT, SEARCH, Trials

Notches = dict[str, int]  # how far each knob is turned
Row = dict[str, Any]
_KNOBS = ("cache_bias", "top_k", "expert_delay", "dense_delay")
_BIASES = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.6)
_LOOKAHEADS = (0, 1)  # in layers. Earlier guesses are wrong more often
_LEAST_GAIN = 1.02  # in predicted speed, for which a notch is worth a pass over the text
_APART = 1.1  # finalists of one format differ by this factor in predicted speed
_LEAST_KL = 1e-4  # a notch counts as at least this, since noise can make its cost negative


class Guess(NamedTuple):
    """A point on a climb, with its estimated KL and its predicted speed."""

    notches: Notches
    kl: float
    tokens_per_second: float


class Probe(NamedTuple):
    """What one knob does alone: the KL that it adds, and the routing if there are experts."""

    kl: float
    hits: ExpertHits | None


class Search:
    """One search. `rows` are its finalists that met the limit, and `missed` the KL of each setting
    that did not."""

    def __init__(self, trials: Trials, max_kl: float) -> None:
        self.trials, self.max_kl = trials, max_kl
        self.rows: list[Row] = []
        self.missed: list[tuple[float, Keywords]] = []
        self.probes: dict[tuple[str, int], Probe] = {}
        self._accepted: list[Guess] = []

    def try_format(self, rounding: Keywords, placed: Placed) -> None:
        climb = _Climb(self, rounding, placed)
        if climb.kl > self.max_kl:
            self.missed.append((climb.kl, rounding))
            return
        passed = []
        for guess in self._finalists(climb.path()):
            load_options = rounding | climb.knobs(guess.notches)
            model = self.trials.stored.replace(**load_options)
            lookahead = climb.placed.footprint.options.lookahead
            own = placed.budget.place(model, lookahead=lookahead)  # a delay needs more buffers
            if own.fits:
                quality = self.trials.score(load_options, HELD_OUT)
                if quality["kl"] <= self.max_kl:
                    passed.append((load_options, own, quality))
                    self._accepted.append(guess)
                else:
                    self.missed.append((quality["kl"], load_options))
        for load_options, own, quality in passed:  # last, since it frees what scoring holds in RAM
            row = self.trials.time(load_options, own.exact_options) | quality
            self.rows.append(row | columns_of(load_options, own))

    def _finalists(self, path: list[Guess]) -> list[Guess]:
        """The climb's start, its end and a point below that, unless an earlier finalist beats
        them. The end is near the limit, and may well pass it on the held-out text."""
        start, *others = path
        chosen: list[Guess] = []
        for guess in reversed(others):
            if not chosen or _APART * guess.tokens_per_second < chosen[-1].tokens_per_second:
                chosen.append(guess)
        return [
            guess
            for guess in (*chosen[:2], start)
            if not any(
                other.kl <= guess.kl and other.tokens_per_second >= guess.tokens_per_second
                for other in self._accepted
            )
        ]


@dataclass
class _Climb:
    """The greedy climb within one format."""

    search: Search
    rounding: Keywords
    placed: Placed

    def __post_init__(self) -> None:
        self.model = self.search.trials.stored.replace(**self.rounding)
        self.kl, self.hits = self._score({})
        if self.placed.on_disk:
            every = [self.placed.budget.place(self.model, lookahead=n) for n in _LOOKAHEADS]
            fitting = (placed for placed in every if placed.fits)
            self.placed = max(fitting, key=lambda placed: _speed(placed, self.hits, {}))
        self.frames = self.placed.footprint.frames if self.placed.on_disk else 0

    def path(self) -> list[Guess]:
        path = [Guess({}, self.kl, self._speed({}))]

        def gain_for_kl(guess: Guess) -> float:
            gain = math.log(guess.tokens_per_second / path[-1].tokens_per_second)
            return gain / max(guess.kl - path[-1].kl, _LEAST_KL)

        while steps := list(self._steps_from(path[-1])):
            path.append(max(steps, key=gain_for_kl))
        return path

    def knobs(self, notches: Notches) -> Keywords:
        """The keywords of `load`. A notch of top-k drops the weakest expert, and one of the expert
        delay makes the weakest that is on time late."""
        spec, knobs = self.model.spec, {}
        if notch := notches.get("cache_bias"):
            each_layer = max(self.frames // len(bank_sizes(spec.graph)), 1)
            knobs |= {"cache_bias": _BIASES[notch - 1], "cached_experts": each_layer}
        if notch := notches.get("top_k"):
            knobs["top_k"] = spec.top_k - notch
        if notch := notches.get("expert_delay"):
            knobs |= {"expert_delay": 1, "on_time_experts": knobs.get("top_k", spec.top_k) - notch}
        if notch := notches.get("dense_delay"):
            knobs["dense_delay"] = notch
        return knobs

    def _last_notch(self, knob: str) -> int:
        """How far a knob can be turned. One that the model has set already is left alone."""
        spec = self.model.spec
        if knob not in spec.graph.knobs or (knob != "top_k" and getattr(spec, knob)):
            return 0
        if knob in ("top_k", "expert_delay"):
            return spec.top_k - (knob == "top_k") if isinstance(spec.top_k, int) else 0
        return len(_BIASES) * bool(self.frames) if knob == "cache_bias" else 1

    def _steps_from(self, now: Guess) -> Iterator[Guess]:
        """The points one notch further that are faster, and still within the limit."""
        for knob in _KNOBS:
            notches = now.notches | {knob: now.notches.get(knob, 0) + 1}
            if notches[knob] > self._last_notch(knob):
                continue
            try:
                self.model.spec.replace(**self.knobs(notches))
                self.model.spec.replace(**self.knobs({knob: notches[knob]}))
            except CflowError:  # its wiring has no such knob, or no expert is left to delay
                continue
            speed = self._speed(notches)
            if speed > _LEAST_GAIN * now.tokens_per_second:
                kl = self.kl + sum(self._probe(*turned).kl for turned in notches.items())
                if kl <= self.search.max_kl:
                    yield Guess(notches, kl, speed)

    def _probe(self, knob: str, notch: int) -> Probe:
        probes = self.search.probes
        if (knob, notch) not in probes:
            kl, hits = self._score(self.knobs({knob: notch}))
            probes[knob, notch] = Probe(max(kl - self.kl, _LEAST_KL), hits)
        return probes[knob, notch]

    def _score(self, knobs: Keywords) -> Probe:
        result = self.search.trials.score(self.rounding | knobs, SEARCH)
        if not self.model.spec.graph.has_experts:
            return Probe(result["kl"], None)
        routing = result["routing"]
        hits = ExpertHits.of(self.model.replace(**knobs), routing, warm_up=len(routing) // 8)
        return Probe(result["kl"], hits)

    def _speed(self, notches: Notches) -> float:
        """The predicted speed. Of the knobs, only the bias is taken to change the hit rate."""
        bias = notches.get("cache_bias")
        hits = self._probe("cache_bias", bias).hits if bias else self.hits
        return _speed(self.placed, hits, self.knobs(notches))


def _speed(placed: Placed, hits: ExpertHits | None, knobs: Keywords) -> float:
    is_cached = hits and placed.footprint.options.expert_cache_bytes
    hit_rate = hits.hit_rate_of_frames(placed.footprint.frames) if hits and is_cached else None
    return placed.predict(hit_rate, **knobs).tokens_per_second


def columns_of(load_options: Keywords, placed: Placed) -> Row:
    """The columns of a row that are known without running it."""
    experts = sum(bank_sizes(placed.model.spec.graph).values())
    return {
        "load_options": load_options,
        "engine_options": placed.engine_options,
        "resident_bytes": placed.resident_bytes,
        "cached_share": placed.footprint.frames / experts if placed.on_disk else None,
    }


def front(rows: list[Row]) -> list[Row]:
    """The Pareto front, fastest first: each row has a lower KL than all that are faster."""
    kept: list[Row] = []
    for row in sorted(rows, key=lambda row: -row["tokens_per_second"]):
        if not kept or row["kl"] < kept[-1]["kl"]:
            kept.append(row)
    return kept
