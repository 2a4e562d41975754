"""Why a request to the Hugging Face hub failed, and what to do about it, in words."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from cflow.errors import CflowError
from cflow.host.extras import pip_install

_DISK_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


@contextmanager
def explained(repository: str) -> Iterator[None]:
    """Turn whatever the hub's client raises into a CflowError."""
    try:
        yield
    except CflowError:
        raise
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise CflowError(_explanation(repository, _causes(error))) from error


def _causes(error: BaseException | None) -> list[BaseException]:
    """An error and those that led to it. Each library wraps the errors of the one below."""
    causes = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _explanation(repository: str, causes: list[BaseException]) -> str:
    from huggingface_hub.errors import HfHubHTTPError

    failed = f"{repository!r} could not be downloaded from the Hugging Face hub."
    refusal = next((cause for cause in causes if isinstance(cause, HfHubHTTPError)), None)
    if refusal is None:
        return f"{failed} {_local_cause(causes) or _network_cause(causes)}"
    status = refusal.response.status_code
    if status in (401, 403, 404):
        return _refusal(repository, refusal)
    advice = "Try again later."
    if status == 429:
        advice = "That means too many requests. Wait a few minutes, or run `hf auth login`."
    elif status == 407:
        advice = "That means that a proxy wants a password. Put it into the proxy's address."
    return f"{failed} The server answered {status}. {advice}"


def _refusal(repository: str, refusal: Any) -> str:
    """The message for a server that lacks what was asked for, or will not give it."""
    from huggingface_hub import errors

    status, reason = refusal.response.status_code, ""
    if status != 404:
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
    return (
        f"Access to {repository!r} on the hub was refused. Check your token with "
        f"`hf auth whoami`, and any proxy or mirror.{reason}"
    )


def _local_cause(causes: list[BaseException]) -> str | None:
    """A fault of this computer's settings or of its disk, if it was one."""
    import ssl

    from huggingface_hub import constants, errors

    for cause in causes:
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids it. Unset that variable."
        if isinstance(cause, ImportError) and "socksio" in str(cause):
            return (
                "A SOCKS proxy is set, which needs the package socksio. To install it, run this "
                f"in a terminal: {pip_install('socksio')}"
            )
        # These errors quote the proxy's address, which may hold a password, so we do not.
        if isinstance(cause, ValueError) and "scheme for proxy" in str(cause):
            return (
                "The address of a proxy must begin with http://, https://, socks5:// or "
                "socks5h://. Correct ALL_PROXY, HTTPS_PROXY or HTTP_PROXY."
            )
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                "The server's certificate is not trusted. If a proxy inspects your traffic, set "
                "SSL_CERT_FILE to the file of its certificate."
            )
        if isinstance(cause, OSError) and cause.errno in _DISK_FAILURES:
            return (
                f"The cache in {constants.HF_HUB_CACHE} cannot be written: {cause.strerror}. "
                "Mend that, or set HF_HUB_CACHE to another folder."
            )
    return None


def _network_cause(causes: list[BaseException]) -> str:
    from urllib.request import getproxies, proxy_bypass

    from huggingface_hub import constants

    server = urlsplit(constants.ENDPOINT)
    schemes = [scheme for scheme in (server.scheme, "all") if scheme in getproxies()]
    failed = f"The request to {server.hostname} failed ({type(causes[-1]).__name__})"
    if schemes and not proxy_bypass(server.hostname or ""):
        variable = f"{schemes[0].upper()}_PROXY"
        return f"{failed}. It goes through a proxy, so check the proxy, or correct {variable}."
    return f"{failed}. Check the network, or give the path of a local copy."
