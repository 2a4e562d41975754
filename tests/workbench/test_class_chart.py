"""A folder of students' machine files, as one chart."""

import csv
import json
import os
import re
import sys
from pathlib import Path

import pytest

import cflow
from cflow_lab import class_chart
from lab import words

VERSION_1 = (Path(__file__).parents[1] / "fixtures" / "version1_machine.json").read_text()


def report(core=10.0, **changes):
    """The version-1 file, with a RAM speed of our choice and an L1 cache that reads 200 GB/s."""
    data = json.loads(VERSION_1)
    speeds = {"core_gb_per_second": core, "shared_gb_per_second": 2 * core}
    data["machine"]["speeds"] |= speeds | {"cache_gb_per_second": [200, 100, 50]}
    return json.dumps(data | changes, indent=2)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "class").mkdir()
    return tmp_path / "class"


def saved(view, path):
    view.save(path)
    return path.read_text(encoding="utf-8-sig")


def test_a_version_1_file_gives_its_own_figures(folder):
    (folder / "a.json").write_text(VERSION_1)
    (row,) = class_chart(folder).data.to_dict("records")
    assert (row["file"], row["cpu"], row["cores"]) == ("a.json", "AMD EPYC (family 26, model 2)", 2)
    assert row["core_gb_per_second"] == pytest.approx(17.549, abs=0.001)
    assert row["shared_gb_per_second"] == pytest.approx(19.008, abs=0.001)
    assert [row[f"cliff_{n}_bytes"] for n in (1, 2, 3)] == [38858, 881697, 19951380]


@pytest.mark.parametrize("students", [3, 60])
def test_every_student_is_drawn_and_the_picture_does_not_grow(folder, students):
    for n in range(students):
        (folder / f"{n}.json").write_text(report((5, 10, 40)[n % 3]))
    view = class_chart(folder)
    title = f"On {students} computers, one core reads RAM at 5 to 40 GB/s, and its L1 cache"
    assert f"{title} typically 20× as fast" in view.children[-1].value
    traces = {trace.name: trace for trace in view.figure.data}
    assert len(traces["cliff"].x) == 3 * students
    assert sorted(traces["measured"].x) == sorted([5, 10, 40] * (students // 3))
    curves = [trace for trace in view.figure.data if trace.mode == "lines"]
    assert {curve.hovertext[0].split("<br>")[0] for curve in curves} >= set(
        map(str, range(students))
    )
    assert sum(trace.showlegend for trace in view.figure.data) <= 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])  # the last is PowerShell's
def test_files_are_found_and_read_as_students_hand_them_in(folder, encoding):
    (folder / "Zoë_123_submission").mkdir()
    names = ["Zoë_123_submission/machine.json", "b.json.txt", "c"]
    for name in names:
        (folder / name).write_text(report(), encoding=encoding, newline="\r\n")
    (folder / ".DS_Store").write_bytes(b"\0")
    data = class_chart(folder).data
    assert list(data.file) == names and list(data.core_gb_per_second) == [10] * 3


def test_speeds_that_were_not_measured_are_marked_and_left_out_of_the_title(folder):
    (folder / "a.json").write_text(report())
    (folder / "bound.json").write_text(report(90, unmeasured={"core_gb_per_second": "why"}))
    cflow.machine("r6i.8xlarge").save(folder / "described.json")
    sheet = {"cores": 4, "ghz": 3.5, "ram_gb": 16, "memory": "DDR4-3200"}
    (folder / "sheet.json").write_text(json.dumps(sheet))
    view = class_chart(folder)
    assert list(view.data.basis) == ["measured", "an upper bound", "assumed", "assumed"]
    assert "On 1 computer, one core reads RAM at 10 GB/s" in view.children[-1].value
    (folder / "a.json").unlink()
    (folder / "bound.json").unlink()
    assert "None of these files holds a measured" in class_chart(folder).children[-1].value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"A CPU: 2 usable cores", "not valid JSON"),
        (report()[:900].encode(), "not valid JSON"),
        (b"\x89PNG\r\n", "not UTF-8"),
        (b"[]", "one JSON object"),
        (b'{"tokens_per_second": 3}', "tokens_per_second"),
        (b" " * 2_000_000, "too large"),
        (report(-1).encode(), "core_gb_per_second must be a number above 0"),
        (report(sweep=[[8192, float("nan")]]).encode(), "A speed in GB/s must be a number"),
        (report(1e300).encode(), "A speed in GB/s must be a number"),
        (report(sweep=3).encode(), "not a valid machine file"),
        (report(cliffs=[{"size_bytes": 1}]).encode(), "'before_gb_per_second' is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(folder, tmp_path, content, cause):
    (folder / "bad.json").write_bytes(content)
    with pytest.raises(cflow.CflowError, match=f"no machine file.*bad.json.*{cause}"):
        class_chart(folder)
    (folder / "good.json").write_text(report())
    view = class_chart(folder)
    good, bad = view.data.to_dict("records")
    assert (good["file"], bad["file"]) == ("good.json", "bad.json") and cause in bad["problem"]
    assert 'class="cf-error" role="status">bad.json' in saved(view, tmp_path / "class.html")
    assert "1 file could not be read: bad.json" in words(view)


def test_what_is_not_a_folder_of_files_is_refused(folder):
    with pytest.raises(cflow.CflowError, match="no machine file"):
        class_chart(folder)
    with pytest.raises(cflow.CflowError, match="is not a folder"):
        class_chart(folder / "absent")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
def test_names_stay_text(folder, tmp_path):
    data = json.loads(report())
    data["machine"]["name"] = "@<script>\ud800"
    for name in ("=1+1.json", "<img src=x>.json", os.fsdecode(b"\xff\x01.json")):
        (folder / name).write_text(json.dumps(data))
    (folder / "+<img src=y>").write_text("?")
    (folder / "gone.json").symlink_to(folder / "absent")
    view = class_chart(folder)
    for page in (view.children[-1].value, saved(view, tmp_path / "class.html")):
        assert "<img src=" not in page and "@<script" not in page and "&lt;img src=y&gt;" in page
    hovers = " ".join(text for trace in view.figure.data for text in trace.hovertext)
    assert "&lt;img src=x&gt;" in hovers and "<img" not in hovers
    rows = list(csv.DictReader(saved(view, tmp_path / "class.csv").splitlines()))
    assert {"'=1+1.json", "'+<img src=y>", "gone.json"} < {row["file"] for row in rows}
    assert not any(text.startswith(("=", "+", "@")) for row in rows for text in row.values())


def test_the_page_on_teaching_charts_a_class_in_a_new_notebook(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "teaching.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, flags=re.S)
    (example,) = (block for block in blocks if "class_chart" in block)
    (tmp_path / "handed-in").mkdir()
    (tmp_path / "handed-in" / "a.json").write_text(report(core=12.5))
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert "12.5 GB/s" in (tmp_path / "class.html").read_text(encoding="utf-8")
