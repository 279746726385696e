"""Reads the selected intervals of a recording as blocks, under a model's names."""

from __future__ import annotations

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from neophobe.data import SIGNALS, Batch, Block, Run
from neophobe.errors import NeophobeError
from neophobe.recordings.reader import Recording
from neophobe.streams.intervals import Interval, clip_batches, clip_intervals
from neophobe.streams.poses import StampedPose, get_pose
from neophobe.streams.resolver import NameResolver
from neophobe.streams.schema import StreamSchema, normalize_name, strip_transport
from neophobe.support.formatting import format_list

IGNORED_REASON = "named by --ignore"  # model files store this among the reasons for excluding a stream
_POINT_CLOUD_TYPES = re.compile(r"PointCloud2?$|VelodyneScan$")
_SENSOR_TYPES = re.compile(r"(?i)(image|video|scan|audio(data\w*)?)$")  # also those that cannot be read
EVENTS_TOPIC = "/neophobe/events"
_BOOLEANS = {"true": "1", "false": "0"}
_MAX_LISTED_VALUES = 100

Edges = list[float]  # the alternating times at which a condition becomes true and false


@dataclass(frozen=True)
class Scope:
    """Selects part of a recording and renames its streams. Lessons store these fields as JSON keys."""

    start: float | None = None
    end: float | None = None
    when: str | None = None  # "CHANNEL=VALUE"
    remap: Mapping[str, str] = field(default_factory=dict)
    max_fps: float | None = None  # the maximum rate at which `check` scores each frame stream

    def __post_init__(self) -> None:
        if self.max_fps is not None and not 0 < self.max_fps < math.inf:
            raise NeophobeError(f"--max-fps must be a number over 0, not {self.max_fps:g}.")

    @property
    def interval(self) -> Interval:
        start, end = self.start or 0.0, math.inf if self.end is None else self.end
        if not 0 <= start < end:
            raise NeophobeError(f"--from ({start:g}) must be 0 or more, and before --to ({end:g}).")
        return start, end

    @property
    def is_unrestricted(self) -> bool:
        return not self.start and self.end is None and self.when is None


@dataclass(frozen=True)
class Condition:
    """`--when CHANNEL=VALUE`: true while the latest sample of `channel` equals `value`."""

    channel: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Condition:
        channel, _, value = (part.strip() for part in text.rpartition("="))
        if not (channel and value):
            raise NeophobeError(f"Write it as --when CHANNEL=VALUE, not '{text}'.")
        return cls(channel, value)

    def find_intervals(self, recording: Recording) -> list[Interval]:
        """Return the intervals of `recording` in which the condition is true."""
        text_channels = [name for stream in recording.streams.values() for name in stream.text_channels]
        signal_streams = [name for name, stream in recording.streams.items() if stream.kind == SIGNALS]
        numeric_edges = self.find_numeric_edges(recording.batches(signal_streams))
        matches = self.match_channels(numeric_edges) or self.match_channels(text_channels)
        if len(matches) != 1:
            kind = "text channel" if self._number is None else "channel"
            raise NeophobeError(
                f"{recording.path}: --when needs one {kind}, but '{self.channel}' matches {len(matches)}. "
                f"Choose from: {format_list(matches or [*text_channels, *numeric_edges], 20)}."
            )
        (channel,) = matches
        edges, texts = (
            (numeric_edges[channel], [])
            if channel in numeric_edges
            else self._find_text_edges(recording.read_texts(channel))
        )
        if not edges:
            recording.warn(
                f"{channel} is never {self.value}{f', only {format_list(texts)}' if texts else ''}."
            )
        return list(zip(edges[::2], [*edges[1::2], math.inf], strict=False))

    def match_channels(self, channels: Collection[str]) -> list[str]:
        """Return the `channels` that equal `self.channel`, or else have it as a path prefix or suffix."""
        key = normalize_name(self.channel)
        names = {channel: normalize_name(channel) for channel in channels}
        return [channel for channel, name in names.items() if name == key] or [
            channel
            for channel, name in names.items()
            if name.startswith(f"{key}/") or name.endswith((f"/{key}", f"/{key}/data"))
        ]

    def find_numeric_edges(self, batches: Iterable[Batch]) -> dict[str, Edges]:
        """Return an entry for every channel in `batches`. Those that do not match have no edges."""
        edges: dict[str, Edges] = {}
        if (number := self._number) is None:
            return edges
        for batch in batches:
            series = defaultdict(list)
            for samples in batch.samples:
                edges |= {channel: [] for channel in samples.channels if channel not in edges}
                for channel in self.match_channels(samples.channels):
                    series[channel].append(
                        [samples.times, samples.values[:, samples.channels.index(channel)]]
                    )
            for channel, parts in series.items():
                times, values = np.hstack(parts)
                order = np.argsort(times, kind="stable")
                order = order[~np.isnan(values[order])]
                is_true = np.isclose(values[order], number, rtol=1e-7, atol=0)  # tolerates float32 rounding
                edges[channel] += times[order][
                    np.diff(is_true, prepend=len(edges[channel]) % 2 == 1)
                ].tolist()
        return edges

    def _find_text_edges(self, samples: Iterable[tuple[float, str]]) -> tuple[Edges, list[str]]:
        """Return the edges, and the first distinct texts in `samples`."""
        edges: Edges = []
        distinct_texts: list[str] = []
        for time, text in samples:
            if (text.strip().casefold() == self.value.casefold()) != len(edges) % 2:
                edges.append(time)
            if text not in distinct_texts and len(distinct_texts) < _MAX_LISTED_VALUES:
                distinct_texts.append(text)
        return edges, distinct_texts

    @property
    def _number(self) -> float | None:
        try:
            return float(_BOOLEANS.get(self.value.lower(), self.value))
        except ValueError:
            return None


class Feed:
    def __init__(
        self,
        recording: Recording,
        schema: StreamSchema,
        scope: Scope,
        frame_streams: Collection[str] | None = None,
        condition_intervals: Sequence[Interval] | None = None,
        watched_streams: Mapping[str, bool] | None = None,
    ) -> None:
        """Bind the streams of `recording` to `schema`.

        `frame_streams` restricts which of the recording's frame streams are used. `condition_intervals`, from
        an earlier feed, saves the pass that evaluates `scope.when`. `watched_streams` maps each stream of
        which only the arrival times are read to whether it is required.
        """
        self.recording, self.schema, self.scope = recording, schema, scope
        start, end = scope.interval
        if condition_intervals is None and scope.when is not None:
            condition_intervals = Condition.parse(scope.when).find_intervals(recording)
        self.condition_intervals = [(0.0, math.inf)] if condition_intervals is None else condition_intervals
        self.intervals = clip_intervals(self.condition_intervals, start, end)
        recording.prefer_modalities(schema.frame_streams.values())
        streams = [
            replace(stream, kind="skipped")
            if stream.kind != SIGNALS and frame_streams is not None and name not in frame_streams
            else stream
            for name, stream in recording.streams.items()
        ]
        self.resolver = NameResolver(schema, scope.remap).bind(streams)
        recording.source_keys |= self.resolver.get_source_keys(recording.streams)
        self.pose_streams = [stream.name for stream in streams if stream.kind == SIGNALS and stream.pose]
        self._learned_sources = {*self.resolver.frame_streams, *self.resolver.signal_streams}
        self._watched_sources = self.resolver.match_names(watched_streams or {}, recording.streams)
        # A black-box clip contains only the learned streams, and only the frames that were scored.
        self.is_black_box = recording.streams.keys() - self._learned_sources == {EVENTS_TOPIC}
        can_contain_all = recording.has_topics and not self.is_black_box
        self.watched_streams = [
            name
            for name, is_required in (watched_streams or {}).items()
            if name in self._watched_sources or (is_required and can_contain_all)
        ]
        self._previous_pose: dict[str, float] = {}
        self._current_batch = Batch(0.0)

    def widen_to_episodes(self, intervals: Sequence[Interval]) -> Feed:
        """Return a feed of the whole episodes (the recording, or `--when` intervals) around `intervals`."""
        episodes = [
            (start, end)
            for start, end in self.condition_intervals
            if any(start <= last and first <= end for first, last in intervals)
        ]
        scope = replace(self.scope, start=None, end=None)
        return Feed(self.recording, self.schema, scope, condition_intervals=episodes)

    def iter_blocks(self, frames: bool = True, signals: bool = True, pose: bool = False) -> Iterator[Block]:
        """Yield the blocks within `intervals`. The flags select what is read; `locate` requires `pose`."""
        streams = [
            *(self.resolver.frame_streams if frames else ()),
            *(self.resolver.signal_streams if signals else ()),
            *(self.pose_streams if pose else ()),
        ]
        previous_start = None
        for start, batch in clip_batches(self.iter_batches(streams), self.intervals):
            if pose:
                self._previous_pose, self._current_batch = self._get_pose(math.inf), batch
            yield self.resolver.align_batch(batch, start, starts_segment=start != previous_start)
            previous_start = start

    def iter_batches(self, streams: Collection[str]) -> Iterator[Batch]:
        """Yield all batches of `streams`. `arrivals` has the model's streams whose rate is checked."""
        for batch in self.recording.batches(dict.fromkeys(streams), self._watched_sources.values()):
            arrivals = {
                name: batch.arrivals.get(self._watched_sources.get(name, ""), np.empty(0))
                for name in self.watched_streams
            }
            for source, name in () if self.is_black_box else self.resolver.frame_streams.items():
                if source in streams:
                    arrivals[name] = np.array(
                        [frame.time for frame in batch.frames if frame.stream == source]
                    )
            yield replace(batch, arrivals=arrivals)

    def classify_unscored_streams(self) -> dict[str, str]:
        """Return a coverage cause for each of the recording's streams that no detector scores."""
        causes, scored_sensors = {}, set(map(strip_transport, self.resolver.frame_streams))
        for name, stream in self.recording.streams.items():
            if _POINT_CLOUD_TYPES.search(stream.type):
                causes[name] = "point cloud"
            elif strip_transport(name) not in scored_sensors and (
                stream.has_frames or _SENSOR_TYPES.search(stream.type)
            ):
                causes[name] = "sensor"
            else:
                causes[name] = "watched" if name in self._watched_sources.values() else "not learned"
        return {name: cause for name, cause in causes.items() if name not in self._learned_sources}

    def require_streams(self) -> None:
        if not self._learned_sources:
            raise self.create_no_streams_error()

    def create_no_streams_error(self) -> NeophobeError:
        available = [name for name, stream in self.recording.streams.items() if stream.kind != "skipped"]
        learned = [*self.schema.frame_streams, *self.schema.channels]
        return NeophobeError(
            f"{self.recording.path} has none of the learned streams ({format_list(learned, 4)}), or no "
            f"usable data in them. It has: {format_list(available)}. To rename, use --remap OLD=NEW."
        )

    def locate(self, time: float) -> StampedPose:
        """Return the clock and pose at `time`, which must be in the latest block of `iter_blocks`."""
        origin = self.recording.origin
        return StampedPose(None if origin is None else origin + time, self._get_pose(time))

    def to_run(
        self,
        name: str,
        duration: float,
        places: Sequence[tuple[float, float, str]] = (),
        gaps: Sequence[Interval] = (),
    ) -> Run:
        """Return the feed as training data. `duration` and `gaps` describe the entire recording."""
        intervals = clip_intervals(self.intervals, 0.0, duration)
        gaps = [interval for gap in gaps for interval in clip_intervals(intervals, *gap)]
        return Run(
            name,
            sum(end - start for start, end in intervals) - sum(end - start for start, end in gaps),
            frames=partial(self.iter_blocks, signals=False),
            signals=partial(self.iter_blocks, frames=False),
            places=places,
        )

    def _get_pose(self, time: float) -> dict[str, float]:
        pose_samples = (
            samples for samples in self._current_batch.samples if samples.stream in self.pose_streams
        )
        return self._previous_pose | get_pose(pose_samples, time)


class ContentFingerprint:
    """Hashes a run's learned values and frames, independent of its name, clock, format and block size."""

    def __init__(self) -> None:
        self._item_count = self._value_crc = self._frame_sum = 0

    def add(self, block: Block) -> None:
        with np.errstate(over="ignore"):
            values = block.values.astype(np.float32)  # text and binary formats round differently
        self._item_count += len(values) + len(block.frames)
        self._value_crc = zlib.crc32(np.ascontiguousarray(values).data, self._value_crc)
        self._frame_sum += sum(frame.fingerprint for frame in block.frames)

    def __str__(self) -> str:
        return f"{self._item_count}-{self._value_crc:08x}-{self._frame_sum % 2**32:08x}"
