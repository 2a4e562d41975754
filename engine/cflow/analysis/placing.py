"""A model's `Placement`, from the plans that an engine would make: one for decoding, and one for
prompts. They say what it would allocate, and the cost model plays them."""

import dataclasses
from typing import Any

from cflow.analysis.cost import hit_rates, predict_plan, prompt_seconds
from cflow.analysis.dry_run import decode_plan, options_on
from cflow.analysis.expert_hits import Beliefs, HitRates, bank_sizes
from cflow.analysis.placement import (
    OnDisk,
    Placement,
    about_prompt,
    placement_of,
    program_bytes,
    usable_bytes,
)
from cflow.errors import require
from cflow.host.machine import Machine
from cflow.host.units import size_text
from cflow.plan.plan import Arena, Plan
from cflow.runtime.disk.expert_cache import frame_bytes, frames_for, frames_in_use
from cflow.runtime.planner import make_plan
from cflow.runtime.step_size import buffer_bytes, prompt_plan
from cflow.weights.layout import Layout
from cflow.weights.model import Model
from cflow.weights.sources import Tiled


def place_in_ram(
    model: Model, machine: Machine, prompt_tokens: int, engine_options: dict[str, Any]
) -> Placement:
    options = options_on(machine, model, engine_options)
    graph, layout = model.spec.graph, _own_layout(model)
    plans = make_plan(graph, layout, options), prompt_plan(graph, layout, options)
    return _placement(model, machine, prompt_tokens, *plans, HitRates())


def place_on_disk(
    model: Model,
    machine: Machine,
    prompt_tokens: int,
    engine_options: dict[str, Any],
    beliefs: Beliefs,
) -> OnDisk:
    """Unless `engine_options` give the cache's size, it gets all the RAM that is left."""
    options = options_on(machine, model, engine_options | {"storage": "disk"})
    graph, layout = model.spec.graph, _own_layout(model)
    decoder = make_plan(graph, layout, options)
    frame = frame_bytes(layout)

    def left_bytes(frames: int) -> int:
        """Of the RAM, beside a cache of so many frames, and before the buffers for prompts."""
        taken = layout.size_bytes - layout.bank_bytes + program_bytes(model.spec.vocab_size)
        taken += decoder.sizes[Arena.KV_CACHE] + buffer_bytes(decoder, frames) + frames * frame
        return usable_bytes(machine) - taken

    frames = frames_for(decoder)
    prefill = prompt_plan(graph, layout, options, frames, left_bytes(frames))
    if "expert_cache_bytes" not in engine_options:
        # A cache that holds all the experts of a step makes that step's own buffers needless, which
        # leaves more RAM for the cache. So try each size at which that happens, and keep the most
        # frames that fit.
        for least in sorted({frames, frames_in_use(decoder), frames_in_use(prefill)}):
            most = least + (left_bytes(least) - _prompt_bytes(prefill, least)) // frame
            if most >= least:
                frames = max(frames, min(most, sum(bank_sizes(graph).values())))
        options = dataclasses.replace(options, expert_cache_bytes=frames * frame)
        decoder, prefill = (
            dataclasses.replace(plan, options=options) for plan in (decoder, prefill)
        )
    rates = hit_rates(decoder, graph, beliefs)
    keywords = {"storage": "disk", "expert_cache_bytes": frames * frame}
    keywords |= {"lookahead": options.lookahead, "context": options.context}
    keywords |= {"threads": options.threads}
    if "kv_cache" in engine_options:
        keywords["kv_cache"] = options.kv_cache
    spelt_out = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    return OnDisk(
        **vars(_placement(model, machine, prompt_tokens, decoder, prefill, rates)),
        expert_cache_bytes=frames * frame,
        hit_rate=rates.hit_rate,
        engine_options=keywords,
        assumptions=(
            *rates.assumptions,
            about_prompt(prefill.tokens),
            f"With its experts on disk, it is cflow.Engine(model, {spelt_out}).",
        ),
    )


def require_room(
    model: Model, machine: Machine, position: int, engine_options: dict[str, Any], sockets: int
) -> None:
    """Raise if decoding needs more RAM than the machine has. Prompts would need more still."""
    if machine.ram_bytes is None:
        return
    plan = decode_plan(model, machine, position, engine_options)
    options, layout, frames = plan.options, _own_layout(model), frames_for(plan)
    if options.storage == "ram":
        weight_bytes = layout.size_bytes
    else:
        weight_bytes = 0 if options.stream == "all" else layout.size_bytes - layout.bank_bytes
    needed = weight_bytes // sockets + plan.sizes[Arena.KV_CACHE] + buffer_bytes(plan, frames)
    needed += frames * frame_bytes(layout) + program_bytes(model.spec.vocab_size)
    if options.expert_cache_bytes:
        remedy = "Lower expert_cache_bytes"
    elif options.storage == "ram" and layout.banks and sockets == 1:
        remedy = "Leave its experts on storage='disk'"
    else:
        remedy = "Choose a smaller model, quant or context"
    require(
        needed <= usable_bytes(machine),
        f"{model.spec.name} does not fit on {machine.name}, so it has no speed there: it needs "
        f"{size_text(needed)}, and {size_text(usable_bytes(machine))} is usable. {remedy}, or ask "
        "about more RAM with machine.replace(ram_bytes=...).",
    )


def _placement(
    model: Model,
    machine: Machine,
    prompt_tokens: int,
    decoder: Plan,
    prefill: Plan,
    rates: HitRates,
) -> Placement:
    layout, options = decoder.layout, decoder.options
    frames = frames_for(decoder)
    cached_share = frames / max(sum(bank_sizes(model.spec.graph).values()), 1)
    disk_bytes = 0 if options.storage == "ram" else layout.bank_bytes
    kv_bytes = decoder.sizes[Arena.KV_CACHE]
    buffers = buffer_bytes(decoder, frames) + _prompt_bytes(prefill, frames)
    buffers += frames * frame_bytes(layout)
    full, empty = (predict_plan(machine, decoder, at, rates) for at in (options.context - 1, 0))
    return placement_of(
        machine,
        weight_bytes=layout.size_bytes - disk_bytes,
        kv_bytes=kv_bytes,
        buffer_bytes=max(buffers, _loading_bytes(model, layout) - kv_bytes),
        program_bytes=program_bytes(model.spec.vocab_size),
        disk_bytes=disk_bytes,
        tokens_per_second=full.tokens_per_second,
        first_tokens_per_second=empty.tokens_per_second,
        first_token_seconds=prompt_seconds(machine, prefill, prompt_tokens, cached_share),
    )


def _prompt_bytes(prefill: Plan, frames: int) -> int:
    """A prompt that has to go one token at a time uses the decoder's buffers."""
    return buffer_bytes(prefill, frames) if prefill.tokens > 1 else 0


def _own_layout(model: Model) -> Layout:
    """A model with layers left out may share the whole model's layout, but needs only its part."""
    layout = model.layout()
    if model.spec.skip_layers:
        return Layout.of(model.spec.graph, model.weights.source.quant_of, layout.tile)
    return layout


def _loading_bytes(model: Model, layout: Layout) -> int:
    """A matrix is held twice while it is tiled. That makes the peak only for the last ones, when
    the other weights are in place and the KV cache is not."""
    if isinstance(model.weights.source, Tiled):
        return 0
    return max(entry.size_bytes for entry in list(layout.entries.values())[-3:])
