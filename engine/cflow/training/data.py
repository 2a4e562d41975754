"""From documents to batches of token ids."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from cflow.errors import check_int, require
from cflow.measure.windows import scored_windows
from cflow.text.corpus import SEPARATOR, Text, pieces, require_memory_to_tokenise
from cflow.text.prompts import document_ids, framing_ids
from cflow.weights.model import Model


def train_tokenizer(documents: Sequence[str], vocab_size: int) -> Tokenizer:
    """Byte-level BPE, so that any text can be encoded. The separator gets id 0."""
    check_int("vocab_size", vocab_size, 257, why="one token for each byte, and a separator")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[SEPARATOR],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_pieces_of(documents), trainer)
    return tokenizer


def token_stream(documents: Sequence[str], tokenizer: Tokenizer) -> NDArray[np.int64]:
    """The documents end to end, with a separator before, between and after them."""
    texts = _pieces_of(documents, SEPARATOR)
    parts = [np.array([tokenizer.token_to_id(SEPARATOR)])]
    while batch := list(islice(texts, 128)):
        encodings = tokenizer.encode_batch_fast(batch)
        parts.append(np.array([token for one in encodings for token in one.ids], np.int64))
    return np.concatenate(parts)


def model_stream(documents: Sequence[str], model: Model) -> NDArray[np.int64]:
    """The documents end to end, each begun as the model expects, with its end token between."""
    ends = model.card.eos_ids
    parts = []
    for document in documents:
        ids = list(document_ids(model, document))
        if ids and ids[0] not in ends and ids[-1] not in ends:
            ids += ends[:1]
        parts.append(np.array(ids, np.int64))
    stream = np.concatenate(parts)
    highest = stream.max(initial=0)
    require(
        highest < model.spec.vocab_size,
        f"The text makes the token id {highest}, which {model.spec.name} has no weights for. "
        "Remove that token from the text.",
    )
    return stream


def _pieces_of(documents: Sequence[str], *ending: str) -> Iterator[str]:
    """The documents in short pieces. Byte-level BPE never joins two words, so pieces give the
    tokens that a whole text would."""
    for document in documents:
        for piece in pieces(document):
            require_memory_to_tokenise(len(piece))
            yield piece
        yield from ending


def window_start(model: Model) -> int | None:
    """The start token that each window needs. A token that also ends documents is a mere separator:
    such a model learnt from windows that were cut anywhere."""
    before, _ = framing_ids(model)
    return before[0] if before and before[0] not in model.card.eos_ids else None


def batch_at(
    stream: NDArray[np.int64],
    step: int,
    *,
    batch: int,
    sequence: int,
    seed: int,
    start_id: int | None = None,
) -> NDArray[np.int64]:
    """The ids of one step, as [batch, sequence + 1]. Each epoch visits the stream's windows once,
    in a new order.

    A batch depends on nothing but the seed and the step, so resuming needs no saved generator.
    """
    windows = (len(stream) - 1) // sequence
    epochs, places = np.divmod(step * batch + np.arange(batch), windows)
    orders = {
        e: np.random.default_rng([seed, e]).permutation(windows) for e in set(epochs.tolist())
    }
    starts = np.array([orders[e][place] for e, place in zip(epochs.tolist(), places, strict=True)])
    ids: NDArray[np.int64] = stream[starts[:, None] * sequence + np.arange(sequence + 1)]
    if start_id is not None:
        ids[ids[:, 1] != start_id, 0] = start_id
    return ids


def batches(
    model: Model, text: Text, steps: int, *, batch: int = 4, sequence: int = 128
) -> list[torch.Tensor]:
    """All the batches of a short run. Only as much of the text is tokenised as they need."""
    windows = scored_windows(model, text, 1 << 20, steps * batch * sequence + 1)
    stream = np.array([token for ids in windows for token in ids], np.int64)
    require(len(stream) > sequence, f"The text is too short: it must make over {sequence} tokens.")
    batch_of = partial(batch_at, batch=batch, sequence=sequence, start_id=window_start(model))
    return [torch.from_numpy(batch_of(stream, step, seed=0)) for step in range(steps)]
