"""The detector interface, and the types that detectors receive and return."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from neophobe.data import CAMERA, Array, Block, Frame, Run
from neophobe.data import SIGNALS as SIGNALS
from neophobe.support.compute import Cores

Progress = Callable[[str, float], None]  # receives a task's name and its completed fraction


def ignore_progress(task: str, fraction: float) -> None:
    """The default `Progress`, which does nothing."""


@dataclass(frozen=True)
class Explanation:
    """The reason for a row's score."""

    text: str  # a short phrase for the user
    facts: Mapping[str, Any] = field(default_factory=dict)  # JSON values, such as "box" or "channels"
    pictures: Mapping[str, bytes] = field(default_factory=dict)  # JPEG files by caption, such as "frame"
    heat: Array | None = None  # (rows, columns) scores over the whole of the image "frame"
    signature: Array | None = None  # a unit vector; similar events have a high cosine similarity
    history: tuple[Array, Bands] | None = None  # times and bands to plot, instead of those around the event


@dataclass(frozen=True)
class Bands:
    """The observed values of each channel and their expected range, in the channel's unit."""

    channels: Sequence[str]
    observed: Array  # (n, channels), as are the other arrays
    low: Array
    high: Array
    deviation: Array  # the channel's residual, scaled so that 1 is the band's edge; NaN if unknown


@dataclass(frozen=True)
class Scores:
    """A detector's output rows for a block."""

    times: Array  # (n,) float64, non-decreasing
    values: Array  # (n,) finite; higher is more anomalous, and 1.0 is the threshold
    details: Sequence[str]
    explain: Callable[[int], Explanation]  # takes a row index; stays valid after later blocks
    frames: Sequence[Frame] = ()  # of a frame stream: the frame of each row
    heat: Sequence[Array] = ()  # optional: for each row, (rows, columns) scores over the whole of `Frame.rgb`
    bands: Callable[[], Bands] | None = None  # of the signals
    salience: Array | None = None  # (n,) an event is explained at its maximum; the default is `values`

    @property
    def saliences(self) -> Array:
        return self.values if self.salience is None else self.salience


@dataclass(frozen=True)
class Policy:
    """The parameters of a detector's calibration and debouncing. Levels are multiples of the threshold."""

    rise: float  # seconds at or above the threshold that turn the alarm on
    fall: float  # seconds below `release_level` that turn it off
    release_level: float = 0.9
    median_window_s: float = 0.0  # of a running median that is applied first
    margin: float = 0.5  # above the held-out 99th percentile, in multiples of (99th - 90th percentile)
    spike_level: float = math.inf  # at which a single row turns the alarm on; calibration may raise it


Scorer = Callable[[Block], Scores | None]  # returns None if the block yields no row


@dataclass(frozen=True)
class Role:
    """What a detector looks for. A model has at most one detector for each role and stream."""

    name: str  # in events, scores.csv and ROS topics
    consumes: str  # a modality's name, such as "camera", or "signals"
    tells_places: bool = False  # learns from named places, and gives the closest as each row's detail
    alike: float = 0.9  # the cosine similarity of signatures from which events are reviewed together
    scores_episodes: bool = False  # receives every stream of an episode, and gives a verdict at its end

    @property
    def consumes_frames(self) -> bool:
        return self.consumes != SIGNALS


HAZARD_ROLE = Role("hazard", CAMERA, alike=0.7)
PLACE_ROLE = Role("place", CAMERA, tells_places=True, alike=0.85)
SIGNALS_ROLE = Role("signals", SIGNALS)
EPISODE_ROLE = Role("episode", SIGNALS, alike=0.7, scores_episodes=True)


class Detector(ABC):
    """A trained detector: a frozen dataclass that scoring never modifies.

    A model file stores its fields, so they must hold everything that a score depends on. They may be
    numbers, strings, bytes, NumPy arrays, other dataclasses, and sequences or mappings of those.
    """

    kind: ClassVar[str]  # its name in `--method` and in model files
    role: ClassVar[Role]
    takes: ClassVar[Collection[str]] = ()  # the supported lessons, among "normal", "hazard" and "place"

    stream: str  # its frame stream, or SIGNALS
    policy: Policy

    @property
    def name(self) -> str:
        return self.role.name

    @property
    def known_places(self) -> Sequence[str]:
        return ()

    @property
    def warm_up_s(self) -> float:
        """The length of history that a score depends on. A normal lesson starts this much earlier."""
        return 0.0

    @abstractmethod
    def start(self, threshold: float, cores: Cores) -> Scorer:
        """Return a scorer for a contiguous segment of data, which divides its raw scores by `threshold`.

        The scorer receives the blocks that contain data of `self.stream`.
        """

    def taught(self, run: Run, hazard: str | None, threshold: float, cores: Cores) -> Detector:
        """Return a copy that treats `run` as normal or, if `hazard` is a name, detects it under that name."""
        raise NotImplementedError

    def untaught(self) -> Detector:
        """Return a copy without the last lesson."""
        raise NotImplementedError


@dataclass(frozen=True)
class Training:
    """The input of a method's `learn` function."""

    runs: Sequence[Run]
    frame_streams: Mapping[str, str]  # the modality's name, by stream
    channels: Sequence[str]  # the columns of `Block.values`
    cores: Cores
    masks: Mapping[str, Array] = field(default_factory=dict)  # by stream: (height, width), True is ignored
    warn: Callable[[str], None] = lambda message: None
    progress: Progress = ignore_progress
    roles: Collection[Role] = ()  # for which the method must return detectors
    settings: Any = None  # an instance of `Method.settings`, after `--set`

    @property
    def cameras(self) -> list[str]:
        return self.get_streams(CAMERA)

    def get_streams(self, modality: str) -> list[str]:
        return [stream for stream, name in self.frame_streams.items() if name == modality]


@dataclass(frozen=True)
class Trace:
    """Raw scores of a contiguous segment of normal data, from a detector that was not trained on it."""

    run: str
    times: Array
    scores: Array  # non-negative
    outliers: Array | None = None  # bool: the rows that were excluded from training as probable faults

    def split_segments(self, outliers: bool) -> list[Trace]:
        """Return the contiguous segments of outlier rows, or of the other rows if `outliers` is false."""
        is_outlier = np.zeros(len(self.times), bool) if self.outliers is None else self.outliers
        bounds = np.flatnonzero(np.diff(is_outlier == outliers, prepend=False, append=False)).reshape(-1, 2)
        return [Trace(self.run, self.times[start:stop], self.scores[start:stop]) for start, stop in bounds]


@dataclass(frozen=True)
class Learned:
    """A trained detector, with the data from which its threshold is calibrated."""

    detector: Detector
    held_out: Sequence[Trace]
    threshold: float | None = None  # a fixed threshold, which ignores the false-alarm budget
    sustain_rows: int = 1  # for how many rows a held-out score must stay high to indicate a fault
    min_normal_score: float = 0.0  # a lower bound on the held-out 99th percentile
    min_step_fraction: float = 0.0  # a lower bound on (99th - 90th percentile), as a fraction of the 99th
    max_validation_events: float = 5.0  # held-out events to tolerate in under an hour of data


@dataclass(frozen=True)
class Method:
    """A training algorithm, and the detector classes that it produces."""

    detectors: tuple[type[Detector], ...]
    learn: Callable[[Training], Sequence[Learned]]  # returns a detector for each requested role and stream
    settings: type | None = None  # a dataclass whose fields have int, float or str defaults
