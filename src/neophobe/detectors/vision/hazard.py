"""The `hazard` detector: scores a frame by the distance of its worst patches from all normal patches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neophobe.data import Array, Block, Focus, Frame, Run
from neophobe.detectors.protocol import HAZARD_ROLE, Detector, Explanation, Policy, Scorer, Scores
from neophobe.detectors.vision.encoder import Encoder, EncoderSession, iter_lesson_frames
from neophobe.detectors.vision.gallery import Gallery, Snapshot, select_spaced_indices
from neophobe.detectors.vision.heatmap import (
    CANDIDATE_LEVEL,
    blur_patches,
    compute_bounding_box,
    describe_box_position,
    dilate_mask,
    find_top_patches,
    track_object,
)
from neophobe.detectors.vision.image_quality import (
    QUALITY_FAULTS,
    ImageQualityCheck,
    compute_quality_baseline,
)
from neophobe.detectors.vision.nominal_model import (
    NominalPatchModel,
    PatchScoreNormalizer,
    compute_bank_distances,
    fit_prototypes,
)
from neophobe.detectors.vision.small_object_head import SmallObjectHead
from neophobe.detectors.vision.tokens import dequantize_tokens, normalize_vectors
from neophobe.imaging.stills import encode_jpeg
from neophobe.support.compute import Cores

MAX_LESSON_FRAMES, MAX_LESSON_PROTOTYPES, MAX_LESSON_SNAPSHOTS = 300, 1024, 20
OBJECT_DISTANCE_MULTIPLIER = 1.5  # for a harmless object, so that few similar objects become normal too
SIGNATURE_PATCH_COUNT = 4
POLICY = Policy(rise=0.15, fall=0.4, release_level=0.95, margin=0.1)


@dataclass(frozen=True, eq=False)
class PatchLesson:
    hazard_name: str | None  # None for a normal lesson
    banks: Sequence[Array]  # prototypes, by block; empty if the lesson had no anomalous patch
    quality_baseline: Array
    gallery: Gallery
    distance_multiplier: float  # applied to the distances to a normal lesson
    max_nominal_distance: float = 0.3  # caps a patch's nominal distance when naming a hazard


@dataclass(frozen=True, eq=False)
class HazardDetector(Detector):
    kind, role, takes = "hazard", HAZARD_ROLE, ("normal", "hazard", "place")

    stream: str
    encoder: Encoder
    nominal_model: NominalPatchModel
    normalizer: PatchScoreNormalizer
    quality_baseline: Array  # from `compute_quality_baseline`
    gallery: Gallery
    head: SmallObjectHead | None  # None if there were too few training frames
    lessons: tuple[PatchLesson, ...] = ()
    policy: Policy = POLICY
    quality_check: ImageQualityCheck = field(default_factory=ImageQualityCheck)
    hazard_distance_ratio: float = 1.3  # of nominal to hazard distance, at which a patch scores 1
    distance_offset: float = 0.05  # added to both terms of a distance ratio, to keep it finite

    def start(self, threshold: float, cores: Cores) -> Scorer:
        session = self.encoder.load(cores)
        last_good_time: float | None = None  # of the last frame that passed the quality check

        def score_frame(frame: Frame) -> tuple[Array, str, float, str]:
            metrics = self.quality_check.measure(frame, self.encoder)
            quality = self.quality_check.score(metrics, self._merged_quality_baseline)
            return *self._score_tokens(session.encode_frame(frame), threshold, session), *quality

        def merge_quality(
            time: float, heatmap: Array, name: str, degradation: float, fault: str
        ) -> tuple[Array, str]:
            """Raise every valid patch to `degradation`, except in the grace period. Call in time order."""
            nonlocal last_good_time
            if degradation < 1 or last_good_time is None:
                last_good_time = time
            if degradation >= 1 and time - last_good_time < self.quality_check.grace_period_s:
                return heatmap, name
            floor = np.float32(degradation) * self.encoder.valid_patches.reshape(heatmap.shape)
            return np.maximum(heatmap, floor), name or (fault if degradation >= 1 else "")

        def score_block(block: Block) -> Scores:
            frames = block.get_frames(self.stream)
            results = zip(frames, cores.map(score_frame, frames), strict=True)
            heatmaps, names = zip(
                *(merge_quality(frame.time, *result) for frame, result in results), strict=True
            )
            return Scores(
                np.array([frame.time for frame in frames]),
                np.array([self.normalizer.score_heatmap(heatmap) for heatmap in heatmaps]),
                names,
                lambda row: self._explain(frames[row], heatmaps[row], names[row], session),
                frames,
                heatmaps,
            )

        return score_block

    def _compute_novelty(
        self, tokens: Array, threshold: float, session: EncoderSession, isolated: bool = False
    ) -> tuple[Array, Array]:
        """Return the heat map divided by `threshold`, and the (patches,) mean distances to normal."""
        distances = self.nominal_model.compute_distances(tokens, session)
        untaught_distances = distances[:-1].mean(axis=0)
        for lesson in self.lessons:
            if lesson.hazard_name is None and lesson.banks:
                lesson_distances = np.array(compute_bank_distances(tokens, lesson.banks, session))
                distances[:-1] = np.minimum(distances[:-1], lesson.distance_multiplier * lesson_distances)
        heatmap = self.normalizer.compute_heatmap(distances, self.encoder.valid_patches, isolated)
        nominal_distances = distances[:-1].mean(axis=0)
        if self.head:
            # Attenuate the head where lessons reduced the distance, so that a harmless cable can be taught.
            head_scores = (
                self.head.score_patches(tokens, self.encoder.valid_patches)
                * (nominal_distances + self.distance_offset)
                / (untaught_distances + self.distance_offset)
            )
            heatmap = np.maximum(heatmap, head_scores.reshape(heatmap.shape))
        return heatmap / threshold, nominal_distances

    def _score_tokens(self, tokens: Array, threshold: float, session: EncoderSession) -> tuple[Array, str]:
        """Return the heat map including taught hazards, and the name of the best-matching hazard or ""."""
        heatmap, nominal_distances = self._compute_novelty(tokens, threshold, session)
        name, best_name_score = "", 1.0
        for lesson in self.lessons:
            if lesson.hazard_name is not None:
                hazard_distances = np.mean(compute_bank_distances(tokens, lesson.banks, session), axis=0)
                heatmap = np.maximum(heatmap, self._compute_ratio_map(nominal_distances, hazard_distances))
                # Without the cap, any object that is far from normal would get the hazard's name.
                capped = np.minimum(nominal_distances, lesson.max_nominal_distance)
                name_score = self.normalizer.score_heatmap(self._compute_ratio_map(capped, hazard_distances))
                if name_score >= best_name_score:
                    name, best_name_score = lesson.hazard_name, name_score
        return heatmap, name

    def _compute_ratio_map(self, nominal_distances: Array, hazard_distances: Array) -> Array:
        offset = self.distance_offset
        ratios = (nominal_distances + offset) / (hazard_distances + offset) / self.hazard_distance_ratio
        return blur_patches(ratios, self.encoder.valid_patches, self.normalizer.parameters.fine_sigma)

    @cached_property
    def _merged_quality_baseline(self) -> Array:
        """`quality_baseline` with its lower bounds extended to cover the normal lessons."""
        lows = [lesson.quality_baseline[0] for lesson in self.lessons if lesson.hazard_name is None]
        return np.array([np.min([self.quality_baseline[0], *lows], axis=0), self.quality_baseline[1]])

    @cached_property
    def _merged_gallery(self) -> Gallery:
        return Gallery.concatenate([self.gallery, *(lesson.gallery for lesson in self.lessons)])

    def _explain(self, frame: Frame, heatmap: Array, name: str, session: EncoderSession) -> Explanation:
        tokens, box = session.encode_frame(frame), compute_bounding_box(heatmap)
        nearest = self._merged_gallery[
            int(self._merged_gallery.compute_similarities(tokens, session).argmax())
        ]
        facts: dict[str, Any] = {"box": box, "nearest": nearest.to_facts()} | (
            {"hazard": name} if name else {}
        )
        top_tokens = tokens[-1, find_top_patches(heatmap, SIGNATURE_PATCH_COUNT)]
        return Explanation(
            f"the view is {name}"
            if name in QUALITY_FAULTS
            else f"{name or 'something unfamiliar'} {describe_box_position(box)}",
            facts,
            {"frame": encode_jpeg(frame.rgb), "nearest normal view": nearest.jpeg},
            heatmap,
            normalize_vectors(dequantize_tokens(top_tokens).mean(axis=0)),
        )

    def taught(self, run: Run, hazard: str | None, threshold: float, cores: Cores) -> HazardDetector:
        session, focus = self.encoder.load(cores), run.focus or (Focus() if hazard else None)
        frame_tokens, snapshots, metrics = [], [], []
        for encoded in iter_lesson_frames(
            run, self.stream, session, MAX_LESSON_FRAMES, focus.time if focus else None
        ):
            frame_tokens.append(encoded.tokens)
            snapshots.append(Snapshot.from_frame(encoded))
            metrics.append(self.quality_check.measure(encoded.frame, self.encoder))
        masks = np.ones((len(frame_tokens), self.encoder.grid_size, self.encoder.grid_size), bool)
        if focus:
            results = (self._compute_novelty(tokens, threshold, session) for tokens in frame_tokens)
            heatmaps, nominal_distances = zip(*results, strict=True)
            times = [snapshot.time for snapshot in snapshots]
            masks = track_object(focus, times, frame_tokens, np.array(heatmaps), nominal_distances)
        if not hazard:
            # Score patches in isolation, since their neighbours will be normal after the lesson.
            masks = np.array(
                [
                    dilate_mask(mask)
                    & (self._compute_novelty(tokens, threshold, session, isolated=True)[0] > CANDIDATE_LEVEL)
                    for tokens, mask in zip(frame_tokens, masks, strict=True)
                ]
            )
        selected = [tokens[:, mask.ravel()] for tokens, mask in zip(frame_tokens, masks, strict=True)]
        shuffled = np.random.default_rng(0).permutation(np.concatenate(selected, axis=1), axis=1)
        blocks = list(shuffled) if shuffled.size else []
        gallery_indices = [] if hazard else select_spaced_indices(len(snapshots), MAX_LESSON_SNAPSHOTS)
        lesson = PatchLesson(
            hazard,
            cores.map(lambda block: fit_prototypes(block, MAX_LESSON_PROTOTYPES, session), blocks),
            compute_quality_baseline(np.array(metrics)),
            Gallery.from_snapshots([snapshots[index] for index in gallery_indices]),
            OBJECT_DISTANCE_MULTIPLIER if focus else 1.0,
        )
        return replace(self, lessons=(*self.lessons, lesson))

    def untaught(self) -> HazardDetector:
        return replace(self, lessons=self.lessons[:-1])
