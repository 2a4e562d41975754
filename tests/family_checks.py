"""What the tests of the families share: the logits of a model, by each way of running it."""

import numpy as np
import torch

import cflow
from cflow.training.module import GraphModule


def engine_logits(model, ids, **options):
    with cflow.Engine(model, context=len(ids), **options) as engine:
        return engine.logits(ids)


def torch_logits(model, ids):
    graph = model.spec.graph
    module = GraphModule(graph).requires_grad_(False)
    module.load_weights({name: model.weights.source.floats(t) for name, t in graph.tensors.items()})
    return module(torch.tensor([ids]))[0][0].numpy()


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=0.002, rtol=0)
