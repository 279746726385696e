"""Detects files that a power loss left truncated, or padded with zeros."""

from __future__ import annotations

from pathlib import Path

import zstandard

SECTOR_BYTES = 512  # fewer trailing zeros than this, at the end of a complete record, are treated as data
_BLOCK_BYTES = 1 << 16
_ZSTD_INPUT_BYTES = 1024  # decompresses to at most 32 MiB


def find_written_size(path: Path, size: int) -> int:
    """Return the length of the file's first `size` bytes without their trailing zeros."""
    with path.open("rb") as file:
        while size:
            start = max(size - _BLOCK_BYTES, 0)
            file.seek(start)
            if written_bytes := len(file.read(size - start).rstrip(b"\0")):
                return start + written_bytes
            size = start
    return 0


def find_valid_size(path: Path, size: int, ends_with_record: bool) -> int:
    """Return how many bytes of an unclosed file to read, so that no padding is decoded as a sample."""
    written_size = find_written_size(path, size)
    return size if ends_with_record and size - written_size < SECTOR_BYTES else written_size


def is_zstd_truncated(path: Path) -> bool:
    """Return whether the file ends within a frame, which zstandard's stream reader treats as a normal end."""
    context = zstandard.ZstdDecompressor()
    frame, data = context.decompressobj(), b""
    with path.open("rb") as file:
        while data := data or file.read(_ZSTD_INPUT_BYTES):
            frame = context.decompressobj() if frame.eof else frame
            frame.decompress(data)
            data = frame.unused_data
    return not frame.eof
