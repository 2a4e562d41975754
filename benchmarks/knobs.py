"""What each knob does to the speed and the misses, from the workbench's opening settings.

Run it once as it is and once under `taskset -c 0`. The opening settings are timed again before each
knob, so that a drift of the machine falls on both.
"""

import statistics

import cflow
import cflow_lab

KNOBS: dict[str, dict[str, int]] = {
    "δd = 1": {"dense_delay": 1},
    "δe = 2": {"expert_delay": 2},
    "top-k 6": {"top_k": 6},
    "8×32 tiles": {"tile_rows": 8, "tile_columns": 32},
}
ROUNDS = 3


def report(bench: cflow_lab.Workbench, title: str) -> None:
    print(title)
    for label, changes in KNOBS.items():
        ratios = []
        for _ in range(ROUNDS):
            opening = bench.measure()
            bench.set(**changes)
            moved = bench.measure()
            bench.set(**{name: opening[name] for name in changes})
            ratios.append(moved["tokens_per_second"] / opening["tokens_per_second"])
        print(
            f"  {label:<11} speed {statistics.median(ratios):.2f}× ({min(ratios):.2f} to "
            f"{max(ratios):.2f}) of {opening['tokens_per_second']:.0f} tok/s, measured; "
            f"L1 misses {moved['l1_misses'] / opening['l1_misses']:.2f}×, simulated"
        )


if __name__ == "__main__":
    workbench = cflow_lab.Workbench(scenario="memory wall", start=False)
    print(cflow.machine())
    report(workbench, f"Experts by {workbench.measure()['storage_mode']}")
    workbench.set(storage="ram", activations="int8")
    report(workbench, "Ordinary conditions: RAM, int8")
    workbench.close()
