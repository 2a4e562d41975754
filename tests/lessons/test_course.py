"""The shape of the course. Nothing here runs a notebook."""

import re
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest

from cflow_lab.course.exercises import EXERCISES

ROOT = Path(__file__).parents[2]
NOTEBOOKS = {
    path.name: nbformat.read(path, as_version=4)
    for path in sorted((ROOT / "notebooks").glob("*.ipynb"))
}
WORKBENCH, *LESSONS = NOTEBOOKS
HEADER = re.compile(
    r"# (?P<number>\d+)\. .+\n+\*(?P<path>Core path|Elective), (?P<minutes>\d+) min"
)


def header(name):
    return HEADER.match(NOTEBOOKS[name].cells[0].source)


def sources(name, kind):
    return [cell.source for cell in NOTEBOOKS[name].cells if cell.cell_type == kind]


def links(text):
    """Those to files, without their anchors. In code, x[l](...) is no link."""
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.DOTALL)
    targets = re.findall(r'(?:\]\(|href="|src=")([^)"\s]+)', prose)
    files = [target for target in targets if not re.match("https?:|data:|attachment:|#", target)]
    return [target.partition("#")[0] for target in files]


def test_there_are_at_most_14_lessons_without_a_gap():
    assert [int(name[:2]) for name in NOTEBOOKS] == list(range(len(NOTEBOOKS)))
    assert 1 <= len(LESSONS) <= 14


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_opens_with_its_number_and_says_whether_it_is_core(name):
    assert header(name), "Its first cell must start with `# N. ...` and `*Core path, 15 minutes.`"
    assert int(header(name)["number"]) == int(name[:2])


def test_the_core_path_begins_and_ends_the_course():
    assert header(LESSONS[0])["path"] == header(LESSONS[-1])["path"] == "Core path"


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_every_link_leads_to_a_notebook_since_the_student_has_nothing_else(name):
    assert {link for text in sources(name, "markdown") for link in links(text)} <= set(NOTEBOOKS)


@pytest.mark.parametrize(("name", "following"), list(pairwise(LESSONS)))
def test_a_lesson_ends_with_a_link_to_the_next(name, following):
    assert following in links(NOTEBOOKS[name].cells[-1].source)


def test_the_workbench_links_to_every_lesson():
    assert {link for text in sources(WORKBENCH, "markdown") for link in links(text)} >= set(LESSONS)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_shipped_without_outputs(name):
    assert not any(cell.get("outputs") for cell in NOTEBOOKS[name].cells)
    assert "widgets" not in NOTEBOOKS[name].metadata


def test_every_exercise_is_set_once():
    code = "\n".join(text for name in LESSONS for text in sources(name, "code"))
    assert sorted(re.findall(r'cflow_lab\.check\("(.+?)"', code)) == sorted(EXERCISES)


@pytest.mark.parametrize("name", LESSONS)
def test_the_page_on_teaching_lists_the_lesson_as_it_is(name):
    page = (ROOT / "docs" / "teaching.md").read_text(encoding="utf-8")
    row = (
        f"| `{name.removesuffix('.ipynb')}` | {header(name)['path']} | {header(name)['minutes']} |"
    )
    assert row in page
