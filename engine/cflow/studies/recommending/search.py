"""The search for the front of speed against quality, with few passes over the text.

The formats take their turns from the smallest, and each is converted once. Within a format, a
greedy climb turns the knobs one notch at a time. It takes the notch that gains the most predicted
speed for its KL, for as long as the limit allows.

Small changes add up: the KL of several is about the sum of theirs. So each notch is scored only
once, and alone. Only the finalists are then scored as they are, on held-out text, and timed.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from cflow.analysis.expert_hits import ExpertHits, bank_sizes
from cflow.errors import CflowError
from cflow.studies.recommending.formats import Keywords, Placed
from cflow.studies.recommending.trials import HELD_OUT, SEARCH, Trials
from cflow.studies.sweeps.grid import key_of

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


class Search:
    """One search. `rows` are its finalists that met the limit, and `missed` has the KL of each
    setting that did not."""

    def __init__(self, trials: Trials, max_kl: float) -> None:
        self.trials, self.max_kl = trials, max_kl
        self.rows: list[Row] = []
        self.missed: list[tuple[float, Keywords]] = []
        self.added_kl: dict[str, float] = {}  # by one knob alone, in whichever format came first
        self._accepted: list[Guess] = []

    def try_format(self, rounding: Keywords, placed: Placed) -> None:
        climb = _Climb(self, rounding, placed)
        if climb.kl > self.max_kl:
            self.missed.append((climb.kl, rounding))
            return
        # All are scored before any is timed, since timing frees the weights that scoring holds.
        for load_options, own, quality in list(self._finalists(climb)):
            row = self.trials.time(load_options, own.exact_options) | quality
            self.rows.append(row | columns_of(load_options, own))

    def _finalists(self, climb: "_Climb") -> Iterator[tuple[Keywords, Placed, Row]]:
        """The two furthest points of a climb that keep the limit on the held-out text, if their
        speeds are well apart, and its start. What an earlier finalist beats is left out."""
        speeds: list[float] = []
        for guess in reversed(climb.path()):
            is_close = bool(speeds) and _APART * guess.tokens_per_second > speeds[-1]
            if self._is_beaten(guess) or (guess.notches and (is_close or len(speeds) == 2)):
                continue
            load_options = climb.rounding | climb.knobs(guess.notches)
            model = self.trials.stored.replace(**load_options)
            lookahead = climb.placed.footprint.options.lookahead
            own = climb.placed.budget.place(model, lookahead=lookahead)
            if not own.fits:  # a delay needs more buffers
                continue
            quality = self.trials.score(load_options, HELD_OUT)
            if quality["kl"] > self.max_kl:
                self.missed.append((quality["kl"], load_options))
                continue
            speeds.append(guess.tokens_per_second)
            self._accepted.append(guess)
            yield load_options, own, quality

    def _is_beaten(self, guess: Guess) -> bool:
        return any(
            other.kl <= guess.kl and other.tokens_per_second >= guess.tokens_per_second
            for other in self._accepted
        )


class _Climb:
    """The greedy climb within one format. `kl` is that of the format alone."""

    def __init__(self, search: Search, rounding: Keywords, placed: Placed) -> None:
        self.search, self.rounding, self.placed = search, rounding, placed
        self.model = search.trials.stored.replace(**rounding)
        self.kl = self._score({})["kl"]
        self._hit_rates: dict[tuple[int, int], float] = {}  # by the bias's notch, and the frames
        if placed.on_disk:
            every = [placed.budget.place(self.model, lookahead=n) for n in _LOOKAHEADS]
            self.placed = max((one for one in every if one.fits), key=lambda p: self._speed({}, p))

    def path(self) -> list[Guess]:
        path = [Guess({}, self.kl, self._speed({}, self.placed))]

        def gain_for_kl(guess: Guess) -> float:
            gain = math.log(guess.tokens_per_second / path[-1].tokens_per_second)
            return gain / max(guess.kl - path[-1].kl, _LEAST_KL)

        while steps := list(self._steps_from(path[-1])):
            path.append(max(steps, key=gain_for_kl))
        return path

    def knobs(self, notches: Notches) -> Keywords:
        """The keywords of `load`. A notch of top-k drops the weakest expert, and one of the expert
        delay makes the weakest that is on time late."""
        spec, knobs = self.model.spec, Keywords()
        if notch := notches.get("cache_bias"):
            each_layer = max(self.placed.footprint.frames // len(bank_sizes(spec.graph)), 1)
            knobs |= {"cache_bias": _BIASES[notch - 1], "cached_experts": each_layer}
        top_k = spec.top_k if isinstance(spec.top_k, int) else 0  # a list is never turned
        if notch := notches.get("top_k"):
            knobs["top_k"] = top_k = top_k - notch
        if notch := notches.get("expert_delay"):
            knobs |= {"expert_delay": 1, "on_time_experts": top_k - notch}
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
        if knob == "cache_bias":  # without a cache it gains nothing
            return len(_BIASES) if self.placed.footprint.options.expert_cache_bytes else 0
        return 1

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
            speed = self._speed(notches, self.placed)
            if speed > _LEAST_GAIN * now.tokens_per_second:
                kl = self.kl + sum(self._added_kl(*turned) for turned in notches.items())
                if kl <= self.search.max_kl:
                    yield Guess(notches, kl, speed)

    def _added_kl(self, knob: str, notch: int) -> float:
        knobs, known = self.knobs({knob: notch}), self.search.added_kl
        if (key := key_of(knobs)) not in known:
            known[key] = max(self._score(knobs)["kl"] - self.kl, _LEAST_KL)
        return known[key]

    def _score(self, knobs: Keywords) -> Row:
        return self.search.trials.score(self.rounding | knobs, SEARCH)

    def _speed(self, notches: Notches, placed: Placed) -> float:
        """The predicted speed. Of the knobs, only the bias is taken to change the hit rate."""
        hit_rate = None
        if placed.footprint.options.expert_cache_bytes:
            hit_rate = self._hit_rate(notches.get("cache_bias", 0), placed.footprint.frames)
        return placed.predict(hit_rate, **self.knobs(notches)).tokens_per_second

    def _hit_rate(self, bias_notch: int, frames: int) -> float:
        """The hit rate that a cache would have had, on the routing of the search's text."""
        if (bias_notch, frames) not in self._hit_rates:
            routing = self._score(self.knobs({"cache_bias": bias_notch}))["routing"]
            hits = ExpertHits.of(self.model, routing, warm_up=len(routing) // 8)
            self._hit_rates[bias_notch, frames] = hits.hit_rate_of_frames(frames)
        return self._hit_rates[bias_notch, frames]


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
