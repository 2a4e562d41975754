"""Text files as lists of documents, for training, calibration and perplexity."""

import json
import re
from pathlib import Path

from cflow.errors import CflowError, require
from cflow.formats.hub import stream_dataset_file
from cflow.host.files import PathLike, as_path, cache_folder, read_text, replacing

SEPARATOR = "<|endoftext|>"
DEFAULT_LIMIT_BYTES = 20_000_000
_HUB_FILES = {
    "tinystories": "TinyStoriesV2-GPT4-train.txt",
    "tinystories-valid": "TinyStoriesV2-GPT4-valid.txt",
}


def read_documents(source: PathLike, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> list[str]:
    """The documents in the first `limit_bytes` of a .txt, a .jsonl or "tinystories"."""
    path = as_path(source, "The corpus")
    if source in _HUB_FILES and not path.is_file():
        path = _download(_HUB_FILES[str(source)], limit_bytes + 1)
    text = read_text(path, limit_bytes)
    is_jsonl = path.suffix.lower() in (".jsonl", ".ndjson")
    pieces = text.split("\n" if is_jsonl else SEPARATOR)
    if len(pieces) > 1 and path.stat().st_size > limit_bytes:
        pieces.pop()  # the limit cut it short
    if is_jsonl:
        pieces = [_text_of(line, n, path) for n, line in enumerate(pieces, 1) if line.strip()]
    documents = [document for piece in pieces if (document := piece.strip())]
    require(documents, f"{path} is empty: it holds no text.")
    return documents


def _text_of(line: str, number: int, path: Path) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise CflowError(f'Line {number} of {path} must be JSON of the form {{"text": "..."}}.')
    return text


def _download(name: str, limit_bytes: int) -> Path:
    path = cache_folder() / "corpora" / f"{limit_bytes}-{name}"
    if not path.exists():
        with replacing(path) as partial, partial.open("wb") as file:
            file.writelines(stream_dataset_file("roneneldan/TinyStories", name, limit_bytes))
    return path
