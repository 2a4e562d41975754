"""Regenerate docs/images from a real JupyterLab in Chromium, at 1366×768.

With --lessons it photographs every lesson, screen by screen, into --out instead. Numbers after
--lessons choose some of them.
"""

import argparse
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
import browser  # noqa: E402 - it is shared with the browser tests

# picture -> (its tab, its view, a button to press, the words that show that it is ready)
VIEWS = {
    "tried": ("Results", "Settings tried", "", "the fastest"),
    "compare": ("Results", "Compare two", "Compare with", "the pinned speed"),
    "share": ("Results", "Save and share", "", "This Python"),
    "traffic": ("Bytes and caches", "Bytes", "", "A token reads"),
    "misses": ("Bytes and caches", "Misses", "", "L1 misses come"),
    "tiles": ("Bytes and caches", "Tiles or rows", "", "On the paper's matrix"),
    "l1_walk": ("Bytes and caches", "Inside L1", "", "So far"),
    "timeline": ("Inside a token", "Timeline", "", "Earlier"),
    "experts": ("Inside a token", "Experts chosen", "", "tokens together"),
    "expert_cache": ("Inside a token", "Expert cache", "", "by chance"),
    "divergence": ("Quality", "This model", "", "the original's next token"),
    "next_token": ("Quality", "Next token", "", "Measured after"),
    "sensitivity": ("Quality", "Layers", "", "at best), and layer"),
    "retrofit": ("Quality", "Retrofit", "Retrofit the model", "held-out tokens"),
    "quality": ("Quality", "What delays cost", "", "shipped checkpoints"),
    "machine": ("Hardware", "This computer", "", "One core reads"),
    "what_if": ("Hardware", "What if", "", "Without delays"),
    "fit": ("Hardware", "Will it fit", "", "What was assumed"),
    "claims": ("Claims", "Scorecard", "", "results,"),
    "designs": ("Claims", "SiliconLLM", "", "ternary"),
}
KERNELS_CELL = """import cflow_lab, numba

@numba.njit
def plain(w, x, y):
    for i in range(w.shape[0]):
        for j in range(w.shape[1]):
            y[i] += w[i, j] * x[j]

@numba.njit
def tiled(w, x, y):
    for start in range(0, w.shape[1], 512):
        for i in range(w.shape[0]):
            for j in range(start, min(start + 512, w.shape[1])):
                y[i] += w[i, j] * x[j]

cflow_lab.view("kernels", kernels=[plain, tiled], machine="xeon-e5-2650")"""


def kernels(folder: Path, page: Any, address: str, out: Path) -> None:
    browser.open_new_notebook(page, address, folder, KERNELS_CELL)
    browser.run_workbench_cell(page)
    page.locator(".cf .widget-slider:visible").wait_for()
    page.locator(".cf h4:visible").first.evaluate("title => title.scrollIntoView()")
    page.mouse.move(0, 0)
    page.wait_for_timeout(2000)
    page.screenshot(path=out / "kernels.png")
    page.keyboard.press("Control+s")  # or the browser would ask before it leaves the page
    page.wait_for_timeout(500)


def workbench(page: Any, address: str, out: Path) -> None:
    def wait_for(text: str) -> None:
        page.locator(".cf .cf-panel:visible", has_text=text).first.wait_for()

    def shoot(name: str) -> None:
        page.mouse.move(0, 0)
        page.wait_for_timeout(1200)
        page.screenshot(path=out / f"{name}.png")

    def try_out(**settings: int) -> None:
        for name, value in settings.items():
            browser.type_into(page, name, str(value))
        page.wait_for_timeout(5000)

    browser.open_notebook(page, address)
    wait_for("Written by")
    page.wait_for_timeout(5000)
    try_out(dense_delay=1)
    try_out(expert_delay=2)
    shoot("workbench")
    try_out(dense_delay=0, expert_delay=0, top_k=6)
    try_out(top_k=2)
    browser.open_tab(page, "Results", "Compare two")
    page.get_by_role("button", name="Pin these").click()
    browser.open_tab(page, "Inside a token")
    wait_for("One token took")
    try_out(expert_delay=2)
    for name, (tab, view, label, ready) in VIEWS.items():
        browser.open_tab(page, tab, view)
        if label:
            page.get_by_role("button", name=label).click()
        wait_for(ready)
        shoot(name)


def drafting(page: Any, address: str, out: Path) -> None:
    """The live line crosses the roof. It goes on in the workbench that is open, if there is one."""
    if not page.locator(".cf-scenario").count():
        browser.open_notebook(page, address)
    browser.choose(page, "scenario", "past the roof")
    page.locator(".cf-hint", has_text="is a roof").wait_for()
    page.locator(".cf-speed", has_text="Measured").wait_for()
    page.wait_for_timeout(5000)
    browser.choose(page, "draft", "model")
    page.locator(".cf-drafted").first.wait_for()
    page.mouse.move(0, 0)
    page.wait_for_timeout(7000)
    page.screenshot(path=out / "drafting.png")


def recommendation(page: Any, address: str, out: Path) -> None:
    """A search for the trained model that `drafting` has left open."""
    browser.open_tab(page, "Hardware", "What should I run")
    page.get_by_role("button", name="Search").click()
    page.locator(".cf-recommend", has_text="within the limits").wait_for()
    page.mouse.move(0, 0)
    page.wait_for_timeout(1200)
    page.screenshot(path=out / "recommend.png")


def lessons(numbers: list[int], page: Any, address: str, out: Path) -> None:
    for path in sorted((ROOT / "notebooks").glob("*.ipynb"))[1:]:
        if numbers and int(path.name[:2]) not in numbers:
            continue
        browser.open_notebook(page, address, path.name)
        browser.run_all_cells(page, path)
        panel = page.locator(".jp-NotebookPanel:visible .jp-WindowedPanel-outer")
        for screen in count():
            panel.evaluate(f"panel => panel.scrollTop = {620 * screen}")
            page.wait_for_timeout(400)
            page.screenshot(path=out / f"{path.stem}-{screen}.png")
            # The height is asked for each time, since it grows as cells come into sight.
            if 620 * (screen + 2) > panel.evaluate("panel => panel.scrollHeight"):
                break
        page.keyboard.press("Control+s")
        page.wait_for_timeout(500)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "images")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--window", type=int, nargs=2, default=(1366, 768))
    parser.add_argument("--lessons", type=int, nargs="*", metavar="NUMBER")
    parser.add_argument("--drafting", action="store_true", help="only the last two pictures")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as home,
        browser.jupyter_lab(Path(home), dark=given.dark) as address,
        browser.laptop_page(*given.window) as page,
    ):
        own = partial(kernels, Path(home) / "notebooks")
        tours: list[Any] = [drafting, recommendation]
        if not given.drafting:
            tours = [own, workbench, *tours]
        if given.lessons is not None:
            tours = [partial(lessons, given.lessons)]
        for tour in tours:
            tour(page, address, given.out.resolve())
