"""What all kinds of node have in common. Each kind has its home in a folder of `blocks/`.

    Node             plain data: a name, the names of its inputs, and the weights that it reads
      Block          normalises its first input, and then applies weights to it
        Sublayer     is a part of a layer, and its output is added to the residual stream
          Mixer      carries information from one token to the next, so it has a state

The rest of the project asks a node for what it declares here, and never for its kind's name.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from cflow.errors import require
from cflow.fields import Meta, Name, check_fields
from cflow.model.maths import Floats, Weights, rms_norm

if TYPE_CHECKING:
    from cflow.model.hyperparameters import Hyperparameters
    from cflow.weights.layout import Entry

MAX_WIDTH = 1 << 22  # beyond any real model, and it keeps every byte count well inside 64 bits
STEP_POSITIONS = 256  # the most of one sequence that a step takes. A state must have room for them
Size = Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
SizeOrZero = Annotated[int, Meta(ge=0, le=MAX_WIDTH)]
Scale = Annotated[float, Meta(gt=0, le=1e30)]
TensorKind = Literal["matrix", "router", "positions", "gain", "bias", "taps", "rates", "steps"]
# The DAG's rows, from the top
LANES = ("mixers", "stream", "dense", "experts", "late experts", "per layer")


@dataclass(frozen=True)
class Tensor:
    """A named weight. With `experts`, there are that many of this shape."""

    name: str
    shape: tuple[int, ...]  # [outputs, inputs] or [width]
    kind: TensorKind  # only a "matrix" is ever quantised
    experts: int = 0
    feed_forward: bool = False  # only these matrices are ever made ternary
    taps: int = 0  # of a convolution. We store it flat as [tap, channel], others as [channel, tap]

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
class Node(ABC):
    """A vertex of the graph."""

    name: Name
    inputs: tuple[str, ...]
    width: Size  # of the output
    layer: SizeOrZero

    kind: ClassVar[str]  # the name of its class in files and in results
    title: ClassVar[str]  # the same for people, and what it is for, as the workbench's sketch says
    purpose: ClassVar[str]
    knobs: ClassVar[tuple[str, ...]] = ()  # the spec's knobs that act on it
    delay_knob: ClassVar[str | None] = None  # the one of those that delays it
    is_routed: ClassVar[bool] = False  # whether a router chooses which weights a token reads
    is_junction: ClassVar[bool] = False  # whether it only joins values, which takes no time
    is_cap: ClassVar[bool] = False  # whether the DAG draws it as a part of a block that it follows
    file_stage: ClassVar[int] = 0  # a .vflow stores a group of layers in the order of this number

    def __post_init__(self) -> None:
        check_fields(self, repr(self.name))

    @classmethod
    @functools.cache
    def home(cls, file: Literal["tasks", "in_torch"]) -> ModuleType:
        """Another file of this kind's folder. These need Numba or torch, which are slow to import,
        so they are imported only now."""
        return import_module(f"..{file}", cls.__module__)

    @abstractmethod
    def forward(self, w: Weights, *inputs: Any) -> Floats:
        """The node's output at every position, in plain NumPy."""

    @property
    def initial(self) -> str:
        """Its letter in the DAG."""
        return self.title[0].upper()

    @property
    def input_widths(self) -> tuple[int, ...]:
        """How many values it takes from each input."""
        return (self.width,) * len(self.inputs)

    def tensors(self) -> dict[str, Tensor]:
        """The weights that this node reads, by role, in the order it reads them."""
        return {}

    def fusions(self) -> dict[str, dict[str, int]]:
        """The matrices that are stored as one: {their joint role: {role: its rows in a round}}."""
        return {}

    def groups(self) -> dict[str, TensorGroup]:
        """The tensors as they are stored, by role, in the order it reads them."""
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

    def weight_bytes(self, entries: Iterable[Entry]) -> int:
        """The bytes that one token reads of these stored tensors of the node."""
        return sum(entry.size_bytes for entry in entries)

    @property
    def paper_weights(self) -> int:
        """How many weights the paper's formulas count. They count only sublayers' matrices."""
        return 0

    @property
    def keeps_state(self) -> bool:
        """Whether it remembers earlier tokens, as every mixer does. If any other node does, its
        state must be able to go back to any position."""
        return False

    def state_bytes(self, context: int, value_bytes: int) -> int:
        """The size of one sequence's state, in an engine with room for `context` positions."""
        return 0

    def state_read_bytes(self, position: int, value_bytes: int) -> int:
        """What the token at `position` reads of a mixer's state. A value in a KV cache takes
        `value_bytes`."""
        return 0

    @property
    def lender(self) -> str | None:
        """The earlier mixer whose state this node reads, if it keeps none of its own."""
        return None

    def can_borrow(self, lender: Node) -> bool:
        """Whether that node's state has the form that this one reads."""
        return False

    def lend(self, w: Weights, x: Floats) -> Any:
        """Its state for the input x, in plain NumPy. A borrower takes this as a second input."""
        raise NotImplementedError

    @property
    def position_limit(self) -> int | None:
        """The most positions that the node can run, if it has such a limit."""
        return None

    @property
    def reach(self) -> float:
        """How many distances or positions it tells apart. Training has to show it all of them."""
        return 0

    @property
    def lane(self) -> str:
        """The row of the DAG in which the node is drawn: one of LANES."""
        return "stream"

    def summary(self) -> str:
        """The node's matrices, and whatever else sets it apart, for the DAG's caption."""
        matrices = {role: t.shape for role, t in self.tensors().items() if t.kind == "matrix"}
        return ", ".join(f"{role} {rows}×{columns}" for role, (rows, columns) in matrices.items())

    def statement(self, inputs: str) -> str:
        """The line of a wiring that makes this node, given the Python for its `inputs`."""
        inferred = "inputs", "layer", "width" if self.is_junction else "input_width"
        options = [
            f"{name}={value!r}" for name, value in vars(self).items() if name not in inferred
        ]
        call = f"block({self.kind!r}, " if isinstance(self, Sublayer) else f"{self.kind}("
        return f"net.{call}{inputs}, {', '.join(options)})"


@dataclass(frozen=True, kw_only=True)
class Block(Node):
    """A node that normalises its input, then applies weights to it. A kind that has further
    inputs takes those as they are."""

    input_width: Size
    weights: str  # the prefix of its tensors' names; blocks with the same prefix share them
    norm: Literal["rms", "layer", "none"]
    norm_eps: Annotated[float, Meta(gt=0, le=1)]

    # The stored matrix that reads the normalised input, and so decides how that is quantised.
    first_matrix: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        count = len(self.input_widths)
        inputs = "one input" if count == 1 else f"{count} inputs"
        require(len(self.inputs) == count, f"{self.name!r} takes exactly {inputs}.")

    @property
    def input_widths(self) -> tuple[int, ...]:
        return (self.input_width,)

    @classmethod
    def defaults(cls, spec: Hyperparameters, layer: int, given: dict[str, Any]) -> dict[str, Any]:
        """The values of fields that a wiring leaves out. Any other field that has the name of one
        of the spec's, such as `window`, takes the spec's value."""
        return {}

    def forward(self, w: Weights, *inputs: Any) -> Floats:
        return self.apply(w, self.normalise(w, inputs[0]), *inputs[1:])

    def normalise(self, w: Weights, x: Floats) -> Floats:
        """A layer norm is an RMS norm that first takes off the mean, and then adds a bias."""
        if self.norm == "none":
            return x
        if self.norm == "rms":
            return rms_norm(x, w["norm"], self.norm_eps)
        centred = x - x.mean(axis=1, keepdims=True)
        return rms_norm(centred, w["norm"], self.norm_eps) + w["norm_bias"]

    @abstractmethod
    def apply(self, w: Weights, x: Floats) -> Floats:
        """The block's output for an input that is already normalised."""

    @property
    def input_scale(self) -> float:
        """A factor that the engine folds into the norm."""
        return 1.0

    @property
    def norm_width(self) -> int:
        """How many neighbouring values are normalised together. They are usually all of them."""
        return self.input_width

    def tensors(self) -> dict[str, Tensor]:
        tensors = {} if self.norm == "none" else self._vector("norm", self.norm_width, "gain")
        if self.norm == "layer":
            tensors |= self._vector("norm_bias", self.input_width, "bias")
        return tensors

    def _vector(self, role: str, width: int, kind: TensorKind) -> dict[str, Tensor]:
        return {role: Tensor(f"{self.weights}.{role}", (width,), kind)}

    def _convolution(self, role: str, channels: int, taps: int) -> dict[str, Tensor]:
        return {role: Tensor(f"{self.weights}.{role}", (taps * channels,), "taps", taps=taps)}

    def _linear(
        self, role: str, outputs: int, inputs: int, *, bias: bool = False
    ) -> dict[str, Tensor]:
        matrix = {role: self._matrix(role, (outputs, inputs))}
        return matrix | self._vector(f"{role}_bias", outputs, "bias") if bias else matrix

    def _matrix(self, role: str, shape: tuple[int, int]) -> Tensor:
        return Tensor(f"{self.weights}.{role}", shape, "matrix")

    def _router(self, role: str, outputs: int) -> dict[str, Tensor]:
        """A small matrix over the block's input that is never quantised."""
        return {role: Tensor(f"{self.weights}.{role}", (outputs, self.input_width), "router")}


@dataclass(frozen=True, kw_only=True)
class Sublayer(Block):
    """One of the blocks that make up a layer. `skip_layers` leaves these out, `stream="all"` reads
    their matrices from the disk, and the retrofit fits their first and last matrices."""

    first_matrix: ClassVar[str]
    last_matrix: ClassVar[str] = "out"

    @property
    def paper_weights(self) -> int:
        tensors = self.tensors().values()
        return sum(math.prod(tensor.shape) for tensor in tensors if tensor.kind == "matrix")

    def readers(self) -> list[Tensor]:
        """The matrices that read the normalised input."""
        return list(self.groups()[self.first_matrix].parts)


@dataclass(frozen=True, kw_only=True)
class Mixer(Sublayer):
    """A sublayer that mixes earlier tokens into this one. What it remembers of them is its state,
    of which the engine keeps one for each sequence.

    Nobody clears a state, and it may hold another sequence's values. So a mixer's kernel must read
    only what it wrote at earlier positions, and at position 0 nothing.
    """

    abbreviation: ClassVar[str]  # of its title, for a row of the DAG that it shares
    is_recurrent: ClassVar[bool] = True  # whether its state has a fixed size, unlike a KV cache

    @property
    def state_title(self) -> str:
        return "state" if self.is_recurrent else "KV cache"

    @property
    def keeps_state(self) -> bool:
        return True

    @abstractmethod
    def state_bytes(self, context: int, value_bytes: int) -> int: ...

    @abstractmethod
    def state_read_bytes(self, position: int, value_bytes: int) -> int: ...

    @property
    @abstractmethod
    def rewind_positions(self) -> float:
        """How many positions the state can go back, after `truncate` or a wrong guess. To go
        further, the engine computes again from a snapshot, or else from position 0."""

    def can_rewind(self, written: int, position: int) -> bool:
        """Whether a state that has taken in `written` positions can go back to `position`."""
        return written - position <= self.rewind_positions

    @property
    def lane(self) -> str:
        return "mixers"
