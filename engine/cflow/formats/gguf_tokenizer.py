"""The tokenizer, the end tokens and the chat template in a GGUF file, as llama.cpp reads them."""

import warnings
from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Tokenizer

from cflow.errors import brief, require
from cflow.formats import bpe
from cflow.formats.description import parse_tokenizer
from cflow.formats.end_tokens import ends_among, in_order
from cflow.formats.splitting import SPLITTINGS
from cflow.weights.model import TRAINED, Card

Setting = Callable[..., Any]  # (key) or (key, default) -> a value of the header; an array is a list

_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says otherwise
_TEMPLATE_NAMES = {"bos": "bos", "eos": "eos", "eot": "eot", "unknown": "unk", "padding": "pad"}
# A code model's completion ends at padding, or where the next repository or file would begin.
_CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def text_from_gguf(setting: Setting) -> tuple[Tokenizer | None, Card]:
    vocabulary = _Vocabulary(setting)
    ids, tokens = vocabulary.ids, vocabulary.tokens
    return vocabulary.tokenizer(), Card(
        TRAINED,
        eos_ids=in_order((ids[key] for key in ("eos", "eot") if key in ids), vocabulary.ends),
        chat_template=setting("tokenizer.chat_template", None),
        special_tokens={
            f"{name}_token": tokens[ids[key]]
            for key, name in _TEMPLATE_NAMES.items()
            if key in ids and tokens
        },
    )


class _Vocabulary:
    def __init__(self, setting: Setting) -> None:
        self._header = setting
        self._kind = self._setting("model", None)
        self.tokens: list[str] = self._setting("tokens", [])
        self._types = self._setting("token_type", None) or [bpe.NORMAL] * len(self.tokens)
        require(
            len(self._types) >= len(self.tokens),
            f"It has {len(self.tokens):,} tokens and only {len(self._types):,} token types.",
        )
        self.ids = self._named_ids()
        self.ends = self._end_ids()

    def tokenizer(self) -> Tokenizer | None:
        if whole := self._header("tokenizer.huggingface.json", None):
            return parse_tokenizer(whole)
        if not self.tokens:
            return None
        splitting = SPLITTINGS.get(self._setting("pre", None) or "default")
        if self._kind == "llama":
            tokenizer, starts = self._sentence_piece(), True
        elif self._kind == "gpt2" and splitting:
            if not self._setting("pre", None):
                _warn(
                    "This file does not name its pre-tokenizer, so text is split as llama.cpp does "
                    "by default. The model may not have been trained so. Get a newer conversion."
                )
            merges = self._setting("merges", None)
            require(merges is not None, "Its tokenizer has no merges. Get a fresh copy.")
            tokenizer = bpe.byte_level(bpe.numbered(self.tokens), merges, splitting)
            starts = splitting.starts
        else:
            name = f"{self._kind}, {self._setting('pre', 'default')}"
            _warn(f"This file's tokenizer ({name}) is not implemented. Give token ids.")
            return None
        tokenizer.add_tokens(self._added_tokens())
        bpe.surround(
            tokenizer,
            self.ids.get("bos") if self._setting("add_bos_token", starts) else None,
            self.ids.get("eos") if self._setting("add_eos_token", False) else None,
        )
        return tokenizer

    def _setting(self, key: str, default: Any) -> Any:
        return self._header(f"tokenizer.ggml.{key}", default)

    def _named_ids(self) -> dict[str, int]:
        usual = _SENTENCE_PIECE_IDS if self._kind == "llama" else {}
        ids = {key: n for key, n in usual.items() if n < len(self.tokens)}
        for key in (*_TEMPLATE_NAMES, "eom", *_CODE_ENDS):
            n = self._setting(f"{key}_token_id", None)
            if isinstance(n, int) and n >= 0 and (n < len(self.tokens) or not self.tokens):
                ids[key] = n
            elif n is not None and key not in ("unknown", "padding"):  # -1 is common for these
                _warn(
                    f"This file's {key} token, {brief(n)}, is not in its vocabulary. It is ignored."
                )
        return ids

    def _end_ids(self) -> set[int]:
        """Older conversions mark an end token as ordinary text, so its type is not asked for."""
        texts = ends_among(self.tokens).union(
            *(usual for key, usual in _CODE_ENDS.items() if key not in self.ids)
        )
        found = {
            n
            for n, token in enumerate(self.tokens)
            # In the vocabularies of Qwen and Gemma, </s> is just the HTML tag.
            if token in texts and (token != "</s>" or self._types[n] == bpe.CONTROL)
        }
        return found | {n for key, n in self.ids.items() if key in ("eom", *_CODE_ENDS)}

    def _sentence_piece(self) -> Tokenizer:
        return bpe.sentence_piece(
            self.tokens,
            self._setting("scores", None) or [0.0] * len(self.tokens),
            self.tokens[self.ids["unknown"]],
            space_first=bool(self._setting("add_space_prefix", True)),
        )

    def _added_tokens(self) -> list[AddedToken]:
        """These are found in the text before it is split. Only the user-defined ones are shown."""
        name = self._header("general.name", "").lower()
        # Phi-3's tokens take the spaces that follow them, which GGUF has no way to say.
        strips = "phi-3" in name or "phi3" in name
        return [
            AddedToken(
                token,
                special=kind != bpe.USER_DEFINED or n in self.ends,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for n, (token, kind) in enumerate(zip(self.tokens, self._types, strict=False))
            if kind in bpe.ADDED_TYPES or n in self.ends
        ]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
