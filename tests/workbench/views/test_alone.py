"""Every view alone: its numbers, its figure, its files, and its charts in Chromium, offline."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import ipywidgets
import numba
import pandas
import pytest

import browser
import cflow
import cflow_lab
import exploring
from cflow_lab.alone import ALONE
from cflow_lab.report import html_page
from cflow_lab.spreadsheet import as_csv
from cflow_lab.views.quality.train import loss_chart
from cflow_lab.widgets.assembly import descendants
from lab import figures, markup, open_view, settled, words

FIXTURES = Path(__file__).parents[2] / "fixtures"
WITHOUT_CHARTS = {"dag", "one_token", "l1_walk", "scorecard", "train"}


@pytest.fixture(scope="module")
def page():
    browser.require_chromium()
    with browser.laptop_page() as page:
        page.context.set_offline(True)
        yield page


@pytest.fixture
def no_browser(monkeypatch):
    monkeypatch.setattr("choreographer.browsers.Chromium.find_browser", lambda **_: None)


@numba.njit
def by_rows(w, x, y):
    for i in range(len(y)):
        for j in range(len(x)):
            y[i] += w[i, j] * x[j]


@pytest.mark.parametrize("name", ALONE)
def test_each_view_works_alone_and_its_charts_can_be_explored(name, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a retrofit writes a file, and needs a new delay
    options = {"kernels": [by_rows], "shape": (8, 64)} if name == "kernels" else {"dense_delay": 1}
    view = cflow_lab.view(name, "standard" if name == "retrofit" else None, **options)
    title = words(re.search("<h4>.*?</h4>", markup(view))[0])
    assert "cf-error" not in markup(view)
    dropdowns = [w for w in descendants(view) if isinstance(w, ipywidgets.Dropdown)]
    assert all(dropdown.index is not None for dropdown in dropdowns)  # or the browser shows a blank
    view.save("view.html")
    view.save("view.csv")
    if name != "train":  # it has no numbers before it has run
        assert pandas.read_csv("view.csv").shape == view.data.shape
        assert len(view.data) >= (1 if name == "recommend" else 2)  # one point may beat all
    charts = figures(view)
    assert bool(charts) != (name in WITHOUT_CHARTS)
    if charts:
        assert len(view.figure.data) == sum(len(one.data) for one in charts)
    else:
        view.save("view.svg")
        assert title in " ".join(ElementTree.parse("view.svg").getroot().itertext())
    view.close()

    explore_all(page, tmp_path / "view.html", len(charts))
    assert title in " ".join(page.locator("body").inner_text().split())


def explore_all(page, path, count):
    page.goto(path.as_uri())
    assert page.locator("cf-chart").count() == count
    for chart in page.locator("cf-chart").all():
        exploring.explore(chart)


def test_the_reports_charts_can_be_explored(page, workbench, tmp_path):
    """Three exist only in a workbench: the timeline, the speed, and what was tried."""
    bench = workbench(start=True)
    settled(bench, top_k=4)
    open_view(bench, "tried")
    bench.stop()
    (tmp_path / "report.html").write_text(bench.report(), encoding="utf-8")
    explore_all(page, tmp_path / "report.html", 3)


def test_the_charts_of_a_class_and_of_a_training_can_be_explored(page, tmp_path):
    (tmp_path / "class").mkdir()
    shutil.copy(FIXTURES / "version1_machine.json", tmp_path / "class")
    cflow_lab.class_chart(tmp_path / "class").save(tmp_path / "class.html")
    explore_all(page, tmp_path / "class.html", 2)
    loss = loss_chart([(1, 7.5), (2, 6.0), (3, 5.5)], [(3, 5.8)], 4).html()
    (tmp_path / "loss.html").write_text(html_page("", "", {"": [loss]}), encoding="utf-8")
    explore_all(page, tmp_path / "loss.html", 1)


def test_a_chart_grows_with_the_window(page, tmp_path):
    cflow_lab.view("traffic").save(tmp_path / "view.html")
    page.goto((tmp_path / "view.html").as_uri())
    plot = page.locator("cf-chart .nsewdrag").first
    page.set_viewport_size({"width": 800, "height": 600})
    exploring.until(page, lambda: plot.bounding_box()["width"] < 800)
    small = plot.bounding_box()
    page.set_viewport_size({"width": 1366, "height": 1080})
    exploring.until(
        page, lambda: all(plot.bounding_box()[k] > small[k] for k in ("width", "height"))
    )
    page.set_viewport_size({"width": 1366, "height": 768})


def test_a_picture_keeps_the_headline_and_the_users_own_changes(page, tmp_path):
    view = cflow_lab.view("traffic")
    view.figure.update_xaxes(title_text="my own axis")
    for suffix in ("svg", "png", "pdf"):
        view.save(tmp_path / f"view.{suffix}")
    text = " ".join(ElementTree.parse(tmp_path / "view.svg").getroot().itertext())
    assert "my own axis" in text and "A token reads" in text
    assert (tmp_path / "view.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "view.pdf").read_bytes().startswith(b"%PDF")
    cflow_lab.view("dag").save(tmp_path / "dag.png")
    assert (tmp_path / "dag.png").stat().st_size > 10_000  # a blank picture takes far less


def test_without_a_browser_only_a_charts_picture_is_refused(no_browser, tmp_path):
    view = cflow_lab.view("traffic")
    for name in ("view.html", "view.csv"):
        view.save(tmp_path / name)
    cflow_lab.view("dag").save(tmp_path / "dag.svg")
    with pytest.raises(cflow.CflowError, match=r"needs Chrome.*kaleido_get_chrome"):
        view.save(tmp_path / "view.png")
    with pytest.raises(cflow.CflowError, match=r"\.svg, \.png, \.pdf, \.html, \.csv"):
        view.save(tmp_path / "view.jpg")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dag.svg", "view.csv", "view.html"]


def test_a_diagram_says_that_it_has_no_figure():
    with pytest.raises(cflow.CflowError, match="no chart"):
        _ = cflow_lab.view("dag").figure


def test_in_a_script_a_view_that_fails_raises_its_cause(monkeypatch):
    monkeypatch.setenv("MEM_LIMIT", "2000000000")
    with pytest.raises(cflow.CflowError, match="of memory"):
        cflow_lab.view("timeline", size="31b")


def test_a_views_data_are_the_engines_numbers():
    data = cflow_lab.view("misses", size="paper", position=300).data
    misses = cflow.misses(cflow.preset("arch2_4_combined"), position=300, tile=(128, 256))
    assert dict(zip(data.operator, data.l1, strict=True)) == {
        name: levels[0] for name, levels in misses.by_operator.items()
    }


def test_a_spreadsheet_runs_no_name():
    assert as_csv([{"name": "=cmd()", "gain": -1.5}]).splitlines()[1] == "'=cmd(),-1.5"
