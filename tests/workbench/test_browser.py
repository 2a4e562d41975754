"""The workbench as a newcomer meets it: the command, JupyterLab, and real Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

import browser
from cflow_lab.views.tabs import TABS

PATIENCE = {"timeout": 180_000}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    browser.require_chromium()
    with (
        browser.jupyter_lab(tmp_path_factory.mktemp("home")) as address,
        browser.laptop_page(1280, 720) as page,
    ):
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        browser.open_notebook(page, address)  # the command runs the first cell
        expect(page.locator(".cf-speed")).to_contain_text("Measured", **PATIENCE)
        yield page
    assert [url for url in requests if not url.startswith((address, "blob:", "data:"))] == []


def shows(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text, **PATIENCE)


def bottom(page, selector):
    return page.locator(selector).evaluate("e => e.getBoundingClientRect().bottom")


def box(page, control):
    return page.locator(f".cf-{control} [type=text]")


def test_the_first_screen_fits_and_each_knob_changes_it(page):
    shows(page, ".cf-text", "Once upon a time")
    shows(page, ".cf-dag h4", "18 steps")
    assert all(bottom(page, part) < 700 for part in (".cf-more", ".cf-token", ".cf-live"))
    page.set_viewport_size({"width": 1366, "height": 768})
    page.wait_for_timeout(1000)
    assert bottom(page, ".cf-dag") < 735  # where JupyterLab's status bar begins
    page.set_viewport_size({"width": 1280, "height": 720})
    browser.nudge(page, "dense_delay", "ArrowRight")
    shows(page, ".cf-dag h4", "12 steps")
    shows(page, ".cf-why", "δd 0 → 1")
    shows(page, ".cf-live", "δd 1")  # the live chart marks the change
    shows(page, ".cf-quality .cf-change", "%")
    browser.nudge(page, "expert_delay", "ArrowRight", 2)
    shows(page, ".cf-dag h4", "7 steps")
    browser.nudge(page, "top_k", "ArrowRight", 4)
    shows(page, ".cf-misses .cf-change", "▲")
    page.get_by_role("button", name="Reset", exact=True).click()
    shows(page, ".cf-misses .cf-change", "at the opening settings")
    shows(page, ".cf-dag h4", "18 steps")  # each panel arrives by itself
    graph = page.locator(".cf-dag svg").inner_html()
    browser.nudge(page, "tile", "ArrowLeft", 3)
    shows(page, ".cf-misses .cf-change", "▲")
    assert page.locator(".cf-dag svg").inner_html() == graph


def test_a_typed_number_is_applied(page):
    page.get_by_role("button", name="Reset", exact=True).click()
    shows(page, ".cf-misses .cf-change", "at the opening settings")
    browser.type_into(page, "tile", "64x256")
    shows(page, ".cf-why", "→ 64")
    browser.type_into(page, "tile_rows", "65")
    shows(page, ".cf-notice", "multiple of 8")
    expect(box(page, "tile_rows")).to_have_value("64")
    browser.toggle_more(page)
    box(page, "expert_delay").select_text()
    page.keyboard.type("0.5\n")
    shows(page, ".cf-notice", re.compile("δe must be a whole number.*not 0.5"))
    expect(box(page, "expert_delay")).to_have_value("0")


def test_a_slider_has_a_name_and_keeps_every_key_press(page):
    track = page.get_by_role("slider", name="top-k")
    track.press("Home")
    expected = 1
    for step in [1] * 6 + [-1] * 4 + [1] * 3 + [-1] * 2:
        page.keyboard.press("ArrowRight" if step > 0 else "ArrowLeft")
        page.wait_for_timeout(40)  # answers to earlier presses arrive meanwhile
        expected += step
        assert track.get_attribute("aria-valuetext") == str(expected)
    page.locator('[data-click="node:experts.0"]').click()
    shows(page, ".cf-node", "4 of 8 experts")
    browser.type_into(page, "top_k", "2")
    shows(page, ".cf-node", "2 of 8 experts")


def test_a_node_answers_to_the_mouse_and_to_the_keyboard(page):
    page.locator('[data-click="node:experts.1"]').click()
    shows(page, ".cf-node", re.compile(r"experts.1: 2 of 8 experts.*misses.*measured"))
    page.locator('[data-click="node:attention.4"]').press("Enter")
    shows(page, ".cf-node", "attention.4: query")
    page.keyboard.press("Enter")  # the redrawn node has kept the keyboard
    shows(page, ".cf-node", "Click a block")


def test_a_second_click_delays_a_node_and_a_third_undoes_it(page):
    page.get_by_role("button", name="Reset", exact=True).click()
    shows(page, ".cf-misses .cf-change", "at the opening settings")
    page.locator('[data-click="node:dense.3"]').dblclick()
    shows(page, ".cf-controls", "δd is 1 in layer 3.")
    page.locator('[data-click="node:experts.1"]').press("Enter")
    shows(page, ".cf-node", "Delay it")
    page.keyboard.press("Enter")
    shows(page, ".cf-controls", "δe is 1 in layer 1.")
    expect(page.locator(".cf-badge")).to_have_count(2)
    page.keyboard.press("Enter")
    expect(page.locator(".cf-badge")).to_have_count(1)
    page.locator('[data-click="node:dense.3"]').click()
    page.get_by_role("button", name="Remove its delay").click()
    shows(page, ".cf-dag h4", "18 steps")


def test_a_click_on_a_row_goes_back(page):
    browser.type_into(page, "top_k", "5")
    browser.open_tab(page, "Results", "Settings tried")
    shows(page, ".cf-here", "top-k 5")
    page.locator('[data-click="go:1:row"]').click()
    expect(box(page, "top_k")).to_have_value("2", **PATIENCE)


def test_the_same_state_file_loads_twice(page, tmp_path):
    browser.open_tab(page, "Results", "Save and share")
    with page.expect_download() as download:
        page.get_by_text("Save settings").click()
    download.value.save_as(tmp_path / "state.json")
    assert json.loads((tmp_path / "state.json").read_text())["settings"]["size"] == "wall"
    for _ in range(2):
        browser.type_into(page, "position", "1000")
        shows(page, ".cf pre", "position=1000")
        with page.expect_file_chooser() as chooser:
            page.get_by_text("Load settings").click()
        chooser.value.set_files(tmp_path / "state.json")
        shows(page, ".cf pre", "position=64")


def test_will_it_fit_answers_for_a_typed_model_and_a_data_sheet(page):
    browser.open_tab(page, "Hardware", "Will it fit?")
    answer = ".cf-fit ~ .cf-panel"
    shows(page, answer, "fits on this computer")
    browser.type_into(page, "fit-model", "arch1")
    browser.choose(page, "machine", "a data sheet…")
    shows(page, answer, "Yes, arch1 fits on the described machine")
    assert page.locator(answer).evaluate("e => e.getBoundingClientRect().bottom") < 720
    browser.type_into(page, "ram_gb", "0.1")
    shows(page, answer, "No, arch1 does not fit")


def test_no_button_or_tab_name_is_clipped_on_a_small_laptop(page):
    clipped = """elements => elements
        .filter(e => e.offsetParent)
        .filter(e => {
          const [own, whole] = [e, e.closest(".cf")].map(one => one.getBoundingClientRect().right);
          return e.scrollWidth > e.clientWidth + 1 || own > whole + 1;
        })
        .map(e => e.textContent)"""
    parts = page.locator(".cf button, .cf .lm-TabBar-tabLabel, .cf .widget-label")
    expect(page.locator(".jp-FileBrowser")).to_be_visible()
    for tab in TABS:
        for label, _ in tab.views.values():
            browser.open_tab(page, tab.title, label)
            expect(page.locator(".cf .widget-tab .cf-panel:visible").first).to_be_visible()
            assert parts.evaluate_all(clipped) == []
    browser.open_tab(page, "Overview")


def test_the_notebook_stays_usable_and_stop_works(page):
    page.locator(".jp-CodeCell .cm-content").first.click()
    for key in ("Escape", "a", "Enter"):
        page.keyboard.press(key)
        page.wait_for_timeout(500)
    page.keyboard.insert_text("6 * 7")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".jp-OutputArea-output").first).to_have_text("42", **PATIENCE)
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.locator(".cf-status")).to_have_text("Stopped.", **PATIENCE)
    page.locator(".cf button", has_text="Start").click()
    expect(page.locator(".cf-status")).to_have_text("Running.", **PATIENCE)
