"""What the tests of the families share: the logits of a model, by each way of running it."""

import numpy as np
import torch

import cflow
from cflow.training.weights import module_of


def engine_logits(model, ids, **options):
    with cflow.Engine(model, context=len(ids), **options) as engine:
        return engine.logits(ids)


def torch_logits(model, ids):
    module = module_of(model).requires_grad_(False)
    return module(torch.tensor([ids]))[0][0].numpy()


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=0.002, rtol=0)
