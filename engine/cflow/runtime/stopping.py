"""Stop strings, which may span tokens and may begin in the middle of one."""

from dataclasses import replace

from cflow.runtime.token import Token


class StopStrings:
    """A filter that holds tokens back while their text could be the beginning of a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held: list[Token] = []
        self.found = False
        self.trimmed: Token | None = None  # the token in whose middle the stop string began

    def add(self, token: Token, *, in_mid_character: bool) -> list[Token]:
        """The tokens that can now be shown."""
        self._held.append(token)
        text = "".join(token.text for token in self._held)
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.found = True
            return self._tokens_before(min(starts))
        if in_mid_character:
            return []
        harmless = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        shown = []
        # A token without text waits for the next, whose character it may have begun.
        while self._held and harmless >= max(len(self._held[0].text), 1):
            harmless -= len(self._held[0].text)
            shown.append(self._held.pop(0))
        return shown

    def release(self) -> list[Token]:
        """The tokens that were held back. Once the reply has ended, they are no stop string."""
        held, self._held = self._held, []
        return held

    def _tokens_before(self, characters: int) -> list[Token]:
        shown = []
        for token in self.release():
            if characters >= max(len(token.text), 1):
                shown.append(token)
            elif characters > 0:
                self.trimmed = replace(token, text=token.text[:characters])
                shown.append(self.trimmed)
            characters -= len(token.text)
        return shown
