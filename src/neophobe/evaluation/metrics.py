"""Metrics of how well scores separate faults from normal data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neophobe.data import Array


@dataclass(frozen=True)
class Ranking:
    """Weighted true and false positives at every distinct score: the ROC and precision-recall curves."""

    thresholds: Array  # (n,) decreasing; the first is infinite
    true_positives: Array  # (n,) the weight of the faults at or above each threshold
    false_positives: Array  # (n,) the same for normal data

    @classmethod
    def from_scores(cls, scores: Array, is_fault: Array, weights: Array | None = None) -> Ranking | None:
        """Return None unless `is_fault` contains both classes."""
        if is_fault.all() or not is_fault.any():
            return None
        weights = np.ones(len(scores)) if weights is None else weights
        negated, ranks = np.unique(-scores, return_inverse=True)
        counts = (np.r_[0, np.bincount(ranks, weights * mask).cumsum()] for mask in (is_fault, ~is_fault))
        return cls(np.r_[np.inf, -negated], *counts)

    @property
    def recall(self) -> Array:
        return self.true_positives / self.true_positives[-1]

    @property
    def false_positive_rate(self) -> Array:
        return self.false_positives / self.false_positives[-1]

    @property
    def precision(self) -> Array:
        return np.r_[1.0, self.true_positives[1:] / (self.true_positives[1:] + self.false_positives[1:])]

    @property
    def auroc(self) -> float:
        return float(np.diff(self.false_positive_rate) @ (self.recall[1:] + self.recall[:-1]) / 2)

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall) @ self.precision[1:])

    @property
    def best_f1(self) -> tuple[float, float]:
        """The highest F1 and its threshold. It is optimistic, because the labels select the threshold."""
        index = int(np.argmax(self._f1_scores))
        return float(self._f1_scores[index]), float(self.thresholds[index])

    def compute_f1(self, threshold: float) -> float:
        return float(self._f1_scores[self._find_index(threshold)])

    def compute_rates(self, threshold: float) -> tuple[float, float]:
        """Return the false positive rate and the recall at `threshold`."""
        index = self._find_index(threshold)
        return float(self.false_positive_rate[index]), float(self.recall[index])

    def _find_index(self, threshold: float) -> int:
        return int(np.count_nonzero(self.thresholds >= threshold)) - 1

    @property
    def _f1_scores(self) -> Array:
        predicted_positives = self.true_positives + self.false_positives
        return 2 * self.true_positives / (predicted_positives + self.true_positives[-1])


def compute_auroc(normal: Array, faulty: Array) -> float | None:
    """Return the area under the ROC curve of two sets of scores, or None if either is empty."""
    ranking = Ranking.from_scores(np.r_[normal, faulty], np.arange(len(normal) + len(faulty)) >= len(normal))
    return ranking.auroc if ranking else None


@dataclass(frozen=True)
class TrialResult:
    """The result of repeatedly injecting a fault of a given size. Its fields are keys in figures.json."""

    detector: str
    stream: str
    fault: str
    size: float
    size_text: str
    trials: int  # those in which the fault changed the data, and there was no alarm without it
    seen: int  # those of `trials` in which the fault was detected
    auroc: float | None  # of the data with the fault against the same data without it
    median_score: float | None
    missed_channels: Sequence[str] = ()

    @property
    def detection_rate(self) -> float | None:
        return self.seen / self.trials if self.trials else None
