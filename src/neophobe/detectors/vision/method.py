"""The default camera method: trains `hazard` and `place` from one encoder pass over each camera."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace

from neophobe.data import Frame, Run
from neophobe.detectors.protocol import Learned, Method, Training
from neophobe.detectors.settings import check_choices, check_ranges
from neophobe.detectors.vision.encoder import Encoder, iter_encoded_frames
from neophobe.detectors.vision.hazard import HazardDetector
from neophobe.detectors.vision.hazard_training import HazardTrainer
from neophobe.detectors.vision.place import PlaceDetector, PlaceTrainer
from neophobe.detectors.vision.tokens import PATCH_SIDE
from neophobe.errors import NeophobeError

INPUT_SIZES = (168, 224, 336, 448)
MIN_VALID_FRACTION = 0.05  # of the patches, outside the mask


@dataclass(frozen=True)
class CameraSettings:
    size: int = 224  # side of the encoder's input in pixels; larger is finer and slower
    window: float = 2.0  # seconds in the running median of `place` scores

    def __post_init__(self) -> None:
        check_choices(self, size=INPUT_SIZES)
        check_ranges(self, window=(0, 600))


def learn(training: Training) -> list[Learned]:
    encoder = Encoder.create(training.settings.size // PATCH_SIDE, training.cores)
    return [
        learned
        for camera in training.cameras
        for learned in _learn_camera(training, camera, replace(encoder, mask=training.masks.get(camera)))
    ]


def _learn_camera(training: Training, camera: str, encoder: Encoder) -> list[Learned]:
    if (valid_fraction := encoder.valid_patches.mean()) < MIN_VALID_FRACTION:
        raise NeophobeError(
            f"The mask leaves too little of {camera}: {valid_fraction:.0%} of the view, "
            f"where the minimum is {MIN_VALID_FRACTION:.0%}."
        )
    session = encoder.load(training.cores)
    with tempfile.TemporaryFile() as file:
        trainers: list[HazardTrainer | PlaceTrainer] = []
        if HazardDetector.role in training.roles:
            trainers.append(HazardTrainer(training, camera, session, file))
        if PlaceDetector.role in training.roles:
            trainers.append(PlaceTrainer(training, camera, session))
        total_s, done_s = sum(run.duration for run in training.runs) or 1.0, 0.0
        for run in training.runs:

            def should_encode(frame: Frame, run: Run = run) -> bool:
                frame.cache["trainers"] = [trainer for trainer in trainers if trainer.accept(run, frame)]
                return bool(frame.cache["trainers"])

            for encoded in iter_encoded_frames(run, camera, session, should_encode):
                for trainer in encoded.frame.cache["trainers"]:
                    trainer.add(encoded)
                training.progress(
                    f"Encoding {camera}", (done_s + min(encoded.frame.time, run.duration)) / total_s
                )
            done_s += run.duration
        return [trainer.finish() for trainer in trainers]


CAMERAS = Method((HazardDetector, PlaceDetector), learn, CameraSettings)
