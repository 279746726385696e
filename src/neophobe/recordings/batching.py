"""Splits time-ordered data into batches. Items with the same timestamp always stay in one batch."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from neophobe.data import Array, Batch, Frame
from neophobe.support.limits import MAX_BATCH_FRAMES


def split_by_load(times: Array, loads: Array) -> Iterator[slice]:
    """Yield consecutive slices of the sorted `times` whose `loads` sum to at most 1.

    A slice exceeds 1 only if it holds a single timestamp.
    """
    cumulative_loads = np.cumsum(loads)
    start = 0
    while start < len(times):
        max_load = cumulative_loads[start] - loads[start] + 1 + 1e-9
        stop = int(np.searchsorted(cumulative_loads, max_load, side="right"))
        if stop < len(times):
            stop = int(np.searchsorted(times, times[stop], side="left"))
        if stop <= start:
            stop = int(np.searchsorted(times, times[start], side="right"))
        yield slice(start, stop)
        start = stop


def group_frames(frames: Iterable[Frame], include_frames: bool = True) -> Iterator[Batch]:
    """Group time-ordered `frames` into batches. Without `include_frames`, only `Batch.until` is set."""
    pending: list[Frame] = []
    for frame in frames:
        if len(pending) >= MAX_BATCH_FRAMES and frame.time > pending[-1].time:
            yield Batch(pending[-1].time, pending if include_frames else ())
            pending = []
        pending.append(frame)
    if pending:
        yield Batch(pending[-1].time, pending if include_frames else ())


def attach_frames(batches: Iterable[Batch], frames: Iterator[Frame]) -> Iterator[Batch]:
    """Add time-ordered `frames` to `batches` of samples, splitting a batch at MAX_BATCH_FRAMES."""
    frame, until = next(frames, None), -np.inf
    for batch in batches:
        while (start := until) < batch.until:
            pending: list[Frame] = []
            while frame and frame.time <= batch.until:
                if len(pending) >= MAX_BATCH_FRAMES and frame.time > pending[-1].time:
                    break
                pending.append(frame)
                frame = next(frames, None)
            until = pending[-1].time if frame and frame.time <= batch.until else batch.until
            sliced_samples = [
                replace(samples, times=samples.times[mask], values=samples.values[mask])
                for samples in batch.samples
                if (mask := (samples.times > start) & (samples.times <= until)).any()
            ]
            yield Batch(until, pending, sliced_samples)


def merge_small_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Merge consecutive batches up to MAX_BATCH_FRAMES, since worker threads idle at the end of each."""
    merged = Batch(0.0)
    for batch in batches:
        arrivals = {
            stream: np.append(merged.arrivals.get(stream, ()), times)
            for stream, times in batch.arrivals.items()
        }
        frames, samples = [*merged.frames, *batch.frames], [*merged.samples, *batch.samples]
        merged = Batch(batch.until, frames, samples, arrivals)
        if not batch.frames or len(merged.frames) >= MAX_BATCH_FRAMES:
            yield merged
            merged = Batch(0.0)
    if merged.frames:
        yield merged


def attach_arrivals(batch: Batch, streams: Collection[str], arrival_streams: Collection[str]) -> Batch:
    """Return `batch` with only the data of `streams`, and with the arrival times of `arrival_streams`."""
    arrivals = {}
    for stream in arrival_streams:
        frame_times = [frame.time for frame in batch.frames if frame.stream == stream]
        sample_times = (samples.times for samples in batch.samples if samples.stream == stream)
        arrivals[stream] = np.sort(np.concatenate([frame_times, *sample_times]))
    return Batch(
        batch.until,
        [frame for frame in batch.frames if frame.stream in streams],
        [samples for samples in batch.samples if samples.stream in streams],
        arrivals,
    )
