"""Trains the detector of `--method patch-ae`."""

from __future__ import annotations

from functools import partial
from itertools import count, islice

import numpy as np
from PIL import Image

from neophobe.data import Array, RgbImage
from neophobe.detectors.holdout import select_validation_rows
from neophobe.detectors.papers.dependencies import configure_torch, require_library
from neophobe.detectors.papers.patch_ae import (
    PATCH_SIDE,
    PatchDetector,
    PatchExtractor,
    PatchSettings,
    aggregate_scores,
)
from neophobe.detectors.protocol import Learned, Method, Training
from neophobe.detectors.sampling import TrainingSample, require_frames, sample_frames
from neophobe.errors import NeophobeError
from neophobe.inference.network import Network
from neophobe.support.formatting import format_list

MAX_VALIDATION_PATCHES = 2048


def learn(training: Training) -> list[Learned]:
    require_library("torch")
    return [_learn_camera(training, camera) for camera in training.cameras]


def _learn_camera(training: Training, camera: str) -> Learned:
    from neophobe.detectors.papers import patch_ae_network

    settings: PatchSettings = training.settings
    extractor = PatchExtractor(settings.scale, training.masks.get(camera))
    max_frame_count = settings.memory * 10**6 // (3 * extractor.side**2)
    sample = sample_frames(training, camera, extractor.downsample, max_frame_count)
    require_frames(len(sample.times), camera)
    is_validation, rng = _select_validation_frames(training, sample), np.random.default_rng(settings.seed)
    validation, training_rows = sample[is_validation], np.flatnonzero(~is_validation)
    shuffled_rows = (row for _epoch in count() for row in rng.permutation(training_rows))

    def sample_patch(image: RgbImage) -> Array:
        return extractor.extract(image, extractor.sample_corners(1, rng))[0]

    def sample_batch(size: int) -> Array:
        images = (sample.values[row] for row in islice(shuffled_rows, size))
        return np.stack(
            [sample_patch(_augment(image, rng) if settings.augment else image) for image in images]
        )

    validation_rows = rng.permutation(len(validation.times))[:MAX_VALIDATION_PATCHES]
    validation_patches = np.stack([sample_patch(validation.values[row]) for row in validation_rows])
    with configure_torch(settings.seed, training.cores) as device:
        autoencoder = patch_ae_network.build_autoencoder(settings.filters, settings.bottleneck)
        progress = partial(training.progress, f"Training patch-ae for {camera} on the {device.type}")
        patch_ae_network.train_autoencoder(
            autoencoder, sample_batch, len(training_rows), validation_patches, settings, device, progress
        )
    detector = PatchDetector(
        camera,
        Network(patch_ae_network.export_autoencoder(autoencoder)),
        extractor,
        extractor.sample_corners(1 if extractor.side == PATCH_SIDE else settings.patches, rng),
        settings.frame_quantile,
    )

    def score_validation_frame(row: int) -> float:
        training.progress(f"Scoring held-out frames of {camera}", row / len(validation.times))
        errors = detector.compute_errors(validation.values[row], training.cores)
        return aggregate_scores(detector.score_patches(errors), detector.quantile)

    scores = training.cores.map(score_validation_frame, range(len(validation.times)))
    return Learned(detector, validation.build_traces(training, np.array(scores)))


def _select_validation_frames(training: Training, sample: TrainingSample) -> Array:
    """Return a mask of the recording that the setting `validation` names, or else of one fold."""
    if not (name := training.settings.validation):
        return select_validation_rows(sample.runs, sample.times)
    run_names = [run.name for run in training.runs]
    is_validation = (np.array(run_names) == name)[sample.runs]
    if is_validation.all() or not is_validation.any():
        raise NeophobeError(
            f"The setting validation must name one of several recordings, not '{name}'. "
            f"They are: {format_list(run_names)}."
        )
    return is_validation


def _augment(rgb: RgbImage, rng: np.random.Generator) -> RgbImage:
    """Apply a horizontal flip, a crop and a rotation, each with probability 0.5."""
    (should_flip, should_crop, should_rotate), side = rng.random(3) < 0.5, len(rgb)
    image = Image.fromarray(rgb[:, ::-1] if should_flip else rgb)
    if should_crop:
        size = rng.uniform(50, side)
        left, top = rng.uniform(0, side - size, 2)
        image = image.resize(image.size, Image.Resampling.BILINEAR, (left, top, left + size, top + size))
    if should_rotate:
        pad = side // 8  # reflection padding keeps the corners from turning black
        image = Image.fromarray(np.pad(np.asarray(image), ((pad, pad), (pad, pad), (0, 0)), "reflect"))
        image = image.rotate(rng.uniform(-10, 10), Image.Resampling.BILINEAR).crop(
            (pad, pad, pad + side, pad + side)
        )
    return np.asarray(image)


METHOD = Method((PatchDetector,), learn, PatchSettings)
