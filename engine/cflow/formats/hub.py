"""The Hugging Face hub, with its failures put into words."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cflow.errors import CflowError


def download_model(repository: str, patterns: list[str]) -> Path:
    """The folder of the repository's matching files, fetched once and then kept in the cache."""
    from huggingface_hub import snapshot_download

    with _explained(repository):
        return Path(snapshot_download(repository, allow_patterns=patterns))


def cached_model(repository: str) -> Path | None:
    """The cached folder of a repository, if there is one. This never touches the network."""
    from huggingface_hub import try_to_load_from_cache

    with _explained(repository):
        config = try_to_load_from_cache(repository, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def cached_bytes(repository: str) -> int:
    """How much of a repository the cache holds, with the files that are still arriving."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    # A snapshot links to the blobs, or holds the files itself where there are no symbolic links.
    sizes = {}
    for path in [*folder.glob("blobs/*"), *folder.glob("snapshots/*/*")]:
        with suppress(OSError):  # it was renamed just now
            sizes[path.resolve()] = path.stat().st_size
    return sum(sizes.values())


def stream_dataset_file(repository: str, name: str, limit_bytes: int) -> Iterator[bytes]:
    """The first `limit_bytes` of a file in a data set, without downloading the rest."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url = hf_hub_url(repository, name, repo_type="dataset")
    with (
        _explained(repository),
        get_session().stream("GET", url, headers=build_hf_headers(), timeout=30) as response,
    ):
        hf_raise_for_status(response)
        for chunk in response.iter_bytes(1 << 16):
            yield chunk[:limit_bytes]
            limit_bytes -= len(chunk)
            if limit_bytes <= 0:
                return


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError

    try:
        yield
    except GatedRepoError as error:
        raise CflowError(
            f"{repository!r} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except Exception as error:  # the hub's client raises those of its HTTP library too
        causes = (error, error.__cause__)
        statuses = {getattr(getattr(e, "response", None), "status_code", None) for e in causes}
        if isinstance(error, HFValidationError) or statuses & {401, 403, 404}:
            raise CflowError(
                f"{repository!r} is unknown: it is no file or folder here, and the Hugging Face "
                "hub has no such name, or keeps it private. Check the spelling."
            ) from error
        raise CflowError(
            f"{repository!r} is not on this computer, and it could not be downloaded from the "
            f"Hugging Face hub ({type(error).__name__}). Check the network and the free disk "
            "space, or give the path of a local copy."
        ) from error
