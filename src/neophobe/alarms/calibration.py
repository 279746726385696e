"""Computes thresholds from held-out normal scores and a false-alarm budget."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from neophobe.alarms.debounce import Debouncer, RunningMedian
from neophobe.data import Array
from neophobe.detectors.protocol import Learned, Policy, Trace
from neophobe.errors import NeophobeError
from neophobe.streams.intervals import compute_covered_duration

LEVEL_COUNT = 48  # candidate thresholds at which held-out events are counted
MIN_RECURRING_FRACTION, MIN_RECURRING_RUNS = 0.75, 3  # of the recordings, for an event to count as recurring
HOURS_PER_UNIT = {"s": 1 / 3600, "min": 1 / 60, "h": 1.0, "d": 24.0, "day": 24.0, "week": 168.0}


def parse_false_alarm_rate(rate: str | float) -> float:
    """Convert a rate such as "1/h", "2/day" or "1/8h" to alarms per hour, the unit of a bare number."""
    number, units = r"\d*\.?\d+(?:e-?\d\d?)?", "|".join(HOURS_PER_UNIT)
    match = re.fullmatch(rf"({number})(?:/({number})?({units}))?", str(rate).replace(" ", ""))
    if not match or not float(match[1]) or not float(match[2] or 1):
        raise NeophobeError(f"--false-alarms must be a positive rate (1/h, 2/day, 1/8h), not '{rate}'.")
    return float(match[1]) / float(match[2] or 1) / HOURS_PER_UNIT[match[3] or "h"]


def parse_false_reject_rate(budget: str | float) -> float | None:
    """Return the fraction of good episodes that a budget such as "2%" allows, or None if it is a rate."""
    if not (text := str(budget).strip()).endswith("%"):
        return None
    if not re.fullmatch(r"\d*\.?\d+ ?%", text) or not 0 < float(text[:-1]) < 100:
        raise NeophobeError(f"A budget for episodes must be above 0% and under 100%, not '{budget}'.")
    return float(text[:-1]) / 100


def compute_poisson_upper_bound(event_count: float) -> float:
    """Return the one-sided 95% upper bound of a Poisson mean (Wilson-Hilferty approximation)."""
    shape = event_count + 1
    return shape * (1 - 1 / (9 * shape) + 1.645 / (3 * math.sqrt(shape))) ** 3


@dataclass(frozen=True)
class Calibration:
    """Statistics of a detector's held-out raw scores, from which any budget's threshold follows.

    A "step" is `q99 - q90`, the unit in which the threshold is extrapolated along the tail.
    """

    hours: float  # of held-out data
    q90: float
    q99: float
    margin: float  # steps above q99 at a budget of one per hour
    levels: Array  # (LEVEL_COUNT,) increasing candidate thresholds; the last exceeds every held-out score
    event_counts: Array  # (LEVEL_COUNT,) maximum number of held-out events at that level or a higher one
    outlier_event_counts: Array  # (LEVEL_COUNT,) the same in excluded outliers; used only for the bound
    recurring_level: float  # the highest level at which events recur across recordings
    spike_counts: Array  # as `event_counts`, with no rise time; nonzero only in models of format 2
    fixed_threshold: float | None = None  # set by the method; overrides the budget
    min_step_fraction: float = 0.02  # of q99
    min_strict_step_fraction: float = 0.0  # of q99, for steps above q99: a thin tail gives too little margin
    steps_per_decade: float = 0.5  # for each tenfold reduction of the budget
    min_hours_for_bound: float = 1.0  # with less data, a single event would determine the threshold
    max_validation_events: float = 5.0  # held-out events allowed in less data than that, at any budget
    spike_budget_fraction: float = 0.5
    spike_margin: float = 1.2  # factor on the held-out maximum, if the budget allows no held-out spike

    @classmethod
    def from_learned(cls, learned: Learned) -> Calibration:
        policy = learned.detector.policy
        traces, outliers = (
            [segment for trace in learned.held_out for segment in trace.split_segments(outliers=is_outlier)]
            for is_outlier in (False, True)
        )
        scores = np.concatenate([trace.scores for trace in traces])
        median, q90, q99 = np.maximum(np.quantile(scores, [0.5, 0.9, 0.99]), 1e-9).tolist()
        scale = max(learned.min_normal_score / q99, 1.0)
        levels = np.geomspace(median, max(float(scores.max()), median) * 1.001, LEVEL_COUNT)
        return cls(
            hours=compute_covered_duration([trace.times for trace in traces]) / 3600,
            q90=scale * q90,
            q99=scale * q99,
            margin=policy.margin,
            levels=levels,
            event_counts=_count_events(traces, levels, policy),
            outlier_event_counts=_count_events(outliers, levels, policy),
            recurring_level=_find_recurring_level(traces, levels, policy),
            spike_counts=np.zeros(LEVEL_COUNT, np.int64),
            fixed_threshold=learned.threshold,
            min_strict_step_fraction=learned.min_step_fraction,
            max_validation_events=learned.max_validation_events,
        )

    def compute_threshold(self, budget: float) -> float:
        """Return the raw threshold for `budget` false alarms per hour; it never increases with `budget`."""
        if self.fixed_threshold is not None:
            return self.fixed_threshold
        steps = max(self.margin - self.steps_per_decade * math.log10(budget), -1.0)
        min_fraction = max(self.min_step_fraction, self.min_strict_step_fraction if steps > 0 else 0.0)
        extrapolated = self.q99 + steps * max(self.q99 - self.q90, min_fraction * self.q99)
        # Events that recur across recordings are normal operation, so the bound applies to short data too.
        if self.hours < self.min_hours_for_bound and extrapolated > self.recurring_level:
            budgeted_count = (1 - self.spike_budget_fraction) * budget * self.hours
            fits = [count <= max(self.max_validation_events, budgeted_count) for count in self.event_counts]
        else:
            fits = [
                not count or compute_poisson_upper_bound(count) <= budget * self.hours
                for count in self.event_counts
            ]
        return extrapolated if all(fits) else max(extrapolated, float(self.levels[fits.index(True)]))

    def compute_spike_threshold(self, budget: float) -> float:
        """Return the raw score above which single rows use at most `spike_budget_fraction` of `budget`."""
        allowed_count = self._count_allowed_spikes(budget)
        level = float(self.levels[np.argmax(self.spike_counts <= allowed_count)])
        return level if allowed_count else level * self.spike_margin

    def count_events(self, threshold: float) -> int:
        """Return the number of held-out events at `threshold`, including outliers, which may be normal."""
        level_index = max(int((self.levels <= threshold).sum()) - 1, 0)
        return int((self.event_counts + self.outlier_event_counts)[level_index])

    def compute_false_alarm_bound(self, threshold: float, budget: float = 0.0) -> float:
        """Return the 95% upper bound on false alarms per hour, with the spikes that `budget` allows."""
        count = self.count_events(threshold) + min(self._count_allowed_spikes(budget), self.spike_counts[0])
        return compute_poisson_upper_bound(count) / self.hours if self.hours else math.inf

    def _count_allowed_spikes(self, budget: float) -> int:
        return int(self.spike_budget_fraction * budget * self.hours)


def _find_recurring_level(traces: Sequence[Trace], levels: Array, policy: Policy) -> float:
    """Return the highest level at which enough recordings contain an event, or 0."""
    counts = [_count_events(list(run), levels, policy) for _, run in groupby(traces, lambda trace: trace.run)]
    min_run_count = max(MIN_RECURRING_FRACTION * len(counts), MIN_RECURRING_RUNS)
    return float(levels[np.count_nonzero(counts, axis=0) >= min_run_count].max(initial=0.0))


def _count_events(traces: Sequence[Trace], levels: Array, policy: Policy) -> Array:
    """Return, for each level, the maximum number of debounced events at that level or a higher one."""
    counts = np.zeros(len(levels), np.int64)
    for trace in traces:
        smoothed = RunningMedian(policy.median_window_s).feed(trace.times, trace.scores)
        for index, level in enumerate(levels[levels <= smoothed.max()]):
            alarms = Debouncer(policy).feed(trace.times, smoothed / level)
            counts[index] += alarms[0] + np.count_nonzero(alarms[1:] > alarms[:-1])
    # A low level merges events into a few long ones, which must not count as an improvement.
    return np.maximum.accumulate(counts[::-1])[::-1]
