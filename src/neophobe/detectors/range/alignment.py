"""Registers a scan to reference scans by ICP, and finds its points in space that they saw as free.

Points are complex numbers in meters, in the sensor's frame.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from neophobe.data import Array
from neophobe.modalities.range import ScanGeometry

CAUCHY_SCALES_M = (0.3, 0.3, 0.3, 0.1, 0.1, 0.1)  # of the weights, for each iteration
ICP_STRIDE = 4  # beams
TOLERANCE_M, TOLERANCE_PER_M = 0.1, 0.03  # of a point's distance to a reference surface
MIN_RESIDUAL_SCALE = 0.12  # in tolerances
NO_RETURN_M = 300.0  # farther than any match, and small enough to square in float32


@dataclass(frozen=True, eq=False)
class Alignment:
    intrusion: Array  # (beams,) how far each point lies inside free space, relative to the scan's misfit
    expected_points: Array  # the returns of the best reference, in the scan's frame


def align_scan(ranges: Array, references: Array, geometry: ScanGeometry) -> Alignment:
    """Compare `ranges`, of shape (beams,), with `references`, of (n, beams). No return is infinite."""
    directions, is_return = geometry.compute_directions(len(ranges)), ranges < NO_RETURN_M
    points, targets = (
        np.where(is_return, ranges, 0) * directions,
        references.clip(max=NO_RETURN_M) * directions,
    )
    search = _NearestPointSearch(targets)
    rotations, translations = _run_icp(points[::ICP_STRIDE], is_return[::ICP_STRIDE], search)
    moved = points * rotations + translations
    gaps = abs(search.find_nearest(moved) - moved)
    residuals = gaps.min(axis=0) * is_return / (TOLERANCE_M + TOLERANCE_PER_M * abs(points))
    # Studentize: where the whole scan fits badly, as in an unvisited place, a misfit proves little.
    residual_scale = MIN_RESIDUAL_SCALE + (np.median(residuals[is_return]) if is_return.any() else 0)
    is_free = _look_up_free_range(moved, references, geometry) > abs(moved) + TOLERANCE_M
    best = np.argmin(np.minimum(gaps, TOLERANCE_M) @ is_return)
    expected_points = (targets[best, references[best] < NO_RETURN_M] - translations[best]) / rotations[best]
    return Alignment(np.log1p(residuals) * is_free.mean(axis=0) / residual_scale, expected_points)


class _NearestPointSearch:
    """Brute-force search in n point sets at once, which for a few hundred points is faster than k-d trees."""

    def __init__(self, targets: Array) -> None:
        self.targets = targets  # (n, points)
        self._terms = np.stack([-2 * targets.real, -2 * targets.imag, abs(targets) ** 2], axis=1)
        self._set_indices = np.arange(len(targets))[:, None]

    def find_nearest(self, points: Array) -> Array:
        """Return the nearest point of each set, for `points` of shape (n, queries)."""
        homogeneous = np.ones((*points.shape, 3), np.float32)
        homogeneous[..., 0], homogeneous[..., 1] = points.real, points.imag
        return self.targets[self._set_indices, (homogeneous @ self._terms).argmin(axis=2)]


def _run_icp(points: Array, is_return: Array, search: _NearestPointSearch) -> tuple[Array, Array]:
    """Return (n, 1) rotations and translations that move `points` onto each set, by point-to-point ICP."""
    rotations = np.ones((len(search.targets), 1), np.complex64)
    translations = np.zeros_like(rotations)
    for scale in CAUCHY_SCALES_M if is_return.sum() > 1 else ():
        moved = points * rotations + translations
        matches = search.find_nearest(moved)
        weights = is_return / (1 + (abs(matches - moved) / scale) ** 2)
        weights /= weights.sum(axis=1, keepdims=True)
        source_mean, target_mean = ((weights * side).sum(axis=1, keepdims=True) for side in (points, matches))
        covariance = (weights * (points - source_mean).conj() * (matches - target_mean)).sum(
            axis=1, keepdims=True
        )
        rotations = np.exp(1j * np.angle(covariance))
        translations = target_mean - rotations * source_mean
    return rotations, translations


def _look_up_free_range(points: Array, references: Array, geometry: ScanGeometry) -> Array:
    """Return how far each reference saw in the direction of its `points`; 0 outside its field of view."""
    beam_count = references.shape[1]
    increment = (geometry.last_angle - geometry.first_angle) / (beam_count - 1)
    beams = ((np.angle(points) - geometry.first_angle + increment / 2) % math.tau / increment).astype(int)
    free_ranges = np.zeros((len(references), beam_count + 1), np.float32)
    free_ranges[:, :-1] = references
    free_ranges[:, 1:-1] = np.minimum(references[:, 1:], references[:, :-1])
    free_ranges[:, :-2] = np.minimum(free_ranges[:, :-2], references[:, 1:])
    return np.take_along_axis(free_ranges, beams.clip(max=beam_count), axis=1)
