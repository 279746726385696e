"""The model of good episodes: nearest neighbors among their whitened statistics, and progress alignment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from neophobe.data import Array
from neophobe.detectors.episodes.summary import LEVEL_NAMES, STATISTIC_NAMES, STEP_COUNT, Summary

MAX_REFERENCES, MAX_PROGRESS_REFERENCES, MAX_PROGRESS_DIMENSIONS = 500, 32, 8
MAX_FEATURE = 1e6  # in standard deviations, so that a corrupt sample cannot overflow a distance


def _average(values: Array) -> Array:
    """Return the mean along axis 0 of the values that are not NaN, or 0 if there are none."""
    return np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1)


def _compute_variance(values: Array) -> Array:
    return _average((values - _average(values)) ** 2)


def _subsample(items: Sequence[Summary], max_count: int) -> list[Summary]:
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, max_count).astype(int))]


def compute_distances(queries: Array, references: Array) -> Array:
    """Return the (len(queries), len(references)) Euclidean distances."""
    squares = (queries**2).sum(axis=1)[:, None] + (references**2).sum(axis=1) - 2 * queries @ references.T
    return np.sqrt(np.maximum(squares, 0))


def measure_explained_variance(summaries: Sequence[Summary]) -> Array:
    """Return the fraction of each channel's variance over time that the mean episode explains.

    Episodes are resampled to a common length. The result is NaN for a channel that never varies.
    """
    positions = (np.arange(STEP_COUNT) + 0.5) / STEP_COUNT
    resampled = np.array([s.trajectory[(positions * len(s.trajectory)).astype(int)] for s in summaries])
    resampled = np.nan_to_num(resampled - resampled[:, :1])
    resampled -= resampled.mean(axis=1, keepdims=True)
    total = (resampled**2).mean(axis=(0, 1))
    return np.maximum(1 - resampled.var(axis=0, ddof=1).mean(axis=0) / np.where(total > 0, total, np.nan), 0)


@dataclass(frozen=True, eq=False)
class ChannelScaler:
    """Standardizes channels. A cumulative one, such as a battery's charge, counts from its initial value."""

    is_cumulative: Array  # (channels,) bool
    center: Array
    scale: Array

    @classmethod
    def fit(cls, summaries: Sequence[Summary]) -> ChannelScaler:
        means = np.array([summary.statistics[:4].mean(axis=0) for summary in summaries])
        initial_values = np.array([summary.initial_values for summary in summaries])
        within = _average(np.array([summary.statistics[len(LEVEL_NAMES)] for summary in summaries]) ** 2)
        # It moves mostly in one direction, and its level differs more between episodes than within one.
        changes = np.concatenate([np.diff(summary.trajectory, axis=0) for summary in summaries])
        is_monotonic = abs(_average(changes)) > _average(abs(changes)) / 2
        is_cumulative = is_monotonic & (_compute_variance(initial_values) > within)
        means = means - np.where(is_cumulative, initial_values, 0)
        center = _average(means)
        return cls(
            is_cumulative, center, np.sqrt(within + _compute_variance(means)) + 1e-6 * abs(center) + 1e-9
        )

    def get_offset(self, initial_values: Array) -> Array:
        return self.center + np.where(self.is_cumulative, initial_values, 0)

    def standardize(self, values: Array, initial_values: Array) -> Array:
        return ((values - self.get_offset(initial_values)) / self.scale).clip(-MAX_FEATURE, MAX_FEATURE)


@dataclass(frozen=True, eq=False)
class NeighborModel:
    """Scores an episode by its mean Mahalanobis distance to the nearest good episodes.

    The covariance of the standardized features is regularized by `ridge`, since they often outnumber the
    episodes.
    """

    scaler: ChannelScaler
    feature_center: Array  # (features,)
    feature_scale: Array
    references: Array  # (episodes, features) standardized
    ridge: float = 0.1
    neighbor_count: int = 3
    min_variation: float = 0.005  # of a channel's scale, added before a logarithm

    @classmethod
    def fit(cls, summaries: Sequence[Summary], min_spread: float = 0.05) -> NeighborModel:
        """`min_spread` is added to each feature's standard deviation, in units of its channel's scale."""
        summaries = _subsample(summaries, MAX_REFERENCES)
        model = cls(ChannelScaler.fit(summaries), np.zeros(1), np.ones(1), np.empty(0))
        features = np.array([model._extract_features(summary) for summary in summaries])
        scale = np.sqrt(_compute_variance(features)) + min_spread
        # The embeddings share a scale, at which they weigh as much as the signals do.
        signal_count = summaries[0].statistics.size
        if len(embedding_scale := scale[signal_count:]):
            embedding_scale[:] = np.linalg.norm(embedding_scale) / np.sqrt(max(signal_count, 1))
        model = replace(model, feature_center=_average(features), feature_scale=scale)
        return replace(model, references=model.standardize(summaries).astype(np.float32))

    def standardize(self, summaries: Sequence[Summary]) -> Array:
        """Return (len(summaries), features). The features of an absent stream are 0, their mean."""
        features = np.array([self._extract_features(summary) for summary in summaries])
        return np.nan_to_num((features - self.feature_center) / self.feature_scale)

    def to_statistics(self, features: Array, initial_values: Array) -> Array:
        """Invert `standardize` for one episode's (features,), and return `Summary.statistics`."""
        shape, scaler = (len(STATISTIC_NAMES), len(initial_values)), self.scaler
        values = (features * self.feature_scale + self.feature_center)[: np.prod(shape)].reshape(shape)
        levels, variation = np.split(values, [len(LEVEL_NAMES)])
        levels = levels * scaler.scale + scaler.get_offset(initial_values)
        return np.vstack([levels, (np.exp(variation) - self.min_variation).clip(0) * scaler.scale])

    def whiten(self, features: Array) -> Array:
        basis, shrinkage = self._principal_components
        return features - (features @ basis.T * shrinkage) @ basis

    def find_neighbors(self, features: Array) -> tuple[Array, Array]:
        """Return the (n, neighbor_count) indices of the nearest references, and the (n,) mean distances."""
        distances = compute_distances(self.whiten(features), self.whitened_references)
        indices = np.argsort(distances, axis=1)[:, : self.neighbor_count]
        return indices, np.take_along_axis(distances, indices, axis=1).mean(axis=1) + 1e-9

    @cached_property
    def whitened_references(self) -> Array:
        return self.whiten(self.references.astype(float))

    @cached_property
    def _principal_components(self) -> tuple[Array, Array]:
        """The references' principal axes, and the fraction by which whitening shortens each."""
        _, singular_values, basis = np.linalg.svd(self.references.astype(float), full_matrices=False)
        variances = singular_values**2 / max(len(self.references) - 1, 1)
        return basis, 1 - np.sqrt(self.ridge / (variances + self.ridge))

    def _extract_features(self, summary: Summary) -> Array:
        levels, variation = np.split(summary.statistics, [len(LEVEL_NAMES)])
        return np.concatenate(
            [
                self.scaler.standardize(levels, summary.initial_values).ravel(),
                np.log(variation / self.scaler.scale + self.min_variation).ravel(),
                summary.embeddings.ravel(),
            ]
        )


@dataclass(frozen=True, eq=False)
class ProgressModel:
    """Aligns a running episode to good ones by online dynamic time warping, at 0.5 to 2 times their speed.

    An episode that stalls, loops or runs backwards has no such alignment, and its cost rises.
    """

    projection: Array  # (channels, dimensions) of standardized channels, weighted by explained variance
    references: tuple[Array, ...]  # each (steps, dimensions)
    memory: float = 0.95  # of the cost, per step; with less, a path hides a stall by lagging from the start

    @classmethod
    def fit(cls, summaries: Sequence[Summary], scaler: ChannelScaler) -> ProgressModel:
        weights = np.nan_to_num(measure_explained_variance(summaries))
        trajectories = [
            np.nan_to_num(scaler.standardize(summary.trajectory, summary.initial_values))
            for summary in _subsample(summaries, MAX_PROGRESS_REFERENCES)
        ]
        basis = np.linalg.svd(np.concatenate(trajectories) * weights, full_matrices=False)[2]
        projection = (basis[:MAX_PROGRESS_DIMENSIONS] * weights).T
        return cls(projection, tuple(trajectory @ projection for trajectory in trajectories))

    def project(self, standardized: Array) -> Array:
        return np.nan_to_num(standardized) @ self.projection

    @cached_property
    def states(self) -> Array:
        """(references, half steps, dimensions). A shorter reference is padded with its final state."""
        length = max(map(len, self.references))
        padded = np.array([path[np.arange(length + 1).clip(max=len(path) - 1)] for path in self.references])
        halves = np.arange(2 * length)
        return (padded[:, halves // 2] + padded[:, (halves + 1) // 2]) / 2


class ProgressTracker:
    """The alignment of one episode."""

    def __init__(self, model: ProgressModel, is_excluded: Sequence[bool] | bool = False) -> None:
        """`is_excluded` marks the references that the episode may not be aligned to."""
        self._model = model
        self._squared_norms = (model.states**2).sum(axis=2)
        # The cost of the best path to each state, after 4 columns that no path reaches.
        self._costs = np.full((len(model.states), model.states.shape[1] + 4), np.inf)
        self._costs[:, 3] = np.where(np.all(is_excluded), 0, np.where(is_excluded, np.inf, 0))
        self.peak_costs: list[float] = []  # the highest cost up to each step

    def extend(self, states: Array) -> None:
        """Align further (steps, dimensions) states."""
        costs, memory = self._costs, self._model.memory
        for state in states:
            squares = self._squared_norms - 2 * self._model.states @ state + state @ state
            previous = np.minimum(
                np.minimum(costs[:, 3:-1], costs[:, 2:-2]), np.minimum(costs[:, 1:-3], costs[:, :-4])
            )
            previous[:, -1] = np.minimum(previous[:, -1], costs[:, -1])  # a path may wait at the end
            costs[:, 4:] = memory * previous + (1 - memory) * np.sqrt(np.maximum(squares, 0))
            costs[:, 3] = np.inf
            self.peak_costs.append(max([float(costs.min()), *self.peak_costs[-1:]]))
