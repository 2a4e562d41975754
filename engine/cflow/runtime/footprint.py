"""An engine's footprint: the RAM that it will take, worked out from its plans without any weights.

The Engine sizes its expert cache with this, and `fit` reports the same sums.
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from cflow.model.graph import Graph
from cflow.plan.disk_tasks import resident_entries
from cflow.plan.plan import Arena, Plan
from cflow.plan.planner import make_plan
from cflow.runtime.disk.expert_cache import frame_bytes, frames_for, frames_in_use
from cflow.runtime.options import Options
from cflow.runtime.step_size import LONGEST_STEP_TOKENS, buffer_bytes, prompt_plan
from cflow.weights.layout import Layout

_PYTHON_BYTES = 163_000_000  # Python, NumPy, Numba and the compiled kernels
_TOKENIZER_BYTES = 350  # for each token of the vocabulary, with its merges. It varies by half
_LOOKAHEAD = 1  # in layers. Earlier guesses are wrong more often, and hold more of the cache


def program_bytes(vocab_size: int) -> int:
    """What a fresh process takes beside its engine: Python, the kernels and the tokenizer."""
    return _PYTHON_BYTES + _TOKENIZER_BYTES * vocab_size


def state_bytes(graph: Graph, options: Options) -> int:
    """The KV cache and the recurrent states, of all sequences."""
    one = sum(node.state_bytes(options.context, options.kv_bytes) for node in graph.nodes)
    return options.sequences * one


@dataclass(frozen=True)
class Footprint:
    """The RAM that an engine takes, which follows from its plan for decoding."""

    graph: Graph
    decoder: Plan
    prompt_room_bytes: float = math.inf  # within which a prompt's buffers have to stay

    @classmethod
    def of(cls, graph: Graph, layout: Layout, options: Options) -> Self:
        return cls(graph, make_plan(graph, layout, options))

    @property
    def options(self) -> Options:
        return self.decoder.options

    @property
    def weight_bytes(self) -> int:
        """The weights that stay in RAM."""
        layout = self.decoder.layout
        if self.options.storage == "ram":
            return layout.size_bytes
        if self.options.stream == "experts":
            return layout.size_bytes - layout.bank_bytes
        resident = resident_entries(self.graph, self.decoder, layout)
        return sum({entry.offset: entry.size_bytes for entry in resident}.values())

    @property
    def frames(self) -> int:
        """How many experts the cache holds."""
        return frames_for(self.decoder)

    @property
    def cache_bytes(self) -> int:
        return self.frames * frame_bytes(self.decoder.layout)

    @property
    def decoding_bytes(self) -> int:
        """The least with which the engine runs. Prompts and snapshots make do with what is left."""
        buffers = self.decoder.sizes[Arena.KV_CACHE] + buffer_bytes(self.decoder, self.frames)
        return self.weight_bytes + self.cache_bytes + buffers

    @cached_property
    def prefill(self) -> Plan:
        """The plan for prompts."""
        layout, room = self.decoder.layout, self.prompt_room_bytes
        return prompt_plan(self.graph, layout, self.options, self.frames, room)

    @property
    def prompt_bytes(self) -> int:
        return _prompt_bytes(self.prefill, self.frames)

    @property
    def snapshot_bytes(self) -> int:
        """A chat's copy of the states that cannot go back far, which snapshots.py explains."""
        options = self.options
        mixers = (node for node in self.graph.mixers if node.rewind_positions < math.inf)
        one = sum(node.state_bytes(options.context, options.kv_bytes) for node in mixers)
        return options.sequences * one

    @property
    def total_bytes(self) -> int:
        return self.decoding_bytes + self.prompt_bytes + self.snapshot_bytes

    def with_frames(self, frames: int) -> Self:
        """The same with another size of cache, which changes none of the plan's tasks."""
        size_bytes = frames * frame_bytes(self.decoder.layout)
        options = dataclasses.replace(self.options, expert_cache_bytes=size_bytes)
        return dataclasses.replace(self, decoder=dataclasses.replace(self.decoder, options=options))

    def left_of(self, room_bytes: float) -> float:
        """What is left of that room for a prompt's buffers, and for a larger cache."""
        return room_bytes - self.decoding_bytes - self.snapshot_bytes

    def within(self, room_bytes: float) -> Self:
        """The same, with the longest steps for prompts that the room allows."""
        return dataclasses.replace(self, prompt_room_bytes=self.left_of(room_bytes))


def on_disk(
    graph: Graph,
    layout: Layout,
    options: Options,
    room_bytes: float,
    *,
    choose_cache: bool,
    choose_lookahead: bool,
) -> Footprint:
    """The footprint with the experts on the disk. A cache that is ours to choose gets all the room
    that is left, and only then is lookahead chosen too.

    Guesses need frames of their own. So there is lookahead only if the cache holds them beside the
    experts of a prompt's longest step.
    """
    if not choose_cache or not layout.banks:
        return Footprint.of(graph, layout, options).within(room_bytes)
    if choose_lookahead:
        guessing = dataclasses.replace(options, lookahead=_LOOKAHEAD)
        filled = _filled(Footprint.of(graph, layout, guessing), room_bytes)
        is_longest = filled.prefill.tokens == LONGEST_STEP_TOKENS
        if is_longest and filled.frames >= frames_in_use(filled.prefill):
            return filled
    return _filled(Footprint.of(graph, layout, options), room_bytes)


def _filled(smallest: Footprint, room_bytes: float) -> Footprint:
    """The footprint with the largest cache that fits. Prompts come first, because a step reads each
    of its experts once, and so a step of half the length reads almost twice as much."""
    layout, prefill = smallest.decoder.layout, smallest.within(room_bytes).prefill
    experts = sum(len(bank.offsets) for bank in layout.banks.values())
    frames = smallest.frames
    # A cache that holds all the experts of a step makes that step's own buffers needless, which
    # leaves more RAM for the cache. So try each size at which that happens, and keep the most
    # frames that fit.
    for least in (frames, frames_in_use(smallest.decoder), frames_in_use(prefill)):
        left = smallest.with_frames(least).left_of(room_bytes) - _prompt_bytes(prefill, least)
        if left >= 0 and least <= experts:
            frames = max(frames, min(least + int(left // frame_bytes(layout)), experts))
    return smallest.with_frames(frames).within(room_bytes)


def _prompt_bytes(prefill: Plan, frames: int) -> int:
    """The buffers for prompts. A prompt that has to go one token at a time uses the decoder's."""
    return buffer_bytes(prefill, frames) if prefill.tokens > 1 else 0
