"""The workbench as a newcomer meets it: the command, JupyterLab, and real Chromium."""

import json
import os
import re

import pytest
from playwright.sync_api import expect

import browser

PATIENCE = {"timeout": 180_000}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    if not browser.find_chromium() and not os.environ.get("CI"):
        pytest.skip("Chromium is not on the PATH, and CFLOW_CHROMIUM is not set")
    with (
        browser.jupyter_lab(tmp_path_factory.mktemp("home")) as address,
        browser.laptop_page() as page,
    ):
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        browser.open_notebook(page, address)
        browser.run_workbench_cell(page)
        expect(page.locator(".cf-speed h4")).to_contain_text("tok/s", **PATIENCE)
        yield page
    assert [url for url in requests if not url.startswith((address, "blob:", "data:"))] == []


def test_each_knob_changes_the_right_view(page):
    def shows(view, text):
        expect(page.locator(view)).to_contain_text(text, **PATIENCE)

    shows(".cf-text", "Once upon a time")
    browser.choose(page, "size", "paper")
    shows(".cf-dag h4", "6.75 MiB")
    browser.nudge(page, "expert_delay", "ArrowLeft", 2)
    shows(".cf-dag h4", " 9 MiB")
    browser.nudge(page, "dense_delay", "ArrowLeft")
    shows(".cf-dag h4", "16.5 MiB")
    shows(".cf-speed .cf-chart", "δd 0")  # the live chart marks the change
    shows(".cf-traffic h4", "32.5 MiB")
    browser.nudge(page, "top_k", "ArrowRight")
    shows(".cf-traffic h4", re.compile("^35 MiB"))
    shows(".cf-speed .cf-chart", "top-3")
    shows(".cf-misses h4", "128×256")
    graph, misses = (
        page.locator(".cf-dag").inner_html(),
        page.locator(".cf-misses .cf-bars").inner_html(),
    )
    browser.nudge(page, "tile_rows", "ArrowLeft", 4)
    shows(".cf-misses h4", re.compile("^8×256"))
    assert page.locator(".cf-misses .cf-bars").inner_html() != misses
    assert page.locator(".cf-dag").inner_html() == graph


def test_the_notebook_stays_usable_and_stop_works(page):
    page.locator(".jp-CodeCell .cm-content").first.click()
    for key in ("Escape", "a", "Enter"):
        page.keyboard.press(key)
        page.wait_for_timeout(500)
    page.keyboard.insert_text("6 * 7")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".jp-OutputArea-output").first).to_have_text("42", **PATIENCE)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".cf-status")).to_have_text("Stopped.", **PATIENCE)
    page.locator(".cf button", has_text="Start").click()
    expect(page.locator(".cf-status")).to_have_text("Running.", **PATIENCE)


def test_the_state_downloads(page):
    browser.open_tab(page, "Share")
    with page.expect_download() as download:
        page.get_by_text("Save the state as JSON").click()
    assert json.loads(download.value.path().read_text())["settings"]["preset"] == "arch2_4_combined"
