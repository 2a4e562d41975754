"""How much memory the workbench may take, and whether a model fits in it."""

from cflow import Model
from cflow.host.limits import available_bytes, process_bytes, total_bytes
from cflow.runtime.footprint import state_bytes
from cflow.runtime.options import options_for
from cflow_lab.session.settings import Settings

WORKBENCH_BYTES = 500e6  # Jupyter, the compiler and the logits, beside the weights
CHAT_TOKENS = 4096  # the context of a chat


def budget_bytes(settings: Settings) -> int:
    """The most that the process may take: the budget, or else all that the computer has."""
    return min(settings.ram_bytes or total_bytes(), total_bytes())


def fits_in_ram(model: Model, settings: Settings) -> bool:
    """Whether the whole model fits, with the KV cache of a chat.

    An Engine decides that by what is free at the moment. Here the answer has to hold for all the
    engines of some settings, so what the earlier settings' engines still hold counts as free.
    """
    room = min(budget_bytes(settings), available_bytes() + process_bytes()) - WORKBENCH_BYTES
    context = max(model.spec.context_within(CHAT_TOKENS), settings.position + 1)
    states = state_bytes(model.spec.graph, options_for(model, context=context))
    return model.layout(settings.tile).size_bytes + states <= room
