"""`class_chart`: the cache cliffs and the RAM speeds of a whole class's computers."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cflow.errors import require
from cflow.host.files import PathLike, as_path
from cflow.host.units import size_text
from cflow_lab.course.class_files import Computer, read_class
from cflow_lab.course.handed_in import printable
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.charts import Axis, Chart, Series, chart
from cflow_lab.drawing.colours import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY
from cflow_lab.drawing.markup import counted, notice, shortened, table
from cflow_lab.drawing.numbers import number_text
from cflow_lab.session.session import Session
from cflow_lab.views.hardware.machine import WORKING_SET, cliff_point, cliff_text
from cflow_lab.widgets.view import View

_TINTS = (GREEN, PURPLE, SKY, ORANGE)  # a class of at most so many gets a colour each
_NAME_LETTERS = 25  # in a legend. Hovering shows the whole name
_REMEDY = "Each student should hand in the file from `cflow-lab machine --json > name.json`."


def class_chart(folder: PathLike) -> View:
    """Chart a folder of files from `cflow-lab machine --json`, one for each student.

    A file that cannot be read is named with its cause, in the view and in its `data`.
    """
    path = as_path(folder, "The folder")
    computers, problems = read_class(path)
    require(
        computers,
        " ".join([f"{path} holds no machine file that can be read.", *problems.values(), _REMEDY]),
    )
    made = ClassView(path, class_answer(computers, problems))
    made.stand_alone()
    return made


class ClassView(View):
    """The view of a class. It shows the files as they were when it was made, so it needs no model
    and never redraws."""

    def __init__(self, folder: Path, answer: Answer) -> None:
        self._folder, self._result = folder, answer
        super().__init__(Session(), alone=True)

    def _build(self) -> list[Any]:
        panel = self._panel(lambda: self._result)
        panel.value = self._result.html()
        return [panel]

    def _described(self) -> tuple[str, str]:
        return "A class's computers", f"cflow_lab.class_chart({str(self._folder)!r})"


def class_answer(computers: Sequence[Computer], problems: Mapping[str, str]) -> Answer:
    swept = [one for one in computers if one.sweep]
    pictures = [_cliffs(swept)] if swept else []
    rows = [*map(_row, computers), *({"file": f, "problem": p} for f, p in problems.items())]
    return Answer(
        _title(computers),
        _caption(computers, problems),
        [*pictures, _ram_speeds(computers)],
        "In a sweep, one core reads the same bytes over and over, and then more of them. A cliff "
        "is where the speed drops because the bytes no longer fit in a cache. Each figure was "
        "measured once, beside whatever else that computer was doing. A described machine has no "
        "sweep, and its speeds are assumed. A speed is an upper bound if too little memory was "
        "free to be sure that the reads came from RAM.",
        rows,
        _table(computers),
        "".join(map(notice, problems.values())) + notice(_REMEDY if problems else "", "hint"),
    )


def _is_measured(computer: Computer) -> bool:
    return computer.basis == "measured"


def _title(computers: Sequence[Computer]) -> str:
    measured = list(filter(_is_measured, computers))
    if not measured:
        return "None of these files holds a measured speed of RAM"
    speeds = [one.speeds.core_gb_per_second for one in measured]
    span = " to ".join(dict.fromkeys(map(number_text, (min(speeds), max(speeds)))))
    gain = statistics.median(
        one.speeds.cache_gb_per_second[0] / one.speeds.core_gb_per_second for one in measured
    )
    return (
        f"On {counted(len(measured), 'computer')}, one core reads RAM at {span} GB/s, and its L1 "
        f"cache typically {gain:.0f}× as fast"
    )


def _caption(computers: Sequence[Computer], problems: Mapping[str, str]) -> str:
    caption = "Measured on the students' computers."
    if others := sum(not _is_measured(one) for one in computers):
        caption = f"Dots are measured. Rings ({others}) are not, and are left out of the title."
    if problems:
        caption += f" {counted(len(problems), 'file')} could not be read: {', '.join(problems)}."
    return caption


def _cliffs(computers: Sequence[Computer]) -> Chart:
    """A chart of every computer's sweep. A few computers get a colour each. Many get faint lines,
    under the line of their median."""
    is_few = len(computers) <= len(_TINTS)
    series = [
        Series(
            shortened(one.name, _NAME_LETTERS) if is_few else "each computer",
            one.sweep,
            _TINTS[n] if is_few else f"{GREY}50",
            hovers=_sweep_hovers(one.name, one.sweep),
        )
        for n, one in enumerate(computers)
    ]
    if not is_few:
        median = _median_sweep(computers)
        series.append(Series("median", median, BLUE, hovers=_sweep_hovers("median", median)))
    found = [(one, cliff) for one in computers for cliff in one.cliffs]
    middles = [cliff_point(cliff) for _, cliff in found]
    hovers = [f"{one.name}\n{cliff_text(cliff)}" for one, cliff in found]
    if found:
        series.append(Series("cliff", middles, RED if is_few else f"{RED}90", "dots", (), hovers))
    return chart(series, WORKING_SET, Axis("GB/s on one core", log=True), height=230)


def _sweep_hovers(name: str, sweep: Sequence[tuple[int, float]]) -> list[str]:
    return [f"{name}\n{size_text(size)}: {number_text(speed)} GB/s" for size, speed in sweep]


def _median_sweep(computers: Sequence[Computer]) -> list[tuple[int, float]]:
    """The median speed at each size. Sweeps share their sizes but differ in length, so only sizes
    that most have are kept."""
    speeds = defaultdict(list)
    for computer in computers:
        for size, speed in computer.sweep:
            speeds[size].append(speed)
    common = sorted(size for size in speeds if 2 * len(speeds[size]) > len(computers))
    return [(size, statistics.median(speeds[size])) for size in common]


def _ram_speeds(computers: Sequence[Computer]) -> Chart:
    """A chart with a dot for each computer. Like computers lie close together, so a name shows only
    under the pointer."""

    def dots(name: str, chosen: Sequence[Computer], tint: str, style: str) -> Series:
        points = [
            (one.speeds.core_gb_per_second, one.speeds.shared_gb_per_second) for one in chosen
        ]
        return Series(name, points, tint, style, hovers=list(map(_hover, chosen)))

    measured = list(filter(_is_measured, computers))
    others = [one for one in computers if not _is_measured(one)]
    series = [
        dots("measured", measured, f"{BLUE}c0", "dots"),
        dots("not measured", others, GREY, "ring"),
    ]
    return chart(
        [one for one in series if one.points],
        Axis("GB/s from RAM on one core", zero=True),
        Axis("GB/s from RAM on all cores", zero=True),
        height=215,
    )


def _hover(computer: Computer) -> str:
    machine, speeds = computer.machine, computer.speeds
    return (
        f"{computer.name}: {machine.name}\n{speeds.core_gb_per_second:.1f} GB/s on one core, and "
        f"{speeds.shared_gb_per_second:.1f} on {counted(machine.cores, 'core')} ({computer.basis})"
    )


def _row(computer: Computer) -> Row:
    machine, speeds = computer.machine, computer.speeds
    return {
        "file": computer.file,
        "cpu": printable(machine.name),
        "cores": machine.cores,
        "basis": computer.basis,
        "core_gb_per_second": speeds.core_gb_per_second,
        "shared_gb_per_second": speeds.shared_gb_per_second,
        "l1_gb_per_second": speeds.cache_gb_per_second[0],
        "ram_bytes": machine.ram_bytes,
        **{f"l{n}_bytes": cache.size_bytes for n, cache in enumerate(machine.caches, 1)},
        **{f"cliff_{n}_bytes": cliff.size_bytes for n, cliff in enumerate(computer.cliffs, 1)},
        "problem": None,
    }


def _table(computers: Sequence[Computer]) -> str:
    heads = ("File", "CPU", "Cores", "Cliffs", "GB/s, one core", "GB/s, all", "Basis")
    lines = [
        (
            one.name,
            one.machine.name,
            one.machine.cores,
            ", ".join(size_text(cliff.size_bytes) for cliff in one.cliffs)
            or ("none found" if one.sweep else "no sweep"),
            float(one.speeds.core_gb_per_second),
            float(one.speeds.shared_gb_per_second),
            one.basis,
        )
        for one in computers
    ]
    return f"<details><summary>Every computer's figures</summary>{table(heads, lines)}</details>"
