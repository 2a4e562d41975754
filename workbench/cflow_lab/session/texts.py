"""The texts that quality is measured on: the bundled ones, and those that the user has given."""

import hashlib
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from cflow import CflowError
from cflow.errors import require
from cflow.host.files import bundled_folder
from cflow.text.corpus import Text, check_unicode, documents_of, read_documents
from cflow_lab.session.subject import Subject

_HELD_OUT_SHARE = 5  # one part in five
_RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")


@dataclass(frozen=True)
class Corpus:
    """A named text. Two are equal if they hold the same documents, so a result follows its text,
    not a name."""

    name: str = field(compare=False)
    documents: tuple[str, ...] = field(compare=False, repr=False)
    digest: bytes = field(repr=False)

    @classmethod
    def of(cls, name: str, documents: Sequence[str]) -> "Corpus":
        digest = hashlib.sha256()
        for document in documents:
            check_unicode(document)
            digest.update(hashlib.sha256(document.encode()).digest())
        return cls(name, tuple(documents), digest.digest())

    def split(self) -> tuple[list[str], list[str]]:
        """Text to fit a repair on, and other text to judge it on: every fifth document, or the
        last fifth of each if there are few. A document that is repeated counts once."""
        documents = list(dict.fromkeys(self.documents))
        if len(documents) >= _HELD_OUT_SHARE:
            held_out = documents[_HELD_OUT_SHARE - 1 :: _HELD_OUT_SHARE]
            del documents[_HELD_OUT_SHARE - 1 :: _HELD_OUT_SHARE]
            return documents, held_out
        cuts = [(text, len(text) - len(text) // _HELD_OUT_SHARE) for text in documents]
        return [text[:cut] for text, cut in cuts], [text[cut:] for text, cut in cuts]


@cache
def bundled() -> tuple[Corpus, Corpus]:
    """The stories, and the mixed text."""
    folder = bundled_folder("data")
    return (
        Corpus.of("the bundled stories", read_documents(folder / "stories.txt")),
        Corpus.of("the bundled mixed text", read_documents(folder / "mixed.txt")),
    )


class Texts:
    """The texts that can be chosen, and the choice. Every view of one workbench measures on the
    same text. One that was given is never lost."""

    def __init__(self) -> None:
        self.given: list[Corpus] = []
        self.chosen: Corpus | None = None  # None is the bundled text that suits the model

    def for_subject(self, subject: Subject) -> Corpus:
        """The chosen text, or else the bundled one that suits the model. The shipped checkpoints
        know only children's stories."""
        stories, mixed = bundled()
        is_home_made = subject.writer and subject.writer.model.card.training
        return self.chosen or (stories if is_home_made else mixed)

    def add(self, text: Text, name: str = "") -> None:
        """Choose a file or a list of documents."""
        documents = [document for document in documents_of(text) if document.strip()]
        require(documents, "The text is empty. Give a few paragraphs.")
        name = name or ("your text" if isinstance(text, list | tuple) else Path(str(text)).name)
        corpus = Corpus.of(self._unused(name), documents)
        known = [*bundled(), *self.given]
        if corpus not in known:
            self.given.append(corpus)
        self.chosen = next((one for one in known if one == corpus), corpus)

    def add_bytes(self, content: bytes, name: str) -> str:
        """Choose what was pasted or uploaded. It is read as a file would be, and the result is
        whatever the reader had to warn of."""
        suffix = Path(name).suffix.lower()
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", UserWarning)
            path = Path(folder) / f"text{suffix if suffix in _RECORD_SUFFIXES else '.txt'}"
            path.write_bytes(content)
            try:
                self.add(path, name)
            except CflowError as error:
                raise CflowError(str(error).replace(str(path), name)) from error
        remarks = [str(warning.message) for warning in said]
        return " ".join(one.replace(str(path), name) for one in remarks if str(path) in one)

    def _unused(self, name: str) -> str:
        taken = {one.name for one in self.given}
        names = [name, *(f"{name} ({number})" for number in range(2, len(taken) + 2))]
        return next(one for one in names if one not in taken)
