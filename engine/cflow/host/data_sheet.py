"""A computer as a shop describes it, and the speeds that we assume from that."""

import re
from dataclasses import dataclass
from typing import Annotated

from cflow.errors import brief, check_int, check_number, require
from cflow.fields import Meta, check_fields
from cflow.host.speeds import Speeds, assumed_speeds
from cflow.host.units import GIB

_MEMORY_TYPE = re.compile(r"(LP)?DDR[2-6][XL]?[- ]?(?P<transfers>\d{3,5})", re.IGNORECASE)
_CHANNEL_BYTES = 8  # that a channel of 64 bits moves in one transfer
_REACHED_SHARE = 0.75  # of the memory's peak, by all cores together
_CORE_GB_PER_SECOND = 20  # one core can wait for only so many cache lines at a time
_CACHE_BYTES_PER_CYCLE = (56, 28, 14)
_DIGESTED_BYTES_PER_CYCLE = 6  # of Q4_0 weights, with 256-bit vectors
Cores = Annotated[int, Meta(ge=1, le=256)]


def ram_bytes_of(ram_gb: float) -> int:
    return round(check_number("ram_gb", ram_gb, 0.01, 100_000) * GIB)


@dataclass(frozen=True, kw_only=True)
class DataSheet:
    """The figures of a computer that its seller gives."""

    name: str = "the described machine"
    cores: Cores  # physical ones, and on a hybrid CPU only the performance cores
    ghz: Annotated[float, Meta(ge=0.1, le=10)]  # with all of them busy
    ram_gb: float  # as RAM is sold, in units of 2³⁰ bytes
    memory_gb_per_second: Annotated[float, Meta(ge=0.1, le=5000)] | None = None  # the peak
    memory: str | None = None  # or its type, such as "DDR4-3200"
    channels: int = 2  # of 64 bits each
    disk_gb_per_second: Annotated[float, Meta(ge=0.001, le=100)] = 2.0

    def __post_init__(self) -> None:
        check_int("channels", self.channels, 1, 64, "of 64 bits each")
        check_fields(self)
        require(
            (self.memory is None) != (self.memory_gb_per_second is None),
            "Give either memory_gb_per_second, or memory, such as 'DDR4-3200', with its channels.",
        )

    def peak_gb_per_second(self) -> float:
        if self.memory_gb_per_second:
            return self.memory_gb_per_second
        match = _MEMORY_TYPE.fullmatch(str(self.memory).strip())
        require(
            match,
            "memory must be a type with its speed, such as 'DDR4-3200' or 'LPDDR5X-7500', not "
            f"{brief(self.memory)}.",
        )
        assert match
        return int(match["transfers"]) * _CHANNEL_BYTES * self.channels / 1000  # from MT/s

    def speeds(self) -> Speeds:
        shared = _REACHED_SHARE * self.peak_gb_per_second()
        return assumed_speeds(
            core=min(shared, _CORE_GB_PER_SECOND),
            shared=shared,
            caches=tuple(self.ghz * size for size in _CACHE_BYTES_PER_CYCLE),
            digest=self.ghz * _DIGESTED_BYTES_PER_CYCLE,
            disk=self.disk_gb_per_second,
        )
