"""Resolves a recording's path or in-memory data to its reader, its files and its content hash."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, cast

from neophobe.errors import NeophobeError
from neophobe.recordings import formats
from neophobe.recordings.discovery import (
    DEFAULT_OPTIONS,
    SkipCallback,
    find_recordings,
    list_contained_recordings,
    require_path,
)
from neophobe.recordings.reader import Reader, ReadOptions, Recording
from neophobe.recordings.remote import (
    RemoteRecording,
    is_remote,
    list_versioned_files,
    parse_path,
    translate_remote_errors,
    use_local_copy,
)

RecordingInput = Any  # a path, a data frame or an array; also a list of those where several are accepted

_HASH_BLOCK_COUNT, _HASH_BLOCK_BYTES = 256, 16_384  # a recording of up to 4 MiB is hashed in full


def resolve_recordings(
    data: RecordingInput,
    options: ReadOptions | None = None,
    on_skip: SkipCallback | None = None,
    channels: Sequence[str] = (),
) -> list[Path | Reader]:
    """Return a path for each recording on disk in `data`, and a reader for each one in memory.

    `channels` are the column names of an array that has the same number of columns.
    """
    items = list(data) if _is_collection(data) else [data]
    if items and all(getattr(item, "shape", ())[2:] == (3,) for item in items):  # RGB frames of one camera
        items = [items]
    recordings: list[Path | Reader] = []
    for number, item in enumerate(items, 1):
        if isinstance(item, str | PathLike) or is_remote(item):
            recordings += find_recordings(_expand_glob(item), options, on_skip)
        elif isinstance(item, Reader):
            recordings.append(item)
        else:
            from neophobe.recordings.memory import create_memory_readers  # imports Polars

            name_suffix = f" {number}" if len(items) > 1 else ""
            recordings += create_memory_readers(item, name_suffix, options or DEFAULT_OPTIONS, channels)
    return recordings


def resolve_recording(
    data: RecordingInput, options: ReadOptions | None, channels: Sequence[str] = ()
) -> Path | Reader:
    """Like `resolve_recordings`, but require exactly one recording."""
    if isinstance(data, str | PathLike) or is_remote(data):
        return parse_path(data)
    if isinstance(data, list | tuple) and any(isinstance(item, str | PathLike) for item in data):
        raise NeophobeError("Give one recording's path, and not a list.")
    recordings = resolve_recordings(data, options, channels=channels)
    if len(recordings) != 1:
        raise NeophobeError(
            f"This {type(data).__name__} holds {len(recordings)} recordings. Give one of them."
        )
    return recordings[0]


def open_recording(path: Path | Reader, options: ReadOptions = DEFAULT_OPTIONS) -> Recording:
    """Open a file, a directory, an episode (`dataset/episode_000003`) or a partition (`runs.csv/trial=3`)."""
    if isinstance(path, Reader):
        return path
    with translate_remote_errors(path):
        require_path(path)
    if is_remote(path):
        return cast(Recording, RemoteRecording(path, lambda local_path: open_recording(local_path, options)))
    reader_name = formats.find_virtual_path_reader(path) or (
        _find_directory_reader(path) if path.is_dir() else formats.find_file_reader(path)
    )
    if reader_name is None:
        suffixes = [
            suffix for group in formats.FORMATS.values() for suffix in group if suffix.count(".") == 1
        ]
        raise NeophobeError(f"{path} is not a kind of recording that neophobe reads: {', '.join(suffixes)}.")
    if path.is_file() and path.stat().st_size == 0:
        raise NeophobeError(f"{path} is empty.")
    if recordings := list_contained_recordings(path, options.restrict_to(())):  # ignores a stored split
        raise NeophobeError(f"{path} holds several recordings. Give one, such as {recordings[0]}.")
    return formats.create_reader(reader_name, path, options)


def files_of(path: Path) -> list[Path]:
    """Return the existing files that the recording at `path` is read from."""
    if is_remote(path):
        with translate_remote_errors(path):
            return list_versioned_files(path)
    reader_name = formats.find_virtual_path_reader(path)
    if reader_name == formats.LEROBOT_READER:
        from neophobe.recordings.lerobot import locate_episode  # imports Polars

        files = locate_episode(path).files
    elif reader_name:
        files = [path.parent]
    else:  # a `.db3` that is still being recorded grows in its write-ahead log
        files = sorted(path.iterdir()) if path.is_dir() else [path, path.with_name(f"{path.name}-wal")]
    return [file for file in files if file.is_file()]


def compute_content_id(path: Path) -> str | None:
    """Return a hash of the recording's file sizes and evenly spaced blocks, or None if it is unreadable.

    It does not depend on the recording's name or location. Decisions and lessons store it, so the
    algorithm must never change.
    """
    try:
        if is_remote(path):
            with use_local_copy(path) as (local_path, _):
                return compute_content_id(local_path)
        files = [
            file
            for file in files_of(path)
            if file.stat().st_size and (file == path or not file.name.startswith("."))
        ]
        sizes = [file.stat().st_size for file in files]
        virtual_name = path.name if formats.find_virtual_path_reader(path) else ""  # these have common files
        digest = hashlib.sha256(" ".join([virtual_name, *map(str, sizes)]).encode(errors="replace"))
        for block in _sample_blocks(files, sizes):
            digest.update(block)
    except (OSError, NeophobeError):
        return None
    return digest.hexdigest()[:32] if files else None


def _sample_blocks(files: Sequence[Path], sizes: Sequence[int]) -> Iterator[bytes]:
    stride, offset = max(sum(sizes) // _HASH_BLOCK_COUNT, _HASH_BLOCK_BYTES), 0
    for file, size in zip(files, sizes, strict=True):
        if block_offsets := range(offset, size, stride):
            with file.open("rb") as stream:
                for block_offset in block_offsets:
                    stream.seek(block_offset)
                    yield stream.read(_HASH_BLOCK_BYTES)
        if stride > _HASH_BLOCK_BYTES:
            offset = (offset - size) % stride


def _is_collection(data: Any) -> bool:
    """Whether `data` is a collection of recordings. An array or a series is one if it holds strings."""
    if hasattr(data, "shape"):
        return len(data.shape) == 1 and getattr(data.dtype, "kind", "") in ("U", "O")
    return isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping)


def _expand_glob(path: str | PathLike[str]) -> list[Path]:
    """Expand a string that is not an existing path as a glob pattern."""
    is_glob = isinstance(path, str) and not os.path.lexists(path)
    matches = sorted(glob.glob(str(path), recursive=True)) if is_glob else []  # noqa: PTH207
    return list(map(Path, matches)) or [parse_path(path)]


def _find_directory_reader(directory: Path) -> str:
    if formats.is_rosbag2_directory(directory, formats.list_directory(directory)):
        return formats.BAG_READER
    recordings = find_recordings([directory])
    if directory not in recordings:
        raise NeophobeError(
            f"{directory} is a directory of recordings. Give one of them, such as {recordings[0]}."
        )
    return formats.IMAGE_READER
