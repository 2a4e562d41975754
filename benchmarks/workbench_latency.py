"""How quickly the workbench answers in Chromium on one CPU, with a cold and a warm kernel cache."""

import gc
import os
import random
import re
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

import cflow_lab
from cflow.host.limits import peak_resident_bytes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import browser

# Times, inside the page, from a key press until the DAG's markup has changed.
_WATCH = """() => {
  globalThis.followed = new Promise((resolve) => addEventListener("keydown", () => {
    const started = performance.now();
    const everything = { subtree: true, childList: true, attributes: true };
    new MutationObserver(() => resolve(performance.now() - started))
      .observe(document.querySelector(".cf-dag svg"), everything);
  }, { once: true, capture: true }));
}"""


# control -> what is typed into it
_KNOBS = {"dense_delay": 1, "expert_delay": 2, "top_k": 6, "tile_rows": 8, "tile_columns": 32}


def peak_megabytes() -> float:
    """The most that the kernel has held."""
    processes = psutil.Process().children(recursive=True)
    running = (p for p in processes if p.status() != psutil.STATUS_ZOMBIE)
    kernel = next(p for p in running if "ipykernel_launcher" in p.cmdline())
    return peak_resident_bytes(kernel.pid) / 1e6


def visit(label: str, home: Path, cache: Path) -> None:
    """JupyterLab and its kernel get one CPU, and are told that they have 2 GB."""
    command = (
        "taskset",
        "-c",
        str(min(os.sched_getaffinity(0))),
        sys.executable,
        "-m",
        "cflow_lab",
    )
    environment = {"NUMBA_CACHE_DIR": str(cache), "MEM_LIMIT": str(2 << 30)}
    with (
        browser.jupyter_lab(home, command=command, environment=environment) as address,
        browser.laptop_page() as page,
    ):
        page.set_default_timeout(300_000)

        def seconds_until(selector: str, text: str | re.Pattern[str] = "") -> str:
            page.locator(selector, has_text=text).first.wait_for()
            return f"{time.perf_counter() - started:.1f} s"

        code = "import cflow_lab\ncflow_lab.Workbench(scenario='memory wall')"
        browser.open_new_notebook(page, address, home / "notebooks", code)
        browser.run_workbench_cell(page)
        started = time.perf_counter()
        print(f"{label}: the DAG after {seconds_until('.cf-dag svg')}")
        print(f"  word of progress after {seconds_until('.cf-speed', 'Fitting')}")
        print(f"  the first live speed after {seconds_until('.cf-speed', 'Measured')}")
        seconds_until(".cf-quality", "Measured")
        print(f"  the live chart after {seconds_until('.cf-live .nsewdrag')}")
        print(f"  all of the screen after {seconds_until('.cf-text', 'Once')}")
        for name, value in _KNOBS.items():
            page.wait_for_timeout(2000)
            browser.in_sight(page, name)
            before = page.locator(".cf-speed .cf-change").inner_text()
            started = time.perf_counter()
            browser.type_into(page, name, str(value))
            page.locator(".cf-speed", has_not_text=before).wait_for()
            speed = seconds_until(".cf-speed", "Measured")
            verdict = seconds_until(".cf-why", re.compile("took it|left the|too busy to tell[^ ]"))
            seconds_until(".cf-misses", "Simulated")
            rest = seconds_until(".cf-quality", "Measured")
            print(f"  {name} {value}: speed after {speed}, verdict after {verdict},", end="")
            print(f" other figures after {rest}")
        delays = []
        for key in ["ArrowRight", "ArrowLeft"] * 6:
            page.wait_for_timeout(700)
            page.evaluate(_WATCH)
            browser.nudge(page, "dense_delay", key)
            delays.append(page.evaluate("followed"))
        print(f"  a new DAG in {statistics.median(delays):.0f} ms, at worst {max(delays):.0f}")
        page.get_by_role("button", name="Try ordinary").click()
        seconds_until(".cf-live", "GB/s")
        seconds_until(".cf-text", "Once")
        page.wait_for_timeout(3000)
        print(f"  the kernel has held at most {peak_megabytes():.0f} MB")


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
            bench = cflow_lab.Workbench(size="tiny")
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
    with tempfile.TemporaryDirectory() as folder:
        for label in ("Cold", "Warm"):
            visit(label, Path(folder) / label, Path(folder) / "kernels")
    churn()
