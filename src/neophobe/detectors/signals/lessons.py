"""Lessons: corrections that apply to the normalized residuals, and leave the model unchanged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from neophobe.data import Array
from neophobe.detectors.kmeans import fit_kmeans
from neophobe.errors import NeophobeError

ScoreFunction: TypeAlias = Callable[[Array], Array]  # (n, views, columns) residuals to (n,) raw scores

TARGET_SCORE = 0.7  # of the threshold: a normal lesson lowers its rows to this, and no row further
RELATIVE_TOLERANCE = 0.15  # by which each residual of a repetition may differ
TOLERANCE_GAIN = 1.5  # a row gets a cluster's full tolerance if it has 1 / this of the cluster's centre
COVERAGE_BY_ROUND = (0.9, 0.98, 1.0, 1.0)  # the fraction of each cluster; later rounds cluster the remainder
MAX_NORMAL_CLUSTERS, MAX_HAZARD_CLUSTERS = 8, 4
COSINE_RAMP = 0.2  # above a hazard's minimum cosine, over which a row's match rises from 0 to its full value
TAUGHT_LEVEL_FACTOR, NORMAL_LEVEL_FACTOR = 0.7, 1.15  # a hazard's level, from its own and from normal rows


@dataclass(frozen=True, eq=False)
class NormalLesson:
    """Clusters of residuals to tolerate. Only the channels that they involve lose sensitivity."""

    centres: Array  # (clusters, views, columns)
    slack: Array  # the same shape: the added variance about each centre, as a multiple of the normal one
    floors: list[Array]  # for each earlier hazard, the levels at which it does not match the taught rows

    @classmethod
    def fit(
        cls, rows: Array, threshold: float, hazards: Sequence[HazardLesson], score: ScoreFunction
    ) -> NormalLesson:
        """`rows` is (n, views, columns)."""
        floors = [hazard.match(rows).max(axis=0) / 0.9 for hazard in hazards]
        lesson, target = cls(rows[:0].copy(), rows[:0].copy(), floors), TARGET_SCORE * threshold
        for coverage in COVERAGE_BY_ROUND:
            rows = rows[np.minimum(score(rows), lesson.compute_scores(rows, score)) > target]
            for cluster in _cluster_rows(rows, MAX_NORMAL_CLUSTERS):
                centre = cluster.mean(axis=0)
                variance = (cluster.var(axis=0) + (RELATIVE_TOLERANCE * centre) ** 2) * rows.shape[2]
                for gain in (0.25 * 1.5 ** np.arange(20)).tolist():
                    slack = gain / threshold**2 * variance
                    if np.quantile(score(_subtract_cluster(cluster, centre, slack)), coverage) <= target:
                        break
                lesson = cls(
                    np.vstack((lesson.centres, [centre])), np.vstack((lesson.slack, [slack])), floors
                )
        return lesson

    def compute_scores(self, rows: Array, score: ScoreFunction) -> Array:
        """Return the (n,) lowest raw score of each row after one cluster is subtracted from it."""
        clusters = zip(self.centres, self.slack, strict=True)
        scores = [score(_subtract_cluster(rows, *cluster)) for cluster in clusters]
        return np.min([np.full(len(rows), np.inf), *scores], axis=0)


def _subtract_cluster(rows: Array, centre: Array, slack: Array) -> Array:
    """Subtract from each view its projection on `centre`, up to all of it, and rescale by `slack`.

    The slack applies only in proportion to that projection, so that other faults are still detected.
    """
    weights = centre / (1 + slack)
    projections, norms = (
        np.einsum("nvc,vc->nv", rows, weights),
        np.einsum("vc,vc->v", centre, weights) + 1e-12,
    )
    fraction = (TOLERANCE_GAIN * projections.sum(axis=1) / norms.sum()).clip(0, 1)[:, None, None]
    return (rows - (projections / norms).clip(0, 1)[..., None] * centre) / np.sqrt(1 + fraction**2 * slack)


@dataclass(frozen=True, eq=False)
class HazardLesson:
    """Matched filters: a known direction is detectable at a smaller size than an arbitrary one."""

    name: str
    directions: Array  # (clusters, views * columns) unit vectors
    levels: Array  # (clusters,) the match that scores 1
    min_cosine: float  # between a row and a direction, under which they do not match

    @classmethod
    def fit(
        cls, name: str, rows: Array, normal_rows: Array, min_cosine: float, score: ScoreFunction
    ) -> HazardLesson:
        """`rows` and `normal_rows` are (n, views, columns)."""
        scores, directions, levels = score(rows), [], []
        rows, flat_normal = rows[scores >= np.median(scores)], normal_rows.reshape(len(normal_rows), -1)
        for cluster in (rows, *_cluster_rows(rows, MAX_HAZARD_CLUSTERS)):
            centre = cluster.mean(axis=0).ravel()
            direction = centre / (np.linalg.norm(centre) + 1e-12)
            match = cls(name, direction[None], np.ones(1), min_cosine).match
            # The normal rows are too few to show their tail, so 4 robust standard deviations bound it too.
            normal_tail = 4 * 1.48 * np.median(np.abs(flat_normal.astype(np.float64) @ direction))
            min_level = NORMAL_LEVEL_FACTOR * max(match(normal_rows).max(), normal_tail)
            if (median_match := np.median(match(cluster))) > min_level:
                directions.append(direction)
                levels.append(max(TAUGHT_LEVEL_FACTOR * median_match, min_level))
        if not levels:
            raise NeophobeError(
                f"The signals in that interval are like those of the normal runs, so the hazard '{name}'"
                " would raise false alarms. Select only the interval in which it is visible."
            )
        return cls(name, np.array(directions, np.float32), np.array(levels), min_cosine)

    def match(self, rows: Array) -> Array:
        """Return the (n, clusters) projections of `rows`, attenuated where their cosine is low."""
        flat = rows.reshape(len(rows), -1).astype(np.float64)
        projections = flat @ self.directions.T
        cosines = projections / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-12)
        return projections * ((cosines - self.min_cosine) / COSINE_RAMP).clip(0, 1)


def apply_lessons(
    lessons: Sequence[NormalLesson | HazardLesson], rows: Array, threshold: float, score: ScoreFunction
) -> tuple[Array, dict[int, str]]:
    """Return the (n,) scores of `rows` in units of `threshold`, and the names of matching hazards by row."""
    scores = score(rows) / threshold
    hazards = [lesson for lesson in lessons if isinstance(lesson, HazardLesson)]
    levels = [hazard.levels for hazard in hazards]
    for lesson in lessons:
        if isinstance(lesson, NormalLesson):
            levels[: len(lesson.floors)] = list(map(np.maximum, levels, lesson.floors))
            if (is_high := scores > TARGET_SCORE).any():
                lowered = lesson.compute_scores(rows[is_high], score) / threshold
                scores[is_high] = lowered.clip(TARGET_SCORE, scores[is_high])
    if not hazards:
        return scores, {}
    pairs = zip(hazards, levels, strict=True)
    matches = np.array([(hazard.match(rows) / level).max(axis=1) for hazard, level in pairs])
    best_matches, best_hazards = matches.max(axis=0), matches.argmax(axis=0)
    names = {row: hazards[best_hazards[row]].name for row in (best_matches >= 1).nonzero()[0].tolist()}
    return np.maximum(scores, best_matches), names


def _cluster_rows(rows: Array, max_count: int) -> list[Array]:
    """Split `rows` by k-means with farthest-point initialization."""
    if not len(rows):
        return []
    points = np.arcsinh(rows.reshape(len(rows), -1))  # so that a few extreme rows do not take every seed
    seeds, distances = [], np.linalg.norm(points, axis=1)
    for _ in range(min(max_count, len(rows) // 8 + 1)):
        seeds.append(points[distances.argmax()])
        distances = np.minimum(distances, np.linalg.norm(points - seeds[-1], axis=1))
    labels = fit_kmeans(points, np.array(seeds), iteration_count=8)[1]
    return [rows[labels == label] for label in np.unique(labels)]
