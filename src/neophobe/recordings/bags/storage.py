"""The structures shared by ROS 1, MCAP and SQLite bag files: connections and chunks of messages."""

from __future__ import annotations

import bz2
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import lz4.frame
import numpy as np
import zstandard

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.recordings.truncation import find_valid_size
from neophobe.support.limits import (
    MAX_CHUNK_BYTES,
    MAX_CHUNK_RECORDS,
    MAX_COMPRESSION_RATIO,
    MAX_MESSAGE_BYTES,
)

CHUNK_BYTES = 1 << 20  # target chunk size for files that have no chunks of their own

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "zstd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
    "lz4": lz4.frame.open,
    "bz2": bz2.open,
}


@dataclass(frozen=True)
class Connection:
    """A topic and its message type. The fields are the arguments of `MessageDecoder`."""

    topic: str
    type_name: str
    definition: str | bytes | None
    encoding: str
    wire: str


@dataclass(frozen=True)
class MessageBuffer:
    """Serialized messages in one byte buffer. Each array is int64 of shape (message_count,)."""

    data: bytes
    timestamps: Array  # receive times in nanoseconds
    connection_ids: Array
    offsets: Array
    sizes: Array
    is_intact: bool = True  # False if messages of the chunk were lost

    @classmethod
    def from_payloads(
        cls, timestamps: Any, connection_ids: Any, payloads: Sequence[Any], is_intact: bool = True
    ) -> MessageBuffer:
        sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
        timestamps, connection_ids = np.asarray(timestamps, np.int64), np.asarray(connection_ids, np.int64)
        return cls(b"".join(payloads), timestamps, connection_ids, sizes.cumsum() - sizes, sizes, is_intact)

    @classmethod
    def concatenate(cls, buffers: Sequence[MessageBuffer]) -> MessageBuffer:
        bases = np.cumsum([0] + [len(buffer.data) for buffer in buffers[:-1]])
        return cls(
            b"".join(buffer.data for buffer in buffers),
            np.concatenate([buffer.timestamps for buffer in buffers]),
            np.concatenate([buffer.connection_ids for buffer in buffers]),
            np.concatenate([buffer.offsets + base for buffer, base in zip(buffers, bases, strict=True)]),
            np.concatenate([buffer.sizes for buffer in buffers]),
        )

    def __len__(self) -> int:
        return len(self.timestamps)

    def __getitem__(self, rows: Array | slice) -> MessageBuffer:
        return MessageBuffer(
            self.data, self.timestamps[rows], self.connection_ids[rows], self.offsets[rows], self.sizes[rows]
        )

    @property
    def nbytes(self) -> int:
        """The memory that the buffer and its four arrays occupy."""
        return len(self.data) + 32 * len(self)

    def copy_compact(self) -> MessageBuffer:
        """Return a copy whose `data` contains only the bytes that its messages refer to."""
        data, offsets = b"".join(self[self.sizes > 0].get_payloads()), self.sizes.cumsum() - self.sizes
        return MessageBuffer(data, self.timestamps, self.connection_ids, offsets, self.sizes)

    def get_payloads(self) -> list[bytes]:
        ranges = zip(self.offsets.tolist(), self.sizes.tolist(), strict=True)
        return [self.data[offset : offset + size] for offset, size in ranges]


@dataclass
class Chunk:
    """A lazily loaded group of messages."""

    # Takes the connection ids whose payloads are required. Other messages may have an empty payload.
    load: Callable[[Collection[int]], MessageBuffer]
    start_ns: int | None = None  # the earliest timestamp; None if the chunk is empty
    end_ns: int = 0
    connection_ids: set[int] = field(default_factory=set)  # empty if unknown

    def index_messages(self, messages: MessageBuffer | None = None) -> None:
        """Set the time range and the connection ids from `messages`, or else by loading the chunk."""
        messages = self.load(()) if messages is None else messages
        valid = messages.timestamps[messages.timestamps >= 0]
        self.start_ns, self.end_ns = (int(valid.min()), int(valid.max())) if len(valid) else (None, 0)
        self.connection_ids = set(np.unique(messages.connection_ids).tolist())

    def contains(self, timestamps: Array) -> Array:
        """Return a mask of the `timestamps` within the chunk's time range. The others are corrupt."""
        return (timestamps >= (self.start_ns or 0)) & (timestamps <= self.end_ns)


@dataclass
class Storage:
    """One file of a bag."""

    connections: dict[int, Connection] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    is_complete: bool = False  # closed by the recorder, and not truncated since

    @property
    def end_ns(self) -> int:
        return max((chunk.end_ns for chunk in self.chunks), default=0)


class RecordFile(Storage, ABC):
    """A file of length-prefixed records. It is scanned sequentially, so it needs no index."""

    def __init__(self, path: Path, magic: bytes, format_name: str) -> None:
        super().__init__()
        self._path = path
        with path.open("rb") as file:
            if file.read(len(magic)) != magic:
                raise NeophobeError(f"{path.name} is not {format_name}.")
            size = path.stat().st_size
            end = self._scan_records(file, size)
            if not self.is_complete and (valid_size := find_valid_size(path, size, end == size)) < size:
                self.chunks = []
                self._scan_records(file, valid_size)

    @abstractmethod
    def _scan_records(self, file: BinaryIO, size: int) -> int:
        """Set `chunks` and `is_complete` from the first `size` bytes. Return the last record's stated end."""

    def _read_range(self, start: int, end: int) -> bytes:
        require_chunk_size(end - start)
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)


def read_integers(data: bytes, offsets: Array, dtype: str) -> Array:
    """Return the possibly unaligned integer of type `dtype` at each of the byte `offsets`, as int64."""
    if not len(offsets):
        return np.empty(0, np.int64)
    view: Array = np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))
    return view[offsets].astype(np.int64)


def drop_zero_filled_record(data: bytes, boundaries: list[int], header_size: int) -> Array:
    """Return the record `boundaries`, without the last record if a power loss zero-filled its end.

    That is assumed if its last byte and the next record's `header_size` bytes are all zero.
    """
    if len(boundaries) > MAX_CHUNK_RECORDS:
        raise NeophobeError(f"a chunk exceeds the limit of {MAX_CHUNK_RECORDS:,} records.")
    end = boundaries[-1]
    is_zero_filled = 0 < end < len(data) and not any(data[end - 1 : end + header_size])
    return np.array(boundaries[:-1] if is_zero_filled else boundaries, np.int64)


def decompress(data: bytes, compression: str) -> bytes:
    """Return the longest prefix of `data` that decompresses. The caller compares it with the stated size."""
    if compression in ("", "none"):
        return data
    blocks, size = [], 0
    if compression in _DECOMPRESSORS:
        with (
            _DECOMPRESSORS[compression](io.BytesIO(data)) as file,
            suppress(zstandard.ZstdError, RuntimeError, OSError, EOFError),
        ):
            while block := file.read1(1 << 17):
                blocks.append(block)
                require_chunk_size(size := size + len(block), len(data))
    return b"".join(blocks)


def require_chunk_size(size: int, compressed_size: int = MAX_CHUNK_BYTES) -> None:
    """Reject a decompression bomb. One message, such as a black image, may have any ratio."""
    limit = min(MAX_CHUNK_BYTES, MAX_MESSAGE_BYTES + MAX_COMPRESSION_RATIO * compressed_size)
    if size > limit:
        raise NeophobeError(f"a chunk's uncompressed size exceeds the limit of {limit >> 20:,} MiB.")
