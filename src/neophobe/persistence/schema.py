"""The dataclasses that a model file stores. Renaming or adding a field needs a migration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from neophobe.alarms.calibration import Calibration
from neophobe.data import Array
from neophobe.detectors.protocol import Detector, Policy
from neophobe.health.limits import HealthLimits
from neophobe.recordings import ReadOptions
from neophobe.streams.schema import StreamSchema


@dataclass(frozen=True, eq=False)
class CalibratedDetector:
    detector: Detector
    calibration: Calibration


@dataclass(frozen=True)
class Origin:
    """What the model was learned from."""

    recordings: Sequence[tuple[str, float]]  # name, and duration in seconds
    left_out: Mapping[str, str]  # excluded streams and channels, with the reason
    warnings: Sequence[str]
    when: str | None = None
    fingerprints: Sequence[str] = ()  # of the recordings


@dataclass(frozen=True, eq=False)
class StoredOptions:
    """The options that the model was learned with, which relearning takes as its defaults."""

    streams: Sequence[str] = ()  # globs
    ignore: Sequence[str] = ()
    remap: Mapping[str, str] = field(default_factory=dict)
    reading: Mapping[str, Any] = field(default_factory=dict)  # from `ReadOptions.to_defaults`
    masks: Mapping[str, Array] = field(default_factory=dict)  # by the name that the user gave
    methods: Sequence[str] = ()  # detector kinds
    settings: Mapping[str, str] = field(default_factory=dict)
    episodes: bool | None = None  # None decides from the data


@dataclass(frozen=True)
class LessonSource:
    """Identifies a lesson's recording, so that the lesson can be replayed on another model."""

    path: str
    content: str  # from `compute_content_id`
    options: str  # from `serialize_options`, as JSON text


@dataclass(frozen=True)
class Lesson:
    """One call of `teach`. The field names are keys in the output of `inspect --json`."""

    recording: str
    start: float
    end: float
    verdict: str  # "normal", "hazard" or "place"
    name: str  # of the hazard or the place
    taught_at: str  # UTC, in ISO 8601; also the lesson's identifier
    parts: Sequence[int]  # indices of the taught detectors in `ModelRecord.detectors`
    source: LessonSource | None = None  # None for data in memory, and in models of format 1
    box: Sequence[float] | None = None  # `Focus.box`
    at: float | None = None  # `Focus.time`


@dataclass(frozen=True, eq=False, repr=False)
class ModelRecord:
    schema: StreamSchema
    detectors: tuple[CalibratedDetector, ...]
    health_limits: HealthLimits
    false_alarms_per_hour: float  # the budget for the whole model
    origin: Origin
    lessons: tuple[Lesson, ...] = ()
    removed_lessons: tuple[str, ...] = ()  # `taught_at` of each, so that no other model's copy restores it
    options: StoredOptions = field(default_factory=StoredOptions)

    def __repr__(self) -> str:
        titles = (f"{entry.detector.name} on {entry.detector.stream}" for entry in self.detectors)
        return f"<Model: {', '.join(titles)}>"

    @property
    def episode_detector(self) -> CalibratedDetector | None:
        return next((entry for entry in self.detectors if entry.detector.role.scores_episodes), None)

    @property
    def false_reject_rate(self) -> float | None:
        """The fraction of good episodes that the episode detector may reject, or None without one."""
        return getattr(self.episode_detector and self.episode_detector.detector, "false_reject_rate", None)

    @property
    def budget_per_detector(self) -> float:
        """False alarms per hour for each detector that has no fixed threshold."""
        count = sum(entry.calibration.fixed_threshold is None for entry in self.detectors)
        return self.false_alarms_per_hour / max(count, 1)

    def resolve_read_options(self, reading: ReadOptions | None) -> ReadOptions:
        """Return `reading`, completed with the options that the training recordings were read with."""
        return (reading or ReadOptions()).with_defaults(self.options.reading)

    def compute_threshold(self, calibrated: CalibratedDetector) -> float:
        """Return the raw score that is normalized to 1.0."""
        return calibrated.calibration.compute_threshold(self.budget_per_detector)

    def compute_policy(self, calibrated: CalibratedDetector) -> Policy:
        """Return the detector's policy, with its spike level raised above the held-out spikes."""
        policy = calibrated.detector.policy
        spike_threshold = calibrated.calibration.compute_spike_threshold(self.budget_per_detector)
        spike_level = max(policy.spike_level, spike_threshold / self.compute_threshold(calibrated))
        return replace(policy, spike_level=spike_level)


ModelT = TypeVar("ModelT", bound=ModelRecord)  # so that a function of a `Model` returns a `Model`
