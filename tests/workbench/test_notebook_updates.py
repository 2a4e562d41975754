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
NAME, NEW_NAME = "lesson.ipynb", "renamed.ipynb"
RELEASED = {
    "00_workbench.ipynb": "9fb869d97d620998",
    "01_memory_wall.ipynb": "9338da8837872b5f",
    "02_q4_and_tiles.ipynb": "956f0bceddd55a4b",
    "03_dag_and_delays.ipynb": "d23b4de86a310e52",
    "04_experts_and_top_k.ipynb": "c44eca0a7144ea59",
    "05_hiding_the_disk.ipynb": "d74e60afd3f12013",
    "06_training_and_quality.ipynb": "d944e727c4eb9433",
    "07_against_llama_cpp.ipynb": "50ac109f765e9898",
    "08_your_own_architecture.ipynb": "68af2fa5942a8600",
    "09_scorecard.ipynb": "bc16a718311c4baf",
    "10_small_active_slice.ipynb": "b1a7f47d67e7f924",
    "11_cache_resident.ipynb": "03a1058031694104",
    "12_train_for_the_cache.ipynb": "12c4922178044296",
}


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
    editions = shipped_editions()
    for name, cells in RELEASED.items():
        assert cells in [one.cells for one in editions[name]]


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


@pytest.fixture
def retired(mine, tmp_path):
    """The path of the user's copy, after the lesson has been given a new name."""
    (tmp_path / NAME).rename(tmp_path / NEW_NAME)
    return mine


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_an_untouched_retired_lesson_makes_way_for_the_new_one(retired):
    write(retired, edition(1))
    write(retired.with_name("my own.ipynb"), edition(1))
    assert copy_notebooks(retired.parent) == Outcome(retired=[NAME])
    assert names_in(retired.parent) == {NEW_NAME, "my own.ipynb"}
    assert copy_notebooks(retired.parent) == Outcome()


def test_a_retired_lesson_that_was_run_is_set_aside_with_its_outputs(retired):
    before = write(retired, after_a_run(edition(3)))
    outcome = copy_notebooks(retired.parent)
    assert outcome.retired == [NAME]
    assert [path.read_bytes() for path in outcome.set_aside] == [before]
    assert names_in(retired.parent) == {NEW_NAME, EARLIER_COPIES}


@pytest.mark.parametrize(
    ("notebook", "reason"),
    [
        (edition(99), "it was edited"),
        ([], "it cannot be read as a notebook"),
        (after_a_run(edition(1)), "it could not be moved"),
    ],
)
def test_a_retired_lesson_stays_rather_than_lose_anything(retired, notebook, reason):
    (retired.parent / EARLIER_COPIES).write_text("a file of mine")
    before = write(retired, notebook)
    assert copy_notebooks(retired.parent) == Outcome(left_over={NAME: reason})
    assert retired.read_bytes() == before


def test_a_link_with_a_retired_name_stays(retired, tmp_path):
    write(tmp_path / "elsewhere", edition(1))
    retired.symlink_to(tmp_path / "elsewhere")
    assert NAME in copy_notebooks(retired.parent).left_over
    assert retired.is_symlink() and retired.exists()


def test_the_command_says_what_became_of_a_retired_lesson(retired, capsys):
    for notebook, words in ((edition(1), f"Cleared away {NAME}"), (edition(99), "no longer part")):
        write(retired, notebook)
        assert main(["lab", "--copy-only", f"--folder={retired.parent}"]) == 0
        assert words in capsys.readouterr().out
