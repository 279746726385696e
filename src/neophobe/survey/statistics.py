"""Computes the rates, gaps and channel statistics of a recording in one pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from neophobe.data import Array, Samples
from neophobe.recordings import Recording, Stream
from neophobe.recordings.clock import MIN_GAP_PERIODS, MIN_GAP_S

_MAX_STORED_GAPS = 1000
_STEP_BINS = np.geomspace(1e-6, 1e6, 12 * 50 + 1)  # seconds; each bin is 5% wider than the previous one


@dataclass
class ChannelSurvey:
    count: int = 0  # samples that are not NaN
    minimum: float = np.inf
    maximum: float = -np.inf
    increase_count: int = 0  # between consecutive samples, as are the next two
    decrease_count: int = 0
    unit_step_count: int = 0  # increases by exactly 1
    is_integer: bool = True
    first: tuple[float, float] = (0.0, 0.0)  # time and value
    last: tuple[float, float] = (0.0, 0.0)

    def add(self, times: Array, values: Array) -> None:
        if (is_missing := np.isnan(values)).any():
            times, values = times[~is_missing], values[~is_missing]
        if not len(values):
            return
        if not self.count:
            self.first = self.last = float(times[0]), float(values[0])
        with np.errstate(over="ignore"):
            steps = np.diff(values, prepend=self.last[1])
        self.count += len(values)
        self.minimum = min(self.minimum, float(values.min()))
        self.maximum = max(self.maximum, float(values.max()))
        self.increase_count += int(np.count_nonzero(steps > 0))
        self.decrease_count += int(np.count_nonzero(steps < 0))
        self.unit_step_count += int(np.count_nonzero(steps == 1))
        self.is_integer = self.is_integer and bool((values == np.floor(values)).all())
        self.last = float(times[-1]), float(values[-1])


@dataclass(frozen=True)
class StreamSurvey:
    stream: Stream
    count: int = 0  # frames, messages or rows; 0 for a skipped stream, which is not read
    rate: float = 0.0  # Hz, between the first and the last message
    longest_gap: float = 0.0  # seconds between consecutive messages
    gap_count: int = 0
    statistics: dict[str, ChannelSurvey] = field(default_factory=dict)  # of the channels that have samples
    gap_intervals: tuple[tuple[float, float], ...] = ()  # the longest gaps, in time order
    source_keys: tuple[str, ...] = ()  # as in `Recording.source_keys`

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(self.statistics)


@dataclass(frozen=True)
class Survey:
    name: str
    duration: float
    streams: dict[str, StreamSurvey]

    def rename_streams(self, rename: Callable[[str], str]) -> Survey:
        """Return a copy with `rename` applied to each stream and channel name."""
        streams = {
            rename(name): replace(
                original,
                stream=replace(original.stream, name=rename(name)),
                statistics={rename(channel): value for channel, value in original.statistics.items()},
            )
            for name, original in self.streams.items()
        }
        return replace(self, streams=streams)


class _StreamAccumulator:
    def __init__(self) -> None:
        self._count = 0
        self._first_time = self._last_time = self._longest_step = 0.0
        self._step_histogram = np.zeros(len(_STEP_BINS) + 1, np.int64)
        self._long_steps = np.empty((0, 2))  # start and end times
        self._channels: dict[str, ChannelSurvey] = defaultdict(ChannelSurvey)

    def add_times(self, times: Array) -> None:
        if not self._count:
            self._first_time = self._last_time = float(times[0])
        steps = np.diff(times, prepend=self._last_time)
        bins = np.searchsorted(_STEP_BINS, steps[steps > 0])
        self._step_histogram += np.bincount(bins, minlength=len(self._step_histogram))
        if (is_long := steps > MIN_GAP_S).any():
            intervals = np.vstack((self._long_steps, np.column_stack((times - steps, times))[is_long]))
            self._long_steps = intervals[np.argsort(intervals[:, 0] - intervals[:, 1])[:_MAX_STORED_GAPS]]
        self._count += len(times)
        self._last_time, self._longest_step = float(times[-1]), max(self._longest_step, float(steps.max()))

    def add_values(self, samples: Samples) -> None:
        for channel, values in zip(samples.channels, np.ascontiguousarray(samples.values.T), strict=True):
            self._channels[channel].add(samples.times, values)

    def to_survey(self, stream: Stream, source_keys: tuple[str, ...]) -> StreamSurvey:
        # The 90th percentile of the steps is the period even if messages arrive in bursts.
        period_bin = np.searchsorted(np.cumsum(self._step_histogram), 0.9 * self._step_histogram.sum())
        min_gap_s = max(MIN_GAP_PERIODS * _STEP_BINS[min(period_bin, len(_STEP_BINS) - 1)], MIN_GAP_S)
        duration = self._last_time - self._first_time
        return StreamSurvey(
            stream,
            self._count,
            rate=(self._count - 1) / duration if duration > 0 else 0.0,
            source_keys=source_keys,
            longest_gap=self._longest_step,
            gap_count=int(self._step_histogram[np.searchsorted(_STEP_BINS, min_gap_s) :].sum()),
            statistics={name: channel for name, channel in self._channels.items() if channel.count},
            gap_intervals=tuple(
                sorted((start, end) for start, end in self._long_steps.tolist() if end - start > min_gap_s)
            ),
        )


def survey(recording: Recording) -> Survey:
    """Measure every stream of `recording`, in constant memory and without decoding frames."""
    accumulators = {name: _StreamAccumulator() for name in recording.streams}
    duration = 0.0
    for batch in recording.scan_batches(accumulators):
        duration = batch.until
        times: dict[str, list[Array]] = defaultdict(list)
        for frame in batch.frames:
            times[frame.stream].append(np.array([frame.time]))
        for samples in batch.samples:
            times[samples.stream].append(samples.times)
            accumulators[samples.stream].add_values(samples)
        for name, parts in times.items():
            accumulators[name].add_times(np.sort(np.concatenate(parts)))
    streams = {
        name: accumulators[name].to_survey(stream, recording.source_keys.get(name, ()))
        for name, stream in recording.streams.items()
    }
    return Survey(recording.name, duration, streams)
