"""Trains the `hazard` detector, and cross-validates it for held-out scores.

Each fold is clustered once, and a model is the union of its folds' prototypes. So holding out a fold needs
no further clustering.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, groupby, pairwise
from typing import BinaryIO

import numpy as np

from neophobe.data import Array, Frame, RgbImage, Run
from neophobe.detectors.holdout import NO_FOLD, CrossValidation, Folds
from neophobe.detectors.outliers import find_outliers, warn_about_outliers
from neophobe.detectors.protocol import Learned, Trace, Training
from neophobe.detectors.vision.encoder import (
    EncodedFrame,
    EncoderSession,
    FrameRateLimiter,
    iter_encoded_frames,
)
from neophobe.detectors.vision.gallery import Gallery, select_spaced_indices
from neophobe.detectors.vision.hazard import HazardDetector
from neophobe.detectors.vision.image_quality import (
    ImageQualityCheck,
    compute_quality_baseline,
    estimate_grace_period,
    find_degraded_frames,
    measure_degraded_durations,
)
from neophobe.detectors.vision.nominal_model import (
    GAUSSIAN_BLOCK,
    Gaussian,
    NominalPatchModel,
    PatchScoreNormalizer,
    fit_prototypes,
)
from neophobe.detectors.vision.small_object_head import SmallObjectHead, train_heads
from neophobe.detectors.vision.training_frames import FrameStore
from neophobe.errors import NeophobeError

MAX_TRAINING_FRAMES, MAX_SNAPSHOTS, MAX_TOKENS = 1500, 200, 100_000
PROTOTYPES_PER_PATCH, TOKENS_PER_PROTOTYPE = 16, 24  # 4,096 prototypes at the default input size
FOLD_COUNT = 4
MAX_RUN_FRACTION = 0.75  # a recording with a larger fraction of the frames is split across folds
HELD_OUT_INTERVAL_S = 0.2  # the shortest alarm, so that none falls between two scored frames
MAX_HELD_OUT_S = 4 * 3600
SUSTAIN_FRAMES = 5  # over which scores are averaged in the outlier search
BASELINE_QUANTILE, SHARPENING_EXPONENT = 0.1, 8
PERTURBED_FRAME_COUNT = 12
PERTURBATION_SHIFT, PERTURBATION_GAIN = 0.013, 0.2  # fractions of the image's side and of its brightness
PERTURBATION_MARGIN = 1.4  # over the median score of the perturbed frames
SAME_RUN_MARGIN = 1.15  # blocks of one recording are more similar than separate recordings


@dataclass(frozen=True, eq=False)
class CrossValidatedFit:
    validation: CrossValidation[NominalPatchModel]
    normalizer: PatchScoreNormalizer
    heatmaps: Array  # (frames, grid, grid), held out
    scores: Array  # (frames,) of those heat maps


class HazardTrainer:
    """Collects one camera's frames through `accept` and `add`, then trains in `finish`."""

    def __init__(self, training: Training, camera: str, session: EncoderSession, file: BinaryIO) -> None:
        self._training, self._camera, self._session = training, camera, session
        self._store, self._valid_patches = FrameStore(file, session.encoder), session.encoder.valid_patches
        self._frames = self._store.frames
        self._duration_s = sum(run.duration for run in training.runs)
        self._limiter = FrameRateLimiter(self._duration_s / MAX_TRAINING_FRAMES)
        self._has_skipped_frames = False
        self._fits: dict[bytes, CrossValidatedFit] = {}  # by training mask

    def accept(self, run: Run, frame: Frame) -> bool:
        is_accepted = self._limiter.accept(id(run), frame.time)
        self._has_skipped_frames |= not is_accepted
        return is_accepted

    def add(self, encoded: EncodedFrame) -> None:
        self._store.add(encoded)

    @cached_property
    def _columns(self) -> tuple[Array, Array, Array]:
        """Each frame's run index, time and place name."""
        return (
            np.cumsum([0, *(first.run is not second.run for first, second in pairwise(self._frames))]),
            np.array([frame.snapshot.time for frame in self._frames]),
            np.array([frame.run.get_place(frame.snapshot.time) or "" for frame in self._frames]),
        )

    def finish(self) -> Learned:
        frames, camera = self._frames, self._camera
        if len(frames) < FOLD_COUNT:
            raise NeophobeError(f"Too little data to learn from: {camera} has {len(frames)} usable frames.")
        runs, times, places = self._columns
        min_normal_score = self._score_perturbed_frames(self._get_fit(np.ones(len(frames), bool)))
        outliers = find_outliers(
            runs, lambda mask: _sharpen_scores(runs, self._get_fit(mask).scores), SUSTAIN_FRAMES
        )
        outliers &= self._get_fit(~outliers).scores > min_normal_score
        metrics = np.array([frame.quality_metrics for frame in frames])
        degraded = find_degraded_frames(metrics, runs, places)
        durations = measure_degraded_durations(degraded, runs, times)
        quality_check = ImageQualityCheck(grace_period_s=estimate_grace_period(durations, runs))
        inliers = ~(outliers | degraded & (durations > quality_check.grace_period_s))
        if inliers.sum() < 2:
            raise NeophobeError(f"Cannot learn {camera}: it is always dark, blurred or erratic.")
        fit = self._get_fit(inliers)
        heads = train_heads(
            np.where(inliers, fit.validation.folds, NO_FOLD),
            self._store,
            self._session,
            fit.normalizer,
            max(float(np.quantile(fit.scores[inliers], 0.99)), min_normal_score),
            partial(self._training.progress, f"Training the small-object head of {camera}"),
        )
        traces = self._build_traces(fit, heads)
        warn_about_outliers(camera, traces, self._training.warn)
        if not runs.any():
            self._training.warn(
                f"Hazards in {camera} are learned from one recording, which cannot show how good runs "
                "differ from each other. Expect false alarms until you add more."
            )
        if _has_mostly_split_runs(runs[inliers], fit.validation.folds[inliers]):
            scores = [segment.scores for trace in traces for segment in trace.split_segments(outliers=False)]
            min_normal_score = max(
                min_normal_score, SAME_RUN_MARGIN * float(np.quantile(np.concatenate(scores), 0.99))
            )
        snapshots = [
            frames[index].snapshot for index in np.flatnonzero(inliers) if not frames[index].is_duplicate
        ] or [frames[0].snapshot]
        detector = HazardDetector(
            camera,
            self._session.encoder,
            fit.validation.full_model,
            fit.normalizer,
            compute_quality_baseline(metrics[inliers & ~degraded]),
            Gallery.from_snapshots(
                [snapshots[index] for index in select_spaced_indices(len(snapshots), MAX_SNAPSHOTS)]
            ),
            heads.get(NO_FOLD),
            quality_check=quality_check,
        )
        return Learned(detector, traces, sustain_rows=SUSTAIN_FRAMES, min_normal_score=min_normal_score)

    def _get_fit(self, training_mask: Array) -> CrossValidatedFit:
        if (key := training_mask.tobytes()) not in self._fits:
            self._fits[key] = self._cross_validate(training_mask)
        return self._fits[key]

    def _cross_validate(self, training_mask: Array) -> CrossValidatedFit:
        """Train on the frames in `training_mask`, and score every frame with a model that lacks its fold."""
        folds = _assign_folds(*self._columns, training_mask)
        fold_banks, fold_moments = self._cluster_folds(np.where(training_mask, folds, NO_FOLD))
        scored_counts = count()

        def merge_folds(mask: Array) -> NominalPatchModel:
            included = np.unique(folds[mask])
            return NominalPatchModel(
                [np.hstack(banks) for banks in zip(*(fold_banks[fold] for fold in included), strict=True)],
                Gaussian.fit(np.sum([fold_moments[fold] for fold in included], axis=0)),
            )

        def compute_distances(model: NominalPatchModel, index: int) -> Array:
            self._training.progress(
                f"Scoring held-out frames of {self._camera}", next(scored_counts) / len(folds)
            )
            return model.compute_distances(self._store.read_tokens(index), self._session)

        validation = CrossValidation(folds, merge_folds, training_mask)
        distances = validation.predict(
            lambda model, rows: np.array(
                self._training.cores.map(partial(compute_distances, model), rows.tolist())
            )
        )
        normalizer = PatchScoreNormalizer.fit(distances[training_mask], self._valid_patches)
        heatmaps = normalizer.compute_heatmap(distances, self._valid_patches)
        return CrossValidatedFit(
            validation, normalizer, heatmaps, np.array(list(map(normalizer.score_heatmap, heatmaps)))
        )

    def _cluster_folds(self, folds: Array) -> tuple[list[list[Array]], list[Array]]:
        """Return each fold's prototype banks and Gaussian moments, from its distinct frames."""
        is_distinct, fold_frames = np.array([not frame.is_duplicate for frame in self._frames]), []
        for indices in (np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)):
            distinct = indices[is_distinct[indices]]
            fold_frames.append(distinct if len(distinct) else indices[:: -(-len(indices) // 8)])
        fold_banks, fold_moments = [], []
        for fold, indices in enumerate(fold_frames):
            self._training.progress(f"Clustering patches of {self._camera}", fold / len(fold_frames))
            fraction = len(indices) / sum(map(len, fold_frames))
            prototype_count = max(round(PROTOTYPES_PER_PATCH * len(self._valid_patches) * fraction), 64)
            max_token_count = max(round(MAX_TOKENS * fraction), 4 * prototype_count)
            tokens = self._store.sample_tokens(
                indices, min(TOKENS_PER_PROTOTYPE * prototype_count, max_token_count)
            )
            fit_bank = partial(
                fit_prototypes,
                count=min(prototype_count, max(tokens.shape[1] // 4, 1)),
                session=self._session,
            )
            fold_banks.append(self._training.cores.map(fit_bank, list(tokens)))
            fold_moments.append(Gaussian.compute_moments(tokens[GAUSSIAN_BLOCK, ::2]))
        return fold_banks, fold_moments

    def _compute_heatmap(self, fit: CrossValidatedFit, model: NominalPatchModel, tokens: Array) -> Array:
        return fit.normalizer.compute_heatmap(
            model.compute_distances(tokens, self._session), self._valid_patches
        )

    def _score_perturbed_frames(self, fit: CrossValidatedFit) -> float:
        """Return a score that must count as normal: that of slightly shifted and relit training frames.

        A fixed camera's frames are so similar that a bump or a cloud would otherwise exceed the threshold.
        """
        model = fit.validation.full_model

        def score_frame(index: int) -> float:
            tokens = self._session.encode_image(_perturb_image(self._store.read_image(index), seed=index))
            return fit.normalizer.score_heatmap(self._compute_heatmap(fit, model, tokens))

        indices = select_spaced_indices(len(self._frames), PERTURBED_FRAME_COUNT)
        return PERTURBATION_MARGIN * float(np.median(self._training.cores.map(score_frame, indices)))

    def _build_traces(self, fit: CrossValidatedFit, heads: Mapping[int, SmallObjectHead]) -> list[Trace]:
        """Return the held-out scores of the distances and the head combined, one trace per segment."""
        frames, folds, rows = self._frames, fit.validation.folds, []

        def score_frame(index: int, tokens: Array, heatmap: Array) -> float:
            head_scores = heads[folds[index]].score_patches(tokens, self._valid_patches) if heads else 0
            return fit.normalizer.score_heatmap(np.maximum(heatmap.ravel(), head_scores))

        if self._has_skipped_frames and self._limiter.interval_s > HELD_OUT_INTERVAL_S:
            for index, encoded in self._iter_dense_frames():
                heatmap = self._compute_heatmap(fit, fit.validation.get_model(folds[index]), encoded.tokens)
                score = score_frame(index, encoded.tokens, heatmap)
                rows.append((index, encoded.segment_start, encoded.frame.time, score))
        else:
            for index, frame in enumerate(frames):
                score = score_frame(index, self._store.read_tokens(index), fit.heatmaps[index])
                rows.append((index, frame.segment_start, frame.snapshot.time, score))
        traces = []
        for _, segment in groupby(rows, key=lambda row: (id(frames[row[0]].run), row[1])):
            indices, _, times, scores = map(np.array, zip(*segment, strict=True))
            traces.append(
                Trace(frames[indices[0]].run.name, times, scores, ~fit.validation.training_mask[indices])
            )
        return traces

    def _iter_dense_frames(self) -> Iterator[tuple[int, EncodedFrame]]:
        """Re-encode the runs at HELD_OUT_INTERVAL_S, since sparse training frames miss short false alarms.

        Yield each frame with the index of the training frame that precedes it.
        """
        limiter, fraction = FrameRateLimiter(HELD_OUT_INTERVAL_S), min(MAX_HELD_OUT_S / self._duration_s, 1.0)
        (runs, all_times, _), done_counts = self._columns, count(1)
        for indices in (np.flatnonzero(runs == run_index) for run_index in np.unique(runs)):
            run, times = self._frames[indices[0]].run, all_times[indices].tolist()
            end_time = times[max(round(fraction * len(times)) - 1, 0)] + self._limiter.interval_s

            def should_encode(frame: Frame, run: Run = run, end_time: float = end_time) -> bool:
                return frame.time <= end_time and limiter.accept(id(run), frame.time)

            for encoded in iter_encoded_frames(run, self._camera, self._session, should_encode):
                self._training.progress(
                    f"Counting false alarms of {self._camera}",
                    next(done_counts) * HELD_OUT_INTERVAL_S / (fraction * self._duration_s),
                )
                yield indices[max(bisect_right(times, encoded.frame.time) - 1, 0)], encoded


def _assign_folds(runs: Array, times: Array, places: Array, training_mask: Array) -> Array:
    """Return each frame's fold, grouped by run and stratified by place; NO_FOLD for a fully excluded run.

    An excluded frame joins the fold of its neighbours, so that it is never scored by a model that has them.
    """
    folds = np.full(len(runs), NO_FOLD)
    for rows in (training_mask & (places == place) for place in np.unique(places[training_mask])):
        folds[rows] = Folds(runs[rows], times[rows], FOLD_COUNT, MAX_RUN_FRACTION).rows
    training_folds = folds[training_mask] if folds.max() else np.arange(training_mask.sum()) % FOLD_COUNT
    folds[training_mask] = np.unique(training_folds, return_inverse=True)[1]  # renumbers without gaps
    for rows in (np.flatnonzero(runs == run) for run in np.unique(runs[training_mask])):
        training_rows = rows[training_mask[rows]]
        folds[rows] = folds[training_rows[training_rows.searchsorted(rows).clip(max=len(training_rows) - 1)]]
    return folds


def _has_mostly_split_runs(runs: Array, folds: Array) -> bool:
    """Return whether over half of the frames belong to runs that span several folds."""
    split_runs = [run for run in np.unique(runs) if np.ptp(folds[runs == run])]
    return bool(np.isin(runs, split_runs).mean() > 0.5)


def _sharpen_scores(runs: Array, scores: Array) -> Array:
    """Raise each score's ratio to its run's baseline to the power SHARPENING_EXPONENT.

    The outlier search expects faults to score many times the normal level, but an obstacle only doubles a
    score. A recording of another room has a high baseline too, and so is not amplified.
    """
    baselines = np.array([np.quantile(scores[runs == run], BASELINE_QUANTILE) for run in range(runs[-1] + 1)])
    baselines = baselines.clip(1e-3)[runs]
    return baselines * (scores / baselines) ** SHARPENING_EXPONENT


def _perturb_image(image: RgbImage, seed: int) -> RgbImage:
    """Shift a square `image` in a random direction, and randomly darken or brighten it."""
    rng, side = np.random.default_rng(seed), len(image)
    angle = rng.uniform(0, 2 * np.pi)
    shifts = np.rint(PERTURBATION_SHIFT * side * np.array([np.sin(angle), np.cos(angle)])).astype(int)
    rows, columns = np.clip(np.arange(side) + shifts[:, None], 0, side - 1)
    gain = 1 + rng.choice([-PERTURBATION_GAIN, PERTURBATION_GAIN])
    return np.clip(image[rows][:, columns] * gain, 0, 255).astype(np.uint8)
