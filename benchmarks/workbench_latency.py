"""How quickly the workbench answers in Chromium, warm, and as on Binder: one CPU, a cold cache."""

import gc
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

import cflow_lab

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import browser

# Times, inside the page, from a key press until the DAG's markup has changed.
_WATCH = """() => {
  globalThis.followed = new Promise((resolve) => addEventListener("keydown", () => {
    const started = performance.now();
    new MutationObserver(() => resolve(performance.now() - started))
      .observe(document.querySelector(".cf-dag"), { subtree: true, childList: true });
  }, { once: true, capture: true }));
}"""


def kernel_megabytes() -> float:
    kernels = [
        p for p in psutil.Process().children(recursive=True) if "ipykernel_launcher" in p.cmdline()
    ]
    return float(kernels[0].memory_info().rss / 1e6)


def visit(label: str, home: Path, prefix: list[str], environment: dict[str, str]) -> None:
    command = (*prefix, sys.executable, "-m", "cflow_lab")
    with (
        browser.jupyter_lab(home, command=command, environment=environment) as address,
        browser.laptop_page() as page,
    ):
        browser.open_notebook(page, address)
        browser.run_workbench_cell(page)
        started = time.perf_counter()
        page.locator(".cf-dag svg").wait_for()
        drawn = time.perf_counter() - started
        page.locator(".cf-speed h4", has_text="tok/s").wait_for()
        print(
            f"{label}: the DAG after {drawn:.1f} s, the first live figure after "
            f"{time.perf_counter() - started:.1f} s"
        )
        delays = []
        for key in ["ArrowRight", "ArrowLeft"] * 6:
            page.wait_for_timeout(700)
            page.evaluate(_WATCH)
            browser.nudge(page, "dense_delay", key)
            delays.append(page.evaluate("followed"))
        print(
            f"  the DAG follows δd in {statistics.median(delays):.0f} ms, at worst "
            f"{max(delays):.0f}; the kernel holds {kernel_megabytes():.0f} MB"
        )
        browser.choose(page, "size", "large")
        page.locator(".cf-speed .cf-chart", has_text="large").wait_for()
        started = time.perf_counter()
        page.get_by_role("button", name="Stop").click()
        page.locator(".cf-status", has_text="Stopped.").wait_for()
        print(
            f"  at large size: {kernel_megabytes():.0f} MB, and Stop takes "
            f"{time.perf_counter() - started:.2f} s"
        )


def churn() -> None:
    """500 random changes during decode, over 20 workbenches that are opened and closed."""
    dice = random.Random(0)
    sizes = []
    choices: dict[str, list[Any]] = {
        "dense_delay": [0, 1, 2, 5],
        "expert_delay": [0, 1, 2, 5],
        "top_k": [1, 2, 8],
        "threads": [1, 2, 3],
        "tile_rows": [8, 128],
        "size": ["tiny", "tiny", "paper"],
        "storage": ["ram", "disk"],
    }
    for _ in range(5):
        for _ in range(4):
            bench = cflow_lab.Workbench()
            for name in dice.choices(list(choices), k=25):
                bench.set(**{name: dice.choice(choices[name])})
                time.sleep(dice.random() / 15)
            bench.close()
        time.sleep(1)
        gc.collect()
        sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
    print(
        f"Resident MB after each 100 changes: {', '.join(sizes)}; threads left: "
        f"{threading.active_count() - 1}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryDirectory() as warm:
        cache = {"NUMBA_CACHE_DIR": str(Path(cold) / "kernels")}
        one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        visit("One CPU, 2 GB, cold", Path(cold), one_cpu, cache | {"MEM_LIMIT": str(2 << 30)})
        visit("Warm", Path(warm), [], cache)
    churn()
