"""`Fit`: the answer to "will it fit, and how fast?", and how it is worked out from a plan."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from cflow.analysis.cost import predict_plan, prompt_seconds
from cflow.analysis.subject import options_on
from cflow.host.machine import Machine
from cflow.host.units import size_text
from cflow.runtime.planner import make_plan
from cflow.runtime.step_size import PROMPT_TOKENS
from cflow.tasks.plan import Arena
from cflow.weights.layout import Layout
from cflow.weights.model import Model
from cflow.weights.sources import Packed

USABLE_SHARE = 0.9  # of the RAM. The rest is left to the operating system
_PYTHON_BYTES = 163_000_000  # Python, NumPy, Numba and the compiled kernels
_TOKENIZER_BYTES = 350  # for each token of the vocabulary, with its merges. It varies by half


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
class Fit(Placement):
    """Sizes are analytic, and speeds are predicted. The fields of a `Placement` are for the whole
    model in RAM, so if it does not fit, its speeds are those that more RAM would give."""

    model: str
    quant: str
    context: int
    prompt_tokens: int
    machine: str
    ram_bytes: int  # the machine's
    usable_bytes: int  # what a model may take of that
    runs: bool  # False for a model of which only the sizes could be read
    on_disk: Placement | None  # with the experts left on disk, for a mixture that does not fit
    assumptions: tuple[str, ...]

    @property
    def resident_bytes(self) -> int:
        """What stays in RAM: all of it, or for a mixture that does not fit, all but its experts."""
        return (self.on_disk or self).total_bytes

    @property
    def verdict(self) -> str:
        """The answer in one sentence."""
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
        return dataclasses.asdict(self) | {"resident_bytes": self.resident_bytes}

    def __repr__(self) -> str:
        columns: dict[str, Placement] = {"all in RAM" if self.fits else "with more RAM": self}
        if self.on_disk:
            columns["experts on disk"] = self.on_disk
        cells = [_cells(placement, self.prompt_tokens) for placement in columns.values()]
        rows = {"": list(columns)} | {label: [own[label] for own in cells] for label in cells[0]}
        if not self.on_disk:
            del rows["Weights on disk"]
        width = max(map(len, rows))
        table = [
            label.ljust(width) + "".join(f"{cell:>17}" for cell in row)
            for label, row in rows.items()
        ]
        notes = [f"- {sentence}" for sentence in self.assumptions]
        basis = "Sizes are analytic, and speeds are predicted."
        return "\n".join([self.verdict, *table, basis, *notes])


def _cells(placement: Placement, prompt_tokens: int) -> dict[str, str]:
    return {
        "Weights in RAM": size_text(placement.weight_bytes),
        "KV cache": size_text(placement.kv_bytes),
        "Buffers": size_text(placement.buffer_bytes),
        "Python and the tokenizer": size_text(placement.program_bytes),
        "Total in RAM": size_text(placement.total_bytes),
        "Weights on disk": size_text(placement.disk_bytes),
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


def place(
    model: Model, machine: Machine, prompt_tokens: int, engine_options: dict[str, Any]
) -> Placement:
    """An engine has one plan for decoding and one for prompts. They say what it would allocate."""
    options = options_on(machine, model, engine_options)
    graph, layout = model.spec.graph, model.layout(options.tile)
    on_disk = options.storage != "ram"
    decoder = make_plan(graph, layout, options)
    plans = [decoder] if on_disk else [decoder, make_plan(graph, layout, options, PROMPT_TOKENS)]
    disk_bytes = layout.bank_bytes if on_disk else 0
    kv_bytes = decoder.sizes[Arena.KV_CACHE]
    buffers = sum(plan.sizes[Arena.STATE] + plan.sizes[Arena.DISK_BUFFERS] for plan in plans)
    return placement_of(
        machine,
        weight_bytes=layout.size_bytes - disk_bytes,
        kv_bytes=kv_bytes,
        buffer_bytes=max(buffers, _loading_bytes(model, layout) - kv_bytes),
        program_bytes=program_bytes(model.spec.vocab_size),
        disk_bytes=disk_bytes,
        tokens_per_second=predict_plan(machine, decoder, options.context - 1).tokens_per_second,
        first_tokens_per_second=predict_plan(machine, decoder, 0).tokens_per_second,
        first_token_seconds=prompt_seconds(machine, plans[-1], prompt_tokens),
    )


def _loading_bytes(model: Model, layout: Layout) -> int:
    """A matrix is held twice while it is tiled. That makes the peak only for the last ones, when
    the other weights are in place and the KV cache is not."""
    if isinstance(model.weights.source, Packed):
        return 0
    return max(entry.size_bytes for entry in list(layout.entries.values())[-3:])
