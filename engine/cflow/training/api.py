"""`cflow.train`: checks its arguments, reads the corpus, and only then imports torch."""

import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cflow.errors import check_callback, check_int, require
from cflow.formats.loading import load
from cflow.host.extras import require_torch
from cflow.host.files import PathLike, as_path, check_writable
from cflow.model.spec import ModelSpec
from cflow.text.corpus import read_documents
from cflow.training.recipe import Recipe
from cflow.training.sampled import SAMPLED, sampled_corpus
from cflow.training.settings import FINE_TUNING, SplitCorpus, TrainingSettings, TrainingStep
from cflow.weights.model import Model

_HELD_OUT = 0.03


def train(
    spec: ModelSpec | Model,
    corpus: PathLike,
    out: PathLike,
    *,
    teacher: Model | None = None,
    tensors: str | Sequence[str] | None = None,
    tokens: int | None = None,
    batch: int | None = None,
    sequence: int | None = None,
    learning_rate: float | None = None,
    seed: int = TrainingSettings.seed,
    validation: PathLike | None = None,
    limit_bytes: int | None = None,
    on_step: Callable[[TrainingStep], object] | None = None,
) -> Model:
    """Train `spec` on a .txt, a .jsonl, "tinystories" or "sampled", into the checkpoint `out`.

    A ModelSpec is trained from scratch. A Model continues from its weights and keeps its tokenizer;
    `tensors` may then choose which weights change, by patterns such as "dense.1[2-9].*". With a
    `teacher`, the loss is the KL divergence from the teacher's next-token distribution. A file is
    read whole, unless `limit_bytes` is given. Of "tinystories", 20 MB are downloaded by default.

    By default a spec gets 2,097,152 tokens in batches of 8 × 256 at a learning rate of 0.008, and
    a Model gets 262,144 tokens in batches of 4 × 256 at 0.0005.

    If `out` holds an unfinished run with the same settings, it resumes exactly. Ctrl-C, or
    `on_step` returning False, saves the checkpoint and returns the model as it is so far.
    """
    check_callback("on_step", on_step)
    recipe = Recipe.of(spec, teacher, tensors)
    given: dict[str, Any] = {
        "tokens": tokens,
        "batch": batch,
        "sequence": sequence,
        "learning_rate": learning_rate,
    }
    settings = dataclasses.replace(
        FINE_TUNING if recipe.start else TrainingSettings(),
        seed=seed,
        **{name: value for name, value in given.items() if value is not None},
    )
    path = as_path(out, "out")
    require(path.suffix == ".safetensors", f"out must end in .safetensors, unlike {path}.")
    recipe.check_out(path)
    require_torch()
    if limit_bytes is not None:
        limit_bytes = check_int("limit_bytes", limit_bytes, 1)
    documents = read_documents(sampled_corpus() if corpus == SAMPLED else corpus, limit_bytes)
    label = "text sampled from a shipped model" if corpus == SAMPLED else as_path(corpus).name
    if validation is None:
        documents, held_out = _split(documents)
    else:
        held_out = read_documents(validation, limit_bytes)
    text = SplitCorpus(label, documents, held_out)
    check_writable(path)

    from cflow.training.run import run_training

    with _interrupts() as stop:

        def report(step: TrainingStep) -> None:
            if on_step and on_step(step) is False:
                stop.set()

        run_training(recipe, text, path, settings, report, stop.is_set)
    return load(path)


def _split(documents: list[str]) -> tuple[list[str], list[str]]:
    """Hold out the end of the corpus: whole documents if there are many, else part of the last."""
    if count := int(len(documents) * _HELD_OUT):
        return documents[:-count], documents[-count:]
    last = documents[-1]
    cut = len(last) - max(1, min(len(last) // 2, int(sum(map(len, documents)) * _HELD_OUT)))
    return [*documents[:-1], last[:cut]], [last[cut:]]


@contextmanager
def _interrupts() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event, so that the step in hand ends and is saved."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
