"""The GGUF files that `llama_cpp_table.py` gives to every engine.

Most have random weights. Quantising billions of floats would take longer than the race, so a few
rows of each matrix are quantised, and the matrix is then drawn from their quant blocks at random.
"""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

import cflow
from cflow.analysis.model_bytes import node_bytes, streamed_bytes
from cflow.formats.gguf.export import export_gguf
from cflow.formats.hf.config import spec_from_config
from cflow.host.files import replacing
from cflow.measure.peers.llama_cpp import quantise_file
from cflow.model.nodes import Tensor
from cflow.quants.formats import BLOCK, QUANTS, Blocks, Floats, quantise
from cflow.studies.geometries import GEOMETRIES
from cflow.text import bpe
from cflow.weights.sources import Derived

CHECKPOINTS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
_QWEN3 = GEOMETRIES["dense-1.1b"].replace(
    kv_heads=8, head_dim=128, vocab_size=151936, qk_norm="head"
)
SHAPES = GEOMETRIES | {
    "dense-360m": GEOMETRIES["smollm2-135m"].replace(
        width=960, layers=32, heads=15, kv_heads=5, dense_width=2560
    ),
    "qwen3-0.6b": _QWEN3.replace(width=1024, layers=28, heads=16, dense_width=3072, tied_head=True),
    "qwen3-8b": _QWEN3.replace(width=4096, layers=36, dense_width=12288),
}
CUT_LAYERS = {"dense-360m": 6, "dense-1.1b": 2, "moe-1.4b": 6}  # in the shape named "...-cut"
_POOL_ROWS = 32


@dataclass(frozen=True)
class Family:
    """A published mixture, which is raced with only the first period of its kinds of layer."""

    title: str
    mix: str
    period: list[str]
    config: dict[str, Any]

    @property
    def layers(self) -> int:
        return len(self.period)

    def spec(self, *, whole: bool = False) -> cflow.ModelSpec:
        """The vocabulary is cut as the layers are, so the head keeps its share of the bytes."""
        periods = self.config["num_hidden_layers"] // self.layers
        config = self.config | {"layer_types": self.period * (periods if whole else 1)}
        if not whole:
            config["num_hidden_layers"] = self.layers
            config["vocab_size"] = config["vocab_size"] // periods // 64 * 64
        return spec_from_config(config, self.title, to_run=True)


def _sizes(width: int, layers: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 131072,
    }


_GEMMA = _sizes(2816, 30, 16, 8, 256) | {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "sliding_window": 1024,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
_GPT_OSS = _sizes(2880, 24, 64, 8, 64) | {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
}
_QWEN = _sizes(2048, 40, 16, 2, 256) | {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_FULL, _WINDOW, _DELTA = ["full_attention"], ["sliding_attention"], ["linear_attention"]
FAMILIES = {
    "gemma": Family("Gemma 4 26B-A4B", "Q4_K_M", 5 * _WINDOW + _FULL, _GEMMA),
    "gpt-oss": Family("gpt-oss-20b", "MXFP4_MOE", _WINDOW + _FULL, _GPT_OSS),
    "qwen": Family("Qwen3.5-35B-A3B", "Q4_K_M", 3 * _DELTA + _FULL, _QWEN),
}


@dataclass
class DrawnBlocks(Derived):
    """A random source, of whose matrices only the first rows are ever made."""

    pools: dict[str, Blocks] = field(default_factory=dict)

    def quant_of(self, tensor: Tensor) -> str:
        return self.source.quant_of(tensor)

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        if tensor.kind != "matrix" or tensor.shape[0] <= _POOL_ROWS:
            return self.source.read(tensor, expert, rows)
        quant = QUANTS[self.quant_of(tensor)]
        if tensor.name not in self.pools:
            first_rows = self.source.read(tensor, tensor.copies[0], slice(0, _POOL_ROWS))
            self.pools[tensor.name] = quantise(first_rows, quant.name)
        units = tensor.shape[1] // (BLOCK * quant.span)  # a super-block's parts stay together
        seed = zlib.crc32(f"{tensor.name} {expert} {rows.start}".encode())
        count = rows.stop - rows.start
        chosen = np.random.default_rng(seed).integers(_POOL_ROWS * units, size=count * units)
        drawn = (
            array.reshape(_POOL_ROWS * units, -1).take(chosen, 0).reshape(count, *array.shape[1:])
            for array in self.pools[tensor.name].fields()
        )
        return Blocks(quant.name, *drawn)


def made_up_tokenizer(size: int) -> dict[str, Any]:
    """The settings of a byte-level BPE with a merge for each token, which takes as long to build as
    a real one of that size."""
    tokens = sorted(ByteLevel.alphabet())
    known, merges, random = set(tokens), [], np.random.default_rng(0)
    while len(tokens) < size - 1:
        for left, right in random.integers([len(tokens), 512], size=(256, 2)).tolist():
            pair = tokens[left], tokens[right % len(tokens)]
            if (token := "".join(pair)) not in known and len(tokens) < size - 1:
                known.add(token)
                tokens.append(token)
                merges.append(" ".join(pair))
    settings = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*tokens, "<|endoftext|>"],
        "token_type": [bpe.NORMAL] * len(tokens) + [bpe.CONTROL],
        "merges": merges,
        "bos_token_id": size - 1,
        "eos_token_id": size - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def _spec(name: str) -> cflow.ModelSpec:
    if name in FAMILIES:
        return FAMILIES[name].spec()
    whole = name.removesuffix("-cut")
    return SHAPES[whole].replace(layers=CUT_LAYERS[whole]) if name != whole else SHAPES[name]


def gguf_file(folder: Path, name: str, quant: str) -> Path:
    """The file that every engine runs, made unless `folder` has it. A `quant` in capitals is a mix.
    For "q4_k_m", llama.cpp's own quantiser makes that mix from Q8_0. Otherwise all matrices but
    Granite's head have the one format."""
    path = folder / f"{name}-{quant}{'-mix' * quant.isupper()}.gguf"
    if path.exists():
        return path
    if quant == "q4_k_m":
        source = gguf_file(folder, name, "q8_0")
        with replacing(path) as partial:
            quantise_file(source, partial, "Q4_K_M")
    elif name in CHECKPOINTS:
        head_quant = "q8_0" if name == "granite" else quant
        export_gguf(cflow.load(CHECKPOINTS[name], quant=quant, head_quant=head_quant), path)
    else:
        model = cflow.random_model(_spec(name), quant=quant)
        # Only the whole shapes race for a first token, and a tokenizer slows every start of a peer.
        text = made_up_tokenizer(model.spec.vocab_size) if name in SHAPES else None
        export_gguf(model.with_weights(DrawnBlocks(model.weights.source)), path, text)
    return path


def about_head(name: str, cut: cflow.Model) -> str:
    def share(model: cflow.Model) -> float:
        graph, layout = model.spec.graph, model.layout()
        return node_bytes(graph.nodes[-1], layout) / streamed_bytes(graph, layout)

    whole = cflow.random_model(FAMILIES[name].spec(whole=True), quant=FAMILIES[name].mix)
    return (
        f"With {cut.spec.vocab_size:,} rows, the head is {share(cut):.0%} of the weights that a "
        f"token reads. In the whole model it is {share(whole):.0%}."
    )
