"""Numbers as they were typed.

A browser's number box drops the keys that it does not expect, so 0.5 or 0,5 becomes 5. Our boxes
take any text, and whatever uses the value refuses it if it is not a suitable number.
"""

from contextlib import suppress


def typed_number(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
