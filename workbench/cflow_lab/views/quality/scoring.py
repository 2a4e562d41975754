"""Which original the Quality tab compares with, and on how many tokens."""

from cflow import Model
from cflow.host.limits import require_memory
from cflow_lab.session.jobs import Job
from cflow_lab.session.original import Original, Outline
from cflow_lab.session.questions import affordable_tokens
from cflow_lab.session.results import question
from cflow_lab.session.rounding import ROUNDINGS
from cflow_lab.session.subject import Subject

# What the original depends on when it is rounded like the subject. No knob is among them.
ORIGINAL_SETTINGS = ("preset", "model", *ROUNDINGS, "activations")
COUNT_ROUNDING = "count the rounding too"
_QUICK_TOKENS = 2048


def tokens_to_score(model: Model, share: float = 1) -> int:
    """How many tokens to score. It is `affordable_tokens`, for views that score several models. The
    smallest models read fewer, so that each takes less than a second."""
    return min(affordable_tokens(model, share), int(share * _QUICK_TOKENS))


@question("Opening the original model", depends_on=("preset", "model"))
def original_outline(_: Subject, __: Job, original: Original) -> Outline:
    model = original.stored()
    return Outline(
        model.spec, model.quant, model.layout().size_bytes, model.is_rewired, model.is_repaired
    )


def reference_model(subject: Subject, original: Original, as_stored: bool) -> Model:
    assert subject.writer
    alike = original.rounded_like(subject)
    if not as_stored:
        return alike
    stored = original.stored()
    if stored.quant == alike.quant and not subject.expert_quant:
        return alike
    remedy = f"Switch off “{COUNT_ROUNDING}”, so that no second copy is needed."
    require_memory(stored.layout().size_bytes, f"The original model in {stored.quant}", remedy)
    return stored
