"""Reads PX4 flight logs. pyulog loads a whole file into memory, so the file size is limited."""

from __future__ import annotations

import io
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyulog import ULog

from neophobe.data import Array, Batch, Samples
from neophobe.errors import NeophobeError
from neophobe.recordings.clock import find_common_interval, infer_unix_unit
from neophobe.recordings.reader import DataLossWarning, Reader, Stream
from neophobe.recordings.truncation import find_valid_size
from neophobe.support.formatting import format_list
from neophobe.support.limits import MAX_CHANNELS, MAX_ULOG_BYTES, compute_batch_row_count

_POSE_TOPIC = re.compile(r"vehicle_(local_position|global_position|odometry|gps_position)|sensor_gps")
_HEADER_BYTES = 16
_MAX_DURATION_US = 7 * 86_400 * 10**6  # a later timestamp is corrupt


@dataclass(frozen=True)
class _Topic:
    timestamps: Array  # microseconds since boot, sorted
    row_indices: Array  # the index of each timestamp in `columns`
    columns: dict[str, Array]
    dropped_count: int  # messages outside the requested interval


class _LoopSafeMap(mmap.mmap):
    """Breaks pyulog's infinite loop: after a corrupt length that passes the end, it seeks back too far."""

    _offsets_from_end: tuple[int, ...] = ()

    def seek(self, offset: int, whence: Any = 0) -> int:  # type: ignore[override]
        if whence == os.SEEK_CUR and self.tell() == len(self):
            if offset in self._offsets_from_end:
                return len(self)
            self._offsets_from_end += (offset,)
        super().seek(offset, whence)
        return self.tell()


class ULogReader(Reader):
    """Parses the file again on each pass, so that open readers hold no data in memory."""

    def _open(self) -> None:
        size = self.path.stat().st_size
        if size > MAX_ULOG_BYTES:
            raise NeophobeError(f"it is past the limit of {MAX_ULOG_BYTES >> 20:,} MiB for a flight log.")
        is_complete = self._is_last_message_complete()
        self._size = find_valid_size(self.path, size, is_complete)
        log = self._parse(None)
        # Each topic starts with its latest value, which may be stale or from an earlier boot.
        updated_topics = [topic for topic in log.data_list if len(topic.data.get("timestamp", ())) > 1]
        end_us = max((int(topic.data["timestamp"][-1]) for topic in updated_topics), default=0)
        start_us = min(log.start_timestamp, 2**62)
        topics = _extract_topics(log, start_us, min(end_us, start_us + _MAX_DURATION_US))
        if not any(len(topic.timestamps) for topic in topics.values()):
            raise NeophobeError("it holds no messages.")
        first_ns, last_ns = find_common_interval(
            [(topic.timestamps - start_us) * 1000 for topic in topics.values()]
        )
        topics = _extract_topics(log, start_us + first_ns // 1000, start_us + last_ns // 1000)
        self.streams = {name: _describe_topic(name, topic) for name, topic in topics.items()}
        if unsynchronized := [name for name, topic in topics.items() if topic.dropped_count > 1]:
            self.warn(f"Messages of {format_list(unsynchronized)} were skipped: they are on another clock.")
        topics = {name: topic for name, topic in topics.items() if len(topic.timestamps)}
        self._start_us = min(int(topic.timestamps[0]) for topic in topics.values())
        self._end_us = max(int(topic.timestamps[-1]) for topic in topics.values())
        self.origin = self._find_origin(topics)
        if log.file_corruption:
            self.warn(DataLossWarning("The log is corrupt, and some messages are lost."))
        elif self._size < size or not is_complete:
            duration_s = (self._end_us - self._start_us) / 1e6
            self.warn(DataLossWarning(f"The log is truncated. Its intact data ends at {duration_s:.1f} s."))
        if dropout_ms := sum(dropout.duration for dropout in log.dropouts):
            self.warn(f"The logger dropped a total of {dropout_ms / 1000:.2f} s of data.")

    def _parse(self, topic_names: list[str] | None) -> ULog:
        try:
            with (
                self.path.open("rb") as file,
                _LoopSafeMap(file.fileno(), self._size, access=mmap.ACCESS_READ) as data,
                redirect_stdout(io.StringIO()),  # pyulog prints diagnostics
            ):
                return ULog(data, topic_names)
        except OSError:
            raise
        except Exception as error:  # pyulog raises arbitrary exceptions on corrupt input
            raise NeophobeError("it is not a PX4 flight log, or its definitions are corrupt.") from error

    def _is_last_message_complete(self) -> bool:
        """ULog has no footer, and pyulog does not report a truncated last message."""
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            offset, size = _HEADER_BYTES, len(data)
            while offset + 3 <= size and data[offset + 2]:
                offset += 3 + data[offset] + (data[offset + 1] << 8)  # uint16 length, uint8 type, payload
        return offset == size

    def _find_origin(self, topics: dict[str, _Topic]) -> float | None:
        """Return the Unix time of time 0, from the last UTC time that a GPS receiver reported."""
        for name, topic in topics.items():
            if (utc_us := topic.columns.get(f"{name}/time_utc_usec")) is not None:
                origin_us = float(utc_us[topic.row_indices[-1]]) - (
                    int(topic.timestamps[-1]) - self._start_us
                )
                if infer_unix_unit(origin_us) == "us":
                    return origin_us / 1e6
        return None

    def _read(self, streams: set[str], pixels: bool) -> Iterator[Batch]:
        log = self._parse([name.partition(".")[0] for name in streams])
        topics = _extract_topics(log, self._start_us, self._end_us)
        positions = {name: 0 for name in topics if name in streams}
        until_us = self._start_us - 1
        while until_us < self._end_us:
            # A batch ends when any topic reaches its maximum row count.
            until_us = min(
                (
                    int(topics[name].timestamps[index])
                    for name, position in positions.items()
                    if (index := position + compute_batch_row_count(len(topics[name].columns)) - 1)
                    < len(topics[name].timestamps)
                ),
                default=self._end_us,
            )
            samples = []
            for name, start in positions.items():
                positions[name] = stop = int(np.searchsorted(topics[name].timestamps, until_us, side="right"))
                if stop > start:
                    samples.append(self._build_samples(name, topics[name], slice(start, stop)))
            self.progress = (until_us - self._start_us) / max(self._end_us - self._start_us, 1)
            yield Batch((until_us - self._start_us) / 1e6, samples=samples)

    def _build_samples(self, name: str, topic: _Topic, rows: slice) -> Samples:
        indices = topic.row_indices[rows]
        with np.errstate(invalid="ignore"):  # casting a signaling NaN
            values = np.column_stack(
                [column[indices].astype(np.float64) for column in topic.columns.values()]
            )
        values[np.isinf(values)] = np.nan
        return Samples(name, tuple(topic.columns), (topic.timestamps[rows] - self._start_us) / 1e6, values)


def _extract_topics(log: ULog, start_us: int, end_us: int) -> dict[str, _Topic]:
    """Return each topic's messages from `start_us` to `end_us`. A second instance is named `name.1`."""
    topics = {}
    for topic in log.data_list:
        name = f"{topic.name}.{topic.multi_id}" if topic.multi_id else topic.name
        timestamps = topic.data.get("timestamp", np.empty(0)).astype(np.int64)
        indices = np.flatnonzero((timestamps >= start_us) & (timestamps <= end_us))
        indices = indices[np.argsort(timestamps[indices], kind="stable")]
        columns = {
            f"{name}/{re.sub(r'[][.]+', '/', field.field_name).rstrip('/')}": topic.data[field.field_name]
            for field in topic.field_data
            if field.type_str != "char" and not re.search("^timestamp$|_padding", field.field_name)
        }
        topics[name] = _Topic(timestamps[indices], indices, columns, len(timestamps) - len(indices))
    return topics


def _describe_topic(name: str, topic: _Topic) -> Stream:
    if not topic.columns:
        return Stream(name, "skipped", "ULog", "no numeric fields")
    if topic.dropped_count > 1 and not len(topic.timestamps):
        return Stream(name, "skipped", "ULog", "its timestamps are on another clock")
    if len(topic.columns) > MAX_CHANNELS:
        return Stream(name, "skipped", "ULog", f"past the limit of {MAX_CHANNELS:,} channels")
    return Stream(name, "signals", "ULog", pose=bool(_POSE_TOPIC.fullmatch(name)))
