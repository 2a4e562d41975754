"""Every notebook from top to bottom, offline, and then with each solution put in."""

import re
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from cflow.studies.recorded import recorded
from cflow_lab.course.recorded_runs import recorded_retrofit_answer

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
HIDE_THE_EXTRAS = """
import sys
sys.modules.update(torch=None, llama_cpp=None, transformers=None)
"""
NO_VIEW_FAILED = """
import ipywidgets
made = list(ipywidgets.widgets.widget._instances.values())
pages = [widget.value for widget in made if type(widget).__name__ in ("HTML", "Panel")]
assert not [page for page in pages if 'class="cf-error"' in page]
"""


def run_with_solutions(path, folder, first=""):
    """Returns all that the notebook printed."""
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = re.sub(r'(cflow_lab\.guess\(".+?", )\.\.\.', r'\1"no idea"', cell.source)
    solved, again, functions = [], [], []
    for cell, following in pairwise(notebook.cells):
        if cell.cell_type == "code" and "cflow_lab.check(" in cell.source:
            solution = re.search(r"```python\n(.*?)\n```", following.source, re.DOTALL)[1]
            solved.append(new_code_cell(f"{solution}\n{cell.source.splitlines()[-1]}"))
            again.append(solved[-1])
            functions += re.findall(r"^def (\w+)", cell.source, re.MULTILINE)
        elif cell.cell_type == "code" and set(functions) & set(re.findall(r"\w+", cell.source)):
            again.append(new_code_cell(cell.source))  # it uses the student's function
    assert solved or path.stem == "00_workbench"
    notebook.cells = [new_code_cell(first), *notebook.cells, *again, new_code_cell(NO_VIEW_FAILED)]
    NotebookClient(notebook, timeout=600, store_widget_state=False).execute(cwd=folder)
    assert all(printed(cell).endswith("Right.\n") for cell in solved)
    for cell in notebook.cells:
        if cell.cell_type == "code" and "cflow_lab.explain(" in cell.source:
            assert any("text/markdown" in output.get("data", ()) for output in cell.outputs)
    return "".join(map(printed, notebook.cells))


def printed(cell):
    return "".join(output.get("text", "") for output in cell.get("outputs", ()))


def uses_an_extra(path):
    return re.search(r"torch|against=", path.read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_lesson_runs_and_its_solutions_are_right(path, tmp_path):
    assert "needs torch" not in run_with_solutions(path, tmp_path)


@pytest.mark.parametrize("path", list(filter(uses_an_extra, NOTEBOOKS)), ids=lambda path: path.stem)
def test_the_lesson_runs_on_a_default_install(path, tmp_path):
    run_with_solutions(path, tmp_path, first=HIDE_THE_EXTRAS)


def test_lesson_12_describes_the_recorded_repair():
    (point,) = (point for point in recorded("retrofit")["points"] if point["count"] == 16)
    untouched, repaired = point["untouched"]["kl"], point["repaired"]["kl"]
    assert untouched > 0.5
    assert 0.05 < repaired < untouched / 2  # "most of that damage, but not all"


def test_the_recorded_retrofit_shows_a_speed_only_where_one_was_timed():
    def point(count, untouched, repaired, **more):
        kls = {"untouched": untouched, "repaired": repaired}
        scores = {state: {"kl": kl, "low": 0.9 * kl, "high": 1.1 * kl} for state, kl in kls.items()}
        return {"count": count, "path_bytes": 50e6 - count * 1e6, **scores, **more}

    timed = {"ratio": {"value": 1.01, "low": 0.98, "high": 1.04}}
    answer = recorded_retrofit_answer(
        {
            "model": "owner/example",
            "command": "a command",
            "text": "mixed",
            "calibration_tokens": 1000,
            "scored_in": "q8_0",
            "ranking": list(range(10)),
            "points": [point(0, 0, 0), point(6, 1.5, 0.25, speed=timed), point(10, 9, 2)],
        }
    )
    assert (
        answer.title == "With δd = 1 in 6 of 10 layers, the KL is 1.50 untouched and 0.25 repaired"
    )
    assert answer.caption == "Recorded on example by a command."
    assert ">Critical path, MB</th>" in answer.table_html
    assert ">44.00</td><td>1.01× (0.98 to 1.04)</td>" in answer.table_html
    assert answer.table_html.count("not timed") == 2
