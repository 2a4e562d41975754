"""A slider over some steps, beside a box into which any value can be typed.

ipywidgets' own slider shares its value with the kernel, so a late echo moves it back and key
presses are lost. This one sends each move as a message, and shows the kernel's value again only
when the latest move has been answered.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import anywidget
import traitlets


def typed_number(text: str) -> int | float | str:
    """The number in a text, or else the text itself, for whatever uses the value to refuse.

    A browser's number box drops the keys that it does not expect, so 0.5 or 0,5 becomes 5. That is
    why our boxes take any text.
    """
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


class Knob(anywidget.AnyWidget):
    _esm = (Path(__file__).parent / "knob.js").read_text(encoding="utf-8")
    value = traitlets.Any()
    label = traitlets.Unicode().tag(sync=True)
    reminder = traitlets.Unicode().tag(sync=True)  # beside the label
    meaning = traitlets.Unicode().tag(sync=True)  # under the track
    help = traitlets.Unicode().tag(sync=True)  # on hover
    disabled = traitlets.Bool().tag(sync=True)
    scale = traitlets.Dict().tag(sync=True)  # the steps' `texts`, and the `index` of the value
    answered = traitlets.Unicode().tag(sync=True)  # the id of the page's latest move

    def __init__(
        self,
        lock: AbstractContextManager[Any],
        words: Callable[[Any], str] = str,
        parse: Callable[[str], Any] = typed_number,
        **texts: str,
    ) -> None:
        """Make a knob with these texts. `lock` is held by whoever calls `show`. `parse` undoes
        `words`, and gives back any other text as it is, for the observer of `value` to refuse.
        Either way it calls `show` later."""
        super().__init__(scale={"texts": [""], "index": 0}, **texts)
        self._latest_move = ""
        self._lock, self._words, self._parse = lock, words, parse
        self.on_msg(lambda _, move, __: self._moved(str(move["text"]), str(move["id"])))
        self.add_class("cf-slider")

    def show(self, steps: Sequence[Any], value: Any) -> None:
        """Show a `value`, which is one of the `steps`. This answers every move so far."""
        with self.hold_sync():
            self.scale = {"texts": list(map(self._words, steps)), "index": steps.index(value)}
            self.answered = self._latest_move
        self.value = value

    def _moved(self, text: str, move_id: str) -> None:
        with self._lock:
            value, is_settled = self._parse(text), self.answered == self._latest_move
            self._latest_move = move_id
            if is_settled and value == self.value:  # no observer will hear of it
                self.answered = move_id
            self.value = value
