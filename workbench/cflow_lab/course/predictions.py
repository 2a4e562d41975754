"""A lesson's "Predict": the student guesses, then measures, and only then reads why.

The explanations are kept out of the notebooks, where they could be read too early. They are in the
folder `explanations`, which has a file for each lesson and a heading for each prediction.
"""

import re
from pathlib import Path
from typing import Any

from IPython.display import Markdown, display

from cflow.errors import check_choice

_EXPLANATIONS = Path(__file__).with_name("explanations")
_guesses: dict[str, str] = {}


def guess(name: str, answer: Any) -> None:
    """Take the student's guess for one of the course's predictions. Any words or number will do,
    since a guess is never marked."""
    check_choice("prediction", name, explanations())
    if answer is ... or not str(answer).strip():
        _guesses.pop(name, None)
        print("No guess yet. Put a number, or words in quotes, in place of the three dots.")
    else:
        _guesses[name] = str(answer)
        print(f"Your guess: {answer}")


def explain(name: str, **values: Any) -> None:
    """Show the explanation of one of the course's predictions, once the student has guessed.
    `values` fill the text's fields, so that it can quote the numbers of the figure above it."""
    texts = explanations()
    check_choice("prediction", name, texts)
    if name not in _guesses:
        print("The explanation waits for your guess. Run the guess's cell, and then this one.")
        return
    print(f"You guessed: {_guesses[name]}")
    display(Markdown(texts[name].format(**values) if values else texts[name]))


def explanations() -> dict[str, str]:
    """The Markdown text for each prediction's name."""
    texts: dict[str, str] = {}
    for path in sorted(_EXPLANATIONS.glob("*.md")):
        _, *parts = re.split(r"^## (.+)\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
        texts.update(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
    return texts
