"""The Hugging Face hub and its cache, with its failures put into words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cflow.errors import CflowError
from cflow.formats.hub_id import HubId


def list_files(model: HubId) -> dict[str, int]:
    """Every file of the repository, with its size in bytes."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    with _explained(model.repository):
        tree = HfApi().list_repo_tree(model.repository, revision=model.revision, recursive=True)
        return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def download_files(model: HubId, names: list[str]) -> Path:
    """The repository's folder in the cache, after fetching those of `names` that it lacks.

    The first file settles the commit of the others. `snapshot_download` would ask the hub's API
    for it, but a mirror's API may name a commit whose files it does not have.
    """
    from huggingface_hub import hf_hub_download

    with _explained(model.repository):
        first = Path(hf_hub_download(model.repository, names[0], revision=model.revision))
        folder = first.parents[names[0].count("/")]  # which is named after its commit
        for name in names[1:]:
            hf_hub_download(model.repository, name, revision=folder.name)
            (folder / name).stat()  # a mirror may have answered with another commit's file
    return folder


def read_range(model: HubId, name: str, offset: int, size_bytes: int) -> bytes:
    """A part of a file, without downloading the rest. It is shorter at the file's end."""
    from huggingface_hub import hf_hub_url

    url = hf_hub_url(model.repository, name, revision=model.revision)
    return b"".join(_stream(model.repository, url, offset, size_bytes))


def stream_dataset_file(repository: str, name: str, limit_bytes: int) -> Iterator[bytes]:
    """The first `limit_bytes` of a file in a data set, without downloading the rest."""
    from huggingface_hub import hf_hub_url

    return _stream(repository, hf_hub_url(repository, name, repo_type="dataset"), 0, limit_bytes)


def cached_folder(model: HubId) -> Path | None:
    """The repository's folder in the cache, if there is one. This never touches the network."""
    cache, commit = _cache_of(model), model.revision
    with suppress(OSError):  # a branch has a file that names its commit
        commit = (cache / "refs" / model.revision).read_text().strip()
    folder = cache / "snapshots" / commit
    return folder if re.fullmatch("[0-9a-f]{40}", commit) and folder.is_dir() else None


def cached_bytes(model: HubId) -> int:
    """How much of a repository the cache holds, with the files that are still arriving."""
    cache = _cache_of(model)
    # A snapshot links to the blobs, or holds the files itself where there are no symbolic links.
    sizes = {}
    for path in [*cache.glob("blobs/*"), *cache.glob("snapshots/**/*")]:
        with suppress(OSError):  # it was renamed just now
            if path.is_file():
                sizes[path.resolve()] = path.stat().st_size
    return sum(sizes.values())


def _cache_of(model: HubId) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{model.repository.replace('/', '--')}")


def _stream(repository: str, url: str, offset: int, size_bytes: int) -> Iterator[bytes]:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    if size_bytes <= 0:
        return
    wanted = {"Range": f"bytes={offset}-{offset + size_bytes - 1}", "Accept-Encoding": "identity"}
    with (
        _explained(repository),
        get_session().stream("GET", url, headers=build_hf_headers() | wanted, timeout=30) as reply,
    ):
        hf_raise_for_status(reply)
        # A server may ignore the range, and send the file from its start.
        start = 0 if reply.status_code == 206 else offset
        for chunk in reply.iter_bytes(1 << 16):
            yield (part := chunk[start : start + size_bytes])
            start, size_bytes = max(0, start - len(chunk)), size_bytes - len(part)
            if size_bytes == 0:
                return


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise CflowError(_explanation(repository, error)) from error


def _explanation(repository: str, error: Exception) -> str:
    from huggingface_hub import errors

    refusals = (e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError))
    refusal = next(refusals, None)
    status = refusal.response.status_code if refusal else None
    reason = ""
    if refusal and status in (401, 403):
        said = " ".join((refusal.server_message or refusal.response.reason_phrase).split())
        reason = f' The server answered {status}: "{said[:400]}"'
    if isinstance(refusal, errors.GatedRepoError):
        advice = "Accept its terms on the hub, then run `hf auth login`."
        return f"{repository!r} is gated. {advice}{reason}"
    if isinstance(refusal, errors.RevisionNotFoundError):
        return f"{repository!r} has no such branch, tag or commit. Check the address."
    if isinstance(refusal, errors.RemoteEntryNotFoundError):
        name = refusal.response.url.path.rpartition("/")[2]
        return f"The hub has {repository!r}, but not its file {name!r}. Check any proxy or mirror."
    # To someone who has not logged in, the hub answers 401 for a name that does not exist.
    if status == 404 or isinstance(refusal, errors.RepositoryNotFoundError):
        return (
            f"{repository!r} is unknown: it is no file or folder here, and the Hugging Face hub "
            f"has no such name, or keeps it private. Check the spelling.{reason}"
        )
    if reason:
        return (
            f"{repository!r} is not on this computer, and access to it was refused. Check your "
            f"token with `hf auth whoami`, and any proxy or mirror.{reason}"
        )
    return (
        f"{repository!r} is not on this computer, and it could not be downloaded from the "
        f"Hugging Face hub ({type(error).__name__}). Check the network and the free disk "
        "space, or give the path of a local copy."
    )
