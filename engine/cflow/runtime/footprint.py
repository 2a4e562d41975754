"""An engine's footprint: the RAM that it will take, worked out from its plans without any weights.

The Engine sizes its expert cache with this, and `fit` reports the same sums.
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from cflow.host.memory import HUGE_PAGE_BYTES, round_up
from cflow.host.open_file import SMALL_FILE_BYTES
from cflow.model.graph import Graph
from cflow.plan.disk_tasks import resident_entries
from cflow.plan.plan import Arena, Plan
from cflow.plan.planner import make_plan
from cflow.runtime.disk.expert_cache import frame_bytes, frames_for, frames_in_use
from cflow.runtime.disk.pieces import PIECE_READERS
from cflow.runtime.options import Options
from cflow.runtime.step_size import LONGEST_STEP_TOKENS, buffer_bytes, prompt_plan
from cflow.weights.layout import Entry, Layout
from cflow.weights.model import Model
from cflow.weights.packing import Tiled, working_bytes
from cflow.weights.sources import Source
from cflow.weights.tiles import ROW_MAJOR

_PYTHON_BYTES = 163_000_000  # Python, NumPy, Numba and the compiled kernels
_TOKENIZER_BYTES = 350  # for each token of the vocabulary, with its merges. It varies by half
_LOOKAHEAD = 1  # in layers. Earlier guesses are wrong more often, and hold more of the cache
_STAGING_BYTES = 1_600_000  # the most that a reader thread holds of a file's rows
_ROUNDING_BYTES = 8_000_000  # of floats, in a thread that converts an expert


def program_bytes(vocab_size: int) -> int:
    """What a fresh process takes beside its engine: Python, the kernels and the tokenizer."""
    return _PYTHON_BYTES + _TOKENIZER_BYTES * vocab_size


def state_bytes(graph: Graph, options: Options) -> int:
    """The KV cache and the recurrent states, of all sequences."""
    one = sum(node.state_bytes(options.context, options.kv_bytes) for node in graph.nodes)
    return options.sequences * one


def snapshot_states(graph: Graph, options: Options) -> dict[str, int]:
    """The bytes of each state that a sequence's snapshot copies, by its mixer's name. A KV cache
    that keeps every position is left out, because it still holds all that came before."""
    mixers = (node for node in graph.mixers if node.rewind_positions < math.inf)
    return {node.name: node.state_bytes(options.context, options.kv_bytes) for node in mixers}


@dataclass(frozen=True)
class Footprint:
    """The RAM that an engine takes, which follows from its plan for decoding."""

    model: Model
    decoder: Plan
    reader_bytes: int = 0  # what the threads that fetch weights from the disk hold
    prompt_room_bytes: float = math.inf  # within which a prompt's buffers have to stay

    @classmethod
    def of(cls, model: Model, layout: Layout, options: Options) -> Self:
        readers = 0 if options.storage == "ram" else _reader_bytes(model.weights.source, layout)
        return cls(model, make_plan(model.spec.graph, layout, options), readers)

    @property
    def graph(self) -> Graph:
        return self.model.spec.graph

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
        return sum({entry.offset: entry.size_bytes for entry in self._resident}.values())

    @property
    def loading_bytes(self) -> int:
        """The peak while those weights are tiled, before the caches and the buffers exist."""
        resident, source = self.decoder.layout.only(self._resident), self.model.weights.source
        moved = {entry.fused.name for entry in self._resident if _is_moved(source, resident, entry)}
        return self.weight_bytes + working_bytes(resident, moved)

    @cached_property
    def _resident(self) -> list[Entry]:
        layout = self.decoder.layout
        if self.options.storage == "ram":
            return list(layout.entries.values())
        return resident_entries(self.graph, self.decoder, layout)

    @property
    def frames(self) -> int:
        """How many experts the cache holds."""
        return frames_for(self.decoder)

    @property
    def cache_bytes(self) -> int:
        return self.frames * frame_bytes(self.decoder.layout)

    @property
    def decoding_bytes(self) -> int:
        """What a token needs. Prompts and snapshots make do with what is left."""
        buffers = self.decoder.sizes[Arena.KV_CACHE] + buffer_bytes(self.decoder, self.frames)
        return self.weight_bytes + self.cache_bytes + self.reader_bytes + buffers

    @property
    def least_bytes(self) -> int:
        """The least with which the engine starts and runs."""
        return max(self.loading_bytes, self.decoding_bytes)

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
        return self.options.sequences * sum(snapshot_states(self.graph, self.options).values())

    @property
    def total_bytes(self) -> int:
        """The peak, from loading to a chat."""
        chatting = self.decoding_bytes + self.prompt_bytes + self.snapshot_bytes
        return max(self.loading_bytes, chatting)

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
    model: Model,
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
        return Footprint.of(model, layout, options).within(room_bytes)
    if choose_lookahead:
        guessing = dataclasses.replace(options, lookahead=_LOOKAHEAD)
        filled = _filled(Footprint.of(model, layout, guessing), room_bytes)
        is_longest = filled.prefill.tokens == LONGEST_STEP_TOKENS
        if is_longest and filled.frames >= frames_in_use(filled.prefill):
            return filled
    return _filled(Footprint.of(model, layout, options), room_bytes)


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


def _reader_bytes(source: Source, layout: Layout) -> int:
    """Tiles are read straight into their place, and a file's rows pass through a buffer for each
    thread. Experts in another format are converted by one thread, and by another that writes
    their copy, unless they are so few that the copy is written first. See `disk/pieces.py`."""
    matrices = [e for e in layout.entries.values() if e.fused.experts and e.fused.is_matrix]
    if not matrices or _has_tiles(source, layout):
        return 0
    largest = max(entry.size_bytes for entry in matrices)
    staging = round_up(PIECE_READERS * min(largest, _STAGING_BYTES), HUGE_PAGE_BYTES)
    are_moved = [_is_moved(source, layout, entry) for entry in matrices]
    if all(are_moved):
        return staging
    is_small = layout.bank_bytes <= SMALL_FILE_BYTES
    return 0 if is_small else any(are_moved) * staging + 2 * (2 * largest + _ROUNDING_BYTES)


def _has_tiles(source: Source, layout: Layout) -> bool:
    return isinstance(source, Tiled) and source.layout.tile == layout.tile


def _is_moved(source: Source, layout: Layout, entry: Entry) -> bool:
    """Whether the entry's bits only have to be moved, because the source has its format."""
    return _has_tiles(source, layout) or (
        layout.tile != ROW_MAJOR
        and all(
            (rows := source.file_rows(part)) and rows.quant == section.quant
            for section in entry.sections
            for part in section.fused.parts
        )
    )


def _prompt_bytes(prefill: Plan, frames: int) -> int:
    """The buffers for prompts. A prompt that has to go one token at a time uses the decoder's."""
    return buffer_bytes(prefill, frames) if prefill.tokens > 1 else 0
