"""Drafting: some tokens are guessed cheaply, and one step of the model checks them all."""

from dataclasses import dataclass

from cflow import Token

OFF, LOOKUP, DRAFT_MODEL = "off", "lookup", "model"
DRAFT_CHECKPOINT = "arch3"  # it has no experts, and the tokenizer of every shipped model
_PASSAGE_TOKENS = 6  # shorter runs of tokens recur in any text
_LOOPING_SHARE = 0.3


@dataclass(frozen=True)
class Drafting:
    """How well drafting did, as measured on the text that the timed model wrote."""

    tokens_per_step: float
    accepted: float  # the share of the tokens that were guessed and accepted
    kv_cache_bytes: int  # that a token reads, at the text's mean position
    text: tuple[Token, ...]  # its first writing, as far as that has got

    @property
    def repeats_itself(self) -> bool:
        """Whether much of the text is passages that it has had before, as when a model loops."""
        ids = [token.id for token in self.text]
        starts = range(len(ids) - _PASSAGE_TOKENS + 1)
        passages = [tuple(ids[start : start + _PASSAGE_TOKENS]) for start in starts]
        return len(set(passages)) < (1 - _LOOPING_SHARE) * len(passages)
