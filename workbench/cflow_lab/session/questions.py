"""The questions that more than one tab asks. A tab's own questions are in its file."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import cflow
from cflow import Model
from cflow.measure.machine.this_machine import MachineReport
from cflow_lab.session.configuration import STEP_SETTINGS, Configuration
from cflow_lab.session.jobs import Job
from cflow_lab.session.live.timers import timer_for
from cflow_lab.session.results import Results, question
from cflow_lab.session.rounding import ROUNDINGS
from cflow_lab.session.scores import Scores
from cflow_lab.session.subject import Subject
from cflow_lab.session.texts import bundled
from cflow_lab.session.wall import balanced_disk
from cflow_lab.session.wiring import WIRING_KNOBS

if TYPE_CHECKING:
    from cflow.analysis.misses import Misses
    from cflow.measure.perplexity import Perplexity
    from cflow.measure.timeline import Timeline


# The other settings change no logit.
LOGIT_SETTINGS = ("preset", "size", "model", *WIRING_KNOBS, *ROUNDINGS, "activations", "row_major")
SCORING_CONTEXT = 256  # tokens in a window, in every tab, as the shipped checkpoints were trained
_QUALITY_WORK = 6e10  # parameters × tokens, which keeps a large model's perplexity to seconds


@question("Simulating the caches", depends_on=STEP_SETTINGS - {"disk_gb_per_second"})
def misses(subject: Subject, job: Job, *changes: tuple[str, Any]) -> Misses:
    options = subject.engine_options | dict(changes)
    return cflow.misses(subject.model, position=subject.settings.position, progress=job, **options)


def writer_options(subject: Subject) -> dict[str, Any]:
    """The engine's options for the model that writes. A loaded model keeps the tiles that it has
    already. A small one needs nothing special."""
    options = subject.engine_options
    return options if subject.settings.model else {"activations": options["activations"]}


def scoring_options(subject: Subject) -> dict[str, Any]:
    """The engine's options for scoring a text. An emulated slow disk changes no logit, and would
    only make the user wait. Activations are int8 by default wherever the weights allow it, and an
    original in floats does not."""
    options = dict(writer_options(subject))
    options.pop("disk_gb_per_second", None)
    if options["activations"] == "int8":
        del options["activations"]
    return options


def affordable_tokens(model: Model, share: float = 1) -> int:
    """How many tokens to score, so that a `share` of 1 takes seconds. Skipped layers count, so
    that every wiring of one model is scored on the same tokens."""
    tensors = model.trained_graph.tensors.values()
    parameters = sum(math.prod(tensor.full_shape) for tensor in tensors)
    return max(int(share * _QUALITY_WORK / parameters), 128)


@question("Measuring perplexity", depends_on=LOGIT_SETTINGS)
def quality(subject: Subject, job: Job) -> Perplexity:
    assert subject.writer
    model, (stories, _) = subject.writer.model, bundled()
    return cflow.perplexity(
        model,
        stories.documents,
        context=model.spec.context_within(SCORING_CONTEXT),
        max_tokens=affordable_tokens(model),
        progress=job,
        **scoring_options(subject),
    )


@question("Recording a token", depends_on=STEP_SETTINGS, timing="paused")
def recording(subject: Subject, job: Job) -> tuple[Timeline, str]:
    """The token of median length out of five, and how its experts arrived."""
    with subject.engine(job) as engine:
        timer = timer_for(subject, engine, job)
        traces = []
        for done in range(5):
            job(done, 5)
            traces.append(timer.trace())
        return sorted(traces, key=lambda trace: trace.seconds)[2], engine.storage_mode


@question("Measuring this computer", depends_on=(), timing="paused")
def this_computer(_: Subject, job: Job) -> MachineReport:
    return cflow.measure_machine(progress=job)


@question(
    "Fitting the emulated disk to this CPU",
    depends_on=("preset", "size", *ROUNDINGS, "top_k", "skip_layers"),
)
def balanced_disk_speed(subject: Subject, _: Job) -> float:
    return balanced_disk(subject.model, subject.sizes.expert_bytes)


@question("Predicting", uses_machine=True)
def predicted_speed(subject: Subject, _: Job) -> float:
    """The predicted tokens a second. The cost model cannot play more threads than there are
    cores."""
    threads = min(subject.configuration.values["threads"], cflow.machine().cores)
    options = subject.engine_options
    options |= {"threads": threads, "position": subject.settings.position}
    return cflow.predict(subject.model, **options).tokens_per_second


def scores(results: Results, of: Configuration) -> Scores:
    return Scores(of, results.speed(of), results.get(misses, of), results.get(quality, of))
