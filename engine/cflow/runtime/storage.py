"""Where an engine keeps its weights, when that is left to us: `storage="auto"` and `ram_bytes`.

A model that fits runs from RAM. A mixture that does not leaves its experts on the disk, and the
room that is left becomes their cache. Anything else is refused before a weight is read.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from cflow.errors import CflowError
from cflow.host import limits
from cflow.host.promises import promised_bytes
from cflow.host.units import size_text
from cflow.quants.formats import QUANTS
from cflow.runtime.footprint import Footprint, on_disk, program_bytes, state_bytes
from cflow.runtime.options import Options, options_for
from cflow.runtime.precompile import planned_kernels
from cflow.simd.jit import needs_compiling
from cflow.weights.model import Model

_LOG = logging.getLogger("cflow")
_FREE_SHARE = 0.9  # of the free memory, which a cache may fill. Other programs' needs change
_GROWTH_BYTES = 60_000_000  # of a process once it runs: kernels, plans and sampling
_COMPILER_BYTES = 100_000_000
_SHORTEST_CONTEXT = 128  # that is worth suggesting
_CHOSEN = ("storage", "expert_cache_bytes", "lookahead")


def choose_storage(model: Model, given: Mapping[str, Any], beside: Model | None = None) -> Options:
    """An Engine's options, for this computer as it is now. If an engine for the model `beside` is
    to follow, up to half of the room is left for it."""
    options = options_for(model, **given)
    if not (_is_auto(given) or options.ram_bytes):
        return options
    graph, layout = model.spec.graph, model.layout(options.tile)
    graph.check_context(options.context)
    is_loaded = options.storage == "ram" and model.weights.keep_only(graph, options.tile)
    promised = promised_bytes()
    free, allowed = limits.room_bytes() - promised, _budget_left(model, given, options) - promised
    room = min(free, allowed)
    ram_room = room + is_loaded * layout.size_bytes
    cache_room = min(_FREE_SHARE * free, allowed)
    if beside:
        states, weights = state_bytes(beside.spec.graph, options), beside.layout().size_bytes
        ram_room -= min(states + weights * (beside.weights is not model.weights), room / 2)
        cache_room -= min(states + weights, cache_room / 2)
    if (
        options.storage == "ram"
        and 2 * (layout.size_bytes + state_bytes(graph, options)) < ram_room
    ):
        return options  # it fits with so much to spare that no plan is needed to tell
    placed = _placed(model, options, given, ram_room, cache_room, is_loaded=is_loaded)
    is_kept = is_loaded and placed.options.storage == "ram"
    needed = placed.decoding_bytes - layout.size_bytes if is_kept else placed.least_bytes
    if needed > room:
        raise CflowError(_refusal(placed, needed, room, is_budget=allowed < free))
    if placed.options.storage != "ram" and layout.banks and _is_auto(given):
        _LOG.warning(_announcement(model, placed, is_forced=options.storage == "ram"))
    return placed.options


def options_beside(model: Model, given: Mapping[str, Any], other: Model) -> dict[str, Any]:
    """Keywords for an Engine that leaves room for an engine of the `other` model."""
    options = {name: value for name, value in given.items() if name != "progress"}
    chosen = choose_storage(model, options, other)
    return {**given, **{name: getattr(chosen, name) for name in _CHOSEN}}


def place_within(model: Model, ram_bytes: float, **given: Any) -> Footprint:
    """How an Engine would hold the model in a fresh process with that budget, on any computer.
    Nothing is refused: if the model cannot fit, the footprint is the smallest that was tried."""
    room = ram_bytes - program_bytes(model.spec.vocab_size)
    return _placed(model, options_for(model, **given), given, room, room, is_loaded=False)


def _placed(
    model: Model,
    options: Options,
    given: Mapping[str, Any],
    ram_room: float,
    cache_room: float,
    *,
    is_loaded: bool,
) -> Footprint:
    """The model in RAM if it fits `ram_room`, or else with a cache that fills `cache_room`."""
    graph, layout = model.spec.graph, model.layout(options.tile)
    if options.storage == "ram":
        whole = Footprint.of(model, layout, options)
        needed = whole.decoding_bytes if is_loaded else whole.least_bytes
        if needed <= ram_room or not (_is_auto(given) and graph.has_experts):
            return whole.within(ram_room)
        options = dataclasses.replace(options, storage="disk")
    return on_disk(
        model,
        layout,
        options,
        cache_room,
        choose_cache=given.get("expert_cache_bytes") is None,
        choose_lookahead=given.get("lookahead") is None,
    )


def _is_auto(given: Mapping[str, Any]) -> bool:
    return given.get("storage") in (None, "auto")


def _budget_left(model: Model, given: Mapping[str, Any], options: Options) -> float:
    """What `ram_bytes` leaves for an engine, beside the rest of this process."""
    if not options.ram_bytes:
        return math.inf
    program = max(limits.process_bytes() + _GROWTH_BYTES, program_bytes(model.spec.vocab_size))
    compiles = any(map(needs_compiling, planned_kernels(model, dict(given))))
    return options.ram_bytes - program - compiles * _COMPILER_BYTES


def _announcement(model: Model, placed: Footprint, *, is_forced: bool) -> str:
    layout, options = placed.decoder.layout, placed.options
    room = f"{options.ram_bytes / 1e9:.3g} GB" if options.ram_bytes else "the free memory"
    why = f"does not fit in {room}, so it " if is_forced else ""
    return (
        f"{model.spec.name} {why}leaves its {size_text(layout.bank_bytes)} of experts on the disk, "
        f"with a cache of {size_text(placed.cache_bytes)} and lookahead={options.lookahead}."
    )


def _refusal(placed: Footprint, needed: int, room: float, *, is_budget: bool) -> str:
    options = placed.options
    where = " with its experts on the disk" if options.storage != "ram" else ""
    limit = "is left of ram_bytes beside Python" if is_budget else "is available"
    message = (
        f"This model needs {size_text(needed)} of memory{where}, and only "
        f"{size_text(max(room, 0))} {limit}."
    )
    if promised := promised_bytes():
        message += f" Another {size_text(promised)} is what open engines have yet to fill."
    missing = needed - room
    if is_budget and options.ram_bytes:
        enough = math.ceil(1.02 * (options.ram_bytes + missing) / 1e7) / 100  # processes vary
        more = f"ram_bytes='{enough:g}GB'"
    else:
        more = f"{size_text(missing)} more of free memory"
    message += f" It would fit with {', or with '.join([more, *_savings(placed, missing)])}."
    if all(QUANTS[quant].bits > 4 for quant in placed.decoder.layout.quants):
        message += " With quant='q4_0' it needs less."
    return message


def _savings(placed: Footprint, missing_bytes: float) -> Iterator[str]:
    """The options each of which would alone save so many bytes."""
    graph, layout, options = placed.graph, placed.decoder.layout, placed.options

    def is_enough(**changes: Any) -> bool:
        other = Footprint.of(placed.model, layout, dataclasses.replace(options, **changes))
        return placed.least_bytes - other.least_bytes >= missing_bytes

    if options.expert_cache_bytes and is_enough(expert_cache_bytes=0):
        yield "a smaller expert_cache_bytes"
    shorter = options
    while shorter.context >= 2 * _SHORTEST_CONTEXT:
        shorter = dataclasses.replace(shorter, context=shorter.context // 2)
        if state_bytes(graph, options) - state_bytes(graph, shorter) >= missing_bytes:
            yield f"context={shorter.context}"
            break
    if options.storage == "ram" and graph.has_experts and is_enough(storage="disk"):
        yield "storage='auto'"
    elif options.stream != "all" and is_enough(storage="disk", stream="all"):
        yield "storage='disk' and stream='all', which is slow"
