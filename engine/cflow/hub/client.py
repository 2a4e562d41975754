"""The Hugging Face hub and its cache."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cflow.errors import CflowError, require
from cflow.host.files import read_json
from cflow.hub.failures import explained
from cflow.hub.ids import HubId

_PASSING_FAILURES = (408, 429, 500, 502, 503, 504)  # HTTP statuses that are worth another try


def list_files(model: HubId) -> dict[str, int]:
    """Every file of the repository, with its size in bytes."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    with explained(model.repository):
        tree = HfApi().list_repo_tree(model.repository, revision=model.revision, recursive=True)
        return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def download_files(model: HubId, names: list[str]) -> Path:
    """The repository's folder in the cache, after fetching those of `names` that it lacks.

    The first file settles the commit of the others. `snapshot_download` would ask the hub's API
    for it, but a mirror's API may name a commit whose files it does not have.
    """
    from huggingface_hub import hf_hub_download

    with explained(model.repository):
        first = Path(hf_hub_download(model.repository, names[0], revision=model.revision))
        folder = first.parents[names[0].count("/")]  # which is named after its commit
        for name in names[1:]:
            hf_hub_download(model.repository, name, revision=folder.name)
            require(
                (folder / name).exists(),
                f"{model.repository!r} could not be downloaded: the server gave {name!r} from "
                "another commit than its other files. Check any proxy or mirror.",
            )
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


def cached_listing(folder: Path) -> dict[str, int]:
    """Every file of a cached folder's commit, if a recent `hf download` has recorded them."""
    with suppress(CflowError, KeyError, TypeError, AttributeError):
        files = read_json(folder.parents[1] / "trees" / f"{folder.name}.json")["files"]
        return {name: about["size"] for name, about in files.items()}
    return {}


def is_known_absent(folder: Path, name: str) -> bool:
    """Whether the hub has told its client that a cached folder's commit has no such file."""
    return (folder.parents[1] / ".no_exist" / folder.name / name).exists()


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
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

    if size_bytes <= 0:
        return
    wanted = {"Range": f"bytes={offset}-{offset + size_bytes - 1}", "Accept-Encoding": "identity"}
    with (
        explained(repository),
        http_stream_backoff(
            "GET",
            url,
            headers=build_hf_headers() | wanted,
            timeout=30,
            retry_on_status_codes=_PASSING_FAILURES,
        ) as reply,
    ):
        hf_raise_for_status(reply)
        # A server may ignore the range, and send the file from its start.
        start = 0 if reply.status_code == 206 else offset
        for chunk in reply.iter_bytes(1 << 16):
            yield (part := chunk[start : start + size_bytes])
            start, size_bytes = max(0, start - len(chunk)), size_bytes - len(part)
            if size_bytes == 0:
                return
