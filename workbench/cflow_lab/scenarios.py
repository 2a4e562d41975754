"""Ready-made settings, each with the thing to watch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scenario:
    settings: dict[str, Any]
    watch: str
    view: str = "overview"


WELCOME = (
    "This tiny model fits in cache, so memory is not its limit. Choose a scenario to see the wall."
)
SCENARIOS = {
    "A trained model's story": Scenario(
        {}, "Move δd and δe between 0 and 2. Each setting swaps in a model that was trained for it."
    ),
    "The paper's 2.00×": Scenario(
        {"size": "paper"},
        "The law's bar is 4.5 MiB, half of its tick at 9. Now set δd and δe to 0: the bar "
        "doubles. Does the speed change?",
    ),
    "The paper's 7.29×": Scenario(
        {"size": "large", "activations": "f32"},
        "The paper's own matrix is at the top. In this model too, f32 activations overflow L1: see "
        "Overview, and tick row-major. Does the speed follow the misses?",
        "misses",
    ),
    "Falling off the cache cliff": Scenario(
        {"quant": "f32", "threads": 1},
        "In f32 this model reads 5 MiB a token, from cache. Note the GB/s and the roof. Now set "
        "size to paper: 230 MiB come from RAM. The Machine tab shows every cliff.",
    ),
    "Hiding the disk behind δe": Scenario(
        {
            "size": "large",
            "storage": "disk",
            "disk_gb_per_second": 2.0,
            "dense_delay": 0,
            "expert_delay": 0,
            "threads": 1,
        },
        "Experts come from a disk capped at an emulated 2 GB/s. Raise δe and watch the speed; "
        "the Timeline tab shows why.",
    ),
    "Top-k against quality": Scenario(
        {"top_k": 1},
        "This model was trained with top-2. Move top-k, and watch the bytes, the speed and the "
        "perplexity.",
    ),
    "A real model": Scenario(
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "prompt": "Why is the sky blue?",
            "chat": True,
        },
        "SmolLM2 is downloaded once (270 MB). Then set δd to 1 to see what a delay does to a "
        "model not trained for it.",
    ),
}
