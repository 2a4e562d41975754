"""The log-likelihood of a continuation, by which a multiple-choice task ranks its answers.

ln p(continuation | context) = sum over the continuation's tokens of ln p(token | all before it)
"""

import math
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple, overload

from cflow.errors import CflowError, brief, check_callback, check_choice, check_int, require
from cflow.measure.windows import Position, Tally, engine_for, read_on
from cflow.runtime.engine import check_engine_options
from cflow.runtime.probabilities import log_probability
from cflow.runtime.sequence import Sequence
from cflow.text.chat import common_prefix
from cflow.text.prompts import Prompt, framing_ids, piece_ids, prompt_ids
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress

Pairs = Iterable[tuple[Prompt, Prompt]]
Score = tuple[float, bool]  # the log-likelihood, and whether each token was the likeliest
_USUAL_CONTEXT = 2048  # for a model that does not say what it was trained for
_ANY_LENGTH = sys.maxsize // 2


class PairIds(NamedTuple):
    """A context and its continuation, as token ids."""

    context: tuple[int, ...]
    continuation: tuple[int, ...]


@overload
def log_likelihood(
    model: Model, pairs: Pairs, *, with_greedy: Literal[False] = False, **options: Any
) -> list[float]: ...
@overload
def log_likelihood(
    model: Model, pairs: Pairs, *, with_greedy: Literal[True], **options: Any
) -> list[Score]: ...
def log_likelihood(
    model: Model,
    pairs: Pairs,
    *,
    with_greedy: bool = False,
    context: int | None = None,
    truncate: bool = False,
    progress: Progress | None = None,
    **engine_options: Any,
) -> list[float] | list[Score]:
    """The sum of the log-probabilities of the continuation, in nats, for each pair of (context,
    continuation). Both are texts, or both are token ids. A common context is computed once.

    With `with_greedy`, each result is (the sum, whether greedy decoding writes that continuation).
    A pair that is longer than `context` tokens, by default the model's trained length, is refused.
    With `truncate`, it loses the beginning of its context instead.
    """
    check_model(model)
    check_callback("progress", progress)
    check_choice("with_greedy", with_greedy, (False, True))
    check_choice("truncate", truncate, (False, True))
    check_engine_options(engine_options)
    trained = model.spec.context_within(model.spec.trained_context or _USUAL_CONTEXT)
    limit = trained if context is None else check_int("context", context, 1)
    require(isinstance(pairs, Iterable), f"pairs must be a list of pairs, not {brief(pairs)}.")
    whole = [_ids_of(model, pair) for pair in pairs]
    fitted = [_within(model, pair, limit) for pair in whole]
    too_long = sum(a != b for a, b in zip(whole, fitted, strict=True))
    require(
        truncate or not too_long,
        f"{too_long:,} of {len(whole):,} pairs are longer than the context of {limit:,} tokens. "
        "Give a larger context, or truncate=True to leave their beginnings out.",
    )
    scores = _scores(model, fitted, engine_options, progress)
    return scores if with_greedy else [total for total, _ in scores]


def _ids_of(model: Model, pair: Any) -> PairIds:
    match pair:
        case str(context), str(continuation):
            return _tokenised(model, context, continuation)
        case context, continuation if str not in (type(context), type(continuation)):
            first, second = (prompt_ids(model, ids, _ANY_LENGTH) for ids in (context, continuation))
            return PairIds(tuple(first), tuple(second))
    raise CflowError(
        "Each pair must be (context, continuation), as two texts or two lists of token ids, "
        f'such as [("The sky is", " blue")]. This one is {brief(pair)}.'
    )


def _tokenised(model: Model, context: str, continuation: str) -> PairIds:
    """The two texts are tokenised as one, which is how the model met such text in training. The
    continuation begins at the first token that the context alone would not have.

    A space belongs to the word after it, so any at the end of the context go to the continuation.
    """
    if not continuation:
        return PairIds((), ())
    ids = piece_ids(model, context + continuation, _ANY_LENGTH)
    require(ids, f"The tokenizer has no tokens for {brief(continuation)}.")
    cut = common_prefix(piece_ids(model, context.rstrip(), _ANY_LENGTH), ids[:-1])
    start = framing_ids(model)[0] or ([] if cut else _stand_in_for_start(model))
    if ids[: len(start)] == start:  # the user has typed it
        cut = max(cut, len(start))
    else:
        ids, cut = start + ids, cut + len(start)
    prompt_ids(model, ids, _ANY_LENGTH)  # a tokenizer can have ids that its model lacks
    return PairIds(tuple(ids[:cut]), tuple(ids[cut:]))


def _stand_in_for_start(model: Model) -> list[int]:
    """The context of a text that has none, for a model whose prompts get no start token. As in
    lm-evaluation-harness, it is the tokenizer's bos token, or else an end token."""
    name = model.card.special_tokens.get("bos_token")
    bos = model.tokenizer.token_to_id(name) if name and model.tokenizer else None
    ids = list(model.card.eos_ids[:1]) if bos is None else [bos]
    require(
        ids,
        f"{model.spec.name} has no start or end token, so nothing predicts the first token of a "
        "text. Give each pair a context of at least one whole token.",
    )
    return ids


def _within(model: Model, pair: PairIds, limit: int) -> PairIds:
    """The pair without as much of its beginning as does not fit. A start token stays, as in any
    window. The last token is only predicted, so it needs no room."""
    room = limit + 1 - len(pair.continuation)
    if len(pair.context) <= room:
        return pair
    require(
        room > 0,
        f"A continuation has {len(pair.continuation):,} tokens, and the context holds {limit:,}. "
        "Give a larger context, or score so long a text with cflow.perplexity.",
    )
    start = tuple(n for n in framing_ids(model)[0][:1] if n == pair.context[0])
    return PairIds(start + pair.context[-room:][len(start) :], pair.continuation)


def _scores(
    model: Model, pairs: list[PairIds], options: dict[str, Any], progress: Progress | None
) -> list[Score]:
    # Sorting makes neighbours of the contexts that begin alike, such as with the same examples.
    distinct = sorted({pair for pair in pairs if pair.continuation})
    tally = Tally(sum(len(pair.continuation) for pair in distinct), progress)
    scores: dict[PairIds, Score] = {}
    if distinct:
        with engine_for(model, (list(chain(*pair)) for pair in distinct), options) as engine:
            for pair, score in zip(distinct, _read(engine.sequence(), distinct), strict=True):
                scores[pair] = score
                tally.add(len(pair.continuation))
    return [scores[pair] if pair.continuation else (0.0, True) for pair in pairs]


def _read(sequence: Sequence, pairs: list[PairIds]) -> Iterator[Score]:
    """Each pair's score. The sequence keeps whatever a pair has in common with the one before."""
    latest: tuple[int, ...] = ()
    for context, continuation in pairs:
        if context != latest:
            kept = common_prefix(sequence.ids, context[:-1])  # the last token gives the logits
            sequence.truncate(kept)
            logits, latest = sequence.append(context[kept:]), context
        sequence.truncate(len(context))
        yield _score(chain([(logits, continuation[0])], read_on(sequence, list(continuation))))


def _score(positions: Iterable[Position]) -> Score:
    terms, is_greedy = [], True
    for logits, token in positions:
        terms.append(log_probability(logits, token))
        is_greedy &= int(logits.argmax()) == token
    return math.fsum(terms), is_greedy
