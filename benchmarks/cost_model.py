"""The cost model's error, over sizes, delays, top-k, threads and storage.

It is calibrated on microbenchmarks alone. A shared machine's speed drifts from second to second,
so calibration and measurement take three turns each, and their medians are compared.
"""

import statistics
import time
from itertools import product
from typing import Any

import cflow
from cflow.measure.workload import EngineRunner, Workload

WIRINGS: list[dict[str, Any]] = [
    {"dense_delay": 0, "expert_delay": 0},
    {"dense_delay": 1, "expert_delay": 2},
    {"dense_delay": 1, "expert_delay": 2, "top_k": 4},
]
ENGINES: list[dict[str, Any]] = [
    {"threads": 1},
    {"threads": 2},
    {"threads": 1, "storage": "disk"},
    {"threads": 2, "storage": "disk_blocking"},
]


def one_turn(base: cflow.Model, machine: Any) -> dict[str, tuple[float, float]]:
    """(predicted, measured) tokens a second, by setting."""
    results = {}
    for wiring, options in product(WIRINGS, ENGINES):
        model = base.replace(quant=None, head_quant=None, **wiring)
        with cflow.Engine(model, context=16, **options) as engine:
            runner = EngineRunner(engine, Workload(8))
            speeds = list[float]()
            deadline = time.perf_counter() + 0.2
            while len(speeds) < 2 or time.perf_counter() < deadline:
                runner.vary()
                speeds.append(runner())
        predicted = cflow.predict(model, machine=machine, position=4, **options)
        results[f"{wiring} {options}"] = predicted.tokens_per_second, statistics.median(speeds[1:])
    return results


def main() -> None:
    errors: dict[str, float] = {}
    for size in ("tiny", "paper", "large", "deep"):
        base = cflow.random_model(cflow.preset("standard", size=size))
        for storage in ("ram", "disk"):  # lay the weights out before anything is timed
            cflow.Engine(base, storage=storage).close()
        turns = [one_turn(base, machine=cflow.measure_machine().machine) for _ in range(3)]
        for setting in turns[0]:
            predicted, measured = (
                statistics.median(turn[setting][n] for turn in turns) for n in (0, 1)
            )
            name = f"{size} {setting}"
            errors[name] = predicted / measured - 1
            print(
                f"{predicted:9,.1f} predicted {measured:9,.1f} measured {errors[name]:+5.0%}  "
                f"{name}",
                flush=True,
            )
    worst = max(errors, key=lambda name: abs(errors[name]))
    print(
        f"{len(errors)} configurations. Median error "
        f"{statistics.median(map(abs, errors.values())):.1%}."
    )
    for label, on_disk in (("RAM", False), ("disk", True)):
        own = [abs(e) for name, e in errors.items() if ("disk" in name) == on_disk]
        print(f"From {label}: {statistics.median(own):.1%}")
    print(f"Worst: {errors[worst]:+.0%}, {worst}")
    for activations in ("f32", "int8"):
        prediction = cflow.predict(
            cflow.preset("arch2_4_combined", size="31b"),
            machine="r6i.8xlarge",
            activations=activations,
        )
        print(
            f"The paper's server, 31b, {activations} activations: {prediction}. The paper "
            "measured 5.94."
        )


if __name__ == "__main__":
    main()
