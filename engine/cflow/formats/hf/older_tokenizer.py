"""The tokenizer files that came before tokenizer.json: vocab.json with merges.txt, and
SentencePiece's tokenizer.model. They leave much unsaid, which the name of a class then implies."""

from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from cflow.families.family import Config
from cflow.host.files import read_bytes, read_json, read_text
from cflow.text import bpe
from cflow.text.splitting import SPLITTINGS

# A class of transformers -> its splitting, and whether it composes accents first (NFC).
_BYTE_LEVEL = {
    "GPT2": ("gpt-2", False),
    "GPTNeoX": ("gpt-2", True),
    "Qwen2": ("qwen2", True),
    "Qwen3_5": ("qwen35", True),
}
_BPE = 2  # among SentencePiece's algorithms


class NotImplementedTokenizer(bpe.UnknownTokenizer):
    """Raised when the older files are sound, but cannot stand in for tokenizer.json."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"It has no tokenizer.json, and {reason}. Add that file.")


def from_vocabulary_and_merges(folder: Path, kind: str, settings: Config) -> Tokenizer:
    if not kind:
        raise NotImplementedTokenizer("no tokenizer_class says how its text is split into words")
    if kind not in _BYTE_LEVEL:
        raise NotImplementedTokenizer(f"its class of tokenizer, {kind}, is not implemented")
    splitting, composes = _BYTE_LEVEL[kind]
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line.strip(" \t") for line in lines if line.strip() and line[:8] != "#version"]
    tokenizer = bpe.byte_level(read_json(folder / "vocab.json"), merges, SPLITTINGS[splitting])
    if composes:
        tokenizer.normalizer = normalizers.NFC()
    if settings.get("add_prefix_space"):
        if splitting != "gpt-2":
            raise NotImplementedTokenizer(f"add_prefix_space is not implemented for {kind}")
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


def from_sentence_piece(path: Path) -> Tokenizer:
    """The tokenizer in a tokenizer.model. The file is a protocol buffer. The numbers of its fields
    are in sentencepiece_model.proto."""
    model = _fields(read_bytes(path), path)
    pieces = [dict(_fields(data, path)) for number, data in model if number == 1]
    if not pieces:
        raise NotImplementedTokenizer(f"its {path.name} is not a SentencePiece model")
    training, cleaning = (dict(_fields(dict(model).get(n, b""), path)) for n in (2, 3))
    algorithm, unknown_id = training.get(3), training.get(40, 0)
    replacements, space_first, joins_spaces = (
        cleaning.get(2),
        cleaning.get(3, 1),
        cleaning.get(4, 1),
    )
    if algorithm != _BPE:
        raise NotImplementedTokenizer(f"its {path.name} is not of the BPE kind, or is cut short")
    if replacements or joins_spaces:
        raise NotImplementedTokenizer(f"its {path.name} rewrites the text before splitting it")
    tokens = [piece[1].decode() for piece in pieces]
    scores = np.array([piece.get(2, 0) for piece in pieces], np.uint32).view(np.float32).tolist()
    tokenizer = bpe.sentence_piece(
        tokens, scores, tokens[unknown_id], space_first=bool(space_first)
    )
    types = [piece.get(3) for piece in pieces]
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != bpe.USER_DEFINED)
            for token, kind in zip(tokens, types, strict=True)
            if kind in bpe.ADDED_TYPES
        ]
    )
    return tokenizer


def _fields(message: bytes, path: Path) -> list[tuple[int, Any]]:
    """The numbered fields of a protocol buffer. They are read without the schema, whose generated
    code works with only some versions of protobuf."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        raise NotImplementedTokenizer(
            f"its {path.name} is not a SentencePiece model, or is cut short"
        ) from None
    return [(field.field_number, field.data) for field in fields]
