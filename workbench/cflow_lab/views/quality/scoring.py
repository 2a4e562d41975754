"""The questions that set the current settings beside the original model."""

from typing import Any

import numpy as np

import cflow
from cflow.errors import require
from cflow.host.limits import require_memory
from cflow.measure.divergence import Divergence
from cflow.runtime.text import prompt_ids
from cflow.weights.model import Model
from cflow_lab.session.configuration import TEXT_SETTINGS, Configuration
from cflow_lab.session.live.writing import PROMPT_TOKENS, require_prompt
from cflow_lab.session.original import Original, Outline
from cflow_lab.session.questions import LOGIT_SETTINGS, affordable_tokens, writer_options
from cflow_lab.session.results import question
from cflow_lab.session.scores import Candidate, NextToken
from cflow_lab.session.shelf import Shelf
from cflow_lab.session.subject import Subject
from cflow_lab.session.texts import Corpus
from cflow_lab.session.worker import Job

CONTEXT = 128  # short windows, so that a few hundred tokens come from several documents
# What the original depends on when it is rounded like the subject. No knob is among them.
ORIGINAL_SETTINGS = ("preset", "model", "quant", "activations")
COUNT_ROUNDING = "count the rounding too"
_QUICK_TOKENS, _CANDIDATES = 2048, 8

Change = tuple[tuple[str, Any], ...]  # keywords of `cflow.sensitivity`


def scoring_options(subject: Subject) -> dict[str, Any]:
    """An emulated slow disk changes no logit, and would only make the user wait. Activations are
    int8 by default wherever the weights allow it, and an original in f32 does not."""
    options = dict(writer_options(subject))
    options.pop("disk_gb_per_second", None)
    if options["activations"] == "int8":
        del options["activations"]
    return options


def tokens_to_score(model: Model, share: float = 1) -> int:
    """A `share` of 1 takes seconds. For the smallest models it takes less than one."""
    return min(affordable_tokens(model, share), int(share * _QUICK_TOKENS))


@question("Opening the original model", depends_on=("preset", "model"))
def outline(_: Subject, __: Job, original: Original) -> Outline:
    model = original.stored()
    return Outline(model.spec, model.quant, model.layout().size_bytes, model.origin)


def _reference(subject: Subject, original: Original, as_stored: bool) -> Model:
    assert subject.writer
    alike = original.rounded_like(subject)
    if not as_stored or (stored := original.stored()).quant == alike.quant:
        return alike
    remedy = f"Switch off “{COUNT_ROUNDING}”, so that no second copy is needed."
    require_memory(stored.layout().size_bytes, f"The original model in {stored.quant}", remedy)
    return stored


@question("Comparing with the original model", depends_on=LOGIT_SETTINGS)
def divergence(
    subject: Subject, job: Job, original: Original, as_stored: bool, text: Corpus, share: int
) -> Divergence:
    """A `share` of 0 is the whole text."""
    assert subject.writer
    reference = _reference(subject, original, as_stored)
    return cflow.divergence(
        subject.writer.model,
        reference,
        text.documents,
        context=reference.spec.context_within(CONTEXT),
        max_tokens=tokens_to_score(reference, share) if share else None,
        progress=job,
        **scoring_options(subject),
    )


@question("Comparing an earlier setting with the original model")
def earlier_divergence(
    now: Subject, job: Job, shelf: Shelf, earlier: "Earlier", *arguments: Any
) -> Divergence:
    """For settings that were tried while another view was in sight."""
    settings = earlier.configuration.settings
    is_open = (settings.model, settings.quant) == (now.settings.model, now.settings.quant)
    if is_open and settings.model:  # the tiles that are in memory give the same logits
        tile = {name: getattr(now.settings, name) for name in ("tile_rows", "tile_columns")}
        settings = settings.replace(**tile)
    else:  # the workbench's own shelf would drop the weights that are being timed
        own, shelf = shelf.own, Shelf()
        shelf.own = own
    subject = shelf.subject(settings)
    require(
        subject.file_version == earlier.configuration.file_version,
        "An earlier setting cannot be measured any more, because its file has changed.",
    )
    return divergence.compute(subject, job, *arguments)


class Earlier:
    """A configuration as a question's argument, which has to be hashable."""

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration

    def __hash__(self) -> int:
        return hash(self.configuration.key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Earlier) and self.configuration.same_as(other.configuration)


@question("Reading the prompt with both models", depends_on=(*LOGIT_SETTINGS, *TEXT_SETTINGS))
def next_token(subject: Subject, job: Job, original: Original, as_stored: bool) -> NextToken:
    assert subject.writer
    model, prompt = subject.writer.model, subject.settings.prompt
    require_prompt(subject)
    ids = prompt_ids(model, prompt, model.spec.context_within(PROMPT_TOKENS), chat=subject.is_chat)

    def log_probabilities(of: Model) -> Any:
        options = scoring_options(subject)
        with cflow.Engine(of, context=len(ids), progress=job, **options) as engine:
            logits = engine.sequence().append(ids).astype(float)  # [vocab]
        return logits - np.logaddexp.reduce(logits)

    log_q = log_probabilities(model)
    log_p = log_probabilities(_reference(subject, original, as_stored))
    p, q = np.exp(log_p), np.exp(log_q)
    # Each model's own favourite is shown, however unsure of it that model is.
    ranked = dict.fromkeys([p.argmax(), q.argmax(), *np.argsort(-np.maximum(p, q))[:_CANDIDATES]])
    shown = sorted(map(int, list(ranked)[:_CANDIDATES]), key=lambda token: -p[token])
    candidates = [
        Candidate(token, _token_text(model, ids[-1], token), float(p[token]), float(q[token]))
        for token in shown
    ]
    return NextToken(tuple(candidates), max(float(p @ (log_p - log_q)), 0.0))


def _token_text(model: Model, previous: int, token: int) -> str:
    """It is decoded after another token, since some tokenizers drop a text's first space."""
    assert model.tokenizer
    before, both, alone = (
        model.tokenizer.decode(ids, skip_special_tokens=False)
        for ids in ([previous], [previous, token], [token])
    )
    return str(both[len(before) :] if both.startswith(before) else alone)


@question("Changing one layer at a time", depends_on=ORIGINAL_SETTINGS)
def sensitivity(
    subject: Subject, job: Job, original: Original, change: Change, text: Corpus
) -> list[dict[str, Any]]:
    model = original.rounded_like(subject)
    table = cflow.sensitivity(
        model,
        text.documents,
        context=model.spec.context_within(CONTEXT),
        max_tokens=tokens_to_score(model, 0.5),
        progress=job,
        **dict(change),
        **scoring_options(subject),
    )
    return list(table.to_dict("records"))
