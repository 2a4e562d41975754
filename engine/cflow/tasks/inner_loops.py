"""Which loops of `kernels/panels.py` a plan's matvecs call. Only those are compiled."""

from cflow.kernels import lookup
from cflow.kernels.panels import GROUP, Kernel, group_kernel, tile_kernel, twin_kernel
from cflow.kernels.row_major import row_major_kernel
from cflow.quants.formats import QUANTS
from cflow.tasks.plan import Plan


def inner_loops(plan: Plan, quant: str, *, routed: bool) -> list[Kernel | None]:
    """At each index up to GROUP, the loop that serves so many tokens at once."""
    loops: list[Kernel | None] = [None] * (1 + GROUP)
    activations = QUANTS[quant].activations(plan.options.activations)
    if isinstance(plan.layout.tile, str):
        loops[1] = row_major_kernel(quant, activations)
    elif lookup.applies(quant, plan.options.ternary_kernel):
        loops[1] = lookup.kernels()[0]
    else:
        loops[1] = tile_kernel(quant, activations)
    for count in _group_sizes(plan, quant, routed=routed):
        loops[count] = group_kernel(quant, count)
    return loops


def has_groups(plan: Plan, quant: str) -> bool:
    """Whether several tokens can share the unpacking of weights in that format."""
    return not (
        isinstance(plan.layout.tile, str)
        or lookup.applies(quant, plan.options.ternary_kernel)
        or QUANTS[quant].activations(plan.options.activations) == "f32"
    )


def _group_sizes(plan: Plan, quant: str, *, routed: bool) -> list[int]:
    """A small step that is always full needs a loop for just its own size. Any other number of
    tokens, such as those that chose one expert, is made up of powers of two."""
    if not has_groups(plan, quant):
        return []
    sizes = {min(plan.tokens, GROUP)}
    if routed or plan.tokens > GROUP or not plan.options.has_exact_steps:
        sizes |= {size for size in (2, 4) if size < plan.tokens}
    return sorted(sizes - {1})


def twin_loop(plan: Plan, quant: str) -> Kernel | None:
    """The loop for two read streams. With several tokens to serve, memory is not the limit."""
    options = plan.options
    if options.read_streams == 1 or plan.tokens > 1 or isinstance(plan.layout.tile, str):
        return None
    if lookup.applies(quant, options.ternary_kernel):
        return lookup.kernels()[1]
    return twin_kernel(quant, QUANTS[quant].activations(options.activations))
