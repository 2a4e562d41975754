"""The user's notebooks get new editions, and no edit or output is ever lost."""

import copy
import json
import runpy
from pathlib import Path

import pytest

from cflow_lab.cli import main
from cflow_lab.course import notebooks
from cflow_lab.course.notebooks import (
    EARLIER_COPIES,
    Outcome,
    copy_notebooks,
    fingerprint,
    shipped_editions,
    shipped_notebooks,
)

SCRIPT = Path(__file__).parents[2] / "scripts" / "record_notebooks.py"
NAME = "lesson.ipynb"


def cell(kind, *lines):
    return {"cell_type": kind, "metadata": {}, "source": list(lines)}


def edition(number):
    cells = [cell("markdown", "# δ\n", "Words."), cell("code", f"x = {number}")]
    return {"cells": cells, "metadata": {}, "nbformat": 4}


def after_a_run(notebook):
    """As JupyterLab saves it, though nothing was typed."""
    notebook = copy.deepcopy(notebook)
    notebook["metadata"]["language_info"] = {"version": "3.12"}
    notebook["cells"][0]["source"] = "".join(notebook["cells"][0]["source"])
    notebook["cells"][1] |= {"execution_count": 1, "outputs": [{"text": "an hour's result"}]}
    notebook["cells"].append(cell("code"))
    return notebook


def write(path, notebook):
    path.write_text(json.dumps(notebook))
    return path.read_bytes()


@pytest.fixture
def mine(tmp_path, monkeypatch, capsys):
    """The path of the user's copy, after editions 1, 2 and 3 have been shipped."""
    monkeypatch.setattr(notebooks, "bundled_folder", lambda _: tmp_path)
    monkeypatch.setattr(notebooks, "EDITIONS", tmp_path / "editions.json")
    notebooks.EDITIONS.write_text("{}")
    for number in (1, 2, 3, 3):
        write(tmp_path / NAME, edition(number))
        runpy.run_path(str(SCRIPT), run_name="__main__")
    assert capsys.readouterr().out.count("Added") == 3
    (tmp_path / "mine").mkdir()
    return tmp_path / "mine" / NAME


def test_every_current_notebook_is_listed():
    editions = shipped_editions()
    unlisted = [
        p.name for p in shipped_notebooks() if fingerprint(p) not in editions.get(p.name, ())
    ]
    assert not unlisted, f"Run `python scripts/record_notebooks.py` to list {unlisted}."


def test_the_first_release_stays_listed():
    assert "9fb869d97d620998" in [one.cells for one in shipped_editions()["00_workbench.ipynb"]]


@pytest.mark.parametrize("number", [1, 2])
def test_an_untouched_earlier_edition_is_replaced(mine, number):
    mine.write_text(json.dumps(edition(number), indent=1), newline="\r\n")
    assert copy_notebooks(mine.parent) == Outcome(updated=[NAME])
    assert json.loads(mine.read_text()) == edition(3)
    assert list(mine.parent.iterdir()) == [mine]


def test_an_edition_that_was_only_run_is_set_aside_beside_earlier_ones(mine):
    saved = {}
    for notebook in (after_a_run(edition(1)), edition(1) | {"metadata": {"note": "mine"}}):
        before = write(mine, notebook)
        (moved,) = copy_notebooks(mine.parent).set_aside
        saved[moved] = before
        assert json.loads(mine.read_text()) == edition(3)
    assert len(saved) == 2
    assert {path: path.read_bytes() for path in (mine.parent / EARLIER_COPIES).iterdir()} == saved


def test_the_current_edition_keeps_its_outputs(mine):
    before = write(mine, after_a_run(edition(3)))
    assert copy_notebooks(mine.parent) == Outcome()
    assert mine.read_bytes() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda cells: cells[1]["source"].append(" "),
        lambda cells: cells[1].update(cell_type="raw"),
        lambda cells: cells.append(cell("markdown", "My note.")),
        lambda cells: cells.pop(),
        lambda cells: cells.reverse(),
    ],
)
def test_an_edit_is_kept(mine, change):
    notebook = edition(1)
    change(notebook["cells"])
    before = write(mine, notebook)
    assert copy_notebooks(mine.parent) == Outcome(kept={NAME: "it was edited"})
    assert mine.read_bytes() == before


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b"{}", b'{"cells": [3]}', b'{"cells": [{"source": 3}]}']
)
def test_an_unreadable_file_is_kept(mine, content):
    mine.write_bytes(content)
    assert "cannot be read" in copy_notebooks(mine.parent).kept[NAME]
    assert mine.read_bytes() == content


def test_links_and_folders_are_kept(mine, tmp_path):
    target = tmp_path / "elsewhere"
    mine.symlink_to(target)
    assert NAME in copy_notebooks(mine.parent).kept
    assert not target.exists()
    before = write(target, edition(1))
    assert NAME in copy_notebooks(mine.parent).kept
    assert mine.is_symlink() and target.read_bytes() == before
    mine.unlink()
    mine.mkdir()
    assert NAME in copy_notebooks(mine.parent).kept


def test_a_notebook_that_cannot_be_set_aside_is_not_replaced(mine):
    (mine.parent / EARLIER_COPIES).write_text("a file of mine")
    before = write(mine, after_a_run(edition(1)))
    assert "could not be written" in copy_notebooks(mine.parent).kept[NAME]
    assert mine.read_bytes() == before


def test_the_command_says_what_it_did(mine, capsys):
    def printed(notebook):
        write(mine, notebook)
        assert main(["lab", "--copy-only", f"--folder={mine.parent}"]) == 0
        return capsys.readouterr().out

    updated, kept = printed(after_a_run(edition(2))), printed(edition(99))
    assert f"Updated {NAME}" in updated and EARLIER_COPIES in updated and "Kept" not in updated
    assert f"Kept {NAME} as it is, because it was edited." in kept and "Updated" not in kept
    assert "rename or delete" in kept
