"""Parses an MCAP file (https://mcap.dev/spec).

The mcap library allocates an object for each message and rejects a truncated chunk, so it parses only the
schema and channel records.
"""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.records import Channel, Schema

from neophobe.data import Array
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
from neophobe.support.limits import MAX_CHUNK_BYTES, MAX_CHUNK_RECORDS

_MAGIC = b"\x89MCAP0\r\n"
_RECORD_HEADER = struct.Struct("<BQ")  # opcode, length
_CHUNK_HEADER = struct.Struct("<QQQII")  # start, end, uncompressed size, CRC, length of the codec's name
_INDEX_HEADER_BYTES = 15  # opcode (1), length (8), channel id (2), length of the entries (4)
_MESSAGE_HEADER_BYTES = 22  # channel id (2), sequence (4), log time (8), publish time (8)
_FOOTER_BYTES = 20


class McapFile(RecordFile):
    def __init__(self, path: Path) -> None:
        self._schemas: dict[int, Schema] = {}
        self._channels: dict[int, Channel] = {}
        self._index_ends: dict[int, int] = {}  # a chunk's end offset -> the end of its message indexes
        super().__init__(path, _MAGIC, "an MCAP file")
        # The summary section repeats all schemas and channels. Without it, loading the chunks finds them.
        has_summary = self.is_complete and self._channels and self._schemas
        for chunk in self.chunks:
            if not has_summary or not chunk.start_ns:
                chunk.index_messages()
        for channel_id, channel in self._channels.items():
            schema = self._schemas.get(channel.schema_id) or Schema(0, b"", "", "")
            self.connections[channel_id] = Connection(
                channel.topic, schema.name, schema.data or None, schema.encoding, channel.message_encoding
            )

    def _scan_records(self, file: BinaryIO, size: int) -> int:
        offset, chunk_end = len(_MAGIC), 0
        unchunked_start = 0  # offset of the current sequence of messages outside chunks; 0 if there is none
        while offset + _RECORD_HEADER.size <= size:
            file.seek(offset)
            opcode, length = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
            end = min(stated_end := offset + _RECORD_HEADER.size + length, size)
            if unchunked_start and (opcode != Opcode.MESSAGE or offset - unchunked_start > CHUNK_BYTES):
                self.chunks.append(Chunk(partial(self._load_unchunked, unchunked_start, offset)))
                unchunked_start = 0
            if opcode == Opcode.MESSAGE:
                unchunked_start = unchunked_start or offset
            elif (
                opcode == Opcode.CHUNK and len(header := file.read(_CHUNK_HEADER.size)) == _CHUNK_HEADER.size
            ):
                start_ns, end_ns = _CHUNK_HEADER.unpack(header)[:2]
                load, chunk_end = partial(self._load_chunk, offset + _RECORD_HEADER.size, end), end
                self.chunks.append(Chunk(load, start_ns if start_ns <= end_ns < 2**63 else None, end_ns))
            elif opcode == Opcode.MESSAGE_INDEX and self.chunks and length > 6:
                self.chunks[-1].connection_ids.add(int.from_bytes(file.read(2), "little"))
                is_contiguous = offset == self._index_ends.get(chunk_end, chunk_end)
                if is_contiguous and end - chunk_end <= MAX_CHUNK_BYTES:
                    self._index_ends[chunk_end] = end
            elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL) and length < 16 * CHUNK_BYTES:
                self._register_definition(opcode, file.read(length))
            elif opcode in (Opcode.FOOTER, 0):  # 0 is space that was allocated and never written
                self.is_complete = opcode == Opcode.FOOTER and length == _FOOTER_BYTES
                break
            offset = stated_end
        if unchunked_start:
            self.chunks.append(Chunk(partial(self._load_unchunked, unchunked_start, min(offset, size))))
        return offset

    def _register_definition(self, opcode: int, record: bytes) -> None:
        stream = ReadDataStream(io.BytesIO(record))
        with suppress(McapError, struct.error, ValueError):
            if opcode == Opcode.SCHEMA:
                schema = Schema.read(stream)
                self._schemas.setdefault(schema.id, schema)
            else:
                channel = Channel.read(stream)
                self._channels.setdefault(channel.id, channel)

    def _load_unchunked(self, start: int, end: int, required_ids: Collection[int]) -> MessageBuffer:
        data = self._read_range(start, end)
        return self._parse_messages(data, _find_record_boundaries(data), True)

    def _load_chunk(self, start: int, end: int, required_ids: Collection[int]) -> MessageBuffer:
        record = self._read_range(start, end).ljust(_CHUNK_HEADER.size)
        _, _, size, crc, name_length = _CHUNK_HEADER.unpack_from(record)
        name_end = _CHUNK_HEADER.size + name_length
        compression = record[_CHUNK_HEADER.size : name_end].decode(errors="replace")
        data = decompress(record[name_end + 8 :], compression)
        if crc and len(data) == size and zlib.crc32(data) != crc:
            data = b""
        indexed = _read_indexed_boundaries(data, self._read_range(end, self._index_ends.get(end, end)))
        boundaries = _find_record_boundaries(data) if indexed is None else indexed
        return self._parse_messages(data, boundaries, len(data) == size)

    def _parse_messages(self, data: bytes, boundaries: Array, is_intact: bool) -> MessageBuffer:
        starts, ends = boundaries[:-1] + _RECORD_HEADER.size, boundaries[1:]
        opcodes = read_integers(data, boundaries[:-1], "u1")
        for index in np.flatnonzero((opcodes == Opcode.SCHEMA) | (opcodes == Opcode.CHANNEL)):
            self._register_definition(opcodes[index], data[starts[index] : ends[index]])
        is_message = (opcodes == Opcode.MESSAGE) & (ends - starts >= _MESSAGE_HEADER_BYTES)
        starts, ends = starts[is_message], ends[is_message]
        timestamps, channel_ids = read_integers(data, starts + 6, "<i8"), read_integers(data, starts, "<u2")
        starts += _MESSAGE_HEADER_BYTES
        is_intact = is_intact and boundaries[-1] == len(data)
        return MessageBuffer(data, timestamps, channel_ids, starts, ends - starts, is_intact)


def _read_indexed_boundaries(data: bytes, index_records: bytes) -> Array | None:
    """Return the record boundaries that the message indexes state, which avoids a loop over the records.

    Return None unless the indexed messages cover `data` exactly.
    """
    ranges = pairwise(_find_record_boundaries(index_records).tolist())
    entries = b"".join(index_records[start + _INDEX_HEADER_BYTES : end] for start, end in ranges)
    starts = np.sort(np.frombuffer(entries, "<i8", len(entries) // 8)[1::2])  # entries are (time, offset)
    if not len(starts) or starts[0] != 0 or starts[-1] > len(data) - _RECORD_HEADER.size:
        return None
    boundaries = np.append(starts, len(data))
    lengths = np.diff(boundaries) - _RECORD_HEADER.size
    is_valid = (lengths >= 0) & (read_integers(data, starts + 1, "<i8") == lengths)
    return boundaries if (is_valid & (read_integers(data, starts, "u1") == Opcode.MESSAGE)).all() else None


def _find_record_boundaries(data: bytes) -> Array:
    """Return the start offset of each complete record in `data`, followed by the end of the last."""
    boundaries, offset, size = [0], 0, len(data)
    unpack_length, append = struct.Struct("<xQ").unpack_from, boundaries.append
    with suppress(struct.error, IndexError):
        for _ in range(MAX_CHUNK_RECORDS):
            if not data[offset] or (offset := offset + 9 + unpack_length(data, offset)[0]) > size:
                break
            append(offset)
    return drop_zero_filled_record(data, boundaries, _RECORD_HEADER.size)
