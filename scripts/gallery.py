"""Regenerate docs/images from a real JupyterLab in Chromium, at 1366×768.

With --lessons it photographs every lesson, screen by screen, into --out instead.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
import browser  # noqa: E402 - it is shared with the browser tests

# tab -> (a button to press, the words that show that it is ready)
TABS = {
    "Misses": ("", "On the paper's own matrix"),
    "Tiles": ("Simulate and time", "Across tile shapes"),
    "Experts": ("", "Each token reads"),
    "Machine": ("", "Reading slows"),
    "Timeline": ("Record a token", "One token took"),
    "What if": ("", "Without delays:"),
    "Compare": ("Compare with", "the pinned speed"),
    "Quality": ("", "shortens the path"),
    "Train": ("", "M parameters"),
    "Claims": ("", "claims:"),
    "Others": ("", "SiliconLLM: ternary"),
    "Share": ("", "This Python"),
}


def workbench(page: Any, address: str, out: Path) -> None:
    def shoot(name: str) -> None:
        page.mouse.move(0, 0)
        page.wait_for_timeout(1200)
        page.screenshot(path=out / f"{name.lower().replace(' ', '_')}.png")

    browser.open_notebook(page, address)
    browser.run_workbench_cell(page)
    page.locator(".cf-speed h4", has_text="tok/s").wait_for()
    page.wait_for_timeout(3000)
    browser.nudge(page, "top_k", "ArrowRight")
    page.wait_for_timeout(2000)
    browser.nudge(page, "top_k", "ArrowLeft")
    page.wait_for_timeout(2500)
    shoot("workbench")
    page.keyboard.press("Control+b")  # folds the file browser away
    browser.choose(page, "scenario", "Hiding the disk behind δe")
    page.locator(".cf .widget-html", has_text="Experts come by").wait_for()
    page.locator(".cf-misses h4").wait_for()
    browser.open_tab(page, "Compare")
    page.get_by_role("button", name="Pin this").click()
    browser.open_tab(page, "Overview")
    page.wait_for_timeout(3000)
    browser.nudge(page, "expert_delay", "ArrowRight", 2)
    page.wait_for_timeout(7000)
    shoot("disk")
    for tab, (label, ready) in TABS.items():
        browser.open_tab(page, tab)
        if label:
            page.get_by_role("button", name=label).click()
        page.locator(".cf .widget-html:visible", has_text=ready).first.wait_for()
        page.locator(".jp-WindowedPanel-outer").evaluate("panel => panel.scrollTop = 76")
        shoot(tab)


def lessons(page: Any, address: str, out: Path) -> None:
    for path in sorted((ROOT / "notebooks").glob("*.ipynb"))[1:]:
        browser.open_notebook(page, address, path.name)
        page.locator(".lm-MenuBar-item", has_text="Run").click()
        page.locator(".lm-Menu-itemLabel").get_by_text("Run All Cells", exact=True).click()
        page.locator(".jp-NotebookPanel:visible").get_by_text("Not answered yet").last.wait_for()
        panel = page.locator(".jp-NotebookPanel:visible .jp-WindowedPanel-outer")
        for screen in range(panel.evaluate("panel => panel.scrollHeight") // 620):
            panel.evaluate(f"panel => panel.scrollTop = {620 * screen}")
            page.wait_for_timeout(400)
            page.screenshot(path=out / f"{path.stem}-{screen}.png")
        page.keyboard.press("Control+s")
        page.wait_for_timeout(500)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "images")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--lessons", action="store_true")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as home,
        browser.jupyter_lab(Path(home), dark=given.dark) as address,
        browser.laptop_page() as page,
    ):
        (lessons if given.lessons else workbench)(page, address, given.out.resolve())
