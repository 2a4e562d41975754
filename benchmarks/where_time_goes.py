"""Where a step's time goes: each operator's share and speed, waiting, and Python. All measured.

A share counts the time of all the workers. An operator's GB/s is the bytes of weights that one
token reads, over the operator's share of the step, so it compares directly with the memory roof.
With several tokens in a step, a mixture reads more experts than that.
"""

import argparse
import time
from collections import Counter

import numpy as np

import cflow
from cflow.host.limits import room_bytes
from cflow.plan.planner import make_plan
from cflow.runtime.executor import Executor
from cflow.runtime.program import Program
from cflow.runtime.step_size import prompt_plan

WAITING, PYTHON = "waiting", "Python, and starting the step"


def task_names(executor: Executor, program: Program) -> list[str]:
    return [
        f"{executor.graph[task.node].kind} {task.operator} {task.quant}".strip()
        for task in program.plan.tasks
    ]


def traced_step(
    executor: Executor, program: Program, ids: list[int], position: int, first_output: int
) -> np.ndarray:
    """In seconds of the step: each task's time, then the waiting, then all that is outside it."""
    tokens = [(token, position + n, 0) for n, token in enumerate(ids)]
    first_ticks, started = executor.workers.ticks(), time.perf_counter()
    if program is executor.decoder:
        executor.decode(*tokens[0])
    else:
        executor.run(program, [tokens], first_output)
    seconds, ticks = time.perf_counter() - started, executor.workers.ticks() - first_ticks
    _, starts, ends = program.trace.T
    shards = [task.shards for task in program.plan.tasks]
    tasks = np.repeat(np.arange(len(shards)), shards)
    busy = np.bincount(tasks, ends - starts) / executor.options.threads
    compiled = ends.max() - starts.min()
    return np.append(busy, [compiled - busy.sum(), ticks - compiled]) * seconds / ticks


def report(
    executor: Executor, program: Program, depth: int, seconds: float, first_output: int = 0
) -> None:
    plan, generator = program.plan, np.random.default_rng(0)
    program.set_tracing(True)
    deadline = time.perf_counter() + seconds
    steps: list[np.ndarray] = []
    while len(steps) < 3 or time.perf_counter() < deadline:
        ids = generator.integers(plan.ports[0].vocab_size, size=plan.tokens).tolist()
        steps.append(traced_step(executor, program, ids, depth, first_output))
    program.set_tracing(False)
    # The faster half of the steps leaves out those that page faults or other programs held up.
    typical = np.mean(sorted(steps, key=np.sum)[: len(steps) // 2], axis=0)

    names = task_names(executor, program)
    spent: dict[str, float] = dict.fromkeys([*names, WAITING, PYTHON], 0.0)
    for name, part in zip([*names, WAITING, PYTHON], typical, strict=True):
        spent[name] += part
    tasks, weight_bytes = Counter(names), Counter[str]()
    for name, task in zip(names, plan.tasks, strict=True):
        weight_bytes[name] += task.weight_bytes
    total = typical.sum()
    print(
        f"\nA step of {plan.tokens} at depth {depth}: {1e3 * total:.3f} ms, "
        f"{plan.tokens / total:.1f} tok/s, {weight_bytes.total() / total / 1e9:.1f} GB/s"
    )
    print(f"{'':32}{'tasks':>6}{'µs':>10}{'share':>8}{'GB/s':>8}")
    for name, part in sorted(spent.items(), key=lambda item: -item[1]):
        speed = f"{weight_bytes[name] / part / 1e9:8.1f}" if weight_bytes[name] else ""
        print(f"{name:32}{tasks[name] or '':>6}{1e6 * part:10.1f}{part / total:8.1%}{speed}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--depth", type=int, default=64, help="tokens in the KV cache")
    parser.add_argument("--rows", type=int, nargs="*", default=[1], help="tokens in a step")
    parser.add_argument("--prompt", action="store_true", help="also a step of a prompt")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each table")
    args = parser.parse_args()
    for source in args.models:
        model = cflow.load(source)
        with (
            cflow.Engine(model, threads=args.threads, context=args.depth + 256) as engine,
            engine.take_over() as executor,
        ):
            print(f"\n{model.spec.name} on {engine.threads} threads (measured, with tracing on)")
            list(executor.forward([(0, at, 0) for at in range(args.depth)], args.depth))
            parts = executor.graph, executor.packed.layout, executor.options
            for rows in args.rows:
                program = executor.bind(make_plan(*parts, rows)) if rows > 1 else executor.decoder
                report(executor, program, args.depth, args.seconds)
            if args.prompt:  # only its last token needs logits
                program = executor.bind(prompt_plan(*parts, 0, room_bytes()))
                report(executor, program, args.depth, args.seconds, program.plan.tokens - 1)
