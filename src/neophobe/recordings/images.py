"""Reads a directory of images, or one image file, with times from the file names or from `--fps`."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from neophobe.data import CAMERA, Batch, Frame
from neophobe.errors import CorruptFrameError
from neophobe.imaging.stills import (
    create_image_frame,
    decode_raw_pixels,
    is_high_bit_depth_gray,
    read_image_size,
)
from neophobe.modalities.image import CompressedImage
from neophobe.modalities.range import RANGE, create_depth_frame, is_depth_file
from neophobe.recordings.batching import group_frames
from neophobe.recordings.clock import NANOSECONDS_PER_UNIT, infer_unix_unit
from neophobe.recordings.formats import IMAGE_SUFFIXES, list_directory
from neophobe.recordings.reader import Reader, Stream
from neophobe.support.limits import require_image_size

_CAMERA_STREAM, _DEPTH_STREAM = Stream(CAMERA, CAMERA, "images"), Stream("depth", RANGE, "depth images")
_UNIX_TIME = re.compile(r"(?<![0-9])([0-9]{10}[_-][0-9]{9}|[0-9]{9,19}(?:\.[0-9]+)?)(?![0-9])")
_DATE = re.compile(
    r"(?<![0-9])(20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_T ]?(\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)(?:[-_.,]?(\d+))?"
)
_DECIMAL_SECONDS = re.compile(r"[0-9]{1,10}\.[0-9]+")
_SECONDS_AND_FRACTION = re.compile(
    r"(?P<prefix>.*[0-9])(?P<separator>[._-])(?P<fraction>[0-9]{1,9})(?P<suffix>[^0-9]*)"
)
_FRACTION_UNITS = {3: "milliseconds", 6: "microseconds", 9: "nanoseconds"}  # by digit count


class ImageReader(Reader):
    def _open(self) -> None:
        paths = list_directory(self.path, IMAGE_SUFFIXES) if self.path.is_dir() else [self.path]
        data = paths[0].read_bytes() if paths[0].is_file() else b""
        require_image_size(*read_image_size(data))
        self._candidates = [_CAMERA_STREAM]  # the most probable first
        with suppress(CorruptFrameError):
            if is_high_bit_depth_gray(data) and (pixels := decode_raw_pixels(data)) is not None:
                directory = "/".join(paths[0].absolute().parent.parts[-2:])
                self._candidates.insert(0 if is_depth_file(directory, pixels) else 1, _DEPTH_STREAM)
        self.prefer_modalities(())
        timestamps = self._parse_timestamps([path.stem for path in paths])
        by_time = {ns: path for ns, path in zip(timestamps, paths, strict=True) if ns is not None}
        start_ns, end_ns = min(by_time, default=0), max(by_time, default=0)
        # In 20240301_120000_001.jpg, the last digits may be a frame counter after a common start time.
        is_counter = 0 < end_ns - start_ns < 10**9 and end_ns - start_ns <= (len(paths) - 1) * 10**7
        if len(by_time) == len(paths) and not is_counter:
            self.origin = start_ns / 1e9 if infer_unix_unit(start_ns) == "ns" else None
            self._files = [((ns - start_ns) / 1e9, by_time[ns]) for ns in sorted(by_time)]
        else:
            fps = self.options.frame_rate
            if by_time:
                self.warn(f"Not every file name has a distinct timestamp, so --fps {fps:g} sets the times.")
            self._files = [(index / fps, path) for index, path in enumerate(paths)]

    def prefer_modalities(self, names: Collection[str]) -> None:
        """Gray images of over 8 bits may be either depth or a camera's."""
        self._stream = max(self._candidates, key=lambda stream: stream.kind in names)
        self.streams = {self._stream.name: self._stream}

    def _parse_timestamps(self, names: list[str]) -> list[int | None]:
        """Return the nanoseconds in each name. `12.5` is a decimal, or 12 s and an unpadded 5 ns."""
        as_decimals = [_parse_timestamp(name) for name in names]
        matches = [match for name in names if (match := _SECONDS_AND_FRACTION.fullmatch(name))]
        fractions = [match["fraction"] for match in matches]
        width = max(map(len, fractions), default=0)
        # After a separator other than a dot, fewer than 9 digits are more often a frame number.
        if len(matches) < len(names) or width not in (
            _FRACTION_UNITS if matches[0]["separator"] == "." else (9,)
        ):
            return as_decimals
        if min(map(len, fractions)) == width or any(re.match("0.", fraction) for fraction in fractions):
            return as_decimals
        as_padded = [
            _parse_timestamp(f"{m['prefix']}.{m['fraction']:0>{width}}{m['suffix']}") for m in matches
        ]
        # Decimals of varying length have no trailing zeros.
        may_be_decimals = not any(re.search(".0$", fraction) for fraction in fractions)
        if None in as_padded or (
            may_be_decimals and _compute_jitter(as_decimals) <= _compute_jitter(as_padded)
        ):
            return as_decimals
        self.warn(
            f"The last digits of the file names were read as {_FRACTION_UNITS[width]} without leading zeros."
        )
        return as_padded

    def _read(self, streams: set[str], pixels: bool) -> Iterator[Batch]:
        return group_frames(self._iter_frames(pixels and bool(streams)), include_frames=bool(streams))

    def _iter_frames(self, load_files: bool) -> Iterator[Frame]:
        for index, (time, path) in enumerate(self._files):
            self.progress = index / len(self._files)
            name = self._stream.name
            yield self._load_frame(time, path) if load_files else Frame.from_error(name, time, item=path.name)

    def _load_frame(self, time: float, path: Path) -> Frame:
        try:
            data = path.read_bytes()
        except OSError as error:
            return Frame.from_error(self._stream.name, time, str(error.strerror), path.name)
        if self._stream is _DEPTH_STREAM:
            return create_depth_frame(self._stream.name, time, CompressedImage(data, "", 0, 0), path.name)
        return create_image_frame(self._stream.name, time, data, path.name)


def _compute_jitter(timestamps: list[int | None]) -> float:
    """Return the total variation of the frame intervals; infinity if a timestamp is missing or repeated."""
    distinct = sorted({timestamp for timestamp in timestamps if timestamp is not None})
    if len(distinct) < len(timestamps):
        return math.inf
    intervals = [later - earlier for earlier, later in pairwise(distinct)]
    return sum(abs(later - earlier) for earlier, later in pairwise(intervals))


def _parse_timestamp(name: str) -> int | None:
    """Return the timestamp in the file name `name`, in nanoseconds. A date is interpreted as UTC."""
    if _DECIMAL_SECONDS.fullmatch(name):
        return int(Decimal(name) * 10**9)
    if match := _DATE.search(name):
        with suppress(ValueError):  # the digits are not a valid date
            date = datetime.strptime("".join(match.groups()[:6]), "%Y%m%d%H%M%S").replace(tzinfo=timezone.utc)
            return int(Decimal(f"{int(date.timestamp())}.{match[7] or 0}") * 10**9)
    if match := _UNIX_TIME.search(name):
        value = Decimal(re.sub("[_-]", ".", match[1]))
        if unit := infer_unix_unit(float(value)):
            return int(value * NANOSECONDS_PER_UNIT[unit])
    return None
