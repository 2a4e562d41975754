"""Which formats a model's weights get for the setting `quant`, and which they have."""

from cflow.weights.mixes import MIXES

STORED = "stored"  # the value of `quant` that rounds nothing
USUAL_QUANT = "q4_0"
QUANT_LABELS = {STORED: "as stored"} | {mix: f"{mix} (GGUF)" for mix in MIXES}


def rounding_for(quant: str) -> dict[str, str]:
    """The keywords of `cflow.load` or `Model.replace`."""
    return {} if quant == STORED else {"quant": quant}
