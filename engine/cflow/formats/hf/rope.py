"""The RoPE settings of a config.json, as fields of a spec.

Pair i of a head's dimensions turns by theta ** (-2i / dims) radians a position. Each way of
stretching the context divides these frequencies, and some also multiply the cosines and sines.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cflow.errors import check_int, check_number, require
from cflow.families.family import Config, Family
from cflow.model.hyperparameters import Hyperparameters, head_dim_of

# transformers 5 keeps these in rope_parameters. Before, they were spread over the config.
_SPREAD = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
_KNOWN = {
    *(*_SPREAD, "rope_type", "type", "factor", "original_max_position_embeddings", "finetuned"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "attention_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "llama_4_scaling_beta"),
    # Multimodal RoPE gives some pairs an image's row or column. In text, all are the position.
    *("mrope_section", "mrope_interleaved"),
}
_GLOBAL, _WINDOWED = "full_attention", "sliding_attention"
_STILL = 1e30  # the divisor of a pair that does not turn. GGUF files use this number too


def rope_settings(config: Config, family: Family, spec: Hyperparameters) -> Config:
    """A config may give each type of layer its own RoPE. The spec's is then that of the global
    layers, and the windowed ones differ from plain RoPE only in their theta."""
    by_type = config.get("rope_parameters") or {}
    head_dim = spec.global_head_dim or head_dim_of(spec)
    if "layer_types" not in family.own_keys or not by_type.keys() & {_GLOBAL, _WINDOWED}:
        return _one_rope(config, family, head_dim)
    require(
        by_type.keys() <= {_GLOBAL, _WINDOWED},
        f"Put all of rope_parameters under {_GLOBAL} or {_WINDOWED}, or none of them.",
    )
    settings = _one_rope(config | {"rope_parameters": by_type.get(_GLOBAL)}, family, head_dim)
    local = _given(by_type.get(_WINDOWED) or {})
    require(
        _kind(local) == "default" and local.keys() <= {"rope_type", "type", "rope_theta"},
        "RoPE scaling in sliding layers is not implemented.",
    )
    theta = local.get("rope_theta", spec.local_rope_theta or settings["rope_theta"])
    theta = check_number("rope_theta", theta, 0, above=True)
    return settings | {"local_rope_theta": theta if spec.window else None}


def _one_rope(config: Config, family: Family, head_dim: int) -> Config:
    rope = _parameters(config)
    kind = _kind(rope)
    require(
        kind in _KINDS,
        f"The RoPE scaling {kind!r} is not implemented. These are: {', '.join(_KINDS)}.",
    )
    unknown = sorted(rope.keys() - _KNOWN)
    require(
        not unknown,
        f"RoPE's {', '.join(unknown)} is not implemented. If the model was trained without it, "
        "remove it from config.json.",
    )
    require(
        kind != "default" or rope.get("factor") in (None, 1),
        "RoPE has a factor but no type of scaling. Set its rope_type, or remove the factor.",
    )
    theta = rope.get("rope_theta", family.defaults.get("rope_theta", 1e4))
    theta = check_number("rope_theta", theta, 0, above=True)
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
    require(
        share == 1 or family.partial_rope,
        f"A {config['model_type']} model turns whole heads, but this has a partial_rotary_factor. "
        "If it was trained with transformers, which ignores that key, remove it from config.json.",
    )
    dims = check_int("The number of rotary dimensions", int(head_dim * share), 0, head_dim)
    settings = {"rope_theta": theta, "rope_dims": dims} | _KINDS[kind](rope, theta, dims)
    if growth := rope.get("llama_4_scaling_beta"):
        positions = rope["original_max_position_embeddings"]
        settings |= {"query_growth": growth, "query_growth_positions": positions}
    return settings


def _kind(rope: Config) -> str:
    kind = rope.get("rope_type") or rope.get("type")
    return kind if kind and kind != "mrope" else "default"


def _parameters(config: Config) -> Config:
    """RoPE's settings, from wherever the config keeps them. A rope_scaling that was added to a
    config from transformers 5 joins its rope_parameters."""
    spread = {key: config.get(key) for key in _SPREAD}
    new, old = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    new, old = (_given(each) | {"rope_type": _kind(each)} if each else {} for each in (new, old))
    for key in sorted(new.keys() & old.keys()):
        require(
            new[key] in (old[key], "default"),
            f"rope_scaling and rope_parameters disagree on {key}. Keep only rope_parameters.",
        )
    rope = _given(spread) | new | old
    require(
        not any(isinstance(value, dict) for value in rope.values()),
        "RoPE parameters for each type of layer are not implemented for this architecture.",
    )
    original = "original_max_position_embeddings"
    length = config.get(original) or rope.get(original) or config.get("max_position_embeddings")
    return rope | {original: length} if length else rope


def _given(settings: Config) -> Config:
    return {key: value for key, value in settings.items() if value is not None}


def _divisors(divisors: NDArray[np.float64]) -> Config:
    return {"rope_scaling": tuple(divisors.tolist())}


def _blend(kept: NDArray[np.float64], factor: float) -> Config:
    """The divisors for frequencies that are stretched in part. A pair's frequency is kept where
    `kept` is 1, and divided by `factor` where it is 0."""
    return _divisors(1 / (kept + (1 - kept) / factor))


def _factor(rope: Config) -> float:
    """How many times longer the context has become."""
    factor = rope.get("factor")
    if factor is None:
        factor = rope["max_position_embeddings"] / rope["original_max_position_embeddings"]
    return check_number("RoPE's factor", factor, 0, above=True)


def _linear(rope: Config, theta: float, dims: int) -> Config:
    return _divisors(np.full(dims // 2, float(rope["factor"])))


def _proportional(rope: Config, theta: float, dims: int) -> Config:
    """Gemma 4's RoPE. It pairs up the whole head, but only the fastest pairs turn."""
    share = check_number("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 0, 1)
    turns = np.arange(dims // 2) < share * dims // 2
    return _divisors(np.where(turns, float(rope.get("factor", 1)), _STILL))


def _llama3(rope: Config, theta: float, dims: int) -> Config:
    """Llama 3's scaling. A pair that turns rarely in the original context is slowed in full; a busy
    one is kept."""
    frequencies = theta ** (-np.arange(0, dims, 2) / dims)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return _blend(kept, rope["factor"])


def yarn(rope: Config, theta: float, dims: int) -> Config:
    """YaRN's scaling. It is like Llama 3's, but the blend is linear in the pair's number, and the
    scores are sharpened."""
    factor = _factor(rope)

    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return dims / 2 * math.log(wavelength / (2 * math.pi), theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    kept = 1 - np.clip((np.arange(dims // 2) - first) / (last - first or 0.001), 0, 1)
    gain = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = sharpening(rope["mscale"]) / sharpening(rope["mscale_all_dim"])
    return _blend(kept, factor) | {
        "rope_gain": rope.get("attention_factor") or gain,
        # Authors switch YaRN on without raising max_position_embeddings, so that may be stale.
        "trained_context": round(rope["original_max_position_embeddings"] * factor),
    }


def longrope(rope: Config, theta: float, dims: int) -> Config:
    """LongRoPE's scaling. Past the original context, every position gets other divisors, which
    would make the KV cache stale. So the context ends there."""
    original = rope["original_max_position_embeddings"]
    gain = math.sqrt(1 + math.log(max(_factor(rope), 1), original))
    return _divisors(np.array(rope["short_factor"], np.float64)) | {
        "rope_gain": rope.get("attention_factor") or gain,
        "max_context": original,
    }


def _dynamic(rope: Config, theta: float, dims: int) -> Config:
    """Dynamic scaling, which is plain RoPE within the trained context. Past that, theta grows with
    every token."""
    return {"max_context": rope["max_position_embeddings"]}


_KINDS: dict[str, Callable[[Config, float, int], Config]] = {
    "default": lambda rope, theta, dims: {},
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": yarn,
    "longrope": longrope,
    "dynamic": _dynamic,
}
