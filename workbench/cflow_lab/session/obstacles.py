"""When a setting does not apply, and the reason that its disabled control gives."""

from cflow.quants.formats import all_floats
from cflow_lab.session.declaration import Obstacle
from cflow_lab.session.wiring import DELAYS, reading_of

OWN_MODEL: Obstacle = (lambda s: s.settings.model, "Empty the model box to choose a preset.")
NO_EXPERTS: Obstacle = (lambda s: not s.graph.has_experts, "This model has no experts.")
NO_DENSE: Obstacle = (lambda s: "dense_delay" not in s.graph.knobs, "This model has no dense FFN.")
NO_TILES: Obstacle = (lambda s: s.settings.row_major, "Row-major has no tiles.")
NO_TEXT: Obstacle = (lambda s: not s.writer, "This model cannot write text.")
STAND_IN_WRITES: Obstacle = (
    lambda s: not s.writes_itself,
    "Random weights write no text worth guessing. Set size to tiny, or open a model.",
)
CANNOT_REWIND: Obstacle = (
    lambda s: not s.graph.rewind_positions,
    "This model's state cannot take back a wrong guess.",
)
NO_TEMPLATE: Obstacle = (lambda s: not s.can_chat, "This model has no chat template.")
ALL_FLOATS: Obstacle = (lambda s: all_floats(s.model.quant), "Float weights take f32 activations.")
NO_DISK: Obstacle = (lambda s: not s.on_disk, "Nothing is on disk. Set storage to disk first.")
CHOSEN_FOR_YOU: Obstacle = (
    lambda s: s.fills_memory,
    "It follows from the memory. To choose it, set storage to disk.",
)
NO_BIAS: Obstacle = (lambda s: not s.spec.cache_bias, "No expert is preferred. Set a bias first.")
NONE_LATE: Obstacle = (lambda s: not s.spec.expert_delay, "No experts are late. Raise δe first.")
NO_DELAYS: Obstacle = (
    lambda s: not any(s.can_delay(knob) for knob in DELAYS),
    "No block of this model can be delayed.",
)
OTHER_WIRING: Obstacle = (lambda s: not reading_of(s.spec), "This model has a wiring of its own.")


def ignored(knob: str) -> Obstacle:
    return (lambda s: s.ignores(knob), "This model's wiring ignores that delay or routing.")
