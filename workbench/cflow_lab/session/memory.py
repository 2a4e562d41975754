"""How much memory the workbench may take, and whether a model fits in it."""

from cflow import Model
from cflow.host.limits import process_bytes, room_bytes, total_bytes
from cflow.runtime.storage import place_within
from cflow.weights.tiles import Tile
from cflow_lab.session.configuration import SMALL_BYTES
from cflow_lab.session.settings import Settings

WORKBENCH_BYTES = 500e6  # Jupyter, the compiler and the logits, beside the weights
CHAT_TOKENS = 4096  # the context of a chat


def budget_bytes(settings: Settings) -> int:
    """The most that the process may take: the budget, or else all that the computer has."""
    return min(settings.ram_bytes or total_bytes(), total_bytes())


class Memory:
    """The room for one workbench's models. The engine's own rule decides what fits in it.

    An Engine goes by what is free at the moment. But new settings are judged while the earlier
    ones' weights and engines are still in RAM, and those will be freed, whereas the notebook's own
    data will not. To tell them apart, the process is measured while it holds no large model.
    """

    def __init__(self) -> None:
        self._notebook_bytes = 0  # of the process, without this workbench's large models
        self._holds_large_model = False

    def note_opened(self, model: Model, tile: Tile) -> None:
        """Take note of the model of some new settings, before any engine is made for them."""
        size_bytes = model.layout(tile).size_bytes
        is_large = size_bytes >= SMALL_BYTES
        if self._holds_large_model:
            self._notebook_bytes = min(self._notebook_bytes, process_bytes())
        else:
            # A model that was made in a cell may bring its tiles, which take no further room.
            graph = model.spec.graph
            is_loaded = is_large and graph.has_experts and model.weights.keep_only(graph, tile)
            self._notebook_bytes = process_bytes() - is_loaded * size_bytes
        self._holds_large_model = is_large

    def leaves_experts_on_disk(self, model: Model, settings: Settings) -> bool:
        """Whether storage="auto" does that, for an engine with the KV cache of a chat.

        `place_within` sets aside what a fresh Python takes. This process has paid for that already,
        so it is the margin for the compiler and the logits.
        """
        limit = min(budget_bytes(settings), room_bytes() + process_bytes())
        context = max(model.spec.context_within(CHAT_TOKENS), settings.position + 1)
        # Each engine sizes its own cache later. Doing that here too would take up to a second.
        options = {"tile": settings.tile, "context": context, "expert_cache_bytes": 0}
        placed = place_within(model, limit - self._notebook_bytes, **options)
        return placed.options.storage != "ram"
