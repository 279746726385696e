"""Robust mean scores and channel deviations of a recording, from which the fleet trend is computed."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from neophobe.data import SIGNALS, Array
from neophobe.engine.pipeline import StepResult
from neophobe.health.coverage import CoverageGap

CLIP_LEVEL = 3.0  # in thresholds or half band widths
TRIMMED_BIN_COUNT = 2  # of each channel, so that one collision does not look like wear
MAX_BIN_COUNT = 512


@dataclass(frozen=True)
class DetectorLevel:
    detector: str
    stream: str
    mean: float | None  # None if its stream was never healthy
    highest: float


@dataclass(frozen=True)
class Levels:
    detectors: Sequence[DetectorLevel] = ()
    channels: Mapping[str, float] = field(default_factory=dict)


class _BinnedMeans:
    """Sums values in time bins, so that intervals can be excluded afterwards.

    Bins are 1 s wide. The width doubles whenever there are more than `MAX_BIN_COUNT`, which bounds memory.
    """

    def __init__(self) -> None:
        self._width_s = 1.0
        self._bins: dict[int, Array] = {}  # (2, columns) sums and counts, by bin index

    def add(self, times: Array, values: Array) -> None:
        """Add sorted (n,) `times` and (n, columns) `values`, in which NaN is missing."""
        indices, starts = np.unique((times // self._width_s).astype(int), return_index=True)
        is_known = ~np.isnan(values)
        totals = np.add.reduceat(np.stack((np.where(is_known, values, 0.0), is_known), axis=1), starts)
        for index, total in zip(indices.tolist(), totals, strict=True):
            self._bins[index] = self._bins.get(index, 0.0) + total
        while len(self._bins) > MAX_BIN_COUNT:
            narrow_bins, self._bins, self._width_s = self._bins, {}, 2 * self._width_s
            for index, total in narrow_bins.items():
                self._bins[index // 2] = self._bins.get(index // 2, 0.0) + total

    def compute_means(self, gaps: Sequence[CoverageGap], max_trimmed: int = 0) -> list[float]:
        """Return each column's mean outside `gaps`, or NaN if it has no values there.

        Each column's `max_trimmed` highest bins are excluded too, up to a third of the bins.
        """
        starts, bins = np.array(list(self._bins)) * self._width_s, np.array(list(self._bins.values()))
        is_healthy = np.ones(len(bins), bool)
        for gap in gaps:
            is_healthy &= (starts + self._width_s <= gap.start) | (starts > (gap.end or math.inf))
        bins = bins[is_healthy]
        bins = np.take_along_axis(bins, np.argsort(-bins[:, :1], axis=0, kind="stable"), axis=0)
        trimmed = bins[min(max_trimmed, len(bins) // 3) :].sum(axis=0)
        sums, counts = np.where(trimmed[1] > 0, trimmed, bins.sum(axis=0))
        return (sums / np.where(counts, counts, np.nan)).round(4).tolist()


class LevelMeter:
    """A sink that accumulates `Levels`."""

    def __init__(self) -> None:
        self._scores: dict[tuple[str, str], _BinnedMeans] = {}
        self._maxima: dict[tuple[str, str], float] = {}
        self._channels: Sequence[str] = ()
        self._deviations = _BinnedMeans()

    def __call__(self, step: StepResult) -> None:
        for rows in (rows for rows in step.rows if rows.role):
            key, scores = (rows.detector, rows.stream), rows.scores
            clipped = np.minimum(scores.values, CLIP_LEVEL)[:, None]
            self._scores.setdefault(key, _BinnedMeans()).add(scores.times, clipped)
            self._maxima[key] = max(self._maxima.get(key, 0.0), float(scores.values.max()))
            if scores.bands:
                bands = scores.bands()
                self._channels = bands.channels
                self._deviations.add(scores.times, np.minimum(bands.deviation, CLIP_LEVEL))

    def compute_levels(
        self,
        gaps: Sequence[CoverageGap] = (),
        signal_streams: Collection[str] = (),
        frame_streams: Collection[str] = (),
    ) -> Levels:
        """Return the levels outside the unexcused `gaps` of each detector's input.

        A gap in any of `signal_streams` applies to all channels, because each is predicted from the others.
        """

        def select_gaps(stream: str) -> list[CoverageGap]:
            streams = {"", stream, *(() if stream in frame_streams else (SIGNALS, *signal_streams))}
            return [gap for gap in gaps if gap.stream in streams and not gap.excused]

        detectors = []
        for key, scores in self._scores.items():
            (mean,) = scores.compute_means(select_gaps(key[1]))
            detectors.append(
                DetectorLevel(*key, None if math.isnan(mean) else mean, round(self._maxima[key], 4))
            )
        means = (
            self._deviations.compute_means(select_gaps(SIGNALS), TRIMMED_BIN_COUNT) if self._channels else []
        )
        channels = zip(self._channels, means, strict=True)
        return Levels(detectors, {name: mean for name, mean in channels if not math.isnan(mean)})
