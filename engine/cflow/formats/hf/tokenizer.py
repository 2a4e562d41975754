"""The tokenizer, the end tokens, the chat template and the rules of generation in a Hugging Face
folder, as transformers reads them."""

from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from cflow.errors import brief, check_int, require, warn
from cflow.families import text_half
from cflow.families.family import Config
from cflow.formats.description import parse_tokenizer
from cflow.formats.hf.older_tokenizer import (
    NotImplementedTokenizer,
    from_sentence_piece,
    from_vocabulary_and_merges,
)
from cflow.host.files import malformed, read_json, read_text
from cflow.text import bpe
from cflow.text.end_tokens import ends_among, in_order
from cflow.text.generation_config import rules_of
from cflow.weights.model import TRAINED, Card

TOKENIZER_FILE_PATTERNS = [
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
]
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# A model's type -> the class of its tokenizer, for a folder that names none.
_CLASSES = {
    "gpt2": "GPT2",
    **dict.fromkeys(("gemma3_text", "gemma4_text", "gemma4_unified_text"), "Gemma"),
    **dict.fromkeys(("gpt_neox", "olmoe"), "GPTNeoX"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), "Qwen2"),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), "Qwen3_5"),
}
# A class -> the tokens that it has unless the folder names others.
_USUAL_TOKENS = {
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "GPTNeoX": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Qwen3_5": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")},
}


def has_tokenizer(folder: Path) -> bool:
    choices = ["tokenizer.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"]
    return any(all((folder / name).exists() for name in names) for names in choices)


def text_from_folder(folder: Path, config: Config) -> tuple[Tokenizer | None, Card]:
    with malformed(folder, "model folder"):
        settings = _optional(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # which replaced the two older files
            settings |= _optional(folder / "special_tokens_map.json")
        stated = settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
        kind = stated.removesuffix("Fast").removesuffix("Tokenizer")
        usual_kind = _CLASSES.get(text_half(config).get("model_type", ""), "")
        if not kind or usual_kind == "Qwen3_5":  # whose folders name Qwen2's class, wrongly
            kind = usual_kind
        problem = ""
        try:
            tokenizer = _bare_tokenizer(folder, kind, settings, config)
            if tokenizer:
                usual = _USUAL_TOKENS.get(kind or _unnamed_class(folder), {}).items()
                known = {k: v for k, v in usual if tokenizer.token_to_id(v) is not None}
                settings = known | settings
                if usual_kind == "Gemma" and "bos_token" in settings:  # it needs one in any case
                    settings = {"add_bos_token": True} | settings
                _add_tokens(tokenizer, folder, settings)
                _settle_start(tokenizer, folder, settings, config)
        except bpe.UnknownTokenizer as reason:
            warn(f"{folder} takes only token ids, and no text. {reason}", stacklevel=2)
            tokenizer, problem = None, str(reason)
        named = {role: _text(token) for role, token in _named_tokens(settings).items()}
        template = _template(folder, settings)
        ends = _end_ids(folder, config, tokenizer, named, template or "")
        rules = rules_of(_generation_settings(folder, config))
    return tokenizer, Card(
        TRAINED,
        eos_ids=ends,
        chat_template=template,
        special_tokens=named,
        generation=rules,
        tokenizer_problem=problem,
    )


def _generation_settings(folder: Path, config: Config) -> Config:
    """The generation config. Models from before generation_config.json keep the same keys in
    config.json."""
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else (config.get("text_config") or {}) | config


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _unnamed_class(folder: Path) -> str:
    """The class of tokenizer for a folder that names none. Without tokenizer.json, only a
    tokenizer.model is read with no class named."""
    return "" if (folder / "tokenizer.json").exists() else "Llama"


def _bare_tokenizer(folder: Path, kind: str, settings: Config, config: Config) -> Tokenizer | None:
    if (folder / "tokenizer.json").exists():
        tokenizer = parse_tokenizer(read_text(folder / "tokenizer.json"))
    elif (folder / "tokenizer.model").exists():
        tokenizer = from_sentence_piece(folder / "tokenizer.model")
    elif has_tokenizer(folder):
        return from_vocabulary_and_merges(folder, kind, settings)
    elif any((folder / name).exists() for name in ("vocab.json", "merges.txt", "tekken.json")):
        raise NotImplementedTokenizer("its other tokenizer files are not enough")
    else:
        return None
    is_llamas = kind == "Llama" and config.get("model_type") == "llama"
    if not (folder / "tokenizer.json").exists():
        is_llamas |= settings.get("legacy") is False and kind != "Gemma"
    if is_llamas and getattr(tokenizer.model, "byte_fallback", False):
        return _with_llamas_spaces(tokenizer, settings)
    return tokenizer


def _with_llamas_spaces(tokenizer: Tokenizer, settings: Config) -> Tokenizer:
    """The tokenizer, with spaces put in as Llama 2's class puts them.

    For Llama 2's class the settings overrule the file: a space goes before the text, and only with
    `legacy` also after each special token in it.
    """
    space_first = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if space_first else "never"
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(bpe.SPACE, scheme, split=False)
    tokenizer.decoder = bpe.sentence_piece_decoder(space_first)
    return parse_tokenizer(tokenizer.to_str())  # so that added tokens forget the old normalizer


def _named_tokens(settings: Config) -> dict[str, Any]:
    """The tokens that have a role, such as {"eos_token": "</s>"}. A token is its text, or a dict
    that also has its flags."""
    extra = settings.get("extra_special_tokens")
    entries = dict.fromkeys(_ROLES) | settings | (extra if isinstance(extra, dict) else {})
    return {
        role: token
        for role, token in entries.items()
        if role.endswith("_token") and token and isinstance(token, str | dict)
    }


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _added(token: Any, **overrides: bool) -> AddedToken:
    flags = {key: token[key] for key in _FLAGS if key in token} if isinstance(token, dict) else {}
    return AddedToken(_text(token), **flags | overrides)


def _add_tokens(tokenizer: Tokenizer, folder: Path, settings: Config) -> None:
    """Add the tokens that only the files beside the vocabulary list."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    listed = [*_named_tokens(settings).values(), *(extra if isinstance(extra, list) else ())]
    special = {_text(token): _added(token, special=True) for token in listed}
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in settings:
        numbered = {int(n): _added(token) for n, token in settings["added_tokens_decoder"].items()}
    else:
        numbered = {
            n: _added(text, special=text in special)
            for text, n in _optional(folder / "added_tokens.json").items()
            if text not in present
        }
    tokenizer.add_tokens([numbered[n] for n in sorted(numbered)])
    present |= {token.content for token in numbered.values()}
    tokenizer.add_tokens([token for text, token in special.items() if text not in present])
    for n, token in numbered.items():
        if (actual := tokenizer.token_to_id(token.content)) != n:
            raise bpe.UnknownTokenizer(
                f"Its tokenizer files disagree: {brief(token.content)} is listed as token {n}, but "
                f"the vocabulary makes it {actual}. Get a fresh copy."
            )


def _settle_start(tokenizer: Tokenizer, folder: Path, settings: Config, config: Config) -> None:
    """Decide which tokens go round a prompt.

    tokenizer.json says so, and without it the settings do. A start token
    that they ask for is added in either case, as llama.cpp's converter has it.
    """
    named, is_older = _named_tokens(settings), not (folder / "tokenizer.json").exists()
    if is_older and (folder / "tokenizer.model").exists():
        settings = {"add_bos_token": True} | settings  # as these models were trained
    start, end = (
        tokenizer.token_to_id(_text(named[role]))
        if role in named and settings.get(f"add_{role}")
        else None
        for role in ("bos_token", "eos_token")
    )
    if start is None and settings.get("add_bos_token"):
        start = config.get("bos_token_id")
        if start is None or start not in range(tokenizer.get_vocab_size()):
            raise bpe.UnknownTokenizer(
                "It asks for a start token, and names none. Set bos_token in "
                "tokenizer_config.json, or set add_bos_token to false."
            )
    if is_older:
        bpe.surround(tokenizer, start, end)
    elif start is not None:
        bpe.ensure_start(tokenizer, start)


def _template(folder: Path, settings: Config) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = settings.get("chat_template")
    template = template or _optional(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        if template and "default" not in template:
            warn(
                f"None of the chat templates in {folder} is named 'default', so none is used.",
                stacklevel=2,
            )
        template = template.get("default")
    require(isinstance(template, str | None), f"The chat template is not text: {brief(template)}.")
    return template


def _end_ids(
    folder: Path, config: Config, tokenizer: Tokenizer | None, named: dict[str, str], template: str
) -> tuple[int, ...]:
    """The ids at which a reply ends: those of the configs, those that the tokenizer names, and
    those that the template writes."""
    configs = config, config.get("text_config") or {}, _generation_settings(folder, config)
    declared = [
        check_int("eos_token_id", n, -1)
        for stated in (c.get("eos_token_id") for c in configs)
        if stated is not None
        for n in np.ravel(stated).tolist()
    ]
    others = []
    if tokenizer:
        added = tokenizer.get_added_tokens_decoder().values()
        ends = ends_among(token.content for token in added)
        texts = {text for text in ends if text in template}
        roles = ("eos_token", "eot_token", "eom_token")
        for names in (named, _optional(folder / "special_tokens_map.json")):
            texts |= {_text(names[role]) for role in roles if names.get(role)}
        others = [n for n in map(tokenizer.token_to_id, texts) if n is not None]
    size = text_half(config).get("vocab_size", np.inf)
    return in_order((n for n in declared if n >= 0), (n for n in others if n < size))
