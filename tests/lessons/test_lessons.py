"""Every notebook from top to bottom, offline, and then with each solution put in."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import cflow
import cflow_lab
from cflow_lab.course.exercises import EXERCISES

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
NO_VIEW_FAILED = """
import ipywidgets
made = list(ipywidgets.widgets.widget._instances.values())
pages = [widget.value for widget in made if type(widget) is ipywidgets.HTML]
assert not [page for page in pages if 'class="cf-error"' in page]
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_lesson_runs_and_its_solutions_are_right(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert "widgets" not in notebook.metadata
    solved = []
    for cell, following in zip(notebook.cells, notebook.cells[1:], strict=False):
        if "cflow_lab.check(" in cell.source:
            solution = re.search(r"```python\n(.*?)\n```", following.source, re.DOTALL)[1]
            solved.append(nbformat.v4.new_code_cell(cell.source.replace("answer = ...", solution)))
    assert solved or path.stem == "00_workbench"
    notebook.cells += [*solved, nbformat.v4.new_code_cell(NO_VIEW_FAILED)]
    NotebookClient(notebook, timeout=600, store_widget_state=False).execute(cwd=tmp_path)
    assert all(cell.outputs[-1].text.endswith("Right.\n") for cell in solved)
    printed = "".join(
        out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", ())
    )
    assert "needs torch" not in printed


@pytest.mark.parametrize("exercise", EXERCISES)
def test_a_wrong_answer_fails_its_check(exercise):
    assert any(f'check(\\"{exercise}\\"' in path.read_text(encoding="utf-8") for path in NOTEBOOKS)
    for wrong in (0, 12345, "holds", None, cflow.preset("standard", size="tiny")):
        with pytest.raises(cflow.CflowError, match="is not it") as failure:
            cflow_lab.check(exercise, wrong)
        assert failure.value._render_traceback_() == [str(failure.value)]
