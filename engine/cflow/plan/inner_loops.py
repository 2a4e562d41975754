"""Which inner loops a plan's matvecs call. Only those are compiled."""

from cflow.kernels import lookup
from cflow.kernels.arithmetic import Arithmetic, arithmetic_of
from cflow.kernels.groups import GROUP, group_kernel
from cflow.kernels.panels import tile_kernel
from cflow.kernels.row_major import row_major_kernel
from cflow.kernels.twins import twin_group_kernel, twin_kernel
from cflow.plan.plan import Plan
from cflow.quants.formats import QUANTS
from cflow.simd.jit import Kernel

_TWIN_TOKENS = 4  # with more to serve, arithmetic is the limit, and a second stream gains nothing


def inner_loops(plan: Plan, quant: str, *, routed: bool) -> list[Kernel | None]:
    """At each index up to GROUP, the loop that serves so many tokens at once."""
    loops: list[Kernel | None] = [None] * (1 + GROUP)
    if isinstance(plan.layout.tile, str):
        loops[1] = row_major_kernel(quant, QUANTS[quant].activations(plan.options.activations))
    else:
        loops[1] = tile_kernel(_arithmetic(plan, quant))
    for count in _group_sizes(plan, quant, routed=routed):
        loops[count] = group_kernel(_arithmetic(plan, quant), count)
    return loops


def _arithmetic(plan: Plan, quant: str) -> Arithmetic:
    if lookup.applies(quant, plan.options.ternary_kernel):
        return lookup.ARITHMETIC
    return arithmetic_of(quant, QUANTS[quant].activations(plan.options.activations))


def has_groups(plan: Plan, quant: str) -> bool:
    """Whether several tokens can share the unpacking of weights in that format."""
    return not isinstance(plan.layout.tile, str) and _arithmetic(plan, quant).by_tokens is not None


def _group_sizes(plan: Plan, quant: str, *, routed: bool) -> list[int]:
    """The numbers of tokens that get a loop. A small step that is always full needs a loop for just
    its own size. Any other number of tokens, such as those that chose one expert, is made up of
    powers of two."""
    parts = _arithmetic(plan, quant).by_tokens
    if not (parts and has_groups(plan, quant)):
        return []
    most = parts.most_tokens or GROUP
    sizes = {min(plan.tokens, most)}
    if routed or plan.tokens > most or not plan.options.has_exact_steps:
        sizes |= {size for size in (2, 4) if size < plan.tokens}
    return sorted(sizes - {1})


def twin_loop(plan: Plan, quant: str, *, for_all_tokens: bool) -> Kernel | None:
    """The loop for two read streams. It serves a fixed number of tokens, so in a step of several
    it is only for a matrix that multiplies them all."""
    options = plan.options
    if options.read_streams == 1 or isinstance(plan.layout.tile, str):
        return None
    if plan.tokens > 1:
        is_full = for_all_tokens and options.has_exact_steps
        if is_full and plan.tokens <= _TWIN_TOKENS and has_groups(plan, quant):
            return twin_group_kernel(_arithmetic(plan, quant), plan.tokens)
        return None
    return twin_kernel(_arithmetic(plan, quant))
