"""The two statistical models of normal rows: a locally calibrated regression, and a Gaussian mixture."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from neophobe.data import Array
from neophobe.detectors.kmeans import fit_kmeans
from neophobe.detectors.signals.filters import impute_gaussian

MAX_CELLS, MIN_ROWS_PER_CELL, NEIGHBOUR_COUNT = 512, 6, 3
PRIOR_ROWS = 5  # the weight of the pooled variance in a cell's variance
RIDGE = 1e-3
MISSING_VARIANCE_FACTOR = 32  # an imputation error persists, so smoothing does not reduce it
MAX_COMPONENTS, MIN_ROWS_PER_FEATURE, MAX_MIXTURE_ROWS = 8, 3, 6000


def _select_training_rows(features: Array) -> Array:
    """Return the complete rows if they are over a tenth of all, and otherwise all rows. NaN becomes 0."""
    is_missing = np.isnan(features)
    is_complete = ~is_missing[:, ~is_missing.all(axis=0)].any(axis=1)
    return np.nan_to_num(features[is_complete] if is_complete.mean() > 0.1 else features).astype(np.float64)


@dataclass(frozen=True, eq=False)
class LocalRegression:
    """Linear residuals of a state, standardized by their mean and variance in the nearest k-means cells.

    A state has each column's value and then its recent mean. A column has four residuals: of a ridge
    regression on the other values, of one on the whole state, the value itself, and of a regression on the
    other columns' values and means. The last is the most specific to a lasting error in its column.
    """

    weights: Array  # (2 * columns, 4 * columns) from a state to its residuals
    centres: Array  # (cells, 2 * columns)
    variances: Array  # (cells, 4 * columns) of the residuals

    @classmethod
    def fit(cls, states: Array, noise_variances: Array) -> LocalRegression:
        """`states` is (n, 2 * columns), in random order. `noise_variances` is a (columns,) lower bound."""
        states, count = _select_training_rows(states), len(noise_variances)
        covariance, weights = np.cov(states.T, bias=True), np.tile(np.eye(2 * count, count), 4)
        for residual, size in enumerate((count, 2 * count)):
            block = covariance[:size, :size]
            ridge = block.diagonal() * size / len(states) + RIDGE + np.resize(noise_variances, size)
            precision = np.linalg.inv(block + np.diag(ridge))
            weights[:size, residual * count :][:, :count] = (precision / precision.diagonal())[:, :count]
        # Marginalize each column's own mean out of the precision of the whole state.
        marginal = precision[:, :count] - (precision / precision.diagonal())[:, count:] * precision.diagonal(
            count
        )
        weights[:, 3 * count :] = marginal / marginal.diagonal()
        seeds = states[: min(MAX_CELLS, len(states) // MIN_ROWS_PER_CELL + 1)]
        centres, labels = fit_kmeans(states.astype(np.float32), seeds, iteration_count=3)
        squares = np.square((states - centres[labels]) @ weights)
        sizes, sums = np.bincount(labels), np.column_stack([np.bincount(labels, c) for c in squares.T])
        variances = (sums + PRIOR_ROWS * squares.mean(axis=0)) / (sizes + PRIOR_ROWS)[:, None]
        used = np.flatnonzero(sizes)
        return cls(weights, centres[used], (variances[used] + np.tile(noise_variances, 4)).astype(np.float32))

    def compute_residuals(self, states: Array, is_suspect: Array | bool = False) -> tuple[Array, Array]:
        """Return the (n, 4 * columns) residuals and their standard deviations. NaN in `states` is missing.

        The search for neighbours also ignores the elements that the mask `is_suspect` selects.
        """
        is_missing, (projection, squares, statistics) = np.isnan(states), self._lookup_tables
        states, is_ignored = np.where(is_missing, 0.0, states), is_missing | is_suspect
        incomplete = is_ignored.any(axis=1).nonzero()[0]
        distances = (states * ~is_ignored) @ projection[:-1]
        distances += projection[-1]
        distances[incomplete] -= is_ignored[incomplete] @ squares
        cells = np.empty((min(NEIGHBOUR_COUNT, len(self.centres)), len(states)), np.intp)
        for nearest in cells:
            distances[np.arange(len(states)), distances.argmin(axis=1, out=nearest)] = np.inf
        means, moments = statistics[cells].mean(axis=0).swapaxes(0, 1)
        variances = moments - means**2  # within the cells, plus between them
        if len(incomplete):  # use the cells' values, and propagate the distance to them as their error
            centres, is_missing = self.centres[cells[:, incomplete]].mean(axis=0), is_missing[incomplete]
            states[incomplete] += centres * is_missing
            errors = np.square(states[incomplete] - centres).sum(axis=1) / (~is_missing).sum(axis=1).clip(1)
            variances[incomplete] += (
                MISSING_VARIANCE_FACTOR * (errors[:, None] * is_missing) @ self.weights**2
            )
        return states @ self.weights - means, np.sqrt(variances)

    @cached_property
    def _lookup_tables(self) -> tuple[Array, Array, Array]:
        """The terms of the squared distances to the cells, and their residuals' first and second moments."""
        centres = self.centres.astype(np.float64)
        means, squares = centres @ self.weights, np.square(centres.T)
        projection = np.ascontiguousarray(np.vstack((-2 * centres.T, squares.sum(axis=0))))
        return projection, squares, np.stack((means, self.variances + means**2), axis=1)


@dataclass(frozen=True, eq=False)
class GaussianMixture:
    """Gaussians with full covariances, fitted by hard EM and shrunk towards their pooled covariance."""

    is_used: Array  # (features,) false for those that were rarely available in training
    means: Array  # (components, used features)
    whitening: Array  # (components, used features, used features) symmetric roots of the precisions

    @classmethod
    def fit(cls, features: Array, noise_variances: Array) -> GaussianMixture:
        """`features` is (n, features), in random order. `noise_variances` is a (features,) lower bound."""
        availability = np.mean(~np.isnan(features), axis=0)
        is_used = availability >= availability.max() / 10
        rows = _select_training_rows(features[:MAX_MIXTURE_ROWS, is_used])
        count, width = rows.shape
        seeds = rows[: np.clip(count // (MIN_ROWS_PER_FEATURE * width), 1, MAX_COMPONENTS)]
        labels = fit_kmeans(rows.astype(np.float32), seeds, iteration_count=5)[1]
        for _ in range(2):
            clusters = [rows[labels == label] for label in np.unique(labels)]
            sizes, means = np.array(list(map(len, clusters))), np.array([c.mean(axis=0) for c in clusters])
            scatters = np.array([(c - mean).T @ (c - mean) for c, mean in zip(clusters, means, strict=True)])
            pooled = scatters.sum(axis=0) / count * (1 + np.eye(width) * width / count)
            covariances = (scatters + 2 * width * pooled) / (sizes + 2 * width)[:, None, None]
            variances, axes = np.linalg.eigh(covariances + np.diag(noise_variances[is_used]))
            whitening = axes / np.sqrt(variances)[:, None] @ axes.swapaxes(1, 2)
            penalties = np.log(variances).sum(axis=1) - 2 * np.log(sizes)
            labels = (np.square((rows - means[:, None]) @ whitening).sum(axis=2).T + penalties).argmin(axis=1)
        return cls(is_used, means.astype(np.float32), whitening.astype(np.float32))

    def compute_residuals(self, features: Array) -> Array:
        """Return the (n, features) whitened offsets from the nearest component. Missing features give 0."""
        offsets = features[:, self.is_used].astype(np.float32) - self.means[:, None]
        is_missing = np.isnan(offsets[0])
        if len(rows := np.flatnonzero(is_missing.any(axis=1))):
            offsets[:, is_missing.all(axis=1)] = 0.0
            for component, precision in zip(offsets, self._precisions, strict=True):
                component[rows] = impute_gaussian(component[rows], precision)
        whitened, residuals = offsets @ self.whitening, np.zeros(features.shape)
        nearest = np.einsum("knf,knf->kn", whitened, whitened).argmin(axis=0)
        residuals[:, self.is_used] = whitened[nearest, np.arange(len(features))] * ~is_missing
        return residuals

    @cached_property
    def _precisions(self) -> Array:
        return self.whitening.astype(np.float64) @ self.whitening
