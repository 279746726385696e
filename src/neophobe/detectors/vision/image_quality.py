"""Detects dark, blurred and hazy frames from their pixels, since the encoder is trained to ignore these."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from neophobe.data import Array, Frame
from neophobe.detectors.vision.encoder import Encoder

QUALITY_FAULTS = ("dark or blinded", "blurred", "hazy")  # one for each quality metric
# A training frame is degraded if a log metric is this many log drop factors below the recordings' median
# lower quartile. Real normal frames stayed under 1.1.
DEGRADED_DROP = 1.25


@dataclass(frozen=True)
class ImageQualityCheck:
    drop_factors: tuple[float, ...] = (4.0, 1.8, 1.43)  # below the baseline's low, at which a metric scores 1
    image_side: int = 112  # pixels; coarse enough that a camera of half the resolution does not seem blurred
    grace_period_s: float = 0.0  # for which degraded frames are tolerated

    def measure(self, frame: Frame, encoder: Encoder) -> Array:
        """Return the quality metrics: the logs of contrast, sharpness, and contrast over brightness."""
        rgb = encoder.get_resized_image(frame)
        valid = Image.fromarray(encoder.valid_patches.reshape(encoder.grid_size, -1))
        image = Image.fromarray(rgb).convert("L").reduce(round(len(rgb) / self.image_side))
        cumulative = np.cumsum(image.histogram(valid.resize(image.size)))
        low, high = np.searchsorted(cumulative, [0.01 * cumulative[-1], 0.99 * cumulative[-1]]).tolist()
        contrast = high - low + 1
        sharpness = _compute_laplacian_rms(image, valid) / _compute_laplacian_rms(image.reduce(4), valid)
        return np.log([contrast, sharpness, contrast / (high + 1)])

    def score(self, metrics: Array, baseline: Array) -> tuple[float, str]:
        """Return the worst metric's score, 0 at the baseline's median and 1 at the limit, and its fault."""
        low, median = baseline
        scores = (median - metrics) / (median - low + np.log(self.drop_factors))
        return float(scores.max()), QUALITY_FAULTS[scores.argmax()]


def _compute_laplacian_rms(image: Image.Image, valid: Image.Image) -> float:
    grey = np.asarray(image, np.float32)
    laplacian = 4 * grey[1:-1, 1:-1] - grey[2:, 1:-1] - grey[:-2, 1:-1] - grey[1:-1, 2:] - grey[1:-1, :-2]
    is_valid = np.asarray(valid.resize(image.size))[1:-1, 1:-1]
    return float(np.sqrt(np.mean((laplacian * is_valid) ** 2))) + 0.5  # gives a flat image a sharpness of 1


def compute_quality_baseline(metrics: Array) -> Array:
    """Return the (2, faults) 1st percentiles and medians of normal (frames, faults) `metrics`."""
    return np.quantile(metrics, [0.01, 0.5], axis=0)


def find_degraded_frames(metrics: Array, runs: Array, places: Array) -> Array:
    """Return a (frames,) mask of the training frames whose (frames, faults) `metrics` are far too low.

    Each place has a separate reference, since a cellar may be darker than a yard.
    """
    degraded = np.zeros(len(runs), bool)
    max_drops = DEGRADED_DROP * np.log(ImageQualityCheck.drop_factors)
    for rows in (places == place for place in np.unique(places)):
        quartiles = [
            np.quantile(metrics[rows & (runs == run)], 0.25, axis=0) for run in np.unique(runs[rows])
        ]
        reference = np.quantile(quartiles, 0.5, axis=0, method="higher")
        degraded[rows] = (reference - metrics[rows] > max_drops).any(axis=1)
    return degraded & (degraded.mean() <= 0.75)  # otherwise the reference is not representative


def measure_degraded_durations(degraded: Array, runs: Array, times: Array) -> Array:
    """Return (frames,) seconds between the good frames around each degraded frame, and 0 for good frames."""
    durations = np.zeros(len(runs))
    for rows in (np.flatnonzero(runs == run) for run in np.unique(runs[degraded])):
        edges = np.flatnonzero(np.diff(degraded[rows], prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            durations[rows[start:stop]] = (
                times[rows[min(stop, len(rows) - 1)]] - times[rows[max(start - 1, 0)]]
            )
    return durations


def estimate_grace_period(durations: Array, runs: Array) -> float:
    """Return twice the median of each run's longest degradation, such as while the exposure settles."""
    longest = [durations[runs == run].max() for run in np.unique(runs)]
    return 2 * float(np.quantile(longest, 0.5, method="lower")) if len(longest) > 1 else 0.0
