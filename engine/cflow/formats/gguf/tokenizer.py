"""The tokenizer, the end tokens and the chat template in a GGUF file, as llama.cpp reads them."""

from typing import Any

from tokenizers import AddedToken, Tokenizer

from cflow.errors import brief, require, warn
from cflow.families.gguf_form import Setting
from cflow.formats.description import parse_tokenizer
from cflow.text import bpe
from cflow.text.end_tokens import ends_among, in_order, pauses_among
from cflow.text.generation_config import rules_of
from cflow.text.splitting import SPLITTINGS
from cflow.weights.model import TRAINED, Card

# The rules of a generation config for which GGUF has a key.
RULE_KEYS = {
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says otherwise
_NO_TOKEN = (None, -1, 2**32 - 1)  # the last is -1, stored without a sign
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
    try:
        tokenizer, problem = vocabulary.tokenizer(), ""
    except bpe.UnknownTokenizer as reason:
        warn(f"This GGUF file takes only token ids, and no text. {reason}", stacklevel=2)
        tokenizer, problem = None, str(reason)
    return tokenizer, Card(
        TRAINED,
        eos_ids=in_order(vocabulary.declared_ends, vocabulary.ends),
        chat_template=setting("tokenizer.chat_template", None),
        special_tokens={
            f"{name}_token": tokens[ids[key]]
            for key, name in _TEMPLATE_NAMES.items()
            if key in ids and tokens
        },
        generation=rules_of({rule: setting(key, None) for rule, key in RULE_KEYS.items()}),
        tokenizer_problem=problem,
    )


class _Vocabulary:
    """The tokens in a GGUF header, and the roles that it gives them."""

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
        pauses = pauses_among(self.tokens)
        self.declared_ends = [
            n
            for key, n in self.ids.items()
            if key in ("eos", "eot") and not (pauses and self.tokens[n] in pauses)
        ]

    def tokenizer(self) -> Tokenizer | None:
        if whole := self._header("tokenizer.huggingface.json", None):
            tokenizer = parse_tokenizer(whole)
            if self._setting("add_bos_token", False):
                bpe.ensure_start(tokenizer, self._start_id())
            return tokenizer
        if not self.tokens:
            return None
        pre = self._setting("pre", None)
        if self._kind == "llama":
            tokenizer, starts = self._sentence_piece(), self._setting("add_bos_token", True)
        elif self._kind == "gemma4":  # early files say that it needs no start token, but it does
            tokenizer = bpe.sentence_piece_by_merges(bpe.numbered(self.tokens), self._merges())
            starts = True
        elif self._kind == "gpt2" and not pre:
            raise bpe.UnknownTokenizer(
                "It does not name its pre-tokenizer, which says how text is split into words. Get "
                "a newer conversion, or name one with `gguf-new-metadata --pre-tokenizer`."
            )
        elif self._kind == "gpt2" and (splitting := SPLITTINGS.get(pre)):
            tokenizer = bpe.byte_level(bpe.numbered(self.tokens), self._merges(), splitting)
            starts = self._setting("add_bos_token", splitting.starts)
        else:
            raise bpe.UnknownTokenizer(
                f"Its tokenizer ({self._kind}, {pre or 'default'}) is not implemented. Try the "
                "safetensors that it was converted from."
            )
        tokenizer.add_tokens(self._added_tokens())
        bpe.surround(
            tokenizer,
            self._start_id() if starts else None,
            self.ids.get("eos") if self._setting("add_eos_token", False) else None,
        )
        return tokenizer

    def _merges(self) -> list[str]:
        merges: list[str] = self._setting("merges", None)
        require(merges is not None, "Its tokenizer has no merges. Get a fresh copy.")
        return merges

    def _start_id(self) -> int:
        if "bos" not in self.ids:
            raise bpe.UnknownTokenizer(
                "It needs a start token, and names none. Get a newer conversion, or name one with "
                "`gguf-new-metadata --special-token`."
            )
        return self.ids["bos"]

    def _setting(self, key: str, default: Any) -> Any:
        return self._header(f"tokenizer.ggml.{key}", default)

    def _named_ids(self) -> dict[str, int]:
        usual = _SENTENCE_PIECE_IDS if self._kind == "llama" else {}
        ids = {key: n for key, n in usual.items() if n < len(self.tokens)}
        for key in (*_TEMPLATE_NAMES, "eom", *_CODE_ENDS):
            n = self._setting(f"{key}_token_id", None)
            if isinstance(n, int) and n >= 0 and (n < len(self.tokens) or not self.tokens):
                ids[key] = n
            else:
                require(
                    n in _NO_TOKEN or key in ("unknown", "padding"),
                    f"Its {key} token, {brief(n)}, is not in its vocabulary. Get a fresh copy, or "
                    "name the right one with `gguf-new-metadata --special-token`.",
                )
        return ids

    def _end_ids(self) -> set[int]:
        """The ids at which a reply ends. Older conversions mark an end token as ordinary text, so
        its type is not asked for."""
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
        """The tokens that are found in the text before it is split. Only the user-defined ones are
        shown."""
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
