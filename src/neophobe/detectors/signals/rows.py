"""Time alignment: converts asynchronous samples to rows that have a value for every channel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neophobe.data import Array

WAIT_FRACTION = 0.4  # of the shortest period; from 0.5, two publishers would wait for each other
LATE_FACTOR = 1.5  # an interval of this many times the 98th percentile means that a sample was lost
SINGLE_SAMPLE_PERIOD_S = 1e9  # of a channel that is set only once
MAX_PENDING_SAMPLES = 1024  # bounds the memory of `Resampler` if the source's clock stops
MAX_MAGNITUDE = 1e100  # samples are clipped to this, so that their squares are finite


@dataclass(frozen=True, eq=False)
class Rows:
    times: Array  # (n,) on the source's clock
    values: Array  # (n, channels); NaN before a channel's first sample
    ages: Array  # (n, channels) seconds since each channel's last sample
    variances: Array  # (n, channels) of the samples that a row averages; NaN for fewer than two

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: slice | Array) -> Rows:
        return Rows(*(array[index] for array in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Rows:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True, eq=False)
class Sampling:
    """Selects the timestamps that become rows, and the value of a channel between its samples."""

    cell: float = 0.004  # seconds: the first timestamp in each cell of this grid becomes a row
    phase: float = 0.0617  # cells: moves the grid off round timestamps, where rounding would select the cell
    periods: Array | None = None  # (channels,) the median interval between samples
    wait: float = 0.0  # seconds by which a row is deferred while a channel's sample is due
    momentum: Array | None = None  # (channels,) the fraction of its last slope that extrapolates a channel


SAMPLING = Sampling()


class Hold:
    """Sample and hold for one contiguous segment, with at most one row in each cell of the sampling grid."""

    def __init__(self, channels: int, sampling: Sampling = SAMPLING) -> None:
        self._sampling = sampling
        self._origin, self._last_cell = np.nan, -1.0
        self._last_time = self._burst_start = -np.inf
        # Each channel's last two samples, the older first.
        self._values, self._times = np.full((2, channels), np.nan), np.full((2, channels), -np.inf)

    def __call__(self, times: Array, values: Array) -> Rows:
        """`times` is (n,), and `values` is (n, channels) with NaN where a channel has no sample."""
        if not len(times):
            return Rows(times, values, values, values)
        is_absent, elapsed = np.isnan(values), self._compute_time_in_burst(times)
        all_times = np.concatenate((self._times, times[:, None].repeat(values.shape[1], axis=1)))
        all_values = np.concatenate((self._values, values))
        if not is_absent.any():
            self._times, self._values, selected = all_times[-2:], all_values[-2:], self._decimate(times)
            ages = np.zeros((len(selected), values.shape[1]))
            return Rows(times[selected], values[selected], ages, ages + np.nan)

        # `latest[i]` is the index in `all_values` of each channel's last sample at or before index i.
        is_sample = np.concatenate((np.ones(self._values.shape, bool), ~is_absent))
        latest = np.maximum.accumulate(is_sample * np.arange(len(all_values))[:, None], axis=0)
        columns, periods, wait = np.arange(values.shape[1]), self._sampling.periods, self._sampling.wait
        ages, ready = times[:, None] - all_times[latest[2:], columns], np.arange(len(times))
        if periods is not None:
            is_due = is_absent & (np.abs(ages - periods) < wait)
            ready = np.flatnonzero(~is_due.any(axis=1) | (elapsed >= wait))
        selected = ready[self._decimate(times[ready])]
        last = latest[np.append(selected + 2, -1)]  # the block's end becomes the state
        pairs = np.stack((latest[last - 1, columns], last))
        pair_times, pair_values, ages = all_times[pairs, columns], all_values[pairs, columns], ages[selected]
        self._times, self._values, held = pair_times[:, -1], pair_values[:, -1], pair_values[1, :-1]
        if self._sampling.momentum is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                # Intervals are rounded to whole periods, because timestamps jitter more than sensors do.
                period_counts = np.maximum(np.rint((pair_times[1] - pair_times[0]) / periods), 1)
                slopes = ((pair_values[1] - pair_values[0]) / period_counts)[:-1]
                change = slopes * self._sampling.momentum * np.minimum(ages / periods, 1)
            held = held + np.where(np.isfinite(change), change, 0.0)
        return Rows(times[selected], held, ages, ages + np.nan)

    def _compute_time_in_burst(self, times: Array) -> Array:
        """Return the seconds since the start of each burst: timestamps that are less than `wait` apart."""
        starts_burst = times - np.concatenate(([self._last_time], times[:-1])) >= self._sampling.wait
        burst_starts = np.maximum.accumulate(np.where(starts_burst, times, self._burst_start))
        self._last_time, self._burst_start = times[-1], burst_starts[-1]
        return times - burst_starts

    def _decimate(self, times: Array) -> Array:
        """Return the indices of the `times` that are the first in their cells."""
        if len(times) and np.isnan(self._origin):
            self._origin = times[0]
        cells = np.floor((times - self._origin) / self._sampling.cell + self._sampling.phase)
        cells = np.concatenate(([self._last_cell], cells))
        self._last_cell = cells[-1]
        return (cells[1:] > cells[:-1]).nonzero()[0]


class Resampler:
    """Like `Hold`, but a row has the mean and the variance of all samples since the previous row.

    The mean is an anti-aliasing filter that retains impulses, and the variance is the energy that it removes.
    """

    def __init__(self, sampling: Sampling, is_averaged: Array) -> None:
        """`is_averaged` is (channels,). The other channels keep their last sample instead of the mean."""
        self._hold, self._is_averaged = Hold(len(is_averaged), sampling), is_averaged
        self._times, self._values = np.empty(0), np.empty((0, len(is_averaged)))  # after the last row

    def __call__(self, times: Array, values: Array) -> Rows:
        values = np.minimum(np.maximum(values, -MAX_MAGNITUDE), MAX_MAGNITUDE)
        rows = self._hold(times, values)
        times, values = np.concatenate((self._times, times)), np.concatenate((self._values, values))
        bounds = np.concatenate(([0], times.searchsorted(rows.times, "right")))
        pending = slice(max(bounds[-1], len(times) - MAX_PENDING_SAMPLES), None)
        self._times, self._values = times[pending], values[pending]
        if bounds[-1] == len(rows):  # no row has several samples
            return rows
        deviations = values[: bounds[-1]] - rows.values.repeat(np.diff(bounds), axis=0)
        is_sample = ~np.isnan(deviations)
        deviations[~is_sample] = 0.0
        counts, sums, squares = (
            np.add.reduceat(terms, bounds[:-1], dtype=float)
            for terms in (is_sample, deviations, deviations**2)
        )
        counts[counts < 2] = np.nan
        means = np.where((counts > 0) & self._is_averaged, rows.values + sums / counts, rows.values)
        return Rows(rows.times, means, rows.ages, (squares - sums**2 / counts) / (counts - 1))


@dataclass(frozen=True, eq=False)
class Timing:
    sampling: Sampling
    period_s: float  # the mean interval between rows, and the unit of every span
    max_step_s: float  # a longer interval between rows means that a row was lost
    timeouts_s: Array  # (channels,) an older value means that a sample was lost
    is_oversampled: Array  # (channels,) whether several samples fall into one row
    max_span: float  # periods: the training runs were too short to calibrate a longer moving average

    @classmethod
    def fit(cls, segments: Sequence[Rows]) -> Timing:
        """`segments` were resampled with the default `Sampling`."""
        rows = Rows.concatenate(segments)
        periods, long_intervals, momentum = np.transpose(
            [
                _measure_channel(rows.times - ages, values)
                for ages, values in zip(rows.ages.T, rows.values.T, strict=True)
            ]
        )
        steps = np.concatenate([[SAMPLING.cell], *(np.diff(segment.times) for segment in segments)])
        # The shortest period, or 0 if no channel has two samples.
        min_period_s = periods.min() % SINGLE_SAMPLE_PERIOD_S
        max_step_s = LATE_FACTOR * max(np.quantile(steps, 0.98), min_period_s)
        period_s = max(steps[steps <= max_step_s].mean(), min_period_s)
        wait = WAIT_FRACTION * float(periods.min()) if rows.ages.any() else 0.0
        # A sample is first missed by the row at which it is due, when the age equals the interval.
        timeouts_s = np.maximum(LATE_FACTOR * long_intervals - 0.75 * period_s, 0.75 * period_s)
        is_oversampled = np.mean(~np.isnan(rows.variances), axis=0) > 0.1
        sizes = np.array(list(map(len, segments)))
        max_span = float(max(min(np.median(sizes.repeat(sizes)) / 3, len(rows) / 12), 2))
        sampling = Sampling(periods=periods, wait=wait, momentum=momentum)
        return cls(sampling, float(period_s), float(max_step_s), timeouts_s, is_oversampled, max_span)


def _measure_channel(sample_times: Array, values: Array) -> tuple[float, float, float]:
    """Return the intervals' median and 98th percentile, and the increments' lag-1 autocorrelation."""
    is_read = np.isfinite(sample_times)
    intervals = np.diff(sample_times[is_read])
    increments = np.diff(values[is_read])[intervals > 1e-6]
    if not len(increments):
        return SINGLE_SAMPLE_PERIOD_S, SINGLE_SAMPLE_PERIOD_S, 0.0
    limit = np.quantile(np.abs(increments), 0.9)  # winsorized, so that wraps and spikes do not dominate
    increments = increments.clip(-limit, limit)
    momentum = np.clip(increments[1:] @ increments[:-1] / (increments @ increments or 1.0), 0, 1)
    median, high = np.quantile(intervals[intervals > 1e-6], [0.5, 0.98])
    return median, high, momentum
