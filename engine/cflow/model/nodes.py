"""The blocks that a graph is made of. Each is plain data, and names the weights it reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cflow.errors import check_choice, check_int, check_number, require, use_plain_numbers
from cflow.model.versions import since_version_2

# activation -> (its function, and what that is multiplied by: nothing, up, or f(up))
PLAIN, GATED, GATED_TWICE = range(3)
ACTIVATIONS = {
    "geglu": ("gelu", GATED),
    "geglu_tanh": ("gelu_tanh", GATED),
    "swiglu": ("silu", GATED),
    "reglu": ("relu", GATED),
    "drelu": ("relu", GATED_TWICE),
    "gelu": ("gelu", PLAIN),
    "gelu_tanh": ("gelu_tanh", PLAIN),
    "relu": ("relu", PLAIN),
}
TensorKind = Literal["matrix", "router", "positions", "gain", "bias", "taps", "rates", "steps"]
GATE_ROWS = 32  # of gate, then as many of up, and so on: the values of one quant block
MAX_WIDTH = 1 << 22  # beyond any real model, and it keeps every byte count well inside 64 bits


@dataclass(frozen=True)
class Tensor:
    """A named weight. With `experts`, there are that many of this shape."""

    name: str
    shape: tuple[int, ...]  # [outputs, inputs] or [width]
    kind: TensorKind  # only a "matrix" is ever quantised
    experts: int = 0
    feed_forward: bool = False  # only these matrices are ever made ternary

    @property
    def full_shape(self) -> tuple[int, ...]:
        return (self.experts, *self.shape) if self.experts else self.shape

    @property
    def copies(self) -> Sequence[int | None]:
        """Each expert's number, or just None for a weight that is no expert's."""
        return range(self.experts) or [None]


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that are stored as one: `runs[0]` rows of the first, `runs[1]` rows of the next, and
    so on, round after round. One pass over the input then serves them all."""

    name: str
    parts: tuple[Tensor, ...]
    runs: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    inputs: tuple[str, ...]
    width: int  # of the output
    layer: int

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        require(isinstance(self.name, str) and self.name, "A node's name must be a string.")
        self._check_sizes("width")
        check_int(f"The layer of {self.name!r}", self.layer, 0, MAX_WIDTH)

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def tensors(self) -> dict[str, Tensor]:
        """The weights that this node reads, by role, in the order it reads them."""
        return {}

    def fusions(self) -> dict[str, dict[str, int]]:
        """The matrices that are stored as one: {their joint role: {role: its rows in a round}}."""
        return {}

    def groups(self) -> dict[str, TensorGroup]:
        """Its tensors as they are stored, by role, in the order it reads them."""
        tensors, fusions = self.tensors(), self.fusions()
        joint_of = {part: joint for joint, runs in fusions.items() for part in runs}
        groups = {}
        for role, tensor in tensors.items():
            matrix = role.removesuffix("_bias")  # biases are fused as their matrices are
            if joint := joint_of.get(matrix):
                runs, suffix = fusions[joint], role.removeprefix(matrix)
                name = tensor.name.removesuffix(role) + joint + suffix
                parts = tuple(tensors[part + suffix] for part in runs)
                groups[joint + suffix] = TensorGroup(name, parts, tuple(runs.values()))
            else:
                groups[role] = TensorGroup(tensor.name, (tensor,), tensor.shape[:1])
        return groups

    def _check_sizes(self, *fields: str) -> None:
        for field in fields:
            check_int(f"{field} of {self.name!r}", getattr(self, field), 1, MAX_WIDTH)

    def _check_scales(self, *fields: str) -> None:
        for field in fields:
            check_number(f"{field} of {self.name!r}", getattr(self, field), 0, 1e30, above=True)

    def _check_flags(self, *fields: str) -> None:
        for field in fields:
            check_choice(f"{field} of {self.name!r}", getattr(self, field), (True, False))


@dataclass(frozen=True, kw_only=True)
class Embedding(Node):
    """scale * (table[token] + positions[position]). Most models leave positions to RoPE."""

    vocab_size: int
    table: str
    scale: float = since_version_2(1.0)
    positions: int = since_version_2(0)  # the rows of the table of learned positions

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes("vocab_size")
        self._check_scales("scale")
        check_int(f"positions of {self.name!r}", self.positions, 0, MAX_WIDTH)
        require(not self.inputs, f"{self.name!r} reads the token, so it can have no inputs.")

    def tensors(self) -> dict[str, Tensor]:
        table = {"table": Tensor(self.table, (self.vocab_size, self.width), "matrix")}
        positions = Tensor(f"{self.table}.positions", (self.positions, self.width), "positions")
        return table | {"positions": positions} if self.positions else table


@dataclass(frozen=True, kw_only=True)
class Sum(Node):
    """scale * (inputs added from left to right, each times its factor)"""

    scale: float = 1.0
    factors: tuple[float, ...] | None = since_version_2(None)  # None: all are 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(f"scale of {self.name!r}", self.scale, -1e30, 1e30)
        require(self.inputs, f"The sum {self.name!r} needs at least one input.")
        if self.factors is not None:
            require(
                isinstance(self.factors, tuple) and len(self.factors) == len(self.inputs),
                f"factors of {self.name!r} must be a tuple with a number for each input.",
            )
            for factor in self.factors:
                check_number(f"factors of {self.name!r}", factor, -1e30, 1e30)


@dataclass(frozen=True, kw_only=True)
class Block(Node):
    """A node that normalises its one input, then applies weights to it."""

    input_width: int
    weights: str  # the prefix of its tensors' names; blocks with the same prefix share them
    norm: str
    norm_eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes("input_width")
        check_choice(f"norm of {self.name!r}", self.norm, ("rms", "layer"))
        check_number(f"norm_eps of {self.name!r}", self.norm_eps, 0, 1, above=True)
        require(len(self.inputs) == 1, f"{self.name!r} takes exactly one input.")
        require(isinstance(self.weights, str), f"weights of {self.name!r} must be a name.")

    def tensors(self) -> dict[str, Tensor]:
        tensors = self._vector("norm", self.input_width, "gain")
        if self.norm == "layer":
            tensors |= self._vector("norm_bias", self.input_width, "bias")
        return tensors

    def _vector(self, role: str, width: int, kind: TensorKind) -> dict[str, Tensor]:
        return {role: Tensor(f"{self.weights}.{role}", (width,), kind)}

    def _linear(
        self, role: str, outputs: int, inputs: int, *, bias: bool = False, experts: int = 0
    ) -> dict[str, Tensor]:
        name = f"{self.weights}.{role}"
        feed_forward = isinstance(self, FeedForward)
        matrix = {role: Tensor(name, (outputs, inputs), "matrix", experts, feed_forward)}
        return matrix | self._vector(f"{role}_bias", outputs, "bias") if bias else matrix


@dataclass(frozen=True, kw_only=True)
class Norm(Block):
    """A norm and nothing else, such as one after a block or on the residual stream."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.width == self.input_width,
            f"{self.name!r} is a norm, so its width must be its input's, {self.input_width}.",
        )


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """Causal grouped-query attention. RoPE turns dimension i with dimension i + rope_dims / 2."""

    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float
    rope_dims: int
    rope_scaling: tuple[float, ...] | None  # what each pair's frequency is divided by
    qk_norm: str | None  # an RMS norm of queries and keys: per "head", or over "all" heads
    qkv_bias: bool
    out_bias: bool
    window: int | None  # positions seen, the token's own included
    score_scale: float | None = since_version_2(None)  # of q · k. None: 1 / sqrt(head_dim)
    rope_gain: float = since_version_2(1.0)  # of RoPE's cosines and sines, as in YaRN
    max_context: int | None = since_version_2(None)  # past this, its RoPE would be another

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes("heads", "kv_heads", "head_dim")
        self._check_flags("qkv_bias", "out_bias")
        check_int(f"heads × head_dim of {self.name!r}", self.heads * self.head_dim, 1, MAX_WIDTH)
        check_int(f"rope_dims of {self.name!r}", self.rope_dims, 0, self.head_dim)
        check_number(f"rope_theta of {self.name!r}", self.rope_theta, 0, above=True)
        check_choice(f"qk_norm of {self.name!r}", self.qk_norm, (None, "head", "all"))
        self._check_scales("rope_gain")
        if self.score_scale is not None:
            self._check_scales("score_scale")
        for field in ("window", "max_context"):
            if getattr(self, field) is not None:
                check_int(f"{field} of {self.name!r}", getattr(self, field), 1, 1 << 40)
        if self.rope_scaling is not None:
            require(
                isinstance(self.rope_scaling, tuple)
                and len(self.rope_scaling) == self.rope_dims // 2,
                f"rope_scaling of {self.name!r} must be a tuple of {self.rope_dims // 2} numbers.",
            )
            for divisor in self.rope_scaling:
                check_number(f"rope_scaling of {self.name!r}", divisor, 0, above=True)
        require(
            self.heads % self.kv_heads == 0,
            f"{self.name!r} has {self.heads} heads, which {self.kv_heads} kv_heads cannot share "
            "evenly. Choose kv_heads that divides heads.",
        )
        require(
            self.rope_dims % 2 == 0,
            f"RoPE turns pairs, but {self.name!r} has {self.rope_dims} dimensions a head to turn. "
            "Choose an even head_dim.",
        )

    def tensors(self) -> dict[str, Tensor]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        tensors = super().tensors()
        for role, outputs in (("query", queries), ("key", keys), ("value", keys)):
            tensors |= self._linear(role, outputs, self.input_width, bias=self.qkv_bias)
        if self.qk_norm:
            for role, width in (("query_norm", queries), ("key_norm", keys)):
                span = self.head_dim if self.qk_norm == "head" else width
                tensors |= self._vector(role, span, "gain")
        return tensors | self._linear("out", self.width, queries, bias=self.out_bias)

    def fusions(self) -> dict[str, dict[str, int]]:
        """A round is one KV head, so its attention can start before the next head is computed."""
        size = self.head_dim
        return {"qkv": {"query": self.heads // self.kv_heads * size, "key": size, "value": size}}

    def rope_frequencies(self) -> NDArray[np.float64]:
        """Radians per position for each pair of dimensions."""
        pairs = np.arange(self.rope_dims // 2)
        frequencies = float(self.rope_theta) ** (-2.0 * pairs / max(self.rope_dims, 1))
        return frequencies / np.array(self.rope_scaling or 1.0)


@dataclass(frozen=True, kw_only=True)
class Scan(Block):
    """Mamba-1's selective scan. Its state has a fixed size, however long the context is.

    u, z    = expand x;   u = silu(causal convolution of u)
    r, B, C = select u;   Δ = softplus(step r + step_bias)
    state   = exp(-Δ * |rate|) * state + Δ * u * B            [state, inner]
    output  = out ((Σ C * state + skip * u) * silu(z))
    """

    inner: int
    state: int
    rank: int
    taps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes("inner", "state", "rank", "taps")
        require(self.inner % 32 == 0, f"inner of {self.name!r} must be a multiple of 32.")

    def tensors(self) -> dict[str, Tensor]:
        """The small tables are flat, as [tap, inner], [rank, inner] and [state, inner]."""
        inner = self.inner
        return (
            super().tensors()
            | self._linear("expand", 2 * inner, self.input_width)
            | self._vector("convolution", self.taps * inner, "taps")
            | self._vector("convolution_bias", inner, "bias")
            | self._linear("select", self.rank + 2 * self.state, inner)
            | self._vector("step", self.rank * inner, "taps")
            | self._vector("step_bias", inner, "steps")
            | self._vector("rate", self.state * inner, "rates")
            | self._vector("skip", inner, "gain")
            | self._linear("out", self.width, inner)
        )


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    """down(f(gate x) * up x), or down(f(up x)) if the activation has no gate."""

    hidden: int
    activation: str
    ternary: bool = False  # trained with weights of -1, 0 and 1 times a scale for each row

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flags("ternary")
        self._check_sizes("hidden")
        check_choice(f"activation of {self.name!r}", self.activation, ACTIVATIONS)

    @property
    def function(self) -> str:
        return ACTIVATIONS[self.activation][0]

    @property
    def gated(self) -> int:
        return ACTIVATIONS[self.activation][1]

    def fusions(self) -> dict[str, dict[str, int]]:
        """Whoever computes one round can finish one quant block of the down projection's input."""
        return {"gate_up": dict.fromkeys(("gate", "up") if self.gated else ("up",), GATE_ROWS)}

    def _projections(self, *, bias: bool = False, experts: int = 0) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for role in ("gate", "up") if self.gated else ("up",):
            tensors |= self._linear(role, self.hidden, self.input_width, bias=bias, experts=experts)
        return tensors | self._linear("down", self.width, self.hidden, bias=bias, experts=experts)


@dataclass(frozen=True, kw_only=True)
class Dense(FeedForward):
    bias: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flags("bias")

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self._projections(bias=self.bias)


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """The sum of p[e] * FeedForward_e(x) over the top_k of p = softmax(router x).

    Two nodes with the same weights can divide the chosen experts between them, so that some are
    added later than others. Each then runs `top_k` of them, and counts the other node's as
    `stronger` or `weaker`.
    """

    experts: int
    top_k: int
    renormalise: bool  # whether the chosen p are scaled to add up to 1
    stronger: int = since_version_2(0)  # chosen experts that rank above this node's
    weaker: int = since_version_2(0)  # and below them

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes("experts")
        self._check_flags("renormalise")
        check_int(f"top_k of {self.name!r}", self.top_k, 1, self.experts, "the number of experts")
        check_int(f"stronger of {self.name!r}", self.stronger, 0, self.experts - self.top_k)
        spare = self.experts - self.top_k - self.stronger
        check_int(f"weaker of {self.name!r}", self.weaker, 0, spare)

    @property
    def chosen(self) -> int:
        """How many experts the router chooses in all."""
        return self.stronger + self.top_k + self.weaker

    def tensors(self) -> dict[str, Tensor]:
        router = Tensor(f"{self.weights}.router", (self.experts, self.input_width), "router")
        return super().tensors() | {"router": router} | self._projections(experts=self.experts)


@dataclass(frozen=True, kw_only=True)
class Head(Block):
    """Its width is the vocabulary's size. A tied head names the embedding's table."""

    table: str
    logit_scale: float = since_version_2(1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scales("logit_scale")

    def tensors(self) -> dict[str, Tensor]:
        table = Tensor(self.table, (self.width, self.input_width), "matrix")
        return super().tensors() | {"table": table}


NODE_KINDS: dict[str, type[Node]] = {
    kind.__name__.lower(): kind
    for kind in (Embedding, Sum, Norm, Attention, Scan, Dense, Experts, Head)
}
