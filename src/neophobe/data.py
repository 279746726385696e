"""The data types that flow from recordings and live sources to the detectors.

Times are in seconds: from the first sample in a recording, and on any monotonic clock when live.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from neophobe.errors import CorruptFrameError

Array: TypeAlias = NDArray[Any]
RgbImage: TypeAlias = NDArray[np.uint8]  # (height, width, 3), upright

CAMERA = "camera"  # the name of the image modality
SIGNALS = "signals"  # the kind of a numeric stream, and the stream name of the merged signal matrix


@dataclass(eq=False)
class Frame:
    """A timestamped payload of any modality, such as an image. The first thread to read it decodes it."""

    stream: str
    time: float
    decode: Callable[[], Any]  # returns the payload, or raises CorruptFrameError
    fingerprint: int  # equal for identical payloads of a stream, which reveals a frozen sensor
    item: str = ""  # the source file's name, if there is a file for each frame
    cache: dict[object, Any] = field(default_factory=dict)  # intermediate results that detectors share
    # Returns an image's pixels if they have more than 8 bits, and otherwise None.
    decode_high_depth: Callable[[], Array | None] = field(default=lambda: None)
    render: Callable[[Any], RgbImage] = field(default=lambda image: image)  # draws the payload

    @classmethod
    def from_rgb(cls, stream: str, time: float, rgb: RgbImage) -> Frame:
        return cls(stream, time, lambda: rgb, zlib.crc32(np.ascontiguousarray(rgb).data))

    @classmethod
    def from_error(cls, stream: str, time: float, reason: str = "it was not read", item: str = "") -> Frame:
        """Return a frame that has a time but no payload: decoding raises `CorruptFrameError(reason)`."""

        def raise_error() -> NoReturn:
            raise CorruptFrameError(reason)

        return cls(stream, time, raise_error, hash(time), item, decode_high_depth=raise_error)

    @property
    def payload(self) -> Any:
        """The decoded data: a NumPy array, or another object that has `nbytes`."""
        if "payload" not in self.cache:
            self.cache["payload"] = self.decode()
        return self.cache["payload"]

    @property
    def rgb(self) -> RgbImage:
        """A camera's image, or a preview of another modality's payload."""
        if "rgb" not in self.cache:
            self.cache["rgb"] = self.render(self.payload)
        return self.cache["rgb"]


@dataclass(frozen=True, eq=False)
class Samples:
    """Consecutive samples of a numeric stream."""

    stream: str
    channels: tuple[str, ...]  # full names, unique in a recording: "/joint_states/elbow/effort"
    times: Array  # (n,) float64, non-decreasing
    values: Array  # (n, channels) float64; NaN where a channel has no sample


@dataclass(frozen=True, eq=False)
class Batch:
    """The data that a source delivered up to the time `until`, under the source's names.

    Later batches contain only later times. A stream may have several `Samples` with different
    channels, and those may overlap in time.
    """

    until: float
    frames: Sequence[Frame] = ()  # sorted by time
    samples: Sequence[Samples] = ()
    arrivals: Mapping[str, Array] = field(default_factory=dict)  # sorted times of unread messages, by stream


@dataclass(frozen=True, eq=False)
class Block:
    """A batch aligned to a model: its frame streams, and its channels merged into a matrix.

    No result may depend on where the data was split into blocks.
    """

    until: float
    frames: Sequence[Frame]  # of all frame streams
    times: Array  # (n,) float64, increasing; samples with equal times are in the same row
    values: Array  # (n, the model's channels) float64; finite, or NaN where there is no sample
    starts_segment: bool = False  # whether the block is the first of a contiguous segment of data
    segment_start: float = 0.0
    # Message times of frame streams and watched streams. Health counts messages for the streams named here.
    arrivals: Mapping[str, Array] = field(default_factory=dict)
    ends_episode: bool = False  # set on an empty block that only a detector of episodes receives

    @classmethod
    def from_frames(cls, frames: Sequence[Frame], starts_segment: bool = True) -> Block:
        """Return a block without signals that ends at the last of `frames`."""
        return cls(frames[-1].time, frames, np.empty(0), np.empty((0, 0)), starts_segment)

    def get_frames(self, stream: str) -> list[Frame]:
        return [frame for frame in self.frames if frame.stream == stream]

    def get_times(self, stream: str) -> Array:
        """Return the times of the frames of `stream`, or of the signal matrix's rows if it is SIGNALS."""
        return self.times if stream == SIGNALS else np.array([f.time for f in self.get_frames(stream)])


@dataclass(frozen=True)
class Focus:
    """The object in a frame stream that a lesson refers to."""

    # Left, top, right and bottom, as fractions of the frame's size. The default is the most anomalous region.
    box: Sequence[float] | None = None
    time: float | None = None  # when the object is in `box`; by default, when the box scores highest


@dataclass(frozen=True)
class Run:
    """A training recording, which can be read any number of times."""

    name: str
    duration: float  # seconds of data that it yields
    frames: Callable[[], Iterator[Block]]  # blocks of all frame streams, including undecodable frames
    signals: Callable[[], Iterator[Block]]  # blocks of the channels
    places: Sequence[tuple[float, float, str]] = ()  # start, end and name
    focus: Focus | None = None  # set if the run is a lesson

    def get_place(self, time: float) -> str | None:
        return next((name for start, end, name in self.places if start <= time < end), None)
