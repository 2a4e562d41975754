"""What is left of a notebook when its kernel or its page has gone, in JupyterLab and Chromium."""

import re
import subprocess
import sys

import nbformat
import psutil
import pytest
from playwright.sync_api import expect

import browser
import exploring

PATIENCE = {"timeout": 120_000}
LESSON = "05_dag_and_delays.ipynb"  # it has diagrams and charts
FIGURES = ".cf svg.cf-drawing, .cf cf-chart"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    browser.require_chromium()
    home = tmp_path_factory.mktemp("home")
    with browser.jupyter_lab(home) as address:
        yield address, home / "notebooks"


@pytest.fixture
def page(lab):
    with browser.laptop_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        yield page
        shut_down_kernels(page, lab[0])
    outside = [url for url in requests if not url.startswith((lab[0], "blob:", "data:", "file:"))]
    # nbconvert's own page asks for MathJax and require.js, and must do without them.
    assert [url for url in outside if "cdnjs.cloudflare.com" not in url] == []


def shut_down_kernels(page, address):
    page.context.set_offline(False)
    for session in page.request.get(f"{address}/api/sessions?token=test").json():
        page.request.delete(f"{address}/api/sessions/{session['id']}?token=test")


def save(page, path, done):
    page.keyboard.press("Control+s")
    exploring.until(page, lambda: done in path.read_text(encoding="utf-8"))


def assert_figures_are_drawn(page, counts):
    """`counts` says how many each cell has. A notebook draws only the cells that are in sight."""
    for number, count in enumerate(counts):
        if count:
            cell = page.locator(".jp-Cell").nth(number)
            cell.scroll_into_view_if_needed()
            visible = cell.locator(FIGURES).filter(visible=True)
            expect(visible).to_have_count(count, timeout=30_000)
            for figure in visible.all():
                expect(figure.locator("text").first).to_be_visible(**PATIENCE)


def saved_figures(lesson):
    """How many figures each cell's saved outputs hold."""
    counts = []
    for cell in nbformat.read(lesson, as_version=4).cells:
        pages = (output.get("data", {}).get("text/html", "") for output in cell.get("outputs", ()))
        counts.append(len(re.findall('<cf-chart style|<svg class="cf-drawing"', "".join(pages))))
        assert bool(counts[-1]) == (cell.cell_type == "code" and "cflow_lab.view(" in cell.source)
    return counts


def test_a_saved_lesson_shows_its_figures_without_a_kernel_and_as_html_offline(page, lab, tmp_path):
    address, folder = lab
    browser.open_notebook(page, address, LESSON)
    browser.run_all_cells(page, folder / LESSON)
    save(page, folder / LESSON, "Not answered yet")
    counts = saved_figures(folder / LESSON)
    assert_figures_are_drawn(page, counts)  # the live ones, and not their stills as well
    expect(page.get_by_text("Run this cell again").filter(visible=True)).to_have_count(0)

    shut_down_kernels(page, address)
    page.reload()
    assert_figures_are_drawn(page, counts)
    expect(page.get_by_text("model not found").filter(visible=True)).to_have_count(0)

    command = [sys.executable, "-m", "nbconvert", "--to=html", f"--output-dir={tmp_path}"]
    subprocess.run([*command, folder / LESSON], check=True, capture_output=True)
    page.context.set_offline(True)
    page.goto((tmp_path / LESSON).with_suffix(".html").as_uri())
    assert_figures_are_drawn(page, counts)
    exploring.explore(page.locator("cf-chart").first)


@pytest.fixture
def dashboard(page, lab):
    code = "import cflow_lab\ncflow_lab.Workbench('arch2_4_combined')"
    path = browser.open_new_notebook(page, *lab, code)
    browser.run_workbench_cell(page)
    expect(page.locator(".cf-speed")).to_contain_text("Measured", **PATIENCE)
    save(page, path, "cf-still")
    return page


def test_a_dashboard_comes_back_after_a_reload_and_says_when_it_cannot(dashboard, lab):
    page, notice = dashboard, dashboard.get_by_text("Run this cell again to start")
    page.reload()  # the new page has no plotly.js, and has to ask the kernel for it
    expect(page.locator(".cf-live .nsewdrag")).to_be_visible(**PATIENCE)
    expect(notice).to_be_hidden()
    shut_down_kernels(page, lab[0])
    expect(notice).to_be_visible(**PATIENCE)
    expect(page.locator(".cf-status")).to_be_hidden()
    page.reload()
    expect(notice).to_be_visible(**PATIENCE)
    expect(page.get_by_text("model not found").filter(visible=True)).to_have_count(0)


def test_a_dashboard_says_when_its_kernel_has_been_restarted(dashboard):
    dashboard.locator(".lm-MenuBar-item", has_text="Kernel").click()
    dashboard.locator(".lm-Menu-itemLabel").get_by_text("Restart Kernel…", exact=True).click()
    dashboard.locator(".jp-Dialog .jp-mod-accept").click()
    expect(dashboard.get_by_text("Run this cell again to start")).to_be_visible(**PATIENCE)
    expect(dashboard.locator(".cf-status")).to_be_hidden()
    browser.run_workbench_cell(dashboard)
    expect(dashboard.locator(".cf-status")).to_contain_text("Running", **PATIENCE)


def test_the_live_run_stops_with_its_last_page_and_goes_on_with_the_next(dashboard, lab):
    page, address = dashboard, dashboard.url
    children = psutil.Process().children(recursive=True)
    running = (one for one in children if one.status() != psutil.STATUS_ZOMBIE)
    sessions = page.request.get(f"{lab[0]}/api/sessions?token=test").json()
    (name,) = (one["kernel"]["id"] for one in sessions if one["path"].startswith("99"))
    (kernel,) = (one for one in running if name in " ".join(one.cmdline()))

    def is_computing():
        before = sum(kernel.cpu_times()[:2])
        page.wait_for_timeout(2000)
        return sum(kernel.cpu_times()[:2]) - before > 0.1

    assert is_computing()
    page.goto("about:blank")
    assert not all(is_computing() for _ in range(30))
    page.goto(address)
    expect(page.locator(".cf-status")).to_contain_text("Running", **PATIENCE)
    assert any(is_computing() for _ in range(30))


def test_the_live_chart_is_updated_in_place_and_keeps_the_zoom(dashboard):
    chart = dashboard.locator(".cf-live cf-chart")
    expect(chart.locator(".nsewdrag")).to_be_visible(**PATIENCE)
    zoomed, figure = exploring.zoom(chart), chart.get_attribute("figure")
    for _ in range(2):
        exploring.until(dashboard, lambda old=figure: chart.get_attribute("figure") != old)
        figure = chart.get_attribute("figure")
    assert exploring.ranges(chart) == zoomed
