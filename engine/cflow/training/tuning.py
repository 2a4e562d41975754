"""Further training of a model that exists, under an extra objective."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cflow.errors import require
from cflow.formats.corpus import Text
from cflow.host.limits import require_memory
from cflow.measure.quality import scored_windows
from cflow.training.data import batch_at
from cflow.training.module import GraphModule
from cflow.weights.model import Model
from cflow.weights.sources import Progress


def module_of(model: Model) -> GraphModule:
    require_memory(
        20 * model.spec.parameters, f"Tuning {model.spec.name}", "Choose a smaller model."
    )
    graph, source = model.spec.graph, model.weights.source
    module = GraphModule(graph)
    module.load_weights({name: source.floats(tensor) for name, tensor in graph.tensors.items()})
    return module


def weights_of(module: GraphModule) -> dict[str, np.ndarray]:
    return {name: weight.detach().numpy().copy() for name, weight in module.named_weights().items()}


def batches(
    model: Model, text: Text, steps: int, *, batch: int = 4, sequence: int = 128
) -> Iterator[Tensor]:
    windows = scored_windows(model, text, 1 << 20, steps * batch * sequence + 1, count_bytes=False)
    stream = np.array([token for ids, _ in windows for token in ids], np.int64)
    require(len(stream) > sequence, f"The text is too short: it must make over {sequence} tokens.")
    for step in range(steps):
        yield torch.from_numpy(batch_at(stream, step, batch=batch, sequence=sequence, seed=0))


def tune(
    module: GraphModule,
    optimiser: torch.optim.Optimizer,
    data: list[Tensor],
    penalty: Callable[[], Tensor],
    progress: Progress | None,
) -> None:
    """Minimise the cross-entropy plus `penalty()`, which is called after each forward pass."""
    for step, ids in enumerate(data):
        logits, _ = module(ids[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()) + penalty()
        require(
            loss.isfinite(), "The loss became NaN: the weights are damaged, or tuning has diverged."
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if progress:
            progress(step + 1, len(data))
