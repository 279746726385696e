"""Finds the recordings under a directory, and reports every other file as skipped, with the reason."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path

from neophobe.errors import NeophobeError
from neophobe.recordings import formats
from neophobe.recordings.formats import IMAGE_SUFFIXES, ROSBAG2_SUFFIXES, TABLE_READER, TEXT_SUFFIXES
from neophobe.recordings.reader import ReadOptions
from neophobe.recordings.remote import parse_path, require_reachable, translate_remote_errors, use_local_copy
from neophobe.support.formatting import format_list

# Called with a path that is not read, the reason, and whether the path may hold a robot's data.
SkipCallback = Callable[[Path, str, bool], None]

DEFAULT_OPTIONS = ReadOptions()
_HEAD_BYTES = 1 << 14
_MIN_SEQUENCE_LENGTH = 10  # rows or frames that distinguish a recording from a note or a few photos
_MAX_PHOTO_COUNT = 100

# neophobe's output may be stored among the recordings, and must not be read as input.
_RESULT_FILES = {"scores.csv", "events.json"}
_OVERVIEW_FILES = {"summary.csv", "trend.csv"}
_AUDIT_FILES = {"audit.csv", "audit.html"}
_IGNORED_NAME = re.compile(
    r"(?i)thumbs\.db|desktop\.ini|__pycache__|decisions\.json(\.lock)?|.*\.neophobe(\.\w+)?"
)
_LEROBOT_ENTRIES = ("data", "meta", "videos", "images", "README.md")
_DATA_SUFFIX = re.compile(
    r"\.(bin|hdf|mat|np[yz]|xls[xm]?|ods|tlog|pkl|pickle|feather|arrow|zip|tar|t?gz|7z)$"
)
_DOCUMENT_SUFFIX = re.compile(
    r"\.(md|rst|pdf|docx?|odt|pptx?|rtf|html?|svg|eps|gif|heic|ya?ml|toml|ini|cfg|conf|xml|urdf|xacro|launch|"
    r"rviz|msg|idl|ipynb|py|pyc|sh|m|js|ts|c|cpp|h|hpp|md5|sha\d*|lock|stl|dae)$"
)
_PHOTO_NAME = re.compile(
    r"(?i)(?<![a-z])(plots?|fig(ure)?s?|graphs?|charts?|screen ?shots?|photos?|dsc[nf]?|pxl)(?![a-z])"
)
_PHONE_PHOTO_NAME = re.compile(r"IMG[_-]\d")
_FRAME_INDEX_NAME = re.compile(
    r"(?i)((frame|image|cam|rgb|depth)\w*[-_])?(times?|(time)?stamps?|index|frames)"
)
_TOKEN = re.compile(r"([-+.]?\d[-+\d.:/eET]*)|[^\W\d][\w./-]*")  # a number, which is captured, or a word


@dataclass
class SkippedFiles:
    """A `SkipCallback` that collects the paths by reason."""

    paths: dict[str, list[Path]] = field(default_factory=dict)

    def __call__(self, path: Path, reason: str, may_hold_data: bool) -> None:
        self.paths.setdefault(reason, []).append(path)

    def format_messages(self) -> list[str]:
        return [
            f"Skipped {format_list(dict.fromkeys(map(str, paths)), 20)}: {reason}."
            for reason, paths in self.paths.items()
        ]


def find_recordings(
    paths: Iterable[str | Path], options: ReadOptions | None = None, passed_over: SkipCallback | None = None
) -> list[Path]:
    """Return `paths` with each directory, dataset and split table replaced by the recordings in it.

    `passed_over(path, reason, may_hold_data)` is called for each file that is not read, except for
    hidden files, neophobe's output and a recording's auxiliary files.
    """
    options, recordings = options or DEFAULT_OPTIONS, []
    for path in map(parse_path, paths):
        skipped = SkippedFiles()
        search = _DirectorySearch(options, [skipped, *filter(None, [passed_over])])
        with translate_remote_errors(path):
            require_path(path)
            contents = search.run(path) if path.is_dir() else [path]
        if not contents:
            message = f"{path} holds no recording: no bag, video, image, table or flight log."
            raise NeophobeError(" ".join([message, *skipped.format_messages()[:3]]))
        recordings += [recording for item in contents for recording in _expand_file(item, options)]
    return recordings


def expand_paths(
    paths: Iterable[Path], options: ReadOptions | None = None, on_skip: SkipCallback | None = None
) -> Iterator[Path]:
    """Like `find_recordings`, but yield an invalid path unchanged, so that it fails alone when opened."""
    for path in paths:
        require_reachable(path)
        try:
            yield from find_recordings([path], options, on_skip)
        except NeophobeError:
            yield path


def require_path(path: Path) -> None:
    """Raise NeophobeError unless `path` exists, or is an episode or partition of something that does."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if not formats.find_virtual_path_reader(path):
            raise NeophobeError(f"{path} does not exist.") from None
    except OSError as error:
        raise NeophobeError(f"{path} cannot be read: {error.strerror or error}") from error


def list_contained_recordings(path: Path, options: ReadOptions) -> list[Path]:
    """Return the virtual paths of a table's partitions or an HDF5 file's episodes; [] for any other path."""
    reader_name = formats.find_file_reader(path) if path.is_file() else None
    if reader_name == TABLE_READER and options.split_by:
        from neophobe.recordings.tables.files import list_partitions  # imports Polars

        with use_local_copy(path) as (local_path, map_path):
            return list(map(map_path, list_partitions(local_path, options)))
    if reader_name == formats.HDF5_READER:
        from neophobe.recordings.hdf5 import list_episodes  # imports h5py

        return list_episodes(path)
    return []


def _expand_file(path: Path, options: ReadOptions) -> list[Path]:
    try:
        return list_contained_recordings(path, options) or [path]
    except NeophobeError:  # opening `path` reports the error
        return [path]


@dataclass
class _DirectorySearch:
    """A depth-first search. Image directories are filtered last, since that depends on the other results."""

    options: ReadOptions
    skip_callbacks: list[SkipCallback]
    _recordings: list[Path] = field(default_factory=list)
    _images_by_directory: dict[Path, list[Path]] = field(default_factory=dict)
    _visited: set[Path] = field(default_factory=set)

    def run(self, root: Path) -> list[Path]:
        self._walk(root)
        excluded = set(self._exclude_image_directories())
        return [path for path in self._recordings if path not in excluded]

    def _exclude_image_directories(self) -> Iterator[Path]:
        """Report and yield the directories whose images are depth maps, photos or plots."""
        directories = self._images_by_directory
        logs = [path for path in self._recordings if path not in directories]
        depth_directories = {directory for directory, images in directories.items() if _is_depth(images[0])}
        ancestors = {parent for path in self._recordings for parent in path.parents}
        for directory, images in directories.items():
            is_numbered = all(re.search(r"\d", image.stem) for image in images)
            is_standalone = directory not in ancestors and (is_numbered or not logs)
            is_sequence = len(images) >= _MIN_SEQUENCE_LENGTH or is_standalone
            if directory in depth_directories and len(depth_directories) < len(directories):
                self._skip(directory, "depth images, not a camera's frames")
                yield directory
            elif not is_sequence or (logs and _has_photo_names(images, logs)):
                for image in images:
                    self._skip(image, "photos or plots beside recordings")
                yield directory

    def _skip(self, path: Path, reason: str, may_hold_data: bool = False) -> None:
        for callback in self.skip_callbacks:
            callback(path, reason, may_hold_data)

    def _walk(self, directory: Path) -> None:
        if directory.resolve() in self._visited:  # a symbolic link cycle
            return
        self._visited.add(directory.resolve())
        entries = _list_input_entries(directory)
        names = {path.name for path in entries}
        images = [path for path in entries if _is_image(path)]
        entries = self._add_directory(directory, [path for path in entries if not _is_image(path)], images)
        has_frames = len(images) >= 2 or any(map(_is_frame_directory, entries[:50]))
        for path in entries:
            try:
                if path.is_dir():
                    self._walk(path)
                elif not _is_auxiliary_file(path.name, names):
                    self._add_file(path, has_frames)
            except (OSError, NeophobeError) as error:
                reason = getattr(error, "strerror", None) or str(error)
                reason = f"it cannot be read ({reason})" if isinstance(error, OSError) else reason
                self._skip(path, reason.rstrip("."), True)

    def _add_directory(self, directory: Path, entries: list[Path], images: list[Path]) -> list[Path]:
        """Add `directory` as a bag, a dataset or an image sequence. Return the entries not part of it."""
        if formats.is_rosbag2_directory(directory, entries):
            self._recordings.append(directory)
            entries = [
                path
                for path in entries
                if path.name != "metadata.yaml" and not path.name.lower().endswith(ROSBAG2_SUFFIXES)
            ]
        elif formats.is_lerobot_dataset(directory):
            from neophobe.recordings.lerobot import find_episodes  # imports Polars

            with use_local_copy(directory) as (root, map_path):
                episodes = find_episodes(root, lambda path, *details: self._skip(map_path(path), *details))
                self._recordings += map(map_path, episodes)
            entries = [path for path in entries if path.name not in _LEROBOT_ENTRIES]
        elif images:
            self._recordings.append(directory)
            self._images_by_directory[directory] = images
            return entries
        may_hold_data = len(images) >= _MIN_SEQUENCE_LENGTH and not _has_photo_names(images, [])
        for image in images:
            self._skip(image, "images in the directory of a bag or dataset", may_hold_data)
        return entries

    def _add_file(self, file: Path, is_beside_frames: bool) -> None:
        name, reader_name = file.name.lower(), formats.find_file_reader(file)
        if not file.is_file():
            self._skip(file, "a broken link, or not a regular file", True)
        elif reader_name is None or (name.endswith(".ts") and not _is_transport_stream(file)):
            self._skip(file, *_classify_unsupported_file(file))
        elif not name.endswith(TEXT_SUFFIXES):
            self._recordings.append(file)
        elif name == "labels.csv" or ("label" in name and _is_label_file(file)):
            self._skip(file, "labels, not a recording")
        elif is_beside_frames and _is_frame_index(file):
            self._skip(file, "an index of the images beside it")
        elif is_beside_frames and _has_image_names(_read_head(file)):
            self._add_table_if_readable(file, may_hold_data=False)
        elif not name.endswith(".txt"):
            self._recordings.append(file)
        elif _is_binary_or_numeric(_read_head(file)):
            self._add_table_if_readable(file, may_hold_data=True)
        else:
            self._skip(file, "text that is not a table")

    def _add_table_if_readable(self, file: Path, may_hold_data: bool) -> None:
        try:
            if _expand_file(file, self.options) == [file]:
                with use_local_copy(file) as (local_file, _):
                    formats.create_reader(TABLE_READER, local_file, self.options)
            self._recordings.append(file)
        except NeophobeError as error:
            self._skip(file, str(error).removeprefix(f"{file}: ").rstrip("."), may_hold_data)


def _list_input_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory`, excluding neophobe's output and operating system files."""
    entries = [path for path in formats.list_directory(directory) if not _IGNORED_NAME.fullmatch(path.name)]
    names = {path.name for path in entries}
    output_names = {*_OVERVIEW_FILES, "index.html"} if names >= _OVERVIEW_FILES else set()
    output_names |= _AUDIT_FILES if names >= _AUDIT_FILES else set()
    return [] if names >= _RESULT_FILES else [path for path in entries if path.name not in output_names]


def _read_head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


def _is_image(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES) and not path.is_dir()


def _is_auxiliary_file(name: str, sibling_names: set[str]) -> bool:
    """Whether `name` is a SQLite journal, or a bag file that the reader pairs with a compressed sibling."""
    database_name = re.sub(r"(?<=\.db3)-(wal|shm|journal)$", "", name)
    return (database_name != name and database_name in sibling_names) or f"{name}.zstd" in sibling_names


def _is_frame_directory(path: Path) -> bool:
    try:
        return path.is_dir() and any(map(_is_image, islice(path.iterdir(), 5)))
    except OSError:
        return False


def _is_label_file(file: Path) -> bool:
    return set(re.findall(rb"[a-z]+", _read_head(file).lower())) >= {b"recording", b"start", b"end"}


def _is_transport_stream(file: Path) -> bool:
    """Whether a `.ts` file is MPEG and not TypeScript: each 188-byte packet starts with the sync byte."""
    return set(_read_head(file)[:1024:188]) <= {0x47}


def _classify_unsupported_file(file: Path) -> tuple[str, bool]:
    """Return the reason for skipping a file without a reader, and whether it may hold a robot's data."""
    name = file.name.lower()
    head = b"" if _DOCUMENT_SUFFIX.search(name) else _read_head(file)
    if head and (_DATA_SUFFIX.search(name) or _is_binary_or_numeric(head)):
        return "neophobe does not read this kind of file", True
    return "not a recording", False


def _is_binary_or_numeric(head: bytes) -> bool:
    """Whether `head` is binary, or has rows of numbers (in any syntax) rather than prose or log messages."""
    rows = [_TOKEN.findall(line) for line in head.decode(errors="replace").splitlines()]
    number_counts = [count for row in rows if (count := sum(map(bool, row))) >= max(2, 0.4 * len(row))]
    is_long = len(number_counts) >= _MIN_SEQUENCE_LENGTH or sum(number_counts) >= 20 * _MIN_SEQUENCE_LENGTH
    is_majority = 2 * len(number_counts) >= sum(map(bool, rows)) - _MIN_SEQUENCE_LENGTH
    return b"\0" in head or (is_long and is_majority)


def _has_image_names(head: bytes) -> bool:
    """Whether the majority of the lines in `head` contain an image's file name."""
    lines = head.lower().splitlines()
    pattern = rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b".encode()
    return 2 * sum(bool(re.search(pattern, line)) for line in lines) > len(lines)


def _is_frame_index(file: Path) -> bool:
    """Whether a text table holds only frames' names and strictly increasing numbers, such as timestamps."""
    head = _read_head(file)
    if not _has_image_names(head) and not _FRAME_INDEX_NAME.fullmatch(file.stem):
        return False
    rows = (re.split(rb"[\s,;\"']+", line) for line in head.splitlines()[1:-1])
    numbers = (
        [float(cell) for cell in row if re.fullmatch(rb"-?\d+(\.\d*)?([eE][-+]?\d+)?", cell)] for row in rows
    )
    columns = zip(*filter(None, numbers), strict=False)
    return all(previous < current for column in columns for previous, current in pairwise(column))


def _has_photo_names(images: Sequence[Path], logs: Sequence[Path]) -> bool:
    """Whether `images`, or their directory, are named like plots or photos, or after the `logs`."""
    if len(images) > _MAX_PHOTO_COUNT + len(logs):
        return False
    log_stems = {log.stem for log in logs}
    match_count = sum(
        bool(_PHOTO_NAME.search(image.stem) or _PHONE_PHOTO_NAME.match(image.stem) or image.stem in log_stems)
        for image in images
    )
    return 2 * match_count > len(images) or bool(_PHOTO_NAME.search(images[0].parent.name))


def _is_depth(image_path: Path) -> bool:
    """Whether the image's directory is named "depth", or has that word and the image is grayscale."""
    names = [name.lower() for name in image_path.absolute().parent.parts[-2:]]
    if names[-1] not in ("data", "images", "frames"):
        del names[:-1]
    if not any("depth" in name or "disparity" in name for name in names):
        return False
    from PIL import Image  # not needed for a directory of logs

    try:
        with image_path.open("rb") as file, Image.open(file) as image:
            return "depth" in names or image.mode.startswith(("I", "F", "L"))
    except (OSError, Image.DecompressionBombError):
        return False
