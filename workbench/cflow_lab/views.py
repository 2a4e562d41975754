"""`view`: one of the workbench's views, alone."""

from typing import Any

from cflow.errors import check_choice, require
from cflow_lab.live.session import Session
from cflow_lab.state.settings import Settings
from cflow_lab.tabs import TABS
from cflow_lab.tabs.claims import ScorecardView
from cflow_lab.widgets.frame import frame
from cflow_lab.widgets.replacing import replace_earlier
from cflow_lab.widgets.view import View

_NEED_A_WORKBENCH = ("overview", "tried", "compare", "share")
ALONE: dict[str, type[View]] = {
    name: kind
    for tab in TABS
    for name, kind in (
        tab.only_alone | {name: kind for name, (_, kind) in tab.views.items()}
    ).items()
    if name not in _NEED_A_WORKBENCH
}


def view(name: str, model: Any = None, *, claim: int | None = None, **settings: Any) -> View:
    """One view alone. `model` and the settings are those that `Workbench` takes.

    `claim` narrows the scorecard to the row of that number.
    """
    check_choice("The view", name, ALONE)
    require(claim is None or name == "scorecard", 'claim applies only to the "scorecard" view.')
    session = Session()
    subject = session.shelf.subject(session.shelf.first_settings(model, Settings(), settings))
    made = ALONE[name](session, alone=True)
    if claim is not None and isinstance(made, ScorecardView):
        made.narrow_to(claim)
    frame(made, list(made.children), made.click)
    replace_earlier(made)
    with session.lock:
        session.listeners.append(made.redraw)
        session.adopt(subject)
        made.begin_alone()
    try:
        made.wait()  # otherwise the next cell would run beside its measurement
    except KeyboardInterrupt:
        made.close()
        raise
    return made
