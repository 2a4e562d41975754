"""The two kinds of byte-pair encoding (BPE), each built from a bare vocabulary."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from cflow.text.splitting import Splitting

Vocabulary = dict[str, int]
Merge = tuple[str, str]
SPACE = "▁"  # how SentencePiece writes a space
# SentencePiece's types of token, which GGUF took over. The last three are found in a text whole.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
ADDED_TYPES = UNKNOWN, CONTROL, USER_DEFINED


class UnknownTokenizer(Exception):
    """Raised when the files do not settle how text becomes tokens, or do so in a way that is not
    implemented.

    A guess would give the model other tokens than it was trained on. So it gets no tokenizer, and
    takes only token ids. The message names the cause and the remedy.
    """


def byte_level(vocabulary: Vocabulary, merges: Sequence[str], splitting: Splitting) -> Tokenizer:
    """A tokenizer of GPT-2's kind, byte-level BPE. A merge is two tokens with a space between them,
    and the first is the best."""
    tokenizer = _bpe(vocabulary, _pairs(merges), ignore_merges=splitting.whole_words)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece(
    tokens: Sequence[str], scores: Sequence[float], unknown: str, *, space_first: bool
) -> Tokenizer:
    """A tokenizer of Llama 2's kind, SentencePiece BPE. With `space_first`, a space is put before
    the text, and after each added token in it. A character that has no token is spelt in bytes,
    such as <0xE2>."""
    merges = list(_merges_by_score(tokens, scores))
    tokenizer = _bpe(numbered(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    prefix = [normalizers.Prepend(SPACE)] if space_first else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = sentence_piece_decoder(space_first)
    return tokenizer


def sentence_piece_by_merges(vocabulary: Vocabulary, merges: Sequence[str]) -> Tokenizer:
    """Gemma 4's tokenizer. Its tokens are SentencePiece's, but it lists merges in place of scores.
    No space is put before a text, and no token joins a line to the line breaks round it."""
    tokenizer = _bpe(vocabulary, _pairs(merges), byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    tokenizer.decoder = sentence_piece_decoder(space_first=False)
    return tokenizer


def sentence_piece_decoder(space_first: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", int(space_first), 0)])


def numbered(tokens: Sequence[str]) -> Vocabulary:
    return {token: n for n, token in enumerate(tokens)}


def surround(tokenizer: Tokenizer, start: int | None, end: int | None) -> None:
    """Have the tokenizer put these tokens round a plain prompt. A chat template writes its own."""
    given = {name: n for name, n in (("start", start), ("end", end)) if n is not None}
    if given:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[part for part in ("start", "$A", "end") if part in (*given, "$A")],
            special_tokens=[
                {"id": name, "ids": [n], "tokens": [tokenizer.id_to_token(n)]}
                for name, n in given.items()
            ],
        )


def ensure_start(tokenizer: Tokenizer, start: int) -> None:
    """Have a tokenizer that puts nothing before a plain prompt put `start` there."""
    sample = tokenizer.encode("a")
    if not sample.special_tokens_mask[0]:
        surround(tokenizer, start, sample.ids[-1] if sample.special_tokens_mask[-1] else None)


def _pairs(merges: Sequence[str]) -> list[Merge]:
    return [merge.partition(" ")[::2] for merge in merges]


def _merges_by_score(tokens: Sequence[str], scores: Sequence[float]) -> Iterator[Merge]:
    """The merges that stand for SentencePiece's scores.

    SentencePiece joins the neighbours that make the best-scoring token. As merges, that is every
    way to cut a token in two, in the order of the tokens' scores.

    Among equal scores it joins the leftmost pair, so a run of spaces grows from its left end.
    Putting the longest left part first does the same.
    """
    if len(scores) < len(tokens):
        raise ValueError(f"it has {len(tokens):,} tokens and only {len(scores):,} scores")
    own = {token: token for token in tokens}
    best_first = sorted(range(len(tokens)), key=scores.__getitem__, reverse=True)
    for _, equals in groupby(best_first, scores.__getitem__):
        merges = [
            (left, right)
            for token in map(tokens.__getitem__, equals)
            for cut in range(1, len(token))
            if (left := own.get(token[:cut])) and (right := own.get(token[cut:]))
        ]
        yield from sorted(merges, key=lambda merge: -len(merge[0]))


def _bpe(vocabulary: Vocabulary, merges: list[Merge], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE(vocabulary, merges, **options))
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"its tokenizer is inconsistent ({error})") from None
