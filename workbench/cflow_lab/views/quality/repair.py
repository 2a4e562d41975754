"""A retrofit from the workbench: fit it, write it to a file, and judge that file on other text."""

import dataclasses
import itertools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cflow
from cflow import Model
from cflow.errors import require
from cflow.host.files import check_writable
from cflow.host.limits import available_bytes, total_bytes
from cflow.host.units import size_text
from cflow.measure.divergence import Divergence, divergences
from cflow.model.hyperparameters import per_layer
from cflow_lab.session.jobs import Job
from cflow_lab.session.original import Original
from cflow_lab.session.questions import SCORING_CONTEXT, scoring_options
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject
from cflow_lab.session.texts import Corpus
from cflow_lab.views.quality.scoring import ORIGINAL_SETTINGS, tokens_to_score

Delays = tuple[tuple[str, int], ...]  # such as (("dense_delay", 1),)
Layers = int | tuple[int, ...]  # how many to pick, or which
# A fit holds some values for every token. With the fewer, a model of 135 M parameters fits 2 GB.
_TOKENS, _FEWER_TOKENS, _AMPLE_BYTES = 16384, 6144, 4e9
_SCORING_BYTES = 500e6  # for logits and the two scored models, beside the original


@dataclasses.dataclass(frozen=True)
class Repair:
    """A finished retrofit. Its weights are only in their file, so it can be kept for ever."""

    path: Path
    size_bytes: int
    delays: Delays
    layers: tuple[int, ...]  # that have them
    all_layers: int
    most_tokens: int  # that it was fitted on
    original: Original
    original_quant: str  # in which it was scored
    text: Corpus
    untouched: Divergence  # both from the original, on held-out text
    repaired: Divergence


# It depends on no knob, so moving one does not throw minutes of work away.
@question("Retrofitting", depends_on=ORIGINAL_SETTINGS)
def repair(
    subject: Subject, job: Job, original: Original, delays: Delays, layers: Layers, text: Corpus
) -> Repair:
    model, options = original.rounded_like(subject), scoring_options(subject)
    _check_folder(model)
    to_fit, held_out = text.split()
    require(any(held_out), "The text is too short to hold any of it out. Give a few pages.")
    most_tokens = _TOKENS if total_bytes() >= _AMPLE_BYTES else _FEWER_TOKENS
    repaired = cflow.retrofit(
        model,
        to_fit,
        layers=layers,
        max_tokens=most_tokens,
        progress=_stage(job, 0, 85),
        **dict(delays),
    )
    new: dict[str, Any] = {knob: per_layer(repaired.spec, knob) for knob, _ in delays}
    changed = tuple(
        layer
        for layer in range(model.spec.layers)
        if any(values[layer] != per_layer(model.spec, knob)[layer] for knob, values in new.items())
    )
    path = _unused_path(model)
    cflow.save(repaired, path, progress=_stage(job, 85, 90))
    made_from = dataclasses.replace(original, repaired_in=original.quant_beside(subject))
    made_from.note_beside(path)
    del repaired  # it is scored from its file, so its weights need not be in memory twice
    reference = _most_exact(original, model)
    try:
        untouched, scored = divergences(
            [model.replace(**new), cflow.load(path)],
            reference,
            held_out,
            context=model.spec.context_within(SCORING_CONTEXT),
            max_tokens=tokens_to_score(model, 2),
            progress=_stage(job, 90, 100),
            **options,
        )
    except cflow.CflowError as error:
        message = f"The repair is saved in {path}, but it could not be scored. {error}"
        raise cflow.CflowError(message) from error
    return Repair(
        path=path,
        size_bytes=path.stat().st_size,
        delays=delays,
        layers=changed,
        all_layers=model.spec.layers,
        most_tokens=most_tokens,
        original=made_from,
        original_quant=reference.quant,
        text=text,
        untouched=untouched,
        repaired=scored,
    )


def _most_exact(original: Original, rounded: Model) -> Model:
    """The original as it is stored, if that fits. A rounded one shares its rounding errors with the
    untouched model but not with the repaired one, which makes the repair look worse than it is."""
    stored = original.stored()
    fits = stored.layout().size_bytes + _SCORING_BYTES <= available_bytes()
    return stored if fits and stored.quant != rounded.quant else rounded


def _stage(job: Job, start: int, end: int) -> Callable[[int, int], None]:
    """The progress of one stage, which fills the job's from `start` to `end` per cent."""
    return lambda done, total: job(start + (end - start) * done // max(total, 1), 100)


def _check_folder(model: Model) -> None:
    """Fail now, and not after minutes of work, if the repair could not be saved."""
    path = _unused_path(model)
    try:
        check_writable(path)
    except cflow.CflowError:
        raise cflow.CflowError(
            f"A retrofit is saved in {path.parent}, which is not a folder that can be written to. "
            "Make it one, or work in another folder."
        ) from None
    free_bytes = shutil.disk_usage(next(one for one in path.parents if one.exists())).free
    size_bytes = model.layout().size_bytes
    require(
        size_bytes < free_bytes,
        f"A retrofit needs {size_text(size_bytes)} in {path.parent}, and only "
        f"{size_text(free_bytes)} is free. Free some space, or work in another folder.",
    )


def _unused_path(model: Model) -> Path:
    """A new file's path, beside the workbench's training runs. An earlier repair is never
    replaced."""
    folder, name = Path("runs").resolve(), Path(model.spec.name).name
    paths = (folder / f"{name}-retrofit-{number}.cflow" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
