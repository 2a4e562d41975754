"""The built-in architectures. The engine knows none of them: it only reads their graphs."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from cflow.model.hyperparameters import has_dense, has_experts, per_layer
from cflow.model.net import Net, Value

Wiring = Callable[[Net], Value]


def delayed(net: Net) -> Value:
    """The paper's delays. With both at 0 this is an ordinary pre-norm transformer.

    h[l]   = x[l] + Attention(x[l])
    f[l]   = Dense(h[l - δd])                         x[0] where l < δd
    e[l]   = Experts(h[l] + f[l], h[l] or x[l])       routing: post_dense, pre_dense, layer_input
    x[l+1] = h[l] + f[l] + e[l - δe]                  no expert term where l < δe

    Each layer may have delays of its own. Then e[l] is added δe[l] layers after layer l. And
    a spec's `layer_kinds` may put another mixer, such as a scan, in the place of attention.
    """
    return _stack(net, lambda x, h, l, delay: h[l - delay] if l >= delay else x[0])


def parallel(net: Net) -> Value:
    """The other reading of δd = 1, GPT-NeoX's: the dense FFN reads x[l], as attention does."""
    return _stack(net, lambda x, h, l, delay: x[max(l + 1 - delay, 0)] if delay else h[l])


def _stack(net: Net, dense_input: Callable[[list[Value], list[Value], int, int], Value]) -> Value:
    spec = net.spec
    _declare_delays(net)
    x = [net.embedding()]
    h: list[Value] = []
    in_flight = _InFlight(net)
    for l in net.layers():
        h.append(_add(net, x[l], _post_norm(net, net.mixer(x[l])), name=f"h[{l}]"))
        stale = dense_input(x, h, l, net.knob("dense_delay"))
        f = [_post_norm(net, net.dense(stale))] if has_dense(spec, l) else []
        if has_experts(spec, l):
            routed = x[l] if spec.routing == "layer_input" else h[l]
            if f and spec.routing == "post_dense":
                routed = _add(net, h[l], *f, name=f"h[{l}]+f[{l}]")
            in_flight.start(routed, l)
        x.append(_add(net, h[l], *f, *in_flight.due(l), name=f"x[{l + 1}]"))
    late = in_flight.overdue()
    return net.head(_add(net, x[-1], *late, name="final") if late else x[-1])


class _InFlight:
    """Experts' outputs, from the layer that routes them to the layer that adds them."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.outputs: list[tuple[int, Value]] = []  # each with the layer in which it is due

    def start(self, x: Value, l: int) -> None:
        on_time, late = _experts(self.net, x)
        self.outputs += [(l, e) for e in on_time]
        self.outputs += [(l + self.net.knob("expert_delay"), e) for e in late]

    def due(self, l: int) -> list[Value]:
        return [output for layer, output in self.outputs if layer == l]

    def overdue(self) -> list[Value]:
        """The outputs that are due after the last layer."""
        return [output for layer, output in self.outputs if layer >= self.net.spec.layers]


def _experts(net: Net, x: Value) -> tuple[list[Value], list[Value]]:
    """The output of this layer's experts that are on time, and of those that are late. Each list
    has one value or none."""
    delay, top_k, on_time = map(net.knob, ("expert_delay", "top_k", "on_time_experts"))
    late = max(top_k - on_time, 0) if delay else 0
    if late in (0, top_k):
        return ([], [net.experts(x)]) if late else ([net.experts(x)], [])
    strong = net.experts(x, top_k=on_time, weaker=late)
    weak = net.experts(
        x, name=f"late_{strong.name}", weights=strong.name, top_k=late, stronger=on_time
    )
    return [strong], [weak]


def _declare_delays(net: Net) -> None:
    """The paper's law has one delay for all experts, and layers that are alike."""
    spec = net.spec
    is_divided = all(any(per_layer(spec, knob)) for knob in ("on_time_experts", "expert_delay"))
    if not is_divided and not spec.dense_layers:
        net.declare_delays(spec.dense_delay, spec.expert_delay)


def _add(net: Net, stream: Value, *updates: Value, name: str, scalar: str | None = None) -> Value:
    """stream + residual_scale * updates. The scale is 1, except in Granite."""
    scale = net.spec.residual_scale
    factors = None if scale == 1 else (1.0, *[scale] * len(updates))
    return net.sum(stream, *updates, factors=factors, scalar=scalar, name=name)


def _post_norm(net: Net, y: Value) -> Value:
    """Gemma normalises a block's output as well as its input."""
    return net.norm(y, name=f"post_{y.name}") if net.spec.post_norms else y


def normed_sum(net: Net) -> Value:
    """Gemma 4, which normalises the sum of its dense FFN and its experts. Each N is a norm with a
    gain of its own, s[l] is a learned number, and p is the token's per-layer embedding.

    h[l]   = x[l] + N(Attention(x[l]))
    f[l]   = Dense(h[l - δd])                                   x[0] where l < δd
    u[l]   = N(N(f[l]) + N(the experts that are on time))       N(f[l]) in a model without experts
    c[l]   = N(N(f[l]) + N(all the chosen experts)) - u[l]      0 if none is late
    y[l]   = h[l] + u[l] + s[l - δe] ⋯ s[l - 1] c[l - δe]
    x[l+1] = s[l] (y[l] + N(LayerEmbedding(y[l], p)))           s[l] y[l] in a model without p

    A norm cannot be applied to one term at a time. So a layer adds the norm of the terms that it
    has, and the correction c follows when the others arrive.
    """
    spec = net.spec
    _declare_delays(net)
    x = [net.embedding()]
    p = _layer_embeddings(net, x[0]) if spec.layer_embedding_width else None
    s = [f"layer.{l}.scalar" if spec.layer_scalars else None for l in range(spec.layers)]
    h: list[Value] = []
    owed: dict[int, list[_Correction]] = defaultdict(list)  # by the layer in which they are due
    for l in net.layers():
        h.append(_add(net, x[l], _post_norm(net, net.mixer(x[l])), name=f"h[{l}]"))
        delay = net.knob("dense_delay")
        f = net.dense(h[l - delay] if l >= delay else x[0])
        if not spec.experts:
            u = _norm_of_sum(net, l, f, [])
        else:
            f = net.norm(f, name=f"post_{f.name}")
            routed = x[l] if spec.routing == "layer_input" else h[l]
            if spec.routing == "post_dense":
                routed = _add(net, h[l], _norm_of_sum(net, l, f, []), name=f"h[{l}]+f[{l}]")
            on_time, late = _experts(net, routed)
            u = _norm_of_sum(net, l, f, on_time)
            if late:
                due = min(l + net.knob("expert_delay"), spec.layers)
                owed[due].append(_Correction(l, f, on_time + late, u, s[l:due]))
        terms = [h[l], u, *(c.write(net) for c in owed[l])]
        if p:
            y = _add(net, *terms, name=f"y[{l}]")
            terms = [y, _post_norm(net, net.block("layer_embedding", y, p))]
        x.append(_add(net, *terms, scalar=s[l], name=f"x[{l + 1}]"))
    overdue = [c.write(net) for c in owed[spec.layers]]
    return net.head(_add(net, x[-1], *overdue, name="final") if overdue else x[-1])


def _norm_of_sum(net: Net, l: int, f: Value, experts: list[Value]) -> Value:
    """N(f + N(experts)), with the gains of layer l."""
    if experts:
        e = net.sum(*experts) if experts[1:] else experts[0]
        f += net.norm(e, weights=f"post_experts.{l}")
    return net.norm(f, weights=f"post_ffn.{l}")


@dataclass(frozen=True)
class _Correction:
    """What c[l] is made of. Its nodes are written only when it is due, because the engine runs
    nodes in the order of their writing, and would otherwise wait for the experts at once."""

    l: int
    f: Value
    experts: list[Value]
    u: Value
    scalars: list[str | None]  # by which the residual stream is multiplied while c is on its way

    def write(self, net: Net) -> Value:
        whole = _norm_of_sum(net, self.l, self.f, self.experts)
        c = net.sum(whole, self.u, factors=(1.0, -1.0), name=f"c[{self.l}]")
        for scalar in filter(None, self.scalars):
            c = net.sum(c, scalar=scalar)
        return c


def _layer_embeddings(net: Net, x: Value) -> Value:
    """p = (N(W x / √width) + √d table[token]) / √2. It has a part of d values for each layer, and
    N normalises each part on its own."""
    spec, d = net.spec, net.spec.layer_embedding_width
    row = net.embedding(table="layer_table", width=spec.layers * d, scale=1.0)
    projected = net.projection(
        x, name="projection", width=spec.layers * d, norm="none", scale=spec.width**-0.5
    )
    normed = net.norm(projected, name="post_projection", runs=spec.layers)
    return net.sum(normed, row, factors=(1.0, math.sqrt(d)), scale=1 / math.sqrt(2), name="p")


def two_streams(net: Net) -> Value:
    """arch1: attention and the FFN each write a stream of their own, and both read the mix."""
    net.declare_delays(net.spec.dense_delay, 0)
    p = q = net.embedding()
    mix: list[Value] = []
    for l in net.layers():
        mix.append(net.sum(p, q, scale=1 / math.sqrt(2), name=f"mix[{l}]"))
        p = _add(net, p, _post_norm(net, net.mixer(mix[l])), name=f"p[{l + 1}]")
        stale = mix[max(l - net.knob("dense_delay"), 0)]
        q = _add(net, q, _post_norm(net, net.dense(stale)), name=f"q[{l + 1}]")
    return net.head(net.sum(p, q, scale=1 / math.sqrt(2), name="final"))


def register(net: Net) -> Value:
    """arch3: the FFN also reads a register that holds the previous layer's attention output."""
    net.declare_delays(net.spec.dense_delay, 0)
    x = first = net.embedding()
    readings = []
    held = None
    for l in net.layers():
        attended = _post_norm(net, net.mixer(x))
        h = _add(net, x, attended, name=f"h[{l}]")
        readings.append(_add(net, h, held, name=f"h[{l}]+register") if held else h)
        delay = net.knob("dense_delay")
        stale = readings[l - delay] if l >= delay else first
        x = _add(net, h, _post_norm(net, net.dense(stale)), name=f"x[{l + 1}]")
        held = attended
    return net.head(x)


def shared_blocks(net: Net) -> Value:
    """arch5: two blocks take turns, so six layers read the same weights three times."""
    net.declare_delays(net.spec.dense_delay, 0)
    x = first = net.embedding()
    h = []
    for l in net.layers():
        attended = _post_norm(net, net.attention(x, weights=f"attention.{l % 2}"))
        h.append(_add(net, x, attended, name=f"h[{l}]"))
        delay = net.knob("dense_delay")
        stale = h[l - delay] if l >= delay else first
        f = _post_norm(net, net.dense(stale, weights=f"dense.{l % 2}"))
        x = _add(net, h[l], f, name=f"x[{l + 1}]")
    return net.head(x)


def scans_and_experts(net: Net) -> Value:
    """SiliconLLM: selective scans, attention in every sixth layer, and many small experts."""
    x = net.embedding()
    in_flight = _InFlight(net)
    for l in net.layers():
        mixed = net.mixer(x, default="attention" if l % 6 == 5 else "scan")
        h = _add(net, x, _post_norm(net, mixed), name=f"h[{l}]")
        in_flight.start(x if net.spec.routing == "layer_input" else h, l)
        x = _add(net, h, *in_flight.due(l), name=f"x[{l + 1}]")
    late = in_flight.overdue()
    return net.head(_add(net, x, *late, name="final") if late else x)


# Files store these names, so a name never changes.
BUILT_IN: dict[str, Wiring] = {
    "delayed": delayed,
    "parallel": parallel,
    "normed_sum": normed_sum,
    "two_streams": two_streams,
    "register": register,
    "shared_blocks": shared_blocks,
    "scans_and_experts": scans_and_experts,
}
