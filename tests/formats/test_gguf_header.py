"""The header parser, with the gguf package's own reader as the judge."""

import struct

import gguf
import numpy as np
import pytest

import cflow
from cflow.formats.gguf.header import COMMON_TYPES, read_header

Value = gguf.GGUFValueType
SCALARS = [kind for kind in Value if kind not in (Value.STRING, Value.ARRAY)]


def write(path, add, alignment=None):
    writer = gguf.GGUFWriter(path, "unheard-of")
    if alignment:
        writer.add_custom_alignment(alignment)
    add(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


def header_of(data, *, reads=None):
    def read(offset, size):
        if reads is not None:
            reads.append(size)
        return data[offset : offset + size]

    return read_header(read, len(data))


def add_everything(writer):
    for kind in SCALARS:
        value = True if kind == Value.BOOL else -7 if kind.name[0] in "IF" else 200
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, Value.ARRAY, kind)
    writer.add_array("words", ["", "Ġwörld", "🐈\n"])
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        writer.add_tensor(kind.name, np.zeros((2, 3, 5 * block_bytes), np.uint8), raw_dtype=kind)


@pytest.mark.parametrize("alignment", [None, 256])
def test_it_reads_what_the_library_reads(tmp_path, alignment):
    header = header_of(write(tmp_path / "a.gguf", add_everything, alignment))
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    assert header.settings == {
        key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
    }
    assert [(t.name, t.shape, t.type, t.offset, t.size_bytes) for t in header.tensors.values()] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type.name, t.data_offset, t.n_bytes)
        for t in reader.tensors
    ]


def test_a_large_vocabulary_takes_few_reads(tmp_path):
    tokens, reads = [f"tökén number {n}" for n in range(50_000)], []

    def add(writer):
        writer.add_token_list(tokens)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_tensor("large", np.zeros(1 << 21, np.float32))

    header = header_of(write(tmp_path / "a.gguf", add), reads=reads)
    assert header.settings["tokenizer.ggml.tokens"] == tokens
    assert header.settings["nested"] == [[1, 2], [3]]
    assert len(reads) == 2
    assert sum(reads) < header.tensors["large"].size_bytes


def two_tensors(writer):
    writer.add_array("words", ["some", "words"])
    writer.add_tensor("first", np.zeros((2, 32), np.float32))
    writer.add_tensor("other", np.zeros((2, 32), np.float32))


def test_a_type_newer_than_the_library_still_has_a_size(tmp_path):
    data = write(tmp_path / "a.gguf", two_tensors)
    data = data.replace(struct.pack("<QQI", 32, 2, 0), struct.pack("<QQI", 32, 2, 999))
    found = [(t.type, t.size_bytes) for t in header_of(data).tensors.values()]
    assert found == [("number 999", 256)] * 2


def test_every_truncation_and_contradiction_is_refused(tmp_path):
    data = write(tmp_path / "a.gguf", two_tensors)
    damaged = [(data[:cut], "truncated") for cut in range(len(data))]
    damaged += [
        (data.replace(b"other", b"first"), "lists 'first' twice"),
        (data.replace(struct.pack("<IQ", 0, 256), struct.pack("<IQ", 0, 128)), "overlaps"),
        (data.replace(b"some", b"so\xffe"), "starts no text"),
        (data[:4] + data[4:8][::-1] + data[8:], "little-endian"),
    ]
    for bad, cause in damaged:
        with pytest.raises(cflow.CflowError, match=cause):
            header_of(bad)


def test_the_common_types_are_as_the_gguf_package_has_them():
    for number, about in COMMON_TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert about == (kind.name, *gguf.GGML_QUANT_SIZES[kind])
