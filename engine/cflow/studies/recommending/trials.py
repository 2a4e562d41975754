"""What `recommend` finds out by running a model: a KL divergence, a routing or a speed.

Each result is saved as a sweep's record, so that an interrupted search repeats nothing. The
reference reads the text once, and its logits wait in a file. So only one engine is open at a time,
and only one converted copy of the weights exists. Neither file has a name, so neither can be left
behind.
"""

import random
import statistics
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cflow.errors import CflowError, require
from cflow.formats.container import spill
from cflow.measure.estimate import mean_with_interval
from cflow.measure.routing import Choices, logits_and_choices
from cflow.measure.timer import decode_speed
from cflow.measure.windows import Window, engine_for, scored_windows, tokens_in
from cflow.measure.workload import hit_rate_since
from cflow.quants.formats import Floats
from cflow.runtime.engine import engine_with
from cflow.runtime.probabilities import kl_divergence, log_softmax
from cflow.studies.recommending.formats import Budget, Keywords, nearest_that_fits
from cflow.studies.sweeps.grid import key_of, only
from cflow.studies.sweeps.records import Record, append, resume
from cflow.text.corpus import Text, documents_of
from cflow.weights.model import Model
from cflow.weights.sources import Progress, Source

SEARCH, HELD_OUT = "search", "held out"  # the two parts of the text
WINDOW_TOKENS = 256  # so many are one step, which reads each expert from the disk only once
_WINDOWS, _LEAST_TOKENS = 6, 96
_ROUNDING = ("quant", "expert_quant")
_PROMPT_TOKENS, _WARMING_TOKENS = 128, 24  # they fill the expert cache before the timing
_TIMED_CONTEXT = 384  # so that a fast setting is not timed far later in the context than a slow one
_TURNS, _TURN_SECONDS = 7, 1.5  # long, because a disk's speed drifts from second to second


def split_text(model: Model, text: Text) -> dict[str, list[Window]]:
    """A third of the windows for the search, and the others to score its finalists on. The
    documents are shuffled, so that both parts have the same kinds of text."""
    documents = list(dict.fromkeys(documents_of(text)))
    random.Random(0).shuffle(documents)
    joined = ["\n\n".join(documents[: _WINDOWS * WINDOW_TOKENS])]
    longest = model.spec.context_within(WINDOW_TOKENS)
    tokens = tokens_in(scored_windows(model, joined, longest, _WINDOWS * longest))
    require(
        tokens >= _LEAST_TOKENS,
        f"The text has only {tokens} tokens, and a part of it has to be held out. Give at least "
        f"{_LEAST_TOKENS}, and if you can {_WINDOWS * longest:,}.",
    )
    windows = scored_windows(model, joined, tokens // _WINDOWS, tokens - tokens % _WINDOWS)
    return {SEARCH: windows[::3], HELD_OUT: windows[1::3] + windows[2::3]}


class Trials:
    """The measurements on one model and one text. `room` is the RAM that scoring may take, which
    decides only the reference's format: where the weights are kept changes no logit."""

    def __init__(
        self,
        stored: Model,
        parts: dict[str, list[Window]],
        room: Budget,
        results_path: Path,
        logits_file: BinaryIO,
        new_task: Callable[[], Progress],
    ) -> None:
        self.stored, self.parts, self._room, self._new_task = stored, parts, room, new_task
        self.reference = nearest_that_fits(stored, room)[0]
        self._logits_file = logits_file
        self._logits_at: dict[str, int] = {}  # where each part's logits start in that file
        self._copy: tuple[Keywords, Source] | None = None  # the latest format, and its weights
        self._scored: tuple[Model, Keywords] | None = None  # those weights, and where they go
        self._path = results_path
        self._results = {key_of(one["point"]): one["result"] for one in _resumed(results_path)}

    def score(self, load_options: Keywords, part: str) -> dict[str, Any]:
        """The KL from the reference with its interval, and for the search each token's experts."""

        def measure() -> dict[str, Any]:
            self._keep_reference_logits()
            self._logits_file.seek(self._logits_at[part])
            theirs = np.empty(self.stored.spec.vocab_size, np.float32)
            divergences, routing = [], []
            for ours, choices in self._read(load_options, self.parts[part]):
                self._logits_file.readinto(theirs)  # type: ignore[attr-defined]
                divergences.append(kl_divergence(log_softmax(theirs), log_softmax(ours)))
                routing.append(choices)
            kl = mean_with_interval(divergences)
            result = {"kl": kl.value, "kl_low": kl.low, "kl_high": kl.high}
            return result | ({"routing": routing} if part == SEARCH else {})

        if load_options == self.reference and part == HELD_OUT:
            return dict.fromkeys(("kl", "kl_low", "kl_high"), 0.0)
        point = {"load": load_options, "part": part, "reference": self.reference}
        return self._once(point, measure)

    def time(self, load_options: Keywords, engine_options: Keywords) -> dict[str, Any]:
        """The speed of decoding the held-out text, after a prompt and a few tokens of it. No token
        is decoded twice, because the expert cache would remember what it had needed."""

        def measure() -> dict[str, Any]:
            self._scored = None  # frees any weights that scoring holds in RAM
            model, progress = self._model(load_options), self._new_task()
            ids = [token for window in self.parts[HELD_OUT] for token in window[1:]]
            ids = ids[: min(engine_options["context"], _TIMED_CONTEXT)]
            prompt = min(_PROMPT_TOKENS, len(ids) // 2)
            warm = prompt + min(_WARMING_TOKENS, len(ids) // 8)
            placed = [(token, position) for position, token in enumerate(ids)]
            steps, turn_tokens = iter(placed[warm:]), (len(ids) - warm) // _TURNS
            with engine_with(model, engine_options | {"context": len(ids)}) as engine:
                engine.sequence().append(ids[:prompt])
                decode_speed(engine, placed[prompt:warm])
                before, speeds = engine.expert_counts, []
                for turn in range(_TURNS):
                    progress(turn, _TURNS)
                    speeds.append(decode_speed(engine, islice(steps, turn_tokens), _TURN_SECONDS))
                return {
                    "tokens_per_second": statistics.median(speeds),
                    "slowest": min(speeds),
                    "fastest": max(speeds),
                    "hit_rate": hit_rate_since(engine, before),
                }

        return self._once({"load": load_options, "engine": engine_options}, measure)

    def _once(self, point: Keywords, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if (key := key_of(point)) not in self._results:
            self._results[key] = measure()
            append(self._path, {"point": point, "result": self._results[key]})
        return self._results[key]

    def _keep_reference_logits(self) -> None:
        for part, windows in self.parts.items():
            if part not in self._logits_at:
                self._logits_at[part] = self._logits_file.tell()
                for logits, _ in self._read(self.reference, windows):
                    self._logits_file.write(logits.tobytes())

    def _model(self, load_options: Keywords) -> Model:
        """A model with these options, none of whose weights are in RAM yet."""
        rounding = only(load_options, _ROUNDING)
        if self._copy is None or self._copy[0] != rounding:
            self._copy = self._scored = None  # the last copy goes before the next is made
            rounded = self.stored.replace(**rounding)
            weights = rounded.weights.source
            if rounding:
                weights = spill(rounded, rounded.layout().tile, self._new_task())
            self._copy = rounding, weights
        return self.stored.with_weights(self._copy[1]).replace(**_knobs(load_options))

    def _read(
        self, load_options: Keywords, windows: list[Window]
    ) -> Iterator[tuple[Floats, Choices]]:
        """Each position's logits and experts."""
        fresh = self._model(only(load_options, _ROUNDING))
        if self._scored is None:
            storage = self._room.place(fresh).footprint.options.storage
            self._scored = fresh, self._room.fixed | {"storage": storage}
        model, options = self._scored[0].replace(**_knobs(load_options)), self._scored[1]
        progress = self._new_task()
        with engine_for(model, windows, options) as engine:
            for done, ids in enumerate(windows):
                progress(done, len(windows))
                yield from logits_and_choices(engine, ids[:-1])


def _resumed(path: Path) -> list[Record]:
    """What an interrupted search has saved. A damaged file is begun anew, as it only saves time."""
    identity = {"measure": "recommend", "method": 1}
    try:
        return resume(path, identity, {})
    except CflowError:
        path.unlink(missing_ok=True)
        return resume(path, identity, {})


def _knobs(load_options: Keywords) -> Keywords:
    return only(load_options, load_options.keys() - set(_ROUNDING))
