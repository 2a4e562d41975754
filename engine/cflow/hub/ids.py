"""The ways in which people write the name of a model on the Hugging Face hub.

owner/name
owner/name-GGUF:Q4_K_M
owner/name-GGUF/folder/file.gguf
hf.co/owner/name-GGUF:Q4_K_M
https://huggingface.co/owner/name-GGUF/blob/main/file.gguf
"""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

# The hub's own rule: each half starts and ends with a letter, a digit or "_", the name has at most
# 96 characters, and there is no "--", no ".." and no final ".git".
_REPOSITORY = re.compile(r"(?!.*(--|\.\.|\.git$))\b[\w.-]{1,96}\b/\b[\w.-]{1,96}\b", re.ASCII)
_PARTS = re.compile(r"(?P<repository>[^/:]+/[^/:]+)(?::(?P<tag>[\w.-]+)|/(?P<path>[^\0\\\n]*))?")
_ADDRESS = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)"
    r"(?P<name>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.IGNORECASE,
)
_PAGE = re.compile(r"(?:tree|blob|resolve)/(?P<revision>refs/\w+/[^/]+|[^/]+)/?(?P<path>.*)")
_FILE_SUFFIXES = (".cflow", ".vflow", ".gguf", ".safetensors", ".json")
_NOT_OWNERS = ("datasets/", "spaces/", "collections/", "papers/", "docs/", "blog/")


@dataclass(frozen=True)
class HubId:
    """A model's place on the hub."""

    repository: str  # "owner/name"
    revision: str = "main"
    path: str = ""  # of a GGUF file or a folder in the repository
    tag: str = ""  # the quantisation that picks one of its GGUF files


def is_address(source: str) -> bool:
    """Whether a name says that it is on the hub, as "hf://owner/name" does."""
    return _ADDRESS.fullmatch(source) is not None


def parse_hub_id(source: object) -> HubId | None:
    """The place on the hub that `source` names, or None. Such a name may also be a local path."""
    if not isinstance(source, str):
        return None
    address = _ADDRESS.fullmatch(source)
    parts = _PARTS.fullmatch(address["name"] if address else source)
    if not parts or not _REPOSITORY.fullmatch(parts["repository"]):
        return None
    repository, revision, path = parts["repository"], "main", parts["path"] or ""
    if page := _PAGE.fullmatch(path):
        revision, path = unquote(page["revision"]), page["path"]
    if address:
        if repository.startswith(_NOT_OWNERS):
            return None
        # A click on one quantisation of a model's page adds that file's name to the address.
        shown = parse_qs(address["query"] or "").get("show_file_info")
        path = shown[0] if shown else unquote(path).strip("/")
        if path.lower().endswith((".safetensors", ".json", ".md")):
            path = path.rpartition("/")[0]  # such a file is only a part of the model in its folder
    elif parts["path"] is not None:
        if not path.lower().endswith(".gguf"):
            return None
    elif not parts["tag"] and repository.lower().endswith(_FILE_SUFFIXES):
        return None
    if ".." in f"{revision}/{path}".split("/"):
        return None
    return HubId(repository, revision, path, parts["tag"] or "")
