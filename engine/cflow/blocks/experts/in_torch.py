"""Routed experts in torch."""

import torch
from torch import Tensor
from torch.nn import functional

from cflow.blocks.dense.in_torch import forward as feed_forward
from cflow.blocks.experts.node import Experts
from cflow.blocks.torch_maths import Pass, Weights, linear, rms_norm, scaled
from cflow.errors import require


def forward(node: Experts, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    require(
        not node.cache_bias,
        "A model with a cache_bias runs only in the engine, and not in torch. Train, prune or "
        "retrofit it with cache_bias=0, and set the bias afterwards.",
    )
    tokens = x.flatten(0, 1)
    routed = tokens
    if node.router_norm:
        assert run.before_norm is not None
        routed = rms_norm(run.before_norm.flatten(0, 1), weights["router_norm"], node.norm_eps)
        routed = routed * node.router_input_scale
    scores = linear(weights, "router", routed).float()
    probabilities = scores.sigmoid() if node.is_sigmoid else scores.softmax(-1)
    shares, chosen = _choose(node, weights, scores, probabilities)
    if node.renormalise:
        # With one expert the share is p / p, a constant. Holding the divisor still keeps its
        # value at 1 and leaves the router a gradient.
        total = shares.sum(-1, keepdim=True) + node.divisor_eps
        shares = shares / (total.detach() if node.chosen == 1 else total)
    if node.expert_scales:
        shares = shares * weights["expert_scales"][chosen]
    shares = scaled(shares, node.routed_scale)
    own = slice(node.stronger, node.stronger + node.top_k)
    shares, chosen = shares[:, own], chosen[:, own]  # [token, top_k]

    order = chosen.flatten().argsort(stable=True)  # (token, expert) pairs, grouped by expert
    counts = chosen.flatten().bincount(minlength=node.experts)
    owners = order // node.top_k
    banks = {role: weights[role].unbind() for role in node.expert_tensors()}
    outputs = [
        _expert(node, {role: bank[expert] for role, bank in banks.items()}, run, group)
        for expert, group in enumerate(tokens.index_select(0, owners).split(counts.tolist()))
    ]
    weighted = torch.cat(outputs) * shares.flatten()[order, None]
    y = weighted.new_zeros(len(tokens), node.width).index_add_(0, owners, weighted)
    if node.is_sigmoid:
        probabilities = functional.normalize(probabilities, p=1)
    # The Switch Transformer's balance loss: 1 when every expert gets the same share, else more.
    run.imbalances.append(node.experts * (counts / counts.sum() * probabilities.mean(0)).sum())
    return y.unflatten(0, x.shape[:2])


def _choose(
    node: Experts, weights: Weights, scores: Tensor, probabilities: Tensor
) -> tuple[Tensor, Tensor]:
    """The chosen experts' probabilities, and their numbers, the strongest first."""
    if not node.choice_bias:
        return probabilities.topk(node.chosen)
    bias = weights["choice_bias"]
    chosen = ((probabilities if node.is_sigmoid else scores) + bias).topk(node.chosen).indices
    # A choice has no gradient. The optimiser wants one for every weight, so the bias gets zeros.
    return probabilities.gather(1, chosen) + 0 * bias[chosen], chosen


def _expert(node: Experts, weights: Weights, run: Pass, tokens: Tensor) -> Tensor:
    # The CPU back end builds a kernel for every new shape, so round the number of tokens up.
    padded = functional.pad(tokens, (0, 0, 0, -len(tokens) % 64))
    return feed_forward(node, weights, run, padded)[: len(tokens)]
