"""Downloading a model in a child process, because a download in a thread cannot be cancelled."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import count

from cflow.formats.hub_model import HubFiles, downloaded, find_on_hub, is_cached
from cflow.formats.places import hub_id_of
from cflow.host.files import PathLike
from cflow.host.processes import Child, Message, abandon, serve
from cflow.hub.client import cached_bytes
from cflow.hub.ids import HubId

_CHECK_SECONDS = 0.1
_CHECKS_PER_REPORT = 3
_CHUNK_BYTES = 64 << 10


def download_bytes(source: PathLike) -> int:
    """What `load` would still have to download. It asks the hub, unless the cache has it all."""
    model = hub_id_of(source)
    found = find_on_hub(model) if model else None
    return found.missing_bytes() if isinstance(found, HubFiles) else 0


def fetch(source: str, check: Callable[[], None], report: Callable[[int], None]) -> None:
    """Put a model into the hub's cache, where `cflow.load` finds it.

    `check` raises to cancel. `report` is given the bytes that have arrived so far, out of
    the `download_bytes(source)` that were missing at the start.
    """
    model = hub_id_of(source)
    if model is None or is_cached(model):
        return
    earlier_bytes = cached_bytes(model)  # such as another quantisation from the same repository
    with Child(__name__, asdict(model)) as child:
        try:
            received_bytes = 0
            for checks in count():
                ended = child.ends_within(_CHECK_SECONDS)
                check()
                if ended or checks % _CHECKS_PER_REPORT == 0:
                    # A file that is being renamed can be missed, and progress must not go back.
                    received_bytes = max(received_bytes, cached_bytes(model) - earlier_bytes)
                    report(received_bytes)
                if ended:
                    break
        finally:
            child.end()
        for _ in child.messages(f"The download of {source!r} ended early. Try again."):
            pass  # the child sends nothing but an error, which this raises


def _download(job: Message, _: Callable[[Message], None]) -> None:
    from huggingface_hub import constants

    # The client writes 10 MB at a time, so on a slow network the progress would seem to be stuck.
    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
    downloaded(HubId(**job))


if __name__ == "__main__":
    serve(_download, on_stop=abandon)
