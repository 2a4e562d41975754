"""A scenario's steps, as a list that ticks itself off."""

from collections.abc import Sequence

from cflow_lab.drawing.markup import escape
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.scenarios import Step


def steps_html(steps: Sequence[Step], visited: Sequence[Configuration]) -> str:
    """A step is done once any settings have met it. The first that is not names its control in
    `data-next`, for the style sheet to point at."""
    done = [any(map(step.holds, visited)) for step in steps]
    items = []
    for number, step in enumerate(steps):
        marks = ""
        if done[number]:
            marks = ' class="cf-done"'
        elif all(done[:number]):
            marks = f' aria-current="step" data-next="{step.control}"'
        items.append(f'<li value="{number + 1}"{marks}>{escape(step.text)}</li>')
    return f'<ol class="cf-steps" aria-label="Steps to try">{"".join(items)}</ol>' if items else ""
