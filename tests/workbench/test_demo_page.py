"""An exported demo in Chromium, offline, against a workbench and the engine."""

import dataclasses
import datetime
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import browser
import cflow
import exploring
from cflow.host.machine import machine
from cflow.measure.steps import StepTimer
from cflow_lab.cli import main
from cflow_lab.session import questions, results
from lab import MARKUP, click, markup, press, settled, words

CPU = f"</script>{MARKUP} {{{{ 7 * 7 }}}} & Söhne"
GRID = ["--dense-delay=1", "--expert-delay=2", "--top-k=1", "--tile=row_major", "--rounds=2"]
LINK = "#dense_delay=1&expert_delay=2&top_k=1&tile=row_major&storage=ram"
OPENING = 0, 0, 2, (128, 256), "disk"


def true_speed(setting):
    """In tokens a second. δe changes nothing."""
    dense_delay, _, top_k, tile, storage = setting
    return (
        20
        * (1 + dense_delay / 2)
        * 2
        / top_k
        * (0.8 if tile == "row_major" else 1)
        * (1.1 if storage == "ram" else 1)
    )


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """The file, and the settings of each turn. The timer's speeds are known, and drift."""
    browser.require_chromium()
    path = tmp_path_factory.mktemp("demo") / "a démo.html"
    made = SimpleNamespace(path=path, url=path.as_uri(), samples=[], began=datetime.date.today())

    def known(timer, _):
        spec, options = timer.engine.model.spec, timer.engine.options
        made.samples.append(
            (spec.dense_delay, spec.expert_delay, spec.top_k, options.tile, options.storage)
        )
        return true_speed(made.samples[-1]) * (1 + len(made.samples) / 2000)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepTimer, "speed", known)
        patch.setattr(questions, "_QUALITY_WORK", 0)  # as for the tests' workbenches
        patch.setattr(results, "machine", lambda: dataclasses.replace(machine(), name=CPU))
        assert main(["demo", str(path), *GRID]) == 0
    return made


@pytest.fixture(scope="module")
def offline_page(export):
    with browser.laptop_page() as page:
        page.context.set_offline(True)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))  # such as a blocked load
        yield page
    fetched = {url.partition("#")[0] for url in requests if not url.startswith("blob:")}
    assert fetched == {export.url}
    assert errors == []


@pytest.fixture
def page(offline_page, export):
    offline_page.set_viewport_size({"width": 1366, "height": 768})
    open_afresh(offline_page, export.url)
    return offline_page


def open_afresh(page, url):
    page.goto("about:blank")
    page.goto(url)


def shown(page, selector):
    return words(page.locator(selector).inner_html())


def knobs(page):
    return page.locator(".cf-knob b").all_inner_texts()


def assert_shows_the_speed_of(page, setting):
    """The drift falls on both sides of a ratio, and the ratio agrees with the two speeds."""
    opening = (*OPENING[:-1], setting[-1])
    ratio = true_speed(setting) / true_speed(opening)
    speed, change = float(shown(page, ".cf-speed .cf-big")), shown(page, ".cf-speed .cf-change")
    if setting == opening:
        assert change == "at the opening settings" and 20 < speed < 30
    else:
        assert f"{ratio:.2f}×" in change
        assert speed / float(change.split()[-1]) == pytest.approx(ratio, rel=0.01)


def test_each_knob_shows_the_numbers_of_the_workbench(page, export, workbench):
    bench = workbench(scenario="memory wall", disk_gb_per_second=1.0)
    seen = []

    def agrees(*setting):
        """All but the speed is the same on every run. That has to be what the timer gave."""
        on_screen = settled(bench)
        page_parts = [".cf-misses", ".cf-quality > div:first-child", ".cf-quality .cf-change"]
        for part in (*page_parts, "#dag", "#story", "#hint"):
            assert shown(page, part) and shown(page, part) in on_screen, part
        assert_shows_the_speed_of(page, setting)
        seen.append(shown(page, "#cards"))

    agrees(0, 0, 2, (128, 256), "disk")
    page.get_by_label("δd", exact=True).press("ArrowRight")
    bench.set(dense_delay=1)
    agrees(1, 0, 2, (128, 256), "disk")
    assert shown(page, "#sentence").startswith("δd 0 → 1")

    slider = page.get_by_label("δe", exact=True)
    slider.click(position={"x": slider.bounding_box()["width"] - 3, "y": 12})
    bench.set(expert_delay=2)
    agrees(1, 2, 2, (128, 256), "disk")
    assert shown(page, "#sentence").startswith("δd 0 → 1, δe 0 → 2")

    page.keyboard.press("Tab")
    page.keyboard.press("Home")
    bench.set(top_k=1)
    agrees(1, 2, 1, (128, 256), "disk")

    box = page.get_by_label("tile size").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 8, box["y"] + 12)
    page.mouse.down()
    page.mouse.move(box["x"], box["y"] + 12, steps=4)
    page.mouse.up()
    bench.set(row_major=True)
    agrees(1, 2, 1, "row_major", "disk")

    page.get_by_role("button", name="Try ordinary").click()
    press(bench, "Try ordinary")
    agrees(0, 0, 2, (128, 256), "ram")
    for knob, key in (("δd", "End"), ("δe", "End"), ("top-k", "Home"), ("tile size", "Home")):
        page.get_by_label(knob, exact=True).press(key)
    bench.set(dense_delay=1, expert_delay=2, top_k=1, row_major=True)
    agrees(1, 2, 1, "row_major", "ram")
    assert len(set(seen)) == 7
    assert page.url == export.url + LINK

    page.locator('[data-click="node:experts.1"]').press("Enter")
    click(bench, "node:experts.1")
    facts, _, time = shown(page, "#node").rpartition(";")
    assert "1 of 8 experts" in facts and facts in words(markup(bench))
    assert re.fullmatch(r" [\d.]+ [µm]s \(recorded\)\.", time)

    misses = cflow.misses(bench._session.current.model, position=64, tile="row_major", threads=1)
    number, unit = shown(page, ".cf-misses .cf-big").split()
    scale = {"k": 1e3, "M": 1e6}[unit]
    assert float(number) * scale == pytest.approx(misses.l1, abs=50 if unit == "k" else 5000)


def test_only_a_move_that_changes_the_speed_is_called_a_change(page, export):
    open_afresh(page, f"{export.url}#expert_delay=2")
    assert "about the same" in shown(page, "#sentence")
    assert page.locator(".cf-speed :is(.cf-better, .cf-worse)").count() == 0
    open_afresh(page, f"{export.url}#dense_delay=1")
    assert page.locator(".cf-speed .cf-better").count() == 1


def test_its_charts_can_be_explored_offline_and_follow_the_knobs(page, export):
    assert export.path.stat().st_size < 8e6
    page.get_by_label("δd", exact=True).press("ArrowRight")
    expect(page.locator("#chart cf-chart")).to_contain_text("the opening settings")
    expect(page.locator("cf-chart")).to_have_count(2)
    for chart in page.locator("cf-chart").all():
        exploring.explore(chart)


def test_a_link_leads_to_its_setting_and_back_undoes_a_move(page, export):
    open_afresh(page, export.url + LINK)
    assert knobs(page) == ["1", "2", "1", "row-major"]
    assert_shows_the_speed_of(page, (1, 2, 1, "row_major", "ram"))
    linked = shown(page, ".cf-speed .cf-big")
    page.get_by_role("button", name="Reset", exact=True).click()
    assert knobs(page) == ["0", "0", "2", "128×256"]
    page.go_back()
    expect(page.locator("#storage")).to_have_text("Back to the slow disk, f32")
    assert shown(page, ".cf-speed .cf-big") == linked
    page.go_forward()
    expect(page.locator(".cf-speed")).to_contain_text("at the opening settings")


@pytest.mark.parametrize("bad", ["top_k=7", "%E0%A4%A", "constructor=1", f"tile={MARKUP}"])
def test_the_bad_part_of_a_link_is_named_and_ignored(page, export, bad):
    open_afresh(page, f"{export.url}#{bad}&dense_delay=1")
    assert knobs(page) == ["1", "0", "2", "128×256"]
    expect(page.get_by_role("alert")).to_contain_text(bad if "=" in bad else "no recording")
    assert page.locator("img").count() == 0
    page.get_by_label("top-k").press("ArrowLeft")
    expect(page.locator("#problem")).to_be_hidden()


def test_it_says_where_and_when_it_was_recorded(page, export):
    label = page.locator("#recorded").inner_text()
    assert label.startswith(f"Recorded on {CPU}, on ") and "emulated disk" in label
    date = datetime.date.fromisoformat(re.search(r"\d{4}-\d\d-\d\d", label)[0])
    assert export.began <= date <= datetime.date.today()
    assert page.locator("img").count() == 0
    every_piece = export.path.read_text(encoding="utf-8").partition('<script id="recording"')[2]
    assert not re.search(r"\blive\b|just now|Measured|\(measured\)", every_piece)


def test_it_fits_a_laptop_and_a_phone_in_both_themes(page):
    assert page.locator("main").evaluate("e => e.getBoundingClientRect().bottom") < 660
    ink = "e => parseInt(getComputedStyle(e).color.slice(4))"
    assert page.locator("body").evaluate(ink) < 64
    page.emulate_media(color_scheme="dark")
    assert page.locator("body").evaluate(ink) > 192
    page.emulate_media(color_scheme="light")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
