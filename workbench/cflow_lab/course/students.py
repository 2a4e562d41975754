"""Telling from a handed-in file's path whose it is."""

import re
from collections.abc import Sequence
from functools import cache

from cflow_lab.course.notebooks import shipped_editions

# How course platforms name a file or a folder. Two students may share a name, so the id is kept.
_PLATFORMS = (
    r"(?P<name>.+?)_(?P<id>\d+)_assignsubmission_",  # Moodle
    r".+?_(?P<name>.+?)_attempt_\d{4}(?:-\d\d){5}",  # Blackboard
    r"(?P<id>\d+)-\d+ - (?P<name>.+?) - ",  # Brightspace
    r"(?P<name>[^_]+)_(?:LATE_)?(?P<id>\d{3,})_\d{4,}_",  # Canvas
)
_ENDING = r"(?i)\.ipynb\b.*|\.(?:json|txt|pdf|html?|py|zip|docx?)$"
_COPY_MARK = r"(?i)^copy of |\(\d+\)|[ _-]copy ?\d*\b"
_WORK = r"lesson|lab|hw|homework|assignment|week|notebook|untitled|submission"


def students_of(files: Sequence[str]) -> dict[str, str]:
    """The student of each path inside a folder, or "" if the path names nobody."""
    paths = [file.split("/") for file in files]
    # An unpacked archive puts one more folder around the whole class.
    while len({path[0] for path in paths}) == 1 and min(map(len, paths)) > 1:
        inner = [path[1:] for path in paths]
        is_flat = max(map(len, inner)) == 1
        if _on_platform(paths[0][0]) or (is_flat and len({*map(_student, inner)} - {""}) < 2):
            break
        paths = inner
    return dict(zip(files, map(_student, paths), strict=True))


def _student(path: list[str]) -> str:
    """The name that a platform gave, or else the first name of a folder or file that says more than
    which work it holds."""
    *folders, file = path
    plain = [*folders, re.sub(_ENDING, "", file)]
    return next(filter(None, [*map(_on_platform, path), *map(_without_the_work, plain)]), "")


def _on_platform(name: str) -> str:
    for pattern in _PLATFORMS:
        if match := re.match(pattern, name):
            return match["name"] + (f" ({match['id']})" if "id" in match.groupdict() else "")
    return ""


def _without_the_work(name: str) -> str:
    """What is left of a name without the lesson's title and the marks of a copy."""
    return _work().sub("", re.sub(_COPY_MARK, "", name)).strip(" _-.")


@cache
def _work() -> re.Pattern[str]:
    lessons = sorted((name.removesuffix(".ipynb") for name in shipped_editions()), reverse=True)
    titles = "|".join(lesson.replace("_", "[ _-]") for lesson in lessons)
    return re.compile(rf"(?i)(?:^|[ _-]+)(?:{titles}|(?:{_WORK})s?(?:[ _-]?\d\d?)?)(?![^\W_])")
