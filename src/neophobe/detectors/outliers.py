"""Finds probable faults in the training data from held-out scores, in the same way for every detector.

A recording's *peak* is its highest smoothed log score. A level that the majority of recordings reach is
normal, however briefly they reach it. A recording whose peak is far above the median peak has outliers: the
intervals of raised scores that exceed a robust limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from neophobe.data import Array
from neophobe.detectors.protocol import Trace
from neophobe.support.formatting import format_count, format_list

BLOCK_COUNT = 5  # a single recording is split into this many blocks, which are treated as recordings
MIN_PEAK_RATIO = 1.2  # of an outlier's peak score to the median peak score
MIN_PEAK_EXCESS = 0.6  # over the median peak, as a fraction of the median rise from median score to peak
# The maximum of n normal peaks is about DEVIATIONS_PER_LOG * ln(n) deviations above their median.
DEVIATIONS_PER_LOG, MIN_DEVIATIONS = 0.7, 2.0
# Excluding a fraction f of all rows requires a mean log excess of min(EXCESS_PER_FRACTION * f, MAX_EXCESS).
EXCESS_PER_FRACTION, MAX_EXCESS = 10.0, 1.6
TRIAL_FRACTION = 0.25  # of the recordings, which the trial fit excludes
MAX_REFITS = 2
MAX_LISTED_RECORDINGS = 8


@dataclass(frozen=True, eq=False)
class PeakStatistics:
    """Per-recording statistics of smoothed log scores."""

    boundaries: Array  # (recordings + 1,) the first row of each recording, then n
    sustained: Array  # (n,) moving averages of the log scores
    upper_deciles: Array  # (recordings,) 90th percentiles
    peaks: Array  # (recordings,) maxima
    median_peak: float
    limit: float  # the highest normal peak

    @classmethod
    def from_scores(cls, runs: Array, scores: Array, sustain_rows: int) -> PeakStatistics:
        """`runs` and `scores` are (n,), ordered by run and time. Scores are averaged over `sustain_rows`."""
        boundaries = np.array([0, *np.flatnonzero(np.diff(runs)) + 1, len(runs)])
        if len(boundaries) == 2:
            boundaries = np.unique(np.linspace(0, len(runs), BLOCK_COUNT + 1).astype(int))
        log_scores = np.log(scores + 0.02)
        smoothed = [_smooth(log_scores[start:stop], sustain_rows) for start, stop in pairwise(boundaries)]
        medians, upper_deciles, peaks = np.array([np.quantile(run, [0.5, 0.9, 1]) for run in smoothed]).T
        median_peak = _compute_low_median(peaks)
        # Faults can inflate the upper quartile, and low-scoring runs the MAD, so use the smaller estimate.
        deviation = 1.48 * min(
            _compute_low_median(np.abs(peaks - median_peak)), float(np.quantile(peaks, 0.75)) - median_peak
        )
        if len(peaks) < BLOCK_COUNT:  # that estimate is a single difference, so bound it by the tail width
            deviation = min(deviation, _compute_low_median(peaks - upper_deciles))
        limit = median_peak + max(
            deviation * max(DEVIATIONS_PER_LOG * math.log(len(peaks)), MIN_DEVIATIONS),
            math.log(MIN_PEAK_RATIO),
            MIN_PEAK_EXCESS * _compute_low_median(peaks - medians),
        )
        return cls(boundaries, np.concatenate(smoothed), upper_deciles, peaks, median_peak, limit)

    def get_outlier_mask(self) -> Array:
        """Return an (n,) mask of the outlier rows."""
        baseline, starts = _compute_low_median(self.upper_deciles), self.boundaries[:-1]
        outliers = self.select_intervals_above(self.limit)
        counts = np.add.reduceat(outliers, starts, dtype=int)
        is_whole_run = counts > 0.75 * np.diff(self.boundaries)
        mean_excess = np.add.reduceat(outliers * (self.sustained - baseline), starts) / counts.clip(1)
        outliers |= self._expand_to_rows(is_whole_run)
        # Many rows with a small excess are another operating mode, which is compared with its own baseline.
        # Whole-run outliers are counted together, and their excess is over the highest normal recording.
        counts = np.where(is_whole_run, counts[is_whole_run].sum(), counts)
        mean_excess -= is_whole_run * (self.upper_deciles[self.peaks <= self.limit].max() - baseline)
        is_other_mode = mean_excess < np.minimum(EXCESS_PER_FRACTION * counts / len(outliers), MAX_EXCESS)
        within_mode = self._apply_hysteresis(
            self.sustained - self._expand_to_rows(self.upper_deciles), self.limit - baseline
        )
        return np.where(self._expand_to_rows(is_other_mode), within_mode, outliers)

    def select_intervals_above(self, level: float) -> Array:
        """Return an (n,) mask of the intervals of raised scores that exceed the log score `level`."""
        baseline = _compute_low_median(self.upper_deciles)
        return self._apply_hysteresis(self.sustained - baseline, level - baseline)

    def _apply_hysteresis(self, excess: Array, limit: float) -> Array:
        """Select whole intervals of positive `excess` that exceed `limit`, as a fault may start faintly."""
        interval_ids = np.cumsum((excess <= 0) | np.isin(np.arange(len(excess)), self.boundaries))
        return (excess > 0) & np.isin(interval_ids, interval_ids[excess > limit])

    def _expand_to_rows(self, recording_values: Array) -> Array:
        return recording_values.repeat(np.diff(self.boundaries))


def _compute_low_median(values: Array) -> float:
    """Return the median of `values`; for an even count, the lower middle value."""
    return float(np.quantile(values, 0.5, method="lower"))


def _smooth(values: Array, width: int) -> Array:
    """Return the centred moving average over `width` rows, edge-padded to the length of `values`."""
    width = min(width, len(values))
    means = np.convolve(values, np.ones(width) / width, "valid")
    return np.pad(means, (width // 2, (width - 1) // 2), "edge")


def find_outliers(
    runs: Array, score_held_out: Callable[[Array], Array], sustain_rows: int, suspects: Array | bool = False
) -> Array:
    """Return an (n,) mask of outlier rows, by refitting without the suspected ones.

    `score_held_out(training_mask)` cross-validates on the masked rows and returns (n,) scores of all rows.
    The trial fit excludes the rows in `suspects` whatever their scores.
    """

    def refit_without(excluded: Array) -> PeakStatistics:
        return PeakStatistics.from_scores(runs, score_held_out(~excluded), sustain_rows)

    initial = refit_without(np.zeros(len(runs), bool))
    outliers = initial.get_outlier_mask()
    # Faults inflate a model's scales, and similar faults mask each other. So a trial fit excludes all of the
    # highest-scoring recordings at once.
    trial_level = min(float(np.quantile(initial.peaks, 1 - TRIAL_FRACTION, method="lower")), initial.limit)
    if (trial_rows := initial.select_intervals_above(trial_level) | suspects).any():
        outliers |= refit_without(trial_rows).get_outlier_mask()
    for _ in range(MAX_REFITS if outliers.any() else 0):
        previous, outliers = outliers, refit_without(outliers).get_outlier_mask()
        # A fault remains an outlier once excluded. Outliers that move are the tail of the normal scores.
        if not (previous & outliers).any():
            return np.zeros_like(outliers)
        if np.mean(previous != outliers) < 0.002:
            break
    return outliers


def warn_about_outliers(subject: str, traces: Sequence[Trace], warn: Callable[[str], None]) -> None:
    """Warn once, listing the recordings of `traces` that have outliers, the highest-scoring first."""
    entries = []
    for run, group in groupby(traces, lambda trace: trace.run):
        run_traces = list(group)
        segments = [segment for trace in run_traces for segment in trace.split_segments(outliers=True)]
        if segments and not any(trace.split_segments(outliers=False) for trace in run_traces):
            entries.append((math.inf, f"all of {run}"))
        elif segments:
            worst = max(segments, key=lambda segment: segment.scores.sum())
            suffix = f" and {format_count(len(segments) - 1, 'other part')} of it" if segments[1:] else ""
            entries.append(
                (worst.scores.sum(), f"{run} from {worst.times[0]:.1f} to {worst.times[-1]:.1f} s{suffix}")
            )
    if names := [name for _, name in sorted(entries, key=lambda entry: -entry[0])]:
        warn(
            f"Outliers in {subject}, unlike most of the data, were not learned: "
            f"{format_list(names, MAX_LISTED_RECORDINGS)}. "
            "If they are normal, teach them as such or add more recordings like them."
        )
