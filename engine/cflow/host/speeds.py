"""How fast a computer is, in the terms that the cost model uses."""

from dataclasses import dataclass, field

from cflow.errors import check_number
from cflow.fields import PositiveFloat, check_fields


@dataclass(frozen=True)
class Speeds:
    """What the cost model needs to know. Rates are for one core unless they say "shared"."""

    core_gb_per_second: PositiveFloat  # from RAM
    shared_gb_per_second: PositiveFloat  # from RAM, all cores together
    cache_gb_per_second: tuple[PositiveFloat, ...]  # from each level
    usable_cache_share: PositiveFloat  # of a shared cache; neighbours on a server take the rest
    crowded_core_share: PositiveFloat  # of its speed that a core keeps while the others work too
    # Weights that a kernel can digest, by its name. A dict has no hash, and a machine needs one.
    kernel_gb_per_second: dict[str, PositiveFloat] = field(hash=False)
    wait_seconds: PositiveFloat  # from one worker's signal until another starts
    small_task_seconds: PositiveFloat  # a norm, a RoPE or a route
    step_seconds: PositiveFloat  # Python's part in each token
    attend_seconds: PositiveFloat  # for each cached value that attention multiplies
    disk_gb_per_second: PositiveFloat
    disk_read_seconds: PositiveFloat  # for each read, whatever its size
    disk_latency_seconds: PositiveFloat
    basis: str  # "measured", or where the figures come from
    # The share of its own arithmetic that is left when work shares a load from memory:
    grouped_token_share: PositiveFloat = 0.6  # for a token, when four are multiplied by one tile
    grouped_query_share: PositiveFloat = 0.4  # for a KV head's second query head, and later ones
    # What a kernel takes to end one row and begin the next:
    row_seconds: PositiveFloat = 5e-9  # of a row-major matrix
    tile_row_seconds: PositiveFloat = 2e-10  # of a tile
    one_stream_share: PositiveFloat = 1.0  # of a core's speed from RAM, with one read stream

    def __post_init__(self) -> None:
        check_fields(self)
        for name, rate in self.kernel_gb_per_second.items():
            check_number(f"The speed of the kernel {name!r}", rate, 0, above=True)


def assumed_speeds(
    *, core: float, shared: float, caches: tuple[float, ...], digest: float, disk: float
) -> Speeds:
    """The speeds of a computer that has not been measured, from five figures in GB/s. `digest` is
    for Q4_0 tiles with int8 activations. The other kernels are in proportion."""
    shares = {
        "q4_0 × int8": 1,
        "q8_0 × int8": 1.3,
        "q4_0 × f32": 0.2,
        "q8_0 × f32": 0.4,
        "f32 × f32": 1.5,
        "ternary × int8": 0.55,
        "ternary × f32": 0.09,
    }
    kernels = {name: digest * share for name, share in shares.items()}
    kernels |= {f"{name}, row-major": rate / 2 for name, rate in kernels.items()}
    return Speeds(
        core_gb_per_second=core,
        shared_gb_per_second=shared,
        cache_gb_per_second=caches,
        usable_cache_share=1.0,
        crowded_core_share=1.0,
        kernel_gb_per_second=kernels,
        wait_seconds=3e-7,
        small_task_seconds=5e-7,
        step_seconds=5e-6,
        attend_seconds=5e-11,
        disk_gb_per_second=disk,
        disk_read_seconds=2e-5,
        disk_latency_seconds=1e-4,
        basis="assumed",
    )
