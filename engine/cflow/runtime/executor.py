"""The executor, which holds the weights, the KV cache, the programs and the threads."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cflow.errors import CflowError, require, warn
from cflow.host.limits import room_bytes, room_within
from cflow.host.memory import allocate
from cflow.host.promises import give_back, promise, promised_bytes, require_room, resident_bytes
from cflow.host.units import size_text
from cflow.kernels.groups import GROUP
from cflow.plan.plan import Arena, Plan
from cflow.plan.planner import make_plan
from cflow.quants.formats import Floats
from cflow.runtime.crew import Crew
from cflow.runtime.disk.disk_weights import DiskWeights
from cflow.runtime.disk.expert_cache import frame_bytes, frames_for
from cflow.runtime.options import Options
from cflow.runtime.precompile import compiling
from cflow.runtime.program import Program, StepTokens
from cflow.runtime.step_size import buffer_bytes, prompt_plan
from cflow.weights.model import Model
from cflow.weights.sources import Progress

_WATCHED_TOKENS = 32


class NotFiniteError(CflowError):
    """The error of a step that ran to its end, but in which a number left the range of its type."""


class NoRoomError(CflowError):
    """The error of a step whose buffers do not fit in the memory. A shorter step's may."""


def _all_finite(logits: Floats) -> bool:
    """Whether none is infinite or NaN. For one token's, the extremes tell sooner than a test of
    each, since a NaN counts as the largest."""
    if logits.ndim > 1:
        return bool(np.isfinite(logits).all())
    return math.isfinite(logits.item(logits.argmax()) + logits.item(logits.argmin()))


class Executor:
    """The runner of steps, which makes a program for each size of step when it is first needed.

    It trusts its caller: an id or a position out of range would crash the process.

    A draft model's executor is given the `crew` of the model that it serves. The two take turns on
    the same threads, so they never compete for the cores.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        progress: Progress | None = None,
        crew: Crew | None = None,
    ) -> None:
        self.graph, self.options, self._name = model.spec.graph, options, model.spec.name
        self.graph.check_context(options.context)
        on_disk = options.storage != "ram"
        require(
            not on_disk or options.stream == "all" or model.spec.graph.has_experts,
            f"{model.spec.name} has no experts to leave on disk. Add stream='all' to stream its "
            "other weights, or use storage='ram'.",
        )
        plan = make_plan(self.graph, model.layout(options.tile), options)
        with compiling(self.graph, plan):
            self._disk = DiskWeights(model, plan, progress) if on_disk else None
            if self._disk:
                self.packed = self._disk.resident
            else:
                self.packed = model.weights.packed(self.graph, options.tile, progress)
            if self.packed.layout != plan.layout:  # a file may hold the weights in another order
                plan = make_plan(self.graph, self.packed.layout, options)
            self._frames = frames_for(plan)
            if 0 < options.expert_cache_bytes < (one := frame_bytes(self.packed.layout)):
                warn(
                    f"expert_cache_bytes={options.expert_cache_bytes:,} is too small for one "
                    f"expert, which takes {size_text(one)}.",
                    stacklevel=3,
                )
            self._require_memory(plan)
        # The first token writes to every head's part of the KV cache. With huge pages it would wait
        # for all of that memory to be zeroed, and attention gains nothing measurable from them.
        self.kv_cache = allocate(plan.sizes[Arena.KV_CACHE])
        self.crew = crew or Crew(options, self._disk, self._frames)
        self.workers, self.reader = self.crew.workers, self.crew.reader if on_disk else None
        try:
            self.decoder = self.bind(plan)
            if self._disk and self._disk.copier:
                self._disk.copier.start()
            if options.disk_gb_per_second:  # an emulated disk is there to be timed
                self.finish_copy(progress)
        except BaseException:
            if not crew:
                self.close()
            raise
        self._programs = {(1, 1, False): self.decoder}
        self._prompt_program: Program | None = None
        self._too_large: set[int] = set()  # small sizes of step for whose buffers there was no room
        promise(self)

    def decode(self, token: int, position: int, slot: int = 0) -> Floats:
        """One token's logits. They are valid until the next step."""
        self.crew.step(self.decoder, [[(token, position, slot)]], first_output=0)
        if self.decoder.steps[0].overflowed:
            raise self._overflow_error()
        return self.decoder.logits[0][0]

    def forward(self, tokens: StepTokens, first_output: int = 0) -> Iterator[Floats]:
        """Logits for tokens[first_output:], a step's at a time, each valid until the next step."""
        program = self._exactly_for(len(tokens)) or self.for_prompts()
        size = program.plan.tokens
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            yield from self.run(program, [chunk], max(first_output - start, 0))

    def forward_batch(self, tokens: StepTokens) -> Floats:
        """Logits for one token of each of several sequences."""
        ports = self.options.batch_ports
        size = -(-self.options.sequences // ports)
        used = -(-len(tokens) // ports)
        groups = [tokens[port * used : (port + 1) * used] for port in range(ports)]
        program = self._exactly_for(len(tokens)) or self._program(size, ports)
        return np.concatenate(self.run(program, groups, 0))

    def watch(self, ids: Sequence[int]) -> Iterator[tuple[Program, range]]:
        """Read `ids` from position 0 with a plan that overwrites no value. After each step, give
        the program, whose buffers can be looked at, and the positions that they hold."""
        program = self._for_watching(_WATCHED_TOKENS)
        size = program.plan.tokens
        for start in range(0, len(ids), size):
            positions = range(start, min(start + size, len(ids)))
            (logits,) = self.run(program, [[(ids[at], at, 0) for at in positions]], 0)
            self.finite(logits)
            yield program, positions

    def _for_watching(self, tokens: int) -> Program:
        """A program that keeps every value. From the disk, more tokens need more experts in RAM at
        once, so there its step is halved until it fits."""
        try:
            return self._program(tokens, keep_all=True)
        except NoRoomError:
            if not self.reader or tokens == 1:
                raise
        return self._for_watching(tokens // 2)

    def _exactly_for(self, tokens: int) -> Program | None:
        """A program for just so many tokens. It only saves time, so it may be done without."""
        is_small = 1 < tokens <= GROUP and self.options.has_exact_steps
        if not (tokens == 1 or is_small) or tokens in self._too_large:
            return None
        try:
            return self._program(tokens)
        except NoRoomError:
            self._too_large.add(tokens)
            return None

    def for_prompts(self) -> Program:
        """The program with the longest steps for which there is room."""
        if self._prompt_program is None:
            room = self.room_bytes()
            plan = prompt_plan(self.graph, self.packed.layout, self.options, self._frames, room)
            self._prompt_program = self.decoder if plan.tokens == 1 else self.bind(plan)
        return self._prompt_program

    def room_bytes(self) -> int:
        """The RAM that is free and within the budget, and that no engine has yet to fill."""
        budget = self.options.ram_bytes
        return (room_within(budget) if budget else room_bytes()) - promised_bytes()

    def untouched_bytes(self) -> int:
        """What its KV cache, its expert cache and its buffers have yet to take of the RAM."""
        if self.crew.closed:
            return 0
        untouched = len(self.kv_cache) - resident_bytes(self.kv_cache)
        for program in {*self._programs.values(), self._prompt_program or self.decoder}:
            untouched += max(buffer_bytes(program.plan, self._frames) - program.resident_bytes(), 0)
        return untouched + (self.reader.queue.empty_bytes if self.reader else 0)

    def finish_copy(self, progress: Progress | None = None) -> None:
        """Wait for the converted copy of the experts, if one is being made. Until it is done, a
        timing would be that of the conversion."""
        if self._disk and self._disk.copier:
            self._disk.copier.finish(progress)

    def chosen_experts(self) -> dict[str, list[int]]:
        """What each router chose in the latest `decode`."""
        tables = self.decoder.plan.ports[0].chosen
        return {n: self.decoder.view(ref, k, np.int64).tolist() for n, (ref, k) in tables.items()}

    def close(self) -> None:
        self.crew.close()
        if self._disk:  # a name may still refer to this engine when the next one sizes its cache
            give_back(self._disk.resident.data)

    def run(
        self, program: Program, groups: Sequence[StepTokens], first_output: int
    ) -> list[Floats]:
        """One step, with a group of tokens for each port. Returns the logits of each group's
        tokens from index `first_output` on, if it has any."""
        self.crew.step(program, groups, first_output)
        if any(step.overflowed for step in program.steps):
            raise self._overflow_error()
        ports = zip(program.logits, groups, strict=True)
        return [
            logits[first_output : len(tokens)]
            for logits, tokens in ports
            if first_output < len(tokens)
        ]

    def _overflow_error(self) -> NotFiniteError:
        return NotFiniteError(
            f"A key or a value of {self._name} is larger than 65,504, the most that a 16-bit KV "
            "cache can hold. Use kv_cache='int8', whose scales have the range of float32, or "
            "weights that are not quantised, with kv_cache='float'."
        )

    def finite(self, logits: Floats) -> Floats:
        """The same logits, once checked. Steps that are only timed do without this."""
        if not _all_finite(logits):
            raise NotFiniteError(
                f"The logits of {self._name} are NaN or infinite: its weights are damaged, or so "
                "large that float32 overflows. Download or convert the model again."
            )
        return logits

    def _program(self, tokens: int, ports: int = 1, *, keep_all: bool = False) -> Program:
        """The program for such a step, which is made when it is first needed, if there is room."""
        key = tokens, ports, keep_all
        if key not in self._programs:
            layout = self.packed.layout
            plan = make_plan(self.graph, layout, self.options, tokens, ports, keep_all=keep_all)
            size_bytes, room = buffer_bytes(plan, self._frames), self.room_bytes()
            if size_bytes > room:
                remedy = "Choose a smaller model or fewer sequences, or close other engines."
                if self.options.ram_bytes:
                    remedy += " Or raise ram_bytes, or give a smaller expert_cache_bytes."
                raise NoRoomError(
                    f"A step of {tokens * ports} tokens needs {size_text(size_bytes)} of memory, "
                    f"and only {size_text(max(room, 0))} is left. {remedy}"
                )
            self._programs[key] = self.bind(plan)
        return self._programs[key]

    def bind(self, plan: Plan) -> Program:
        return Program(
            plan, self.packed.data, self.kv_cache, self.reader.pipe if self.reader else -1
        )

    def _require_memory(self, plan: Plan) -> None:
        needed = sum(plan.sizes.values())
        require_room(
            needed,
            f"A context of {self.options.context:,} positions, with the engine's buffers,",
            "Choose a smaller context.",
        )
        if self._frames:
            needed += self._frames * frame_bytes(self.packed.layout)
            require_room(needed, "With its cache, this model", "Lower expert_cache_bytes.")
