"""The weight formats that are worth trying, and where each would lie within a budget of RAM.

Nothing here reads a weight.
"""

from dataclasses import dataclass
from typing import Any

from cflow.analysis.cost import Prediction
from cflow.errors import require
from cflow.host.units import size_text
from cflow.measure.prediction import predict
from cflow.quants.formats import QUANTS
from cflow.runtime.footprint import Footprint, program_bytes
from cflow.runtime.storage import place_within
from cflow.weights.model import Model

Keywords = dict[str, Any]
# A weight that has one bit less has twice the error, which makes the KL four times as large.
_FINEST, _FORMATS = "q8_0", ("q6_k", "q5_0", "q4_0")
_COARSE_FORMATS = ("q3_k", "q2_k")  # slow to convert, and far from the original
_COARSE_KL = 0.15  # they are left out for a limit below this, unless nothing else fits
_WORTHWHILE = 1.15  # a format is converted only if it is predicted to gain this factor in speed
_SPARE_BYTES = 30_000_000  # an Engine leaves so much of a budget for its process to grow
_POSITION = 256  # in the context, near which speeds are predicted and timed


@dataclass(frozen=True)
class Budget:
    """The RAM of the whole process, and the Engine's options that the user has fixed."""

    ram_bytes: int
    fixed: Keywords  # the context and the threads, if they were given

    def place(self, model: Model, **options: Any) -> "Placed":
        footprint = place_within(model, self.ram_bytes - _SPARE_BYTES, **self.fixed, **options)
        return Placed(model, footprint, self)


@dataclass(frozen=True)
class Placed:
    """A model as an Engine would hold it within a budget, in a fresh process."""

    model: Model
    footprint: Footprint
    budget: Budget

    @property
    def least_bytes(self) -> int:
        """What the process needs to load the model and to decode."""
        program = program_bytes(self.model.spec.vocab_size) + _SPARE_BYTES
        return program + self.footprint.least_bytes

    @property
    def fits(self) -> bool:
        return self.least_bytes <= self.budget.ram_bytes

    @property
    def resident_bytes(self) -> int:
        """The most that it takes. Prompts and a chat's snapshot make do with what is left."""
        optional = self.footprint.total_bytes - self.footprint.least_bytes
        return min(self.least_bytes + optional, self.budget.ram_bytes)

    @property
    def on_disk(self) -> bool:
        return self.footprint.options.storage != "ram"

    @property
    def engine_options(self) -> Keywords:
        """The keywords for a user's Engine, which measures its process and so keeps the budget."""
        options = self.footprint.options
        disk = {"storage": "disk", "lookahead": options.lookahead} if self.on_disk else {}
        sizes = {"ram_bytes": self.budget.ram_bytes, "context": options.context}
        return sizes | disk | self.budget.fixed

    @property
    def exact_options(self) -> Keywords:
        """The keywords for the same Engine in this process, which holds other things too."""
        options = self.footprint.options
        names = ("storage", "expert_cache_bytes", "lookahead", "context", "threads")
        return {name: getattr(options, name) for name in names}

    def predict(self, hit_rate: float | None = None, **knobs: Any) -> Prediction:
        options = self.exact_options
        position = min(_POSITION, options["context"] - 1)
        return predict(self.model.replace(**knobs), position=position, hit_rate=hit_rate, **options)


def roundings(
    stored: Model, quants: tuple[str, ...] = _FORMATS + _COARSE_FORMATS
) -> list[Keywords]:
    """The keywords of `load` for each format, from the model as it is stored to the smallest.

    A mixture's experts are most of its bytes, and its other matrices suffer more from rounding. So
    each format is first given to the experts alone. Experts that are stored in fewer bits than a
    format has stay as they are.
    """
    tensors = stored.spec.graph.tensors.values()
    experts = {
        stored.weights.source.quant_of(t) for t in tensors if t.experts and t.kind == "matrix"
    }

    def size_bytes(rounding: Keywords) -> int:
        return stored.replace(**rounding).layout().size_bytes

    found: list[Keywords] = [{}]

    def add(rounding: Keywords) -> None:
        if size_bytes(rounding) < size_bytes(found[-1]):
            found.append(rounding)

    def throughout(quant: str) -> Keywords:
        own, *others = experts or {quant}
        is_kept = not others and QUANTS[own].bits < QUANTS[quant].bits
        return {"quant": quant} | ({"expert_quant": own} if is_kept else {})

    add(throughout(_FINEST))
    other_matrices = found[-1]
    for quant in quants:
        if experts:
            add(other_matrices | {"expert_quant": quant})
        add(throughout(quant))
    return found


def nearest_that_fits(stored: Model, budget: Budget) -> tuple[Keywords, Placed]:
    """The most precise format that fits. If there is none, the error says what is nearest."""
    for rounding in roundings(stored):
        placed = budget.place(stored.replace(**rounding))
        if placed.fits:
            break
    require(
        placed.fits,
        f"{stored.spec.name} does not fit in {size_text(budget.ram_bytes)} in any format. The "
        f"nearest is {in_words(rounding)}, which needs {size_text(placed.least_bytes)} with a "
        f"context of {placed.footprint.options.context:,}. Raise ram_bytes, or choose a smaller "
        "context or model.",
    )
    return rounding, placed


def worth_trying(stored: Model, budget: Budget, max_kl: float) -> list[tuple[Keywords, Placed]]:
    """The formats that fit, and that are predicted to be clearly faster than the more precise ones.
    The most precise comes first."""
    quants = _FORMATS + (_COARSE_FORMATS if max_kl >= _COARSE_KL else ())
    kept, speed = [], 0.0
    for rounding in roundings(stored, quants):
        placed = budget.place(stored.replace(**rounding))
        if placed.fits and (own := placed.predict().tokens_per_second) > _WORTHWHILE * speed:
            kept.append((rounding, placed))
            speed = own
    return kept or [nearest_that_fits(stored, budget)]


def in_words(options: Keywords) -> str:
    spelt_out = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return spelt_out or "the model as it is stored"
