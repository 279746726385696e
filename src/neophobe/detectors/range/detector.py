"""The `range` detector: scoring, lessons and training."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from neophobe.data import Array, Block, Run
from neophobe.detectors.holdout import CrossValidation, Folds
from neophobe.detectors.outliers import find_outliers, warn_about_outliers
from neophobe.detectors.protocol import (
    Detector,
    Explanation,
    Learned,
    Method,
    Policy,
    Role,
    Scorer,
    Scores,
    Training,
)
from neophobe.detectors.range.explanation import CAUSES, compute_heat, explain_comparison
from neophobe.detectors.range.matching import Comparison, Grid, ReferenceSet, select_nearest
from neophobe.detectors.sampling import TrainingSample, require_frames, sample_frames
from neophobe.errors import NeophobeError
from neophobe.modalities.range import RANGE, ScanGeometry
from neophobe.support.compute import Cores, filter_decodable

MAX_REFERENCE_CELLS = 2_000_000  # 4 MB: 7,812 scans or 1,157 depth images
MAX_LESSON_FRAMES = 200
# By kind of evidence: nearer, farther, no return, free space.
MIN_PEAK_SCALES = np.array([0.03, 0.1, 0.01, 1.0])  # for a sensor whose held-out frames show none
# Free space counts double, since a pose error cannot cause it.
EVIDENCE_WEIGHTS = np.array([1.0, 1.0, 1.0, 2.0])
HAZARD_RATIO = 2.0  # a frame matches a hazard if it is this many times closer to it than to any normal frame
RANGE_NOISE = 0.02  # of a log range; added to the distance to a hazard
# No margin: a place that only one run visits already inflates the held-out 99th percentile.
POLICY = Policy(rise=0.15, fall=0.5, margin=0.0)
MIN_THRESHOLD = 2.0  # for a fixed or simulated sensor, whose held-out scores are near 0
SUSTAIN_S = 1.0  # for which a training frame's score must stay high to indicate a fault


@dataclass(frozen=True, eq=False)
class RangeLesson:
    hazard: str | None  # None if the frames are normal
    ranges: Array  # (n, rows, columns), as in ReferenceSet
    regions: Array | None = None  # of a hazard: (n, rows, columns) booleans for the cells that show it


@dataclass(frozen=True, eq=False)
class RangeDetector(Detector):
    kind, role, takes = "range", Role("range", RANGE, alike=0.7), ("normal", "hazard")

    stream: str
    policy: Policy
    references: ReferenceSet
    weights: Array  # (4,) of each kind of evidence in the raw score
    lessons: tuple[RangeLesson, ...] = ()

    @cached_property
    def _normal(self) -> ReferenceSet:
        """The training frames and those of the normal lessons."""
        taught = [lesson.ranges for lesson in self.lessons if lesson.hazard is None]
        return replace(self.references, ranges=np.concatenate([self.references.ranges, *taught]))

    def start(self, threshold: float, cores: Cores) -> Scorer:
        normal, weights = self._normal, self.weights / threshold
        normal.compare(normal.ranges[0].astype(np.float32))  # fills the caches, so that no live frame waits

        def score(block: Block) -> Scores | None:
            frames = block.get_frames(self.stream)
            comparisons = [normal.compare(normal.grid.resample(frame.payload)) for frame in frames]
            matches = [self._match_hazard(comparison) for comparison in comparisons]
            terms = [comparison.peaks * weights for comparison in comparisons]
            values = np.array([max(t.sum(), match) for t, (match, _) in zip(terms, matches, strict=True)])
            names = [name if match >= 1 else "" for match, name in matches]
            details = [name or CAUSES[t.argmax()] for name, t in zip(names, terms, strict=True)]
            rows = zip(frames, comparisons, values, strict=True)
            heat = [compute_heat(f.payload, comparison, normal.grid, weights, v) for f, comparison, v in rows]

            def explain(row: int) -> Explanation:
                return explain_comparison(
                    frames[row], comparisons[row], normal.grid, weights, heat[row], names[row]
                )

            return Scores(block.get_times(self.stream), values, details, explain, frames, heat)

        return score

    def taught(self, run: Run, hazard: str | None, threshold: float, cores: Cores) -> RangeDetector:
        ranges = _sample_ranges(
            Training([run], {}, (), cores), self.stream, self._normal.grid, MAX_LESSON_FRAMES
        ).values
        if not len(ranges):
            raise NeophobeError(f"The lesson has no frame of {self.stream} that can be decoded.")
        if hazard is None:
            return replace(self, lessons=(*self.lessons, RangeLesson(None, ranges)))
        # Keep the frames, and in them the cells, that reach half of the highest evidence.
        comparisons = [self._normal.compare(frame) for frame in ranges.astype(np.float32)]
        evidence = np.array(
            [np.tensordot(self.weights, comparison.evidence, 1) for comparison in comparisons]
        )
        peaks = evidence.max(axis=(1, 2), keepdims=True)
        is_kept = peaks.ravel() >= peaks.max() / 2
        lesson = RangeLesson(hazard, ranges[is_kept], (evidence >= peaks / 2)[is_kept])
        if replace(self, lessons=(lesson,))._match_hazard(comparisons[int(peaks.argmax())])[0] < 1:
            raise NeophobeError(
                f"{self.stream} shows nothing in this lesson that differs from the normal frames."
            )
        return replace(self, lessons=(*self.lessons, lesson))

    def untaught(self) -> RangeDetector:
        return replace(self, lessons=self.lessons[:-1])

    def _match_hazard(self, comparison: Comparison) -> tuple[float, str]:
        """Return the score and the name of the best-matching hazard; a score of 1 or more is a match.

        Only a hazard's own cells are compared, so it is recognized in front of any background.
        """
        to_log, matches = self.references.compute_log_ranges, [(0.0, "")]
        for lesson in self.lessons:
            if lesson.hazard is not None and lesson.regions is not None:
                observed, regions = to_log(comparison.ranges), lesson.regions.astype(np.float32)
                regions /= regions.sum(axis=(1, 2), keepdims=True)
                to_hazard = (regions * abs(to_log(lesson.ranges) - observed)).sum(axis=(1, 2))
                to_neighbors = np.tensordot(
                    regions, abs(to_log(comparison.neighbors) - observed), [(1, 2), (1, 2)]
                )
                ratios = to_neighbors.min(axis=1) / (HAZARD_RATIO * (to_hazard + RANGE_NOISE))
                matches.append((float(ratios.max()), lesson.hazard))
        return max(matches)


def learn(training: Training) -> list[Learned]:
    return [_learn_stream(training, stream) for stream in training.get_streams(RANGE)]


def _learn_stream(training: Training, stream: str) -> Learned:
    grid = _create_grid(training, stream)
    max_count = MAX_REFERENCE_CELLS // (grid.shape[0] * grid.shape[1])
    sample = _sample_ranges(training, stream, grid, max_count)
    runs, ranges = sample.runs, sample.values
    require_frames(len(ranges), stream)
    returns = ranges[np.isfinite(ranges)].astype(np.float32)
    if not len(returns):
        training.warn(
            f"{stream} has no return in any training frame, so only a first return can raise an alarm."
        )
    references = ReferenceSet(
        grid, ranges, 1.5 * float(np.quantile(returns, 0.99)) if len(returns) else 100.0
    )
    folds = Folds(runs, sample.times, count=5, lopsided=0.4).rows
    peak_cache: dict[tuple[int, bytes], Array] = {}  # an outlier's exclusion changes few frames' neighbors

    def compute_peaks(is_reference: Array, rows: Array) -> Array:
        peaks = []
        for row in rows.tolist():
            training.progress(f"Scoring held-out frames of {stream}", min(len(peak_cache) / len(ranges), 1.0))
            frame = ranges[row].astype(np.float32)
            indices = select_nearest(np.where(is_reference, references.compute_distances(frame), np.inf))
            if (key := (row, indices.tobytes())) not in peak_cache:
                peak_cache[key] = references.compare(frame, indices).peaks
            peaks.append(peak_cache[key])
        return np.array(peaks)

    def cross_validate(training_mask: Array) -> tuple[Array, Array]:
        """Return the held-out scores, and the weights that scale each kind of evidence to its normal peak."""
        peaks = CrossValidation(folds, lambda mask: mask, training_mask).predict(compute_peaks)
        # The median over runs and folds, so that a faulty run cannot inflate the scale that would reveal it.
        groups = runs * (folds.max() + 1) + folds
        group_peaks = [
            np.quantile(peaks[groups == group], 0.99, axis=0) for group in np.unique(groups[training_mask])
        ]
        weights = EVIDENCE_WEIGHTS / np.maximum(np.median(group_peaks, axis=0), MIN_PEAK_SCALES)
        return peaks @ weights, weights

    sustain_rows = max(round(SUSTAIN_S / max(float(np.median(abs(np.diff(sample.times)))), 1e-3)), 1)
    is_outlier = find_outliers(runs, lambda mask: cross_validate(mask)[0], sustain_rows)
    scores, weights = cross_validate(~is_outlier)
    traces = sample.build_traces(training, scores, is_outlier)
    warn_about_outliers(stream, traces, training.warn)
    detector = RangeDetector(stream, POLICY, replace(references, ranges=ranges[~is_outlier]), weights)
    return Learned(detector, traces, sustain_rows=sustain_rows, min_normal_score=MIN_THRESHOLD)


def _create_grid(training: Training, stream: str) -> Grid:
    """Return a grid with the geometry of the first decodable frame of `stream`, and with its mask."""
    frames = (frame for run in training.runs for block in run.frames() for frame in block.get_frames(stream))
    image = next((frame.payload for frame in frames if filter_decodable([frame], training.cores)), None)
    grid = Grid(image.geometry or ScanGeometry() if image and image.is_scan else None)
    if (mask := training.masks.get(stream)) is None:
        return grid
    return replace(grid, mask=np.asarray(Image.fromarray(mask).resize(grid.shape[::-1])))


def _sample_ranges(training: Training, stream: str, grid: Grid, max_count: int) -> TrainingSample:
    return sample_frames(training, stream, lambda image: grid.resample(image).astype(np.float16), max_count)


METHOD = Method((RangeDetector,), learn)
