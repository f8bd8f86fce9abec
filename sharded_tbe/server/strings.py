"""Binary `BYTES` tensors as Arrow arrays, with no Python loop over the strings.

Each string follows its length, so finding one takes all before it, and numpy cannot do that. But
this layout is also Parquet's PLAIN encoding. So the bytes become the only page of a Parquet file
in memory, which Arrow decodes. The numbers of the fields below are those of `parquet.thrift`.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sharded_tbe.server.protocol import LENGTH_BYTES

_MAGIC = b"PAR1"
_DATA_PAGE, _BYTE_ARRAY, _REQUIRED, _PLAIN, _RLE, _UNCOMPRESSED = 0, 6, 0, 0, 3, 0
# The types of Thrift's compact protocol, in which Parquet writes what describes its pages.
_I32, _I64, _BINARY, _LIST, _STRUCT = 5, 6, 8, 9, 12

_Thrift = tuple[int, bytes]  # A value's type and its encoding.


def decode_strings(tensors: Sequence[memoryview], counts: Sequence[int]) -> pa.Array | None:
    """The binary values of all `tensors`, or None unless each holds exactly its count of them."""
    total, sizes = sum(counts), [len(tensor) for tensor in tensors]
    if not total:
        return pa.array([], pa.binary())
    file = pa.BufferReader(_parquet_file(tensors, sum(sizes), total))
    try:
        chunks = pq.ParquetFile(file).reader.read_column(0)
    except (pa.ArrowException, OSError):
        return None
    strings = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if len(strings) != total:
        return None
    # No string may reach from one tensor into the next, which may be another client's.
    offsets, ends = np.frombuffer(strings.buffers()[1], np.int32, total + 1), np.cumsum(counts)
    is_aligned = np.array_equal(offsets[ends] + LENGTH_BYTES * ends, np.cumsum(sizes))
    return strings if is_aligned else None


def _parquet_file(tensors: Sequence[memoryview], size: int, count: int) -> bytes:
    _, page_header = _struct(
        {
            1: _i32(_DATA_PAGE),
            2: _i32(size),  # uncompressed_page_size
            3: _i32(size),  # compressed_page_size
            # The number of values, their encoding, and those of the levels, of which it has none.
            5: _struct({1: _i32(count), 2: _i32(_PLAIN), 3: _i32(_RLE), 4: _i32(_RLE)}),
        }
    )
    chunk_size, page_offset = _i64(len(page_header) + size), _i64(len(_MAGIC))
    column = _struct(
        {
            1: _i32(_BYTE_ARRAY),
            2: _list(_i32(_PLAIN)),  # encodings
            3: _list(_COLUMN_NAME),  # path_in_schema
            4: _i32(_UNCOMPRESSED),
            5: _i64(count),
            6: chunk_size,  # total_uncompressed_size
            7: chunk_size,  # total_compressed_size
            9: page_offset,
        }
    )
    chunk = _struct({2: page_offset, 3: column})
    row_group = _struct({1: _list(chunk), 2: chunk_size, 3: _i64(count)})
    _, footer = _struct({1: _FORMAT_VERSION, 2: _SCHEMA, 3: _i64(count), 4: _list(row_group)})
    footer_size = len(footer).to_bytes(4, "little")
    return b"".join([_MAGIC, page_header, *tensors, footer, footer_size, _MAGIC])


def _varint(number: int) -> bytes:
    """Seven bits in each byte, lowest first. The eighth says that more follow."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _i32(number: int) -> _Thrift:
    return _I32, _varint(number << 1)  # The lowest bit is the sign.


def _i64(number: int) -> _Thrift:
    return _I64, _varint(number << 1)


def _text(text: bytes) -> _Thrift:
    return _BINARY, _varint(len(text)) + text


def _list(*items: _Thrift) -> _Thrift:
    """A list of 1 to 14 items of one type."""
    return _LIST, bytes([len(items) << 4 | items[0][0]]) + b"".join(item for _, item in items)


def _struct(fields: dict[int, _Thrift]) -> _Thrift:
    """A structure, from its fields by ascending number."""
    encoded, previous = bytearray(), 0
    for number, (kind, value) in fields.items():
        encoded.append((number - previous) << 4 | kind)
        encoded += value
        previous = number
    return _STRUCT, bytes(encoded) + b"\0"


_FORMAT_VERSION = _i32(1)
_COLUMN_NAME = _text(b"strings")
_SCHEMA = _list(
    _struct({4: _text(b"root"), 5: _i32(1)}),  # It has one child.
    _struct({1: _i32(_BYTE_ARRAY), 3: _i32(_REQUIRED), 4: _COLUMN_NAME}),
)
