"""The streams of a model, and the naming conventions by which stream names are compared."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from neophobe.imaging.bit_depth import PixelRange

TABLE_STREAM = "table"  # the stream of channels that belong to no topic

# The topic suffixes of image_transport, most preferred first. Stills precede video, which is undecodable
# before a keyframe and after a lost packet.
_TRANSPORTS = (
    "compressed", "", "compresseddepth", "zstd", "zlib", "avif", "webp", "turbojpeg", "ffmpeg", "foxglove",
    "compressed_video", "h264", "h265", "x264", "svtav1", "libav", "theora",
)  # fmt: skip


@dataclass(frozen=True)
class StreamSchema:
    frame_streams: Mapping[str, str]  # stream -> modality name, in order of modality priority
    signals: Mapping[str, tuple[str, ...]]  # stream -> channels
    pixel_ranges: Mapping[str, PixelRange] = field(default_factory=dict, compare=False)  # above 8 bits only
    namespaced_streams: tuple[str, ...] = field(default=(), compare=False)  # learned without their namespace
    unlearned_streams: tuple[str, ...] = field(default=(), compare=False)  # the training data's other streams
    # For each topic that several sensors share, the paths of the fields that identify them.
    source_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)

    @cached_property
    def channels(self) -> tuple[str, ...]:
        return tuple(channel for channels in self.signals.values() for channel in channels)

    @property
    def streams(self) -> tuple[str, ...]:
        return (*self.frame_streams, *self.signals)

    @property
    def primary_streams(self) -> list[str]:
        """The frame streams of the first modality. An unnamed frame stream refers to these."""
        return self.get_streams(next(iter(self.frame_streams.values()), ""))

    def get_streams(self, modality: str) -> list[str]:
        return [stream for stream, name in self.frame_streams.items() if name == modality]


def normalize_name(name: str) -> str:
    """Return `name` case-folded and without surrounding whitespace or slashes."""
    return name.strip().strip("/").casefold()


def remap_name(name: str, remap: Mapping[str, str]) -> str:
    """Replace the longest path prefix of `name` that is a key of `remap`. The keys must be normalized."""
    key = normalize_name(name)
    for prefix in sorted(remap, key=len, reverse=True):
        if key == prefix or key.startswith(f"{prefix}/"):
            return remap[prefix].strip().rstrip("/") + name.strip().strip("/")[len(prefix) :]
    return name


def strip_transport(topic: str) -> str:
    """Return the base topic: `/image` for `/image/compressed`."""
    return topic.rpartition("/")[0] if _get_transport(topic) else topic


def select_transport(topics: Iterable[str]) -> str:
    """Return the preferred of `topics`, which are transports of one camera."""
    return min(topics, key=lambda topic: _TRANSPORTS.index(_get_transport(topic)))


def deduplicate_transports(topics: Iterable[str]) -> list[str]:
    """Return the preferred topic of each camera."""
    groups: dict[str, list[str]] = {}
    for topic in topics:
        groups.setdefault(strip_transport(topic), []).append(topic)
    return [select_transport(group) for group in groups.values()]


def _get_transport(topic: str) -> str:
    base, _, suffix = topic.casefold().rpartition("/")
    return suffix if base and suffix in _TRANSPORTS else ""
