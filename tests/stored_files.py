"""Reading a .cflow or a .vflow by docs/formats.md alone, to check the engine's own reader."""

import json
import struct

DATA_START = 4096


def header_of(data):
    (data_bytes,) = struct.unpack_from("<Q", data, 16)
    return json.loads(data[DATA_START + data_bytes :])


def offset_of(data, tensor, expert=None):
    """Where a tensor starts in the file. An expert's counts from the start of its record."""
    header = header_of(data)
    bank = tensor.rpartition(".")[0]
    record = 0 if expert is None else header["banks"][bank]["offsets"][expert]
    return DATA_START + record + header["tensors"][tensor]["offset"]
