"""`recommend`, and the table that it gives."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING

from cflow.analysis.fit_source import fit_source
from cflow.errors import CflowError, check_callback, check_choice, check_number, require, warn
from cflow.formats.loading import is_config, is_downloaded, load
from cflow.host.files import PathLike, cache_folder
from cflow.host.limits import room_bytes, total_bytes
from cflow.host.open_file import unnamed_file
from cflow.host.promises import promised_bytes
from cflow.host.units import size_text
from cflow.measure.windows import tokens_in
from cflow.model.spec import ModelSpec
from cflow.runtime.footprint import program_bytes
from cflow.runtime.options import OPTIONS
from cflow.studies.recommending.formats import (
    Budget,
    Keywords,
    in_words,
    nearest_that_fits,
    worth_trying,
)
from cflow.studies.recommending.search import Row, Search, columns_of, front
from cflow.studies.recommending.trials import HELD_OUT, SEARCH, Trials, split_text
from cflow.studies.sweeps.fingerprints import fingerprints, hash_of
from cflow.text.corpus import Text
from cflow.weights.model import Model
from cflow.weights.sources import Progress

if TYPE_CHECKING:
    import pandas

MAX_KL = 0.05
_FREE_SHARE = 0.85  # of the free RAM. The search's own process grows, and other programs do too
_LEAST_CONTEXT = 64  # a timing needs a prompt, and tokens after it
_COLUMNS = (
    *("tokens_per_second", "kl", "resident_bytes", "load_options", "engine_options"),
    *("slowest", "fastest", "kl_low", "kl_high", "cached_share", "hit_rate", "reference", "basis"),
    *("call", "command"),
)


def recommend(
    source: PathLike | ModelSpec,
    *,
    ram_bytes: float | str | None = None,
    max_kl: float = MAX_KL,
    text: Text = "mixed",
    context: int | None = None,
    threads: int | None = None,
    download: bool = True,
    progress: Progress | None = None,
) -> pandas.DataFrame:
    """The fastest ways to run a model on this computer, and what each costs in quality.

    `source` is anything that `load` takes. `ram_bytes` is a budget for the whole process, by
    default the RAM that is free. `max_kl` limits the KL divergence on `text`. `context` and
    `threads` are the Engine's.

    The result has a row for each setting that no other beats in both speed and KL, the fastest
    first. `load_options` and `engine_options` are its keywords for `load` and `Engine`, and `basis`
    says where its figures come from. The search takes minutes, and after an interruption the same
    call goes on from where it was.

    A spec, a config.json, or with `download=False` a hub model that is not here yet, gets one row:
    the settings that lose nothing, with a range of predicted speeds and no KL.
    """
    require(
        not isinstance(source, Model),
        "recommend chooses how a model is loaded, so give its name or its path, and not a Model.",
    )
    check_callback("progress", progress)
    check_choice("download", download, (True, False))
    max_kl = check_number("max_kl", max_kl, 0)
    given = {"context": context, "threads": threads}
    fixed = {name: OPTIONS[name].checked(name, v) for name, v in given.items() if v is not None}
    asked_bytes = OPTIONS["ram_bytes"].checked("ram_bytes", ram_bytes)
    name = "MODEL" if isinstance(source, ModelSpec) or is_config(source) else str(source)
    if isinstance(source, ModelSpec) or is_config(source) or not (download or is_downloaded(name)):
        return _table(name, [_predicted(source, asked_bytes, fixed)])
    stored = load(source)
    if stored.is_random or not stored.tokenizer:
        return _table(name, [_predicted(stored, asked_bytes, fixed)])
    with _bar(progress) as bar:
        rows = _measured(source, stored, _timeable(stored, asked_bytes, fixed), max_kl, text, bar)
    return _table(name, rows, chat=bool(stored.card.chat_template))


def _free_bytes(model: Model) -> int:
    """The largest budget that can be run here now: the free RAM, and Python's own part of a budget,
    which this process holds already."""
    return room_bytes() - promised_bytes() + program_bytes(model.spec.vocab_size)


def _default_bytes(model: Model) -> int:
    """Most of the free RAM. It goes in steps, so that a search that resumes mostly has the same."""
    step = total_bytes() // 32 // 10**7 * 10**7 or 10**7
    return max(int(_FREE_SHARE * _free_bytes(model)) // step, 1) * step


def _timeable(model: Model, asked_bytes: int | None, fixed: Keywords) -> Budget:
    """The budget that was asked for, unless there is less RAM in which to time the settings."""
    if asked_bytes and asked_bytes <= _free_bytes(model):
        return Budget(asked_bytes, fixed)
    ram_bytes = _default_bytes(model)
    if asked_bytes:
        warn(
            f"Less than {size_text(asked_bytes)} of RAM is free, so the search keeps within "
            f"{size_text(ram_bytes)}. For more, close other programs."
        )
    return Budget(ram_bytes, fixed)


def _predicted(
    source: PathLike | ModelSpec | Model, asked_bytes: int | None, fixed: Keywords
) -> Row:
    """The one row for a model whose quality cannot be measured."""
    known = fit_source(source, None, {}, {})
    require(not known.refusal, f"The engine cannot run {known.name}. {known.refusal}")
    assert isinstance(known.model, Model)
    budget = Budget(asked_bytes or _default_bytes(known.model), fixed)
    rounding, placed = nearest_that_fits(known.model, budget)
    prediction = placed.predict()
    slowest, fastest = prediction.tokens_per_second_range
    loss = "These settings change no logit."
    if rounding:
        loss = "It does not fit as it is stored, and this is the nearest format that does."
    basis = (
        "The quality is unknown, since it takes trained weights and a tokenizer to measure it.",
        f"{loss} The speeds are predicted, and the RAM is analytic.",
    )
    return {
        "tokens_per_second": slowest,
        "kl": math.nan,
        **columns_of(rounding, placed),
        "slowest": slowest,
        "fastest": fastest,
        "reference": "",
        "basis": " ".join((*basis, *prediction.assumptions)),
    }


def _measured(
    source: PathLike, stored: Model, budget: Budget, max_kl: float, text: Text, bar: _Bar
) -> list[Row]:
    require(
        budget.fixed.get("context", _LEAST_CONTEXT) >= _LEAST_CONTEXT,
        f"context must be at least {_LEAST_CONTEXT}, to leave room for a timing.",
    )
    parts = split_text(stored, text)
    formats = worth_trying(stored, budget, max_kl)
    window = min(len(parts[SEARCH][0]) - 1, formats[0][1].footprint.options.context)
    room = Budget(max(_default_bytes(stored), budget.ram_bytes), budget.fixed | {"context": window})
    inputs = fingerprints(source, [{}], "quality") | {"the tokens": hash_of(parts)}
    path = cache_folder() / "recommend" / f"{hash_of([version('cflow-lab'), inputs])}.jsonl"
    with unnamed_file() as (logits_file, _):
        trials = Trials(stored, parts, room, path, logits_file, bar.new_task)
        search = Search(trials, max_kl)
        for done, (rounding, placed) in enumerate(reversed(formats)):
            bar.new_stage(done, len(formats))
            search.try_format(rounding, placed)
    path.unlink(missing_ok=True)  # a later call must not be given today's speeds
    bar.new_stage(1, 1)
    reference = in_words(trials.reference)
    if trials.reference:
        reference += ", the nearest format that fits"
    if not search.rows:
        kl, nearest = min(search.missed, key=lambda missed: missed[0])
        raise CflowError(
            f"Within {size_text(budget.ram_bytes)}, no setting of {stored.spec.name} has a KL of "
            f"at most {max_kl:g} from {reference}. The nearest is {in_words(nearest)}, with a KL "
            f"of {kl:.3g}. Raise max_kl or ram_bytes."
        )
    basis = (
        f"The KL is from {reference}, measured on {tokens_in(parts[HELD_OUT]):,} tokens that the "
        "search did not use. The speed is measured on that text, early in the context and from a "
        "warm cache. Rounded experts on the disk are slower until their copy has been written. The "
        "RAM is analytic, for a full context."
    )
    return [row | {"reference": reference, "basis": basis} for row in front(search.rows)]


def _table(source: str, rows: list[Row], *, chat: bool = False) -> pandas.DataFrame:
    import pandas

    for row in rows:
        loading, running = row["load_options"], row["engine_options"]
        running = running | {"ram_bytes": f"{running['ram_bytes'] / 1e6:.12g}MB"}
        model = ", ".join([repr(source), *([in_words(loading)] if loading else [])])
        row["call"] = f"cflow.Engine(cflow.load({model}), {in_words(running)})"
        words = ["chat", source] if chat else ["generate", source, "--prompt", "Once upon a time"]
        for name, value in (loading | running).items():
            words += [f"--{name.replace('_', '-')}", str(value)]
        row["command"] = shlex.join(["cflow-lab", *words])
    return pandas.DataFrame(rows, columns=list(_COLUMNS))


class _Bar:
    """The progress of a search, in thousandths. Each format is a stage. How many tasks a stage has
    is not known beforehand, so each task takes a share of what is left of it."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._stage, self._stages, self._tasks = progress, 0, 1, 0

    def new_stage(self, stage: int, stages: int) -> None:
        self._stage, self._stages, self._tasks = stage, stages, 0
        self._report(0)

    def new_task(self) -> Progress:
        self._tasks += 1
        return lambda done, total: self._report(self._tasks - 1 + done / max(total, 1))

    def _report(self, tasks: float) -> None:
        self._progress(int(1000 * (self._stage + 1 - 0.85**tasks) / self._stages), 1000)


@contextmanager
def _bar(progress: Progress | None) -> Iterator[_Bar]:
    """Without the caller's own `progress`, a bar is drawn in a terminal or a notebook."""
    from tqdm.auto import tqdm

    hidden = True if progress else None  # with None, tqdm looks whether it has a terminal
    shape = "Searching {percentage:3.0f}% {bar} {elapsed}"
    with tqdm(total=1000, bar_format=shape, leave=False, disable=hidden) as drawn:
        yield _Bar(progress or (lambda done, _: drawn.update(done - drawn.n)))
