"""The interface and the registry of modalities: the kinds of frame payload, each in its own module.

Opening any bag imports every modality, so they import slow libraries such as Pillow inside functions.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, ClassVar

from neophobe.data import Frame
from neophobe.errors import NeophobeError

ENTRY_POINT_GROUP = "neophobe.modalities"
BUILT_IN = ("image:ImageModality", "range:RangeModality")  # in order of priority

Fields = Mapping[str, Any]  # a message's top-level fields, by name
# Returns the frames in a message, given its time and fields. Raises NeophobeError if it is malformed.
FrameDecoder = Callable[[float, Fields], list[Frame]]


@dataclass(frozen=True)
class FrameFault:
    """A simulated fault, for `eval --inject`."""

    apply: Callable[[Any, float, int], Any]  # returns a faulty copy, given a payload, a size and a seed
    sizes: tuple[float, ...]  # increasing
    size_format: str


class Modality(ABC):
    """Everything about a kind of payload that readers, queues, the black box and evaluation need.

    A modality previews its payloads by setting `Frame.render`. Numeric streams have no modality, because
    they are merged into the signal matrix and are not frames.
    """

    name: ClassVar[str]  # the value of `Stream.kind` and `Role.consumes`, which model files store
    message_types: ClassVar[re.Pattern[str]]  # matches a whole type name, such as "sensor_msgs/msg/Image"
    default_detectors: ClassVar[tuple[str, ...]]  # the kinds that `learn` trains for each stream
    keeps_latest: ClassVar[bool] = True  # whether a live queue keeps only the newest frame, or all
    faults: ClassVar[Mapping[str, FrameFault]] = {}  # by the name that `--fault` takes

    def find_rejection(self, topic: str, fields: Fields) -> str | None:
        """Return why `topic` is not of this modality, "" if it is, or None if `fields` cannot decide it."""
        return ""

    @abstractmethod
    def create_decoder(self, topic: str, warn: Callable[[str], None]) -> FrameDecoder:
        """Return a decoder for `topic`, which receives every message in order."""

    @abstractmethod
    def create_frame(self, stream: str, time: float, value: Any) -> Frame:
        """Return a frame with a copy of `value`, a user's data or a payload, or raise NeophobeError."""

    @abstractmethod
    def encode_message(self, payload: Any) -> tuple[str, Fields]:
        """Return a standard ROS 2 type among `message_types`, and all its fields except `header`."""

    @abstractmethod
    def simulate(self, scene: int, step: int, is_anomalous: bool = False) -> Any:
        """Return a deterministic value for `create_frame`, on which `check_detector` tests detectors.

        Values of the same `scene` differ only slightly from `step` to `step`.
        """

    def create_extreme_values(self) -> Sequence[Any]:
        """Return valid but degenerate values for `create_frame`, whose scores must be finite."""
        return [self.simulate(0, 0, is_anomalous=True)]

    def downscale(self, payload: Any) -> Any:
        """Return a version of `payload` that is small enough to keep dozens of them in memory."""
        return payload


@cache
def get_modalities() -> dict[str, Modality]:
    """Return the built-in modalities and then the installed ones, by name."""
    classes = [resolve_name(f"{__name__}.{path}") for path in BUILT_IN]
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            classes.append(entry_point.load())
        except Exception as error:  # another package's code may raise anything
            raise NeophobeError(f"The modality {entry_point.name} cannot be loaded: {error!r}.") from error
    return {modality_class.name: modality_class() for modality_class in classes}


def get_modality(name: str) -> Modality:
    if name not in (modalities := get_modalities()):
        raise NeophobeError(
            f"There is no modality '{name}', which needs another package or a newer neophobe. "
            f"Installed: {', '.join(modalities)}."
        )
    return modalities[name]


def register_modality(modality: Modality) -> None:
    """Add a modality that has no entry point, in this process only."""
    get_modalities()[modality.name] = modality
