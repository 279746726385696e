"""Handles a simulated clock that is reset during a bag. Sorting by timestamp would interleave the runs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from neophobe.data import Array
from neophobe.recordings.bags.storage import Chunk, MessageBuffer, Storage
from neophobe.recordings.clock import CLOSED_JUMP_NS, UNSET_TIMESTAMP_NS

_REORDER_TOLERANCE_NS = 10**9  # recorders write messages out of order by up to this much
_NEAR_ZERO_NS = 10 * 10**9
_MIN_SEGMENT_MESSAGES = 10  # fewer messages are outliers, not a run


@dataclass
class _Segment:
    """Consecutive messages in write order, with no backward step beyond _REORDER_TOLERANCE_NS."""

    first_chunk: int
    first_row: int
    message_count: int = 0
    time_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # by topic, in nanoseconds

    @property
    def start_ns(self) -> int:
        return min(start for start, _ in self.time_ranges.values())

    @property
    def end_ns(self) -> int:
        return max(end for _, end in self.time_ranges.values())

    def add_messages(self, timestamps: Array, connection_ids: Array, topics: Mapping[int, str]) -> None:
        self.message_count += len(timestamps)
        for connection_id in set(connection_ids.tolist()):
            topic = topics[connection_id]
            values = [*self.time_ranges.get(topic, ()), *timestamps[connection_ids == connection_id].tolist()]
            self.time_ranges[topic] = min(values), max(values)

    def is_reset_after(self, previous: _Segment) -> bool:
        """Return whether this segment repeats the time range of `previous`, or restarts near 0.

        A bag that was written topic by topic or part by part also steps back, but no topic repeats a time.
        """
        common_topics = self.time_ranges.keys() & previous.time_ranges.keys()
        repeat_count = sum(
            self.time_ranges[topic][0] < previous.time_ranges[topic][1] for topic in common_topics
        )
        overlaps = (
            self.start_ns < (previous.start_ns + previous.end_ns) // 2 and self.end_ns > previous.start_ns
        )
        return 2 * repeat_count > len(common_topics) and (overlaps or self.start_ns < _NEAR_ZERO_NS)


def remove_clock_resets(storages: Sequence[Storage]) -> list[int]:
    """Shift the timestamps in `storages` so that each run follows the previous one.

    Return the shifted timestamp of each reset, in nanoseconds.
    """
    chunks = [
        (storage, chunk) for storage in storages for chunk in storage.chunks if chunk.start_ns is not None
    ]
    segments: list[_Segment] = []
    for segment in _split_segments(chunks):
        if segment.message_count < _MIN_SEGMENT_MESSAGES or (
            segments and not segment.is_reset_after(segments[-1])
        ):
            return []
        segments.append(segment)
    steps = [previous.end_ns + CLOSED_JUMP_NS - segment.start_ns for previous, segment in pairwise(segments)]
    resets = list(zip(segments[1:], np.cumsum(steps).tolist(), strict=True))
    for chunk_index, (_, chunk) in enumerate(chunks):
        shifts = [
            (segment.first_row if segment.first_chunk == chunk_index else 0, segment.start_ns, shift_ns)
            for segment, shift_ns in resets
            if segment.first_chunk <= chunk_index
        ]
        if shifts:
            chunk.load = partial(_load_shifted, replace(chunk), shifts)
            chunk.index_messages()
    return [segment.start_ns + shift_ns for segment, shift_ns in resets]


def _split_segments(chunks: Sequence[tuple[Storage, Chunk]]) -> Iterator[_Segment]:
    """Yield the segments between backward steps, or nothing if there is no such step.

    A step makes two chunks overlap unless it is in the first chunk, so an ordinary bag loads only that one.
    """
    has_overlap = any(
        (chunk.start_ns or 0) < previous.end_ns - _REORDER_TOLERANCE_NS
        for (_, previous), (_, chunk) in pairwise(chunks)
    )
    if not chunks or not (has_overlap or _has_backward_step(chunks[0][1])):
        return
    segment, previous_ns = _Segment(0, 0), 0
    for chunk_index, (storage, chunk) in enumerate(chunks):
        messages = chunk.load(())
        timestamps, connection_ids = messages.timestamps, messages.connection_ids
        topics = {
            connection_id: connection.topic for connection_id, connection in storage.connections.items()
        }
        is_set = chunk.contains(timestamps) & (timestamps > UNSET_TIMESTAMP_NS)
        rows = np.flatnonzero(is_set & np.isin(connection_ids, list(topics)))
        steps = np.flatnonzero(np.diff(timestamps[rows], prepend=previous_ns) < -_REORDER_TOLERANCE_NS)
        for index, segment_rows in enumerate(np.split(rows, steps)):
            if index:
                yield segment
                earlier_rows = rows[rows < segment_rows[0]]  # unset timestamps after these start the new run
                segment = _Segment(chunk_index, int(earlier_rows[-1]) + 1 if len(earlier_rows) else 0)
            segment.add_messages(timestamps[segment_rows], connection_ids[segment_rows], topics)
        previous_ns = int(timestamps[rows[-1]]) if len(rows) else previous_ns
    if segment.message_count >= _MIN_SEGMENT_MESSAGES:
        yield segment


def _has_backward_step(chunk: Chunk) -> bool:
    timestamps = chunk.load(()).timestamps
    return bool((np.diff(timestamps[timestamps > UNSET_TIMESTAMP_NS]) < -_REORDER_TOLERANCE_NS).any())


def _load_shifted(
    chunk: Chunk, shifts: Sequence[tuple[int, int, int]], required_ids: Collection[int]
) -> MessageBuffer:
    """Load `chunk` and apply `shifts` of (first row, segment start, offset). Corrupt timestamps become -1."""
    messages = chunk.load(required_ids)
    timestamps = messages.timestamps.copy()
    for first_row, start_ns, shift_ns in shifts:
        timestamps[first_row:] = np.maximum(messages.timestamps[first_row:], start_ns) + shift_ns
    return replace(messages, timestamps=np.where(chunk.contains(messages.timestamps), timestamps, -1))
