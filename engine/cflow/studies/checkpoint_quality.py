"""The study of what the delays cost in quality, which also rebuilds the shipped checkpoints.

`against_standard` is the part that trains nothing, so anybody can repeat it on a text of their own.
"""

import dataclasses
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from cflow.analysis.traffic import traffic
from cflow.formats.loading import load
from cflow.formats.saving import save
from cflow.formats.shipped import GRID, nearest_shipped, shipped_specs
from cflow.host.files import PathLike
from cflow.host.machine import machine
from cflow.measure.perplexity import perplexity
from cflow.model.spec import ModelSpec
from cflow.model.wirings import delayed
from cflow.studies.recorded import write_record
from cflow.text.corpus import Text, documents_of
from cflow.training.api import train
from cflow.training.settings import TrainingSettings
from cflow.weights.model import Model

CONTEXT = 256  # tokens in a window, as in training
MOST_DOCUMENTS = 400
PAPER_PERPLEXITY = {
    "arch4_async_experts": 6.26,
    "arch2_4_combined": 6.50,
    "arch2_4_sync": 6.52,
    "arch5": 6.77,
    "arch1": 7.21,
    "arch3": 7.24,
}
_REPEATED = ("standard", "arch2_4_combined")
_SEEDS = 3


def against_standard(models: Mapping[str, Model], text: Text) -> dict[str, Any]:
    """Each model's perplexity over that of `standard`, with an interval over the text's documents.

    `models` must include "standard", and share its tokenizer.
    """
    documents = documents_of(text)[:MOST_DOCUMENTS]
    standard = perplexity(models["standard"], documents, context=CONTEXT)
    ratios = {
        name: perplexity(model, documents, context=CONTEXT).over(standard)
        for name, model in models.items()
        if name != "standard"
    }
    return {
        "documents": len(standard.documents),
        "ratios": {name: dataclasses.asdict(ratio) for name, ratio in ratios.items()},
    }


def on_both_texts(models: Mapping[str, Model], held_out: Text) -> dict[str, Any]:
    """The part "against_standard" of quality.json."""
    texts = {"held_out": held_out, "stories": "stories"}
    return {label: against_standard(models, text) for label, text in texts.items()}


def rebuild(
    corpus: PathLike,
    validation: PathLike,
    runs: Path,
    data: Path,
    tokens: int = TrainingSettings.tokens,
) -> None:
    """Train every shipped checkpoint, and write the checkpoints and the study to `data`.

    Training goes into `runs`, and resumes whatever is there.
    """
    specs = shipped_specs()

    def trained(name: str, seed: int = 0) -> Model:
        print(f"{name}, seed {seed}", flush=True)
        out = runs / f"{name}-seed{seed}.safetensors"
        model = train(specs[name], corpus, out, seed=seed, validation=validation, tokens=tokens)
        if model.card.training["step"] < TrainingSettings(tokens).steps:
            raise KeyboardInterrupt
        return model

    def score(model: Model) -> dict[str, float]:
        result = perplexity(model, validation, context=CONTEXT)
        return {"perplexity": result.perplexity, "bits_per_byte": result.bits_per_byte}

    rows = {}
    shipped = {}
    for name, spec in specs.items():
        model = trained(name)
        path = data / "checkpoints" / f"{name}.safetensors"
        save(model.replace(quant="ternary" if spec.ternary else "q4_0"), path)
        shipped[name] = load(path)
        rows[name] = _describe(spec) | {"float": score(model), "shipped": score(shipped[name])}
    seeds = {
        name: [
            rows[name]["float"]["perplexity"],
            *(score(trained(name, s))["perplexity"] for s in range(1, _SEEDS)),
        ]
        for name in _REPEATED
    }
    combined = shipped["arch2_4_combined"]
    rewired = []
    for dense, expert in product(GRID, GRID):
        delays: dict[str, Any] = {"dense_delay": dense, "expert_delay": expert}
        model = shipped["standard"].replace(**delays)
        proper = rows[nearest_shipped(model.spec)[0]]["shipped"]["perplexity"]
        rewired.append(delays | {"rewired": score(model)["perplexity"], "trained": proper})
    study = {
        "cpu": machine().name,
        "training": dataclasses.asdict(TrainingSettings(tokens)),
        "checkpoints": list(rows.values()),
        "seeds": seeds,
        "top_k": [
            {"top_k": k} | score(combined.replace(top_k=k))
            for k in range(1, combined.spec.experts + 1)
        ],
        "rewired": rewired,
        "against_standard": on_both_texts(shipped, validation),
    }
    write_record(data / "quality.json", study)


def _describe(spec: ModelSpec) -> dict[str, Any]:
    """The figures of a checkpoint that need no weights, and its label on a chart."""
    label = spec.name.removesuffix("_block").removesuffix("_ternary_moe")
    if spec.wiring is delayed:
        routing = " pre" if spec.routing == "pre_dense" else ""
        label = f"{spec.dense_delay}/{spec.expert_delay}{routing}"
    return {
        "name": spec.name,
        "label": label,
        "parameters": spec.parameters,
        "path_bytes": traffic(spec).path_bytes,
        "paper_perplexity": PAPER_PERPLEXITY.get(spec.name),
    }
