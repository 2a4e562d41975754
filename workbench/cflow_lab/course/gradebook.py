"""`gradebook`: what each student's saved notebooks say about each exercise."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from itertools import chain

import pandas as pd

from cflow.errors import brief, check_callback, require
from cflow.host.files import PathLike, as_path
from cflow_lab.course.exercises import EXERCISES
from cflow_lab.course.handed_in import printable, read_handed_in
from cflow_lab.course.records import BEST_FIRST, MISSING, results_in
from cflow_lab.course.students import students_of
from cflow_lab.spreadsheet import safe_cell

_Attempts = list[tuple[str, str]]  # the exercise and the result of each check in a notebook

_MOST_FILES = 20_000
_LARGEST_FILE_BYTES = 200_000_000  # each chart in a saved notebook takes a few million
_ADVICE = "Put it in a subfolder with the student's name."
_NOTE = (
    "This is a record of practice and not proof: a student can read the solutions, and can edit a "
    "notebook's outputs."
)


def gradebook(folder: PathLike, *, student: Callable[[str], str] | None = None) -> pd.DataFrame:
    """A table of students by exercises, from the saved outputs of the notebooks in a folder. Their
    code is never run. It is a record of practice and not proof, since outputs can be edited.

    Each entry is the first of these that any of the student's attempts has earned:

        "right"
        "stale"      the cell was edited after it was last run
        "wrong"
        "not tried"  the check ran, with the three dots still in place
        "not run"    the check has no saved result
        "missing"    none of the student's notebooks that could be read has the exercise

    The last two columns are the student's `files`, and the `problems` with them, which are also
    printed. A student is named after their subfolder, or else after their file. For another scheme,
    give `student`, a function from a file's path inside the folder to its student's name.
    """
    path = as_path(folder, "The folder")
    check_callback("student", student)
    results, problems = read_handed_in(
        path,
        lambda notebook, _: list(results_in(notebook, EXERCISES)),
        what="notebook",
        most_files=_MOST_FILES,
        largest_bytes=_LARGEST_FILE_BYTES,
    )
    require(results, " ".join([f"{path} holds no notebook that can be read.", *problems.values()]))
    files = sorted({*results, *problems})
    names = {file: student(file) for file in files} if student else students_of(files)
    files_of = defaultdict(list)
    for file, name in names.items():
        require(isinstance(name, str), f"student must return text, not {brief(name)} for {file}.")
        if not name and file not in problems:
            problems[file] = f"{file} names no student, so it has a row of its own. {_ADVICE}"
        files_of[name or file].append(file)

    exercises = _in_order([name for found in results.values() for name, _ in found])
    rows = {}
    for name, own in sorted(files_of.items()):
        notebooks = [results.get(file, []) for file in own]
        remarks = [problems[file] for file in own if file in problems]
        if (copies := _most_copies(notebooks)) > 1:  # they may be the work of several students
            remarks.append(f"{name} has one exercise in {copies} notebooks, and the best counts.")
        for remark in remarks:
            print(remark)
        rows[name] = [*_best(notebooks, exercises), ", ".join(own), " ".join(remarks)]
    print(_NOTE)
    return _table(rows, [*exercises, "files", "problems"])


def _in_order(exercises: list[str]) -> list[str]:
    """The course's exercises in the order of the lessons, and then the lecturer's own."""
    found = dict.fromkeys(exercises)
    return list({**{name: None for name in EXERCISES if name in found}, **found})


def _most_copies(notebooks: list[_Attempts]) -> int:
    """The largest number of notebooks that share an exercise."""
    counts = Counter(exercise for attempts in notebooks for exercise in dict(attempts))
    return max(counts.values(), default=0)


def _best(notebooks: list[_Attempts], exercises: Collection[str]) -> list[str]:
    best = dict.fromkeys(exercises, MISSING)
    for exercise, result in chain(*notebooks):
        best[exercise] = min(best[exercise], result, key=BEST_FIRST.index)
    return list(best.values())


def _table(rows: dict[str, list[str]], columns: list[str]) -> pd.DataFrame:
    """Students choose the names of files, so no text is left that a spreadsheet would run."""

    def safe(texts: Collection[str]) -> list[str]:
        return [safe_cell(printable(text)) for text in texts]

    students = pd.Index(safe(rows), name="student")
    table = pd.DataFrame(map(safe, rows.values()), index=students, columns=safe(columns))
    table.attrs["note"] = _NOTE
    return table
