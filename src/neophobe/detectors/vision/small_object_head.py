"""A linear head that detects small objects, such as cables, which barely change a patch's distance.

It is a ridge regression from a patch's tokens to whether a shape covers the patch. The training examples are
normal frames with random shapes pasted in.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter

from neophobe.data import Array, RgbImage
from neophobe.detectors.holdout import NO_FOLD, CrossValidation
from neophobe.detectors.vision.encoder import EncoderSession
from neophobe.detectors.vision.gallery import select_spaced_indices
from neophobe.detectors.vision.nominal_model import PatchScoreNormalizer, compute_quantile_map
from neophobe.detectors.vision.tokens import (
    PATCH_SIDE,
    TOKEN_SCALE,
    TOKEN_WIDTH,
    ZERO_POINT,
    dequantize_tokens,
)
from neophobe.detectors.vision.training_frames import FrameStore

RIDGE = 0.1  # fraction of the mean variance that is added to the covariance's diagonal
FRAMES_PER_EXAMPLE, MIN_EXAMPLES, MAX_EXAMPLES = 3, 32, 256
EXAMPLE_BATCH_SIZE = 16
CLUTTER_QUANTILE = 0.99
LIMIT_QUANTILE = 0.999  # so that the head adds a tenth to the frames above the distances' 99th percentile
MIN_LIMIT = 0.75  # where a normal patch is 0 and a pasted patch 1; short runs underestimate the tail

SHAPES_PER_EXAMPLE = 4
STROKE_WIDTHS, POLYGON_RADII = (0.08, 0.4), (0.25, 1.3)  # ranges, in patches
OVERSAMPLING = 2  # for antialiasing
MIN_PIXEL_CHANGE = 3.0  # mean change of a patch, in levels of 255, for a positive label


@dataclass(frozen=True, eq=False)
class SmallObjectHead:
    weights: Array  # (blocks, TOKEN_WIDTH, 1) float32, for quantized tokens
    offsets: Array  # (patches,)

    @staticmethod
    def compute_moments(tokens: Array, labels: Array) -> Array:
        """Return the Gram matrix of (blocks, n, width) `tokens`, (n,) `labels` and a column of ones."""
        ones = np.ones(len(labels), np.float32)
        rows = np.column_stack([*dequantize_tokens(tokens), np.float32(labels), ones])
        with np.errstate(invalid="ignore"):  # NumPy 1.25 warns here, although every value is finite
            return rows.T @ rows

    @classmethod
    def fit(cls, moments: Array, patch_count: int) -> SmallObjectHead:
        """Solve the regression, scaled so that the mean output is 0 on normal and 1 on pasted patches."""
        means = moments[-1, :-1] / moments[-1, -1]
        covariance = moments[:-1, :-1] / moments[-1, -1] - np.outer(means, means)
        token_covariance, label_covariance, label_mean = covariance[:-1, :-1], covariance[-1, :-1], means[-1]
        diagonal = np.diag_indices_from(token_covariance)
        token_covariance[diagonal] += RIDGE * token_covariance.diagonal().mean() + 1e-9
        weights = np.linalg.solve(token_covariance, label_covariance)
        weights *= label_mean * (1 - label_mean) / max(weights @ label_covariance, 1e-9)
        offset = label_mean - weights @ (means[:-1] + ZERO_POINT / TOKEN_SCALE)
        return cls(
            (weights / TOKEN_SCALE).reshape(-1, TOKEN_WIDTH, 1), np.full(patch_count, offset, np.float32)
        )

    def rescale(self, gain: float, baseline: Array) -> SmallObjectHead:
        """Return a head whose output is `gain` * (output - `baseline`), for a (patches,) `baseline`."""
        return SmallObjectHead(gain * self.weights, (gain * (self.offsets - baseline)).astype(np.float32))

    def score_patches(self, tokens: Array, valid_patches: Array) -> Array:
        """Return a frame's (patches,) scores, which are 0 on invalid patches."""
        return valid_patches * ((tokens.astype(np.float32) @ self.weights).sum(axis=0)[:, 0] + self.offsets)


def train_heads(
    folds: Array,
    store: FrameStore,
    session: EncoderSession,
    normalizer: PatchScoreNormalizer,
    limit_score: float,
    progress: Callable[[float], None],
) -> dict[int, SmallObjectHead]:
    """Return the head trained without each fold, and under NO_FOLD the head of all; none for few frames.

    `folds` is (frames,), with NO_FOLD for frames to skip. The heads are scaled so that their held-out
    LIMIT_QUANTILE scores `limit_score`.
    """
    frame_indices, valid_patches = np.flatnonzero(folds != NO_FOLD), session.encoder.valid_patches
    example_count = min(len(frame_indices) // FRAMES_PER_EXAMPLE, MAX_EXAMPLES)
    if example_count < MIN_EXAMPLES:
        return {}
    fold_moments, done_count = [], 0
    for indices in (np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)):
        selected = indices[
            select_spaced_indices(len(indices), -(-example_count * len(indices) // len(frame_indices)))
        ]
        batch_moments = []
        for batch in np.split(selected, range(EXAMPLE_BATCH_SIZE, len(selected), EXAMPLE_BATCH_SIZE)):
            progress(done_count / example_count)
            batch_moments.append(_compute_example_moments(batch, done_count, store, session))
            done_count += len(batch)
        fold_moments.append(np.sum(batch_moments, axis=0))
    total_moments = np.sum(fold_moments, axis=0)

    def fit_head(training_mask: Array) -> SmallObjectHead:
        held_out = sum(fold_moments[fold] for fold in np.unique(folds[frame_indices[~training_mask]]))
        return SmallObjectHead.fit(total_moments - held_out, len(valid_patches))

    validation = CrossValidation(folds[frame_indices], fit_head)
    patch_scores = validation.predict(
        lambda head, rows: np.array(
            [head.score_patches(store.read_tokens(index), valid_patches) for index in frame_indices[rows]]
        )
    )
    clutter = compute_quantile_map(patch_scores, valid_patches, CLUTTER_QUANTILE).ravel()
    clutter = valid_patches * (clutter - clutter[valid_patches].mean())
    limit = np.quantile(
        [normalizer.score_heatmap(scores - clutter) for scores in patch_scores], LIMIT_QUANTILE
    )
    gain = limit_score / max(float(limit), MIN_LIMIT)
    return {
        fold: validation.get_model(fold).rescale(gain, clutter)
        for fold in (NO_FOLD, *range(len(fold_moments)))
    }


def _compute_example_moments(indices: Array, seed: int, store: FrameStore, session: EncoderSession) -> Array:
    def generate_example(position: int) -> tuple[Array, Array]:
        """Return the tokens and labels of every positive patch, and of a random half of the negative ones."""
        rng = np.random.default_rng(seed + position)
        image, labels = paste_shapes(augment_image(store.read_image(indices[position]), rng), rng)
        selected = (labels == 1) | (labels == 0) & (rng.random(len(labels)) < 0.5)
        selected &= session.encoder.valid_patches
        return session.encode_image(image)[:, selected], labels[selected]

    tokens, labels = zip(*session.cores.map(generate_example, range(len(indices))), strict=True)
    return SmallObjectHead.compute_moments(np.concatenate(tokens, axis=1), np.concatenate(labels))


def augment_image(image: RgbImage, rng: Generator) -> RgbImage:
    """Apply a random crop, horizontal flip, gamma, gain and tint to a square `image`."""
    side = len(image)
    crop_size = side * rng.uniform(0.7, 1, 2)
    corner = (side - crop_size) * rng.random(2)
    crop = Image.fromarray(image).resize(
        (side, side), Image.Resampling.BICUBIC, (*corner, *corner + crop_size)
    )
    levels = (np.asarray(crop, np.float32)[:, :: rng.choice([-1, 1])] / 255) ** rng.uniform(0.7, 1.4)
    tint = 1.0 if _is_greyscale(image) else rng.uniform(0.88, 1.12, 3)
    return np.clip(255 * levels * rng.uniform(0.7, 1.25) * tint, 0, 255).astype(np.uint8)


def paste_shapes(image: RgbImage, rng: Generator) -> tuple[RgbImage, Array]:
    """Return `image` with random shapes, and (patches,) labels: 1 changed, 0 unchanged, -1 ambiguous."""
    grid_size, canvas_side = len(image) // PATCH_SIDE, OVERSAMPLING * len(image)
    result = image.astype(np.float32)
    for _ in range(SHAPES_PER_EXAMPLE):
        canvas = Image.new("L", (canvas_side, canvas_side))
        (_draw_stroke if rng.random() < 0.35 else _draw_polygon)(ImageDraw.Draw(canvas), canvas_side, rng)
        alpha = canvas.reduce(OVERSAMPLING).filter(ImageFilter.GaussianBlur(rng.uniform(0.2, 0.8)))
        result += np.asarray(alpha, np.float32)[..., None] / 255 * (_generate_texture(image, rng) - result)
    changes = np.abs(result - image).max(axis=2).reshape(grid_size, PATCH_SIDE, grid_size, PATCH_SIDE)
    changes = changes.mean(axis=(1, 3)).ravel()
    return np.rint(result).astype(np.uint8), np.select([changes >= MIN_PIXEL_CHANGE, changes > 0], [1, -1], 0)


def _draw_stroke(draw: ImageDraw.ImageDraw, side: int, rng: Generator) -> None:
    """Draw a curve whose heading is a random walk."""
    headings = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, rng.uniform(0.02, 0.3), 24))
    steps = np.column_stack([np.cos(headings), np.sin(headings)]) * side * rng.uniform(0.2, 0.9) / 24
    path = np.cumsum(steps, axis=0)
    path += side * rng.uniform(0.1, 0.9, 2) - path.mean(axis=0)
    draw.line(path.ravel().tolist(), 255, round(_sample_size(STROKE_WIDTHS, rng)), "curve")


def _draw_polygon(draw: ImageDraw.ImageDraw, side: int, rng: Generator) -> None:
    """Draw a polygon whose vertices lie on a random ellipse. Points are complex numbers."""
    vertex_count = rng.integers(4, 12)
    angles = 2 * np.pi * (np.arange(vertex_count) + rng.random(vertex_count)) / vertex_count
    elongation, rotation = rng.uniform(1, 1.7), np.exp(1j * rng.uniform(0, np.pi))
    vertices = (elongation * np.cos(angles) + 1j * np.sin(angles) / elongation) * rotation
    vertices = vertices * _sample_size(POLYGON_RADII, rng) + side * complex(*rng.uniform(0.05, 0.95, 2))
    draw.polygon(np.column_stack([vertices.real, vertices.imag]).ravel().tolist(), 255)


def _sample_size(range_in_patches: tuple[float, float], rng: Generator) -> float:
    """Return a log-uniform size in canvas pixels."""
    return OVERSAMPLING * PATCH_SIDE * math.exp(rng.uniform(*np.log(range_in_patches)))


def _generate_texture(image: RgbImage, rng: Generator) -> Array:
    """Return a random colour blended with a transposed and shifted copy of `image`."""
    saturation = 0.0 if _is_greyscale(image) else rng.random()
    colour = rng.uniform(0.05, 1) * float(image.max()) * (1 - saturation * rng.random(3))
    texture = np.roll(image.transpose(1, 0, 2), rng.integers(len(image), size=2), (0, 1))
    texture_weight = np.float32(rng.uniform(0, 0.6))
    return (1 - texture_weight) * colour.astype(np.float32) + texture_weight * texture


def _is_greyscale(image: RgbImage) -> bool:
    return bool(np.ptp(image[::PATCH_SIDE, ::PATCH_SIDE], axis=2).mean() < 2)
