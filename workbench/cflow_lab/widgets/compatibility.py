"""What differs between ipywidgets 8 and ipywidgets 7.7, which Colab has."""

from collections.abc import Iterable
from typing import Any


def titled(container: Any, titles: Iterable[str]) -> Any:
    """Name the pages of a Tab or an Accordion. Version 7 has no `titles` argument."""
    for index, title in enumerate(titles):
        container.set_title(index, title)
    return container


def set_tooltip(control: Any, text: str) -> None:
    """Give a control a tooltip. In version 7 only buttons have a `tooltip`. Other controls have one
    on their label."""
    control.set_trait("tooltip" if control.has_trait("tooltip") else "description_tooltip", text)


def take_uploads(upload: Any) -> list[tuple[str, bytes]]:
    """The name and content of each file in a FileUpload. It is emptied, since otherwise choosing
    the same file again would be no change."""
    files = upload.value
    upload.set_trait("value", type(files)())
    if isinstance(files, dict):  # version 7
        return [(name, bytes(file["content"])) for name, file in files.items()]
    return [(file["name"], bytes(file["content"])) for file in files]
