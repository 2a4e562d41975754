"""A corpus for when there is no network: stories written by a shipped model."""

from itertools import count
from pathlib import Path

from cflow.formats.loading import load
from cflow.host.files import cache_folder, replacing
from cflow.runtime.engine import Engine
from cflow.text.corpus import SEPARATOR

SAMPLED = "sampled"
_CHARACTERS = 300_000


def sampled_corpus() -> Path:
    """The corpus's file, which is written once, in some seconds. It is a model's imitation of
    TinyStories, not the real text."""
    path = cache_folder() / "corpora" / "sampled-from-standard.txt"
    if path.exists():
        return path
    model = load("standard")
    with (
        Engine(model, context=256) as engine,
        replacing(path) as partial,
        partial.open("w", encoding="utf-8") as file,
    ):
        for seed in count():
            tokens = engine.generate(model.card.eos_ids, max_tokens=255, temperature=0.8, seed=seed)
            file.write(f"{''.join(token.text for token in tokens)}\n{SEPARATOR}\n")
            if file.tell() > _CHARACTERS:
                break
    return path
