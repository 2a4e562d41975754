"""`Fit`, the answer to "will it fit, and how fast?", and the placements that it compares."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from cflow.analysis.beliefs import Range, range_text
from cflow.host.machine import Machine
from cflow.host.units import size_text

USABLE_SHARE = 0.9  # of the RAM. The rest is left to the operating system
UNKNOWN = "unknown"
_DISK_ROWS = ("Expert cache", "Weights on disk", "Hit rate of the cache")


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One way to hold a model: the memory that it takes, and the speed that it gives.

    None stands for what is unknown, which happens only for a model that the engine cannot run.
    """

    fits: bool | None
    total_bytes: int | None  # all that stays in RAM: the sum of the next four
    weight_bytes: int | None
    kv_bytes: int | None
    buffer_bytes: int  # activations, logits, recurrent states, snapshots and buffers for the disk
    program_bytes: int  # Python, the kernels and the tokenizer
    state_bytes: int = 0  # those of `buffer_bytes` that are recurrent states
    disk_bytes: int = 0  # the weights that are left on the disk
    tokens_per_second: float | None  # when the context is full
    first_tokens_per_second: float | None  # when it is still empty
    # The same at each end of a range of hit rates. The two figures above are at the low end.
    tokens_per_second_range: Range | None
    first_tokens_per_second_range: Range | None
    first_token_seconds: float | None  # reading the prompt, once the model is loaded

    @staticmethod
    def on(machine: Machine, **figures: Any) -> "Placement":
        """A placement with these figures, their total, and whether that fits the machine."""
        parts = Placement(fits=None, total_bytes=None, **figures)
        least, may_fit = parts.least_bytes, parts.least_bytes <= usable_bytes(machine)
        if None in (parts.weight_bytes, parts.kv_bytes):
            return parts if may_fit else dataclasses.replace(parts, fits=False)
        return dataclasses.replace(parts, fits=may_fit, total_bytes=least)

    @property
    def least_bytes(self) -> int:
        """The sum of the parts whose sizes are known."""
        known = (self.weight_bytes or 0) + (self.kv_bytes or 0)
        return known + self.buffer_bytes + self.program_bytes

    @property
    def total_text(self) -> str:
        """The RAM that it needs, such as "4.7 GiB" or "at least 1.2 GiB"."""
        return ("at least " if self.total_bytes is None else "") + size_text(self.least_bytes)


@dataclass(frozen=True, kw_only=True)
class OnDisk(Placement):
    """A mixture with its experts left on the disk, and some of them kept in a cache."""

    expert_cache_bytes: int  # those of `buffer_bytes` that keep experts from one token to the next
    hit_rate: float  # of that cache, as it was assumed or given
    hit_rate_range: Range  # from random routing to that of trained models, unless it was given
    engine_options: dict[str, Any]  # the keywords of an Engine that is placed like this
    assumptions: tuple[str, ...]  # about the cache, lookahead and the prompt


@dataclass(frozen=True, kw_only=True)
class Fit(Placement):
    """A model's analytic sizes and predicted speeds on one machine. The fields of a `Placement` are
    for the whole model in RAM, so if it does not fit, its speeds are what more RAM would give.
    """

    model: str
    quant: str
    context: int
    trained_context: int | None  # None if the model's files do not say
    prompt_tokens: int
    machine: str
    ram_bytes: int  # the machine's
    usable_bytes: int  # what a model may take of that
    runs: bool  # whether the engine can load and run it
    speeds_are_limits: bool  # True if it has no plan, so that they are only the memory roof
    on_disk: OnDisk | None  # for a mixture that does not fit, or if a cache was asked about
    assumptions: tuple[str, ...]

    @property
    def resident_bytes(self) -> int | None:
        """What stays in RAM: all of it, or with the experts on disk, the rest and their cache."""
        return (self.on_disk or self).total_bytes

    @property
    def beyond_trained_context(self) -> bool:
        return self.context > (self.trained_context or self.context)

    @property
    def about_context(self) -> str:
        """A sentence if the context is longer than the model was trained for, and otherwise ""."""
        if not self.beyond_trained_context:
            return ""
        return (
            f"It was trained for only {self.trained_context:,} tokens, and most models write "
            "nonsense beyond that length."
        )

    @property
    def fits_only_on_disk(self) -> bool:
        return bool(not self.fits and self.on_disk and self.on_disk.fits)

    @property
    def is_undecided(self) -> bool:
        """Whether the answer hangs on an unknown size, in RAM or with the experts on disk."""
        return self.fits is None or (self.on_disk is not None and self.on_disk.fits is None)

    @property
    def verdict(self) -> str:
        """The answer in words."""
        return f"{self._about_memory()} {self.about_context}".strip()

    def _about_memory(self) -> str:
        model = f"{self.model} in {self.quant}, with a context of {self.context:,},"
        needs, usable = self.total_text, size_text(self.usable_bytes)
        if self.fits:
            room = f"{needs} of the {usable} that is usable"
            return f"{model} fits on {self.machine}: it needs {room}."
        if self.fits_only_on_disk:
            return f"{model} fits on {self.machine} only with its experts on disk."
        answer = f"{model} does not fit on {self.machine}"
        if self.is_undecided:
            answer = f"Whether {model} fits on {self.machine} is unknown"
        return f"{answer}: it needs {needs}, and {usable} is usable."

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {
            "resident_bytes": self.resident_bytes,
            "beyond_trained_context": self.beyond_trained_context,
        }

    def __repr__(self) -> str:
        columns: dict[str, Placement] = {
            "with more RAM" if self.fits is False else "all in RAM": self
        }
        if self.on_disk:
            columns["experts on disk"] = self.on_disk
        cells = [self._cells(placement) for placement in columns.values()]
        rows = {"": list(columns)} | {label: [own[label] for own in cells] for label in cells[0]}
        if not self.on_disk:
            for label in _DISK_ROWS:
                del rows[label]
        if not self.state_bytes:
            del rows["Recurrent states"]
        width = max(map(len, rows))
        cell_width = max(17, *(len(cell) + 2 for row in rows.values() for cell in row))
        table = [
            label.ljust(width) + "".join(f"{cell:>{cell_width}}" for cell in row)
            for label, row in rows.items()
        ]
        notes = [f"- {sentence}" for sentence in self.assumptions]
        basis = "Sizes are analytic, and speeds are predicted."
        return "\n".join([self.verdict, *table, basis, *notes])

    def _cells(self, placement: Placement) -> dict[str, str]:
        """One column of the printed table, by the labels of its rows."""

        def speed(rates: Range | None) -> str:
            limit = "at most " if self.speeds_are_limits else ""
            return f"{limit}{range_text(rates, '{:,.1f}'.format)} tok/s" if rates else UNKNOWN

        cache_bytes, hits, wait = 0, "-", placement.first_token_seconds
        if isinstance(placement, OnDisk):
            cache_bytes = placement.expert_cache_bytes
            hits = range_text(placement.hit_rate_range, "{:.0%}".format)
        return {
            "Weights in RAM": size_or_unknown(placement.weight_bytes),
            "KV cache": size_or_unknown(placement.kv_bytes),
            "Recurrent states": size_text(placement.state_bytes),
            "Expert cache": size_text(cache_bytes),
            "Buffers": size_text(placement.buffer_bytes - placement.state_bytes - cache_bytes),
            "Python and the tokenizer": size_text(placement.program_bytes),
            "Total in RAM": placement.total_text,
            "Weights on disk": size_text(placement.disk_bytes),
            "Hit rate of the cache": hits,
            "Speed, context empty": speed(placement.first_tokens_per_second_range),
            "Speed, context full": speed(placement.tokens_per_second_range),
            f"First token, after {self.prompt_tokens:,}": f"{wait:,.2f} s" if wait else UNKNOWN,
        }


def usable_bytes(machine: Machine) -> int:
    assert machine.ram_bytes
    return int(USABLE_SHARE * machine.ram_bytes)


def size_or_unknown(size_bytes: int | None) -> str:
    return UNKNOWN if size_bytes is None else size_text(size_bytes)


def about_engine(engine_options: dict[str, Any]) -> str:
    """The sentence that says how to make an Engine with the experts on disk."""
    spelt_out = ", ".join(f"{name}={value!r}" for name, value in engine_options.items())
    return f"With its experts on disk, it is cflow.Engine(model, {spelt_out})."
