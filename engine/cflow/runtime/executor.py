"""Runs steps: it holds the weights, the KV cache, the programs and the threads."""

from collections.abc import Iterator, Sequence

import numpy as np

from cflow.errors import require
from cflow.formats.container import spill
from cflow.host.limits import require_memory
from cflow.host.memory import allocate
from cflow.quants.formats import QUANTS, Floats
from cflow.runtime.crew import Crew
from cflow.runtime.options import Options
from cflow.runtime.planner import make_plan
from cflow.runtime.program import Program
from cflow.simd.jit import callback
from cflow.tasks.emitter import inner_kernels
from cflow.tasks.plan import Arena, Plan
from cflow.weights.model import Model
from cflow.weights.sources import Progress

Rows = Sequence[tuple[int, int, int]]  # (token, position, sequence)
PROMPT_ROWS = 64


class Executor:
    """It trusts its caller: an id or a position out of range would crash the process."""

    def __init__(self, model: Model, options: Options, progress: Progress | None = None) -> None:
        self.graph, self.options = model.spec.graph, options
        on_disk = options.storage != "ram"
        require(
            not on_disk or options.stream == "all" or model.spec.graph.has("experts"),
            f"{model.spec.name} has no experts to leave on disk. Add stream='all' to stream its "
            "other weights, or use storage='ram'.",
        )
        if on_disk:
            self.packed = spill(model, options.tile, progress)
        else:
            self.packed = model.weights.packed(self.graph, options.tile, progress)
        self.packed.check()
        plan = make_plan(self.graph, self.packed.layout, options)
        self._require_memory(plan)
        self._compile()
        self.kv_cache = allocate(plan.sizes[Arena.KV_CACHE], huge_pages=True)
        self._crew = Crew(options, self.packed)
        self.workers, self.reader = self._crew.workers, self._crew.reader
        try:
            self.decoder = self.bind(plan)
        except BaseException:
            self.close()
            raise
        self._programs = {(1, 1): self.decoder}

    @property
    def step_seconds(self) -> float:
        return self._crew.step_seconds

    def decode(self, token: int, position: int, slot: int = 0) -> Floats:
        """One token's logits. They are valid until the next step."""
        self.decoder.steps[0][:5] = 1, 0, token, position, slot
        self._crew.step(self.decoder)
        return self.decoder.logits[0][0]

    def forward(self, rows: Rows, first_output: int = 0) -> Iterator[Floats]:
        """Logits for rows[first_output:], a block of rows at a time, valid until the next block."""
        # From disk, rows go one by one: more would choose more experts than the buffers hold.
        size = 1 if self.reader or len(rows) == 1 else PROMPT_ROWS
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            yield from self.run(self._program(size, 1), [chunk], max(first_output - start, 0))

    def forward_batch(self, rows: Rows) -> Floats:
        """Logits for one row of each of several sequences."""
        if self.reader or len(rows) == 1:
            return np.concatenate([block.copy() for block in self.forward(rows)])
        # Decoupled workers need two groups in flight: one in attention, the other in its weights.
        ports = 2 if self.options.schedule == "decoupled" and self.options.threads > 1 else 1
        size = -(-self.options.sequences // ports)
        used = -(-len(rows) // ports)
        groups = [rows[port * used : (port + 1) * used] for port in range(ports)]
        return np.concatenate(self.run(self._program(size, ports), groups, 0))

    def require_open(self) -> None:
        self._crew.require_open()

    def chosen_experts(self) -> dict[str, list[int]]:
        """What each router chose in the latest `decode`."""
        tables = self.decoder.plan.ports[0].chosen
        return {n: self.decoder.view(ref, k, np.int64).tolist() for n, (ref, k) in tables.items()}

    def close(self) -> None:
        self._crew.close()

    def run(self, program: Program, groups: Sequence[Rows], first_output: int) -> list[Floats]:
        for step, rows in zip(program.steps, groups, strict=True):
            step[:2] = len(rows), min(first_output, len(rows))
            step[2 : 2 + 3 * len(rows)] = np.reshape(rows, -1)
        self._crew.step(program)
        ports = zip(program.logits, groups, strict=True)
        return [
            logits[first_output : len(rows)] for logits, rows in ports if first_output < len(rows)
        ]

    def _program(self, rows: int, ports: int) -> Program:
        if (rows, ports) not in self._programs:
            plan = make_plan(self.graph, self.packed.layout, self.options, rows, ports)
            require_memory(plan.sizes[Arena.STATE], "Reading a prompt", "Choose a smaller model.")
            self._programs[rows, ports] = self.bind(plan)
        return self._programs[rows, ports]

    def bind(self, plan: Plan) -> Program:
        program = Program(
            plan, self.packed.data, self.kv_cache, self.reader.pipe if self.reader else -1
        )
        if self.reader:
            self.reader.program = program
        return program

    def _compile(self) -> None:
        """Both layouts now, so that no later change of tile has to wait for the compiler."""
        for quant in {e.quant for e in self.packed.layout.entries.values() if e.fused.is_matrix}:
            stored = QUANTS[quant]
            has_both = stored.activations(self.options.activations) in stored.row_major
            for row_major in (False, True) if has_both else (False,):
                for kernel in filter(None, inner_kernels(quant, self.options, row_major)):
                    callback(kernel)

    def _require_memory(self, plan: Plan) -> None:
        needed = sum(plan.sizes.values())
        require_memory(
            needed,
            f"A context of {self.options.context:,} positions, with the engine's buffers,",
            "Choose a smaller context.",
        )
        if self.packed.backing and self.options.stream == "experts":  # mapped, and not yet read
            on_disk = self.packed.layout.bank_bytes if self.options.storage != "ram" else 0
            needed += len(self.packed.data) - on_disk
            require_memory(needed, "This model", "Use storage='disk', and if need be stream='all'.")
