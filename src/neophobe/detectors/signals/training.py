"""Trains one signals detector, and scores the training data by cross-validation."""

from __future__ import annotations

import heapq
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise, takewhile, tee
from operator import itemgetter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neophobe.data import Array, Run
from neophobe.detectors.holdout import CrossValidation, Folds
from neophobe.detectors.protocol import Trace, Training
from neophobe.detectors.signals.detector import SignalsDetector
from neophobe.detectors.signals.nominal import (
    NEIGHBOURS,
    NOISE_TAIL,
    REGRESSION,
    FeatureExtractor,
    NominalModel,
    Normalizer,
    Predictor,
    Smoother,
    compute_noise_variances,
)
from neophobe.detectors.signals.rows import SAMPLING, Resampler, Rows, Sampling, Timing
from neophobe.detectors.signals.transform import Transform, find_periodic_channels
from neophobe.errors import NeophobeError

PROGRESS_TASK = "Learning signals"
FOLD_COUNT, CHUNK_ROWS = 5, 1024
MIN_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 10, 130_000, 2_600_000  # values are rows times channels
MAX_FIT_ROWS = 12_000  # drawn from the sample, in which adjacent rows are near duplicates
MAX_CALIBRATION_ROWS, MAX_TRACE_ROWS = 30_000, 2_000_000
EXAMPLE_COUNT = 1000
# A run's peak score is an outlier beyond both of these limits over the median peak.
OUTLIER_RATIO, OUTLIER_DEVIATIONS = 2.5, 3.0
OUTLIER_MARGIN = 8  # rows on either side of an elevated score

SegmentKey = tuple[int, int]  # the indices of a run, and of a contiguous segment in it


def iter_chunks(
    runs: Sequence[Run], sampling: Sampling, is_averaged: Array
) -> Iterator[tuple[SegmentKey, Rows]]:
    """Yield the resampled rows of `runs` in chunks, which do not depend on the blocks that were read."""
    for run_index, run in enumerate(runs):
        blocks, flags = tee(run.signals())
        indexed_blocks = zip(accumulate(int(block.starts_segment) for block in flags), blocks, strict=True)
        for segment_index, segment in groupby(indexed_blocks, itemgetter(0)):
            resample, pending = Resampler(sampling, is_averaged), []
            for _, block in segment:
                pending.append(resample(block.times, block.values))
                while sum(map(len, pending)) >= CHUNK_ROWS:
                    rows = Rows.concatenate(pending) if pending[1:] else pending[0]
                    yield (run_index, segment_index), rows[np.arange(CHUNK_ROWS)]  # a copy frees the block
                    pending = [rows[CHUNK_ROWS:]]
            if any(pending):
                yield (run_index, segment_index), Rows.concatenate(pending)


def sample_segments(runs: Sequence[Run], sampling: Sampling, is_averaged: Array) -> dict[SegmentKey, Rows]:
    """Return a uniform sample of the chunks, of bounded size. The chunks of a segment are joined in order."""
    capacity = min(MAX_SAMPLE_ROWS, max(MAX_SAMPLE_VALUES // len(is_averaged), FOLD_COUNT * CHUNK_ROWS))
    generator, row_count = random.Random(0), 0
    heap: list[tuple[float, int, SegmentKey, Rows]] = []
    for index, (key, rows) in enumerate(iter_chunks(runs, sampling, is_averaged)):
        heapq.heappush(heap, (generator.random(), index, key, rows))
        row_count += len(rows)
        while row_count > capacity:
            row_count -= len(heapq.heappop(heap)[3])
    if row_count < MIN_ROWS:
        raise NeophobeError(
            f"The signals have only {row_count} rows, too few to learn from (minimum {MIN_ROWS}). "
            "Record for longer."
        )
    groups = groupby(sorted(heap, key=itemgetter(1)), itemgetter(2))
    return {key: Rows.concatenate([entry[3] for entry in entries]) for key, entries in groups}


def measure_inconsistency(views: Array) -> Array:
    """Return each row's largest regression residual, relative to its distance from its neighbours.

    A fault violates the relations between channels. A rare pose or motion is far from its neighbours in many
    channels, which makes its regression residuals unreliable, and so scores lower.
    """
    distances = np.column_stack((np.abs(views[:, NEIGHBOURS]), np.zeros(len(views))))
    leverage = np.quantile(distances, 0.75, axis=1, method="lower")
    return np.hypot(NOISE_TAIL, np.abs(views[:, REGRESSION]).max(axis=1) / np.hypot(1, leverage))


def find_outliers(blocks: Array, scores: Array) -> Array:
    """Return an (n,) mask of probable faults from the (n,) positive held-out `scores`.

    `blocks` is (n,): the index of each row's run, or of its block of a run that was split between folds. An
    outlier is an interval of elevated scores whose peak is far above those of most blocks.
    """
    parts = np.split(np.log(scores), np.flatnonzero(np.diff(blocks)) + 1)
    elevated, peaks = np.transpose([np.quantile(part, [0.9, 1]) for part in parts])
    deviation = 1.48 * np.median(np.abs(peaks - np.median(peaks)))
    limit, masks = np.median(peaks) + max(np.log(OUTLIER_RATIO), OUTLIER_DEVIATIONS * deviation), []
    for part in parts:
        envelope = sliding_window_view(np.pad(part, OUTLIER_MARGIN, "edge"), 2 * OUTLIER_MARGIN + 1).max(
            axis=1
        )
        is_elevated = envelope > np.median(elevated)
        intervals = np.cumsum(np.diff(is_elevated, prepend=False))
        is_outlier = np.isin(intervals, intervals[part > limit])
        masks.append(is_outlier | (is_outlier.mean() > 0.75))
    return np.concatenate(masks)


class Trainer:
    """Holds a sample of the training rows, and their folds."""

    def __init__(self, training: Training) -> None:
        self._training, names = training, training.channels
        segments = list(sample_segments(training.runs, SAMPLING, np.zeros(len(names), bool)).values())
        self._timing = Timing.fit(segments)
        turns, quaternions = find_periodic_channels(names, np.concatenate([rows.values for rows in segments]))
        self._is_averaged = self._timing.is_oversampled & (turns == 0)
        self._is_averaged[quaternions] = False
        sample = sample_segments(training.runs, self._timing.sampling, self._is_averaged)
        self._segments = list(sample.values())
        self._bounds = np.cumsum(list(map(len, self._segments)))[:-1]
        runs = np.repeat([run for run, _ in sample], list(map(len, self._segments)))
        times = np.concatenate([rows.times for rows in self._segments])
        # With only two runs, each is split, because neither need resemble the other.
        self._folds = Folds(runs, times, FOLD_COUNT, lopsided=0.5 if len(set(runs)) > 2 else 0.0)
        self._blocks, self.row_count = runs * FOLD_COUNT + self._folds.rows, len(runs)

    def train(self) -> tuple[SignalsDetector, list[Trace]]:
        """Fit, remove the outliers, and fit again. Return the detector and the held-out scores."""
        transform, validation, views = self._fit(np.ones(self.row_count, bool))
        self._training.progress(PROGRESS_TASK, 0.35)
        is_outlier = find_outliers(self._blocks, measure_inconsistency(views))
        # Runs that alone have a channel cannot be compared with the others.
        has_sample = np.concatenate([~np.isnan(rows.values) for rows in self._segments])
        is_outlier &= np.array_equal(has_sample[~is_outlier].any(axis=0), has_sample.any(axis=0))
        if is_outlier.any():
            transform, validation, views = self._fit(~is_outlier)
        views = views[
            np.random.default_rng(0).permutation(np.flatnonzero(~is_outlier))[:MAX_CALIBRATION_ROWS]
        ]
        normalizer = Normalizer.fit(views)
        examples = normalizer.normalize(views[:EXAMPLE_COUNT]).clip(-1e4, 1e4).astype(np.float16)
        model = NominalModel(
            self._timing, transform, self._is_averaged, validation.full_model, normalizer, examples
        )
        return SignalsDetector(tuple(self._training.channels), model), self._score_runs(model, validation)

    def _fit(self, mask: Array) -> tuple[Transform, CrossValidation[Predictor], Array]:
        """Fit the rows in the (n,) `mask`. The last result is the held-out (n, views, columns) residuals."""
        timing, pairs = self._timing, zip(self._segments, np.split(mask, self._bounds), strict=True)
        inliers = [rows[is_kept] for rows, is_kept in pairs if is_kept.any()]
        transform = Transform.fit(self._training.channels, inliers, timing.period_s)
        features = np.concatenate(
            [
                extract(rows[start : start + CHUNK_ROWS])[0].astype(np.float32)
                for rows in self._segments
                for extract in [FeatureExtractor(transform, timing)]
                for start in range(0, len(rows), CHUNK_ROWS)
            ]
        )
        order, noise = _draw_training_order(features, mask), compute_noise_variances(transform)

        def fit_predictor(is_selected: Array) -> Predictor:
            return Predictor.fit(features[order[is_selected[order]][:MAX_FIT_ROWS]], noise)

        validation = CrossValidation(self._folds.rows, fit_predictor, mask)
        parts = np.split(features, self._bounds), np.split(self._folds.rows, self._bounds)
        views = [
            _predict_views(validation, Smoother(timing), rows.times, *arrays)
            for rows, *arrays in zip(self._segments, *parts, strict=True)
        ]
        return transform, validation, np.concatenate(views)

    def _score_runs(self, model: NominalModel, validation: CrossValidation[Predictor]) -> list[Trace]:
        """Score the training rows, also outside the sample, each by a predictor that has not seen it."""
        runs, timing, traces, statistics, row_count = self._training.runs, self._timing, [], [], 0
        chunks = iter_chunks(runs, timing.sampling, self._is_averaged)
        chunks = takewhile(lambda _: row_count < MAX_TRACE_ROWS, chunks)
        for (run, _), segment in groupby(chunks, itemgetter(0)):
            extract, smooth, parts = FeatureExtractor(model.transform, timing), Smoother(timing), []
            self._training.progress(PROGRESS_TASK, 0.7 + 0.3 * run / len(runs))
            for _, rows in segment:
                folds, row_count = self._folds.get_folds(run, rows.times), row_count + len(rows)
                views = _predict_views(validation, smooth, rows.times, extract(rows)[0], folds)
                parts.append((rows.times, model.compute_scores(model.normalizer.normalize(views))))
                statistics.append((run * FOLD_COUNT + folds, measure_inconsistency(views)))
            traces.append(Trace(runs[run].name, *map(np.concatenate, zip(*parts, strict=True))))
        is_outlier = find_outliers(*map(np.concatenate, zip(*statistics, strict=True)))
        is_outlier &= not validation.training_mask.all()
        masks = np.split(is_outlier, np.cumsum([len(trace.times) for trace in traces])[:-1])
        return [replace(trace, outliers=mask) for trace, mask in zip(traces, masks, strict=True)]


def _draw_training_order(features: Array, mask: Array) -> Array:
    """Return a random order of the rows, weighted half by time and half by the distance that the state moves.

    So rare work and transitions are represented, however much idle time surrounds them.
    """
    motion = np.linalg.norm(np.nan_to_num(features[:, 0] - features[:, 1]), axis=1)
    weights = 1 + motion / (motion[mask].mean() + 1e-12)
    return np.argsort(np.random.default_rng(0).exponential(size=len(mask)) / weights)


def _predict_views(
    validation: CrossValidation[Predictor], smooth: Smoother, times: Array, features: Array, folds: Array
) -> Array:
    """Return the (n, views, columns) smoothed held-out residuals of consecutive rows."""
    starts = np.union1d(np.flatnonzero(np.diff(folds)) + 1, range(0, len(times), CHUNK_ROWS))
    views = [
        smooth(times[start:stop], validation.get_model(folds[start]).compute_residuals(features[start:stop]))
        for start, stop in pairwise([*starts, len(times)])
    ]
    return np.concatenate(views, dtype=np.float32)
