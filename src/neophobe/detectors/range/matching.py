"""Resamples range images to a fixed grid, retrieves similar ones, and maps the evidence of an anomaly."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from neophobe.data import Array
from neophobe.detectors.range.alignment import align_scan
from neophobe.modalities.range import RangeImage, ScanGeometry

SCAN_SHAPE, DEPTH_SHAPE = (1, 256), (36, 48)
DESCRIPTOR_POOLING = 4  # cells along each axis
MAX_DESCRIPTOR_ERROR = 0.3  # of a log range; the cap keeps a large object from changing the neighbors
NEIGHBOR_COUNT = 12
LOG_OFFSET_M = 0.2  # keeps the noise of very short ranges from dominating their logarithms
EXCESS_SCALE = 0.2  # of a log range; a larger excess over the envelope counts logarithmically
SHIFT_RADIUS = 2  # cells by which a surface may move between a frame and its neighbors
WINDOW_FRACTION = 1 / 20  # the radius over which evidence is averaged, as a fraction of the grid's width
NEARER, FARTHER, NO_RETURN, FREE_SPACE = range(4)  # the kinds of evidence


@dataclass(frozen=True, eq=False)
class Grid:
    """The cells to which every frame of a stream is resampled."""

    geometry: ScanGeometry | None  # None for depth images
    mask: Array | None = None  # of `shape`; True cells never have a return

    @property
    def shape(self) -> tuple[int, int]:
        return SCAN_SHAPE if self.geometry else DEPTH_SHAPE

    def resample(self, image: RangeImage) -> Array:
        """Return ranges of `shape`: for each cell, the median of the returns among 3 beams or 9 pixels."""
        if self.geometry and image.is_scan:
            samples = self._sample_beams(image, self.geometry)
        else:
            rows, columns = (
                ((np.arange(3 * size) + 0.5) * length / (3 * size)).astype(int).reshape(size, 3)
                for size, length in zip(self.shape, image.ranges.shape, strict=True)
            )
            samples = image.ranges[rows[:, None, :, None], columns[:, None, :]].reshape(*self.shape, 9)
        median_index = (np.isfinite(samples).sum(axis=2, keepdims=True) - 1) // 2
        ranges = np.take_along_axis(np.sort(samples, axis=2), median_index, axis=2)[..., 0]
        return ranges if self.mask is None else np.where(self.mask, np.inf, ranges)

    def _sample_beams(self, image: RangeImage, geometry: ScanGeometry) -> Array:
        """Select beams by angle, because some scanners vary their number from scan to scan."""
        source = image.geometry or geometry
        (ranges,) = (image if image.geometry else RangeImage.from_values(image.ranges, geometry)).ranges
        increment = (source.last_angle - source.first_angle) / max(len(ranges) - 1, 1)
        angles = np.linspace(geometry.first_angle, geometry.last_angle, SCAN_SHAPE[1])
        beams = ((angles - source.first_angle + increment / 2) % math.tau / increment).astype(int)
        samples = ranges[(beams[:, None] + [-1, 0, 1]).clip(0, len(ranges) - 1)]
        return np.where(beams[:, None] <= len(ranges), samples, np.inf)[None]


@dataclass(frozen=True, eq=False)
class Comparison:
    """A resampled frame against its most similar references."""

    ranges: Array  # (rows, columns)
    neighbors: Array  # (NEIGHBOR_COUNT, rows, columns), the most similar first
    residuals: Array  # (4, rows, columns) by kind of evidence, for each cell alone
    evidence: Array  # the same, averaged over a window around each cell
    expected_points: Array  # of a scan: the best neighbor's returns, aligned to it

    @property
    def peaks(self) -> Array:
        return self.evidence.max(axis=(1, 2))


@dataclass(frozen=True, eq=False)
class ReferenceSet:
    """The normal frames of a stream."""

    grid: Grid
    ranges: Array  # (n, rows, columns) float16 in meters; infinite where there is no return
    max_range: float  # the envelope treats all longer ranges, and no return, as this one

    @cached_property
    def descriptors(self) -> Array:
        return np.array([self.compute_descriptor(ranges) for ranges in self.ranges])

    def compute_log_ranges(self, ranges: Array) -> Array:
        return np.log(np.minimum(ranges, self.max_range, dtype=np.float32) + np.float32(LOG_OFFSET_M))

    def compute_descriptor(self, ranges: Array) -> Array:
        """Return the log ranges, average-pooled and flattened."""
        row_count, column_count = ranges.shape
        shape = -1, min(DESCRIPTOR_POOLING, row_count), column_count // DESCRIPTOR_POOLING, DESCRIPTOR_POOLING
        return self.compute_log_ranges(ranges).reshape(shape).mean(axis=(1, 3)).ravel()

    def compute_distances(self, ranges: Array) -> Array:
        """Return the truncated L1 distance of `ranges` to each reference."""
        errors = self.descriptors - self.compute_descriptor(ranges)
        np.minimum(np.abs(errors, out=errors), MAX_DESCRIPTOR_ERROR, out=errors)
        return errors @ np.ones(errors.shape[1], np.float32)

    def compare(self, ranges: Array, neighbor_indices: Array | None = None) -> Comparison:
        """Compare `ranges` with the references at `neighbor_indices`, by default its nearest ones."""
        if neighbor_indices is None:
            neighbor_indices = select_nearest(self.compute_distances(ranges))
        neighbors, is_return = self.ranges[neighbor_indices].astype(np.float32), np.isfinite(ranges)
        observed, expected = self.compute_log_ranges(ranges), self.compute_log_ranges(neighbors)
        residuals, expected_points = np.zeros((4, *ranges.shape), np.float32), np.empty(0, np.complex64)
        lower, upper = -_dilate(-expected.min(axis=0)), _dilate(expected.max(axis=0))
        residuals[NEARER] = _compress(lower - observed)
        residuals[FARTHER] = _compress(observed - upper) * is_return
        residuals[NO_RETURN] = np.isfinite(neighbors).mean(axis=0) - is_return
        if self.grid.geometry:
            alignment = align_scan(ranges[0], neighbors[::2, 0], self.grid.geometry)
            residuals[FREE_SPACE], expected_points = alignment.intrusion, alignment.expected_points
        row_window, column_window = _get_window_matrices(*ranges.shape)
        evidence = row_window @ residuals @ column_window.T
        # A window is blind if it lacks over half of its returns. The peak is scaled to the blind fraction
        # of the view, so that the score keeps growing with the size of a blind sector.
        blindness = (2 * evidence[NO_RETURN] - 1).clip(0)
        evidence[NO_RETURN] = blindness * (blindness.mean() / max(blindness.max(), 1e-9))
        return Comparison(ranges, neighbors, residuals, evidence, expected_points)


def select_nearest(distances: Array) -> Array:
    """Return the indices of the NEIGHBOR_COUNT smallest finite `distances`, in increasing order."""
    indices = np.argpartition(distances, min(NEIGHBOR_COUNT, len(distances)) - 1)[:NEIGHBOR_COUNT]
    indices = indices[np.argsort(distances[indices], kind="stable")]
    return indices[np.isfinite(distances[indices])]


def _compress(excess: Array) -> Array:
    """Return positive `excess`, compressed so that an anomaly's area matters more than its depth."""
    return EXCESS_SCALE * np.log1p(excess.clip(0) / EXCESS_SCALE)


def _dilate(values: Array) -> Array:
    """Return the maximum of `values` within SHIFT_RADIUS of each cell."""
    for axis, length in enumerate(values.shape):
        if length > 1:
            values = values.take(_get_shifted_indices(length), axis).max(axis)
    return values


@cache
def _get_shifted_indices(length: int) -> Array:
    """Return (shifts, length) indices of the cells within SHIFT_RADIUS of each cell, clamped at the edges."""
    return (np.arange(-SHIFT_RADIUS, SHIFT_RADIUS + 1)[:, None] + np.arange(length)).clip(0, length - 1)


@cache
def _get_window_matrices(row_count: int, column_count: int) -> list[Array]:
    """Return the matrices that average within WINDOW_FRACTION of each cell, along rows and along columns."""
    windows = [
        abs(np.arange(length)[:, None] - np.arange(length)) <= WINDOW_FRACTION * column_count
        for length in (row_count, column_count)
    ]
    return [(window / window.sum(axis=1, keepdims=True)).astype(np.float32) for window in windows]
