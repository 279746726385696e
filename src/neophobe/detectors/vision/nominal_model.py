"""The model of normal patches (k-means prototypes and a Gaussian), and the heat map of distances to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from neophobe.data import Array
from neophobe.detectors.kmeans import fit_kmeans
from neophobe.detectors.vision.encoder import EncoderSession
from neophobe.detectors.vision.heatmap import blur_patches
from neophobe.detectors.vision.tokens import MAX_WEIGHT, TOKEN_SCALE, dequantize_tokens, quantize_bank

KMEANS_ITERATIONS = 3  # more did not improve accuracy
SHRINKAGE = 0.03  # fraction of the mean variance that is added to every eigenvalue
GAUSSIAN_BLOCK = 1  # an index into OUTPUT_BLOCKS
SCALE_QUANTILE = 0.9
# Blur of the per-position quantiles, as fractions of the frame. A turning robot shifts the view sideways.
QUANTILE_SIGMA_Y, QUANTILE_SIGMA_X = 0.1, 0.25
MIN_RELATIVE_SCALE = 0.5  # of a position's contrast scale to the mean contrast scale


def fit_prototypes(tokens: Array, count: int, session: EncoderSession) -> Array:
    """Return a bank of up to `count` prototypes, by spherical k-means on shuffled (n, width) `tokens`."""

    def make_search(centres: Array) -> Callable[[Array], Array]:
        bank = quantize_bank(dequantize_tokens(centres))
        return lambda chunk: session.find_nearest(chunk, bank)[0]

    centres, _ = fit_kmeans(tokens, tokens[:count], KMEANS_ITERATIONS, make_search)
    return quantize_bank(dequantize_tokens(centres))


def compute_bank_distances(tokens: Array, banks: Sequence[Array], session: EncoderSession) -> list[Array]:
    """Return, for each block, the (patches,) cosine distances to the nearest prototype in its bank."""
    return [session.find_nearest(block, bank)[1] for block, bank in zip(tokens, banks, strict=True)]


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A Gaussian over one block's tokens, stored as a quantized whitening transform."""

    whitening_matrix: Array  # (TOKEN_WIDTH, TOKEN_WIDTH) int8
    scales: Array  # (TOKEN_WIDTH,) dequantize the products with that matrix
    whitened_mean: Array  # (TOKEN_WIDTH,)

    @staticmethod
    def compute_moments(tokens: Array) -> Array:
        """Return the Gram matrix of (n, TOKEN_WIDTH) `tokens` and a column of ones. Such matrices add up."""
        rows = np.hstack([dequantize_tokens(tokens), np.ones((len(tokens), 1), np.float32)])
        return (rows.T @ rows).astype(np.float64)

    @classmethod
    def fit(cls, moments: Array) -> Gaussian:
        mean = moments[-1, :-1] / moments[-1, -1]
        variances, axes = np.linalg.eigh(moments[:-1, :-1] / moments[-1, -1] - np.outer(mean, mean))
        # ZCA whitening gives columns of similar magnitude, which quantize well.
        whitening = axes / np.sqrt(variances.clip(0) + SHRINKAGE * variances.mean() + 1e-6) @ axes.T
        steps = np.abs(whitening).max(axis=0) / MAX_WEIGHT
        matrix = np.ascontiguousarray(np.rint(whitening / steps).astype(np.int8))
        return cls(
            matrix, (steps / TOKEN_SCALE).astype(np.float32), (mean @ matrix * steps).astype(np.float32)
        )

    def compute_distances(self, tokens: Array, session: EncoderSession) -> Array:
        """Return the (n,) squared Mahalanobis distances of (n, TOKEN_WIDTH) `tokens`."""
        products = session.compute_products(tokens, self.whitening_matrix).astype(np.float32)
        whitened = products * self.scales - self.whitened_mean
        return np.einsum("nw,nw->n", whitened, whitened)


@dataclass(frozen=True, eq=False)
class NominalPatchModel:
    banks: Sequence[Array]  # prototypes, by block
    gaussian: Gaussian
    gaussian_block: int = GAUSSIAN_BLOCK

    def compute_distances(self, tokens: Array, session: EncoderSession) -> Array:
        """Return (blocks + 1, patches) distances: to each block's prototypes, then to the Gaussian."""
        to_gaussian = self.gaussian.compute_distances(tokens[self.gaussian_block], session)
        return np.array([*compute_bank_distances(tokens, self.banks, session), to_gaussian], np.float32)


def compute_quantile_map(values: Array, valid_patches: Array, quantile: float) -> Array:
    """Return the blurred (grid, grid) `quantile` of `values` over their first axis, the frames."""
    grid_size = math.isqrt(len(valid_patches))
    quantiles = np.quantile(values, quantile, axis=0).ravel()
    return blur_patches(quantiles, valid_patches, QUANTILE_SIGMA_Y * grid_size, QUANTILE_SIGMA_X * grid_size)


@dataclass(frozen=True)
class HeatmapParameters:
    gaussian_weight: float = 0.15  # the Gaussian detects new kinds of object, and the prototypes small ones
    gaussian_cap: float = 2.0  # times the prototype distance, since lessons only add prototypes
    fine_sigma: float = 0.56  # in patches, as are the next two
    broad_sigma: float = 0.8
    surround_sigma: float = 2.0
    surround_weight: float = 0.8  # below 1, so that the contrast scale is never near 0
    contrast_weight: float = 0.35
    top_patch_count: int = 2  # averaged for a frame's score

    def compute_broad_and_contrast(
        self, distances: Array, median_distances: Array, valid_patches: Array, isolated: bool = False
    ) -> tuple[Array, Array]:
        """Return the blurred combined distance and its centre-surround contrast, each (..., grid, grid).

        A lighting change raises the first over large areas, whereas a small object raises the second.
        """
        scaled = distances / median_distances[:, None]
        to_prototypes = scaled[..., :-1, :].mean(axis=-2)
        to_gaussian = np.minimum(scaled[..., -1, :], self.gaussian_cap * to_prototypes)
        combined = (1 - self.gaussian_weight) * to_prototypes + self.gaussian_weight * to_gaussian
        fine, broad, surround = (
            blur_patches(combined, valid_patches, sigma)
            for sigma in (self.fine_sigma, self.broad_sigma, self.surround_sigma)
        )
        return broad, fine - self.surround_weight * (np.minimum(surround, 1) if isolated else surround)


@dataclass(frozen=True, eq=False)
class PatchScoreNormalizer:
    """Converts patch distances to a heat map, scaled by the statistics of held-out normal frames."""

    median_distances: Array  # (blocks + 1,)
    broad_scale: float
    contrast_scales: Array  # (grid, grid): large in clutter, and small on a bare floor
    parameters: HeatmapParameters

    @classmethod
    def fit(cls, distances: Array, valid_patches: Array) -> PatchScoreNormalizer:
        """Fit to the (frames, blocks + 1, patches) `distances` of held-out frames."""
        medians = np.maximum(np.median(distances[:, :, valid_patches], axis=(0, 2)), 1e-3)
        parameters = HeatmapParameters()
        broad, contrast = parameters.compute_broad_and_contrast(distances, medians, valid_patches)
        scales = compute_quantile_map(contrast, valid_patches, SCALE_QUANTILE)
        scales = np.maximum(scales, max(MIN_RELATIVE_SCALE * scales.ravel()[valid_patches].mean(), 1e-3))
        broad_scale = np.quantile(broad.reshape(len(distances), -1)[:, valid_patches], SCALE_QUANTILE)
        return cls(medians, max(float(broad_scale), 1e-3), scales.astype(np.float32), parameters)

    def compute_heatmap(self, distances: Array, valid_patches: Array, isolated: bool = False) -> Array:
        """Map (..., blocks + 1, patches) `distances` to (..., grid, grid) heat, typically under 1 if normal.

        With `isolated`, each patch is scored as if its surroundings were normal.
        """
        broad, contrast = self.parameters.compute_broad_and_contrast(
            distances, self.median_distances, valid_patches, isolated
        )
        weight = self.parameters.contrast_weight
        return np.maximum(
            (1 - weight) * broad / self.broad_scale + weight * contrast / self.contrast_scales, 0
        )

    def score_heatmap(self, heatmap: Array) -> float:
        """Return a frame's score: the mean of its highest patches."""
        count = self.parameters.top_patch_count
        return float(np.partition(heatmap, -count, axis=None)[-count:].mean())
