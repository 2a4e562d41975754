"""Llama, which the other families are described against. SmolLM2 is one."""

from cflow.families.family import Family, bias_settings
from cflow.families.gguf_form import ROPE_TENSORS, GgufForm

# Mistral and Mixtral are "llama" in GGUF too.
_GGUF = GgufForm(
    architecture="llama",
    all_biases=True,
    interleaved=True,
    rope_tensors=ROPE_TENSORS,
    experts="either",
)
FAMILY = Family(settings=bias_settings, gguf=_GGUF)
