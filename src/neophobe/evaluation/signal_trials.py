"""Injects faults into short excerpts of normal signals, and scores each excerpt with the whole pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from neophobe.data import SIGNALS, Array, Block
from neophobe.detectors.protocol import SIGNALS_ROLE, Progress
from neophobe.engine.pipeline import Pipeline
from neophobe.evaluation.metrics import TrialResult, compute_auroc
from neophobe.evaluation.timeline import Timeline, TimelineCollector
from neophobe.model import Model
from neophobe.streams.feed import Feed
from neophobe.streams.intervals import Interval
from neophobe.support.compute import Cores

MAX_FAULT_S = 2.0  # a fault lasts this long, or until its segment ends
MAX_HISTORY_S, MIN_HISTORY_S = 6.0, 0.5  # of normal data before a fault
MIN_SEGMENT_S = 1.5
MIN_RMS_CHANGE = 0.02  # in standard deviations; a smaller change, such as a resting joint stuck, is no fault
DEVIATION_SIZES, DURATION_SIZES_S = (0.1, 0.3, 1.0, 3.0), (0.25, 0.5, 1.0, MAX_FAULT_S)


@dataclass(frozen=True)
class Trial:
    """An excerpt of normal signals, with the channel that receives a fault at the time `onset`."""

    excerpt: Block
    onset: float
    column: int
    rows: Array  # (n,) indices of the channel's samples from `onset` on
    donor_values: Array  # (n,) the channel's values in another excerpt
    deviation: float  # the channel's standard deviation over all recordings
    seed: int

    @property
    def max_duration(self) -> float:
        return round(self.excerpt.until - self.onset, 6)

    @property
    def elapsed(self) -> Array:
        return self.excerpt.times[self.rows] - self.onset

    @property
    def values(self) -> Array:
        return self.excerpt.values[self.rows, self.column]

    @property
    def signed_deviation(self) -> float:
        return self.deviation if self.seed % 2 else -self.deviation

    def get_duration(self, fault: SignalFault, size: float) -> float:
        return size if fault.is_size_duration else self.max_duration

    def inject_fault(self, fault: SignalFault, size: float) -> Block | None:
        """Return the faulty excerpt, or None if the fault does not fit in it or barely changes it."""
        duration = self.get_duration(fault, size)
        is_active = self.elapsed < duration
        faulty_values = fault.apply(self, size)[is_active]
        squared_errors = (faulty_values - self.values[is_active]) ** 2
        is_change = squared_errors.sum() > len(squared_errors) * (MIN_RMS_CHANGE * self.deviation) ** 2
        if duration > self.max_duration or not is_change:
            return None
        values = self.excerpt.values.copy()
        values[self.rows[is_active], self.column] = faulty_values
        return replace(self.excerpt, values=values)


@dataclass(frozen=True)
class SignalFault:
    apply: Callable[[Trial, float], Array]  # returns the replacement of `Trial.values`, given a size
    sizes: tuple[float, ...] = DEVIATION_SIZES  # increasing
    size_format: str = "{:g} SD"
    is_size_duration: bool = False


def _add_drift(trial: Trial, size: float) -> Array:
    return trial.values + size * trial.signed_deviation * trial.elapsed / trial.max_duration


def _add_noise(trial: Trial, size: float) -> Array:
    return trial.values + np.random.default_rng(trial.seed).normal(0, size * trial.deviation, len(trial.rows))


SIGNAL_FAULTS = {  # "variation" and "swap" are those of Pangione et al.
    "variation": SignalFault(lambda trial, size: trial.values * (1 + size), (0.05, 0.1, 0.2, 0.5), "{:.0%}"),
    "swap": SignalFault(lambda trial, _: trial.donor_values, DURATION_SIZES_S, "{:g} s", True),
    "bias": SignalFault(lambda trial, size: trial.values + size * trial.signed_deviation),
    "drift": SignalFault(_add_drift),
    "stuck": SignalFault(
        lambda trial, _: trial.values[:1].repeat(len(trial.rows)), DURATION_SIZES_S, "{:g} s", True
    ),
    "noise": SignalFault(_add_noise),
}


def plan_trials(feeds: Sequence[Feed], count: int) -> list[Trial]:
    """Return up to `count` evenly spaced trials, which cycle through the non-constant channels."""
    segment_ends, deviations = _scan_signals(feeds)
    segments = [
        (feed, start, end) for (feed, start), end in segment_ends.items() if end - start >= MIN_SEGMENT_S
    ]
    if not segments or not deviations.any():
        return []
    onset_ranges = [
        (start + MIN_HISTORY_S, max(end - MAX_FAULT_S, start + MIN_HISTORY_S)) for _, start, end in segments
    ]
    onsets = [(*segments[index], onset) for index, onset in _sample_evenly(onset_ranges, count)]
    excerpts = list(_read_excerpts(feeds, onsets))
    random = np.random.default_rng(0)
    columns = np.resize(random.permutation(np.flatnonzero(deviations)), len(excerpts)).tolist()
    trials = []
    for seed, ((excerpt, onset), column) in enumerate(zip(excerpts, columns, strict=True)):
        donor, donor_onset = excerpts[(seed + random.integers(1, max(len(excerpts), 2))) % len(excerpts)]
        rows, donor_rows = (
            _find_sample_rows(excerpt, onset, column),
            _find_sample_rows(donor, donor_onset, column),
        )
        if len(rows) and len(donor_rows):
            donor_values = np.interp(
                excerpt.times[rows] - onset,
                donor.times[donor_rows] - donor_onset,
                donor.values[donor_rows, column],
            )
            trials.append(Trial(excerpt, onset, column, rows, donor_values, float(deviations[column]), seed))
    return trials


def score_excerpt(model: Model, excerpt: Block) -> Timeline:
    """Return the merged timeline of the signals detector and of the numeric streams' health."""
    collector = TimelineCollector()
    collector(Pipeline(model, excerpt.segment_start, Cores()).process(excerpt))
    timelines = collector.get_timelines()
    return Timeline.merge([timelines[key] for key in timelines if key[1] not in model.schema.frame_streams])


def run_trials(
    model: Model, trials: Sequence[Trial], faults: Mapping[str, SignalFault], progress: Progress
) -> list[TrialResult]:
    """Return the result of each fault and size, over all `trials`."""
    clean_timelines = [score_excerpt(model, trial.excerpt) for trial in trials]
    cases = [(name, fault, size) for name, fault in faults.items() for size in fault.sizes]
    results: list[TrialResult] = []
    for name, fault, size in cases:
        progress("Injecting faults into the signals", len(results) / len(cases))
        clean_scores, faulty_scores, missed_channels, trial_count = [np.empty(0)], [np.empty(0)], [], 0
        for trial, clean_timeline in zip(trials, clean_timelines, strict=True):
            if (excerpt := trial.inject_fault(fault, size)) is None:
                continue
            interval = trial.onset, trial.onset + trial.get_duration(fault, size)
            clean, faulty = clean_timeline.slice(*interval), score_excerpt(model, excerpt).slice(*interval)
            clean_scores.append(clean.scores)
            faulty_scores.append(faulty.scores)
            if not clean.alarms.any():
                trial_count += 1
                missed_channels += [] if faulty.is_caught else [model.schema.channels[trial.column]]
        scores = np.concatenate(faulty_scores)
        results.append(
            TrialResult(
                SIGNALS_ROLE.name,
                SIGNALS,
                name,
                size,
                fault.size_format.format(size),
                trials=trial_count,
                seen=trial_count - len(missed_channels),
                auroc=compute_auroc(np.concatenate(clean_scores), scores),
                median_score=float(np.median(scores)) if len(scores) else None,
                missed_channels=sorted(set(missed_channels)),
            )
        )
    return results


def _scan_signals(feeds: Sequence[Feed]) -> tuple[dict[tuple[int, float], float], Array]:
    """Return each segment's end by its feed's index and its start, and each channel's standard deviation."""
    segment_ends = {}
    offset = np.array(np.nan)  # an early sample of each channel, which prevents cancellation in the variance
    sums = np.zeros((3, 1))  # of ones, values and squares
    for index, feed in enumerate(feeds):
        for block in feed.iter_blocks(frames=False):
            if len(block.times):
                segment_ends[index, block.segment_start] = float(block.times[-1])
                offset = np.where(np.isnan(offset), np.fmax.reduce(block.values), offset)
                values = block.values - offset
                sums = sums + np.nansum([~np.isnan(values), values, values**2], axis=1)
    _, mean, mean_square = sums / np.maximum(sums[0], 1)
    return segment_ends, np.sqrt(np.maximum(mean_square - mean**2, 0))


def _sample_evenly(intervals: Sequence[Interval], count: int) -> list[tuple[int, float]]:
    """Return `count` times that are evenly spaced over `intervals`, as (interval index, time)."""
    cumulative = (np.array([end - start for start, end in intervals]) + 1e-9).cumsum()
    offsets = (np.arange(count) + 0.5) / count * cumulative[-1]
    indices = np.searchsorted(cumulative, offsets)
    return [
        (index, max(intervals[index][1] - remainder, intervals[index][0]))
        for index, remainder in zip(indices.tolist(), (cumulative[indices] - offsets).tolist(), strict=True)
    ]


def _read_excerpts(
    feeds: Sequence[Feed], onsets: Sequence[tuple[int, float, float, float]]
) -> Iterator[tuple[Block, float]]:
    """Yield an excerpt and its onset for each (feed index, segment start, segment end, onset)."""
    for index, feed in enumerate(feeds):
        windows = [
            (max(start, onset - MAX_HISTORY_S), min(onset + MAX_FAULT_S, end), onset)
            for feed_index, start, end, onset in onsets
            if feed_index == index
        ]
        chunks_by_window: list[list[tuple[Array, Array]]] = [[] for _ in windows]
        for block in feed.iter_blocks(frames=False) if windows else ():
            for window, chunks in zip(windows, chunks_by_window, strict=True):
                first, stop = np.searchsorted(block.times, window[:2])
                if first < stop:
                    chunks.append((block.times[first:stop].copy(), block.values[first:stop].copy()))
        for (start, end, onset), chunks in zip(windows, chunks_by_window, strict=True):
            if chunks:
                times, values = map(np.concatenate, zip(*chunks, strict=True))
                yield Block(end, (), times, values, True, start), onset


def _find_sample_rows(excerpt: Block, onset: float, column: int) -> Array:
    return np.flatnonzero((excerpt.times >= onset) & ~np.isnan(excerpt.values[:, column]))
