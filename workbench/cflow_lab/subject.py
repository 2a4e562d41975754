"""What the views look at: settings, and the model that they stand for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cflow
from cflow.analysis.cost import Prediction
from cflow.analysis.traffic import QUANT_OF_BITS, Traffic
from cflow.model.model import Model
from cflow.model.spec import ModelSpec
from cflow.model.tiles import tile_name
from cflow.model.weights import Progress
from cflow.runtime.engine import Engine
from cflow_lab.settings import Settings

BITS = {quant: bits for bits, quant in QUANT_OF_BITS.items()}


@dataclass(frozen=True)
class Subject:
    settings: Settings
    model: Model
    note: str  # where the weights come from
    python: str  # an expression for the model
    checkpoint: str = ""  # the shipped one in use, if any

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @property
    def bits(self) -> int:
        return BITS[self.settings.quant]

    @cached_property
    def traffic(self) -> Traffic:
        return cflow.traffic(self.spec, bits=self.bits)

    @property
    def engine_options(self) -> dict[str, Any]:
        return self.settings.engine_options(has_experts=self.spec._has("experts"))

    def engine(self, context: int, progress: Progress) -> Engine:
        return Engine(self.model, context=context, progress=progress, **self.engine_options)

    def predicted(self, position: int = 32) -> Prediction:
        """By the cost model, which cannot play more threads than there are cores."""
        options = self.engine_options
        options["threads"] = min(self.settings.threads, cflow.machine().cores) or None
        return cflow.predict(self.model, position=position, **options)

    def labels(self) -> dict[str, str]:
        """A few characters for each setting that can change the speed."""
        settings, spec = self.settings, self.spec
        cap = settings.disk_gb_per_second
        return {
            "model": spec.name if settings.model else settings.preset,
            "size": "" if settings.model else settings.size,
            "dense_delay": f"δd {spec.dense_delay}",
            "expert_delay": f"δe {spec.expert_delay}",
            "routing": spec.routing,
            "top_k": f"top-{spec.top_k}" if spec.top_k else "",
            "tile": tile_name(settings.tile),
            "quant": settings.quant,
            "activations": settings.activations,
            "threads": f"threads {settings.threads or 'auto'}",
            "schedule": settings.schedule,
            "storage": settings.storage,
            "cap": f"{cap:g} GB/s" if cap else "no cap",
        }

    def changes_since(self, labels: dict[str, str]) -> str:
        """What differs from the `labels` of an earlier subject."""
        now = self.labels().items()
        return ", ".join(label for name, label in now if label and label != labels.get(name, label))

    def as_python(self) -> str:
        """A program that runs these settings."""
        prompt, shown = "[1]", "token.id, end=' '"
        if self.model.tokenizer:
            prompt = repr(self.settings.prompt) + (", chat=True" if self.settings.chat else "")
            shown = "token.text, end=''"
        lines = [
            "import cflow",
            "",
            f"model = {self.python}",
            f"print(cflow.traffic(model.spec, bits={self.bits}))",
            "options = {",
            *(f"    {name!r}: {value!r}," for name, value in self.engine_options.items()),
            "}",
            "print(cflow.misses(model, **options))",
            "with cflow.Engine(model, **options) as engine:",
            f"    for token in engine.generate({prompt}, temperature=0.8, seed=0):",
            f"        print({shown})",
        ]
        return "\n".join(lines) + "\n"
