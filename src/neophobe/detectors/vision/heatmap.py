"""Operations on heat maps and patch masks, which are (grid, grid) arrays that cover a whole frame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from neophobe.data import Array, Focus
from neophobe.detectors.vision.tokens import dequantize_tokens

PEAK_FRACTION = 0.85  # patches above this fraction of the peak belong to its region
CANDIDATE_LEVEL = 0.8  # minimum heat of an object patch, relative to the threshold or the object's lower peak
REDETECTION_RATIO = 1.5  # of nominal to object distance, to find the object again after a jump or a gap


def blur_patches(values: Array, valid_patches: Array, sigma_y: float, sigma_x: float | None = None) -> Array:
    """Return the (..., grid, grid) Gaussian blur of (..., patches) `values`. Sigmas are in patches.

    This is a normalized convolution: invalid patches become 0 and do not affect their neighbours.
    """
    grid_size = math.isqrt(len(valid_patches))
    vertical, horizontal = (_build_blur_matrix(grid_size, sigma) for sigma in (sigma_y, sigma_x or sigma_y))
    weights = valid_patches.reshape(grid_size, grid_size).astype(np.float32)
    sums = vertical @ (values.reshape(*values.shape[:-1], grid_size, grid_size) * weights) @ horizontal
    return weights * sums / np.maximum(vertical @ weights @ horizontal, 1)


@cache
def _build_blur_matrix(grid_size: int, sigma: float) -> Array:
    offsets = (np.arange(grid_size)[:, None] - np.arange(grid_size)) / sigma
    return np.where(abs(offsets) < 4, np.exp(-0.5 * offsets**2), 0).astype(np.float32)


def find_top_patches(heatmap: Array, count: int) -> Array:
    """Return the flat indices of the `count` highest patches."""
    return np.argsort(-heatmap, axis=None, kind="stable")[:count]


def threshold_heatmap(heatmap: Array) -> Array:
    """Return a mask of the patches that reach the alarm threshold, 1.0, or PEAK_FRACTION of the peak."""
    return heatmap >= min(PEAK_FRACTION * heatmap.max(), 1.0)


def dilate_mask(mask: Array) -> Array:
    """Dilate `mask` with a 3x3 kernel."""
    padded = np.pad(mask, 1)
    rows = padded[:-2] | padded[1:-1] | padded[2:]
    return rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:]


def grow_region(seeds: Array, allowed: Array) -> Array:
    """Return the 8-connected components of the mask `allowed` that contain a patch of the mask `seeds`."""
    region = seeds & allowed
    while ((grown := dilate_mask(region) & allowed) != region).any():
        region = grown
    return region


def find_peak_region(heatmap: Array) -> Array:
    """Return the connected component of `threshold_heatmap` that contains the peak."""
    return grow_region(heatmap == heatmap.max(), threshold_heatmap(heatmap))


def rasterize_box(box: Sequence[float], grid_size: int) -> Array:
    """Return a mask of the patches whose centres are in `box`, enlarged to one patch if it is smaller."""
    centres = (np.arange(grid_size) + 0.5) / grid_size
    columns, rows = (
        np.abs(centres - (low + high) / 2) <= max(high - low, 1 / grid_size) / 2 + 1e-9
        for low, high in zip(box[:2], box[2:], strict=True)
    )
    return np.outer(rows, columns)


def compute_bounding_box(heatmap: Array) -> list[float]:
    """Return the left, top, right and bottom of the peak's region, as fractions of the frame."""
    rows, columns = np.nonzero(find_peak_region(heatmap))
    edges = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / len(heatmap)
    return edges.round(4).tolist()


def describe_box_position(box: list[float]) -> str:
    """Return a phrase such as "at the top left"."""
    left, top, right, bottom = box
    if (right - left) * (bottom - top) > 0.6:
        return "across the view"
    vertical = ("top", "", "bottom")[int((top + bottom) * 1.5)]
    horizontal = ("left", "", "right")[int((left + right) * 1.5)]
    return f"at the {f'{vertical} {horizontal}'.strip() or 'centre'}"


def track_object(
    focus: Focus,
    times: Sequence[float],
    tokens: Sequence[Array],
    heatmaps: Array,
    nominal_distances: Sequence[Array],
) -> Array:
    """Return a (frames, grid, grid) mask of the object that `focus` selects. `heatmaps` has that shape too.

    Labels propagate from frame to frame by nearest-neighbour matching between patches.
    `nominal_distances` is (frames, patches): the mean distance to the normal prototypes.
    """
    box_heat = heatmaps * rasterize_box(focus.box or (0, 0, 1, 1), heatmaps.shape[-1])
    anchor = int(
        box_heat.max(axis=(1, 2)).argmax()
        if focus.time is None
        else np.abs(np.subtract(times, focus.time)).argmin()
    )
    masks = np.zeros(heatmaps.shape, bool)
    masks[anchor] = (threshold_heatmap if focus.box else find_peak_region)(box_heat[anchor])
    candidates = heatmaps >= CANDIDATE_LEVEL * min(box_heat[anchor].max(), 1)
    for step, stop in (1, len(heatmaps)), (-1, -1):
        for index in range(anchor + step, stop, step):
            # Match against the previous frame too, so that other objects keep their background label.
            labelled = dequantize_tokens(np.concatenate([tokens[anchor], tokens[index - step]], axis=1))
            distances = 1 - (dequantize_tokens(tokens[index]) @ labelled.transpose(0, 2, 1)).mean(axis=0)
            is_match = (
                masks[[anchor, index - step]].ravel()[distances.argmin(axis=1)] & candidates[index].ravel()
            )
            ratios = is_match * nominal_distances[index] / distances.min(axis=1).clip(1e-3)
            ratios = ratios.reshape(masks[index].shape)
            # Grow from the previous position or the best match only, to exclude similar objects elsewhere.
            seeds = dilate_mask(masks[index - step]) | (ratios >= max(ratios.max(), REDETECTION_RATIO))
            masks[index] = grow_region(seeds, ratios > 1)
    return masks
