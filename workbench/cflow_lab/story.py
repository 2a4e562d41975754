"""The text of the live run, slowed down for a reader."""

import time

_TOKENS_PER_SECOND = 30
_PAUSE_SECONDS = 3  # between the end of one story and the start of the next


class Story:
    """A small model writes a story in the blink of an eye. One is kept and shown at reading speed,
    while the engine goes on to others that nobody sees."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._started = float("-inf")
        self.listening = False

    def begin(self) -> None:
        """The engine starts a text. It is kept only if the reader has finished the last one."""
        reading_seconds = len(self._pieces) / _TOKENS_PER_SECOND + _PAUSE_SECONDS
        self.listening = time.monotonic() - self._started > reading_seconds
        if self.listening:
            self._pieces, self._started = [], time.monotonic()

    def add(self, piece: str, *, is_end: bool) -> None:
        self.listening = self.listening and not is_end
        if self.listening:
            self._pieces.append(piece)

    def revealed(self) -> str:
        return "".join(self._pieces[: int((time.monotonic() - self._started) * _TOKENS_PER_SECOND)])
