"""A "Predict" takes the guess first, and keeps its explanation back until then."""

import re
from pathlib import Path

import nbformat
import pytest

import cflow_lab
from cflow import CflowError
from cflow_lab.course import predictions

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.fixture
def shown(tmp_path, monkeypatch):
    """The Markdown that has been displayed, in a course of two predictions."""
    text = "## size\n\nIt is {ratio:.1f} times *slower*.\n\n## sets\nOnly {0, 1}.\n"
    (tmp_path / "lesson.md").write_text(text)
    pages = []
    monkeypatch.setattr(predictions, "_EXPLANATIONS", tmp_path)
    monkeypatch.setattr(predictions, "_guesses", {})
    monkeypatch.setattr(predictions, "display", lambda page: pages.append(page.data))
    return pages


@pytest.mark.parametrize("nothing", [..., "", "  "])
def test_an_explanation_waits_for_its_own_guess(shown, capsys, nothing):
    cflow_lab.guess("sets", "two")
    cflow_lab.guess("size", nothing)
    cflow_lab.explain("size", ratio=6.94)
    assert not shown
    assert "waits for your guess" in capsys.readouterr().out
    cflow_lab.guess("size", 0)
    cflow_lab.explain("size", ratio=6.94)
    cflow_lab.explain("sets")
    assert shown == ["It is 6.9 times *slower*.", "Only {0, 1}."]
    assert capsys.readouterr().out == "Your guess: 0\nYou guessed: 0\nYou guessed: two\n"


def test_an_unknown_prediction_is_named(shown):
    with pytest.raises(CflowError, match="sise"):
        cflow_lab.guess("sise", 1)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_lesson_asks_for_each_guess_and_later_explains_it(path):
    cells = nbformat.read(path, as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    file = predictions._EXPLANATIONS / f"{path.stem}.md"
    names = re.findall(r"^## (.+)", file.read_text("utf-8"), re.MULTILINE) if file.exists() else []
    calls = re.findall(r'cflow_lab\.(guess|explain)\(\s*"(.+?)"', code)
    assert calls == [(call, name) for name in names for call in ("guess", "explain")]
    assert all(predictions.explanations()[name] in file.read_text("utf-8") for name in names)
