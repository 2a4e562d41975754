"""Where a model's bytes go on a machine, and the speed that the cost model then gives it.

A model with a graph is placed by the plans that an engine would make: one for decoding, and one for
prompts. They say what the engine would allocate, and the cost model plays them. A model that is
known only from its headers has no plan to play, so of its speed only the memory roof is known.
"""

import dataclasses
from typing import Any

from cflow.analysis.beliefs import Beliefs, HitRates, Range
from cflow.analysis.cost import hit_rates, memory_roof, predict_plan, prompt_seconds
from cflow.analysis.dry_run import decode_plan, options_on
from cflow.analysis.expert_hits import ExpertHits, bank_sizes
from cflow.analysis.header_bytes import HeaderModel
from cflow.analysis.placement import OnDisk, Placement, about_engine, usable_bytes
from cflow.errors import require
from cflow.host.machine import Machine
from cflow.host.units import size_text
from cflow.kernels.step import F32
from cflow.plan.plan import Arena, Plan
from cflow.plan.planner import make_plan
from cflow.runtime.disk.expert_cache import frame_bytes, frames_for, frames_in_use
from cflow.runtime.step_size import PROMPT_TOKENS, buffer_bytes, prompt_plan
from cflow.weights.layout import Layout
from cflow.weights.model import Model
from cflow.weights.sources import Tiled

_PYTHON_BYTES = 163_000_000  # Python, NumPy, Numba and the compiled kernels
_TOKENIZER_BYTES = 350  # for each token of the vocabulary, with its merges. It varies by half


def place_in_ram(
    model: Model | HeaderModel, machine: Machine, prompt_tokens: int, engine_options: dict[str, Any]
) -> Placement:
    """The whole model in RAM. For a HeaderModel, the options give the context and the threads."""
    if isinstance(model, HeaderModel):
        return _unplanned(model, machine, engine_options)
    options = options_on(machine, model, engine_options)
    graph, layout = model.spec.graph, _own_layout(model)
    plans = make_plan(graph, layout, options), prompt_plan(graph, layout, options)
    return _planned(model, machine, prompt_tokens, *plans, HitRates())


def place_on_disk(
    model: Model | HeaderModel,
    machine: Machine,
    prompt_tokens: int,
    engine_options: dict[str, Any],
    beliefs: Beliefs,
) -> OnDisk:
    """A mixture with its experts on the disk. Unless `engine_options` give the size of their cache,
    it gets all the RAM that is left."""
    if isinstance(model, HeaderModel):
        return _unplanned_on_disk(model, machine, engine_options, beliefs)
    options = options_on(machine, model, engine_options | {"storage": "disk"})
    graph, layout = model.spec.graph, _own_layout(model)
    decoder = make_plan(graph, layout, options)
    frame = frame_bytes(layout)

    def left_bytes(frames: int) -> int:
        """The RAM that is left for a prompt's buffers, beside a cache of so many frames."""
        return usable_bytes(machine) - _decoding_bytes(model, decoder, frames)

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
    about_prompt = (
        f"A prompt is read in steps of up to {prefill.tokens:,} tokens. The tokens of a step share "
        "each expert's read, and the first step finds the cache empty."
    )
    return OnDisk(
        **vars(_planned(model, machine, prompt_tokens, decoder, prefill, rates)),
        expert_cache_bytes=frames * frame,
        hit_rate=rates.hit_rate,
        hit_rate_range=rates.hit_rate_range,
        engine_options=keywords,
        assumptions=(*rates.assumptions, about_prompt, about_engine(keywords)),
    )


def require_room(
    model: Model, machine: Machine, position: int, engine_options: dict[str, Any], sockets: int
) -> None:
    """Raise if decoding needs more RAM than the machine has. Prompts would need more still."""
    if machine.ram_bytes is None:
        return
    plan = decode_plan(model, machine, position, engine_options)
    needed = _decoding_bytes(model, plan, frames_for(plan), sockets)
    if plan.options.expert_cache_bytes:
        remedy = "Lower expert_cache_bytes"
    elif plan.options.storage == "ram" and _own_layout(model).banks and sockets == 1:
        remedy = "Leave its experts on storage='disk'"
    else:
        remedy = "Choose a smaller model, quant or context"
    require(
        needed <= usable_bytes(machine),
        f"{model.spec.name} does not fit on {machine.name}, so it has no speed there: it needs "
        f"{size_text(needed)}, and {size_text(usable_bytes(machine))} is usable. {remedy}, or ask "
        "about more RAM with machine.replace(ram_bytes=...).",
    )


def _planned(
    model: Model,
    machine: Machine,
    prompt_tokens: int,
    decoder: Plan,
    prefill: Plan,
    rates: HitRates,
) -> Placement:
    layout, frames = decoder.layout, frames_for(decoder)
    cached_share = frames / max(sum(bank_sizes(model.spec.graph).values()), 1)
    weight_bytes, options = _resident_weight_bytes(layout, decoder), decoder.options
    recurrent = (node for node in model.spec.graph.mixers if node.is_recurrent)
    state_bytes = options.sequences * sum(
        node.state_bytes(options.context, options.kv_bytes) for node in recurrent
    )
    kv_bytes = decoder.sizes[Arena.KV_CACHE] - state_bytes
    buffers = state_bytes + buffer_bytes(decoder, frames) + _prompt_bytes(prefill, frames)
    buffers += frames * frame_bytes(layout)
    last = options.context - 1
    full, empty = (predict_plan(machine, decoder, position, rates) for position in (last, 0))
    return Placement.on(
        machine,
        weight_bytes=weight_bytes,
        kv_bytes=kv_bytes,
        buffer_bytes=max(buffers, _loading_bytes(model, layout) - kv_bytes),
        program_bytes=_program_bytes(model.spec.vocab_size),
        state_bytes=state_bytes,
        disk_bytes=layout.size_bytes - weight_bytes,
        tokens_per_second=full.tokens_per_second,
        first_tokens_per_second=empty.tokens_per_second,
        tokens_per_second_range=full.tokens_per_second_range,
        first_tokens_per_second_range=empty.tokens_per_second_range,
        first_token_seconds=prompt_seconds(machine, prefill, prompt_tokens, cached_share),
    )


def _unplanned(
    model: HeaderModel,
    machine: Machine,
    engine_options: dict[str, Any],
    cache_bytes: int | None = None,
    hit_rates: Range = (1.0, 1.0),
) -> Placement:
    """A placement without a plan. With `cache_bytes`, the experts are left on the disk."""
    context, threads = engine_options["context"], engine_options["threads"]
    full, empty = model.sizes(context - 1), model.sizes(0)
    weight_bytes, disk_bytes = full.stored_bytes, 0
    buffers = F32 * PROMPT_TOKENS * model.vocab_size  # the logits, which are the largest
    if cache_bytes is not None and weight_bytes and full.stored_expert_bytes:
        disk_bytes = full.stored_expert_bytes
        weight_bytes -= disk_bytes
        buffers += cache_bytes + disk_bytes // model.layers  # a prompt may need a whole layer's
    if empty.kv_cache_bytes is None:  # whatever its size, an empty cache takes no time to read
        empty = dataclasses.replace(empty, kv_cache_bytes=0)
    slow, fast = (memory_roof(machine, threads, sizes, hit_rates) for sizes in (full, empty))
    return Placement.on(
        machine,
        weight_bytes=weight_bytes,
        kv_bytes=model.kv_bytes(context),
        buffer_bytes=buffers,
        program_bytes=_program_bytes(model.vocab_size),
        disk_bytes=disk_bytes,
        tokens_per_second=slow[0] if slow else None,
        first_tokens_per_second=fast[0] if fast else None,
        tokens_per_second_range=slow,
        first_tokens_per_second_range=fast,
        first_token_seconds=None,
    )


def _unplanned_on_disk(
    model: HeaderModel, machine: Machine, engine_options: dict[str, Any], beliefs: Beliefs
) -> OnDisk:
    expert_bytes = model.sizes(0).stored_expert_bytes
    assert expert_bytes
    require(
        not engine_options.get("lookahead") and not isinstance(beliefs.hit_rate, ExpertHits),
        "Lookahead and a measured routing can be predicted only for a model that the engine "
        "runs. Leave lookahead out, and give hit_rate as a number.",
    )
    left = usable_bytes(machine) - _unplanned(model, machine, engine_options, 0).least_bytes
    cache_bytes = min(engine_options.get("expert_cache_bytes", max(left, 0)), expert_bytes)
    chosen_bytes = model.sizes(0).expert_bytes or expert_bytes
    rates = beliefs.rates(cache_bytes, expert_bytes, chosen_bytes, lookahead=False)
    return OnDisk(
        **vars(_unplanned(model, machine, engine_options, cache_bytes, rates.hit_rate_range)),
        expert_cache_bytes=cache_bytes,
        hit_rate=rates.hit_rate,
        hit_rate_range=rates.hit_rate_range,
        engine_options={},
        assumptions=rates.assumptions,
    )


def _decoding_bytes(model: Model, decoder: Plan, frames: int, sockets: int = 1) -> int:
    """The RAM that decoding takes on one socket, with an expert cache of so many frames."""
    layout = _own_layout(model)
    return (
        _resident_weight_bytes(layout, decoder) // sockets
        + decoder.sizes[Arena.KV_CACHE]
        + buffer_bytes(decoder, frames)
        + frames * frame_bytes(layout)
        + _program_bytes(model.spec.vocab_size)
    )


def _resident_weight_bytes(layout: Layout, plan: Plan) -> int:
    """The weights that stay in RAM: all of them, all but the experts, or none."""
    if plan.options.storage == "ram":
        return layout.size_bytes
    return 0 if plan.options.stream == "all" else layout.size_bytes - layout.bank_bytes


def _program_bytes(vocab_size: int) -> int:
    return _PYTHON_BYTES + _TOKENIZER_BYTES * vocab_size


def _prompt_bytes(prefill: Plan, frames: int) -> int:
    """The buffers for prompts. A prompt that has to go one token at a time uses the decoder's."""
    return buffer_bytes(prefill, frames) if prefill.tokens > 1 else 0


def _own_layout(model: Model) -> Layout:
    """The layout of only the weights that the model uses. One with layers left out may share the
    whole model's layout, but needs only its part."""
    layout = model.layout()
    if model.spec.skip_layers:
        return Layout.of(model.spec.graph, model.weights.source.quant_of, layout.tile)
    return layout


def _loading_bytes(model: Model, layout: Layout) -> int:
    """What loading adds to the peak. A matrix is held twice while it is tiled, which makes the peak
    only for the last ones, when the other weights are in place and the KV cache is not."""
    if isinstance(model.weights.source, Tiled):
        return 0
    return max(entry.size_bytes for entry in list(layout.entries.values())[-3:])
