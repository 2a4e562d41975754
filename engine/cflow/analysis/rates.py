"""The rates that the cost model is made of: how fast a machine moves bytes and multiplies them."""

import math

from cflow.analysis.beliefs import Range
from cflow.analysis.model_bytes import ModelBytes
from cflow.errors import require
from cflow.host.machine import Machine, Speeds
from cflow.kernels.groups import GROUP
from cflow.quants import f32, q4_0
from cflow.quants.formats import QUANTS

TIMED_COLUMNS = 1024  # of the matrix on which a kernel's speed is measured
# A weight's arithmetic with int8 activations, where one in Q4_0 costs 1. Timed on a Zen 5,
# and those of the second line on a Zen 3.
_WORK_PER_WEIGHT = {"q5_0": 1.15, "q4_k": 1.5, "q5_k": 1.8, "q6_k": 2.0}
_WORK_PER_WEIGHT |= {"mxfp4": 1.15, "iq4_nl": 1.2, "iq4_xs": 1.3, "q3_k": 1.3, "q2_k": 1.25}
# With float weights a token alone waits for its own sums, and in a group it costs only this share
# of that. Timed on a Zen 3.
_FLOAT_TOKEN_SHARE = 0.5


def kernel_name(quant: str, activations: str, row_major: bool) -> str:
    name = f"{quant} × {QUANTS[quant].activations(activations)}"
    return f"{name}, row-major" if row_major else name


def kernel_gb_per_second(speeds: Speeds, quant: str, activations: str, row_major: bool) -> float:
    """The speed of a format's kernel. If the machine lists none, it is in proportion to Q4_0's,
    or for floats to f32's."""
    rates = speeds.kernel_gb_per_second
    if (name := kernel_name(quant, activations, row_major)) in rates:
        return rates[name]
    usual = f32.QUANT if QUANTS[quant].is_float else q4_0.QUANT
    stand_in = kernel_name(usual.name, QUANTS[quant].activations(activations), row_major)
    require(stand_in in rates, f"The machine's kernel_gb_per_second lacks {stand_in!r}.")
    work = _WORK_PER_WEIGHT.get(quant, 1) if activations == "int8" else 1
    return rates[stand_in] * QUANTS[quant].bytes_per_weight / usual.bytes_per_weight / work


def memory_rate(
    machine: Machine,
    working_set_bytes: float,
    threads: int,
    streaming: int,
    *,
    one_stream: bool = False,
) -> float:
    """The bytes a second that each of `streaming` cores gets, going round and round a working set.
    With `one_stream`, a core has fewer reads under way than it could, and gets less from RAM."""
    speeds = machine.speeds
    assert speeds
    seconds, served = 0.0, 0.0
    for cache, rate in zip(machine.caches, speeds.cache_gb_per_second, strict=True):
        capacity = cache.size_bytes * (speeds.usable_cache_share if cache.shared else threads)
        # Going round a set larger than the cache, strict LRU would never hit. Real ones fade out.
        hits = max(min(1.0, capacity / working_set_bytes) ** 2, served)
        scaling = speeds.crowded_core_share if streaming > 1 else 1
        seconds = seconds + (hits - served) / (rate * scaling)
        served = hits
    core = speeds.core_gb_per_second * (speeds.one_stream_share if one_stream else 1)
    from_ram = min(core, speeds.shared_gb_per_second / streaming)
    return 1e9 / (seconds + (1 - served) / from_ram)


def memory_roof(
    machine: Machine, threads: int, sizes: ModelBytes[int | None], hit_rates: Range
) -> Range | None:
    """The tokens a second if moving their bytes were all the work, or None if those are unknown.

    This limit is all that can be said without a plan. It is given for each of two
    `hit_rates`, beyond which a token's experts first come from the disk.
    """
    assert machine.speeds
    if not (sizes.stored_bytes and sizes.weight_bytes) or sizes.kv_cache_bytes is None:
        return None
    rate = threads * memory_rate(machine, sizes.stored_bytes, threads, threads)
    streaming = (sizes.weight_bytes + sizes.kv_cache_bytes) / rate
    reading_all = (sizes.expert_bytes or 0) / (1e9 * machine.speeds.disk_gb_per_second)
    low, high = (1 / (streaming + reading_all * (1 - hit_rate)) for hit_rate in hit_rates)
    return low, high


def batch_cost(speeds: Speeds, quant: str, tokens: int) -> float:
    """The arithmetic of a step of so many tokens, where a token alone costs 1."""
    if QUANTS[quant].is_float:
        return max(tokens * _FLOAT_TOKEN_SHARE, min(tokens, 1))
    # Up to GROUP tokens share one unpacking of the weights, which costs 1 - own, and each of them
    # adds `own`. A machine's speeds describe four tokens: 4 × share = (1 - own) + 4 × own.
    own = max((4 * speeds.grouped_token_share - 1) / 3, 0.05)
    return math.ceil(tokens / GROUP) * (1 - own) + tokens * own


def routed_cost(speeds: Speeds, quant: str, tokens: int, chance: float) -> float:
    """The mean of `batch_cost`, for an expert that each token chooses with that chance."""
    return sum(
        math.comb(tokens, count)
        * chance**count
        * (1 - chance) ** (tokens - count)
        * batch_cost(speeds, quant, count)
        for count in range(tokens + 1)
    )


def sharing_cost(speeds: Speeds, sharers: int) -> float:
    """The cost of a multiply when so many share each load, as query heads share a key or a value.
    A multiply with a load of its own costs 1."""
    return (1 + (sharers - 1) * speeds.grouped_query_share) / sharers
