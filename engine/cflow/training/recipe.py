"""What a run starts from, whom it learns from, and which tensors it changes. It needs no torch."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from cflow.errors import brief, require
from cflow.formats.description import tokenizer_json
from cflow.formats.shipped import shipped_path, shipped_specs
from cflow.model.spec import ModelSpec
from cflow.weights.model import RANDOM, Model

# Beside the settings and the corpus, these must be the same for a run to resume.
IDENTITY = {"start_sha256": "start model", "teacher_sha256": "teacher", "tensors": "tensors"}


@dataclass(frozen=True)
class Recipe:
    """The model that a run trains, its teacher, and the tensors that change."""

    spec: ModelSpec
    start: Model | None  # None starts from random weights
    teacher: Model | None
    trained: tuple[str, ...]  # the names of the tensors that change. The others are frozen

    @classmethod
    def of(
        cls, student: ModelSpec | Model, teacher: Model | None, tensors: str | Sequence[str] | None
    ) -> "Recipe":
        require(
            isinstance(student, ModelSpec | Model),
            f"Expected a ModelSpec or a Model, not {type(student).__name__}. Use cflow.preset(...) "
            "to train from scratch, or cflow.load(...) to continue from a model's weights.",
        )
        spec, start = (student.spec, student) if isinstance(student, Model) else (student, None)
        require(
            start is None or start.tokenizer,
            f"{spec.name} has no tokenizer, so it cannot read a corpus. Give model.spec to train "
            "it from scratch.",
        )
        require(
            start or tensors is None,
            "Choosing tensors would leave the others random. Continue from a model's weights, or "
            "leave tensors out.",
        )
        if teacher is not None:
            _check_teacher(teacher, spec, start)
        names = tuple(spec.graph.tensors)
        return cls(spec, start, teacher, names if tensors is None else _matching(names, tensors))

    @property
    def reader(self) -> Model | None:
        """The model whose tokenizer, special tokens and chat template the result gets."""
        return self.start or self.teacher

    def identity(self) -> dict[str, Any]:
        """The keys of IDENTITY that apply. A plain run from scratch has none."""
        models = {"start_sha256": self.start, "teacher_sha256": self.teacher}
        identity: dict[str, Any] = {key: _digest(model) for key, model in models.items() if model}
        if len(self.trained) < len(self.spec.graph.tensors):
            identity["tensors"] = list(self.trained)
        return identity

    def labels(self) -> dict[str, Any]:
        """What the checkpoint's card says about where its weights come from."""
        models = {"start": self.start, "teacher": self.teacher}
        labels: dict[str, Any] = {key: model.spec.name for key, model in models.items() if model}
        if self.start and self.start.card.is_imported:
            labels["imported"] = True
        return labels

    def trained_context(self, sequence: int) -> int | None:
        """The result's trained length, after a run on windows of `sequence` tokens. It is None if
        the length is unknown, or if a longer text shows the model no distance that is new to it."""
        if self.start and self.start.origin != RANDOM:  # it keeps what it had learnt
            if self.spec.trained_context is None:
                return None
            sequence = max(sequence, self.spec.trained_context)
        reach = max(node.reach for node in self.spec.graph.nodes)
        return sequence if reach > sequence else None

    def check_out(self, path: Path) -> None:
        for role, model in (("model to start from", self.start), ("teacher", self.teacher)):
            if model and model.source and path.exists():
                is_shipped = model.source in shipped_specs()
                file = shipped_path(model.source) if is_shipped else Path(model.source)
                require(
                    not (file.exists() and file.samefile(path)),
                    f"{path} is the {role}, which would be lost. Choose another file for out. To "
                    "resume a run, repeat the call that began it.",
                )

    def memory_bytes(self, tokens: int) -> int:
        """An estimate of the memory for one process that takes `tokens` tokens a step."""
        graph = self.spec.graph
        trained = sum(math.prod(graph.tensors[name].full_shape) for name in self.trained)
        rows = sum(
            tensor.shape[0] * (getattr(node, "top_k", 1) if tensor.experts else 1)
            for node in graph.nodes
            for tensor in node.tensors().values()
        )
        needed = 12 * self.spec.parameters  # each weight, and the copies that saving makes
        needed += 12 * trained  # a gradient and two moments
        needed += 8 * tokens * rows  # a few floats for each output of each matrix
        if self.teacher:  # its weights, and its distribution for each token
            needed += 4 * self.teacher.spec.parameters + 12 * tokens * self.spec.vocab_size
        return needed


def _check_teacher(teacher: Model, spec: ModelSpec, start: Model | None) -> None:
    require(
        isinstance(teacher, Model),
        f"teacher must be a Model, not {type(teacher).__name__}. Use cflow.load.",
    )
    name = teacher.spec.name
    require(teacher.tokenizer, f"The teacher {name} has no tokenizer. Choose a trained model.")
    require(
        teacher.spec.vocab_size == spec.vocab_size,
        f"The teacher {name} has a vocabulary of {teacher.spec.vocab_size:,} tokens, and "
        f"{spec.name} has {spec.vocab_size:,}, so their predictions cannot be compared. Choose a "
        "teacher with the same vocabulary.",
    )
    if start and start.tokenizer and teacher.tokenizer:
        require(
            start.tokenizer.get_vocab() == teacher.tokenizer.get_vocab(),
            f"The teacher {name} has another tokenizer than {spec.name}, so the same id means "
            "different text to them. Choose a teacher with the same tokenizer.",
        )


def _matching(names: Sequence[str], tensors: str | Sequence[str]) -> tuple[str, ...]:
    patterns = [tensors] if isinstance(tensors, str) else tensors
    require(
        isinstance(patterns, list | tuple)
        and patterns
        and all(isinstance(p, str) for p in patterns),
        f"tensors must be a pattern such as 'dense.*', or a list of them, not {brief(tensors)}.",
    )
    last_of_each_kind = {re.sub(r"\d+", "", name): name for name in names}
    for pattern in patterns:
        require(
            any(fnmatchcase(name, pattern) for name in names),
            f"The pattern {pattern!r} matches no tensor. This model has "
            f"{', '.join(last_of_each_kind.values())}, and the like in its earlier layers. In a "
            "pattern, * stands for any text and [2-5] for one of those digits.",
        )
    return tuple(name for name in names if any(fnmatchcase(name, p) for p in patterns))


def _digest(model: Model) -> str:
    """A hash of a model. It covers all that decides a model's predictions, and neither its name nor
    its file."""
    graph, card = model.spec.graph, model.card
    description = [graph.to_json(), tokenizer_json(model), card.start_id, card.eos_ids]
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for tensor in graph.tensors.values():
        digest.update(model.weights.source.floats(tensor).tobytes())
    return digest.hexdigest()
