"""`Fit`: the answer to "will it fit, and how fast?"."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from cflow.host.machine import Machine
from cflow.host.units import size_text

USABLE_SHARE = 0.9  # of the RAM. The rest is left to the operating system
_PYTHON_BYTES = 163_000_000  # Python, NumPy, Numba and the compiled kernels
_TOKENIZER_BYTES = 350  # for each token of the vocabulary, with its merges. It varies by half
_DISK_ROWS = ("Expert cache", "Weights on disk", "Hit rate of the cache")


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One way to hold a model: the memory that it takes, and the speed that it gives."""

    fits: bool
    total_bytes: int  # all that stays in RAM: the sum of the next four
    weight_bytes: int
    kv_bytes: int
    buffer_bytes: int  # activations, logits, tables and buffers for the disk
    program_bytes: int  # Python, the kernels and the tokenizer
    disk_bytes: int = 0  # the weights that are left on the disk
    tokens_per_second: float  # when the context is full
    first_tokens_per_second: float  # when it is still empty
    first_token_seconds: float  # reading the prompt, once the model is loaded


@dataclass(frozen=True, kw_only=True)
class OnDisk(Placement):
    """A mixture with its experts left on the disk, and some of them kept in a cache."""

    expert_cache_bytes: int  # those of `buffer_bytes` that keep experts from one token to the next
    hit_rate: float  # of that cache, as it was assumed or given
    engine_options: dict[str, Any]  # the keywords of an Engine that is placed like this
    assumptions: tuple[str, ...]  # about the cache, lookahead and the prompt


@dataclass(frozen=True, kw_only=True)
class Fit(Placement):
    """Sizes are analytic, and speeds are predicted. The fields of a `Placement` are for the whole
    model in RAM, so if it does not fit, its speeds are those that more RAM would give."""

    model: str
    quant: str
    context: int
    trained_context: int | None  # None if the model's files do not say
    prompt_tokens: int
    machine: str
    ram_bytes: int  # the machine's
    usable_bytes: int  # what a model may take of that
    runs: bool  # False for a model of which only the sizes could be read
    on_disk: OnDisk | None  # for a mixture that does not fit, or if a cache was asked about
    assumptions: tuple[str, ...]

    @property
    def resident_bytes(self) -> int:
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
    def verdict(self) -> str:
        """The answer in words."""
        return f"{self._about_memory()} {self.about_context}".strip()

    def _about_memory(self) -> str:
        subject = f"{self.model} in {self.quant}, with a context of {self.context:,},"
        room = f"{size_text(self.total_bytes)} of the {size_text(self.usable_bytes)} that is usable"
        if self.fits:
            return f"{subject} fits on {self.machine}: it needs {room}."
        if self.on_disk and self.on_disk.fits:
            return f"{subject} fits on {self.machine} only with its experts on disk."
        return (
            f"{subject} does not fit on {self.machine}: it needs {size_text(self.total_bytes)}, "
            f"and {size_text(self.usable_bytes)} is usable."
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {
            "resident_bytes": self.resident_bytes,
            "beyond_trained_context": self.beyond_trained_context,
        }

    def __repr__(self) -> str:
        columns: dict[str, Placement] = {"all in RAM" if self.fits else "with more RAM": self}
        if self.on_disk:
            columns["experts on disk"] = self.on_disk
        cells = [_cells(placement, self.prompt_tokens) for placement in columns.values()]
        rows = {"": list(columns)} | {label: [own[label] for own in cells] for label in cells[0]}
        if not self.on_disk:
            for label in _DISK_ROWS:
                del rows[label]
        width = max(map(len, rows))
        table = [
            label.ljust(width) + "".join(f"{cell:>17}" for cell in row)
            for label, row in rows.items()
        ]
        notes = [f"- {sentence}" for sentence in self.assumptions]
        basis = "Sizes are analytic, and speeds are predicted."
        return "\n".join([self.verdict, *table, basis, *notes])


def _cells(placement: Placement, prompt_tokens: int) -> dict[str, str]:
    cache_bytes = placement.expert_cache_bytes if isinstance(placement, OnDisk) else 0
    return {
        "Weights in RAM": size_text(placement.weight_bytes),
        "KV cache": size_text(placement.kv_bytes),
        "Expert cache": size_text(cache_bytes),
        "Buffers": size_text(placement.buffer_bytes - cache_bytes),
        "Python and the tokenizer": size_text(placement.program_bytes),
        "Total in RAM": size_text(placement.total_bytes),
        "Weights on disk": size_text(placement.disk_bytes),
        "Hit rate of the cache": f"{placement.hit_rate:.0%}"
        if isinstance(placement, OnDisk)
        else "-",
        "Speed, context empty": f"{placement.first_tokens_per_second:,.1f} tok/s",
        "Speed, context full": f"{placement.tokens_per_second:,.1f} tok/s",
        f"First token, after {prompt_tokens:,}": f"{placement.first_token_seconds:,.2f} s",
    }


def usable_bytes(machine: Machine) -> int:
    assert machine.ram_bytes
    return int(USABLE_SHARE * machine.ram_bytes)


def program_bytes(vocab_size: int) -> int:
    return _PYTHON_BYTES + _TOKENIZER_BYTES * vocab_size


def placement_of(machine: Machine, **figures: Any) -> Placement:
    total = sum(figures[f"{part}_bytes"] for part in ("weight", "kv", "buffer", "program"))
    return Placement(fits=total <= usable_bytes(machine), total_bytes=total, **figures)


def about_prompt(step_tokens: int) -> str:
    return (
        f"A prompt is read in steps of up to {step_tokens:,} tokens. The tokens of a step share "
        "each expert's read, and the first step finds the cache empty."
    )
