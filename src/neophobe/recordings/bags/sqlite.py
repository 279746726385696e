"""Reads a rosbag2 `.db3` file: through SQLite if it is intact, and otherwise page by page."""

from __future__ import annotations

import sqlite3
import struct
from collections.abc import Collection
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.recordings.bags.storage import CHUNK_BYTES, Chunk, Connection, MessageBuffer, Storage
from neophobe.recordings.messages.definitions import PRE_IRON_ENCODING
from neophobe.recordings.truncation import find_valid_size, find_written_size
from neophobe.support.limits import MAX_MESSAGE_BYTES

_FETCH_ROWS = 16384
_ROW_OVERHEAD_BYTES = 128  # approximate memory of a row in Python, without its payload
# The casts are required because a corrupt page can hold any type in any column.
_KEY_COLUMNS = "ifnull(CAST(timestamp AS INTEGER), -1), ifnull(CAST(topic_id AS INTEGER), -1)"
_TABLE_LEAF_PAGE = 13
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8, 8: 0, 9: 0}  # by serial type; 8 and 9 encode 0 and 1


class SqliteFile(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        with closing(self._connect()) as database:
            try:
                query = "SELECT ifnull(CAST(id AS INTEGER), -1), name, type, serialization_format FROM topics"
                topics = database.execute(query).fetchall()
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                raise NeophobeError(f"{path.name} is not a ROS 2 bag, or its header is corrupt.") from error
            definitions = {}
            with suppress(sqlite3.DatabaseError):  # bags before Iron lack this table
                query = "SELECT topic_type, encoded_message_definition, encoding FROM message_definitions"
                definitions = {row[0]: (str(row[1]), str(row[2])) for row in database.execute(query)}
            for topic_id, topic, type_name, wire in topics:
                text, encoding = definitions.get(type_name, ("", PRE_IRON_ENCODING))
                connection = Connection(str(topic), str(type_name), text or None, encoding, str(wire))
                self.connections[topic_id] = connection
            scanner = PageScanner(path)
            if not scanner.is_truncated:
                with suppress(sqlite3.DatabaseError):
                    self._scan_rows(database)
        if not self.is_complete:
            self.chunks = scanner.find_chunks()

    def _connect(self) -> sqlite3.Connection:
        # `immutable` prevents all writes, including locks. `writable_schema` lets a truncated file open.
        database = sqlite3.connect(f"{self._path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
        database.text_factory = lambda data: data.decode(errors="replace")
        database.execute("PRAGMA writable_schema = ON")
        # A view in place of a table could run any query. The last argument is its name.
        database.set_authorizer(
            lambda *arguments: sqlite3.SQLITE_DENY if arguments[-1] else sqlite3.SQLITE_OK
        )
        return database

    def _scan_rows(self, database: sqlite3.Connection) -> None:
        query = f"SELECT rowid, ifnull(length(data), 0), {_KEY_COLUMNS} FROM messages NOT INDEXED"
        cursor = database.execute(query)
        while rows := cursor.fetchmany(_FETCH_ROWS):
            if (table := np.array(rows, np.int64))[:, 3].min() < 0:  # zero-filled pages yield NULL rows
                return
            self._add_chunks(table)
        self.is_complete = True

    def _add_chunks(self, table: Array) -> None:
        """Group rows of (rowid, size, timestamp, topic id) into chunks of about CHUNK_BYTES."""
        chunk_indices = np.cumsum(table[:, 1] + _ROW_OVERHEAD_BYTES) // CHUNK_BYTES
        for rows in np.split(table, np.flatnonzero(np.diff(chunk_indices)) + 1):
            row_ids, sizes, timestamps, topic_ids = rows.T
            chunk = Chunk(partial(self._load_rows, int(row_ids[0]), len(rows)))
            chunk.index_messages(MessageBuffer(b"", timestamps, topic_ids, sizes, sizes))
            self.chunks.append(chunk)

    def _load_rows(self, first_row_id: int, row_count: int, required_ids: Collection[int]) -> MessageBuffer:
        id_list = ",".join(str(int(topic_id)) for topic_id in required_ids)
        payload = f"CASE WHEN topic_id IN ({id_list}) THEN ifnull(CAST(data AS BLOB), x'') ELSE x'' END"
        query = f"SELECT {_KEY_COLUMNS}, {payload} FROM messages WHERE rowid >= ? LIMIT ?"
        rows: list[Any] = []
        with closing(self._connect()) as database, suppress(sqlite3.DatabaseError):
            rows.extend(database.execute(query, (first_row_id, row_count)))
        return _pack_rows(rows, len(rows) == row_count)


class PageScanner:
    """Recovers messages from the B-tree leaf pages of a corrupt file (https://sqlite.org/fileformat2.html).

    SQLite reaches rows through interior pages that it writes much later, so it can miss the entire intact
    part of a truncated file. It also pads a truncated page with zeros, which would be decoded as samples.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            header = file.read(32)
        encoded_page_size = int.from_bytes(header[16:18], "big")
        self._page_size = 65536 if encoded_page_size == 1 else encoded_page_size
        self._usable_size = self._page_size - header[20]
        stated_size, size = int.from_bytes(header[28:], "big") * self._page_size, path.stat().st_size
        self._page_count = find_valid_size(path, size, ends_with_record=True) // self._page_size
        # An intact file that ends with a black image also ends in zeros, but in fewer than two pages.
        self.is_truncated = (
            stated_size > size or stated_size - find_written_size(path, stated_size) >= 2 * self._page_size
        )

    def find_chunks(self) -> list[Chunk]:
        pages, step = range(2, self._page_count + 1), CHUNK_BYTES // self._page_size
        chunks = [Chunk(partial(self._load_pages, pages[i : i + step])) for i in range(0, len(pages), step)]
        for chunk in chunks:
            chunk.index_messages()
        return chunks

    def _load_pages(self, page_numbers: range, required_ids: Collection[int]) -> MessageBuffer:
        rows = []
        self._overflow_budget = self._page_count  # no page belongs to two records, unless it is corrupt
        with self._path.open("rb") as file:
            for page_number in page_numbers:
                page = self._read_page(file, page_number)
                cell_count = int.from_bytes(page[3:5], "big") if page[0] == _TABLE_LEAF_PAGE else 0
                is_valid = 8 + 2 * cell_count < len(page)
                for offset in struct.unpack_from(f">{cell_count}H", page, 8) if is_valid else ():
                    with suppress(IndexError, KeyError, ValueError):  # an incomplete row, or another table's
                        rows.append(_parse_message_row(self._read_record(file, page, offset)))
        return _pack_rows(rows)

    def _read_page(self, file: BinaryIO, page_number: int) -> bytes:
        if not 1 <= page_number <= self._page_count:
            raise IndexError(page_number)
        file.seek((page_number - 1) * self._page_size)
        return file.read(self._usable_size)

    def _read_record(self, file: BinaryIO, page: bytes, offset: int) -> bytes:
        """Return the payload of the cell at `offset`, following its chain of overflow pages."""
        size, offset = _parse_varint(page, offset)
        _, offset = _parse_varint(page, offset)  # the rowid
        max_local_size = self._usable_size - 35
        if size <= max_local_size:
            return page[offset : offset + size]
        if size > min(MAX_MESSAGE_BYTES, self._page_count * self._page_size):
            raise ValueError(size)
        min_local_size = (self._usable_size - 12) * 32 // 255 - 23
        local_size = min_local_size + (size - min_local_size) % (self._usable_size - 4)
        end = offset + (local_size if local_size <= max_local_size else min_local_size)
        record, next_page = bytearray(page[offset:end]), page[end : end + 4]
        while len(record) < size:
            self._overflow_budget -= 1
            if self._overflow_budget < 0:
                raise ValueError("the overflow pages form a cycle")
            overflow_page = self._read_page(file, int.from_bytes(next_page, "big"))
            next_page = overflow_page[:4]
            record += overflow_page[4:]
        return bytes(record[:size])


def _pack_rows(rows: list[Any], is_intact: bool = True) -> MessageBuffer:
    timestamps, topic_ids, payloads = zip(*rows, strict=True) if rows else ((), (), ())
    return MessageBuffer.from_payloads(timestamps, topic_ids, payloads, is_intact)


def _parse_message_row(record: bytes) -> tuple[int, int, bytes]:
    """Return the timestamp, topic id and data of an (id, topic_id, timestamp, data) record."""
    offset, id_type, *integer_types = record[:4]  # the id is an alias of the rowid, and is stored as NULL
    blob_type, header_end = _parse_varint(record, 4)
    integers = []
    for serial_type in integer_types:
        end = offset + _INTEGER_BYTES[serial_type]
        integers.append(int.from_bytes(record[offset:end], "big", signed=True) + (serial_type == 9))
        offset = end
    if id_type or header_end != record[0] or blob_type != 12 + 2 * (len(record) - offset):
        raise ValueError("the record is not a row of the messages table")
    topic_id, timestamp = integers
    return timestamp, topic_id, record[offset:]


def _parse_varint(data: bytes, start: int) -> tuple[int, int]:
    """Return the SQLite variable-length integer at `start`, and the offset after it."""
    value = 0
    for offset in range(start, start + 8):
        value = value << 7 | data[offset] & 0x7F
        if data[offset] < 0x80:
            return value, offset + 1
    return value << 8 | data[start + 8], start + 9
