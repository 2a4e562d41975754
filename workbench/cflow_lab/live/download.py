"""Downloading a model in a child process, because a download in a thread cannot be cancelled."""

from collections.abc import Callable
from itertools import count

from cflow.formats.hub import cached_bytes
from cflow.formats.loading import hub_folder, is_downloaded
from cflow_lab.live.child import Child, Message, abandon, serve

_CHECK_SECONDS = 0.1
_CHECKS_PER_REPORT = 3
_CHUNK_BYTES = 64 << 10


def fetch(repository: str, check: Callable[[], None], report: Callable[[int], None]) -> None:
    """Put a model into the hub's cache, where `cflow.load` finds it.

    `check` raises to cancel. `report` is given the bytes that have arrived so far.
    """
    if is_downloaded(repository):
        return
    with Child(__name__, {"repository": repository}) as child:
        try:
            received_bytes = 0
            for checks in count():
                ended = child.ends_within(_CHECK_SECONDS)
                check()
                if ended or checks % _CHECKS_PER_REPORT == 0:
                    # A file that is being renamed can be missed, and progress must not go back.
                    received_bytes = max(received_bytes, cached_bytes(repository))
                    report(received_bytes)
                if ended:
                    break
        finally:
            child.end()
        for _ in child.messages(f"The download of {repository!r} ended early. Try again."):
            pass  # the child sends nothing but an error, which this raises


def _download(job: Message, _: Callable[[Message], None]) -> None:
    from huggingface_hub import constants

    # The client writes 10 MB at a time, so on a slow network the progress would seem to be stuck.
    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
    hub_folder(job["repository"])


if __name__ == "__main__":
    serve(_download, on_stop=abandon)
