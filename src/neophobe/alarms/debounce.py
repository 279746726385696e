"""Converts scores to a binary alarm by median filtering, hysteresis and debouncing."""

from __future__ import annotations

import statistics
from collections import deque

import numpy as np

from neophobe.data import Array
from neophobe.detectors.protocol import Policy

TIME_TOLERANCE_S = 1e-5  # rounding error of float64 Unix timestamps


class RunningMedian:
    """Causal median filter over the last `window_s` seconds, including the current row."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._window: deque[tuple[float, float]] = deque()

    def feed(self, times: Array, scores: Array) -> Array:
        """Return the (n,) filtered scores for (n,) `times` and `scores`."""
        if not self._window_s:
            return scores
        medians = np.empty(len(times))
        for row, (time, score) in enumerate(zip(times.tolist(), scores.tolist(), strict=True)):
            while self._window and time - self._window[0][0] >= self._window_s - TIME_TOLERANCE_S:
                self._window.popleft()
            self._window.append((time, score))
            medians[row] = statistics.median(score for _, score in self._window)
        return medians


class Debouncer:
    """Applies a `Policy`: on after `rise` seconds at 1.0 or more, off after `fall` below `release_level`.

    A score of `spike_level` turns the alarm on immediately. Each row covers the time since the previous one,
    so a single frame of a slow camera can raise the alarm, and so can the first row.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._last_below = -np.inf  # time of the latest score below 1.0
        self._last_unreleased = -np.inf  # time of the latest score of `release_level` or more
        self._alarm = False

    def feed(self, times: Array, scores: Array) -> Array:
        """Return the (n,) boolean alarm states for (n,) `times` and `scores`; n must be positive."""
        policy = self._policy
        above, released = scores >= 1.0, scores < policy.release_level
        if not self._alarm and not above.any():
            self._last_below = times[-1]
            return above
        last_below = np.maximum.accumulate(np.where(above, self._last_below, times))
        last_unreleased = np.maximum.accumulate(np.where(released, self._last_unreleased, times))
        on = above & ((times - last_below >= policy.rise - TIME_TOLERANCE_S) | (scores >= policy.spike_level))
        off = released & (times - last_unreleased >= policy.fall - TIME_TOLERANCE_S)
        last_switch = np.maximum.accumulate(np.where(on | off, np.arange(len(times)), -1))
        alarms = np.where(last_switch < 0, self._alarm, on[last_switch])
        self._last_below, self._last_unreleased = last_below[-1], last_unreleased[-1]
        self._alarm = bool(alarms[-1])
        return alarms
