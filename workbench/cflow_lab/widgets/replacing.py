"""Running a cell again closes the widgets that it made before, and so stops their threads."""

from typing import Any

_made: dict[object, tuple[object, list[Any]]] = {}  # cell -> (which run of it, its widgets)


def in_a_notebook() -> bool:
    from IPython import get_ipython

    return hasattr(get_ipython(), "kernel")


def replace_earlier(widget: Any) -> None:
    from IPython import get_ipython

    shell = get_ipython()
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    # A front end that does not say which cell is running is taken to mean the same code.
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
    if not cell:
        return
    run = request["header"]["msg_id"]
    earlier_run, made = _made.get(cell, (run, []))
    if earlier_run != run:
        for earlier in made:
            earlier.close()
        made = []
    _made[cell] = run, [*made, widget]
