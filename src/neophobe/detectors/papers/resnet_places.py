"""The methods `resnet-if`, `resnet-ocsvm` and `resnet-ae`: a one-class model per place on ResNet features.

From Wozniak et al. 2025, the MDDRobots paper. A frame's score is the minimum over the places' models.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from neophobe.data import Array, Block, Frame
from neophobe.detectors.holdout import NO_FOLD, CrossValidation, select_validation_rows
from neophobe.detectors.papers.dependencies import require_library
from neophobe.detectors.papers.place_models import (
    AnomalyModel,
    PlaceModel,
    fit_autoencoder,
    fit_forest,
    fit_svm,
)
from neophobe.detectors.papers.resnet50 import FeatureExtractor, load_resnet_graph
from neophobe.detectors.protocol import (
    PLACE_ROLE,
    Detector,
    Explanation,
    Learned,
    Method,
    Policy,
    Scorer,
    Scores,
    Training,
)
from neophobe.detectors.sampling import require_frames, sample_frames
from neophobe.detectors.settings import check_ranges
from neophobe.imaging.stills import encode_jpeg
from neophobe.inference.network import Network
from neophobe.support.compute import Cores

MAX_TRAINING_FRAMES = 20_000
VALIDATION_FOLD = 0
SETTING_RANGES: dict[str, tuple[float, float]] = {
    "sequence": (1, 10_000),
    "threshold": (0, 1000),
    "seed": (0, 2**32 - 1),
    "trees": (1, 10_000),
    "nu": (0.001, 0.999),
    "hidden": (1, 8192),
    "epochs": (1, 10**7),
}


@dataclass(frozen=True, eq=False)
class ResnetDetector(Detector):
    role = PLACE_ROLE

    stream: str
    extractor: FeatureExtractor
    places: Sequence[str]
    models: Sequence[PlaceModel]  # one for each place
    policy: Policy

    @property
    def known_places(self) -> Sequence[str]:
        return self.places

    def start(self, threshold: float, cores: Cores) -> Scorer:
        def score_block(block: Block) -> Scores:
            frames = block.get_frames(self.stream)
            features = np.stack(cores.map(partial(self.extractor.extract_from_frame, cores=cores), frames))
            place_scores = (
                np.stack([model(features) for model in self.models], axis=1).astype(float) / threshold
            )
            scores, places = (
                place_scores.min(axis=1),
                [self.places[index] for index in place_scores.argmin(axis=1)],
            )
            return Scores(
                np.array([frame.time for frame in frames]),
                scores,
                places,
                lambda row: _explain(frames[row], scores[row], places[row]),
                frames,
            )

        return score_block


def _explain(frame: Frame, score: float, place: str) -> Explanation:
    text = f"in {place}" if score < 1 else f"no known place; the closest is {place}"
    return Explanation(text, {"place": place}, {"frame": encode_jpeg(frame.rgb)})


class ForestDetector(ResnetDetector):
    kind = "resnet-if"


class SvmDetector(ResnetDetector):
    kind = "resnet-ocsvm"


class AutoencoderDetector(ResnetDetector):
    kind = "resnet-ae"


@dataclass(frozen=True)
class ResnetSettings(ABC):
    """The keys of `--set`; see docs/papers.md. Each subclass fits one kind of one-class model."""

    detector: ClassVar[type[ResnetDetector]]
    library: ClassVar[str] = "sklearn"  # needed for fitting

    sequence: int = 10  # frames in the running median
    threshold: float = 0.0  # on the raw score; 0 calibrates it on held-out frames
    weights: str = "timm/resnet50.tv_in1k"
    seed: int = 0

    def __post_init__(self) -> None:
        check_ranges(self, **{key: bounds for key, bounds in SETTING_RANGES.items() if hasattr(self, key)})

    def fit_place(self, features: Array, cores: Cores) -> PlaceModel:
        """Fit a model to one place's unscaled (n, 2048) `features`."""
        minimum, value_range = float(features.min()), float(np.ptp(features)) or 1.0
        return PlaceModel(minimum, value_range, self.fit((features - minimum) / value_range, cores))

    @abstractmethod
    def fit(self, scaled_features: Array, cores: Cores) -> AnomalyModel: ...


@dataclass(frozen=True)
class ForestSettings(ResnetSettings):
    detector = ForestDetector

    trees: int = 100

    def fit(self, scaled_features: Array, cores: Cores) -> AnomalyModel:
        return fit_forest(scaled_features, self.trees, self.seed)


@dataclass(frozen=True)
class SvmSettings(ResnetSettings):
    detector = SvmDetector

    nu: float = 0.5

    def fit(self, scaled_features: Array, cores: Cores) -> AnomalyModel:
        return fit_svm(scaled_features, self.nu)


@dataclass(frozen=True)
class AutoencoderSettings(ResnetSettings):
    detector, library = AutoencoderDetector, "torch"

    hidden: int = 200
    epochs: int = 1000

    def fit(self, scaled_features: Array, cores: Cores) -> AnomalyModel:
        return fit_autoencoder(scaled_features, self.hidden, self.epochs, self.seed, cores)


def learn(training: Training) -> list[Learned]:
    require_library(training.settings.library)
    network = Network(load_resnet_graph(training.settings.weights))
    return [
        _learn_camera(training, camera, FeatureExtractor(network, training.masks.get(camera)))
        for camera in training.cameras
    ]


def _learn_camera(training: Training, camera: str, extractor: FeatureExtractor) -> Learned:
    """Fit every place twice: without a validation fold, which sets the threshold, and on all frames."""
    settings: ResnetSettings = training.settings
    sample = sample_frames(
        training,
        camera,
        partial(extractor.extract_from_image, cores=training.cores),
        MAX_TRAINING_FRAMES,
        lambda run, frame: run.get_place(frame.time) is not None,
    )
    require_frames(len(sample.times), f"In the named places, {camera}")
    labels = [
        training.runs[run].get_place(time) or "" for run, time in zip(sample.runs, sample.times, strict=True)
    ]
    place_masks = {place: np.array(labels) == place for place in dict.fromkeys(labels)}
    is_validation = np.zeros(len(labels), bool)
    for place, rows in place_masks.items():
        require_frames(rows.sum(), f"The place {place}")
        is_validation[rows] = select_validation_rows(sample.runs[rows], sample.times[rows])

    def fit_places(training_mask: Array) -> list[PlaceModel]:
        task = f"{'Fitting' if training_mask.all() else 'Validating'} {settings.detector.kind} for {camera}"
        models: list[PlaceModel] = []
        for rows in place_masks.values():
            training.progress(task, len(models) / len(place_masks))
            models.append(settings.fit_place(sample.values[rows & training_mask], training.cores))
        return models

    validation = CrossValidation(np.where(is_validation, VALIDATION_FOLD, NO_FOLD), fit_places)
    held_out = sample[is_validation]
    scores = np.min([model(held_out.values) for model in validation.get_model(VALIDATION_FOLD)], axis=0)
    # The median alone decides. Its window is half a frame short, so that jitter cannot add a frame to it.
    policy = Policy(
        rise=0.0, fall=0.0, release_level=1.0, median_window_s=(settings.sequence - 0.5) * sample.period
    )
    detector = settings.detector(camera, extractor, list(place_masks), validation.full_model, policy)
    return Learned(detector, held_out.build_traces(training, scores), settings.threshold or None)


FOREST = Method((ForestDetector,), learn, ForestSettings)
SVM = Method((SvmDetector,), learn, SvmSettings)
AUTOENCODER = Method((AutoencoderDetector,), learn, AutoencoderSettings)
