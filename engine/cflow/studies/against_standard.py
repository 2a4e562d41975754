"""Each shipped checkpoint's perplexity over that of `standard`, with an interval over the text.

It trains nothing, so anybody can repeat it on a text of their own.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from cflow.measure.perplexity import perplexity
from cflow.text.corpus import Text, documents_of
from cflow.weights.model import Model

CONTEXT = 256  # tokens in a window, as in training
MOST_DOCUMENTS = 400


def against_standard(models: Mapping[str, Model], text: Text) -> dict[str, Any]:
    """`models` must include "standard", and share its tokenizer."""
    documents = documents_of(text)[:MOST_DOCUMENTS]
    standard = perplexity(models["standard"], documents, context=CONTEXT)
    ratios = {
        name: perplexity(model, documents, context=CONTEXT).over(standard)
        for name, model in models.items()
        if name != "standard"
    }
    return {
        "documents": len(standard.documents),
        "ratios": {name: dataclasses.asdict(ratio) for name, ratio in ratios.items()},
    }


def on_both_texts(models: Mapping[str, Model], held_out: Text) -> dict[str, Any]:
    """The part "against_standard" of quality.json."""
    texts = {"held_out": held_out, "stories": "stories"}
    return {label: against_standard(models, text) for label, text in texts.items()}


def as_percent(ratio: Mapping[str, float]) -> str:
    value, low, high = (ratio[end] - 1 for end in ("value", "low", "high"))
    return f"{value:+.1%} ({low:+.1%} to {high:+.1%})".replace("-", "−")
