"""The cost model: the plan, played against a description of a machine.

Workers take shards as the interpreter does. A shard streams its bytes at a rate that depends on
where they are, on how many others are streaming, and on how fast its kernel can digest them.
Those rates are in `rates.py`, and the disk is in `disk.py`. Nothing here is fitted to a whole
model's speed.
"""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass

from cflow.analysis.beliefs import Beliefs, HitRates, Range, range_text
from cflow.analysis.disk import Disk, distinct_experts
from cflow.analysis.expert_hits import bank_sizes
from cflow.analysis.rates import (
    TIMED_COLUMNS,
    batch_cost,
    kernel_gb_per_second,
    memory_rate,
    routed_cost,
    sharing_cost,
)
from cflow.blocks.operators import Work, operator_of
from cflow.errors import require
from cflow.host.machine import Machine
from cflow.kernels.product import Matvec
from cflow.model.graph import Graph
from cflow.plan.inner_loops import has_groups
from cflow.plan.plan import Plan, Task
from cflow.quants.formats import BLOCK, QUANTS
from cflow.runtime.disk.expert_cache import frames_for
from cflow.weights.tiles import default_tile

_DISK = -1
_SHARDS_PER_WORKER = 2  # finer shards are played as these few, which changes little and is quick
_COLD_TASK_SECONDS = 1e-6  # about ten reads from RAM, one after another
_ACTIVATION_SECONDS = 1.2e-9  # for each hidden value: an exp, a division and rounding, on a Zen 3
# Of the soft maximum. Attention overlaps less, because it prefetches nothing during its softmax.
_POWER, _ATTENTION_POWER = 6, 2
_PROMPT_SAMPLES = 4  # steps of a prompt that are played. The others are taken to be like them


@dataclass(frozen=True)
class Prediction:
    """A speed of decoding that the cost model predicts. It was never measured.

    If the hit rate of an expert cache is not known, each single figure is for the low end of it.
    """

    tokens_per_second: float
    seconds: float  # from one token of a sequence to its next
    busy: float  # the share of the workers' time that is not spent waiting
    machine: str
    extrapolated: bool  # whether it goes beyond what was measured on this computer
    disk_bytes: float = 0.0  # read for an average token, wrong guesses included
    assumptions: tuple[str, ...] = ()  # about the expert cache, lookahead and speculation
    hit_rate_range: Range = (0.0, 0.0)  # of the expert cache
    high_tokens_per_second: float = 0.0  # at the high end of that range

    @property
    def tokens_per_second_range(self) -> Range:
        return self.tokens_per_second, max(self.tokens_per_second, self.high_tokens_per_second)

    def __repr__(self) -> str:
        basis = "predicted by extrapolation" if self.extrapolated else "predicted"
        rate = range_text(self.tokens_per_second_range, "{:,.1f}".format)
        speed = f"{rate} tok/s ({basis}, {self.machine}; workers busy {self.busy:.0%})"
        return "\n".join([speed, *(f"- {sentence}" for sentence in self.assumptions)])


def hit_rates(plan: Plan, graph: Graph, beliefs: Beliefs) -> HitRates:
    """What is assumed of the plan's expert cache and of its lookahead."""
    if not (plan.options.expert_cache_bytes or plan.options.lookahead):
        return HitRates()
    beliefs.check_model(graph)
    experts, guesses = sum(bank_sizes(graph).values()), any(task.guess for task in plan.tasks)
    chosen = sum(node.top_k for node in graph.routed_nodes)
    return beliefs.rates(frames_for(plan), experts, chosen, lookahead=guesses)


def predict_plan(
    machine: Machine, plan: Plan, position: int, rates: HitRates, *, one_sequence: bool = False
) -> Prediction:
    """The speed of a full step. Each token is of its own sequence, unless `one_sequence`."""
    threads = plan.options.threads
    require(
        threads <= machine.cores,
        f"{machine.name} has {machine.cores} cores, so {threads} threads cannot be predicted. "
        f"Describe a larger one with machine.replace(cores={threads}).",
    )
    assert machine.speeds
    step = plan, machine, position, plan.tokens, plan.tokens
    player = _Player(*step, rates, prompt=one_sequence)
    seconds, busy = player.play()
    shortest = seconds
    if rates.high_end != rates:
        shortest, _ = _Player(*step, rates.high_end, prompt=one_sequence).play()
    return Prediction(
        tokens_per_second=plan.tokens / seconds,
        seconds=seconds,
        busy=busy / (threads * seconds),
        machine=machine.name,
        extrapolated=machine.speeds.basis != "measured",
        disk_bytes=player.disk.bytes_read / plan.tokens,
        assumptions=rates.assumptions,
        hit_rate_range=rates.hit_rate_range,
        high_tokens_per_second=plan.tokens / shortest,
    )


def prompt_seconds(machine: Machine, plan: Plan, prompt_tokens: int, cached_share: float) -> float:
    """The time to read a prompt, `plan.tokens` at a step.

    Only its last token goes through the head. The first step finds the expert cache empty. A later
    one needs nearly all the experts, whatever the routers prefer, so it hits their `cached_share`.
    """
    whole_steps, rest = divmod(prompt_tokens - 1, plan.tokens)

    def step_seconds(position: int, tokens: int, outputs: int, hits: float = cached_share) -> float:
        rates = HitRates(hits)
        return _Player(plan, machine, position, tokens, outputs, rates, prompt=True).play()[0]

    seconds = step_seconds(prompt_tokens - 1 - rest // 2, rest + 1, 1)
    samples = min(whole_steps, _PROMPT_SAMPLES)
    for sample in range(samples):
        position = int((sample + 0.5) / samples * whole_steps * plan.tokens)
        seconds += step_seconds(position, plan.tokens, 0) * whole_steps / samples
    if cached_share:
        first = (
            (plan.tokens // 2, plan.tokens, 0) if whole_steps else (rest - rest // 2, rest + 1, 1)
        )
        seconds += step_seconds(*first, hits=0) - step_seconds(*first)
    return seconds


def kv_bytes(task: Task, tokens: int, position: int) -> int:
    """What a task reads of the KV cache."""
    return _own_work(task, tokens, position).kv_cache_bytes


def _own_work(task: Task, tokens: int, position: int) -> Work:
    """What a task's kind of block says that it does. A matrix product belongs to no one kind."""
    if isinstance(task.operands, Matvec) or task.fetch:
        return Work()
    return operator_of(task).work(task.operands, tokens, position)


def overlapped(arithmetic: float, moving: float, power: int = _POWER) -> float:
    """A soft maximum of two times, since arithmetic and memory overlap, but not perfectly. Where
    they are equal, it is 12% more than either with a power of 6, and 41% with one of 2."""
    return float((arithmetic**power + moving**power) ** (1 / power))


class _Player:
    """A simulation of the workers through one step of `tokens` tokens, of which `outputs` need
    logits. Those of a prompt share one KV cache, and otherwise each has its own."""

    def __init__(
        self,
        plan: Plan,
        machine: Machine,
        position: int,
        tokens: int,
        outputs: int,
        rates: HitRates,
        *,
        prompt: bool = False,
    ) -> None:
        assert machine.speeds
        self.plan = plan
        self.machine = machine
        self.speeds = speeds = machine.speeds
        self.position = position
        self.tokens, self.outputs = tokens, outputs
        self.sequences = 1 if prompt else tokens
        self.working_set = sum(
            task.weight_bytes + kv_bytes(task, self.sequences, position) for task in plan.tasks
        )
        # A small task is timed in a warm cache, but a large model's weights push its data out.
        cached_share = min(1.0, machine.caches[-1].size_bytes / max(self.working_set, 1)) ** 2
        self.cold_seconds = _COLD_TASK_SECONDS * (1 - cached_share)
        routes = (task for task in plan.tasks if task.operator == "route")
        self.routes = {(task.node, task.guess): task.operands for task in routes}
        spare_core = plan.options.threads < machine.cores
        self.disk = Disk(speeds, plan.options.disk_gb_per_second, rates, spare_core=spare_core)

    def play(self) -> tuple[float, float]:
        """The seconds until the last task ends, and the seconds of work in all."""
        tasks, speeds = self.plan.tasks, self.speeds
        pieces = [min(task.shards, _SHARDS_PER_WORKER * len(task.workers)) for task in tasks]
        unstarted, unfinished = list(pieces), list(pieces)
        blockers = [len(task.waits) for task in tasks]
        dependants = defaultdict(list)
        for index, task in enumerate(tasks):
            for wait in task.waits:
                dependants[wait].append(index)
        ready = [index for index, count in enumerate(blockers) if not count]
        idle = set(range(self.plan.options.threads))
        events: list[tuple[float, int, int]] = []  # (time, task, worker or _DISK)
        now = busy = 0.0
        while ready or events:
            starting = []
            for index in sorted(ready):
                for worker in [w for w in idle if w in tasks[index].workers][: unstarted[index]]:
                    idle.remove(worker)
                    unstarted[index] -= 1
                    starting.append((index, worker))
            ready = [index for index in ready if unstarted[index]]
            streaming = self.plan.options.threads - len(idle)
            for index, worker in starting:
                seconds = self._seconds(tasks[index], streaming, pieces[index])
                busy += seconds
                delay = speeds.wait_seconds if self.plan.options.threads > 1 else 0
                if tasks[index].fetch:
                    unfinished[index] += 1
                    heapq.heappush(events, (self._ask_disk(tasks[index], now), index, _DISK))
                    if not self.disk.spare_core:  # the reader's threads borrow this worker's core
                        delay += speeds.disk_latency_seconds
                heapq.heappush(events, (now + seconds + delay, index, worker))
            now = events[0][0]
            while events and events[0][0] <= now:
                _, index, worker = heapq.heappop(events)
                if worker != _DISK:
                    idle.add(worker)
                unfinished[index] -= 1
                if unfinished[index]:
                    continue
                for later in dependants[index]:
                    blockers[later] -= 1
                    if not blockers[later]:
                        ready.append(later)
        return now + speeds.step_seconds, busy

    def _ask_disk(self, task: Task, now: float) -> float:
        """The time at which a read from the disk is over. Nothing waits for a guess to arrive."""
        fetch = task.fetch
        assert fetch
        if not fetch.bank:
            return self.disk.read_weights(now, fetch)
        route = self.routes[task.node, task.guess]
        experts = distinct_experts(route.experts, route.top_k, self.tokens)
        if (
            route.stronger
            and self.plan.options.expert_cache_bytes >= fetch.count * fetch.size_bytes
        ):
            # The node with the stronger experts has just put its own in the cache.
            both = distinct_experts(route.experts, route.stronger + route.top_k, self.tokens)
            experts = both - distinct_experts(route.experts, route.stronger, self.tokens)
        if task.guess:
            self.disk.guess(now, task.node, experts, fetch.size_bytes)
            return now
        return self.disk.read_experts(now, task.node, experts, fetch.size_bytes)

    def _tokens_of(self, task: Task) -> int:
        return self.outputs if getattr(task.operands, "outputs_only", 0) else self.tokens

    def _seconds(self, task: Task, streaming: int, pieces: int) -> float:
        """The time for one of a task's `pieces`, while `streaming` workers share the memory."""
        op, speeds, tokens = task.operands, self.speeds, self._tokens_of(task)
        core_share = speeds.crowded_core_share if streaming > 1 else 1
        working_set: float = self.working_set
        own = _own_work(task, tokens, self.position)
        if isinstance(op, Matvec):
            size: float = task.weight_bytes if tokens else 0
            alone = size * self._seconds_per_byte(task.quant, op)
            is_grouped = has_groups(self.plan, task.quant)
            arithmetic = alone * (batch_cost(speeds, task.quant, tokens) if is_grouped else tokens)
            if op.assignments:  # an expert is read only now and then, as tokens choose it
                route = self.routes[task.node, False]
                chance = route.top_k / route.experts
                working_set /= chance
                size *= distinct_experts(route.experts, route.top_k, tokens) / route.top_k
                if is_grouped:
                    arithmetic = alone * routed_cost(speeds, task.quant, tokens, chance) / chance
        elif own.read_bytes:
            size = own.read_bytes * self.sequences / tokens
            arithmetic = speeds.attend_seconds * own.multiplies  # as timed in attention
            arithmetic *= sharing_cost(speeds, own.sharers)
        else:
            seconds = speeds.small_task_seconds * tokens + self._extra(task)
            return seconds / pieces + self.cold_seconds
        threads = self.plan.options.threads
        one_stream = not (isinstance(op, Matvec) and op.loops.twins)
        rate = memory_rate(self.machine, working_set, threads, streaming, one_stream=one_stream)
        power = _ATTENTION_POWER if own.kv_cache_bytes else _POWER
        seconds = overlapped(arithmetic / core_share, size / rate, power)
        return speeds.small_task_seconds + (seconds + self._extra(task)) / pieces

    def _seconds_per_byte(self, quant: str, op: Matvec) -> float:
        """A kernel's arithmetic for one token. It is slower than was measured if the rows, or the
        tiles that cut them, are shorter than those that it was measured on."""
        speeds, row_major = self.speeds, isinstance(self.plan.layout.tile, str)
        rate = kernel_gb_per_second(speeds, quant, self.plan.options.activations, row_major)
        tile = default_tile([quant])
        timed_columns = TIMED_COLUMNS if row_major or isinstance(tile, str) else tile[1]
        columns = op.tiling.blocks * BLOCK / math.ceil(op.tiling.blocks / op.tiling.tile_blocks)
        further_rows = max(1 / columns - 1 / timed_columns, 0) / QUANTS[quant].bytes_per_weight
        each = speeds.row_seconds if row_major else speeds.tile_row_seconds
        return float(1e-9 / rate + further_rows * each)

    def _extra(self, task: Task) -> float:
        """Work that overlaps no read, such as an activation function after its matrix."""
        op, tokens = task.operands, self._tokens_of(task)
        if isinstance(op, Matvec) and op.hidden.function:
            copies = self.routes[task.node, False].top_k if op.assignments else 1
            rows = op.rows.last - op.rows.first
            values = tokens * copies * rows / (2 if op.hidden.gated else 1)
            return float(values * _ACTIVATION_SECONDS)
        small_tasks = _own_work(task, tokens, self.position).small_tasks
        return small_tasks * self.speeds.small_task_seconds
