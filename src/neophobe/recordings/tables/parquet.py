"""Reads the size of each column from a Parquet file's footer, which Polars does not expose.

Run-length encoding lets a small file hold billions of values, so sizes are checked before decoding.
The footer is a `FileMetaData` struct of parquet.thrift, in Thrift's compact protocol.
"""

from __future__ import annotations

import io
import mmap
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

from neophobe.errors import NeophobeError

# Type codes of the compact protocol.
_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 1, 2, 3, 7, 8, 9, 10, 12
_INTEGERS = (4, 5, 6)
# Field IDs of parquet.thrift.
_NUM_ROWS, _ROW_GROUPS, _COLUMNS, _META_DATA, _PATH_IN_SCHEMA, _NUM_VALUES = 3, 4, 1, 3, 3, 5


@lru_cache(maxsize=4)
def read_table_size(path: Path, version: object) -> tuple[int, Counter[str]]:
    """Return the row count, and the number of nulls, scalars and list items in each top-level column.

    `version` is only a cache key.
    """
    counts: Counter[str] = Counter()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            footer_bytes = int.from_bytes(data[-8:-4], "little")  # followed by the magic number
            footer = data[-8 - footer_bytes : -8] if data[-4:] == b"PAR1" else b""
        metadata = _read_value(io.BytesIO(footer), _STRUCT)
        for column in (chunk[_META_DATA] for group in metadata[_ROW_GROUPS] for chunk in group[_COLUMNS]):
            counts[column[_PATH_IN_SCHEMA][0].decode()] += abs(column[_NUM_VALUES])
        return int(metadata[_NUM_ROWS]), counts
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise NeophobeError("it is not a Parquet file, or its footer is corrupt.") from error


def _read_value(stream: io.BytesIO, type_code: int) -> Any:
    """Decode one value. A struct becomes a dict by field ID."""
    if type_code in _INTEGERS:
        zigzag = _read_varint(stream)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if type_code in (_TRUE, _FALSE, _BYTE):  # a boolean takes a byte only in a list
        return stream.read(1)[0]
    if type_code in (_DOUBLE, _BINARY):
        return stream.read(8 if type_code == _DOUBLE else _read_varint(stream))
    if type_code in (_LIST, _SET):
        length, item_type = divmod(stream.read(1)[0], 16)
        length = _read_varint(stream) if length == 15 else length
        if length > len(stream.getbuffer()):
            raise ValueError(f"a list of {length} items is longer than the footer")
        return [_read_value(stream, item_type) for _ in range(length)]
    if type_code != _STRUCT:
        raise ValueError(f"unsupported Thrift type {type_code}")
    fields, field_id = {}, 0
    while header := stream.read(1)[0]:
        delta, field_type = divmod(header, 16)
        field_id = field_id + delta if delta else _read_value(stream, _INTEGERS[0])
        fields[field_id] = field_type == _TRUE if field_type <= _FALSE else _read_value(stream, field_type)
    return fields


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value
