"""The interface and the base class of all readers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

from neophobe.data import SIGNALS, Batch
from neophobe.errors import NeophobeError
from neophobe.recordings.batching import attach_arrivals
from neophobe.support.arguments import require_types

MAX_WARNINGS = 20
_MIN_LOST_ROWS = 10


@dataclass(frozen=True)
class ReadOptions:
    """Settings for what a recording does not state itself."""

    fps: float | None = None  # for images without timestamps
    time_column: str | None = None
    time_unit: str | None = None  # "s", "ms", "us" or "ns"
    rate: float | None = None  # rows per second, for a table without timestamps
    message_paths: tuple[Path, ...] = ()  # .msg files or directories, for bags without definitions
    split_by: str | None = None  # a table's column; each distinct value is a recording
    source_column: str | None = None  # comma-separated columns that identify a row's sensor, or "none"
    date_order: str | None = None  # "dmy", "mdy" or "ymd"
    inherited: tuple[str, ...] = ()  # names of the fields that come from a model and not from the user

    def __post_init__(self) -> None:
        object.__setattr__(self, "inherited", tuple(self.inherited))
        paths = [self.message_paths] if isinstance(self.message_paths, str | Path) else self.message_paths
        if isinstance(paths, list | tuple):
            converted_paths = tuple(Path(path) if isinstance(path, str) else path for path in paths)
            object.__setattr__(self, "message_paths", converted_paths)
        require_types(ReadOptions, vars(self))
        for option, value in (("--fps", self.fps), ("--rate", self.rate)):
            if value is not None and not 1e-3 <= value <= 1e6:
                raise NeophobeError(f"{option} must be between 0.001 and 1,000,000, not {value}.")
        if self.time_unit not in (None, "s", "ms", "us", "ns"):
            raise NeophobeError(f"--time-unit must be s, ms, us or ns, not '{self.time_unit}'.")
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise NeophobeError(f"--date-order must be dmy, mdy or ymd, not '{self.date_order}'.")

    @property
    def frame_rate(self) -> float:
        return self.fps or 10.0

    def to_defaults(self) -> dict[str, Any]:
        """Return the options that are set as JSON values, for a model to store."""
        values = vars(self) | {"message_paths": [str(path.resolve()) for path in self.message_paths]}
        return {name: value for name, value in values.items() if value and name != "inherited"}

    def with_defaults(self, defaults: Mapping[str, Any]) -> ReadOptions:
        """Return a copy whose unset options are taken from `defaults`, a result of `to_defaults`."""
        values = {name: value for name, value in defaults.items() if not getattr(self, name)}
        if self.rate or self.time_column not in (None, defaults.get("time_column")):  # another time source
            values = {name: value for name, value in values.items() if not name.startswith("time_")}
        if "message_paths" in values:  # the model may have been copied to another computer
            values["message_paths"] = [path for path in values["message_paths"] if Path(path).exists()]
        return replace(self, **values, inherited=(*self.inherited, *values))

    def restrict_to(self, columns: Collection[str]) -> ReadOptions:
        """Return a copy without the inherited options that name a column which is not in `columns`."""
        present = {"none", *(column.casefold() for column in columns)}
        cleared: dict[str, Any] = {
            name: None
            for name in ("time_column", "split_by", "source_column")
            if name in self.inherited
            and not present
            >= {part.strip().casefold() for part in (getattr(self, name) or "none").split(",")}
        }
        if "time_column" in cleared and "time_unit" in self.inherited:
            cleared["time_unit"] = None
        return replace(self, **cleared) if cleared else self


@dataclass(frozen=True)
class Stream:
    """A topic, camera or table of a recording."""

    name: str  # a topic; "camera" for a video or an image directory; "table" for a table
    kind: str  # a modality's name such as "camera", or "signals", or "skipped"
    type: str  # the message type or file format, for display
    reason: str = ""  # why the stream is skipped
    pose: bool = False  # whether it holds the robot's position
    text_channels: tuple[str, ...] = ()  # full names of its string fields, which only `--when` uses
    is_missing: bool = False  # skipped because the recording declares it, but its data is absent

    @property
    def has_frames(self) -> bool:
        return self.kind not in (SIGNALS, "skipped")


class DataLossWarning(str):
    """A warning that a file is truncated or corrupt. Such a recording never gets the verdict "normal"."""


def make_skipped_rows_warning(row_count: int, message: str) -> str:
    """Return `message`, as a DataLossWarning unless `row_count` is as small as that of a footer."""
    return DataLossWarning(message) if row_count >= _MIN_LOST_ROWS else message


class Recording(Protocol):
    """An open recording of any format. It can be read any number of times."""

    path: Path
    name: str
    streams: Mapping[str, Stream]
    origin: float | None  # ROS or Unix time of time 0, if the recording has an absolute clock
    warnings: list[str]  # appended to during reading, without duplicates
    has_lost_data: bool  # whether it is truncated or corrupt; valid after a complete pass
    progress: float  # completed fraction of the current pass
    # By topic, the fields that identify each message's sensor. A pass infers the entries that are missing.
    source_keys: dict[str, tuple[str, ...]]

    @property
    def has_topics(self) -> bool:
        """Whether the format can hold any number of named streams."""

    def batches(self, streams: Collection[str], arrival_streams: Collection[str] = ()) -> Iterator[Batch]:
        """Read `streams` from the start. Time 0 does not depend on which streams are requested.

        `Batch.arrivals` holds the message times of `arrival_streams`, which may include skipped streams.
        The last batch's `until` is the end of the whole recording, so a stream that stops early is detected.
        """

    def scan_batches(self, streams: Collection[str]) -> Iterator[Batch]:
        """Like `batches`, but faster: frames have no payload, and a batch may hold any number of them."""

    def read_texts(self, channel: str) -> Iterator[tuple[float, str]]:
        """Yield (time, value) in time order for `channel`, one of a stream's `text_channels`."""

    def warn(self, message: str) -> None:
        """Append `message` to `warnings`."""

    def prefer_modalities(self, names: Collection[str]) -> None:
        """Read a stream whose modality the format leaves open as one of `names`, such as those of a model."""


class Reader(ABC):
    """Implements the format-independent part of `Recording`. No file stays open between passes."""

    library_errors: ClassVar[tuple[type[BaseException], ...]] = ()  # exceptions that a corrupt file causes

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.options = options
        self.name = get_recording_name(path)
        self.streams: Mapping[str, Stream] = {}
        self.origin: float | None = None
        self.warnings: list[str] = []
        self.has_lost_data = False
        self.source_keys: dict[str, tuple[str, ...]] = {}
        self.progress = 0.0
        with self.translate_errors(self.path):
            self._open()

    @abstractmethod
    def _open(self) -> None:
        """Set `streams` and `origin`."""

    @abstractmethod
    def _read(self, streams: set[str], pixels: bool) -> Iterator[Batch]:
        """Yield the batches of `streams`. If `pixels` is false, frames need no payload."""

    def _read_texts(self, channel: str) -> Iterator[tuple[float, str]]:
        """Implement `read_texts`, in a format whose streams have `text_channels`."""
        raise NotImplementedError

    @property
    def has_topics(self) -> bool:
        return not self.streams.keys() <= {"camera", "depth", "table"}

    def batches(self, streams: Collection[str], arrival_streams: Collection[str] = ()) -> Iterator[Batch]:
        """Decodes `arrival_streams` in full. A format with cheaper access to timestamps overrides this."""
        for batch in self._run_pass({*streams, *arrival_streams}, partial(self._read, pixels=True)):
            yield attach_arrivals(batch, streams, arrival_streams) if arrival_streams else batch

    def scan_batches(self, streams: Collection[str]) -> Iterator[Batch]:
        return self._run_pass(streams, partial(self._read, pixels=False))

    def read_texts(self, channel: str) -> Iterator[tuple[float, str]]:
        with self.translate_errors(self.path):
            yield from self._read_texts(channel)

    def prefer_modalities(self, names: Collection[str]) -> None:  # noqa: B027
        """Most formats state their modalities, so this does nothing by default."""

    def warn(self, message: str) -> None:
        self.has_lost_data |= isinstance(message, DataLossWarning)
        if message not in self.warnings and len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(message)

    def _run_pass(
        self, streams: Collection[str], read: Callable[[set[str]], Iterator[Batch]]
    ) -> Iterator[Batch]:
        readable_streams = {name for name, stream in self.streams.items() if stream.kind != "skipped"}
        self.progress = 0.0
        with self.translate_errors(self.path):
            yield from read(readable_streams.intersection(streams))
        self.progress = 1.0

    @classmethod
    @contextmanager
    def translate_errors(cls, path: Path) -> Iterator[None]:
        """Re-raise read errors as a NeophobeError whose message starts with `path`."""
        read_errors: tuple[type[BaseException], ...] = (OSError, *cls.library_errors)
        try:
            yield
        except NeophobeError as error:
            raise NeophobeError(f"{path}: {error}") from error
        except read_errors as error:
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise NeophobeError(f"{path} cannot be read: {cause or 'it is corrupt'}") from error


def get_recording_name(path: Path | Reader) -> str:
    """Return the name that labels and results use: `run` for run.csv.gz, `runs_3` for runs.csv/trial=3."""
    if isinstance(path, Reader):
        return path.name
    if path.is_dir():
        return path.name if path.name not in ("", "..") else path.resolve().name
    if path.parent.is_file():
        return f"{get_recording_name(path.parent)}_{path.name.split('=', 1)[-1]}"
    return Path(re.sub(r"\.(active|zstd?|gz|bz2|xz)$", "", path.name, flags=re.IGNORECASE)).stem
