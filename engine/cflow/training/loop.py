"""The training loop."""

import dataclasses
import hashlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from cflow.errors import CflowError, require
from cflow.formats.checkpoint import load_checkpoint, load_optimiser_state, save_checkpoint
from cflow.formats.corpus import SEPARATOR
from cflow.host.limits import require_memory
from cflow.model.spec import ModelSpec
from cflow.training.data import batch_at, token_stream, train_tokenizer
from cflow.training.module import GraphModule
from cflow.training.optimiser import Optimiser, rate_factor
from cflow.training.settings import Corpus, Settings, TrainingStep
from cflow.training.team import Team, join_team
from cflow.weights.model import TRAINED, Card, Model
from cflow.weights.sources import Arrays

BALANCE_WEIGHT = 0.01
CLIP_NORM = 1.0
SAVE_SECONDS = 30.0
VALIDATIONS = 6  # in a run, the last one included
VALIDATION_BATCHES = 4
RECORDED_LOSSES = 500  # about the most training losses that a checkpoint keeps, for a chart
_LATENT = "latent/"  # the float weights behind ternary ones, which are needed only to resume


def run_training(
    spec: ModelSpec,
    corpus: Corpus,
    path: Path,
    settings: Settings,
    report: Callable[[TrainingStep], None],
    should_stop: Callable[[], bool],
) -> None:
    with join_team() as team:
        run = _Run(spec, corpus, path, settings, team)
        saved_at = time.monotonic()
        while run.step < settings.steps:
            report_of_step = run.advance()
            if team.rank == 0:
                report(report_of_step)
            stop = team.mean(float(should_stop()))[0] > 0  # all stop if any does
            if stop or run.step == settings.steps or time.monotonic() - saved_at > SAVE_SECONDS:
                run.save()
                saved_at = time.monotonic()
            if stop:
                break


class _Run:
    def __init__(
        self,
        spec: ModelSpec,
        corpus: Corpus,
        path: Path,
        settings: Settings,
        team: Team,
    ) -> None:
        self.spec = spec
        self.path = path
        self.settings = settings
        self.team = team
        require(
            settings.batch % team.size == 0,
            f"A batch of {settings.batch} cannot be shared evenly by {team.size} processes.",
        )
        if team.device.type == "cpu":
            _require_training_memory(spec, settings.batch // team.size * settings.sequence)
        documents, self.label = corpus.documents, corpus.label
        digest = hashlib.sha256(SEPARATOR.join(documents).encode()).hexdigest()
        self.identity = dataclasses.asdict(settings) | {"corpus_sha256": digest}
        previous = self._previous_run()
        known = previous.tokenizer if previous else None
        self.tokenizer = known or train_tokenizer(documents, spec.vocab_size)
        self.stream = token_stream(documents, self.tokenizer)
        self.held_out = token_stream(corpus.held_out, self.tokenizer)
        needed = settings.batch * settings.sequence
        require(
            len(self.stream) > needed,
            f"The corpus is too small: it makes {len(self.stream):,} tokens, and one batch takes "
            f"{needed:,}. Use more text, or a smaller batch or sequence.",
        )

        self.module = GraphModule(spec.graph, settings.seed).to(team.device)
        self.module.straight_through = True
        self.optimiser = Optimiser(self.module)
        self.step = 0
        self.history: list[list[float]] = []  # of [step, validation loss]
        self.training_losses: list[list[float]] = []  # of [step, loss]
        if previous:
            self._restore(previous)
        self.forward: Any = self.module
        if team.size > 1:
            self.forward = torch.nn.parallel.DistributedDataParallel(self.module)

    def advance(self) -> TrainingStep:
        settings, team = self.settings, self.team
        ids = batch_at(
            self.stream,
            self.step,
            batch=settings.batch,
            sequence=settings.sequence,
            seed=settings.seed,
        )
        loss, imbalance = self._losses(self.forward, ids[team.rank :: team.size])
        (loss + BALANCE_WEIGHT * imbalance).backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.module.parameters(), CLIP_NORM)
        mean_loss, mean_norm = team.mean(loss.item(), gradient_norm.item())
        if not math.isfinite(mean_loss + mean_norm):
            raise CflowError(
                f"The loss became NaN at step {self.step + 1}: training has diverged. Try a lower "
                f"learning_rate than {settings.learning_rate:g}. No checkpoint was overwritten."
            )
        with self._precision():
            rate = settings.learning_rate * rate_factor(self.step, settings.steps)
            self.optimiser.step(rate, self.step)
        self.step += 1
        stride = -(-settings.steps // RECORDED_LOSSES)
        if self.step in (1, settings.steps) or self.step % stride == 0:
            self.training_losses.append([self.step, round(mean_loss, 4)])
        due = self.step == settings.steps or self.step % -(-settings.steps // VALIDATIONS) == 0
        validation_loss = self._validate() if due else None
        if validation_loss is not None:
            self.history.append([self.step, validation_loss])
        return TrainingStep(self.step, settings.steps, mean_loss, validation_loss)

    def save(self) -> None:
        if self.team.rank:
            return
        weights = {n: w.detach().cpu().numpy() for n, w in self.module.effective_weights().items()}
        require(
            all(np.isfinite(weight).all() for weight in weights.values()),
            "The weights became NaN: training has diverged. Try a lower learning_rate.",
        )
        training = self.identity | {
            "corpus": self.label,
            "step": self.step,
            "validation_loss": self.history,
            "training_loss": self.training_losses,
        }
        separator = self.tokenizer.token_to_id(SEPARATOR)
        assert separator is not None
        card = Card(TRAINED, start_id=separator, eos_ids=(separator,), training=training)
        state = {name: value.cpu().numpy() for name, value in self.optimiser.state.items()}
        for name, weight in self.module.named_weights().items():
            if not np.array_equal(latent := weight.detach().cpu().numpy(), weights[name]):
                state[_LATENT + name] = latent
        model = Model(self.spec, Arrays(weights), self.tokenizer, card)
        save_checkpoint(model, self.path, state if self.step < self.settings.steps else None)

    def _previous_run(self) -> Model | None:
        if not self.path.exists():
            return None
        previous = load_checkpoint(self.path)
        stored = previous.card.training
        differing = [key for key, value in self.identity.items() if stored.get(key) != value]
        if previous.spec.graph != self.spec.graph:
            differing.append("architecture")
        require(
            not differing,
            f"{self.path} holds another run (it differs in {', '.join(differing)}), which would "
            "be lost. Give the same settings to resume it, or choose another file.",
        )
        return previous

    def _restore(self, previous: Model) -> None:
        source, training = previous.weights.source, previous.card.training
        state = load_optimiser_state(self.path)
        tensors = self.spec.graph.tensors.items()
        self.module.load_weights({n: state.pop(_LATENT + n, source.floats(t)) for n, t in tensors})
        self.step, self.history = training["step"], training["validation_loss"]
        self.training_losses = training.get("training_loss", [])  # older checkpoints lack it
        require(
            self.step == self.settings.steps or state.keys() == self.optimiser.state.keys(),
            f"{self.path} was saved without the optimiser's state, so it cannot be resumed.",
        )
        for name, value in state.items():
            self.optimiser.state[name].copy_(torch.from_numpy(value))

    def _losses(self, module: Any, ids: NDArray[np.int64]) -> tuple[Any, Any]:
        tokens = torch.from_numpy(ids).to(self.team.device)
        with self._precision():
            logits, imbalance = module(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        return loss, imbalance

    @torch.no_grad()
    def _validate(self) -> float:
        """The loss on a fixed sample of the held-out text."""
        sequence = min(self.settings.sequence, len(self.held_out) - 1)
        batch = min(self.settings.batch, (len(self.held_out) - 1) // sequence)
        samples = (
            batch_at(self.held_out, index, batch=batch, sequence=sequence, seed=0)
            for index in range(VALIDATION_BATCHES)
        )
        return float(np.mean([self._losses(self.module, ids)[0].item() for ids in samples]))

    def _precision(self) -> torch.autocast:
        """Multiply in bfloat16 where the hardware can. The weights stay in float32."""
        if self.team.device.type == "cuda":
            return torch.autocast("cuda", torch.bfloat16, torch.cuda.is_bf16_supported())
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
        return torch.autocast("cpu", torch.bfloat16, native)


def _require_training_memory(spec: ModelSpec, tokens: int) -> None:
    """Weights, gradients, two moments and a copy to save; and a few floats per matrix row."""
    rows = sum(
        tensor.shape[0] * (getattr(node, "top_k", 1) if tensor.experts else 1)
        for node in spec.graph.nodes
        for tensor in node.tensors().values()
    )
    needed = 24 * spec.parameters + 8 * tokens * rows
    require_memory(needed, f"Training {spec.name}", "Choose a smaller size, batch or sequence.")
