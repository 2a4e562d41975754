"""The vocabulary in a GGUF file as a `tokenizers.Tokenizer`."""

import warnings
from collections.abc import Callable
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from cflow.formats.description import parse_tokenizer
from cflow.weights.model import TRAINED, Card

_CONTROL, _USER_DEFINED = 3, 4
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DIGITS = dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), r"\p{N}{1,3}") | {"qwen2": r"\p{N}"}
Setting = Callable[..., Any]  # (key after "tokenizer.", default) -> value


def text_from_gguf(setting: Setting) -> tuple[Tokenizer | None, Card]:
    """`setting(key)` or `setting(key, default)` gives a value of the header, an array as a list."""
    tokenizer = tokenizer_from_gguf(lambda key, *default: setting(f"tokenizer.{key}", *default))
    ids = {key: setting(f"tokenizer.ggml.{key}_token_id", None) for key in ("bos", "eos", "eot")}
    known = {key: token for key, token in ids.items() if token is not None}
    return tokenizer, Card(
        TRAINED,
        eos_ids=tuple(sorted({token for key, token in known.items() if key != "bos"})),
        chat_template=setting("tokenizer.chat_template", None),
        special_tokens={
            f"{key}_token": tokenizer.id_to_token(n) or "" for key, n in known.items() if tokenizer
        },
    )


def tokenizer_from_gguf(setting: Setting) -> Tokenizer | None:
    if whole := setting("huggingface.json", None):
        return parse_tokenizer(whole)
    kind, tokens = setting("ggml.model", None), setting("ggml.tokens", None)
    if not tokens:
        return None
    build = {"gpt2": _byte_level, "llama": _sentence_piece}.get(kind)
    tokenizer = build(tokens, setting) if build else None
    if tokenizer is None:
        name = f"{kind}, {setting('ggml.pre', 'default')}"
        warnings.warn(
            f"This file's tokenizer ({name}) is not implemented. Give token ids.", stacklevel=2
        )
        return None
    for token, role in zip(tokens, setting("ggml.token_type", ()), strict=False):
        if role in (_CONTROL, _USER_DEFINED):
            tokenizer.add_tokens([AddedToken(token, special=role == _CONTROL, normalized=False)])
    start = setting("ggml.bos_token_id", None)
    by_default = kind == "llama" or setting("ggml.pre", "").startswith("llama")
    if start is not None and setting("ggml.add_bos_token", by_default):
        special = {"id": "start", "ids": [start], "tokens": [tokens[start]]}
        tokenizer.post_processor = processors.TemplateProcessing(
            single="start $A", special_tokens=[special]
        )
    return tokenizer


def _bpe(tokens: list[str], merges: list[Any], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(
            models.BPE({token: n for n, token in enumerate(tokens)}, merges, **options)
        )
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"its tokenizer is inconsistent ({error})") from None


def _byte_level(tokens: list[str], setting: Setting) -> Tokenizer | None:
    splitting = setting("ggml.pre", "default")
    steps: list[Any] = [
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting not in _DIGITS)
    ]
    if splitting in _DIGITS:
        steps.insert(
            0, pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", _DIGITS[splitting])), "isolated")
        )
    elif splitting in ("smollm", "starcoder", "refact"):
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif splitting not in ("default", "gpt-2", "olmo", "mpt"):
        return None
    merges = [tuple(merge.split(" ", 1)) for merge in setting("ggml.merges")]
    tokenizer = _bpe(tokens, merges, ignore_merges=splitting.startswith("llama"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(tokens: list[str], setting: Setting) -> Tokenizer:
    """SentencePiece joins the neighbours that make the best-scoring token. As merges, that is every
    way to cut a token in two, in the order of the tokens' scores."""
    known = set(tokens)
    scores = setting("ggml.scores")
    merges = [
        (token[:cut], token[cut:])
        for _, token in sorted(zip(scores, tokens, strict=True), key=lambda pair: -pair[0])
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    unknown = tokens[setting("ggml.unknown_token_id", 0)]
    tokenizer = _bpe(tokens, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    leading = int(setting("ggml.add_space_prefix", True))
    prefix = [normalizers.Prepend("▁")] if leading else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", leading, 0),
        ]
    )
    return tokenizer
