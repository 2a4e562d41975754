"""The runtime's knobs, checked once."""

from dataclasses import dataclass, field
from typing import Any

from cflow.errors import check_choice, check_int, check_number, require, use_plain_numbers
from cflow.host.limits import usable_cores
from cflow.simd.jit import instruction_set
from cflow.weights.tiles import Tile, check_tile

ACTIVATIONS = ("int8", "f32")
SCHEDULES = ("dataflow", "barrier", "decoupled")
STORAGES = ("ram", "disk", "disk_blocking")
DEFAULT_CONTEXT = 2048
MAX_THREADS = 256
_THREAD_BYTES = 1_000_000  # a worker has to stream this much a token to be worth its waits


def default_prefetch_bytes() -> int:
    """A faster kernel needs a longer lead. These did best on a Zen 5 and on a Zen 3."""
    return 6144 if instruction_set() == "avx512_vnni" else 3072


def default_read_streams(activations: str) -> int:
    """Two, where that was timed and won. f32 activations are read as the paper reads them."""
    return 2 if activations == "int8" and instruction_set() == "avx2" else 1


def kv_value_bytes(quant: str) -> int:
    """The KV cache holds float32 for float32 weights, and otherwise float16."""
    return 4 if quant == "f32" else 2


@dataclass(frozen=True, kw_only=True)
class Options:
    threads: int
    tile: Tile
    activations: str
    kv_bytes: int  # of one cached value
    schedule: str = "dataflow"
    storage: str = "ram"
    stream: str = "experts"
    disk_gb_per_second: float | None = None
    context: int = DEFAULT_CONTEXT
    sequences: int = 1
    prefetch_bytes: int = field(default_factory=default_prefetch_bytes)
    read_streams: int = 1
    pin: bool = False
    ternary_kernel: str = "multiply"
    kv_layout: str = "blocks"

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        check_int("threads", self.threads, 1, MAX_THREADS)
        check_int("context", self.context, 1, 1 << 24)
        check_int("sequences", self.sequences, 1, 64)
        check_int("prefetch_bytes", self.prefetch_bytes, 0, 1 << 24)
        check_int("read_streams", self.read_streams, 1, 2)
        object.__setattr__(self, "tile", check_tile(self.tile))
        check_choice("activations", self.activations, ACTIVATIONS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("storage", self.storage, STORAGES)
        check_choice("stream", self.stream, ("experts", "all"))
        check_choice("ternary_kernel", self.ternary_kernel, ("multiply", "lookup"))
        check_choice("kv_layout", self.kv_layout, ("blocks", "strided"))
        check_choice("pin", self.pin, (True, False))
        if self.disk_gb_per_second is not None:
            check_number("disk_gb_per_second", self.disk_gb_per_second, 1e-4)
        require(
            self.ternary_kernel != "lookup"
            or (self.activations == "int8" and not isinstance(self.tile, str)),
            "The lookup kernel needs tiles and int8 activations. Leave ternary_kernel out.",
        )
        require(
            self.storage != "ram" or (self.stream == "experts" and not self.disk_gb_per_second),
            "stream and disk_gb_per_second apply only to the disk. Add storage='disk'.",
        )

    @classmethod
    def resolve(
        cls,
        quant: str,
        weight_bytes: int,
        stored_tile: Tile,
        cores: int | None = None,
        **given: Any,
    ) -> "Options":
        """Fill in what was left to us, for a model whose matrices are in `quant`."""
        chosen = {key: value for key, value in given.items() if value is not None}
        if isinstance(tile := chosen.get("tile", "stored"), str) and tile == "stored":
            chosen["tile"] = stored_tile
        chosen.setdefault(
            "threads",
            max(1, min(cores or usable_cores(), MAX_THREADS, weight_bytes // _THREAD_BYTES)),
        )
        chosen.setdefault("activations", "f32" if quant == "f32" else "int8")
        chosen.setdefault("read_streams", default_read_streams(chosen["activations"]))
        require(
            quant != "f32" or chosen["activations"] != "int8",
            "int8 activations need quantised weights. Use activations='f32', or quant='q8_0'.",
        )
        return cls(kv_bytes=kv_value_bytes(quant), **chosen)
