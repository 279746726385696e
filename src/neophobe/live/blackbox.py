"""The black box: saves the data around each event as an MCAP clip, with the model's stream names."""

from __future__ import annotations

import math
import os
import re
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, count
from pathlib import Path

import numpy as np
from mcap.writer import Writer

from neophobe.data import Array, Block
from neophobe.engine.monitor import Verdict
from neophobe.live.context import LiveEvent
from neophobe.live.watcher import Watcher
from neophobe.modalities import Fields, get_modality
from neophobe.recordings.ros import get_standard_definition, serialize_message
from neophobe.streams.feed import EVENTS_TOPIC
from neophobe.streams.schema import TABLE_STREAM, StreamSchema
from neophobe.support import outputs

EVENT_TYPE, SAMPLES_TYPE = "std_msgs/msg/String", "neophobe/msg/Readings"
SAMPLES_DEFINITION = "string[] names\nfloat64[] values\n"
CHUNK_BYTES = 1 << 16  # about the maximum that a crash loses
CLIP_NAME = re.compile(r"\d{8}T\d{6}Z-[a-z]+(-\d+)?\.mcap")  # only such files are ever deleted

COMPONENT_NAME = "black box"
MAX_EVENT_DURATION_S = 60.0  # of a longer event, only this much of the start, and the end, are saved
MAX_EVENT_LAG_S = 2.0  # an event may be published this long after later data
MAX_PENDING_BYTES = 256 << 20
POLL_INTERVAL_S = 0.05


@dataclass(frozen=True)
class EncodedBlock:
    """A `Block` with compressed frames, which is small enough to buffer for `--before` seconds."""

    end_time: float
    frames: list[tuple[str, float, str, Fields]]  # stream, time, message type and message fields
    times: Array  # as in `Block`
    values: Array

    @classmethod
    def from_block(cls, block: Block, schema: StreamSchema) -> EncodedBlock:
        frames = [
            (
                frame.stream,
                frame.time,
                *get_modality(schema.frame_streams[frame.stream]).encode_message(frame.payload),
            )
            for frame in block.frames
        ]
        end_time = max([*(frame.time for frame in block.frames), *block.times[-1:].tolist()])
        return cls(end_time, frames, block.times, block.values)


class ClipWriter:
    """Writes one MCAP file. Any method may raise OSError, and what was written by then stays readable."""

    def __init__(self, path: Path, schema: StreamSchema, origin: float) -> None:
        """`origin` is the Unix or ROS time of watch time 0."""
        self.path, self._schema, self._origin_ns = path, schema, round(origin * 1e9)
        self._file = path.open("xb")
        self._writer = Writer(self._file, chunk_size=CHUNK_BYTES)
        self._writer.start(profile="ros2", library="neophobe")
        self._channel_ids: dict[str, int] = {}  # by topic
        self._prefixes = {stream: _encode_prefix(stream, names) for stream, names in schema.signals.items()}

    @property
    def size(self) -> int:
        return self._file.tell()

    def write(self, block: EncodedBlock) -> None:
        for stream, frame_time, type_name, fields in block.frames:
            message = serialize_message(type_name, fields, self._to_stamp_ns(frame_time))
            self._add_message(stream, type_name, frame_time, message)
        stop = 0
        for stream, channels in self._schema.signals.items() if len(block.times) else ():
            start, stop = stop, stop + len(channels)
            values = block.values[:, start:stop]
            has_sample = ~np.isnan(values).all(axis=1)
            topic = "/" if stream == TABLE_STREAM else stream  # "/" adds no prefix to a table's channel names
            for row_time, row in zip(
                block.times[has_sample].tolist(), values[has_sample].astype("<f8"), strict=True
            ):
                self._add_message(topic, SAMPLES_TYPE, row_time, self._prefixes[stream] + row.tobytes())
        self._file.flush()  # Python 3.14's 128 KiB buffer would hold back finished chunks and write errors

    def write_event(self, event_time: float, line: str) -> None:
        self._add_message(
            EVENTS_TOPIC, EVENT_TYPE, event_time, serialize_message(EVENT_TYPE, {"data": line}, 0)
        )

    def close(self) -> None:
        with self._file:
            self._writer.finish()
            self._file.flush()
            os.fsync(self._file.fileno())

    def _to_stamp_ns(self, watch_time: float) -> int:
        return max(self._origin_ns + round(watch_time * 1e9), 0)

    def _add_message(self, topic: str, type_name: str, watch_time: float, message: bytes) -> None:
        if topic not in self._channel_ids:
            definition = (
                SAMPLES_DEFINITION if type_name == SAMPLES_TYPE else get_standard_definition(type_name)
            )
            schema_id = self._writer.register_schema(type_name, "ros2msg", definition.encode())
            self._channel_ids[topic] = self._writer.register_channel(topic, "cdr", schema_id)
        stamp_ns = self._to_stamp_ns(watch_time)
        self._writer.add_message(self._channel_ids[topic], stamp_ns, message, stamp_ns)


def _encode_prefix(stream: str, channels: tuple[str, ...]) -> bytes:
    """Return the CDR bytes that precede the values in every `SAMPLES_TYPE` message of `stream`."""
    topic_prefix = "" if stream == TABLE_STREAM else f"{stream.rstrip('/')}/"
    body = struct.pack("<I", len(channels))
    for channel in channels:
        name = channel.removeprefix(topic_prefix).encode() + b"\0"
        body += struct.pack("<I", len(name)) + name + bytes(-len(name) % 4)
    body += struct.pack("<I", len(channels))
    return b"\0\1\0\0" + body + bytes(-len(body) % 8)


@dataclass(frozen=True)
class BlackBoxOptions:
    directory: Path
    before_s: float = 5.0
    after_s: float = 5.0
    max_bytes: float = 1e9


class BlackBox:
    """A component of a `Watcher`. It writes on a separate thread, so a slow disk does not delay scoring."""

    def __init__(self, watcher: Watcher, options: BlackBoxOptions) -> None:
        outputs.STATE.require_writable(options.directory / "recording.mcap")
        options.directory.mkdir(parents=True, exist_ok=True)
        self._watcher, self._options = watcher, options
        self._queue: deque[Block | LiveEvent] = deque()
        self._enqueued_bytes = self._dequeued_bytes = 0  # two counters, so that each has one writer
        self._history: deque[EncodedBlock] = deque()  # the last `before_s` seconds
        self._unsaved_blocks: list[EncodedBlock] = []  # after the open clip, which a late event may extend
        self._deadlines: dict[tuple[str, str], float] = {}  # the end of saving, by detector and stream
        self._unsaved_events: deque[LiveEvent] = deque(maxlen=100)
        self._last_detector = ""
        self._clip: ClipWriter | None = None
        self._old_clips: list[tuple[Path, int]] = []  # newest first, with the cumulative size
        self._close_event = threading.Event()
        watcher.component_errors[COMPONENT_NAME] = ""
        watcher.observers.append(self._enqueue_block)
        watcher.bus.listeners.append(self._queue.append)

    def __enter__(self) -> None:
        self._thread = self._watcher.context.workers.spawn(self._run_writer_loop)

    def __exit__(self, *exception_info: object) -> None:
        self._close_event.set()
        self._thread.join()

    def _enqueue_block(self, verdict: Verdict) -> None:
        block = verdict.block
        if block is None or not (block.frames or len(block.times)):
            return
        if self._enqueued_bytes - self._dequeued_bytes > MAX_PENDING_BYTES:
            self._watcher.bus.warn_once("The disk is too slow for the black box, so its clips have gaps.")
            return
        block_channels, clip_channels = (
            self._watcher.monitor.model.schema.channels,
            self._watcher.schema.channels,
        )
        if block_channels != clip_channels:  # a reloaded model has another order
            columns = {channel: column for column, channel in enumerate(block_channels)}
            block = replace(block, values=block.values[:, [columns[channel] for channel in clip_channels]])
        self._enqueued_bytes += _estimate_bytes(block)
        self._queue.append(block)

    def _run_writer_loop(self) -> None:
        is_closing = False
        while not is_closing:
            is_closing = self._close_event.wait(POLL_INTERVAL_S)
            now = self._watcher.clock.get_time()
            while self._queue:
                item = self._queue.popleft()
                self._handle_event(item) if isinstance(item, LiveEvent) else self._handle_block(item)
            self._close_if_expired(math.inf if is_closing else now - MAX_EVENT_LAG_S)

    def _handle_event(self, event: LiveEvent) -> None:
        event_time = event.transition_time
        start_time = event_time - self._options.before_s
        self._close_if_expired(start_time)
        if not self._deadlines:
            self._unsaved_blocks = [block for block in self._history if block.end_time >= start_time]
        duration_s = MAX_EVENT_DURATION_S if event.end is None else self._options.after_s
        self._deadlines[event.detector, event.stream] = event_time + duration_s
        self._last_detector = re.sub("[^a-z]", "", event.detector.lower()) or "event"  # to match CLIP_NAME
        self._unsaved_events.append(event)
        self._save_blocks(self._unsaved_blocks)
        self._unsaved_blocks = []

    def _handle_block(self, block: Block) -> None:
        encoded = EncodedBlock.from_block(block, self._watcher.schema)
        self._dequeued_bytes += _estimate_bytes(block)
        if encoded.end_time <= max(self._deadlines.values(), default=-math.inf):
            self._save_blocks([encoded])
        elif self._deadlines:
            self._unsaved_blocks.append(encoded)
        self._history.append(encoded)
        while self._history[0].end_time < encoded.end_time - self._options.before_s - MAX_EVENT_LAG_S:
            self._history.popleft()

    def _close_if_expired(self, watch_time: float) -> None:
        if self._deadlines and max(self._deadlines.values()) < watch_time:
            self._deadlines.clear()
            self._unsaved_events.clear()
            self._close_clip()

    def _save_blocks(self, blocks: list[EncodedBlock]) -> None:
        try:
            for block in blocks:
                self._clip = self._clip or self._open_clip()
                self._clip.write(block)
                self._limit_disk_usage(self._clip)
                time.sleep(0)  # yields the GIL to the scoring threads
            while self._clip and self._unsaved_events:
                event = self._unsaved_events.popleft()
                self._clip.write_event(event.transition_time, event.to_line())
        except OSError as error:
            self._deadlines.clear()  # the next event retries
            self._unsaved_events.clear()  # or they would precede the next clip's data
            self._close_clip(error)

    def _open_clip(self) -> ClipWriter:
        directory = self._options.directory
        directory.mkdir(parents=True, exist_ok=True)
        stats = {path: path.stat() for path in directory.iterdir() if CLIP_NAME.fullmatch(path.name)}
        paths = sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True)
        self._old_clips = list(zip(paths, accumulate(stats[path].st_size for path in paths), strict=True))
        stem = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{self._last_detector}"
        candidates = (directory / f"{stem}{f'-{number}' if number > 1 else ''}.mcap" for number in count(1))
        path = next(path for path in candidates if not path.exists())
        return ClipWriter(path, self._watcher.schema, self._watcher.clock.get_origin() or 0.0)

    def _limit_disk_usage(self, clip: ClipWriter) -> None:
        """Delete the oldest clips until all fit `max_bytes`, and close `clip` if it takes half of that."""
        budget_bytes = 0.95 * self._options.max_bytes - CHUNK_BYTES  # the margin covers unwritten data
        while self._old_clips and self._old_clips[-1][1] + clip.size > budget_bytes:
            self._old_clips.pop()[0].unlink(missing_ok=True)
        if clip.size > budget_bytes / 2:
            self._close_clip()

    def _close_clip(self, error: OSError | None = None) -> None:
        clip, self._clip = self._clip, None
        try:
            if clip:
                clip.close()
        except OSError as close_error:
            error = error or close_error
        if error:
            message = f"The black box cannot write to {self._options.directory}: {error.strerror}."
            self._watcher.component_errors[COMPONENT_NAME] = message
            self._watcher.bus.log(f"{message} The watch continues.", is_warning=True)
            with suppress(OSError):
                if clip and not clip.path.stat().st_size:
                    clip.path.unlink()
        elif clip:
            self._watcher.component_errors[COMPONENT_NAME] = ""
            self._watcher.bus.log(f"Saved {clip.path}.")


def _estimate_bytes(block: Block) -> int:
    frame_bytes: int = sum(frame.payload.nbytes for frame in block.frames)
    return frame_bytes + block.values.nbytes + 1024
