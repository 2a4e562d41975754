"""A real JupyterLab in a real Chromium, for the browser tests, the gallery and the UI benchmark."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import nbformat
import pytest
from playwright.sync_api import sync_playwright

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    return os.environ.get("CFLOW_CHROMIUM") or next(filter(None, map(shutil.which, names)), None)


@contextmanager
def jupyter_lab(home, *, dark=False, command=(sys.executable, "-m", "cflow_lab"), environment=None):
    """Starts `cflow-lab` as a user would, with settings of its own. Yields its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = home / "settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "themes.jupyterlab-settings").write_text(
        json.dumps({"theme": f"JupyterLab {'Dark' if dark else 'Light'}"})
    )
    (settings / "notification.jupyterlab-settings").write_text(
        json.dumps({"fetchNews": "false", "checkForUpdates": False})
    )
    variables = os.environ | {
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces"),
    }
    options = [
        "--no-browser",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--IdentityProvider.token=test",
        "--LabApp.extension_manager=readonly",
    ]
    address = f"http://127.0.0.1:{port}"
    with (home / "jupyter.log").open("w") as log:
        arguments = [*command, "lab", "--folder", str(home / "notebooks"), "--", *options]
        server = subprocess.Popen(
            arguments, env=variables | (environment or {}), stdout=log, stderr=log, cwd=home
        )
    try:
        _wait_for(address, server, home / "jupyter.log")
        yield address
    finally:
        server.terminate()
        server.wait(60)


def _wait_for(address, server, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        assert server.poll() is None, log.read_text()
        try:
            return direct.open(f"{address}/api", timeout=5).close()
        except OSError:
            time.sleep(0.2)
    raise TimeoutError(log.read_text())


@contextmanager
def laptop_page(width=1366, height=768):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


def open_notebook(page, address, name=None):
    """Without a name, it opens whatever the command opens by itself."""
    page.goto(f"{address}/{f'lab/workspaces/{name[:2]}/tree/{name}' if name else ''}?token=test")
    page.locator(".jp-NotebookPanel:visible .jp-Cell").first.wait_for()
    for _ in range(2):  # it says so for a moment before the kernel has really started
        page.locator("#jp-main-statusbar").get_by_text("| Idle").wait_for()
        page.wait_for_timeout(1000)


def open_new_notebook(page, address, folder, code):
    """A notebook of one cell, which is not run by itself."""
    kernel = {"name": "python3", "display_name": "Python 3"}
    cells = [nbformat.v4.new_code_cell(code)]
    path = folder / "99_one_cell.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    open_notebook(page, address, path.name)
    return path


def run_workbench_cell(page):
    page.locator(".jp-NotebookPanel:visible .jp-CodeCell .cm-content").first.click()
    page.keyboard.press("Control+Enter")


def in_sight(page, control):
    """The control's element. If it is behind More settings, that is opened."""
    found = page.locator(f".cf-{control}")
    found.wait_for(state="attached")
    if page.locator(f".cf-more:not(:has(.jupyter-widget-Collapse-open)) .cf-{control}").count():
        toggle_more(page)
    return found


def toggle_more(page):
    page.locator(".cf-more .jupyter-widget-Collapse-header").click()


def nudge(page, control, key, times=1):
    """Move a slider with the keyboard."""
    track = in_sight(page, control).get_by_role("slider")
    for _ in range(times):
        track.press(key)


def choose(page, control, label):
    in_sight(page, control).locator("select").select_option(label=label)


def type_into(page, control, text):
    in_sight(page, control).get_by_role("textbox").fill(text)
    page.keyboard.press("Enter")


def open_tab(page, title, view=""):
    page.locator(".cf .lm-TabBar-tab", has_text=title).click()
    if view:
        page.locator(".cf-choices button:visible", has_text=view).click()


def require_chromium():
    if not find_chromium() and not os.environ.get("CI"):
        pytest.skip("Chromium is not on the PATH, and CFLOW_CHROMIUM is not set")


def run_all_cells(page, lesson):
    page.locator(".lm-MenuBar-item", has_text="Run").click()
    page.locator(".lm-Menu-itemLabel").get_by_text("Run All Cells", exact=True).click()
    exercises = lesson.read_text(encoding="utf-8").count("cflow_lab.check(")
    unanswered = page.locator(".jp-NotebookPanel:visible").get_by_text("Not answered yet")
    unanswered.nth(exercises - 1).wait_for(state="attached")
