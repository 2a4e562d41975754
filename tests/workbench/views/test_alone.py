import re
from xml.etree import ElementTree

import ipywidgets
import pandas
import pytest

import cflow
import cflow_lab
from cflow_lab.alone import ALONE
from cflow_lab.spreadsheet import as_csv
from cflow_lab.widgets.frame import descendants
from lab import markup, words


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONE)
def test_each_view_works_alone_and_saves_without_a_browser(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a retrofit writes a file, and needs a new delay
    view = cflow_lab.view(name, "standard" if name == "retrofit" else None, dense_delay=1)
    title = words(re.search("<h4>.*?</h4>", markup(view))[0])
    assert "cf-error" not in markup(view)
    dropdowns = [w for w in descendants(view) if isinstance(w, ipywidgets.Dropdown)]
    assert all(dropdown.index is not None for dropdown in dropdowns)  # or the browser shows a blank
    for suffix in (".svg", ".html", ".csv"):
        view.save(tmp_path / f"view{suffix}")
    assert title in " ".join(ElementTree.parse(tmp_path / "view.svg").getroot().itertext())
    assert title in words((tmp_path / "view.html").read_text(encoding="utf-8"))
    if name != "train":  # it has no numbers before it has run
        assert pandas.read_csv(tmp_path / "view.csv").shape == view.data.shape
        assert len(view.data) > 1
    with pytest.raises(cflow.CflowError, match=r"\.svg, \.html or \.csv"):
        view.save(tmp_path / "view.png")
    view.close()


def test_a_views_data_are_the_engines_numbers():
    data = cflow_lab.view("misses", size="paper", position=300).data
    misses = cflow.misses(cflow.preset("arch2_4_combined"), position=300, tile=(128, 256))
    assert dict(zip(data.operator, data.l1, strict=True)) == {
        name: levels[0] for name, levels in misses.by_operator.items()
    }


def test_a_spreadsheet_runs_no_name():
    assert as_csv([{"name": "=cmd()", "gain": -1.5}]).splitlines()[1] == "'=cmd(),-1.5"
