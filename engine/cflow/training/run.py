"""One run of `cflow.train`: the loop, with validation and a checkpoint that resumes exactly."""

import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cflow.errors import require
from cflow.formats.checkpoint import load_checkpoint, load_optimiser_state, save_checkpoint
from cflow.host.limits import require_memory
from cflow.text.corpus import SEPARATOR
from cflow.training.data import batch_at, model_stream, token_stream, train_tokenizer, window_start
from cflow.training.loop import Trainer
from cflow.training.module import GraphModule
from cflow.training.objectives import Objective
from cflow.training.objectives.balance import balance
from cflow.training.objectives.cross_entropy import cross_entropy
from cflow.training.objectives.distillation import Distillation
from cflow.training.optimiser import WEIGHT_DECAY, Optimiser, rate_factor
from cflow.training.recipe import IDENTITY, Recipe
from cflow.training.settings import SplitCorpus, TrainingSettings, TrainingStep
from cflow.training.team import Team, join_team
from cflow.training.weights import module_of, with_frozen_blocks
from cflow.weights.model import TRAINED, Card, Model
from cflow.weights.sources import Arrays

CLIP_NORM = 1.0
SAVE_SECONDS = 30.0
VALIDATIONS = 6  # in a run, the last one included
VALIDATION_BATCHES = 4
RECORDED_LOSSES = 500  # about the most training losses that a checkpoint keeps, for a chart
_LATENT = "latent/"  # the float weights behind ternary ones, which are needed only to resume


def run_training(
    recipe: Recipe,
    corpus: SplitCorpus,
    path: Path,
    settings: TrainingSettings,
    report: Callable[[TrainingStep], None],
    should_stop: Callable[[], bool],
) -> None:
    with join_team() as team:
        run = _TrainingRun(recipe, corpus, path, settings, team)
        saved_at = time.monotonic()
        for report_of_step in run.steps():
            if team.rank == 0:
                report(report_of_step)
            stop = team.mean(float(should_stop()))[0] > 0  # all stop if any does
            if stop or run.step == settings.steps or time.monotonic() - saved_at > SAVE_SECONDS:
                run.save()
                saved_at = time.monotonic()
            if stop:
                break


class _TrainingRun:
    """The module, the optimiser and the text of one run, and how far it has come."""

    def __init__(
        self,
        recipe: Recipe,
        corpus: SplitCorpus,
        path: Path,
        settings: TrainingSettings,
        team: Team,
    ) -> None:
        self.recipe = recipe
        self.spec = recipe.spec.replace(trained_context=recipe.trained_context(settings.sequence))
        self.path = path
        self.settings = settings
        self.team = team
        require(
            settings.batch % team.size == 0,
            f"A batch of {settings.batch} cannot be shared evenly by {team.size} processes.",
        )
        if team.device.type == "cpu":
            remedy = (
                "Choose fewer tensors, or a smaller" if recipe.start else "Choose a smaller size,"
            )
            require_memory(
                recipe.memory_bytes(settings.batch // team.size * settings.sequence),
                f"Training {self.spec.name}",
                f"{remedy} batch or sequence.",
            )
        self.label = corpus.label
        self.identity = _identity(recipe, corpus, settings)
        previous = self._previous_run()
        self._tokenise(corpus, previous)
        self.start_id = window_start(recipe.reader) if recipe.reader else None

        self.module = _first_module(recipe, settings.seed).to(team.device)
        # Decay pulls weights towards 0, which would wear away what a model has already learnt.
        self.optimiser = Optimiser(self.module, 0.0 if recipe.start else WEIGHT_DECAY)
        self.step = 0
        self.history: list[list[float]] = []  # of [step, validation loss]
        self.training_losses: list[list[float]] = []  # of [step, loss]
        if previous:
            self._restore(previous)
        self.trainer = Trainer(
            self.module,
            _objectives(recipe, team.device),
            self._update,
            team=team,
            clip_norm=CLIP_NORM,
            mixed_precision=True,
            remedy=f"Try a lower learning_rate than {settings.learning_rate:g}. No checkpoint was "
            "overwritten.",
        )

    def steps(self) -> Iterator[TrainingStep]:
        """Take the steps that are left, and report after each."""
        steps = self.settings.steps
        stride = -(-steps // RECORDED_LOSSES)
        for loss in self.trainer.steps(map(self._batch, range(self.step, steps)), self.step):
            self.step += 1
            if self.step in (1, steps) or self.step % stride == 0:
                self.training_losses.append([self.step, round(loss, 4)])
            due = self.step == steps or self.step % -(-steps // VALIDATIONS) == 0
            validation_loss = self._validate() if due else None
            if validation_loss is not None:
                self.history.append([self.step, validation_loss])
            yield TrainingStep(self.step, steps, loss, validation_loss)

    def save(self) -> None:
        if self.team.rank:
            return
        weights = {n: w.detach().cpu().numpy() for n, w in self.module.effective_weights().items()}
        require(
            all(np.isfinite(weight).all() for weight in weights.values()),
            "The weights became NaN: training has diverged. Try a lower learning_rate.",
        )
        training = (
            self.identity
            | self.recipe.labels()
            | {
                "corpus": self.label,
                "step": self.step,
                "validation_loss": self.history,
                "training_loss": self.training_losses,
            }
        )
        card = dataclasses.replace(self.card, origin=TRAINED, training=training)
        state = {name: value.cpu().numpy() for name, value in self.optimiser.state.items()}
        for name, weight in self.module.named_weights().items():
            if not np.array_equal(latent := weight.detach().cpu().numpy(), weights[name]):
                state[_LATENT + name] = latent
        start, trained = self.recipe.start, self.recipe.trained
        source = with_frozen_blocks(weights, start, trained) if start else Arrays(weights)
        model = Model(self.spec, source, self.tokenizer, card)
        save_checkpoint(model, self.path, state if self.step < self.settings.steps else None)

    def _tokenise(self, corpus: SplitCorpus, previous: Model | None) -> None:
        texts = corpus.documents, corpus.held_out
        if reader := self.recipe.reader:
            self.tokenizer, self.card = reader.tokenizer, reader.card
            self.stream, self.held_out = (model_stream(text, reader) for text in texts)
        else:
            known = previous.tokenizer if previous else None
            tokenizer = known or train_tokenizer(corpus.documents, self.spec.vocab_size)
            separator = tokenizer.token_to_id(SEPARATOR)
            assert separator is not None
            self.tokenizer, self.card = tokenizer, Card(start_id=separator, eos_ids=(separator,))
            self.stream, self.held_out = (token_stream(text, tokenizer) for text in texts)
        needed = self.settings.batch * self.settings.sequence
        require(
            len(self.stream) > needed,
            f"The corpus is too small: it makes {len(self.stream):,} tokens, and one batch takes "
            f"{needed:,}. Use more text, or a smaller batch or sequence.",
        )
        require(len(self.held_out) > 1, "The validation text must make at least two tokens.")

    def _batch(self, step: int) -> torch.Tensor:
        settings = self.settings
        ids = batch_at(
            self.stream,
            step,
            batch=settings.batch,
            sequence=settings.sequence,
            seed=settings.seed,
            start_id=self.start_id,
        )
        return torch.from_numpy(ids)

    def _update(self, step: int) -> None:
        rate = self.settings.learning_rate * rate_factor(step, self.settings.steps)
        self.optimiser.step(rate, step)

    def _previous_run(self) -> Model | None:
        if not self.path.exists():
            return None
        previous = load_checkpoint(self.path)
        stored = previous.card.training
        names = {key: key for key in self.identity} | IDENTITY
        differing = [
            name for key, name in names.items() if stored.get(key) != self.identity.get(key)
        ]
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
        for name, weight in self.optimiser.weights.items():  # frozen ones are as they started
            stored = state.pop(_LATENT + name, source.floats(self.spec.graph.tensors[name]))
            weight.detach().copy_(torch.from_numpy(stored))
        self.step, self.history = training["step"], training["validation_loss"]
        self.training_losses = training.get("training_loss", [])  # older checkpoints lack it
        require(
            self.step == self.settings.steps or state.keys() == self.optimiser.state.keys(),
            f"{self.path} was saved without the optimiser's state, so it cannot be resumed.",
        )
        for name, value in state.items():
            self.optimiser.state[name].copy_(torch.from_numpy(value))

    def _validate(self) -> float:
        """The loss on a fixed sample of the held-out text."""
        sequence = min(self.settings.sequence, len(self.held_out) - 1)
        batch = min(self.settings.batch, (len(self.held_out) - 1) // sequence)
        samples = (
            batch_at(
                self.held_out, index, batch=batch, sequence=sequence, seed=0, start_id=self.start_id
            )
            for index in range(VALIDATION_BATCHES)
        )
        return float(np.mean([self.trainer.loss(torch.from_numpy(ids)) for ids in samples]))


def _identity(recipe: Recipe, corpus: SplitCorpus, settings: TrainingSettings) -> dict[str, Any]:
    """What must be the same for a run to resume."""
    digest = hashlib.sha256(SEPARATOR.join(corpus.documents).encode()).hexdigest()
    if models := recipe.identity():
        # Stored checkpoints of such runs have this prefix, and resume only if it matches.
        digest = f"tokenised by a model:{digest}"
    return dataclasses.asdict(settings) | {"corpus_sha256": digest} | models


def _first_module(recipe: Recipe, seed: int) -> GraphModule:
    if recipe.start is None:
        module = GraphModule(recipe.spec.graph, seed)
    else:
        module = module_of(recipe.start, bytes_per_parameter=4)
        for name, weight in module.named_weights().items():
            weight.requires_grad_(name in recipe.trained)
        module.unround_ternary()
    module.straight_through = True
    return module


def _objectives(recipe: Recipe, device: torch.device) -> list[Objective]:
    if recipe.teacher is None:
        return [cross_entropy, balance]
    teacher = module_of(recipe.teacher, bytes_per_parameter=4).requires_grad_(False).to(device)
    if recipe.start is None:
        return [Distillation(teacher), balance]
    return [Distillation(teacher)]  # balancing trained routers would pull them from the teacher
