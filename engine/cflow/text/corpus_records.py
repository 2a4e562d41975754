"""The documents in a corpus of records: JSON Lines, a JSON array, or a table with a header line.

Where `is_cut`, the text is only the start of its file. Its last document then ends at the cut.
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jiter

from cflow.errors import CflowError, brief, require

SURROGATE = re.compile("[\ud800-\udfff]")  # Python's strings can hold these, but UTF-8 cannot
_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s,]*")
_LONGEST_WORD = len(r"\ud83d\ude00")  # an error this near to the end may be due to the cut
_DELIMITERS = (",", ";", "\t", "|")


def looks_like_json(text: str) -> bool:
    """Whether it starts as a JSON object does, or with a list of objects or of strings."""
    if re.match(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:', text):
        return True
    with suppress(ValueError):
        if start := re.match(r'\s*\[\s*(?=")', text):
            _, end = _DECODER.raw_decode(text, start.end())
            return bool(re.compile(r'\s*(,\s*"|\]\s*$)').match(text, end))
    return False


def looks_like_table(text: str) -> bool:
    """Whether it starts with a header line such as Doc Id,text. Prose would have a space after
    its commas."""
    first_line = re.match(r'(?:[\w",;\t|./:#-]|(?<=\w) (?=\w))++\n', text)
    return bool(first_line and _delimiter(first_line[0]))


def json_documents(text: str, path: Path, is_cut: bool) -> Iterator[str]:
    """The documents in JSON. Each record is {"text": "..."} or a string. They follow each other, or
    are in one array."""

    def refusal(at: int, problem: str) -> CflowError:
        line = text.count("\n", 0, at) + 1
        return CflowError(
            f'Line {line} of {path} must be JSON of the form {{"text": "..."}}, but {problem}.'
        )

    bracket = re.match(r"\s*\[", text)
    at = bracket.end() if bracket else 0
    while (at := _after_gap(text, at)) < len(text):
        if bracket and text[at] == "]":
            if (at := _after_gap(text, at + 1)) < len(text):
                raise refusal(at, "it goes on after the end of the array")
            return
        try:
            record, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            at_end = error.msg.startswith("Unterminated") or error.pos + _LONGEST_WORD >= len(text)
            if is_cut and at_end:
                yield _text_before_cut(text[at:])
                return
            raise refusal(at, f"it is not valid JSON ({error})") from None
        except (ValueError, RecursionError):
            raise refusal(at, "it is nested too deep, or has too long a number") from None
        if isinstance(record, dict) and "text" not in record:
            raise refusal(at, f"its keys are {brief(list(record))}")
        document = record["text"] if isinstance(record, dict) else record
        if not isinstance(document, str):
            raise refusal(at, f"it has {brief(document)} in place of a string")
        if SURROGATE.search(document):
            raise refusal(at, "its text is not valid Unicode")
        yield document
        at = end
    require(is_cut or not bracket, f"{path} is truncated: its JSON array does not end.")


def table_documents(text: str, path: Path, is_cut: bool) -> list[str]:
    """The column that the header line calls "text"."""
    # The module's own limit on the length of a cell is less than that of many a document.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    first_line = text.lstrip("\n").partition("\n")[0]
    # A table of one column needs no delimiter, so a comma in it is a part of the text.
    delimiter = _delimiter(first_line) or "\x1f"
    names = _column_names(first_line, delimiter)
    require(
        names.count("text") == 1,
        f'The first line of {path} must name exactly one column "text", but it is '
        f"{brief(first_line)}. Give that name to the column that holds the documents, and remove "
        "any lines above the names.",
    )
    column = names.index("text")
    rows = _rows(text, delimiter, path, is_cut)
    for line, row in rows:
        require(
            len(row) == len(names) or (is_cut and line == rows[-1][0] and len(row) < len(names)),
            f"Line {line} of {path} has {len(row)} cells, but its header has {len(names)}. Put a "
            f"text that holds {delimiter!r} or a new line in double quotes.",
        )
    return [row[column] for _, row in rows[1:] if column < len(row)]


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _text_before_cut(start: str) -> str:
    """As much as there is of the text of a record, given the start of its JSON."""
    with suppress(ValueError):
        record = jiter.from_json(start.encode(), partial_mode="trailing-strings")
        document = record.get("text") if isinstance(record, dict) else record
        return document if isinstance(document, str) else ""
    return ""


def _delimiter(first_line: str) -> str | None:
    """The delimiter that cuts a header line into several names, of which one is "text"."""
    for delimiter in _DELIMITERS:
        names = _column_names(first_line, delimiter)
        if len(names) > 1 and "text" in names:
            return delimiter
    return None


def _column_names(first_line: str, delimiter: str) -> list[str]:
    return [name.strip().strip('"').strip().lower() for name in first_line.split(delimiter)]


def _rows(text: str, delimiter: str, path: Path, is_cut: bool) -> list[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        if is_cut and "end of data" in str(error):  # the cut fell between two quotes
            return _rows(text + '"', delimiter, path, is_cut=False)
        raise CflowError(
            f"Line {reader.line_num} of {path} is not a row of a table ({error}). Put a text that "
            'holds quotes in double quotes, and write its own as "".'
        ) from None
