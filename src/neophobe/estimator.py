"""The episode detector as a scikit-learn outlier estimator. It needs scikit-learn."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted

from neophobe.data import Array, Block
from neophobe.detectors.episodes.summary import STEP_COUNT, Summarizer, Summary
from neophobe.detectors.episodes.training import MIN_EPISODE_COUNT, Episodes, fit_detector
from neophobe.support.compute import Cores


class EpisodeOutlierDetector(OutlierMixin, BaseEstimator):  # type: ignore[misc]
    """Finds episodes that are unlike the good ones given to `fit`.

    `X` is a sequence of (samples, channels) arrays or data frames at one sample rate, whose lengths may
    differ, or an (episodes, samples, channels) array. NaN is a missing sample. As elsewhere in scikit-learn,
    `predict` gives -1 for an outlier and 1 otherwise, and lower scores are more anomalous.
    """

    def __init__(self, false_reject_rate: float = 0.02) -> None:
        self.false_reject_rate = false_reject_rate

    def fit(self, X: Any, y: Any = None) -> EpisodeOutlierDetector:
        """Learn from the episodes `X`. If `y` is given, those labeled -1 are faults, and are left out."""
        if not 0 < self.false_reject_rate < 1:
            raise ValueError(f"false_reject_rate must be between 0 and 1, not {self.false_reject_rate}.")
        blocks = _to_blocks(X)
        if y is not None:
            blocks = [block for block, label in zip(blocks, y, strict=True) if label != -1]
        if len(blocks) < MIN_EPISODE_COUNT:
            raise ValueError(f"X needs at least {MIN_EPISODE_COUNT} good episodes, not {len(blocks)}.")
        channel_count = blocks[0].values.shape[1]
        step = max(float(np.median([block.until for block in blocks])), 1) / STEP_COUNT
        summaries: list[Summary] = []
        for block in blocks:
            (summarizer := Summarizer(channel_count, {}, step, Cores())).add(block)
            summaries += filter(None, [summarizer.finish()])
        names = [f"channel {index}" for index in range(channel_count)]
        detector = fit_detector(Episodes([""] * len(summaries), summaries, {}, step), names)
        self.detector_, self.offset_ = replace(detector, false_reject_rate=self.false_reject_rate), -1.0
        return self

    def score_samples(self, X: Any) -> Array:
        """Return the negated score of each episode, whose threshold is at -1."""
        check_is_fitted(self)
        scores = []
        for block in _to_blocks(X, len(self.detector_.channels)):
            (scorer := self.detector_.start(1.0, Cores()))(block)
            verdict = scorer(replace(block, times=block.times[:0], ends_episode=True))
            assert verdict is not None
            scores.append(-verdict.values[0])
        return np.array(scores)

    def decision_function(self, X: Any) -> Array:
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        return np.where(self.decision_function(X) > 0, 1, -1)


def _to_blocks(episodes: Any, channel_count: int | None = None) -> list[Block]:
    """Return a block for each episode, in which the time is the sample's index."""
    blocks = []
    for index, episode in enumerate(episodes):
        values = np.asarray(episode, float)
        if values.ndim != 2 or not values.size or channel_count not in (None, values.shape[1]):
            raise ValueError(
                f"Episode {index} has the shape {values.shape}, not (samples, {channel_count or 'channels'})."
            )
        channel_count, times = values.shape[1], np.arange(len(values), dtype=float)
        blocks.append(Block(times[-1], (), times, np.where(np.isinf(values), np.nan, values)))
    return blocks
