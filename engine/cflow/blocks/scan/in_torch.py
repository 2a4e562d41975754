"""The selective scan in torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cflow.blocks.scan.node import Scan
from cflow.blocks.torch_maths import Pass, Weights, causal_convolution


def forward(node: Scan, weights: Weights, run: Pass, x: Tensor) -> Tensor:
    u, z = functional.linear(x, weights["expand"]).chunk(2, dim=-1)  # [batch, time, inner]
    u = functional.silu(causal_convolution(u, weights["convolution"], weights["convolution_bias"]))
    selected = functional.linear(u, weights["select"]).float()
    r, b, c = selected.split([node.rank, node.state, node.state], -1)
    step = functional.softplus(
        (r @ weights["step"].view(node.rank, node.inner)).float() + weights["step_bias"]
    )
    rate = -weights["rate"].view(node.state, node.inner).abs()
    with torch.autocast(x.device.type, enabled=False):
        by_time = (part.transpose(0, 1).contiguous() for part in (step, step * u, b, c))
        y = _Recurrence.apply(rate, *by_time).transpose(0, 1)
    return functional.linear((y + weights["skip"] * u) * functional.silu(z), weights["out"])


class _Recurrence(torch.autograd.Function):
    """state = exp(step * rate) * state + b * drive;  y = c @ state.

    It goes one position at a time, so that its values stay in cache. Left to autograd, that loop
    would be recorded op by op, so its gradient is written out.
    """

    @staticmethod
    def forward(
        context: Any, rate: Tensor, step: Tensor, drive: Tensor, b: Tensor, c: Tensor
    ) -> Tensor:
        time, batch, _ = step.shape
        states = rate.new_zeros(time + 1, batch, *rate.shape)  # [time, batch, state, inner]
        for t in range(len(step)):
            kept = (step[t, :, None] * rate).exp_().mul_(states[t])
            torch.addcmul(kept, b[t, :, :, None], drive[t, :, None], out=states[t + 1])
        context.save_for_backward(rate, step, drive, b, c, states)
        return (c[:, :, None] @ states[1:])[:, :, 0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        (d_y,), (rate, step, drive, b, c, states) = gradients, context.saved_tensors
        d_states, d_step = torch.empty_like(states[1:]), torch.empty_like(step)
        carried, d_rate = torch.zeros_like(states[0]), torch.zeros_like(states[0])
        for t in reversed(range(len(step))):
            torch.addcmul(carried, c[t, :, :, None], d_y[t, :, None], out=d_states[t])
            carried = (step[t, :, None] * rate).exp_().mul_(d_states[t])
            d_exponent = carried * states[t]
            d_rate.addcmul_(d_exponent, step[t, :, None])
            torch.sum(d_exponent.mul_(rate), 1, out=d_step[t])
        d_drive = (b[:, :, None] @ d_states)[:, :, 0]
        d_b = (drive[:, :, None] @ d_states.mT)[:, :, 0]
        d_c = (d_y[:, :, None] @ states[1:].mT)[:, :, 0]
        return d_rate.sum(0), d_step, d_drive, d_b, d_c
