"""`gradebook`, on notebooks whose cells a real kernel has run."""

import copy
import csv
import io
import json
import random

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from cflow import CflowError
from cflow_lab import gradebook

SET_UP = """import cflow_lab, numpy as np
own = cflow_lab.Exercise(lambda double: double(4) == 8, name="doubling")
"""
RESULTS = ("right", "wrong", "not tried")
ANSWERS = {  # in the order of the results
    "bytes a token": ("270", "135", "..."),
    "verdict": ('"is inconclusive"', '"holds"', "..."),
    "doubling": ("lambda x: 2 * x", "lambda x: x / 0", "..."),
}
ROUTERS = (  # the body of a student's function, in the same order
    "best = np.argsort(-scores, kind='stable')[:k]; shares = np.exp(scores[best] - scores.max()); "
    "return dict(zip(best.tolist(), shares / shares.sum()))",
    "return scores[1000]",
    "...",
)


def source(exercise, answer):
    call = "own.check(" if exercise == "doubling" else f'cflow_lab.check("{exercise}", '
    return f"answer = {answer}\n{call}answer)"


def unrun(exercise):
    return new_code_cell(source(exercise, ANSWERS[exercise][0]))


@pytest.fixture(scope="module")
def ran():
    """For each exercise and result, a cell that a kernel has run."""
    cells = {
        (exercise, result): new_code_cell(source(exercise, answer))
        for exercise, answers in ANSWERS.items()
        for result, answer in zip(RESULTS, answers, strict=True)
    }
    for result, body in zip(RESULTS, ROUTERS, strict=True):
        code = f'def route(scores, k):\n    {body}\ncflow_lab.check("router", route)'
        cells["router", result] = new_code_cell(code)
    notebook = new_notebook(cells=[new_code_cell(SET_UP), *cells.values()])
    NotebookClient(notebook, allow_errors=True).execute()
    return dict(zip(cells, notebook.cells[1:], strict=True))


def edited(cell, old, new):
    assert old in cell.source
    cell = copy.deepcopy(cell)
    cell.source = cell.source.replace(old, new)
    return cell


def hand_in(path, *cells):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = [{**copy.deepcopy(cell), "id": f"cell-{n}"} for n, cell in enumerate(cells)]
    nbformat.write(new_notebook(cells=nbformat.from_dict(cells)), path)
    return path


def test_a_class_of_forty(tmp_path, ran, capsys):
    namings = [
        ("{}.ipynb", "{}"),
        ("{}/01_one_token.ipynb", "{}"),
        ("{}/homework/my final one.ipynb", "{}"),
        ("01_one_token - {} (1).ipynb", "{}"),
        ("Copy of {}_lesson1.ipynb.txt", "{}"),
        ("{}_4711_assignsubmission_file/Untitled.ipynb", "{} (4711)"),
        ("{}_LATE_4711_90210_01_one_token-1.ipynb", "{} (4711)"),
        ("Lab 1_{}_attempt_2026-03-02-10-15-00_01_one_token.ipynb", "{}"),
        ("4711-22 - {} - Mar 2, 2026 1015 AM/01_one_token.ipynb", "{} (4711)"),
    ]
    damages = [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"<!DOCTYPE html><p>Right.</p>",
        lambda data: b"%PDF-1.7\n\xe2\xe3\xcf\xd3",
        lambda data: data.replace(b'"code"', b'"cod"'),
        lambda data: data.replace(b'"result": "', b'"result": "very '),
    ]
    chance, expected, damaged = random.Random(0), {}, {}
    for number in range(40):
        file, name = (form.format(f"student-{number:02}") for form in namings[number % 9])
        results = [chance.choice(RESULTS) for _ in ANSWERS]
        cells = [ran[pair] for pair in zip(ANSWERS, results, strict=True)]
        if number < 4:
            cells, results = map(unrun, ANSWERS), ["not run", "not run", "missing"]
        elif number < 9:  # half done
            cells, results = [cells[0], unrun("verdict")], [results[0], "not run", "missing"]
        elif number < 12:
            cells[0], results[0] = edited(cells[0], "answer = ", "answer = 1 + "), "stale"
        path = hand_in(tmp_path / file, *cells)
        if number >= 34:
            path.write_bytes(damages[number - 34](path.read_bytes()))
            results, damaged[name] = ["missing"] * 3, file
        expected[name] = [*results, file]

    book = gradebook(tmp_path)
    assert list(book.columns) == [*ANSWERS, "files", "problems"]
    assert {name: list(row[:-1]) for name, row in book.iterrows()} == expected
    assert set(book.index[book.problems != ""]) == damaged.keys()
    *printed, note = capsys.readouterr().out.splitlines()
    assert "a record of practice and not proof" in note
    assert sorted(printed) == sorted(book.problems[list(damaged)])
    assert all(file in book.problems[name] for name, file in damaged.items())


def test_the_best_attempt_counts_in_one_notebook_or_several(tmp_path, ran):
    right, wrong, not_tried = (ran["verdict", result] for result in RESULTS)
    hand_in(tmp_path / "student-01_08_scorecard.ipynb", right, wrong)
    hand_in(tmp_path / "student-01_01_one_token.ipynb", ran["bytes a token", "wrong"])
    hand_in(tmp_path / "student-02.ipynb", wrong)
    hand_in(tmp_path / "student-02-Copy1.ipynb", not_tried)
    hand_in(tmp_path / ".ipynb_checkpoints" / "student-02-checkpoint.ipynb", right)
    book = gradebook(tmp_path)
    assert ["in 2 notebooks" in problem for problem in book.problems] == [False, True]
    assert book.iloc[:, :2].to_dict("index") == {
        "student-01": {"bytes a token": "wrong", "verdict": "right"},
        "student-02": {"bytes a token": "missing", "verdict": "wrong"},
    }


def test_a_coding_exercise_is_recorded_like_any_other(tmp_path, ran):
    for number, result in enumerate(RESULTS):
        hand_in(tmp_path / f"student-{number}.ipynb", ran["router", result])
    assert tuple(gradebook(tmp_path).router) == RESULTS


def test_only_an_edit_to_the_code_makes_a_result_stale(tmp_path, ran):
    right = ran["bytes a token", "right"]
    hand_in(tmp_path / "a.ipynb", edited(right, " = 270", "=270  # 135 * 2\n"))
    hand_in(tmp_path / "b.ipynb", edited(right, "270", "271"))
    hand_in(tmp_path / "c.ipynb", edited(ran["bytes a token", "not tried"], "...", "270"))
    assert list(gradebook(tmp_path)["bytes a token"]) == ["right", "stale", "stale"]


def test_outputs_without_a_record_are_read_from_their_text(tmp_path, ran):
    for number, result in enumerate(RESULTS):
        cell = copy.deepcopy(ran["verdict", result])
        del cell.outputs[0]
        hand_in(tmp_path / f"student-{number}.ipynb", cell)
    assert "vnd.cflow-lab" not in "".join(path.read_text() for path in tmp_path.iterdir())
    assert tuple(gradebook(tmp_path).verdict) == RESULTS


def test_no_code_is_run_and_only_a_check_counts(tmp_path):
    cell = new_code_cell(f"open({str(tmp_path / 'ran')!r}, 'w')  # check('overlap', 1)")
    cell.outputs = [new_output("stream", text="Right.\n")]
    hand_in(tmp_path / "a.ipynb", cell, new_markdown_cell(source("overlap", 1)), unrun("verdict"))
    assert gradebook(tmp_path).iloc[0, :-2].to_dict() == {"verdict": "not run"}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "students"),
    [
        (["unpacked/a/x", "unpacked/b/x"], ["a", "b"]),
        (["unpacked/a", "unpacked/b"], ["a", "b"]),
        (["a/01_one_token", "a/02_memory_wall"], ["a"]),
        (["week 1/a", "02_memory_wall/a", "week 1/b"], ["a", "b"]),
        (["a_11_assignsubmission_file_x", "a_12_assignsubmission_file_x"], ["a (11)", "a (12)"]),
        (["Untitled", "Untitled (1)"], ["Untitled (1).ipynb", "Untitled.ipynb"]),
        (["a.b", "a.c", "slab", "label", "007"], ["007", "a.b", "a.c", "label", "slab"]),
    ],
)
def test_who_a_file_belongs_to(tmp_path, files, students):
    for file in files:
        hand_in(tmp_path / f"{file}.ipynb", unrun("verdict"))
    book = gradebook(tmp_path)
    assert list(book.index) == students
    assert all(("names no student" in book.problems[s]) == s.endswith(".ipynb") for s in students)


def test_a_lecturer_may_say_who_a_file_belongs_to(tmp_path):
    for file in ("s01 first try", "s01 second try", "s02"):
        hand_in(tmp_path / f"{file}.ipynb", unrun("verdict"))
    assert list(gradebook(tmp_path, student=lambda file: file[:3]).index) == ["s01", "s02"]
    with pytest.raises(CflowError, match="student must return text"):
        gradebook(tmp_path, student=len)


def test_names_stay_text_in_a_spreadsheet_and_on_a_page(tmp_path, ran):
    path = hand_in(tmp_path / "=1+1.ipynb", ran["doubling", "right"])
    path.write_text(path.read_text().replace('"doubling"', json.dumps("@SUM(1)<b>\ud800")))
    (tmp_path / "+cmd&amp;.ipynb").write_text("damaged")
    book = gradebook(tmp_path)
    cells = [cell for row in csv.reader(io.StringIO(book.to_csv())) for cell in row]
    assert "'=1+1" in cells and not [cell for cell in cells if cell.startswith(("=", "+", "@"))]
    assert "+cmd&amp;amp;" in book.to_html() and b"<b>" not in book._repr_html_().encode()


def test_a_folder_without_a_notebook_is_refused(tmp_path):
    with pytest.raises(CflowError, match="is not a folder"):
        gradebook(tmp_path / "absent")
    (tmp_path / "class.zip").write_bytes(b"PK")
    with pytest.raises(CflowError, match=r"can be read\. class\.zip is an archive"):
        gradebook(tmp_path)
