"""Running one node of a graph on the whole calibration text. Values are [token, width]."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cflow.blocks.dense.node import GATED_TWICE, Dense
from cflow.blocks.embedding.node import Embedding
from cflow.blocks.head.node import Head
from cflow.model.graph import Graph
from cflow.model.hyperparameters import Hyperparameters, settings_of
from cflow.model.nodes import Block, Tensor
from cflow.model.spec import ModelSpec, StoredGraph
from cflow.quants.formats import QUANTS, Blocks, Floats
from cflow.runtime.engine import Engine
from cflow.runtime.planner import make_plan
from cflow.runtime.step_size import PROMPT_TOKENS
from cflow.weights.model import Model
from cflow.weights.sources import Source, row_chunks

_INPUTS, _UNUSED_HEAD = "<inputs>", "<unused head>"  # names that no model's weights have
_CHUNK_TOKENS = 512  # whose hidden values stay in cache between NumPy's passes over them


def embed(node: Embedding, source: Source, windows: Sequence[Sequence[int]]) -> Floats:
    tensors, ids = node.tensors(), np.concatenate(windows)
    x = np.empty((len(ids), node.width), np.float32)
    for rows in row_chunks(tensors["table"]):  # the whole table would be large
        part = source.read(tensors["table"], None, rows)
        floats = part.floats(node.width) if isinstance(part, Blocks) else part
        inside = (rows.start <= ids) & (ids < rows.stop)
        x[inside] = floats[ids[inside] - rows.start]
    if node.positions:
        x += source.floats(tensors["positions"])[_positions(list(map(len, windows)))]
    return np.float32(node.scale) * x


def run_in_engine(node: Block, source: Source, x: Floats, lengths: Sequence[int]) -> Floats:
    """The block's output, for windows of these lengths that each start an empty context.

    The engine runs a model of this one block. Its embedding table is x, so "token" n stands for
    row n. Any kind of block works that way, and only its own weights are tiled.
    """
    model = Model(_spec_around(node, len(x)), _WithInputs(source, x))
    y = np.empty((len(x), node.width), np.float32)
    positions = _positions(lengths)
    with Engine(model, context=max(lengths)) as engine, engine.take_over() as executor:
        plan = make_plan(executor.graph, executor.packed.layout, executor.options, PROMPT_TOKENS)
        program, port = executor.bind(plan), plan.ports[0]
        outputs = program.matrix(*port.values[node.name], node.width)
        for end, length in zip(np.cumsum(lengths), lengths, strict=True):
            for start in range(end - length, end, PROMPT_TOKENS):
                rows = range(start, min(start + PROMPT_TOKENS, end))
                tokens = [(row, positions[row], 0) for row in rows]
                executor.run(program, [tokens], first_output=len(rows))  # so no logits are made
                y[rows.start : rows.stop] = outputs[: len(rows)]
    return y


def normalise(node: Block, source: Source, x: Floats) -> Floats:
    """What the block's first matrices read."""
    tensors = node.tensors()
    if node.norm == "layer":
        x = x - x.mean(axis=1, keepdims=True)
    y = x / np.sqrt(np.vecdot(x, x)[:, None] / x.shape[1] + node.norm_eps)
    y *= source.floats(tensors["norm"])
    return y + source.floats(tensors["norm_bias"]) if node.norm == "layer" else y


def hidden_values(node: Dense, source: Source, x: Floats) -> Floats:
    """What the down projection reads. The engine has these only as 8-bit codes."""
    weights = {role: source.floats(t) for role, t in node.tensors().items() if role != "down"}
    hidden = np.empty((len(x), node.hidden), np.float32)
    for start in range(0, len(x), _CHUNK_TOKENS):
        rows = slice(start, start + _CHUNK_TOKENS)
        normalised = normalise(node, source, x[rows])
        up = normalised @ weights["up"].T + weights.get("up_bias", 0)
        if node.gated:
            gate = normalised @ weights["gate"].T + weights.get("gate_bias", 0)
            up = _activate(node.function, up) if node.gated == GATED_TWICE else up
            hidden[rows] = _activate(node.function, gate) * up
        else:
            hidden[rows] = _activate(node.function, up)
    return hidden


def project_down(node: Dense, source: Source, hidden: Floats) -> Floats:
    tensors = node.tensors()
    y = hidden @ source.floats(tensors["down"]).T
    return y + source.floats(tensors["down_bias"]) if node.bias else y


def _activate(function: str, x: Floats) -> Floats:
    """SiLU is x sigmoid(x), and sigmoid(x) = (1 + tanh(x / 2)) / 2. NumPy has no erf, so GELU
    takes its tanh form, which is within 0.0005 of the exact one."""
    if function == "relu":
        return np.maximum(x, 0)
    inner = {"silu": _half, "gelu": _gelu_cubic, "gelu_tanh": _gelu_cubic}[function](x)
    y: Floats = _half(x) * (np.tanh(inner) + np.float32(1))
    return y


def _half(x: Floats) -> Floats:
    return np.float32(0.5) * x


def _gelu_cubic(x: Floats) -> Floats:
    return (np.float32(np.sqrt(2 / np.pi)) * (x + np.float32(0.044715) * x * x * x)).astype(
        np.float32, copy=False
    )


def _positions(lengths: Sequence[int]) -> np.ndarray:
    return np.concatenate([np.arange(length) for length in lengths])


def _spec_around(node: Block, tokens: int) -> ModelSpec:
    """A graph has to end in a head. This one never runs."""
    width = node.input_width
    first = Embedding(
        name=_INPUTS, inputs=(), width=width, layer=0, vocab_size=tokens, table=_INPUTS
    )
    last = Head(
        name=_UNUSED_HEAD,
        inputs=(node.name,),
        width=tokens,
        layer=0,
        input_width=node.width,
        weights=_UNUSED_HEAD,
        norm="rms",
        norm_eps=1e-5,
        table=_INPUTS if node.width == width else _UNUSED_HEAD,
    )
    graph = Graph.of([first, dataclasses.replace(node, inputs=(_INPUTS,), layer=0), last])
    shape = Hyperparameters(width=width, layers=1, vocab_size=tokens, heads=1, dense_width=0)
    return ModelSpec(**settings_of(shape), wiring=StoredGraph(graph, settings_of(shape)))


@dataclass
class _WithInputs(Source):
    """The block's weights and its inputs. Float matrices run as Q8_0, which is much faster."""

    source: Source
    x: Floats

    def quant_of(self, tensor: Tensor) -> str:
        if tensor.name.startswith((_INPUTS, _UNUSED_HEAD)):
            return "f32"
        stored = self.source.quant_of(tensor)
        return "q8_0" if QUANTS[stored].is_float32 else stored

    def read(self, tensor: Tensor, expert: int | None, rows: slice) -> Floats | Blocks:
        if tensor.name == _INPUTS:
            return self.x[rows]
        if tensor.name.startswith(_UNUSED_HEAD):
            return np.broadcast_to(np.float32(0), tensor.shape)[rows]
        return self.source.read(tensor, expert, rows)
