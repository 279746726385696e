"""Trains the `episode` detector, and decides whether recordings are episodes of one task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from neophobe.data import Array
from neophobe.detectors.episodes.detector import EpisodeDetector, HeldOutEpisodes
from neophobe.detectors.episodes.nominal_model import (
    NeighborModel,
    ProgressModel,
    ProgressTracker,
    compute_distances,
    measure_explained_variance,
)
from neophobe.detectors.episodes.summary import STEP_COUNT, Summary, summarize_run
from neophobe.detectors.holdout import NO_FOLD, CrossValidation
from neophobe.detectors.protocol import EPISODE_ROLE, Detector, Learned, Method, Policy, Trace, Training
from neophobe.detectors.vision.encoder import Encoder
from neophobe.errors import NeophobeError
from neophobe.imaging.stills import encode_jpeg
from neophobe.support.formatting import format_list

MIN_EPISODE_COUNT, MIN_AUTOMATIC_EPISODE_COUNT = 5, 20
MIN_EXPLAINED_VARIANCE = 0.5  # the mean fraction of variance that the mean episode of one task explains
FOLD_COUNT = 10
IDLE_STEPS = 4
TRIMMED_FRACTION = 0.25  # of the episodes, which a refit leaves out so that faults cannot mask each other
MAX_FAULT_FRACTION = 1 / 6  # an audit takes a larger group of similar episodes for a variant of the task
# An audit flags a distance that exceeds these multiples of the median and of the upper quartile.
AUDIT_FACTORS = 3.0, 1.5
EXCLUSION_FACTOR = 2.0  # on that limit, from which `learn` leaves an episode out
POLICY = Policy(rise=0.0, fall=0.0, release_level=1.0)


@dataclass(frozen=True)
class Episodes:
    names: Sequence[str]  # of the recording that each is from
    summaries: Sequence[Summary]
    encoders: Mapping[str, Encoder]
    step_s: float

    def to_learned(self, detector: EpisodeDetector) -> Learned:
        """Return `detector` with a trace for each episode: its held-out score, at its start and end."""
        scores = detector.held_out.distances / detector.distance_limit
        traces = [
            Trace(name, np.array([summary.start, summary.end]), np.array([score, score]))
            for name, summary, score in zip(self.names, self.summaries, scores, strict=True)
        ]
        return Learned(detector, traces, threshold=1.0)

    def measure_idle_time(self) -> list[float | None]:
        """Return each episode's seconds in which no channel changes beyond its noise over IDLE_STEPS."""
        paths = [np.nan_to_num(summary.trajectory) for summary in self.summaries]
        second_differences = np.concatenate([np.diff(path, 2, axis=0) for path in paths])
        if not second_differences.size:
            return [None] * len(paths)
        noise = 3 * np.median(abs(second_differences), axis=0)  # 3.5 deviations of a change in white noise
        changes = (path - path[(np.arange(len(path)) - IDLE_STEPS).clip(0)] for path in paths)
        return [float((abs(change[1:]) <= noise).all(axis=1).sum() * self.step_s) for change in changes]


def measure_durations(training: Training) -> list[float]:
    """Return the duration of each contiguous segment of the runs; none without channels or a camera."""
    durations: list[float] = []
    for run in training.runs if training.channels or training.cameras else ():
        blocks = run.signals() if training.channels else run.frames()
        durations += {block.segment_start: block.until - block.segment_start for block in blocks}.values()
    return durations


def read_episodes(training: Training, durations: Sequence[float], detectors: Sequence[Detector]) -> Episodes:
    """Summarize the channels, and each camera for which one of `detectors` has an encoder."""
    encoders = {d.stream: e for d in detectors if isinstance(e := getattr(d, "encoder", None), Encoder)}
    step_s = max(float(np.median(durations)), 1e-3) / STEP_COUNT
    names, summaries = [], []
    for index, run in enumerate(training.runs):
        training.progress("Summarizing the episodes", index / len(training.runs))
        for summary in summarize_run(run, len(training.channels), encoders, step_s, training.cores):
            names.append(run.name)
            summaries.append(summary)
    return Episodes(names, summaries, encoders, step_s)


def is_repeated_task(episodes: Episodes) -> bool:
    fractions = measure_explained_variance(episodes.summaries)
    fractions = fractions[~np.isnan(fractions)]
    return bool(len(fractions) and fractions.mean() >= MIN_EXPLAINED_VARIANCE)


def _compute_held_out_distances(summaries: Sequence[Summary], is_kept: Array) -> Array:
    """Return each episode's distance to the kept ones, under a model that was fitted without it."""
    folds = np.where(is_kept, is_kept.cumsum() % FOLD_COUNT, NO_FOLD)
    validation = CrossValidation(folds, lambda mask: NeighborModel.fit([*compress(summaries, mask)]), is_kept)
    return validation.predict(
        lambda model, rows: model.find_neighbors(model.standardize([summaries[row] for row in rows]))[1]
    )


def _trim_episodes(summaries: Sequence[Summary], neighbor_fraction: float) -> Array:
    """Return a mask without the TRIMMED_FRACTION of episodes that are furthest from their neighbors.

    The distances are not whitened, since whitening shrinks the direction in which several faults lie.
    """
    model = NeighborModel.fit(summaries)
    count = max(model.neighbor_count, round(neighbor_fraction * len(model.references)))
    distances = compute_distances(model.standardize(summaries), model.references.astype(float))
    distances = np.sort(distances, axis=1)[:, 1 : count + 1].mean(axis=1)
    return distances <= np.quantile(distances, 1 - TRIMMED_FRACTION)


def fit_detector(episodes: Episodes, channels: Sequence[str], is_audit: bool = False) -> EpisodeDetector:
    """With `is_audit`, many episodes may be faulty, so the threshold is a multiple of the median distance."""
    summaries = episodes.summaries
    if len(summaries) < MIN_EPISODE_COUNT:
        raise NeophobeError(
            f"--episodes needs at least {MIN_EPISODE_COUNT} different episodes, not {len(summaries)}. "
            "An episode is a recording, or a part of one that --split-by or --when selects."
        )
    # To `learn`, a mode that several episodes share is normal. An audit also looks for repeated failures.
    is_kept = _trim_episodes(summaries, MAX_FAULT_FRACTION if is_audit else 0)
    distances = _compute_held_out_distances(summaries, is_kept)
    limit = float(max(np.quantile(distances, [0.5, 0.75]) * AUDIT_FACTORS))
    limit *= 1 if is_audit else EXCLUSION_FACTOR
    is_outlier = distances >= limit
    is_kept = is_kept & ~is_outlier if is_audit else ~is_outlier
    if not is_audit:
        distances = _compute_held_out_distances(summaries, is_kept)

    kept = list(compress(summaries, is_kept))
    neighbors = NeighborModel.fit(kept)
    progress = ProgressModel.fit(kept, neighbors.scaler)
    trajectories = [neighbors.scaler.standardize(s.trajectory, s.initial_values) for s in summaries]
    costs = [_compute_held_out_cost(progress, progress.project(path)) for path in trajectories]
    typical = summaries[int(distances.argmin())]
    return EpisodeDetector(
        EPISODE_ROLE.name,
        POLICY,
        tuple(channels),
        episodes.encoders,
        episodes.step_s,
        neighbors,
        progress,
        HeldOutEpisodes(distances, np.array(costs), np.array([s.duration for s in summaries]), is_outlier),
        neighbors.standardize(summaries).astype(np.float32),
        _compute_bands(list(compress(trajectories, is_kept))),
        {camera: encode_jpeg(frame.rgb) for camera, frame in typical.last_frames.items()},
        fixed_distance=limit if is_audit else None,
    )


def _compute_held_out_cost(model: ProgressModel, path: Array) -> float:
    """Return the peak cost of aligning `path` to the references, other than itself."""
    tracker = ProgressTracker(model, [np.array_equal(path, reference) for reference in model.references])
    tracker.extend(path)
    return tracker.peak_costs[-1]


def _compute_bands(trajectories: Sequence[Array]) -> Array:
    """Return the (2, steps, channels) 5th and 95th percentiles. Shorter trajectories hold their last step."""
    steps = np.arange(np.quantile([len(path) for path in trajectories], 0.9, method="higher"))
    padded = np.nan_to_num([path[steps.clip(max=len(path) - 1)] for path in trajectories])
    return np.quantile(padded, [0.05, 0.95], axis=0).astype(np.float32)


def learn_episodes(training: Training, detectors: Sequence[Detector], is_forced: bool) -> list[Learned]:
    """Return the detector. Unless `is_forced`, return nothing if the runs are not episodes of one task."""
    if is_forced and not (training.channels or training.cameras):
        raise NeophobeError("--episodes needs numeric streams or a camera.")
    durations = measure_durations(training) if is_forced or training.channels else []
    if not is_forced and len(durations) < MIN_AUTOMATIC_EPISODE_COUNT:
        return []
    episodes = read_episodes(training, durations, ())
    if not is_forced and not is_repeated_task(episodes):
        return []
    if training.cameras:  # encoding is slow, so it waits for the decision
        episodes = read_episodes(training, durations, detectors)
    detector = fit_detector(episodes, training.channels)
    if names := dict.fromkeys(compress(episodes.names, detector.held_out.is_outlier)):
        training.warn(
            f"These episodes are far from the others, and were not learned as good: {format_list(names)}. "
            "If they are good, teach them as normal."
        )
    return [episodes.to_learned(detector)]


METHOD = Method((EpisodeDetector,), lambda training: learn_episodes(training, (), is_forced=True))
