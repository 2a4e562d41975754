"""A retrofit from the workbench: fit it, write it to a file, and judge that file on other text."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cflow
from cflow.errors import require
from cflow.host.limits import total_bytes
from cflow.measure.divergence import divergences
from cflow.model.hyperparameters import per_layer
from cflow.weights.model import Model
from cflow_lab.live.against_original import (
    CONTEXT,
    ORIGINAL_SETTINGS,
    scoring_options,
    tokens_to_score,
)
from cflow_lab.live.worker import Job
from cflow_lab.state.original import Original
from cflow_lab.state.results import question
from cflow_lab.state.scores import Delays, Repair
from cflow_lab.state.subject import Subject
from cflow_lab.state.texts import Corpus

Layers = int | tuple[int, ...]  # how many to pick, or which
# A fit holds some values for every token. With the fewer, a model of 135 M parameters fits 2 GB.
_TOKENS, _FEWER_TOKENS, _AMPLE_BYTES = 16384, 6144, 4e9


# It depends on no knob, so moving one does not throw minutes of work away.
@question("Retrofitting", depends_on=ORIGINAL_SETTINGS)
def repair(
    subject: Subject, job: Job, original: Original, delays: Delays, layers: Layers, text: Corpus
) -> Repair:
    model, options = original.rounded_like(subject), scoring_options(subject)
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
    del repaired  # the file is mapped, so scoring it needs no second copy of the weights
    try:
        untouched, scored = divergences(
            [model.replace(**new), cflow.load(path)],
            model,
            held_out,
            context=CONTEXT,
            max_tokens=tokens_to_score(model, 2),
            progress=_stage(job, 90, 100),
            **options,
        )
    except cflow.CflowError as error:
        message = f"The repair is saved in {path}, but it could not be scored. {error}"
        raise cflow.CflowError(message) from error
    made_from = dataclasses.replace(original, repaired_in=original.quant_beside(subject))
    size_bytes, count = path.stat().st_size, model.spec.layers
    return Repair(
        path, size_bytes, delays, changed, count, most_tokens, made_from, text, untouched, scored
    )


def _stage(job: Job, start: int, end: int) -> Callable[[int, int], None]:
    """The progress of one stage, which fills the job's from `start` to `end` per cent."""
    return lambda done, total: job(start + (end - start) * done // max(total, 1), 100)


def _unused_path(model: Model) -> Path:
    """Beside the workbench's training runs. An earlier repair is never replaced."""
    folder, name = Path("runs").resolve(), Path(model.spec.name).name
    paths = (folder / f"{name}-retrofit-{number}.cflow" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
