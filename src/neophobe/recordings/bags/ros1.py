"""Parses a ROS 1 bag (https://wiki.ros.org/Bags/Format/2.0)."""

from __future__ import annotations

import struct
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.recordings.bags.storage import (
    CHUNK_BYTES,
    Chunk,
    Connection,
    MessageBuffer,
    RecordFile,
    decompress,
    drop_zero_filled_record,
    read_integers,
)
from neophobe.support.limits import MAX_CHUNK_RECORDS

_MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _BAG_HEADER, _INDEX, _CHUNK, _CHUNK_INFO, _CONNECTION = (bytes([opcode]) for opcode in range(2, 8))
# A message header has these three name=value fields, in an order that depends on the writer.
_OP_FIELD_BYTES, _CONN_FIELD_BYTES, _TIME_FIELD_BYTES = 4, 9, 13
_MESSAGE_HEADER_BYTES = 38
_unpack_length = struct.Struct("<I").unpack_from

_Header = dict[bytes, bytes]


class Ros1File(RecordFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _MAGIC, "a ROS 1 bag of format 2.0")
        for chunk in self.chunks:
            if not self.is_complete or chunk.start_ns is None:
                chunk.index_messages()

    def _scan_records(self, file: BinaryIO, size: int) -> int:
        chunks: dict[int, Chunk] = {}  # by file offset
        offset, has_index, chunk_info_count = len(_MAGIC), False, 0
        while offset + 8 <= size:
            file.seek(offset)
            header_size = _parse_integer(file.read(4))
            header = _parse_header(file.read(min(header_size, CHUNK_BYTES)))
            start = offset + header_size + 8
            end = start + _parse_integer(file.read(4))
            opcode = header.get(b"op")
            if opcode == _BAG_HEADER:
                has_index = bool(_parse_integer(header.get(b"index_pos", b"")))
                if header.get(b"encryptor", b"rosbag/NoEncryptor") != b"rosbag/NoEncryptor":
                    raise NeophobeError("the bag is encrypted. Run `rosbag decrypt` on it first.")
            elif opcode == _CHUNK and start <= size:
                if end == start and not has_index:  # the recorder writes the size when it closes the chunk
                    end = size
                chunks[offset] = Chunk(partial(self._load_chunk, start, min(end, size), header))
            elif end > size or opcode not in (_INDEX, _CHUNK_INFO, _CONNECTION):
                break
            elif opcode == _CONNECTION:
                self._register_connection(header, file.read(end - start))
            elif opcode == _CHUNK_INFO and (
                chunk := chunks.get(_parse_integer(header.get(b"chunk_pos", b"")))
            ):
                chunk.start_ns = _parse_timestamp(header.get(b"start_time", b""))
                chunk.end_ns = _parse_timestamp(header.get(b"end_time", b""))
                entries = file.read(end - start)  # pairs of connection id and message count
                chunk.connection_ids = {_parse_integer(entries[i : i + 4]) for i in range(0, len(entries), 8)}
                chunk_info_count += 1
            offset = end
        self.chunks = list(chunks.values())
        is_indexed = has_index and chunk_info_count == len(chunks)
        self.is_complete = is_indexed and offset == size and bool(self.connections)
        return offset

    def _register_connection(self, header: _Header, record: bytes) -> None:
        fields = _parse_header(record) | header  # the outer header has the topic name after remapping
        topic, type_name, definition = (
            fields.get(key, b"").decode(errors="replace")
            for key in (b"topic", b"type", b"message_definition")
        )
        if topic and type_name and b"conn" in header:
            connection = Connection(topic, type_name, definition or None, "ros1msg", "ros1")
            self.connections.setdefault(_parse_integer(header[b"conn"][:4]), connection)

    def _load_chunk(
        self, start: int, end: int, header: _Header, required_ids: Collection[int]
    ) -> MessageBuffer:
        compression = header.get(b"compression", b"").decode(errors="replace")
        data = decompress(self._read_range(start, end), compression)
        boundaries = _find_record_boundaries(data)
        messages, is_message = _parse_messages(data, boundaries[:-1])
        for index in np.flatnonzero(~is_message):
            record_start, record_end = boundaries[index : index + 2].tolist()
            body_start = record_start + 8 + _unpack_length(data, record_start)[0]
            if (fields := _parse_header(data[record_start + 4 : body_start - 4])).get(b"op") == _CONNECTION:
                self._register_connection(fields, data[body_start:record_end])
        stated_size = _parse_integer(header.get(b"size", b""))
        return replace(messages, is_intact=boundaries[-1] == len(data) == stated_size)


def _find_record_boundaries(data: bytes) -> Array:
    """Return the start offset of each complete record in `data`, followed by the end of the last."""
    boundaries, offset = [0], 0
    with suppress(struct.error):
        for _ in range(MAX_CHUNK_RECORDS):
            header_size = _unpack_length(data, offset)[0]
            offset += 8 + header_size + _unpack_length(data, offset + 4 + header_size)[0]
            if not header_size or offset > len(data):
                break
            boundaries.append(offset)
    return drop_zero_filled_record(data, boundaries, 4)


def _parse_messages(data: bytes, record_offsets: Array) -> tuple[MessageBuffer, Array]:
    """Return the messages among the records at `record_offsets`, and a mask of those records."""
    is_message = read_integers(data, record_offsets, "<u4") == _MESSAGE_HEADER_BYTES
    cursors = record_offsets[is_message] + 4
    header_ends = cursors + _MESSAGE_HEADER_BYTES
    # Each header field is identified by its length.
    fields = {
        size: np.zeros_like(cursors) for size in (_OP_FIELD_BYTES, _CONN_FIELD_BYTES, _TIME_FIELD_BYTES)
    }
    for _ in fields:
        sizes = read_integers(data, np.minimum(cursors, header_ends), "<u4")
        for size, field_offsets in fields.items():
            field_offsets[sizes == size] = cursors[sizes == size]
        cursors += 4 + sizes
    is_valid = (cursors == header_ends) & np.all(list(fields.values()), axis=0)
    is_valid[is_valid] = read_integers(data, fields[_OP_FIELD_BYTES][is_valid] + 7, "u1") == _MESSAGE[0]
    is_message[is_message] = is_valid
    header_ends, time_offsets = header_ends[is_valid], fields[_TIME_FIELD_BYTES][is_valid] + 9
    timestamps = read_integers(data, time_offsets, "<u4") * 10**9 + read_integers(
        data, time_offsets + 4, "<u4"
    )
    connection_ids = read_integers(data, fields[_CONN_FIELD_BYTES][is_valid] + 9, "<u4")
    sizes = read_integers(data, header_ends, "<u4")
    return MessageBuffer(data, timestamps, connection_ids, header_ends + 4, sizes), is_message


def _parse_header(data: bytes) -> _Header:
    """Parse a sequence of length-prefixed name=value fields."""
    fields, offset = {}, 0
    while offset + 4 <= len(data) and (size := _unpack_length(data, offset)[0]):
        name, _, value = data[offset + 4 : offset + 4 + size].partition(b"=")
        fields[name] = value
        offset += 4 + size
    return fields


def _parse_integer(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _parse_timestamp(data: bytes) -> int:
    return _parse_integer(data[:4]) * 10**9 + _parse_integer(data[4:8])
