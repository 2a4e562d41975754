"""The built-in architectures. The engine knows none of them: it only reads their graphs."""

import math
from collections.abc import Callable

from cflow.model.net import Net, Value

Wiring = Callable[[Net], Value]


def delayed(net: Net) -> Value:
    """The paper's delays. With both at 0 this is an ordinary pre-norm transformer.

    h[l]   = x[l] + Attention(x[l])
    f[l]   = Dense(h[l - δd])                         x[0] where l < δd
    e[l]   = Experts(h[l] + f[l]) or Experts(h[l])    post- or pre-dense routing
    x[l+1] = h[l] + f[l] + e[l - δe]                  no expert term where l < δe
    """
    delay = net.spec.dense_delay
    return _stack(net, lambda x, h, l: h[l - delay] if l >= delay else x[0])


def parallel(net: Net) -> Value:
    """The other reading of δd = 1, GPT-NeoX's: the dense FFN reads x[l], as attention does."""
    delay = net.spec.dense_delay
    return _stack(net, lambda x, h, l: x[max(l + 1 - delay, 0)] if delay else h[l])


def _stack(net: Net, dense_input: Callable[[list[Value], list[Value], int], Value]) -> Value:
    spec = net.spec
    net.declare_delays(spec.dense_delay, spec.expert_delay)
    x = [net.embedding()]
    h: list[Value] = []
    in_flight: list[Value] = []  # expert outputs that are not yet added
    for l in net.layers():
        h.append(_add(net, x[l], _post_norm(net, net.attention(x[l])), name=f"h[{l}]"))
        f = [_post_norm(net, net.dense(dense_input(x, h, l)))] if spec.dense_width else []
        if spec.experts:
            after_dense = f and spec.routing == "post_dense"
            routed = _add(net, h[l], *f, name=f"h[{l}]+f[{l}]") if after_dense else h[l]
            in_flight.append(net.experts(routed))
        e = [in_flight.pop(0)] if len(in_flight) > spec.expert_delay else []
        x.append(_add(net, h[l], *f, *e, name=f"x[{l + 1}]"))
    return net.head(_add(net, x[-1], *in_flight, name="final") if in_flight else x[-1])


def _add(net: Net, stream: Value, *updates: Value, name: str) -> Value:
    """stream + residual_scale * updates. The scale is 1, except in Granite."""
    scale = net.spec.residual_scale
    factors = None if scale == 1 else (1.0, *[scale] * len(updates))
    return net.sum(stream, *updates, factors=factors, name=name)


def _post_norm(net: Net, y: Value) -> Value:
    """Gemma normalises a block's output as well as its input."""
    return net.norm(y, name=f"post_{y.name}") if net.spec.post_norms else y


def two_streams(net: Net) -> Value:
    """arch1: attention and the FFN each write a stream of their own, and both read the mix."""
    delay = net.spec.dense_delay
    net.declare_delays(delay, 0)
    p = q = net.embedding()
    mix: list[Value] = []
    for l in net.layers():
        mix.append(net.sum(p, q, scale=1 / math.sqrt(2), name=f"mix[{l}]"))
        p = net.sum(p, net.attention(mix[l]), name=f"p[{l + 1}]")
        q = net.sum(q, net.dense(mix[max(l - delay, 0)]), name=f"q[{l + 1}]")
    return net.head(net.sum(p, q, scale=1 / math.sqrt(2), name="final"))


def register(net: Net) -> Value:
    """arch3: the FFN also reads a register that holds the previous layer's attention output."""
    delay = net.spec.dense_delay
    net.declare_delays(delay, 0)
    x = net.embedding()
    readings = [x] * delay
    held = None
    for l in net.layers():
        attended = net.attention(x)
        h = net.sum(x, attended, name=f"h[{l}]")
        readings.append(net.sum(h, held, name=f"h[{l}]+register") if held else h)
        x = net.sum(h, net.dense(readings[l]), name=f"x[{l + 1}]")
        held = attended
    return net.head(x)


def shared_blocks(net: Net) -> Value:
    """arch5: two blocks take turns, so six layers read the same weights three times."""
    delay = net.spec.dense_delay
    net.declare_delays(delay, 0)
    x = net.embedding()
    h = [x] * delay
    for l in net.layers():
        h.append(net.sum(x, net.attention(x, weights=f"attention.{l % 2}"), name=f"h[{l}]"))
        x = net.sum(h[-1], net.dense(h[l], weights=f"dense.{l % 2}"), name=f"x[{l + 1}]")
    return net.head(x)


def scans_and_experts(net: Net) -> Value:
    """SiliconLLM: selective scans, attention in every sixth layer, and many small experts."""
    x = net.embedding()
    in_flight = []
    for l in net.layers():
        h = net.sum(x, net.attention(x) if l % 6 == 5 else net.scan(x), name=f"h[{l}]")
        in_flight.append(net.experts(h))
        e = [in_flight.pop(0)] if len(in_flight) > net.spec.expert_delay else []
        x = net.sum(h, *e, name=f"x[{l + 1}]")
    return net.head(net.sum(x, *in_flight, name="final") if in_flight else x)


# Files store these names, so a name never changes.
BUILT_IN: dict[str, Wiring] = {
    "delayed": delayed,
    "parallel": parallel,
    "two_streams": two_streams,
    "register": register,
    "shared_blocks": shared_blocks,
    "scans_and_experts": scans_and_experts,
}
