"""The configurations on which `cost_model.py` tries the cost model.

Work on the model with TUNING alone. HELD_OUT shares no weights with it, and says how well the model
does on what it has not seen. Once a change has been made because of a held-out result, that set is
spent: move it to TUNING, and write a new one before timing it.
"""

from dataclasses import dataclass, field
from typing import Any

from expert_cache import GRANITE

SMOL_135M, SMOL_360M = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


@dataclass(frozen=True)
class Weights:
    source: str  # a hub id, or a preset if there is a `size`
    quant: str = "q4_0"
    head_quant: str | None = None
    size: str | None = None
    tile: Any = "stored"
    shape: dict[str, Any] = field(default_factory=dict)  # changes to the preset


@dataclass(frozen=True)
class Case:
    weights: str  # a key of WEIGHTS
    threads: int
    options: dict[str, Any] = field(default_factory=dict)  # the Engine's
    wiring: dict[str, Any] = field(default_factory=dict)
    depth: int = 0  # tokens in the KV cache before the timed ones
    cached_share: float = 0.0  # of the experts, which are on disk

    def __str__(self) -> str:
        own = {"depth": self.depth, "cached_share": self.cached_share}
        settings = self.wiring | self.options | {key: value for key, value in own.items() if value}
        words = (f"{key}={value}" for key, value in settings.items())
        return " ".join([f"{self.weights}:", f"threads={self.threads}", *words])


_GROUPED = {"width": 768, "heads": 12, "kv_heads": 4, "layers": 12, "vocab_size": 8192}
_GROUPED |= {"dense_width": 0, "experts": 16, "expert_width": 384, "top_k": 4}
_SMALL = {"width": 256, "heads": 4, "layers": 8, "vocab_size": 4096}
_SMALL |= {"dense_width": 768, "expert_width": 256}
_WIDE = {"width": 2048, "heads": 16, "kv_heads": 2, "layers": 3, "vocab_size": 8192}
_WIDE |= {"dense_width": 4096, "experts": 4, "expert_width": 2048}
_NARROW = {"width": 192, "heads": 6, "kv_heads": 2, "layers": 10, "vocab_size": 4096}
_NARROW |= {"dense_width": 512, "experts": 12, "expert_width": 160, "top_k": 3}
_MEDIUM = {"width": 640, "heads": 10, "layers": 8, "vocab_size": 16384}
_MEDIUM |= {"dense_width": 2560, "experts": 6, "expert_width": 768}
_WIDER = {"width": 384, "heads": 6, "expert_width": 192, "scan_state": 32}

WEIGHTS = {
    "tiny": Weights("standard", size="tiny"),
    "tiny f32": Weights("standard", "f32", size="tiny"),
    "tiny ternary scans": Weights("ssm_ternary_moe", "ternary", size="tiny"),
    "paper": Weights("standard", size="paper"),
    "paper q8_0": Weights("standard", "q8_0", size="paper"),
    "paper row-major": Weights("standard", size="paper", tile="row_major"),
    "paper 32x128": Weights("standard", size="paper", tile=(32, 128)),
    "large": Weights("standard", size="large"),
    "grouped": Weights("standard", size="paper", shape=_GROUPED),
    "GPT-2 q8_0": Weights("openai-community/gpt2", "q8_0"),
    "Pythia-160M q4_k": Weights("EleutherAI/pythia-160m", "q4_k", "q6_k"),
    "SmolLM2-135M q4_0": Weights(SMOL_135M, "q4_0", "q8_0"),
    "SmolLM2-135M q8_0": Weights(SMOL_135M, "q8_0"),
    "SmolLM2-135M f32": Weights(SMOL_135M, "f32"),
    "SmolLM2-135M row-major": Weights(SMOL_135M, "q4_0", "q8_0", tile="row_major"),
    "SmolLM2-360M q4_0": Weights(SMOL_360M, "q4_0", "q8_0"),
    "SmolLM2-360M q5_0": Weights(SMOL_360M, "q5_0", "q8_0"),
    "Granite q4_0": Weights(GRANITE, "q4_0", "q8_0"),  # --granite uses it too
    "Granite q8_0": Weights(GRANITE, "q8_0"),
    "small": Weights("standard", size="paper", shape=_SMALL),
    "small q8_0 64x256": Weights("standard", "q8_0", size="paper", tile=(64, 256), shape=_SMALL),
    "wide": Weights("standard", size="paper", shape=_WIDE),
    "tiny arch1 q8_0": Weights("arch1", "q8_0", size="tiny"),
    "paper arch3": Weights("arch3", size="paper"),
    "paper ternary scans": Weights("ssm_ternary_moe", "ternary", size="paper"),
    # Held out
    "SmolLM2-135M q5_0": Weights(SMOL_135M, "q5_0", "q8_0"),
    "SmolLM2-135M q4_0 64x256": Weights(SMOL_135M, "q4_0", "q4_0", tile=(64, 256)),
    "SmolLM2-360M q8_0": Weights(SMOL_360M, "q8_0"),
    "SmolLM2-360M f32": Weights(SMOL_360M, "f32"),
    "SmolLM2-360M row-major": Weights(SMOL_360M, "q4_0", "q8_0", tile="row_major"),
    "Granite q4_k": Weights(GRANITE, "q4_k", "q6_k"),
    "GPT-2 q4_0": Weights("openai-community/gpt2", "q4_0", "q8_0"),
    "narrow": Weights("standard", size="paper", shape=_NARROW),
    "medium q8_0": Weights("standard", "q8_0", size="paper", shape=_MEDIUM),
    "tiny parallel_block q8_0": Weights("parallel_block", "q8_0", size="tiny"),
    "paper arch5": Weights("arch5", size="paper"),
    "wider ternary scans": Weights("ssm_ternary_moe", "ternary", size="paper", shape=_WIDER),
}

F32 = {"activations": "f32"}
DISK, BLOCKING = {"storage": "disk"}, {"storage": "disk_blocking"}
LOOKAHEAD = DISK | {"lookahead": 1}
DELAYED = {"dense_delay": 1, "expert_delay": 2}

TUNING = [
    *(
        case
        for size in ("tiny", "paper", "large")
        for case in (
            Case(size, 1),
            Case(size, 2),
            Case(size, 2, wiring=DELAYED | {"top_k": 4}),
            Case(size, 1, F32),
            Case(size, 1, DISK),
            Case(size, 1, DISK, DELAYED),
            Case(size, 2, DISK, DELAYED | {"top_k": 4}),
            Case(size, 2, BLOCKING),
            Case(size, 1, DISK, cached_share=0.5),
            Case(size, 2, LOOKAHEAD, cached_share=0.5),
        )
    ),
    Case("tiny", 1, depth=200),
    Case("tiny f32", 1),
    Case("tiny ternary scans", 1),
    Case("paper", 2, depth=1000),
    Case("paper", 1, DISK | {"disk_gb_per_second": 0.5}),
    Case("paper", 2, DISK | {"stream": "all"}),
    Case("paper q8_0", 1),
    Case("paper q8_0", 2, F32),
    Case("paper row-major", 1),
    Case("paper row-major", 2, F32),
    Case("paper 32x128", 1),
    Case("large", 2),
    Case("grouped", 1),
    Case("grouped", 2),
    Case("grouped", 1, depth=1500),
    Case("grouped", 2, {"kv_cache": "int8"}, depth=1500),
    Case("grouped", 2, {"sequences": 4}),
    Case("grouped", 2, DISK),
    Case("grouped", 1, DISK, cached_share=0.75),
    Case("GPT-2 q8_0", 1),
    Case("GPT-2 q8_0", 1),
    Case("GPT-2 q8_0", 2, depth=500),
    Case("Pythia-160M q4_k", 1),
    Case("Pythia-160M q4_k", 2),
    # These were the first held-out set. Its two worst cases then changed the model.
    Case("SmolLM2-135M q4_0", 1),
    Case("SmolLM2-135M q4_0", 2),
    Case("SmolLM2-135M q4_0", 2, depth=2000),
    Case("SmolLM2-135M q4_0", 1, F32),
    Case("SmolLM2-135M q4_0", 2, wiring={"dense_delay": 1}),
    Case("SmolLM2-135M q4_0", 2, {"sequences": 4}),
    Case("SmolLM2-135M q8_0", 1, depth=500),
    Case("SmolLM2-135M q8_0", 2),
    Case("SmolLM2-135M q8_0", 2, F32),
    Case("SmolLM2-135M f32", 1),
    Case("SmolLM2-135M f32", 2),
    Case("SmolLM2-135M row-major", 1),
    Case("SmolLM2-135M row-major", 2),
    Case("SmolLM2-360M q4_0", 1),
    Case("SmolLM2-360M q4_0", 2),
    Case("SmolLM2-360M q4_0", 2, {"kv_cache": "int8"}, depth=1000),
    Case("SmolLM2-360M q4_0", 2, F32),
    Case("SmolLM2-360M q4_0", 1, DISK | {"stream": "all"}),
    Case("SmolLM2-360M q5_0", 1),
    Case("SmolLM2-360M q5_0", 2, {"schedule": "barrier"}),
    Case("Granite q4_0", 1),
    Case("Granite q4_0", 2, depth=500),
    Case("Granite q4_0", 2, wiring={"top_k": 4}),
    Case("Granite q4_0", 2, DISK),
    Case("Granite q4_0", 1, DISK, {"expert_delay": 1}),
    Case("Granite q4_0", 2, DISK, cached_share=0.5),
    Case("Granite q4_0", 2, LOOKAHEAD | {"disk_gb_per_second": 2.0}, cached_share=0.5),
    Case("Granite q8_0", 1),
    Case("Granite q8_0", 2),
    Case("Granite q8_0", 1, BLOCKING),
    Case("small", 1),
    Case("small", 2),
    Case("small", 2, F32, DELAYED),
    Case("small", 1, depth=1000),
    Case("small", 1, DISK),
    Case("small", 2, DISK, DELAYED),
    Case("small", 1, LOOKAHEAD, cached_share=0.25),
    Case("small q8_0 64x256", 1),
    Case("small q8_0 64x256", 2, BLOCKING, {"top_k": 3}),
    Case("wide", 1),
    Case("wide", 2, wiring=DELAYED),
    Case("wide", 2, DISK),
    Case("wide", 1, DISK | {"disk_gb_per_second": 1.0}, {"expert_delay": 1}),
    Case("tiny arch1 q8_0", 1),
    Case("tiny arch1 q8_0", 2),
    Case("paper arch3", 2),
    Case("paper ternary scans", 1),
    Case("paper ternary scans", 2),
]

HELD_OUT = [
    Case("SmolLM2-135M q5_0", 1),
    Case("SmolLM2-135M q5_0", 2),
    Case("SmolLM2-135M q5_0", 1, depth=1000),
    Case("SmolLM2-135M q5_0", 2, {"kv_cache": "int8"}, depth=1500),
    Case("SmolLM2-135M q5_0", 2, F32),
    Case("SmolLM2-135M q5_0", 2, DISK | {"stream": "all"}),
    Case("SmolLM2-135M q4_0 64x256", 1),
    Case("SmolLM2-135M q4_0 64x256", 2, wiring={"dense_delay": 2}),
    Case("SmolLM2-135M q4_0 64x256", 1, F32),
    Case("SmolLM2-135M q4_0 64x256", 1, {"sequences": 3}),
    Case("SmolLM2-360M q8_0", 1),
    Case("SmolLM2-360M q8_0", 2),
    Case("SmolLM2-360M q8_0", 2, depth=800),
    Case("SmolLM2-360M q8_0", 1, F32),
    Case("SmolLM2-360M q8_0", 1, {"read_streams": 1}),
    Case("SmolLM2-360M f32", 1),
    Case("SmolLM2-360M f32", 2),
    Case("SmolLM2-360M row-major", 1),
    Case("SmolLM2-360M row-major", 2, F32),
    Case("Granite q4_k", 1),
    Case("Granite q4_k", 2),
    Case("Granite q4_k", 2, depth=700),
    Case("Granite q4_k", 2, F32, {"top_k": 6}),
    Case("Granite q4_k", 1, DISK),
    Case("Granite q4_k", 2, DISK, {"expert_delay": 2}),
    Case("Granite q4_k", 1, DISK, cached_share=0.25),
    Case("Granite q4_k", 2, LOOKAHEAD, cached_share=0.4),
    Case("Granite q4_k", 2, BLOCKING | {"disk_gb_per_second": 1.5}, {"top_k": 4}),
    Case("GPT-2 q4_0", 1, depth=300),
    Case("GPT-2 q4_0", 2, {"schedule": "barrier"}),
    Case("narrow", 1),
    Case("narrow", 2),
    Case("narrow", 2, F32, DELAYED),
    Case("narrow", 2, depth=1500),
    Case("narrow", 1, DISK, DELAYED),
    Case("narrow", 2, BLOCKING),
    Case("narrow", 1, DISK, cached_share=0.6),
    Case("medium q8_0", 1),
    Case("medium q8_0", 2, wiring=DELAYED | {"top_k": 3}),
    Case("medium q8_0", 2, DISK),
    Case("medium q8_0", 1, DISK, DELAYED),
    Case("medium q8_0", 1, LOOKAHEAD | {"disk_gb_per_second": 1.0}, cached_share=0.5),
    Case("tiny parallel_block q8_0", 1),
    Case("tiny parallel_block q8_0", 2),
    Case("tiny parallel_block q8_0", 1, DISK),
    Case("paper arch5", 2),
    Case("wider ternary scans", 1),
    Case("wider ternary scans", 2),
]
