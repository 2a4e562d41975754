"""Which formats a model's weights get for the setting `quant`, and which they have."""

from cflow.weights.mixes import MIXES

STORED = "stored"  # the value of `quant` that rounds nothing
ROUNDINGS = ("quant", "expert_quant")  # the settings that round weights
USUAL_QUANT = "q4_0"
QUANT_LABELS = {STORED: "as stored"} | {mix: f"{mix} (GGUF)" for mix in MIXES}


def rounding_for(quant: str, expert_quant: str = "") -> dict[str, str]:
    """The keywords of `cflow.load` or `Model.replace`."""
    given = {"quant": "" if quant == STORED else quant, "expert_quant": expert_quant}
    return {keyword: value for keyword, value in given.items() if value}
