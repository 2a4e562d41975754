"""The Hugging Face architectures that are read. To add one, write a file and list it here."""

from cflow.errors import CflowError
from cflow.families import (
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo3,
    olmoe,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    smollm3,
)
from cflow.families.family import Config, Family

# By the config's model_type.
FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "ministral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_5.NEXT,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5_moe_text": qwen3_5.MIXTURE,
    "olmoe": olmoe.FAMILY,
    "granite": granite.FAMILY,
    "granitemoe": granite.MIXTURE,
    "granitemoehybrid": granite.DENSE_HYBRID,
    "olmo3": olmo3.FAMILY,
    "ministral3": ministral3.FAMILY,
    "qwen3_vl_text": qwen3_vl.FAMILY,
    "qwen3_vl_moe_text": qwen3_vl.MIXTURE,
    "gemma3_text": gemma3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified_text": gemma4.FAMILY,
    "phi3": phi3.FAMILY,
    "smollm3": smollm3.FAMILY,
    "gpt2": gpt2.FAMILY,
    "lfm2": lfm2.FAMILY,
    "lfm2_moe": lfm2.MIXTURE,
    "gpt_oss": gpt_oss.FAMILY,
}
# The model_type of a model that also sees or hears -> that of its text model, unless its
# text_config names another.
MULTIMODAL = {
    "mistral3": "mistral",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def text_half(config: Config) -> Config:
    """The config of the text model. A multimodal model keeps that under text_config, but the output
    head is the whole model's, so the outer config decides whether it is tied."""
    if config.get("model_type") not in MULTIMODAL:
        return config
    text: Config = {"model_type": MULTIMODAL[config["model_type"]]} | config["text_config"]
    tied = config.get("tie_word_embeddings")
    return text if tied is None else text | {"tie_word_embeddings": tied}


def family_of(config: Config) -> Family:
    name = text_half(config).get("model_type")
    if name not in FAMILIES:
        known = ", ".join(sorted({*FAMILIES, *MULTIMODAL}))
        raise CflowError(f"The architecture {name!r} is unknown. These are known: {known}.")
    return FAMILIES[name]
