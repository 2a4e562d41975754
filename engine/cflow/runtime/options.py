"""The Engine's options. Each is declared once, as a field of `Options`.

Its keyword, its check, its line in `help(Engine)`, its flag and its sweep key all follow from that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from cflow.errors import check_choice, check_int, check_number, require
from cflow.fields import check_fields
from cflow.host.limits import usable_cores
from cflow.host.units import parse_size
from cflow.quants.formats import all_floats
from cflow.runtime.disk.policies import DEFAULT_POLICY, Policy, check_policy
from cflow.simd.jit import instruction_set, target_features
from cflow.weights.model import Model, check_model
from cflow.weights.tiles import Tile, check_tile

ACTIVATIONS = ("int8", "f32")
SCHEDULES = ("dataflow", "barrier", "decoupled")
STORAGES = ("auto", "ram", "disk", "disk_blocking")
DEFAULT_CONTEXT = 2048
MAX_THREADS = 256
DISK_OPTIONS = ("disk_gb_per_second", "expert_cache_bytes", "lookahead")  # and stream="all"
MAX_LOOKAHEAD = 16  # in layers
_PREFETCH_BYTES = 9216  # a pair of Q4_0 panels in the default tile: the best on Zen 3 and Zen 5
_THREAD_BYTES = 1_000_000  # a worker has to stream this much a token to be worth its waits


def default_read_streams(quant: str, activations: str) -> int:
    """The number of read streams. It is two where that was timed and won: with AVX2, and on recent
    Xeons, which are known by their AMX instructions. Quantised weights with f32 activations are
    read as the paper reads them."""
    two_won = instruction_set() == "avx2" or "amx-tile" in target_features()
    return 2 if two_won and (activations == "int8" or all_floats(quant)) else 1


def default_prefetch_bytes(quant: str) -> int:
    """How far to prefetch. A quant block of f32 fills 16 cache lines, and with AVX2 so many
    prefetches in a row were slower than the hardware's own."""
    return 0 if quant == "f32" and instruction_set() == "avx2" else _PREFETCH_BYTES


def kv_value_bytes(quant: str, kv_cache: str) -> int:
    """The size of one cached value. A KV cache of floats holds float32 if no weight is quantised,
    so that such a model rounds nothing, and otherwise float16."""
    if OPTIONS["kv_cache"].checked("kv_cache", kv_cache) == "int8":
        return 1
    return 4 if kv_cache == "float" and all_floats(quant) else 2


@dataclass(frozen=True)
class Option:
    """The declaration of one option: its default, the values that it may take, and its help."""

    default: Any  # None usually means that `options_for` chooses
    # The choices, a range of whole numbers, or a function that checks a value and returns it
    values: tuple[Any, ...] | range | Callable[[Any], Any]
    help: str
    study: bool  # it exists for one study, and is listed apart

    def checked(self, name: str, value: Any) -> Any:
        if isinstance(self.values, range):
            return check_int(name, value, self.values[0], self.values[-1])
        if isinstance(self.values, tuple):
            check_choice(name, value, self.values)
            return value
        return self.values(value)


def option(default: Any, values: Any, help: str, *, study: bool = False) -> Any:
    return field(default=default, metadata={"option": Option(default, values, help, study)})


def _between(low: int, high: int) -> range:
    return range(low, high + 1)


def _check_disk_speed(value: object) -> object:
    if value is not None:
        check_number("disk_gb_per_second", value, 1e-4)
    return value


def _check_cache_bytes(value: object) -> int:
    """The cache's size as an int. It is often computed, as in 0.5 * size or 340e6, so a float is
    accepted, and so is a text such as "2 GB"."""
    if isinstance(value, str):
        value = parse_size(value, "expert_cache_bytes")
    size_bytes = check_number("expert_cache_bytes", value, 0, 2.0**60)
    require(
        not 0 < size_bytes <= 1,
        f"expert_cache_bytes={size_bytes:g} is too small for one expert. It is a number of bytes, "
        "not a share.",
    )
    return int(size_bytes)


def _check_budget(value: Any) -> int | None:
    if value is None:
        return None
    size_bytes = parse_size(value, "ram_bytes")
    require(
        size_bytes >= 1e6,
        f"ram_bytes must be a number of bytes, so {size_bytes:,} is far too small. Add a unit, as "
        "in 8GB.",
    )
    return size_bytes


def asks_for_disk(given: Mapping[str, Any]) -> bool:
    """Whether these keywords set something that only the disk has."""
    values = (OPTIONS[name].checked(name, given[name]) for name in DISK_OPTIONS if name in given)
    return given.get("stream") == "all" or any(values)


@dataclass(frozen=True, kw_only=True)
class Options:
    """An engine's options. `options_for` makes them, so every value is filled in and checked. It
    knows nothing of the memory: storage.py moves a mixture that does not fit to the disk."""

    kv_bytes: int  # of one cached value. It follows from the weights and from `kv_cache`

    threads: int = option(None, _between(1, MAX_THREADS), "how many workers compute a step")
    tile: Tile = option("stored", check_tile, "rows and columns, or row_major")  # noqa: RUF009
    activations: str = option(None, ACTIVATIONS, "how a matrix's input is stored")
    schedule: str = option("dataflow", SCHEDULES, "when a worker may start a task")
    storage: str = option("auto", STORAGES, "where the weights are kept; auto is RAM if they fit")
    ram_bytes: int | None = option(None, _check_budget, "a budget for the whole process, as in 8GB")
    stream: str = option("experts", ("experts", "all"), "which weights come from the disk")
    disk_gb_per_second: float | None = option(None, _check_disk_speed, "an emulated cap")
    expert_cache_bytes: int = option(
        None, _check_cache_bytes, "RAM that keeps experts from the disk"
    )
    expert_cache_policy: Policy = option(  # noqa: RUF009
        DEFAULT_POLICY,
        partial(check_policy, "expert_cache_policy"),
        "which expert a full cache evicts: lrfu, lru, or in Python a function",
    )
    lookahead: int = option(
        None, _between(0, MAX_LOOKAHEAD), "how many layers early experts are guessed"
    )
    context: int = option(DEFAULT_CONTEXT, _between(1, 1 << 24), "the most tokens in a sequence")
    kv_cache: str = option("float", ("float", "f16", "int8"), "how keys and values are stored")
    sequences: int = option(1, _between(1, 64), "how many sequences can run at once")
    prefetch_bytes: int = option(None, _between(0, 1 << 24), "how far to prefetch; 0 turns it off")
    read_streams: int = option(None, _between(1, 2), "how many bands of tiles are read at a time")
    pin: bool = option(False, (True, False), "hold each worker on one core")

    ternary_kernel: str = option(
        "multiply", ("multiply", "lookup"), "how ternary weights are applied", study=True
    )
    kv_layout: str = option(
        "blocks", ("blocks", "strided"), "how the KV cache is laid out", study=True
    )

    def __post_init__(self) -> None:
        check_fields(self, unchecked=OPTIONS)  # each option has a check of its own
        for name, declared in OPTIONS.items():
            object.__setattr__(self, name, declared.checked(name, getattr(self, name)))
        require(
            self.ternary_kernel != "lookup"
            or (self.activations == "int8" and not isinstance(self.tile, str)),
            "The lookup kernel needs tiles and int8 activations. Leave ternary_kernel out.",
        )
        require(
            self.storage != "ram" or (self.stream == "experts" and not self.disk_gb_per_second),
            "stream and disk_gb_per_second apply only to the disk. Leave storage out.",
        )
        require(
            self.storage != "ram" or not (self.expert_cache_bytes or self.lookahead),
            "expert_cache_bytes and lookahead apply only to the disk. Leave storage out.",
        )

    @property
    def has_exact_steps(self) -> bool:
        """Whether each small number of tokens gets a plan of its own. From the disk, every such
        plan would need buffers for whole experts."""
        return self.storage == "ram" and self.batch_ports == 1

    # The rest serves the studies of related designs, and can be skipped on a first reading.

    @property
    def batch_ports(self) -> int:
        """The number of groups in which a batch runs. The decoupled schedule has two, so that some
        workers can compute one group's attention while the others multiply the other group by the
        weights."""
        return 2 if self.schedule == "decoupled" and self.threads > 1 else 1


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Options) if f.metadata}


def options_for(model: Model, cores: int | None = None, **given: Any) -> Options:
    """Fill in what was left to us, for a computer with so many `cores`, or else for this one."""
    check_model(model)
    quant, stored = model.quant, model.layout()
    chosen = {key: value for key, value in given.items() if value is not None}
    if isinstance(tile := chosen.get("tile", "stored"), str) and tile == "stored":
        chosen["tile"] = stored.tile
    if chosen.get("storage", "auto") == "auto":
        chosen["storage"] = "disk" if asks_for_disk(chosen) else "ram"
    chosen = {"expert_cache_bytes": 0, "lookahead": 0} | chosen
    chosen.setdefault("context", model.spec.context_within(DEFAULT_CONTEXT))
    chosen.setdefault(
        "threads",
        max(1, min(cores or usable_cores(), MAX_THREADS, stored.size_bytes // _THREAD_BYTES)),
    )
    chosen.setdefault("activations", "f32" if all_floats(quant) else "int8")
    chosen.setdefault("prefetch_bytes", default_prefetch_bytes(quant))
    chosen.setdefault("read_streams", default_read_streams(quant, chosen["activations"]))
    require(
        not all_floats(quant) or chosen["activations"] != "int8",
        "int8 activations need quantised weights. Use activations='f32', or quant='q8_0'.",
    )
    options = Options(kv_bytes=kv_value_bytes(quant, chosen.get("kv_cache", "float")), **chosen)
    require(
        model.spec.graph.has_experts or not (options.expert_cache_bytes or options.lookahead),
        f"{model.spec.name} has no experts. Leave expert_cache_bytes and lookahead out.",
    )
    return options
