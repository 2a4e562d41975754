"""The same text gives the same documents in every container, or the message names the cause."""

import bz2
import gzip
import json
import lzma
import os
import random
import zipfile

import pandas as pd
import pytest

import cflow
from cflow.text.corpus import SEPARATOR, read_documents

DOCUMENTS = [
    'Tom had a ball.\nHe said, "Look!"',
    "Zoë; a\tcat 🐈 \\ sat.",
    '"Hi," said [Al].',
    "NA",
]
TABLE = pd.DataFrame({"id": [1, 2, 3, 4], "text": DOCUMENTS, "about": "a, b"})
RECORDS = [{"about": {"text": "no"}, "text": text, "more": [None]} for text in DOCUMENTS]
LINES = TABLE.to_json(orient="records", lines=True)
FILES = {
    "plain.txt": f"\n{SEPARATOR}\n".join(DOCUMENTS),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "lines.json": LINES,
    "lines.txt": LINES,
    "strings.jsonl": "\n".join(map(json.dumps, DOCUMENTS)),
    "array.json": json.dumps(RECORDS, ensure_ascii=False),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "array": TABLE.to_json(orient="records"),
    "strings.json": json.dumps(DOCUMENTS),
    "strings.txt": json.dumps(DOCUMENTS, indent=1),
    "indented.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.csv": TABLE.to_csv(lineterminator="\n"),
    "commas.txt": TABLE.to_csv(index=False, lineterminator="\n"),
    "semicolons.CSV": TABLE.rename(columns=str.title).to_csv(sep=";", lineterminator="\r\n"),
    "tabs.tsv": TABLE.to_csv(sep="\t", index=False, quoting=1, lineterminator="\n"),
    "column.csv": TABLE[["text"]].to_csv(index=False, sep=";", lineterminator="\n"),
}
pytestmark = pytest.mark.filterwarnings("error")


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_documents(tmp_path, name):
    assert read_documents(saved(tmp_path, name, FILES[name])) == DOCUMENTS


@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize(
    "text",
    [
        "“It’s 20 °C,” he said – €5…",
        "café",
        "Où est l’œuf ?",
        "Grüße",
        "„Ja“, sagte der Bär.",
        "£5",
    ],
)
def test_windows_1252_gives_the_text_of_its_utf_8_copy(tmp_path, text, repeats):
    documents = ["Plain words. " * repeats + text, *[text] * repeats]
    table = pd.DataFrame({"id": 1, "text": documents}).to_csv(sep=";", lineterminator="\r\n")
    for name, content in {"a.txt": SEPARATOR.join(documents), "a.csv": table}.items():
        assert read_documents(saved(tmp_path, name, content)) == documents
        with pytest.warns(UserWarning, match="read as Windows-1252"):
            assert read_documents(saved(tmp_path, name, content.encode("cp1252"))) == documents


@pytest.mark.parametrize(
    "data",
    [
        "The café was shut.".encode() + b" \xe9",
        "It’s late.".encode() + b" \xff",
        "Привет, мир.".encode() + b"\xff",
        "Привет, мир.".encode("cp1251"),
        "Καλημέρα κόσμε".encode("cp1253"),
        "今天天气很好".encode("gbk"),
    ],
)
def test_damaged_utf_8_and_other_alphabets_are_not_read_as_windows_1252(tmp_path, data):
    with pytest.raises(cflow.CflowError, match="UTF-8"):
        read_documents(saved(tmp_path, "a.txt", data))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["Zoë’s 🐈 and 🐠 sat.é", "猫が座った🐈。"])
def test_a_limit_in_the_middle_of_a_character_changes_no_other(tmp_path, text, encoding):
    path = saved(tmp_path, "a.txt", text.encode(encoding))
    for limit in range(8, path.stat().st_size):
        expected = text.encode(encoding)[:limit].decode(encoding, "ignore").strip()
        assert read_documents(path, limit) == [expected]


def test_random_bytes_are_not_taken_for_text(tmp_path):
    for seed in range(200):
        junk = random.Random(seed).randbytes(64 + seed)
        with pytest.raises(cflow.CflowError, match=r"is not (UTF-8 )?text"):
            read_documents(saved(tmp_path, "a.txt", junk))


def test_json_lines_named_json_have_the_perplexity_of_their_text(tmp_path, shipped):
    path = saved(tmp_path, "stories.json", LINES)
    found, right = (cflow.perplexity(shipped, text, threads=1) for text in (path, DOCUMENTS))
    assert found.perplexity == right.perplexity


@pytest.mark.parametrize("name", [name for name in FILES if "." in name and ".txt" not in name])
def test_each_byte_of_the_limit_adds_at_most_one_character(tmp_path, name):
    path, whole, kept = saved(tmp_path, name, FILES[name]), "".join(DOCUMENTS), ""
    for limit in range(1, path.stat().st_size):
        try:
            documents = read_documents(path, limit)
        except cflow.CflowError:
            assert not kept
            continue
        assert documents[:-1] == DOCUMENTS[: len(documents) - 1]
        text = "".join(documents)
        assert whole.startswith(text) and text.startswith(kept)
        assert len(text[len(kept) :].strip()) <= 1
        kept = text
    assert len(kept) >= len(whole) - 1


def test_a_limit_keeps_the_start_of_a_long_document_but_no_half_separator(tmp_path):
    path = saved(tmp_path, "a.txt", f"Title{SEPARATOR}" + "word " * 1000 + f"{SEPARATOR}End")
    assert read_documents(path, 5 + len(SEPARATOR) + 14) == ["Title", "word word word"]
    assert read_documents(path, 10) == ["Title"]


def test_a_cell_may_be_long(tmp_path):
    assert read_documents(saved(tmp_path, "a.csv", "text\n" + "a" * 200_000)) == ["a" * 200_000]


@pytest.mark.parametrize(
    "text",
    ["[1] A note.", "{Braces} too.", '["Go," he said.]', "Well, text is text.\nYes.", "text\nx"],
)
def test_prose_is_not_taken_for_records(tmp_path, text):
    assert read_documents(saved(tmp_path, "a.txt", text)) == [text]


@pytest.mark.parametrize("name", ["Doc Id", "source-url", "meta.score", "Unnamed:0"])
def test_a_table_in_a_text_file_may_have_any_usual_name_for_a_column(tmp_path, name):
    table = TABLE.rename(columns={"id": name}).to_csv(index=False)
    assert read_documents(saved(tmp_path, "a.txt", table)) == DOCUMENTS


def test_a_large_file_is_read_whole_or_refused(tmp_path, monkeypatch):
    path = saved(tmp_path, "a.txt", SEPARATOR.join(["One.", " " * 21_000_000, "Two."]))
    assert read_documents(path) == ["One.", "Two."]
    monkeypatch.setattr("cflow.host.limits.available_bytes", lambda: 50_000_000)
    with pytest.raises(cflow.CflowError, match="Give a part of it"):
        read_documents(path)


@pytest.mark.skipif(os.name == "nt", reason="needs a path for a pipe")
def test_a_pipe_is_read_whole_or_refused(monkeypatch):
    def through_a_pipe(text):
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb"):
            with os.fdopen(writing, "wb") as file:
                file.write(text.encode("utf-16"))
            return read_documents(f"/dev/fd/{reading}")

    monkeypatch.setattr("cflow.text.corpus._PIPE_CHARACTERS", 100)
    assert through_a_pipe("🎉" * 100) == ["🎉" * 100]
    with pytest.raises(cflow.CflowError, match="Save the text in a file"):
        through_a_pipe("🎉" * 200)


@pytest.mark.skipif(os.name == "nt", reason="needs a path for a pipe")
def test_a_limit_cuts_a_pipes_records_as_it_cuts_a_files():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as file:
            file.write(b'{"text": "One."}\n{"text": "Two and three."}\n')
        assert read_documents(f"/dev/fd/{reading}", limit_bytes=30) == ["One.", "Two"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{"data": [{"text": "a"}]}', r"Line 1.*keys are \['data'\]"),
        ("a.txt", '{"body": "Hello."}\n', r"Line 1.*keys are \['body'\]"),
        ("a.json", TABLE.to_json(), "in place of a string"),
        ("a.json", '[{"text": "a"},\n{"text": null}]', "Line 2.*None in place of a string"),
        ("a.json", '[{"text": "a"}', "truncated"),
        ("a.json", "Plain words.", "not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deep"),
        ("a.json", "[]", "empty"),
        ("a.jsonl", '["a", "b"]\n["c", "d"]', "Line 2.*after the end of the array"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "Line 2.*not valid JSON"),
        ("a.jsonl", r'{"text": "\ud83d"}', "not valid Unicode"),
        ("a.csv", "id,story\n1,Hello.", "one column \"text\", but it is 'id,story'"),
        ("a.csv", "text,text\na,b", 'one column "text"'),
        ("a.csv", "id,text\n1,Hello, you.", "Line 2.*3 cells"),
        ("a.tsv", 'id\ttext\n1\t"Hi," he said.', "Line 2.*quotes"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0), "compressed"),
        ("a.txt", bz2.compress(b"Hello."), "compressed"),
        ("a.xz", lzma.compress(b"Hello."), "compressed"),
        ("a.parquet", b"PAR1\x15\x04\x15\x00", "Parquet"),
        ("a.pdf", "%PDF-1.4\n1 0 obj", "PDF"),
        ("a.txt", r"{\rtf1\ansi Hello.}", "RTF"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        read_documents(saved(tmp_path, name, content))


def test_an_empty_file_gets_no_complaint_about_its_encoding(tmp_path, caplog):
    with pytest.raises(cflow.CflowError, match="is empty"):
        read_documents(saved(tmp_path, "a.txt", ""))
    assert not caplog.records


def test_an_archive_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        archive.writestr("word/document.xml", "Hello.")
    with pytest.raises(cflow.CflowError, match="zip archive or an office document"):
        read_documents(tmp_path / "a.docx")


def test_a_bad_record_is_not_blamed_on_the_limit(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"text": "a"}\n{text: "b"}\n' + LINES)
    with pytest.raises(cflow.CflowError, match="Line 2"):
        read_documents(path, 100)
