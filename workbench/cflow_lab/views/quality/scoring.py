"""How the Quality tab runs the current model and the original, and on how many tokens."""

from typing import Any

from cflow.host.limits import require_memory
from cflow.weights.model import Model
from cflow_lab.session.jobs import Job
from cflow_lab.session.original import Original, Outline
from cflow_lab.session.questions import affordable_tokens, writer_options
from cflow_lab.session.results import question
from cflow_lab.session.subject import Subject

CONTEXT = 128  # short windows, so that a few hundred tokens come from several documents
# What the original depends on when it is rounded like the subject. No knob is among them.
ORIGINAL_SETTINGS = ("preset", "model", "quant", "activations")
COUNT_ROUNDING = "count the rounding too"
_QUICK_TOKENS = 2048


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
def original_outline(_: Subject, __: Job, original: Original) -> Outline:
    model = original.stored()
    return Outline(
        model.spec, model.quant, model.layout().size_bytes, model.is_rewired, model.is_repaired
    )


def reference_model(subject: Subject, original: Original, as_stored: bool) -> Model:
    assert subject.writer
    alike = original.rounded_like(subject)
    if not as_stored or (stored := original.stored()).quant == alike.quant:
        return alike
    remedy = f"Switch off “{COUNT_ROUNDING}”, so that no second copy is needed."
    require_memory(stored.layout().size_bytes, f"The original model in {stored.quant}", remedy)
    return stored
