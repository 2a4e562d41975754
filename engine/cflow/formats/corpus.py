"""Text files as lists of documents, for training, calibration and perplexity."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from cflow.errors import CflowError, brief, require
from cflow.formats.hub import stream_dataset_file
from cflow.host.files import PathLike, as_path, cache_folder, read_text, replacing
from cflow.host.limits import require_memory

Text = PathLike | Sequence[str]  # a corpus file, or the documents themselves
SEPARATOR = "<|endoftext|>"
DEFAULT_LIMIT_BYTES = 20_000_000
_HUB_FILES = {
    "tinystories": "TinyStoriesV2-GPT4-train.txt",
    "tinystories-valid": "TinyStoriesV2-GPT4-valid.txt",
}
_CORPUS_COPIES = 4  # its bytes, its text, its parts and its documents
_PIECE_CHARACTERS = 8192
_TOKENIZER_BYTES = 200  # that a tokenizer takes for each character while it works
_END_OF_WORD = re.compile(r"(?<=\S)[ \n]")
_SURROGATE = re.compile("[\ud800-\udfff]")  # Python's strings can hold these, but UTF-8 cannot


def documents_of(text: Text) -> Sequence[str]:
    if not isinstance(text, list | tuple):
        return read_documents(text)  # type: ignore[arg-type]
    require(all(isinstance(d, str) for d in text), "A list of documents must hold only strings.")
    return text


def read_documents(source: PathLike, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> list[str]:
    """The documents in the first `limit_bytes` of a .txt, a .jsonl or "tinystories"."""
    if isinstance(source, str) and _looks_like_prose(source):
        raise CflowError(
            f"Cannot read {brief(source)}: there is no such file. If this is the text itself, save "
            "it in a .txt. Every function but train also takes a list of strings: [text]."
        )
    path = as_path(source, "The corpus")
    if source in _HUB_FILES and not path.is_file():
        path = _download(_HUB_FILES[str(source)], limit_bytes + 1)
    size_bytes = os.path.getsize(path) if os.path.isfile(path) else 0  # noqa: PTH113, PTH202
    if limit_bytes > DEFAULT_LIMIT_BYTES:
        limit_bytes = min(limit_bytes, max(size_bytes + 1, DEFAULT_LIMIT_BYTES))
        require_memory(_CORPUS_COPIES * limit_bytes, "This corpus", "Lower limit_bytes.")
    text = read_text(path, limit_bytes)
    is_jsonl = path.suffix.lower() in (".jsonl", ".ndjson")
    parts = text.split("\n" if is_jsonl else SEPARATOR)
    if len(parts) > 1 and size_bytes > limit_bytes:
        parts.pop()  # the limit cut it short
    if is_jsonl:
        parts = [_text_of(line, n, path) for n, line in enumerate(parts, 1) if line.strip()]
    documents = [document for part in parts if (document := part.strip())]
    require(documents, f"{path} is empty: it holds no text.")
    return documents


def pieces(document: str) -> Iterator[str]:
    """Parts of a few thousand characters, for a tokenizer. Each ends where a word does."""
    start = 0
    while cut := _END_OF_WORD.search(document, start + _PIECE_CHARACTERS):
        yield document[start : cut.start()]
        start = cut.start()
    yield document[start:]


def require_memory_to_tokenise(characters: int) -> None:
    if characters > 16 * _PIECE_CHARACTERS:  # less is not worth asking the system about
        require_memory(
            _TOKENIZER_BYTES * characters,
            f"Tokenising {characters:,} characters at once",
            "Give less text, or break it with spaces or new lines.",
        )


def check_unicode(text: str) -> None:
    require(not _SURROGATE.search(text), "The text is not valid Unicode. Check its encoding.")


def _looks_like_prose(source: str) -> bool:
    """Whether a string that should name a file is more likely the text itself."""
    if source in _HUB_FILES or os.path.exists(source):  # noqa: PTH110
        return False  # pathlib would raise on a very long name
    # A file's name has a suffix or a folder.
    return bool(source) and not re.search(r"\.\w+$|^\S*[/\\]", source[-255:])


def _text_of(line: str, number: int, path: Path) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str) or _SURROGATE.search(text):
        raise CflowError(f'Line {number} of {path} must be JSON of the form {{"text": "..."}}.')
    return text


def _download(name: str, limit_bytes: int) -> Path:
    path = cache_folder() / "corpora" / f"{limit_bytes}-{name}"
    if not path.exists():
        with replacing(path) as partial, partial.open("wb") as file:
            file.writelines(stream_dataset_file("roneneldan/TinyStories", name, limit_bytes))
    return path
