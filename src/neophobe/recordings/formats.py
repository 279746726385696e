"""Maps file suffixes and directory layouts to readers."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from neophobe.errors import NeophobeError
from neophobe.recordings.reader import Reader, ReadOptions

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
ROSBAG2_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
PARQUET_SUFFIXES = (".parquet", ".pq")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_COMPRESSION_SUFFIXES = ("", ".gz", ".bz2", ".xz", ".zst")
_VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".avi", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts")

# Readers are referenced by name, so that a format's library is imported only when it is used.
IMAGE_READER = "images.ImageReader"
BAG_READER = "bags.reader.BagReader"
TABLE_READER = "tables.files.TableFileReader"
PARTITION_READER = "tables.files.PartitionReader"
LEROBOT_READER = "lerobot.LeRobotReader"
HDF5_READER = "hdf5.HDF5Reader"
FORMATS = {
    BAG_READER: (".bag", ".bag.active", *ROSBAG2_SUFFIXES),
    "video.VideoReader": (*_VIDEO_SUFFIXES, ".h264", ".264", ".h265", ".hevc"),
    IMAGE_READER: IMAGE_SUFFIXES,
    TABLE_READER: (
        *(suffix + compression for suffix in TEXT_SUFFIXES for compression in _COMPRESSION_SUFFIXES),
        *PARQUET_SUFFIXES,
    ),
    HDF5_READER: (".hdf5", ".h5"),
    "ulog.ULogReader": (".ulg",),
}


def create_reader(reader_name: str, path: Path, options: ReadOptions) -> Reader:
    """Open `path`. `reader_name` is relative to this package, or a plug-in's "module:Class"."""
    prefix = f"{path} needs the reader {reader_name}"
    try:
        reader_class = resolve_name(reader_name if ":" in reader_name else f"{__package__}.{reader_name}")
    except Exception as error:  # importing a plug-in can raise anything
        raise NeophobeError(f"{prefix}, which does not load: {error!r}") from error
    if not (isinstance(reader_class, type) and issubclass(reader_class, Reader)):
        raise NeophobeError(f"{prefix}, which is not a subclass of Reader.")
    return reader_class(path, options)


def find_file_reader(path: Path) -> str | None:
    """Return the name of the reader for the suffix of `path`. Built-in formats precede plug-ins."""
    name = path.name.lower()
    built_in = next((reader for reader, suffixes in FORMATS.items() if name.endswith(suffixes)), None)
    return built_in or next(
        (reader for suffix, reader in _load_plugin_formats() if name.endswith(suffix)), None
    )


def find_virtual_path_reader(path: Path) -> str | None:
    """Return the reader's name if `path` is an episode of a dataset or a partition of a table."""
    if re.fullmatch(r"episode_\d+", path.name) and is_lerobot_dataset(path.parent):
        return LEROBOT_READER
    parent_reader = find_file_reader(path.parent) if path.parent.is_file() else None
    if parent_reader == TABLE_READER and "=" in path.name:
        return PARTITION_READER
    return HDF5_READER if parent_reader == HDF5_READER else None


def is_lerobot_dataset(directory: Path) -> bool:
    paths = directory / "meta/info.json", directory / "data"
    return all(os.access(path, os.F_OK) if isinstance(path, Path) else path.exists() for path in paths)


def is_rosbag2_directory(directory: Path, entries: list[Path]) -> bool:
    """rosbag2 writes NAME/NAME_0.mcap, NAME/NAME_1.mcap, and metadata.yaml only on a clean shutdown."""
    file_names = [entry.name for entry in entries if entry.name.lower().endswith(ROSBAG2_SUFFIXES)]
    if not file_names or directory / "metadata.yaml" in entries:
        return bool(file_names)
    stem, *other_stems = {re.sub(r"_\d+\.(mcap|db3)(\.zstd)?$", "", name) for name in file_names}
    return not other_stems and (stem == directory.resolve().name or stem.startswith("rosbag2_"))


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return a cache key that changes when the file is modified."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def list_directory(directory: Path, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
    """Return the entries with one of `suffixes` in natural order, excluding hidden ones."""
    try:
        entries = [path for path in directory.iterdir() if path.name.lower().endswith(suffixes)]
    except OSError as error:
        raise NeophobeError(f"{directory} cannot be read: {error.strerror or error}") from error
    return sorted((path for path in entries if not path.name.startswith((".", "__MACOSX"))), key=get_sort_key)


def get_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Return the key of natural order, in which `frame2` precedes `frame10`."""
    tokens = re.split(r"([0-9]+)", path.name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], path.name


@cache
def _load_plugin_formats() -> tuple[tuple[str, str], ...]:
    """Return (suffix, reader name) for each entry point such as `loads = "package.module:Reader"`."""
    from importlib.metadata import entry_points  # slow to import, and needed only for an unknown suffix

    return tuple(
        (f".{entry.name.lower().lstrip('.')}", f"{entry.module}:{entry.attr or ''}")
        for entry in entry_points(group="neophobe.formats")
    )
