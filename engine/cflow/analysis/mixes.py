"""Which format each matrix has in a GGUF file named "Q4_K_M" or the like.

Such a name is a mix. llama.cpp gives most matrices one format, and more bits to those that suffer
most from rounding: the head, and the values and down projections of some layers.
"""

from dataclasses import dataclass

from cflow.errors import CflowError, brief
from cflow.quants.formats import QUANTS
from cflow.weights.sources import quant_for_columns

# A mix -> the format of most of its matrices.
_MIXES = {
    "Q4_0": "q4_0",
    "Q4_K_S": "q4_k",
    "Q4_K_M": "q4_k",
    "Q5_0": "q5_0",
    "Q5_K_S": "q5_k",
    "Q5_K_M": "q5_k",
    "Q6_K": "q6_k",
    "Q8_0": "q8_0",
    "F16": "f16",
    "BF16": "bf16",
    "F32": "f32",
}
_SHORT_NAMES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def mix_named(quant: object) -> str | None:
    """The mix's own spelling, or None for one of the engine's formats. Case matters: "q4_0" is
    a format, and "Q4_0" a mix."""
    if isinstance(quant, str):
        if quant in QUANTS:
            return None
        if (name := _SHORT_NAMES.get(quant.upper(), quant.upper())) in _MIXES:
            return name
    raise CflowError(
        f"quant must be one of {', '.join(QUANTS)}, or one of the GGUF mixes {', '.join(_MIXES)}, "
        f"not {brief(quant)}. For another mix, give the GGUF file or its hub id as the model."
    )


@dataclass(frozen=True)
class GgufMix:
    """A mix, for a model of so many layers and experts."""

    name: str
    layers: int
    experts: int

    def quant_of(self, role: str, layer: int, columns: int) -> str:
        """A matrix's format. The roles that matter are head, key, value, out and down."""
        return quant_for_columns(columns, self._wanted(role, layer))

    def _wanted(self, role: str, layer: int) -> str:
        usual, eighth = _MIXES[self.name], self.layers // 8
        if QUANTS[usual].bits >= 8:
            return usual
        if role == "head":
            return "q6_k"
        if self.experts == 8 and role in ("key", "value"):  # llama.cpp's rule for Mixtral
            return "q8_0"
        if self.experts == 8 and role == "out" and usual == "q4_k":
            return "q5_k"
        if self.name.endswith("_M") and role in ("value", "down"):
            at_an_end = layer < eighth or layer >= 7 * self.layers // 8
            return "q6_k" if at_an_end or (layer - eighth) % 3 == 2 else usual
        if self.name == "Q4_K_S" and layer < {"value": 4, "down": eighth}.get(role, 0):
            return "q5_k"
        return usual
