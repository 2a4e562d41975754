"""Where a model's bytes go on a machine, and the speed that the cost model then gives it.

A model with a graph is placed by the plans that an engine would make: one for decoding, and one for
prompts. They say what the engine would allocate, and the cost model plays them. A model that is
known only from its headers has no plan to play, so of its speed only the memory roof is known.
"""

import dataclasses
from typing import Any

from cflow.analysis.beliefs import Beliefs, HitRates, Range
from cflow.analysis.cost import hit_rates, predict_plan, prompt_seconds
from cflow.analysis.dry_run import decode_plan, options_on
from cflow.analysis.expert_hits import ExpertHits, bank_sizes
from cflow.analysis.header_bytes import HeaderModel
from cflow.analysis.placement import OnDisk, Placement, about_engine, usable_bytes
from cflow.analysis.rates import memory_roof
from cflow.errors import require
from cflow.host.machine import Machine
from cflow.host.units import size_text
from cflow.kernels.step import F32
from cflow.plan.plan import Arena
from cflow.runtime import footprint
from cflow.runtime.footprint import Footprint, program_bytes
from cflow.runtime.step_size import PROMPT_TOKENS
from cflow.weights.layout import Layout
from cflow.weights.model import Model


def place_in_ram(
    model: Model | HeaderModel, machine: Machine, prompt_tokens: int, engine_options: dict[str, Any]
) -> Placement:
    """The whole model in RAM. For a HeaderModel, the options give the context and the threads."""
    if isinstance(model, HeaderModel):
        return _unplanned(model, machine, engine_options)
    options = options_on(machine, model, engine_options)
    whole = Footprint.of(model, _own_layout(model), options)
    return _planned(model, machine, prompt_tokens, whole, HitRates())


def place_on_disk(
    model: Model | HeaderModel,
    machine: Machine,
    prompt_tokens: int,
    engine_options: dict[str, Any],
    beliefs: Beliefs,
) -> OnDisk:
    """A mixture with its experts on the disk. Unless `engine_options` give the size of their cache,
    it gets all the RAM that is left, as in an Engine."""
    if isinstance(model, HeaderModel):
        return _unplanned_on_disk(model, machine, engine_options, beliefs)
    options = options_on(machine, model, engine_options | {"storage": "disk"})
    placed = footprint.on_disk(
        model,
        _own_layout(model),
        options,
        usable_bytes(machine) - program_bytes(model.spec.vocab_size),
        choose_cache="expert_cache_bytes" not in engine_options,
        choose_lookahead="lookahead" not in engine_options,
    )
    options, prefill = placed.options, placed.prefill
    rates = hit_rates(placed.decoder, placed.graph, beliefs)
    keywords = {"storage": "disk", "expert_cache_bytes": placed.cache_bytes}
    keywords |= {"lookahead": options.lookahead, "context": options.context}
    keywords |= {"threads": options.threads}
    if "kv_cache" in engine_options:
        keywords["kv_cache"] = options.kv_cache
    about_prompt = (
        f"A prompt is read in steps of up to {prefill.tokens:,} tokens. The tokens of a step share "
        "each expert's read, and the first step finds the cache empty."
    )
    return OnDisk(
        **vars(_planned(model, machine, prompt_tokens, placed, rates)),
        expert_cache_bytes=placed.cache_bytes,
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
    placed = Footprint(model, dataclasses.replace(plan, layout=_own_layout(model)))
    elsewhere = placed.weight_bytes - placed.weight_bytes // sockets
    needed = placed.decoding_bytes - elsewhere + program_bytes(model.spec.vocab_size)
    if plan.options.expert_cache_bytes:
        remedy = "Lower expert_cache_bytes"
    elif plan.options.storage == "ram" and _own_layout(model).banks and sockets == 1:
        remedy = "Leave its experts on storage='disk'"
    else:
        remedy = "Choose a smaller model, quant or context"
    require(
        needed <= (plan.options.ram_bytes or needed),
        f"{model.spec.name} needs {size_text(needed)}, so it has no speed within ram_bytes. "
        f"{remedy}, or raise ram_bytes.",
    )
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
    placed: Footprint,
    rates: HitRates,
) -> Placement:
    decoder, prefill, options = placed.decoder, placed.prefill, placed.options
    layout, weight_bytes = decoder.layout, placed.weight_bytes
    cached_share = placed.frames / max(sum(bank_sizes(model.spec.graph).values()), 1)
    recurrent = (node for node in model.spec.graph.mixers if node.is_recurrent)
    state_bytes = options.sequences * sum(
        node.state_bytes(options.context, options.kv_bytes) for node in recurrent
    )
    kv_bytes = decoder.sizes[Arena.KV_CACHE] - state_bytes
    buffers = placed.total_bytes - weight_bytes - kv_bytes
    last = options.context - 1
    full, empty = (predict_plan(machine, decoder, position, rates) for position in (last, 0))
    return Placement.on(
        machine,
        weight_bytes=weight_bytes,
        kv_bytes=kv_bytes,
        buffer_bytes=buffers,
        program_bytes=program_bytes(model.spec.vocab_size),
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
        program_bytes=program_bytes(model.vocab_size),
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


def _own_layout(model: Model) -> Layout:
    """The layout of only the weights that the model uses. One with layers left out may share the
    whole model's layout, but needs only its part."""
    layout = model.layout()
    if model.spec.skip_layers:
        return Layout.of(model.spec.graph, model.weights.source.quant_of, layout.tile)
    return layout
