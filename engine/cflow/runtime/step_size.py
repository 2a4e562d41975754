"""How many tokens one step takes of a prompt, and the memory that the step's buffers need."""

from cflow.model.graph import Graph
from cflow.model.nodes import STEP_POSITIONS
from cflow.plan.plan import Arena, Plan
from cflow.plan.planner import make_plan
from cflow.runtime.disk.expert_cache import frame_bytes, frames_in_use
from cflow.runtime.options import Options
from cflow.weights.layout import Layout

PROMPT_TOKENS = 64
LONGEST_STEP_TOKENS = STEP_POSITIONS
_EXPERT_TOKENS = 16  # with so many for each expert, arithmetic hides the time to read its weights


def prompt_plan(
    graph: Graph, layout: Layout, options: Options, frames: int = 0, room_bytes: float = 2.0**62
) -> Plan:
    """The plan for prompts, beside a cache of so many `frames`. Its steps are halved until their
    buffers fit in `room_bytes`: from the disk, many tokens choose all of a layer's experts."""
    # From the disk a step reads each expert once, so the fewer the steps, the less is read.
    tokens = _tokens_from_ram(graph) if options.storage == "ram" else LONGEST_STEP_TOKENS
    while True:
        plan = make_plan(graph, layout, options, tokens)
        if tokens == 1 or buffer_bytes(plan, frames) <= room_bytes:
            return plan
        tokens //= 2


def _tokens_from_ram(graph: Graph) -> int:
    """A step's tokens are spread over the experts, so a mixture of many takes longer steps."""
    spread = max((node.experts / node.chosen for node in graph.routed_nodes), default=1)
    tokens = PROMPT_TOKENS
    while tokens < min(_EXPERT_TOKENS * spread, LONGEST_STEP_TOKENS):
        tokens *= 2
    return tokens


def buffer_bytes(plan: Plan, frames: int) -> int:
    """The RAM that a plan's buffers will take. Experts are read into the plan's own buffers only
    when the cache has no frame for them."""
    size_bytes = plan.sizes[Arena.STATE] + plan.sizes[Arena.DISK_BUFFERS]
    if frames < frames_in_use(plan):
        return size_bytes
    fetches = (task.fetch for task in plan.tasks if task.fetch and not task.guess)
    untouched = {fetch.target: fetch.count for fetch in fetches if fetch.assignments}
    return size_bytes - sum(untouched.values()) * frame_bytes(plan.layout)
