"""Describes and draws the anomaly in a range image."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from PIL import Image

from neophobe.data import Array, Frame, RgbImage
from neophobe.detectors.protocol import Explanation
from neophobe.detectors.range.matching import NO_RETURN, Comparison, Grid
from neophobe.imaging.stills import encode_jpeg
from neophobe.modalities.range import (
    POINT_COLOR,
    RangeImage,
    choose_view_radius,
    draw_top_view,
    project_to_view,
    render_range_image,
)

CAUSES = ("closer than expected", "farther than expected", "no return", "object in free space")  # by evidence
EXPECTED_COLOR, ANOMALY_COLOR = (185, 185, 185), (220, 30, 30)
SCAN_HEAT_SIDE, SIGNATURE_SECTORS = 32, 8
FULL_CIRCLE_RAD = 6.2
MIN_HEAT_SCORE = 0.5  # below it, a heat map would be transparent


def compute_heat(
    image: RangeImage, comparison: Comparison, grid: Grid, weights: Array, score: float
) -> Array:
    """Return a heat map for the preview of `image`, whose maximum is `score`."""
    if score < MIN_HEAT_SCORE:
        return np.zeros((1, 1), np.float32)
    evidence = np.tensordot(weights, comparison.evidence, 1)
    evidence *= score / max(evidence.max(), 1e-9)
    if grid.geometry is None or not image.is_scan:
        return evidence
    ranges = np.where(np.isfinite(comparison.ranges), comparison.ranges, comparison.neighbors[0])[0]
    points = np.nan_to_num(ranges, posinf=0) * grid.geometry.compute_directions(len(ranges))
    positions = project_to_view(points, choose_view_radius(image.compute_points()))
    x, y = (positions * SCAN_HEAT_SIDE).astype(int).clip(0, SCAN_HEAT_SIDE - 1).T
    heat = np.zeros((SCAN_HEAT_SIDE, SCAN_HEAT_SIDE), np.float32)
    np.maximum.at(heat, (y, x), evidence[0])
    return heat


def explain_comparison(
    frame: Frame, comparison: Comparison, grid: Grid, weights: Array, heat: Array, hazard: str
) -> Explanation:
    """Explain the kind of evidence that contributes most to the score. `hazard` is a taught name, or ""."""
    kind = int((comparison.peaks * weights).argmax())
    evidence, residuals = comparison.evidence[kind], comparison.residuals[kind]
    is_raised = evidence >= evidence.max() / 2
    is_anomalous = is_raised & (residuals >= residuals[is_raised].max() / 2) | (evidence == evidence.max())
    # Of several separate anomalies, describe the one whose columns contain the peak.
    run_ids = np.cumsum(~is_raised.any(axis=0))
    if grid.geometry and grid.geometry.last_angle - grid.geometry.first_angle > FULL_CIRCLE_RAD:
        run_ids %= max(run_ids[-1], 1)  # an anomaly may cross the seam
    rows, columns = np.nonzero(is_anomalous & (run_ids == run_ids[evidence.max(axis=0).argmax()]))
    expected = np.quantile(comparison.neighbors, 0.5, axis=0, method="lower")
    distance, expected_distance = (
        _find_median_return(ranges[rows, columns]) for ranges in (comparison.ranges, expected)
    )
    facts: dict[str, Any] = {
        "cause": CAUSES[kind],
        "distance": None if kind == NO_RETURN else distance,
        "expected_distance": expected_distance,
        **({"hazard": hazard} if hazard else {}),
    }
    if geometry := grid.geometry:
        directions = geometry.compute_directions(grid.shape[1])
        center = directions[columns].mean() + 1e-3  # the offset makes a full circle point ahead
        facts["bearing"] = round(float(np.angle(center, deg=True)), 1)
        facts["width"] = round(float(np.ptp(np.angle(directions[columns] / center, deg=True))), 1)
        side = "left" if facts["bearing"] >= 0 else "right"
        location = f"at bearing {abs(facts['bearing']):.0f}° {side}, {max(facts['width'], 1):.0f}° wide"
        images = {"frame": _draw_scan(comparison, directions, expected[0], is_anomalous[0])}
    else:
        y, x = (
            np.median(indices) / length for indices, length in zip((rows, columns), grid.shape, strict=True)
        )
        facts["position"] = [round(float(x), 2), round(float(y), 2)]
        location = (
            f"at the {('top', 'middle', 'bottom')[int(3 * y)]} {('left', 'center', 'right')[int(3 * x)]}"
        )
        expected_image = Image.fromarray(render_range_image(RangeImage(expected))).resize(
            frame.rgb.shape[1::-1]
        )
        images = {"frame": frame.rgb, "expected": np.asarray(expected_image)}
    text = f"{hazard or CAUSES[kind]} {location}"
    text += "" if facts["distance"] is None else f", {distance:.2f} m away"
    text += " (expected no return)" if expected_distance is None else f" (expected {expected_distance:.2f} m)"
    signature = np.zeros((len(CAUSES), SIGNATURE_SECTORS))
    signature[kind] = evidence.max(axis=0).reshape(SIGNATURE_SECTORS, -1).max(axis=1) + 1e-9
    jpegs = {name: encode_jpeg(rgb, quality=90) for name, rgb in images.items()}
    return Explanation(
        text, facts, jpegs, None if geometry else heat, signature.ravel() / np.linalg.norm(signature)
    )


def _find_median_return(ranges: Array) -> float | None:
    median = float(np.quantile(ranges, 0.5, method="lower"))
    return round(median, 2) if math.isfinite(median) else None


def _draw_scan(comparison: Comparison, directions: Array, expected: Array, is_anomalous: Array) -> RgbImage:
    """Draw the scan over the expected one. An anomalous beam without a return is marked where one is due."""
    observed = comparison.ranges[0]
    marked = np.where(np.isfinite(observed), observed, expected)
    points, anomalous_points = (
        ranges[mask] * directions[mask]
        for ranges, mask in ((observed, np.isfinite(observed)), (marked, is_anomalous & np.isfinite(marked)))
    )
    radius = max(map(choose_view_radius, (comparison.expected_points, anomalous_points)))
    layers = [
        (comparison.expected_points, EXPECTED_COLOR, 3),
        (points, POINT_COLOR, 1),
        (anomalous_points, ANOMALY_COLOR, 2),
    ]
    return draw_top_view(layers, radius, legend=("expected", "measured", "anomalous"))
