"""A model's tokenizer, special tokens and chat template as the settings of a GGUF header.

GGUF stores a vocabulary, but no rules: it can only name one of the ways of splitting a text that
llama.cpp knows. So the settings are read back by tokenizer.py, which reads them as llama.cpp does,
and the result is compared with the model's own tokenizer.
"""

import json
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from cflow.errors import CflowError, brief, first_few, require, warn
from cflow.families.gguf_form import Fields
from cflow.formats.gguf.tokenizer import RULE_KEYS, text_from_gguf
from cflow.text import bpe
from cflow.text.end_tokens import ends_among
from cflow.text.prompts import chat_text, framing_ids
from cflow.text.splitting import SPLITTINGS
from cflow.weights.model import Model

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_PHI_3_TOKENS = frozenset(("<s>", "</s>", "<unk>", "<|endoftext|>"))
_GEMMA_4_TOKEN = "<|turn>"
# The pieces of the texts on which tokenizers are compared: some of each kind that a rule may test.
_ASCII_PIECES = (
    *("a", "the", "The", "HTML", "'s", "'LL", "'d", "1", "23", "4567890", "...", "\r\n", "    "),
    *"     \n\n\t!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
)
_OTHER_PIECES = ("Ünï", "É", "да", "猫", "です", "한", "नमस्ते", "½", "٣", "。", "—", "🎉", "\u00a0")
_CHAT = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]


def text_settings(model: Model, *, exact_tokens: bool) -> Fields:
    """The header's settings, by their whole keys. If llama.cpp would then read or write some text
    otherwise than the model does, that is an error, or without `exact_tokens` a warning."""
    settings: Fields = {}
    if model.tokenizer:
        settings = _settings(model, model.tokenizer)
        difference = next(_differences(model, model.tokenizer, settings), "")
    else:
        problem = model.card.tokenizer_problem
        difference = problem and f"it could not be read ({problem})"
    losses = []
    if difference:
        losses += [f"GGUF cannot express the tokenizer of {model.spec.name} exactly: {difference}."]
    rules = dict(model.card.generation)
    if penalty := rules.pop("repetition_penalty", None):
        settings[RULE_KEYS["repetition_penalty"]] = float(penalty)
    if suppressed := rules.pop("suppress_tokens", None):
        settings[RULE_KEYS["suppress_tokens"]] = list(suppressed)
    if rules:
        losses += [f"GGUF has no place for the generation config's {', '.join(rules)}."]
    if message := " ".join(losses):
        require(
            not exact_tokens,
            f"{message} To accept that, pass exact_tokens=False, or --inexact-tokens to convert.",
        )
        warn(message, stacklevel=3)
    return settings


def _settings(model: Model, tokenizer: Tokenizer) -> Fields:
    described, size = json.loads(tokenizer.to_str())["model"], model.spec.vocab_size
    _require(described["type"] == "BPE", f"it is {described['type']}, and only BPE is written")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        _require(not described.get(option), f"its BPE sets {option}")
    _require(described["merges"], "it has no merges")
    _require(max(described["vocab"].values()) < size, f"it has more than the model's {size:,} ids")
    # llama.cpp wants a token for each row of the embedding, and a model may have spare rows.
    names = [tokenizer.id_to_token(n) for n in range(size)]
    tokens = [name or f"[PAD{n}]" for n, name in enumerate(names)]
    types = [TokenType.NORMAL if name else TokenType.UNUSED for name in names]
    added = {n: token for n, token in tokenizer.get_added_tokens_decoder().items() if n < size}
    for n, token in added.items():
        types[n] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    vocabulary = _roles(model, tokens)
    merges = [" ".join(pair) for pair in described["merges"]]
    if described["byte_fallback"]:
        _require(_BYTE_TOKENS.issubset(tokens), "it lacks a token such as <0x0A> for some bytes")
        types = [TokenType.BYTE if t in _BYTE_TOKENS else types[n] for n, t in enumerate(tokens)]
        first = tokenizer.encode("a", add_special_tokens=False).tokens[0]
        vocabulary["add_space_prefix"] = first.startswith(bpe.SPACE)
        # llama.cpp always gives Gemma 4's kind a start token, so it is of no use without one.
        if _GEMMA_4_TOKEN in tokens and vocabulary["add_bos_token"]:
            vocabulary |= {"model": "gemma4", "merges": merges}
        else:
            vocabulary |= {"model": "llama", "scores": _scores(tokens, described["merges"])}
    else:
        pre = _splitting(tokenizer, described["ignore_merges"])
        vocabulary |= {"model": "gpt2", "pre": pre, "merges": merges}
    vocabulary |= {"tokens": tokens, "token_type": list(map(int, types))}
    settings = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    if model.card.chat_template:
        settings["tokenizer.chat_template"] = model.card.chat_template
    if any(token.rstrip for token in added.values()) and _PHI_3_TOKENS.issubset(tokens):
        settings["general.name"] = "Phi3"  # the only way to say that tokens take the next spaces
    return settings


def _require(condition: object, cause: str) -> None:
    require(condition, f"GGUF cannot express this tokenizer: {cause}. Save a .cflow instead.")


def _roles(model: Model, tokens: list[str]) -> Fields:
    """Which tokens start and end a text. A file must name both, or llama.cpp picks its own."""
    ids = bpe.numbered(tokens)
    named = {role: [ids[text]] for role, text in model.card.special_tokens.items() if text in ids}
    before, after = framing_ids(model)
    _require(max(len(before), len(after)) <= 1, "it puts several tokens before or after a text")
    declared = [n for n in model.card.eos_ids if 0 <= n < len(tokens)]
    eos = after or named.get("eos_token") or declared[:1]
    _require(eos, "it has no end token, so llama.cpp would end replies at an ordinary one")
    known = ends_among(tokens)  # llama.cpp stops at these anyway
    other_ends = [n for n in declared if n not in eos and tokens[n] not in known]
    roles = {
        "bos": before or named.get("bos_token") or eos,
        "eos": eos,
        "eot": other_ends[:1],
        "eom": other_ends[1:2],
        "unknown": named.get("unk_token"),
        "padding": named.get("pad_token"),
    }
    framing = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    return framing | {f"{role}_token_id": found[0] for role, found in roles.items() if found}


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece's score for each token: the earlier the merges that make it, the higher. Tokens
    whose merges are mixed in the list had equal scores, and get equal ones again."""
    made = [left + right for left, right in merges]
    last_rank = bpe.numbered(made)
    scores: dict[str, int] = {}
    score, end_of_tie = 0, -1
    for rank, token in enumerate(made):
        if rank > end_of_tie:
            score -= 1
        scores[token], end_of_tie = score, max(end_of_tie, last_rank[token])
    return [float(scores.get(token, score - 1)) for token in tokens]


def _splitting(tokenizer: Tokenizer, whole_words: bool) -> str:
    """The name of the pre-tokenizer that cuts texts as this tokenizer does. Equal patterns can be
    spelt in many ways, so their cuts are compared, and not their spelling."""
    own = tokenizer.pre_tokenizer
    _require(own, "it is neither byte-level BPE nor SentencePiece with tokens for bytes")
    names = {splitting: name for name, splitting in reversed(SPLITTINGS.items())}
    # Those that treat whole words otherwise come last. llama.cpp has only such a one for gpt-oss.
    best_first = sorted(names, key=lambda splitting: splitting.whole_words != whole_words)
    candidates = {names[each]: bpe.byte_level({}, [], each).pre_tokenizer for each in best_first}

    def agreeing(texts: list[str]) -> list[str]:
        cuts = [own.pre_tokenize_str(text) for text in texts]
        return [
            name
            for name, other in candidates.items()
            if all(other.pre_tokenize_str(t) == cut for t, cut in zip(texts, cuts, strict=True))
        ]

    # One that is right only for ASCII is the nearest, and `_differences` then reports it.
    found = agreeing(_texts(*_OTHER_PIECES)) or agreeing(_texts())
    _require(found, f"llama.cpp has no pre-tokenizer that splits a text as {brief(own)} does")
    return found[0]


def _texts(*pieces: str) -> list[str]:
    """Short texts made of ASCII and these pieces, which are the same every time."""
    choose = random.Random(0).choices
    return ["".join(choose((*_ASCII_PIECES, *pieces), k=8)) for _ in range(1500)]


def _differences(model: Model, own: Tokenizer, settings: Fields) -> Iterator[str]:
    """What a reader of these settings would do otherwise than the model, the plainest first."""
    read, card = text_from_gguf(settings.get)
    assert read
    size = model.spec.vocab_size
    ours, theirs = json.loads(own.to_str()), json.loads(read.to_str())
    for step in _steps(ours["normalizer"]):
        if step not in _steps(theirs["normalizer"]):
            yield f"llama.cpp does not apply its {step['type']} normalizer to a text"
    if odd := _added_tokens(ours, size) ^ _added_tokens(theirs, size):
        names = first_few(sorted({repr(content) for content, *_ in odd}))
        yield f"llama.cpp has other rules for finding {names} in a text"
    if _merges(ours) != _merges(theirs):
        yield "SentencePiece's scores cannot stand for its merges"
    if ours["model"]["ignore_merges"] != theirs["model"]["ignore_merges"]:
        words = ours["model"]["vocab"].keys() - {token["content"] for token in ours["added_tokens"]}
        if unmerged := [
            w for w in words if len(own.model.tokenize(w) + read.model.tokenize(w)) > 2
        ]:
            yield f"llama.cpp has another rule for the whole words {first_few(sorted(unmerged))}"
    if lost := [n for n in model.card.eos_ids if 0 <= n < size and n not in card.eos_ids]:
        yield f"llama.cpp would not end a reply at the tokens {brief(lost)}"

    sample = random.Random(0).choices(range(size), k=200)
    words = [own.decode([n]) for n in sample]
    added = [content for content, *_ in sorted(_added_tokens(ours, size))[:30]]
    for text in _texts(*_OTHER_PIECES, *added) + _texts(*words):
        ids = [one.encode(text, add_special_tokens=False).ids for one in (own, read)]
        if ids[0] != ids[1]:
            yield f"llama.cpp would give other tokens for some texts, such as {text!r}"

    card.special_tokens.pop("unk_token", None)  # llama.cpp gives a template only the bos and eos
    card.special_tokens.pop("pad_token", None)
    if _chat(model) != _chat(Model(model.spec, model.weights, read, card)):
        yield "its chat template needs special tokens that llama.cpp would not give it"


def _steps(normalizer: Any) -> list[Any]:
    """A normalizer of a tokenizer.json as a flat list."""
    if normalizer and normalizer["type"] == "Sequence":
        return [step for inner in normalizer["normalizers"] for step in _steps(inner)]
    return [normalizer] if normalizer else []


def _added_tokens(described: Fields, size: int) -> set[tuple[Any, ...]]:
    """The tokens that are found whole in a text, each with its rules for the spaces around it."""
    keys = "content", "lstrip", "rstrip", "single_word"
    added = (token for token in described["added_tokens"] if token["id"] < size)
    return {tuple(token[key] for key in keys) for token in added}


def _merges(described: Fields) -> set[tuple[str, str]]:
    """The merges, without those that would make an added token, which is never built from parts."""
    added = {token["content"] for token in described["added_tokens"]}
    return {(a, b) for a, b in described["model"]["merges"] if a + b not in added}


def _chat(model: Model) -> str | None:
    with suppress(CflowError):  # it has no template, or one that refuses this chat
        return chat_text(model, _CHAT)
    return None
