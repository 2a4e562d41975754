"""`cflow.train`: checks its arguments, reads the corpus, and only then imports torch."""

import importlib.util
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cflow.errors import check_callback, check_int, require
from cflow.formats.corpus import DEFAULT_LIMIT_BYTES, read_documents
from cflow.formats.loading import load
from cflow.host.files import PathLike, as_path, check_writable
from cflow.model.spec import ModelSpec, check_spec
from cflow.training.sampled import SAMPLED, sampled_corpus
from cflow.training.settings import Corpus, Settings, TrainingStep
from cflow.weights.model import Model

_HELD_OUT = 0.03


def require_torch() -> None:
    require(
        importlib.util.find_spec("torch"),
        'Training needs torch. In the project\'s folder, run: pip install ".[train]"',
    )


def train(
    spec: ModelSpec,
    corpus: PathLike,
    out: PathLike,
    *,
    tokens: int = Settings.tokens,
    batch: int = Settings.batch,
    sequence: int = Settings.sequence,
    learning_rate: float = Settings.learning_rate,
    seed: int = Settings.seed,
    validation: PathLike | None = None,
    limit_bytes: int = DEFAULT_LIMIT_BYTES,
    on_step: Callable[[TrainingStep], object] | None = None,
) -> Model:
    """Train `spec` on a .txt, a .jsonl, "tinystories" or "sampled", into the checkpoint `out`.

    If `out` holds an unfinished run with the same settings, it resumes exactly. Ctrl-C, or
    `on_step` returning False, saves the checkpoint and returns the model as it is so far.
    """
    check_callback("on_step", on_step)
    check_spec(spec)
    settings = Settings(tokens, batch, sequence, learning_rate, seed)
    path = as_path(out, "out")
    require(path.suffix == ".safetensors", f"out must end in .safetensors, unlike {path}.")
    require_torch()
    limit_bytes = check_int("limit_bytes", limit_bytes, 1)
    documents = read_documents(sampled_corpus() if corpus == SAMPLED else corpus, limit_bytes)
    label = "text sampled from a shipped model" if corpus == SAMPLED else as_path(corpus).name
    if validation is None:
        documents, held_out = _split(documents)
    else:
        held_out = read_documents(validation, limit_bytes)
    check_writable(path)

    from cflow.training.loop import run_training

    with _interrupts() as stop:

        def report(step: TrainingStep) -> None:
            if on_step and on_step(step) is False:
                stop.set()

        run_training(spec, Corpus(label, documents, held_out), path, settings, report, stop.is_set)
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
