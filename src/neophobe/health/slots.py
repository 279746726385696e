"""Aggregates data into fixed time slots: each source's counts, timestamps and changes.

A source is a frame stream, a signal channel, or a watched stream, of which only timestamps are read.
Arrays over sources hold them in that order.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neophobe.alarms.debounce import TIME_TOLERANCE_S
from neophobe.data import Array, Block, Frame
from neophobe.streams.schema import StreamSchema

MAX_EMPTY_SLOTS = 240  # after this many, empty slots double in length, so that a clock jump is cheap
MAX_REPEATED_EMPTY_SLOTS = 8  # the same, if only one slot with data has followed such a silence


@dataclass(frozen=True)
class SlotTiming:
    slot_s: float = 0.25
    stationary_after_s: float = 1.0  # without motion
    motion_timeout_s: float = 2.0  # without samples for this long, the robot is no longer known to be still
    decode_half_life_s: float = 0.5  # of the moving average that compares undecodable and usable frames


@dataclass(frozen=True)
class Slot:
    end: float
    duration: float
    usable: Array  # (sources,) number of samples, decoded frames or messages
    arrived: Array  # (sources,) the same, including dropped and undecodable frames
    undecodable: Array  # (sources,) number of frames
    changed: Array  # (sources,) bool: some value differs from the previous slot's level
    repeated: Array  # (sources,) bool: every value equals the last one before the slot
    first_time: Array  # (sources,) of a sample or frame; NaN if there is none
    last_time: Array
    longest_step: Array  # (sources,) seconds between consecutive samples or frames within the slot
    level: Array  # (channels,) midpoint of minimum and maximum; NaN without samples
    level_change: Array  # (channels,) since the channel's previous slot with samples; NaN if unknown


class _FrameStamp(NamedTuple):
    time: float
    source: int
    fingerprint: int
    is_skipped: bool


class SlotAggregator:
    def __init__(
        self, schema: StreamSchema, watched_streams: Collection[str], timing: SlotTiming, start: float
    ) -> None:
        frame_stream_count, channel_count = len(schema.frame_streams), len(schema.channels)
        self._slot_s, self._start = timing.slot_s, start
        self._channels = slice(frame_stream_count, frame_stream_count + channel_count)
        self._sources = {name: index for index, name in enumerate(schema.frame_streams)}
        self._sources |= {name: index for index, name in enumerate(watched_streams, self._channels.stop)}
        # Whether every arrival of a source is reported. A black-box clip holds only the scored frames.
        self.is_counted = np.zeros(self._channels.stop + len(watched_streams), bool)
        self.is_counted[self._channels] = True
        self._closed_count = self._consecutive_empty_count = 0
        self._max_empty_count = MAX_EMPTY_SLOTS
        self._rows: list[tuple[Array, Array]] = []  # times and values in the open slot
        self._frames: list[_FrameStamp] = []  # in the open slot
        self._future_rows: tuple[Array, Array] | None = None  # after the open slot
        self._future_frames: deque[_FrameStamp] = deque()
        self._arrivals = np.empty((2, 0))  # sorted times and their source indices, from the open slot on
        self._last_fingerprints: dict[int, int] = {}
        self._last_usable_fingerprints: dict[int, int] = {}
        self._last_level, self._last_value = np.full((2, channel_count), np.nan)

    def feed(
        self, block: Block, undecodable: Sequence[Frame] = (), skipped: Sequence[Frame] = ()
    ) -> Iterator[Slot]:
        """Yield the slots that end by `block.until`.

        Live streams can lead or lag each other: early data is buffered, and late data counts in the open
        slot. `skipped` frames were never decoded, so they affect only `repeated`, `first_time` and
        `last_time`, from which coverage is computed.
        """
        if block.arrivals or undecodable:
            self._add_arrivals(block, undecodable)
        if block.frames or skipped:
            stamps = [
                _FrameStamp(frame.time, self._sources[frame.stream], frame.fingerprint, is_skipped)
                for frames, is_skipped in ((block.frames, False), (skipped, True))
                for frame in frames
            ]
            self._future_frames = deque(sorted([*self._future_frames, *stamps], key=lambda stamp: stamp.time))
        times, values, future_frames, row = block.times, block.values, self._future_frames, 0
        if self._future_rows:
            times, values = map(np.concatenate, zip(self._future_rows, (times, values), strict=True))
        while True:
            slot_end = self._start + (self._closed_count + 1) * self._slot_s - TIME_TOLERANCE_S
            stop = int(times.searchsorted(slot_end))
            if row < stop:
                self._rows.append((times[row:stop], values[row:stop]))
            row = stop
            while future_frames and future_frames[0].time < slot_end:
                self._frames.append(future_frames.popleft())
            if slot_end > block.until:
                break
            arrival_count = int(self._arrivals[0].searchsorted(slot_end))
            has_data, slot_count = bool(self._rows or self._frames or arrival_count), 1
            if not has_data and self._consecutive_empty_count >= self._max_empty_count:
                next_frame_time = future_frames[0].time if future_frames else math.inf
                next_time = min(block.until, *times[row : row + 1], *self._arrivals[0, :1], next_frame_time)
                available_count = 1 + math.floor((next_time - slot_end) / self._slot_s)
                slot_count = min(self._consecutive_empty_count, available_count)
            if has_data:
                is_isolated = self._consecutive_empty_count >= MAX_EMPTY_SLOTS
                self._max_empty_count = MAX_REPEATED_EMPTY_SLOTS if is_isolated else MAX_EMPTY_SLOTS
            self._consecutive_empty_count = 0 if has_data else self._consecutive_empty_count + slot_count
            yield self._close_slot(slot_count, arrival_count)
        self._future_rows = (times[row:], values[row:]) if row < len(times) else None

    def find_received_in_open_slot(self) -> Array:
        """Return (sources,) booleans: whether the open slot has usable data of each source."""
        received = np.zeros_like(self.is_counted)
        received[[int(i) for i in self._arrivals[1] if self._channels.stop <= i < len(received)]] = True
        received[[frame.source for frame in self._frames if not frame.is_skipped]] = True
        if self._rows:
            values = np.concatenate([values for _, values in self._rows])
            received[self._channels] = ~np.isnan(values).all(axis=0)
        return received

    def flush(self) -> Slot:
        """Close the open slot at the end of the data."""
        return self._close_slot(1, self._arrivals.shape[1])

    def _add_arrivals(self, block: Block, undecodable: Sequence[Frame]) -> None:
        """Buffer arrival times. An undecodable frame's source index is offset by the number of sources."""
        offset = len(self.is_counted)
        parts = [self._arrivals]
        parts += [np.array([[frame.time], [offset + self._sources[frame.stream]]]) for frame in undecodable]
        for stream, times in block.arrivals.items():
            if (source := self._sources.get(stream)) is not None:
                self.is_counted[source] = True
                parts.append(np.stack([times, np.full(len(times), source)]))
        arrivals = np.concatenate(parts, axis=1)
        self._arrivals = arrivals[:, arrivals[0].argsort()]

    def _close_slot(self, slot_count: int, arrival_count: int) -> Slot:
        """Summarize the open slot, which spans `slot_count` slots and the first `arrival_count` arrivals."""
        source_count, channels = len(self.is_counted), self._channels
        sources = self._arrivals[1, :arrival_count].astype(int)
        self._arrivals = self._arrivals[:, arrival_count:]
        arrived, undecodable = np.bincount(sources, minlength=2 * source_count).reshape(2, source_count)
        usable = arrived.copy()
        usable[: channels.start] = 0
        changed, repeated = np.zeros((2, source_count), bool)
        first, last = np.full((2, source_count), np.nan)
        longest_step = np.zeros(source_count)
        for time, source, fingerprint, is_skipped in self._frames:
            longest_step[source] = np.fmax(longest_step[source], time - last[source])
            is_repeat = self._last_fingerprints.get(source) == fingerprint
            repeated[source] = is_repeat and (repeated[source] or np.isnan(first[source]))
            first[source], last[source] = np.fmin(first[source], time), np.fmax(last[source], time)
            self._last_fingerprints[source] = fingerprint
            if not is_skipped:
                usable[source] += 1
                changed[source] |= self._last_usable_fingerprints.get(source) != fingerprint
                self._last_usable_fingerprints[source] = fingerprint
        level = level_change = np.full(len(self._last_level), np.nan)
        if self._rows:
            times, values = (
                self._rows[0] if len(self._rows) == 1 else map(np.concatenate, zip(*self._rows, strict=True))
            )
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            level = low / 2 + high / 2
            level_change, received = level - self._last_level, ~np.isnan(level)
            changed[channels] = received & ((low != high) | (level != self._last_level))
            repeated[channels] = (low == high) & (low == self._last_value)
            summary = _summarize_samples(times, values)
            usable[channels], first[channels], last[channels], longest_step[channels], last_value = summary
            arrived[channels] = usable[channels]
            self._last_level = np.where(received, level, self._last_level)
            self._last_value = np.where(received, last_value, self._last_value)
        self._closed_count += slot_count
        self._rows, self._frames = [], []
        end, duration = self._start + self._closed_count * self._slot_s, slot_count * self._slot_s
        counts = usable, arrived, undecodable
        return Slot(end, duration, *counts, changed, repeated, first, last, longest_step, level, level_change)


def _summarize_samples(times: Array, values: Array) -> tuple[Array | int, Array, Array, Array, Array]:
    """Return each channel's sample count, first and last time, longest step and last value, ignoring NaN."""
    is_valid = ~np.isnan(values)
    if is_valid.all():
        return len(times), times[0], times[-1], (times[1:] - times[:-1]).max(initial=0.0), values[-1]
    counts, last_rows = is_valid.sum(axis=0), len(times) - 1 - is_valid[::-1].argmax(axis=0)
    first_times, last_times = np.where(counts > 0, times[[is_valid.argmax(axis=0), last_rows]], np.nan)
    latest_times = np.fmax.accumulate(np.where(is_valid, times[:, None], np.nan))
    longest_steps = np.fmax.reduce(latest_times[1:] - latest_times[:-1], initial=0.0)
    return counts, first_times, last_times, longest_steps, values[last_rows, np.arange(len(last_rows))]
