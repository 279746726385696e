"""Operations on time intervals, and on the batches within them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from neophobe.data import Array, Batch
from neophobe.recordings.clock import MIN_GAP_PERIODS

Interval = tuple[float, float]  # half-open [start, end), in seconds


def clip_intervals(intervals: Iterable[Interval], start: float, end: float) -> list[Interval]:
    """Return the nonempty intersections of `intervals` with [start, end)."""
    return [(max(a, start), min(b, end)) for a, b in intervals if max(a, start) < min(b, end)]


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the union of `intervals`, sorted and disjoint."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def subtract_intervals(intervals: Iterable[Interval], excluded: Iterable[Interval]) -> list[Interval]:
    """Return the parts of `intervals` outside `excluded`, sorted and disjoint."""
    edges = [time for interval in merge_intervals(excluded) for time in interval]
    complement = list(zip([-math.inf, *edges[1::2]], [*edges[::2], math.inf], strict=True))
    return [part for interval in merge_intervals(intervals) for part in clip_intervals(complement, *interval)]


def compute_covered_duration(segments: Sequence[Array]) -> float:
    """Return the seconds that the sample times in `segments` cover, excluding gaps."""
    steps = np.concatenate([np.diff(times) for times in segments])
    period = np.quantile(steps, 0.9, method="lower") if len(steps) else 0.0  # also valid for bursts
    return float(steps[steps <= MIN_GAP_PERIODS * period].sum())


def clip_batches(batches: Iterable[Batch], intervals: Sequence[Interval]) -> Iterator[tuple[float, Batch]]:
    """Yield each part of `batches` in the sorted, disjoint `intervals`, with its interval's start."""
    index = 0
    for batch in batches:
        while index < len(intervals) and intervals[index][0] <= batch.until:
            start, end = intervals[index]
            yield start, _clip_batch(batch, start, end)
            if batch.until < end:
                break
            index += 1
        if index == len(intervals):
            return


def _clip_batch(batch: Batch, start: float, end: float) -> Batch:
    clipped = []
    for samples in batch.samples:
        first, stop = np.searchsorted(samples.times, [start, end])
        if first < stop:
            clipped.append(
                replace(samples, times=samples.times[first:stop], values=samples.values[first:stop])
            )
    frames = [frame for frame in batch.frames if start <= frame.time < end]
    arrivals = {
        name: times[slice(*times.searchsorted([start, end]))] for name, times in batch.arrivals.items()
    }
    return Batch(min(batch.until, end), frames, clipped, arrivals)
