"""One training run, as the Train view follows it. It keeps its own spec, whatever the knobs do."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path

import cflow
from cflow import ModelSpec
from cflow.host.extras import require_torch
from cflow_lab.session.jobs import WORKER, Job, Runner
from cflow_lab.views.quality.training_process import TrainingProcess

Curve = list[tuple[int, float]]  # (step, loss)
_DRAW_SECONDS = 1.0


class TrainingRun:
    def __init__(
        self, spec: ModelSpec, corpus: str, tokens: int, changed: Callable[[], None]
    ) -> None:
        self.spec, self.corpus, self.tokens = spec, corpus, tokens
        # The same request gets the same file, so a stopped run resumes and no other is overwritten.
        request = json.dumps([spec.identity(), {"corpus": corpus, "tokens": tokens}])
        digest = hashlib.sha256(request.encode()).hexdigest()[:8]
        self.path = Path("runs").resolve() / f"{Path(spec.name).name}-{digest}.safetensors"
        self.losses: Curve = []
        self.held_out: Curve = []
        self.sample = ""
        self.error = ""
        self.is_running = True
        self.is_stopping = False
        self.has_stepped = False
        self._changed = changed
        self._process: TrainingProcess | None = None
        self._runner = Runner("training")

    def start(self) -> None:
        self._runner.submit(Job("Training", lambda _: self._train(), self._failed))

    def stop(self) -> None:
        self.is_stopping = True
        if self._process:
            self._process.stop()

    def wait(self, seconds: float | None = None) -> bool:
        return self._runner.wait(seconds)

    def _train(self) -> None:
        require_torch()
        if self.path.exists():
            self._read_earlier_steps()
        with WORKER.training():
            arguments = {"corpus": self.corpus, "tokens": self.tokens, "out": str(self.path)}
            self._process = TrainingProcess(self.spec, **arguments)
            if self.is_stopping:  # Stop was pressed before there was a process to stop
                self._process.stop()
            drawn_at = 0.0
            for step in self._process.steps():
                self.has_stepped = True
                self.losses.append((step.step, step.loss))
                if step.validation_loss is not None:
                    self.held_out.append((step.step, step.validation_loss))
                if time.monotonic() - drawn_at > _DRAW_SECONDS:
                    drawn_at = time.monotonic()
                    self._changed()
            # A sample may need new kernels, and whoever pressed Stop should not wait for those.
            if self.path.exists() and not self.is_stopping:
                self.sample = _sample(self.path)
        self.is_running = False
        self._changed()

    def _read_earlier_steps(self) -> None:
        earlier = cflow.load(self.path).card.training
        self.losses = [(step, loss) for step, loss in earlier.get("training_loss", ())]
        self.held_out = [(step, loss) for step, loss in earlier["validation_loss"]]
        self._changed()

    def _failed(self, message: str) -> None:
        self.error, self.is_running = message, False
        self._changed()


def _sample(path: Path) -> str:
    model = cflow.load(path)
    with cflow.Engine(model, context=64) as engine:
        tokens = engine.generate(model.card.eos_ids, max_tokens=40, temperature=0.7, seed=0)
        return "".join(token.text for token in tokens)
