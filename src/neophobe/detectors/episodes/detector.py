"""The `episode` detector: scores a run's progress while it lasts, and the whole run when it ends."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from neophobe.data import Array, Block, Run
from neophobe.detectors.episodes.nominal_model import (
    NeighborModel,
    ProgressModel,
    ProgressTracker,
    compute_distances,
)
from neophobe.detectors.episodes.summary import (
    STATISTIC_NAMES,
    Summarizer,
    Summary,
    summarize_run,
)
from neophobe.detectors.protocol import EPISODE_ROLE, Bands, Detector, Explanation, Policy, Scorer, Scores
from neophobe.detectors.vision.encoder import Encoder
from neophobe.imaging.stills import encode_jpeg
from neophobe.support.compute import Cores

MAX_NAMED_CHANNELS = 3


@dataclass(frozen=True, eq=False)
class HeldOutEpisodes:
    """The training episodes, each scored by a model that was fitted without it. Arrays are (episodes,)."""

    distances: Array
    progress_costs: Array
    durations: Array
    is_outlier: Array  # bool: excluded from training as a probable fault


@dataclass(frozen=True, eq=False)
class EpisodeLesson:
    hazard: str | None  # None for good episodes
    recording: str
    features: Array  # (episodes, features) whitened
    paths: tuple[Array, ...]  # further references of the progress model, for good episodes
    duration: float  # of the longest episode


@dataclass(frozen=True, eq=False)
class EpisodeDetector(Detector):
    """Sets its own threshold, from `held_out` and `false_reject_rate`."""

    kind, role, takes = "episode", EPISODE_ROLE, ("normal", "hazard")

    stream: str
    policy: Policy
    channels: tuple[str, ...]
    encoders: Mapping[str, Encoder]  # by camera
    step_s: float
    neighbors: NeighborModel
    progress: ProgressModel
    held_out: HeldOutEpisodes
    held_out_features: Array  # (episodes, features) standardized; replaces `neighbors.references` for lessons
    bands: Array  # (2, steps, channels) standardized: the range of the good episodes' trajectories
    final_images: Mapping[str, bytes]  # by camera: a good episode's last frame, as a JPEG file
    false_reject_rate: float = 0.02
    fixed_distance: float | None = None  # replaces the conformal threshold, where the episodes are unlabelled
    progress_margin: float = 1.5  # a factor on the conformal limits of progress cost and duration
    min_progress_cost: float = 0.05  # in standard deviations of the channels
    naming_ratio: float = 0.8  # how much nearer a named example must be than any other name or good episode
    lessons: tuple[EpisodeLesson, ...] = ()

    def start(self, threshold: float, cores: Cores) -> Scorer:
        return _EpisodeScorer(self, threshold, cores)

    def taught(self, run: Run, hazard: str | None, threshold: float, cores: Cores) -> EpisodeDetector:
        summaries = summarize_run(run, len(self.channels), self.encoders, self.step_s, cores)
        paths = [self.project_steps(summary.trajectory, summary.initial_values) for summary in summaries]
        lesson = EpisodeLesson(
            hazard,
            run.name,
            self.neighbors.whiten(self.neighbors.standardize(summaries)),
            () if hazard else tuple(paths),
            max(summary.duration for summary in summaries),
        )
        return replace(self, lessons=(*self.lessons, lesson))

    def untaught(self) -> EpisodeDetector:
        return replace(self, lessons=self.lessons[:-1])

    def project_steps(self, trajectory: Array, initial_values: Array, first_step: int = 0) -> Array:
        """Return progress states. A channel without a sample yet is imputed from the good episodes."""
        values = self.neighbors.scaler.standardize(trajectory, initial_values)
        expected = self.bands.take(first_step + np.arange(len(values)), axis=1, mode="clip").mean(axis=0)
        return self.progress.project(np.where(np.isnan(values), expected, values))

    def count_episodes_needed(self) -> int:
        """Return the number of good episodes from which a conformal threshold holds `false_reject_rate`."""
        return math.ceil(1 / self.false_reject_rate - 1e-9) - 1

    def compute_limit(self, values: Array) -> float:
        """Return the conformal quantile of the held-out episodes' `values`, or at most the highest inlier."""
        rank = math.ceil((len(values) + 1) * (1 - self.false_reject_rate) - 1e-9)
        quantile = np.sort(values)[min(max(rank, 1), len(values)) - 1]
        return float(min(quantile, values[~self.held_out.is_outlier].max()))

    @cached_property
    def distance_limit(self) -> float:
        """A fixed threshold, or the conformal one. Each taught fault recalibrates it."""
        features = self.neighbors.whiten(self.held_out_features.astype(float))
        distances = self.scale_by_faults(self.held_out.distances, features)
        return self.fixed_distance or self.compute_limit(distances) * (1 + 1e-6)

    @cached_property
    def progress_limit(self) -> float:
        limit = max(self.compute_limit(self.held_out.progress_costs), self.min_progress_cost)
        return self.progress_margin * limit

    @cached_property
    def longest_duration(self) -> float:
        durations = self.held_out.durations[~self.held_out.is_outlier]
        return max(durations.max(), *(lesson.duration for lesson in self._get_lessons(False)), self.step_s)

    @cached_property
    def taught_progress(self) -> ProgressModel:
        paths = [path for lesson in self.lessons for path in lesson.paths]
        return replace(self.progress, references=(*self.progress.references, *paths))

    def score_duration(self, duration: Any) -> Any:
        """Return 0 up to the longest good episode, and 1 at `progress_margin` times that."""
        return np.maximum(duration / self.longest_duration - 1, 0) / (self.progress_margin - 1)

    def score_features(self, features: Array) -> tuple[float, EpisodeLesson | None]:
        """Return the score of (1, features) standardized features, and the taught fault that they match."""
        whitened = self.neighbors.whiten(features)
        distance = self.neighbors.find_neighbors(features)[1]
        distance = np.minimum(distance, self._measure_lessons(whitened, False).min(initial=np.inf))
        score = float(self.scale_by_faults(distance, whitened)[0]) / self.distance_limit
        faults, fault_distances = self._get_lessons(True), self._measure_lessons(whitened, True)[0]
        if not faults:
            return score, None
        # Lowe's ratio test, in which the good episodes are one more class.
        nearest = faults[int(fault_distances.argmin())]
        other_distances = fault_distances[[lesson.hazard != nearest.hazard for lesson in faults]]
        is_match = fault_distances.min() < self.naming_ratio * other_distances.min(initial=distance[0])
        return score, nearest if is_match else None

    def scale_by_faults(self, distances: Array, whitened: Array) -> Array:
        """Return d² / (d + f), for distances d to the good episodes and f to the nearest taught fault."""
        if not self._get_lessons(True):
            return distances
        return distances**2 / (distances + self._measure_lessons(whitened, True).min(axis=1) + 1e-9)

    def _get_lessons(self, is_fault: bool) -> list[EpisodeLesson]:
        return [lesson for lesson in self.lessons if (lesson.hazard is not None) == is_fault]

    def _measure_lessons(self, whitened: Array, is_fault: bool) -> Array:
        """Return the (len(whitened), lessons) distances to the nearest episode of each such lesson."""
        columns = [compute_distances(whitened, x.features).min(axis=1) for x in self._get_lessons(is_fault)]
        return np.reshape(columns, (len(columns), len(whitened))).T

    def compare_trajectory(
        self, start: float, trajectory: Array, initial_values: Array
    ) -> tuple[Array, Bands]:
        """Return times, and `trajectory` beside the good episodes' range, up to the end of both."""
        steps = np.arange(max(len(trajectory), self.bands.shape[1]))
        scaler = self.neighbors.scaler
        low, high = self.bands.take(steps, axis=1, mode="clip") * scaler.scale + scaler.get_offset(
            initial_values
        )
        observed = np.pad(trajectory, ((0, len(steps) - len(trajectory)), (0, 0)), constant_values=np.nan)
        deviation = abs(2 * observed - low - high) / (high - low + 0.1 * scaler.scale)
        return start + (steps + 0.5) * self.step_s, Bands(self.channels, observed, low, high, deviation)

    def explain_summary(self, summary: Summary, features: Array) -> Explanation:
        """Name the channel or camera whose features differ most from those of the nearest good episodes."""
        expected = self.neighbors.references[self.neighbors.find_neighbors(features)[0][0]].mean(axis=0)
        residual, signal_count = features[0] - expected, summary.statistics.size
        by_statistic = residual[:signal_count].reshape(summary.statistics.shape)
        errors = (by_statistic**2).sum(axis=0)
        camera_errors = [
            (part**2).sum() for part in np.split(residual[signal_count:], len(self.encoders) or 1)
        ]
        signature = residual / (np.linalg.norm(residual) + 1e-12)
        if self.encoders and max(camera_errors) > errors.sum():
            camera = list(self.encoders)[int(np.argmax(camera_errors))]
            images = (
                {"end of a good episode": self.final_images[camera]} if camera in self.final_images else {}
            )
            if camera in summary.last_frames:
                images = {"frame": encode_jpeg(summary.last_frames[camera].rgb), **images}
            text = f"{camera} shows something other than in the good episodes"
            return Explanation(text, {"cause": "image", "camera": camera}, images, signature=signature)
        channel = int(errors.argmax())
        statistic = int(abs(by_statistic[:, channel]).argmax())
        observed = summary.statistics[statistic, channel]
        typical = self.neighbors.to_statistics(expected, summary.initial_values)[statistic, channel]
        text = (
            f"{self.channels[channel]}: its {STATISTIC_NAMES[statistic]} is {observed:.3g}, "
            f"against {typical:.3g} in the most similar good episodes"
        )
        history = self.compare_trajectory(summary.start, summary.trajectory, summary.initial_values)
        facts = {"cause": "statistics", "channels": self.rank_channels(errors)}
        return Explanation(text, facts, signature=signature, history=history)

    def rank_channels(self, errors: Array) -> list[dict[str, Any]]:
        """Return the `channels` fact, from each channel's squared error."""
        fractions = errors / (errors.sum() + 1e-12)
        order = np.argsort(-fractions, kind="stable")[:MAX_NAMED_CHANNELS]
        return [{"name": self.channels[index], "share": round(float(fractions[index]), 3)} for index in order]


class _EpisodeScorer:
    """Emits a row for each time step, and a last row at the block that ends the episode."""

    def __init__(self, detector: EpisodeDetector, threshold: float, cores: Cores) -> None:
        self._detector, self._threshold = detector, threshold
        self._summarizer = Summarizer(len(detector.channels), detector.encoders, detector.step_s, cores)
        self._tracker = ProgressTracker(detector.taught_progress)

    def __call__(self, block: Block) -> Scores | None:
        times, step_counts = self._summarizer.add(block)
        if block.ends_episode:
            summary = self._summarizer.finish()
            return self._score_summary(summary) if summary else None
        if not len(times):
            return None
        elapsed, explain = times - self._summarizer.signals.start, self._explain_progress
        values = self._score_progress(elapsed, step_counts) / self._threshold
        details = ["running"] * len(times)
        return Scores(times, values, details, lambda row: explain(elapsed[row], step_counts[row]))

    def _score_progress(self, elapsed: Array, step_counts: Array) -> Array:
        detector, signals, tracker = self._detector, self._summarizer.signals, self._tracker
        if steps := signals.trajectory[len(tracker.peak_costs) :]:
            tracker.extend(
                detector.project_steps(np.array(steps), signals.initial_values, len(tracker.peak_costs))
            )
        costs = np.array([0.0, *tracker.peak_costs])[step_counts.clip(max=len(tracker.peak_costs))]
        return np.maximum(costs / detector.progress_limit, detector.score_duration(elapsed))

    def _score_summary(self, summary: Summary) -> Scores:
        detector, step_count = self._detector, len(self._tracker.peak_costs)
        features = detector.neighbors.standardize([summary])
        score, fault = detector.score_features(features)
        progress_score = float(self._score_progress(np.array([summary.duration]), np.array([step_count]))[0])
        explanation = detector.explain_summary(summary, features)
        if progress_score >= self._threshold:
            progress = self._explain_progress(summary.duration, step_count)
            both = replace(explanation, text=f"{progress.text}; {explanation.text}")
            explanation = both if score >= self._threshold else progress
        value = max(score, progress_score) / self._threshold
        text, facts = explanation.text, {**explanation.facts, "duration": round(summary.duration, 3)}
        if fault and value >= 1:
            text = f"{fault.hazard}, as in the taught {fault.recording}; {text}"
            facts |= {"hazard": fault.hazard, "example": fault.recording}
        explanation = replace(explanation, text=text, facts=facts)
        detail = "normal" if value < 1 else facts.get("hazard", "rejected")
        # The salience makes this row the one that explains the episode's event.
        times, values, salience = np.array([[summary.end], [value], [np.inf]])
        return Scores(times, values, [detail], lambda row: explanation, salience=salience)

    def _explain_progress(self, elapsed: float, step_count: int) -> Explanation:
        detector, signals = self._detector, self._summarizer.signals
        costs = self._tracker.peak_costs[:step_count] or [0.0]
        if detector.score_duration(elapsed) > costs[-1] / detector.progress_limit:
            cause = "duration"
            text = (
                f"has lasted {elapsed:.1f} s; the longest good episode took {detector.longest_duration:.1f} s"
            )
        else:
            cause = "progress"
            step = int(np.searchsorted(costs, min(costs[-1], self._threshold * detector.progress_limit)))
            text = f"stalls or deviates from the good episodes after {(step + 1) * detector.step_s:.1f} s"
        if not step_count:
            return Explanation(text, {"cause": cause})
        trajectory = np.array(signals.trajectory[:step_count])
        history = detector.compare_trajectory(signals.start, trajectory, signals.initial_values)
        channels = detector.rank_channels(np.nansum(history[1].deviation ** 2, axis=0))
        return Explanation(text, {"cause": cause, "channels": channels}, history=history)
