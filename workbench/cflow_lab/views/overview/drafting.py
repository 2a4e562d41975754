"""The text that was written with drafting, with its accepted guesses marked."""

from collections.abc import Sequence
from itertools import groupby

from cflow.runtime.generation import Token
from cflow_lab.drawing.markup import escape


def marked_text(tokens: Sequence[Token]) -> str:
    """HTML. The style sheet both underlines and tints a mark."""
    parts = []
    for drafted, run in groupby(tokens, key=lambda token: token.drafted):
        words = escape("".join(token.text for token in run))
        parts.append(f'<mark class="cf-drafted">{words}</mark>' if drafted and words else words)
    return "".join(parts)
