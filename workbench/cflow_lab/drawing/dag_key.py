"""What stands under the DAG: a bar for the length of its path, and the key to its lines."""

from dataclasses import replace

from cflow_lab.drawing.answer import Picture
from cflow_lab.drawing.charts import PAGE_WIDTH
from cflow_lab.drawing.colours import GREY, RED
from cflow_lab.drawing.markup import counted, line, rect, text_at

_ROW = 16
_TYPE = 'font-size="10.5"'


def with_length(picture: Picture, left: float, steps: int, undelayed_steps: int) -> Picture:
    """The picture with a bar under it for the number of steps. The DAG always fills its width, so
    this bar is what a delay visibly shortens."""
    y, room = picture.height + 2, PAGE_WIDTH - left - 1
    longest = max(steps, undelayed_steps, 1)
    words = counted(steps, "step")
    if steps != undelayed_steps:
        words += f", and {undelayed_steps} without delays"
    parts = [
        text_at(0, y + 10, "length", 'opacity=".75"'),
        rect(left, y, room * undelayed_steps / longest, 12, f'rx="2" fill="none" stroke="{GREY}"'),
        rect(left, y, room * steps / longest, 12, f'rx="2" fill="{RED}" opacity=".5"', words),
        text_at(left + 4, y + 10, words, _TYPE),
    ]
    return _with_row(picture, parts)


def with_key(picture: Picture) -> Picture:
    y = picture.height + 9
    parts = [
        line(0, y, 18, y, f'stroke="{RED}" stroke-width="2.5"'),
        text_at(22, y + 4, "critical path: each waits for the last", _TYPE),
        line(232, y, 253, y, 'stroke="currentColor" stroke-width="1.6" stroke-dasharray="5 3"'),
        text_at(257, y + 4, "delayed", _TYPE),
        rect(316, y - 6, 14, 12, f'rx="2" fill="{GREY}" fill-opacity=".35"'),
        text_at(334, y + 4, "can run side by side", _TYPE),
        text_at(458, y + 4, "A3: attention in layer 3", _TYPE),
    ]
    return _with_row(picture, parts)


def _with_row(picture: Picture, parts: list[str]) -> Picture:
    return replace(picture, body=picture.body + "".join(parts), height=picture.height + _ROW)
