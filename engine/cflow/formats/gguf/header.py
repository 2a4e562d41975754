"""The header of any GGUF file, here or on a server: its settings, and where its tensors lie.

    "GGUF"  version  tensor count  setting count  settings...  tensors...  padding  data

The gguf package has a reader too, but it maps a local file and makes NumPy arrays for each token
of the vocabulary. For 150,000 tokens, that takes half a minute.
"""

import dataclasses
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cflow.errors import CflowError, require

Read = Callable[[int, int], bytes]  # (offset, size) -> bytes, of which there are fewer at the end

GGUF_MARK = "cflow.written"  # the second key in a file that we wrote, and so may replace
# By the number that GGUF gives to the type of a value: its letter in the struct module.
_LETTERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# By the number of a tensor's type: its name, and the weights and bytes of a block. The gguf package
# knows the others too, but importing it would add a tenth of a second to every first token.
COMMON_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    20: ("IQ4_NL", 32, 18),
    23: ("IQ4_XS", 256, 136),
    30: ("BF16", 1, 2),
    39: ("MXFP4", 32, 17),
}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_FIRST_READ_BYTES = 1 << 20
_MAX_HEADER_BYTES = 1 << 28  # the largest vocabularies take a tenth of this
_TRUNCATED = "The file is truncated or corrupt: it describes more than it holds. Get a fresh copy."


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as a file's header lists it."""

    name: str
    shape: tuple[int, ...]  # in NumPy's order, such as [expert, row, column]. GGUF reverses it
    type: str  # ggml's name, such as "Q4_K"
    offset: int  # from the start of its file
    size_bytes: int
    shard: int = 0  # which file of a split model holds it


@dataclass(frozen=True)
class Header:
    """A model file's settings, and the list of its tensors."""

    settings: dict[str, Any]  # plain numbers, strings and lists, by their whole keys
    tensors: dict[str, StoredTensor]

    def setting(self, key: str, *default: Any) -> Any:
        """A setting's value. Without a default, a missing key raises KeyError."""
        return self.settings.get(key, *default) if default else self.settings[key]


def read_header(read: Read, file_bytes: int) -> Header:
    """Parse a GGUF header. This calls `read` a few times, for ever larger pieces. It also checks
    that every tensor is all there."""
    cursor = _Cursor(read, file_bytes)
    require(
        len(cursor.data) >= 24 and cursor.take(4) == b"GGUF",
        "This is not a GGUF file, or it is truncated.",
    )
    version, tensor_count, setting_count = cursor.unpack("IQQ")
    require(
        version in (2, 3), f"GGUF version {version} is not read; only little-endian 2 and 3 are."
    )
    require(
        max(tensor_count, setting_count) < 1 << 20, "The header is corrupt: its sizes are absurd."
    )
    settings: dict[str, Any] = {}
    for _ in range(setting_count):
        key = cursor.string()
        require(key not in settings, f"The header is corrupt: it sets {key!r} twice.")
        (kind,) = cursor.unpack("I")
        settings[key] = cursor.values(kind, 1)[0]
    listed = [_listed_tensor(cursor) for _ in range(tensor_count)]
    alignment = settings.get("general.alignment", 32)
    require(
        isinstance(alignment, int) and alignment > 0 and alignment.bit_count() == 1,
        "The header is corrupt: its alignment is not a power of two.",
    )
    data_start = cursor.at + -cursor.at % alignment
    return Header(settings, _placed(listed, data_start, alignment, file_bytes))


def _listed_tensor(cursor: "_Cursor") -> StoredTensor:
    """The next tensor in the header's list. Its offset counts from the start of the data, and its
    size is -1 if its type is unknown."""
    name = cursor.string()
    (axes,) = cursor.unpack("I")
    require(axes <= 4, f"The header is corrupt: it gives {name!r} {axes} axes.")
    *sizes, number, offset = cursor.unpack(f"{axes}QIQ")
    shape = tuple(reversed(sizes))
    kind = COMMON_TYPES.get(number) or _rare_type(number)
    if kind is None:
        return StoredTensor(name, shape, f"number {number}", offset, -1)
    type_name, block, block_bytes = kind
    require(
        math.prod(shape[-1:]) % block == 0,
        f"The header is corrupt: the rows of {name!r} are not whole blocks of {type_name}.",
    )
    return StoredTensor(name, shape, type_name, offset, math.prod(shape) // block * block_bytes)


def _rare_type(number: int) -> tuple[str, int, int] | None:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    if number not in GGML_QUANT_SIZES:
        return None
    kind = GGMLQuantizationType(number)
    return kind.name, *GGML_QUANT_SIZES[kind]


def _placed(
    listed: list[StoredTensor], data_start: int, alignment: int, file_bytes: int
) -> dict[str, StoredTensor]:
    """The tensors by name, with their offsets in the file. Each tensor ends before the next begins.
    That also gives the size of one whose type is newer than the gguf package."""
    listed = sorted(listed, key=lambda tensor: (tensor.offset, tensor.size_bytes))
    starts = [data_start + tensor.offset for tensor in listed]
    tensors: dict[str, StoredTensor] = {}
    for tensor, start, limit in zip(listed, starts, [*starts[1:], file_bytes], strict=False):
        name, size_bytes = tensor.name, tensor.size_bytes
        if size_bytes < 0:
            size_bytes = max(0, limit - start)
        require(start + size_bytes <= file_bytes, _TRUNCATED)
        require(
            start % alignment == 0 and start + size_bytes <= limit,
            f"The header is corrupt: {name!r} is out of place, or overlaps the next tensor.",
        )
        require(name not in tensors, f"The header is corrupt: it lists {name!r} twice.")
        tensors[name] = dataclasses.replace(tensor, offset=start, size_bytes=size_bytes)
    return tensors


class _Cursor:
    """A position in a file, and the part of the file that has been fetched so far."""

    def __init__(self, read: Read, file_bytes: int) -> None:
        self.read = read
        self.limit = min(_MAX_HEADER_BYTES, file_bytes)
        self.data = bytes(read(0, min(_FIRST_READ_BYTES, self.limit))) if self.limit else b""
        self.at = 0

    def fetch_up_to(self, end: int) -> None:
        require(end <= self.limit, _TRUNCATED)
        fetched = len(self.data)
        if end > fetched:
            self.data += self.read(fetched, min(max(end, 4 * fetched), self.limit) - fetched)
            require(end <= len(self.data), _TRUNCATED)

    def take(self, size_bytes: int) -> bytes:
        start, self.at = self.at, self.at + size_bytes
        self.fetch_up_to(self.at)
        return self.data[start : self.at]

    def unpack(self, letters: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{letters}", self.take(struct.calcsize(f"<{letters}")))

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """The next `count` strings. Each is its length and then its UTF-8. A vocabulary spends all
        its time in this loop."""
        found, at, length_at = [], self.at, _LENGTH.unpack_from
        self.fetch_up_to(at + 8 * count)
        data, fetched = self.data, len(self.data)
        for after in reversed(range(count)):
            start = at + 8
            at = start + length_at(data, at)[0]
            if at + 8 > fetched:  # the next string's length is fetched too, if there is one
                self.fetch_up_to(at + 8 * after)
                data, fetched = self.data, len(self.data)
            try:
                found.append(data[start:at].decode())
            except UnicodeDecodeError:
                raise CflowError(f"The header is corrupt: byte {start} starts no text.") from None
        self.at = at
        return found

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            require(depth < 8, "The header is corrupt: its arrays are nested absurdly deep.")
            self.fetch_up_to(self.at + 12 * count)
            arrays = (self.unpack("IQ") for _ in range(count))
            return [self.values(inner, length, depth + 1) for inner, length in arrays]
        require(kind in _LETTERS, f"The header is corrupt: no value has the type {kind}.")
        require(count < 1 << 24, "The header is corrupt: the length of an array is absurd.")
        return list(self.unpack(f"{count}{_LETTERS[kind]}"))
