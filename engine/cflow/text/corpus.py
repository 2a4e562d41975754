"""Text files as lists of documents, for training, calibration and perplexity."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cflow.errors import CflowError, brief, require, warn
from cflow.host.files import (
    PathLike,
    as_path,
    bundled_folder,
    cache_folder,
    decoded,
    read_bytes,
    replacing,
)
from cflow.host.limits import require_memory
from cflow.hub.client import stream_dataset_file
from cflow.text import corpus_records as records

Text = PathLike | Sequence[str]  # a corpus file, or the documents themselves
SEPARATOR = "<|endoftext|>"
DEFAULT_LIMIT_BYTES = 20_000_000  # how much of a corpus on the hub is downloaded
_PIPE_CHARACTERS = 20_000_000
_HUB_FILES = {
    "tinystories": "TinyStoriesV2-GPT4-train.txt",
    "tinystories-valid": "TinyStoriesV2-GPT4-valid.txt",
}
BUNDLED_TEXTS = ("mixed", "stories")  # in data/, as NAME.txt
_CORPUS_COPIES = 4  # its bytes, its text, its parts and its documents
_PIECE_CHARACTERS = 8192
_TOKENIZER_BYTES = 200  # that a tokenizer takes for each character while it works
_NOT_ASCII = bytes(range(128, 256))
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x1f]")
# What other text turns into when it is read as Windows-1252
_NOT_WESTERN = re.compile(
    "[ÂÃ][\xa0-\xbf]|â€"  # UTF-8's accents and quotes
    "|(?:[Â-ï][^\0-\x7fÀ-ÿ]{1,2}){2}"  # UTF-8's other alphabets
    "|[\xa1-\xff]{3}[À-ÿ]{2}"  # words in another legacy encoding
)
_WINDOWS_ENCODING = "windows-1252"  # what Excel and Notepad call ANSI, in western languages
_END_OF_WORD = re.compile(r"(?<=\S)[ \n]")
# How a file starts -> what it is, and how to get text from it.
_NOT_TEXT = {
    rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed. Unpack it first",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": (
        "a zip archive or an office document. Unpack it, or save it as a .txt or a .csv"
    ),
    rb"PAR1\x15|ARROW1\0|\xff\xff\xff\xff": (
        "a Parquet or Arrow table. Save it as JSON Lines, as pandas does with "
        "to_json(path, orient='records', lines=True)"
    ),
    rb"%PDF-|\{\\rtf": "a PDF or RTF document. Save it as plain text",
}


def documents_of(text: Text) -> Sequence[str]:
    if not isinstance(text, list | tuple):
        return read_documents(text)  # type: ignore[arg-type]
    require(all(isinstance(d, str) for d in text), "A list of documents must hold only strings.")
    return text


def halves(text: Text) -> tuple[list[str], list[str]]:
    """Documents to calibrate on, and documents to hold out. They are dealt in turn, so that both
    halves have the same kinds of text."""
    documents = list(documents_of(text))
    require(len(documents) > 1, "Holding text out needs at least two documents. Give more text.")
    return documents[::2], documents[1::2]


def names_a_corpus(text: str) -> bool:
    """Whether a string names a corpus, and is not the text itself. A mistyped name of a file
    counts."""
    is_file = os.path.isfile(text) or re.fullmatch(r"\S+\.(txt|jsonl?|ndjson|csv|tsv)", text)  # noqa: PTH113
    return text in (*_HUB_FILES, *BUNDLED_TEXTS) or bool(is_file)


def read_documents(source: PathLike, limit_bytes: int | None = None) -> list[str]:
    """All the documents of a file, or those in its first `limit_bytes`. `source` may also be one of
    BUNDLED_TEXTS, or "tinystories". A file that has such a name comes first.

    The file is plain text, JSON Lines, a JSON array, or a CSV or TSV table with a column "text".
    """
    if isinstance(source, str) and _looks_like_prose(source):
        raise CflowError(
            f"Cannot read {brief(source)}: there is no such file. If this is the text itself, save "
            "it in a .txt. All functions but train also take a list of strings: [text]. "
            f"The bundled texts are {' and '.join(map(repr, BUNDLED_TEXTS))}."
        )
    path = as_path(source, "The corpus")
    if source in BUNDLED_TEXTS and not path.is_file():
        path = bundled_folder("data") / f"{source}.txt"
    is_from_hub = source in _HUB_FILES and not path.is_file()
    if is_from_hub:
        limit_bytes = limit_bytes or DEFAULT_LIMIT_BYTES
        path = _download(_HUB_FILES[str(source)], limit_bytes + 1)
    text, is_cut = _read(path, limit_bytes)
    if is_from_hub and is_cut and SEPARATOR in text:
        # It is a corpus of whole stories. A checkpoint resumes only on the very same ones.
        text, is_cut = text.rpartition(SEPARATOR)[0], False
    documents = [document for part in _parts(text, path, is_cut) if (document := part.strip())]
    require(documents or not is_cut, f"{path} holds no text within limit_bytes. Raise that limit.")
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
    require(
        not records.SURROGATE.search(text), "The text is not valid Unicode. Check its encoding."
    )


def _looks_like_prose(source: str) -> bool:
    """Whether a string that should name a file is more likely the text itself."""
    if source in (*_HUB_FILES, *BUNDLED_TEXTS) or os.path.exists(source):  # noqa: PTH110
        return False  # pathlib would raise on a very long name
    # A file's name has a suffix or a folder.
    return bool(source) and not re.search(r"\.\w+$|^\S*[/\\]", source[-255:])


def _read(path: Path, limit_bytes: int | None) -> tuple[str, bool]:
    """The text, and whether the file goes on after it."""
    size_bytes = os.path.getsize(path) if os.path.isfile(path) else 0  # noqa: PTH113, PTH202
    if not size_bytes:  # a pipe has no size, may never end, and can be read only once
        enough_bytes = 4 * (_PIPE_CHARACTERS + 4)  # no character takes more than four
        text, is_cut = _text_of(path, min(limit_bytes or enough_bytes, enough_bytes))
        require(
            len(text) <= _PIPE_CHARACTERS,
            f"{path} gives over {_PIPE_CHARACTERS:,} characters, which is the most that is read "
            "from a pipe. Save the text in a file.",
        )
        return text, is_cut
    _refuse_other_than_text(path)
    wanted_bytes = min(size_bytes, limit_bytes or size_bytes)
    remedy = "Give a part of it as a file of its own. Training also takes limit_bytes."
    require_memory(_CORPUS_COPIES * wanted_bytes, f"Reading the corpus {path}", remedy)
    return _text_of(path, wanted_bytes if wanted_bytes < size_bytes else -1)


def _text_of(path: Path, limit_bytes: int) -> tuple[str, bool]:
    """The text of a file in UTF-8, in UTF-16 with a byte-order mark, or in Windows-1252, and
    whether the limit cut it.

    The library tries them in turn. A statistical detector would misread short texts, like "café".
    """
    from bs4 import UnicodeDammit

    data = read_bytes(path, limit_bytes)
    if not data:  # for which the library would log that it has replaced some characters
        return "", False
    is_cut = len(data) == limit_bytes  # then its end may be half a character
    found = UnicodeDammit(
        data.rstrip(_NOT_ASCII) if is_cut else data, user_encodings=["utf-8", _WINDOWS_ENCODING]
    )
    if found.detector.sniffed_encoding or found.original_encoding != _WINDOWS_ENCODING:
        encoding = found.detector.sniffed_encoding or "utf-8"
        return decoded(path, data, encoding, is_cut=is_cut), is_cut
    # Almost any bytes are valid in that encoding, so it is only ever an assumption.
    text = decoded(path, data, _WINDOWS_ENCODING)
    require(
        not _CONTROL_CHARACTER.search(text),
        f"{path} is not text: it holds control characters. Save it as plain text, in UTF-8.",
    )
    if garbled := _NOT_WESTERN.search(text):
        raise CflowError(
            f"{path} is not valid UTF-8, and as Windows-1252 it would hold {garbled[0]!r}. It is "
            "damaged, or in another encoding. Save it as UTF-8."
        )
    warn(f"{path} is not UTF-8, so it is read as Windows-1252. If it is not, save it as UTF-8.")
    return text, is_cut


def _refuse_other_than_text(path: Path) -> None:
    start = read_bytes(path, 64)
    for pattern, what in _NOT_TEXT.items():
        require(not re.match(pattern, start), f"{path} is not text: it is {what}.")


def _parts(text: str, path: Path, is_cut: bool) -> Iterable[str]:
    """The documents in a file's text. What a file holds counts for more than its name, since
    records are often named .txt."""
    suffix = path.suffix.lower()
    if not text.strip():
        return []
    if suffix in (".json", ".jsonl", ".ndjson") or records.looks_like_json(text):
        return records.json_documents(text, path, is_cut)
    if suffix in (".csv", ".tsv") or records.looks_like_table(text):
        return records.table_documents(text, path, is_cut)
    if is_cut:  # perhaps in the middle of a separator
        starts = (SEPARATOR[:length] for length in range(1, len(SEPARATOR)))
        text = text.removesuffix(next(filter(text.endswith, starts), ""))
    return text.split(SEPARATOR)


def _download(name: str, limit_bytes: int) -> Path:
    path = cache_folder() / "corpora" / f"{limit_bytes}-{name}"
    if not path.exists():
        with replacing(path) as partial, partial.open("wb") as file:
            file.writelines(stream_dataset_file("roneneldan/TinyStories", name, limit_bytes))
    return path
