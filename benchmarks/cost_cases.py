"""The configurations on which `cost_model.py` tries the cost model.

Work on the model with TUNING alone. HELD_OUT shares no file with it, and says how well the model
does on mixtures that it has not seen. Once a change has been made because of a held-out result,
that set is spent: move it to TUNING, and commit a new one before timing it.
"""

from dataclasses import dataclass, field
from typing import Any

from expert_cache import GRANITE

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Weights:
    """A model's file. It is a .cflow, unless the source is used as it is stored."""

    source: str  # a hub id, a name in `race_files.py`, or a preset if there is a `size`
    quant: str | None = "q4_0"  # None leaves a hub model in its own files
    head_quant: str | None = None
    size: str | None = None
    tile: Any = "stored"
    shape: dict[str, Any] = field(default_factory=dict)  # changes to a preset or a race's shape


@dataclass(frozen=True)
class Case:
    """One engine to time."""

    weights: str  # a key of WEIGHTS
    threads: int
    options: dict[str, Any] = field(default_factory=dict)  # the Engine's
    wiring: dict[str, Any] = field(default_factory=dict)
    depth: int = 16  # tokens before the timed ones. A trained model routes its first few oddly
    cached_share: float = 0.0  # of the experts, which are on disk

    def __str__(self) -> str:
        own = {"depth": self.depth, "cached_share": self.cached_share}
        changed = {key: value for key, value in own.items() if value != getattr(Case, key)}
        words = (f"{key}={value}" for key, value in (self.wiring | self.options | changed).items())
        return " ".join([f"{self.weights}:", f"threads={self.threads}", *words])


def _mixture(quant: str, width: int, layers: int, top_k: int, experts: int, hidden: int) -> Weights:
    shape = {"width": width, "heads": width // 64, "kv_heads": 4, "layers": layers}
    shape |= {"experts": experts, "top_k": top_k, "expert_width": hidden, "vocab_size": 16384}
    return Weights("moe-1.4b", quant, shape=shape)


_NARROW = {"width": 192, "heads": 6, "kv_heads": 2, "layers": 10, "vocab_size": 4096}
_NARROW |= {"dense_width": 512, "experts": 12, "expert_width": 160, "top_k": 3}
_MEDIUM = {"width": 640, "heads": 10, "layers": 8, "vocab_size": 16384}
_MEDIUM |= {"dense_width": 2560, "experts": 6, "expert_width": 768}

WEIGHTS = {
    "tiny": Weights("standard", size="tiny"),
    "paper": Weights("standard", size="paper"),
    "paper ternary scans": Weights("ssm_ternary_moe", "ternary", size="paper"),
    "narrow": Weights("standard", size="paper", shape=_NARROW),
    "medium q8_0": Weights("standard", "q8_0", size="paper", shape=_MEDIUM),
    "SmolLM2 q5_0": Weights(SMOL_135M, "q5_0", "q8_0"),
    "SmolLM2 row-major": Weights(SMOL_135M, "q4_0", "q8_0", tile="row_major"),
    "Granite q4_0": Weights(GRANITE, "q4_0", "q8_0"),  # --granite uses it too
    "Granite q4_k": Weights(GRANITE, "q4_k", "q6_k"),
    "Granite's shape, GGUF": Weights("moe-1.4b", "q4_0"),
    "Gemma 4 26B-A4B": Weights("gemma", "Q4_K_M"),
    "gpt-oss-20b": Weights("gpt-oss", "MXFP4_MOE"),
    "Qwen3.5-35B-A3B": Weights("qwen", "Q4_K_M"),
    "Granite bf16": Weights(GRANITE, None),
    "2 of 8 wide experts, Q3_K_M": _mixture("Q3_K_M", 2048, 4, 2, 8, 3584),
    "8 of 64 experts, IQ4_XS": _mixture("IQ4_XS", 1536, 4, 8, 64, 1024),
    "6 of 96 narrow experts, Q5_K_M": _mixture("Q5_K_M", 768, 12, 6, 96, 256),
    # Held out
    "Gemma 4 26B-A4B, Q4_0": Weights("gemma", "q4_0"),
    "gpt-oss-20b, Q5_K_M": Weights("gpt-oss", "Q5_K_M"),
    "Qwen3.5-35B-A3B, IQ4_XS": Weights("qwen", "IQ4_XS"),
    "Granite q5_k": Weights(GRANITE, "q5_k", "q8_0"),
    "8 of 128 experts, Q4_K_M": _mixture("Q4_K_M", 2048, 3, 8, 128, 768),
    "4 of 32 experts, Q2_K": _mixture("Q2_K", 2048, 6, 4, 32, 1792),
    "2 of 16 experts, Q8_0": _mixture("q8_0", 1024, 8, 2, 16, 2048),
}

F32 = {"activations": "f32"}
DISK, BLOCKING = {"storage": "disk"}, {"storage": "disk_blocking"}
LOOKAHEAD = DISK | {"lookahead": 1}
DELAYED = {"dense_delay": 1, "expert_delay": 2}


def _capped(gb_per_second: float, options: dict[str, Any] = DISK) -> dict[str, Any]:
    return options | {"disk_gb_per_second": gb_per_second}


TUNING = [
    Case("tiny", 1),
    Case("tiny", 1, DISK),
    Case("paper", 1, F32),
    Case("paper", 2, depth=1000),
    Case("paper", 2, {"sequences": 4}),
    Case("paper", 2, DISK, DELAYED),
    Case("paper", 2, DISK | {"stream": "all"}),
    Case("paper", 2, LOOKAHEAD, cached_share=0.5),
    Case("paper ternary scans", 2),
    Case("narrow", 2),
    Case("narrow", 2, BLOCKING),
    Case("narrow", 1, DISK, cached_share=0.6),
    Case("medium q8_0", 2, wiring=DELAYED | {"top_k": 3}),
    Case("medium q8_0", 2, DISK),
    Case("medium q8_0", 1, DISK, DELAYED),
    Case("medium q8_0", 1, _capped(1.0, LOOKAHEAD), cached_share=0.5),
    Case("SmolLM2 q5_0", 1),
    Case("SmolLM2 q5_0", 2, {"kv_cache": "int8"}, depth=1500),
    Case("SmolLM2 row-major", 2),
    Case("Granite q4_0", 2),
    Case("Granite q4_0", 2, _capped(2.0, LOOKAHEAD), cached_share=0.5),
    Case("Granite q4_k", 1),
    Case("Granite q4_k", 2),
    Case("Granite q4_k", 2, depth=700),
    Case("Granite q4_k", 2, F32, {"top_k": 6}),
    Case("Granite q4_k", 1, DISK),
    Case("Granite q4_k", 2, DISK, {"expert_delay": 2}),
    Case("Granite q4_k", 1, DISK, cached_share=0.25),
    Case("Granite q4_k", 2, LOOKAHEAD, cached_share=0.4),
    Case("Granite q4_k", 2, _capped(1.5, BLOCKING), {"top_k": 4}),
    Case("Granite's shape, GGUF", 2, _capped(1.0), cached_share=0.5),
    Case("Granite's shape, GGUF", 2, _capped(2.0, LOOKAHEAD), cached_share=0.5),
    Case("Gemma 4 26B-A4B", 2),
    Case("Gemma 4 26B-A4B", 1),
    Case("Gemma 4 26B-A4B", 2, _capped(1.0, LOOKAHEAD), cached_share=0.2),
    Case("gpt-oss-20b", 2, depth=256),
    Case("gpt-oss-20b", 2, _capped(1.0), cached_share=0.4),
    Case("gpt-oss-20b", 1, _capped(1.5, LOOKAHEAD), cached_share=0.6),
    Case("Qwen3.5-35B-A3B", 2),
    Case("Qwen3.5-35B-A3B", 1, _capped(0.5), cached_share=0.15),
    Case("Qwen3.5-35B-A3B", 2, _capped(1.5, LOOKAHEAD), cached_share=0.3),
    Case("Granite bf16", 2),
    Case("Granite bf16", 2, _capped(1.5, LOOKAHEAD), cached_share=0.5),
    Case("2 of 8 wide experts, Q3_K_M", 1),
    Case("2 of 8 wide experts, Q3_K_M", 2, _capped(1.5), cached_share=0.5),
    Case("8 of 64 experts, IQ4_XS", 2, wiring={"top_k": 6}),
    Case("8 of 64 experts, IQ4_XS", 2, _capped(1.0), {"expert_delay": 1}, cached_share=0.35),
    Case("6 of 96 narrow experts, Q5_K_M", 2),
    Case("6 of 96 narrow experts, Q5_K_M", 2, _capped(1.0, LOOKAHEAD), cached_share=0.6),
]

HELD_OUT = [
    Case("Gemma 4 26B-A4B, Q4_0", 2),
    Case("Gemma 4 26B-A4B, Q4_0", 2, _capped(1.5, LOOKAHEAD), cached_share=0.35),
    Case("gpt-oss-20b, Q5_K_M", 2),
    Case("gpt-oss-20b, Q5_K_M", 1, depth=128),
    Case("gpt-oss-20b, Q5_K_M", 2, _capped(1.5), cached_share=0.5),
    Case("Qwen3.5-35B-A3B, IQ4_XS", 2, depth=128),
    Case("Qwen3.5-35B-A3B, IQ4_XS", 2, _capped(1.0, LOOKAHEAD), cached_share=0.25),
    Case("Granite q5_k", 2),
    Case("Granite q5_k", 1, wiring={"top_k": 6}),
    Case("Granite q5_k", 2, _capped(1.0, LOOKAHEAD), cached_share=0.45),
    Case("8 of 128 experts, Q4_K_M", 2),
    Case("8 of 128 experts, Q4_K_M", 1, _capped(1.0), cached_share=0.3),
    Case("4 of 32 experts, Q2_K", 2),
    Case("4 of 32 experts, Q2_K", 2, _capped(1.5), {"expert_delay": 1}, cached_share=0.4),
    Case("2 of 16 experts, Q8_0", 1),
    Case("2 of 16 experts, Q8_0", 2, _capped(2.0, LOOKAHEAD), cached_share=0.55),
]
