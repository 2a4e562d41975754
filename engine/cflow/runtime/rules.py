"""The rules of a generation config, applied to the logits before a token is chosen.

They are applied in the order in which transformers applies them, so greedy text is the same.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cflow.errors import require
from cflow.quants.formats import Floats


class Rules:
    """The rules for one reply of at most `max_tokens`, as `generation_config.rules_of` gives
    them."""

    def __init__(
        self, rules: Mapping[str, Any], ends: Iterable[int], prompt: list[int], max_tokens: int
    ) -> None:
        self._rules, self._ends = rules, list(ends)
        self._ids = np.array(prompt)
        self._start, self._max_tokens = len(prompt), max_tokens
        self._biases = {tuple(ids): bias for ids, bias in rules.get("sequence_bias", ())}
        self._bad_words = [  # an end token cannot be banned in this way
            ids for ids in rules.get("bad_words_ids", ()) if ids[1:] or ids[0] not in self._ends
        ]

    def append(self, token: int) -> None:
        self._ids = np.append(self._ids, token)

    def scores(self, logits: Floats) -> Floats:
        """A changed copy of the logits, in which a token that may not come has -inf."""
        scores, rules = logits.copy(), self._rules
        written = len(self._ids) - self._start
        for ids, bias in self._biases.items():
            if ids[-1] < len(scores) and self._ends_with(list(ids[:-1])):
                scores[ids[-1]] += bias
        if penalty := rules.get("repetition_penalty"):
            seen = scores[self._ids]
            scores[self._ids] = np.where(seen < 0, seen * penalty, seen / penalty)
        _fill(scores, self._repeated_ngram_ends(), -np.inf)
        _fill(scores, [ids[-1] for ids in self._bad_words if self._ends_with(ids[:-1])], -np.inf)
        if written < rules.get("min_new_tokens", 0) or len(self._ids) < rules.get("min_length", 0):
            _fill(scores, self._ends, -np.inf)
        if forced := self._forced(written):
            scores[:] = -np.inf
            _fill(scores, forced, 0)
        self._favour_ending(scores, written)
        _fill(scores, rules.get("suppress_tokens", ()), -np.inf)
        if written == (self._start == 1 and "forced_bos_token_id" in rules):  # the first free token
            _fill(scores, rules.get("begin_suppress_tokens", ()), -np.inf)
        require(
            scores.max() != -np.inf,
            f"The model's generation config ({', '.join(rules)}) allows no token after "
            f"{written:,} new ones. Lower max_tokens, or relax that config.",
        )
        return scores

    def _ends_with(self, ids: list[int]) -> bool:
        return not ids or self._ids[-len(ids) :].tolist() == ids

    def _repeated_ngram_ends(self) -> list[int]:
        """The tokens that would complete an n-gram which the text has already."""
        size = self._rules.get("no_repeat_ngram_size", 0)
        if not 0 < size <= len(self._ids):
            return []
        ngrams = sliding_window_view(self._ids, size)  # [position, size]
        begins_alike = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
        return list(ngrams[begins_alike, -1])

    def _forced(self, written: int) -> list[int]:
        if written == self._max_tokens - 1 and "forced_eos_token_id" in self._rules:
            return list(self._rules["forced_eos_token_id"])
        if len(self._ids) == 1 and "forced_bos_token_id" in self._rules:
            return [self._rules["forced_bos_token_id"]]
        return []

    def _favour_ending(self, scores: Floats, written: int) -> None:
        """Make the end tokens likelier as a reply grows. From `start` on, an end token's score s
        grows by |s| (factor^(written - start) - 1)."""
        start, factor = self._rules.get("exponential_decay_length_penalty", (written, 1))
        if written > start:
            growth = np.expm1(min((written - start) * np.log(factor), 60))  # more could overflow
            for end in self._ends:
                if end < len(scores) and np.isfinite(scores[end]):
                    scores[end] += abs(scores[end]) * growth


def _fill(scores: Floats, tokens: Iterable[int], value: float) -> None:
    """Set those tokens' scores. A config may name ids that the model lacks, and those cannot come
    in any case."""
    scores[[token for token in tokens if token < len(scores)]] = value
