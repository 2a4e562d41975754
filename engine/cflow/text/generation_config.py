"""What a transformers generation config says about which tokens may come and where a reply ends.

Its choice of a strategy (do_sample, temperature, top_p, num_beams and so on) is left out, because
decoding is greedy unless the caller asks otherwise. `runtime/rules.py` applies what is kept.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from cflow.errors import CflowError, brief, check_int, check_number, require

# These change the text of greedy decoding too. Each is given with the value that switches it off.
_NOT_IMPLEMENTED = {
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    "watermarking_config": None,
    "force_words_ids": None,
    "constraints": None,
    "dola_layers": None,
    "max_time": None,
}
# Older releases of transformers wrote every default into a config, even 20 for max_length.
_DEFAULTS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "max_length": 20}


def rules_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The checked rules among `settings`, as plain JSON under transformers' names."""
    given = {key: value for key, value in settings.items() if not _is_unset(value)}
    for key, off in _NOT_IMPLEMENTED.items():
        require(
            given.get(key, off) == off,
            f"The generation config sets {key} to {brief(given.get(key))}, which changes the text "
            "and is not implemented. To do without it, remove it from a copy of the model's "
            "generation_config.json or config.json.",
        )
    rules = {
        key: check(f"The generation config's {key}", given[key])
        for key, check in _CHECKS.items()
        if key in given and given[key] != _DEFAULTS.get(key)
    }
    # As in transformers, a count of new tokens overrides a length, which includes the prompt.
    if "max_new_tokens" in rules:
        rules.pop("max_length", None)
    if "min_new_tokens" in rules:
        rules.pop("min_length", None)
    if rules.get("min_new_tokens") == 0:
        del rules["min_new_tokens"]
    return rules


def check_stop_strings(name: str, value: object) -> list[str]:
    strings = [value] if isinstance(value, str) else value
    if isinstance(strings, list | tuple) and all(isinstance(s, str) and s for s in strings):
        return list(strings)
    raise CflowError(
        f"{name} must be a string or a list of strings, none of them empty, not {brief(value)}."
    )


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def _count(name: str, value: object) -> int:
    return check_int(name, value, 0)


def _factor(name: str, value: object) -> float:
    return check_number(name, value, 0, above=True)


def _list(name: str, value: object, of: str, length: int | None = None) -> list[Any]:
    if isinstance(value, list | tuple) and value and length in (None, len(value)):
        return list(value)
    raise CflowError(f"{name} must be a list of {of}, not {brief(value)}.")


def _ids(name: str, value: object) -> list[int]:
    return [_count(f"{name}: each id", token) for token in _list(name, value, "token ids")]


def _one_or_more_ids(name: str, value: object) -> list[int]:
    return _ids(name, [value] if isinstance(value, int) else value)


def _phrases(name: str, value: object) -> list[list[int]]:
    return [_ids(f"{name}: each entry", ids) for ids in _list(name, value, "lists of token ids")]


def _biases(name: str, value: object) -> list[list[Any]]:
    biases = []
    for entry in _list(name, value, "pairs [token ids, bias]"):
        ids, bias = _list(f"{name}: each entry", entry, "token ids and a bias", length=2)
        if isinstance(bias, float) and math.isinf(bias):  # which plain JSON cannot hold
            bias = math.copysign(1e30, bias)
        bias = check_number(f"{name}: each bias", bias, -1e30, 1e30)
        biases.append([_ids(f"{name}: each entry's ids", ids), bias])
    return biases


def _decay(name: str, value: object) -> list[float]:
    start, factor = _list(name, value, "a start and a factor", length=2)
    return [_count(f"{name}: the start", start), _factor(f"{name}: the factor", factor)]


_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "sequence_bias": _biases,
    "repetition_penalty": _factor,
    "no_repeat_ngram_size": _count,
    "bad_words_ids": _phrases,
    "suppress_tokens": _ids,
    "begin_suppress_tokens": _ids,
    "forced_bos_token_id": _count,
    "forced_eos_token_id": _one_or_more_ids,
    "exponential_decay_length_penalty": _decay,
    "min_new_tokens": _count,
    "min_length": _count,
    "max_new_tokens": _count,
    "max_length": _count,
    "stop_strings": check_stop_strings,
}
