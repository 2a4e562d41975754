"""How every measure of quality reads a text: in windows, each of which starts an empty context.

A window is a list of token ids. All but its first id are scored, each by the logits that the ids
before it give.
"""

import sys
from array import array
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

from cflow.errors import check_int, require
from cflow.host.promises import reserving
from cflow.quants.formats import Floats
from cflow.runtime.engine import Engine, engine_with
from cflow.runtime.sequence import Sequence
from cflow.runtime.step_size import PROMPT_TOKENS
from cflow.text.corpus import Text, documents_of
from cflow.text.prompts import document_ids, framing_ids, prompt_ids
from cflow.weights.model import Model, check_model
from cflow.weights.sources import Progress

# Two engines may each hold up to four copies of a step's logits, while one step follows another.
_SCORED_AT_ONCE = 2 * 4 * PROMPT_TOKENS
Window = list[int]
Position = tuple[Floats, int]  # the logits [vocab], and the token that really came next
DEFAULT_WINDOW = 1024  # tokens
TOO_SHORT = "The text is too short to score. Give at least two tokens."


class CutDocument(NamedTuple):
    """One document, as far as it is read."""

    windows: list[Window]
    text_bytes: float  # of the part that the windows hold


def cut_documents(
    model: Model, text: Text, context: int, max_tokens: int | None, *, count_bytes: bool
) -> Iterator[CutDocument]:
    """Each document in windows that score up to `context` tokens, and `max_tokens` in all.

    A document is put after the token that starts or ends one, so that its first token is scored
    too. If the model has a start token, later windows begin with it as well, as in llama.cpp: many
    models fail without it.

    Without `count_bytes` the bytes are 0, and nothing beyond `max_tokens` has to be tokenised.
    """
    check_model(model)
    documents = documents_of(text)
    start_ids = framing_ids(model)[0][:1]
    left = sys.maxsize if max_tokens is None else check_int("max_tokens", max_tokens, 1)
    for document in filter(None, documents):
        needed = None if count_bytes else min(left + 1, sys.maxsize)
        ids = array("i", islice(document_ids(model, document), needed))
        scored = min(len(ids) - 1, left)
        if scored < 1:
            continue
        windows = []
        for start in range(0, scored, context):
            window = prompt_ids(model, ids[start : min(start + context, scored) + 1], context + 1)
            window[: len(start_ids)] = start_ids  # in place of a token that is scored already
            windows.append(window)
        text_bytes = len(document.encode()) if count_bytes else 0
        yield CutDocument(windows, text_bytes * scored / (len(ids) - 1))
        left -= scored
        if not left:
            return


def scored_windows(model: Model, text: Text, context: int, max_tokens: int | None) -> list[Window]:
    """The windows of all the documents, in order. An empty text has none."""
    documents = cut_documents(model, text, context, max_tokens, count_bytes=False)
    return [window for document in documents for window in document.windows]


def windows_to_score(
    model: Model, text: Text, context: int, max_tokens: int | None
) -> list[Window]:
    """As `scored_windows`, but an empty text is an error."""
    windows = scored_windows(model, text, context, max_tokens)
    require(windows, TOO_SHORT)
    return windows


def window_length(context: int | None, *models: Model) -> int:
    """The caller's choice, or else a length for which all these models were trained."""
    if context is not None:
        return check_int("context", context, 1)
    for model in models:
        check_model(model)
    return min(model.spec.context_within(DEFAULT_WINDOW) for model in models)


def tokens_in(windows: Iterable[Window]) -> int:
    """How many tokens they score."""
    return sum(len(ids) - 1 for ids in windows)


@contextmanager
def engine_for(
    model: Model,
    windows: Iterable[Window],
    options: dict[str, Any],
    beside: Model | None = None,
    *,
    kept_bytes: int = 0,
) -> Iterator[Engine]:
    """An engine whose context is just long enough for these windows. It leaves room for an engine
    of the model `beside`.

    The room for the logits is kept while it runs, since its first step could take that for buffers.
    """
    context = max(len(ids) - 1 for ids in windows)
    with ExitStack() as room:
        room.enter_context(room_to_score(model, options, kept_bytes))
        with engine_with(model, options | {"context": context}, beside) as engine:
            if beside:  # that engine will keep the room for both
                room.close()
            yield engine


def room_to_score(
    model: Model, options: dict[str, Any], kept_bytes: int
) -> AbstractContextManager[None]:
    """Keep room within `ram_bytes` for the logits that are being scored, which may take a megabyte
    a token, and for `kept_bytes` more. An expert cache would otherwise fill the budget."""
    needed_bytes = 4 * model.spec.vocab_size * _SCORED_AT_ONCE + kept_bytes
    return reserving(needed_bytes if options.get("ram_bytes") else 0)


class Tally:
    """A count of the tokens that have been read, which is passed on to a `progress` callback."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self.done, self.total, self.progress = 0, total, progress

    def add(self, tokens: int) -> None:
        self.done += tokens
        if self.progress:
            self.progress(self.done, self.total)


def read_windows(
    engine: Engine, windows: Iterable[Window], tally: Tally | None = None
) -> Iterator[Position]:
    """Every scored position in turn. Only one step's logits are held at a time, and the engine
    raises if any of them is NaN or infinite."""
    for ids in windows:
        yield from read_on(engine.sequence(), ids, tally)


def read_on(sequence: Sequence, ids: Window, tally: Tally | None = None) -> Iterator[Position]:
    """The scored positions of one window, which follows whatever the sequence holds."""
    inputs, targets = ids[:-1], ids[1:]
    for start in range(0, len(inputs), PROMPT_TOKENS):
        step = slice(start, start + PROMPT_TOKENS)
        logits = sequence.append(inputs[step], all_logits=True)
        yield from zip(logits, targets[step], strict=True)
        if tally:
            tally.add(len(logits))
