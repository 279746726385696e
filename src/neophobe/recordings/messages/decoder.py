"""Decodes the serialized messages of one topic into frames or samples."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from neophobe.data import SIGNALS, Array, Frame, Samples
from neophobe.errors import NeophobeError
from neophobe.modalities import Modality, get_modalities
from neophobe.recordings.messages.definitions import normalize_type_name, resolve_fields
from neophobe.recordings.messages.ros_parser import RosParser
from neophobe.recordings.messages.tree_parser import JsonParser, require_limit
from neophobe.recordings.reader import Stream
from neophobe.recordings.sources import find_source_keys, format_source
from neophobe.support.limits import MAX_CHANNELS, MAX_NAME_CHARACTERS

# ROS separates a type's package with a slash, and Protobuf and JSON with a dot.
_POSE_TYPES = re.compile(
    r".*[/.](Odometry|Pose|Pose2D|PoseStamped|PoseInFrame|PoseWithCovariance(Stamped)?|GeoPose\w*|"
    r"NavSatFix|GPSFix|LocationFix|Vehicle(LocalPosition|GlobalPosition|Odometry)|SensorGps)"
)
_BULK_TYPES = re.compile(
    r".*[/.]((Compressed)?PointCloud2?|OccupancyGrid(Update)?|GridCells|GridMap|Costmap|Octomap|Path|"
    r"PoseArray|Marker|MarkerArray|DisparityImage|VelodyneScan|AudioData\w*)|theora_image_transport/.*|"
    r"foxglove.*[/.]((Voxel)?Grid|PosesInFrame|Scene\w+|ImageAnnotations|\w+Audio)"
)


class Parser(Protocol):
    """Parses one topic's serialization format."""

    string_fields: Sequence[str] | None  # top-level; None if only a message reveals them
    has_numbers: bool

    def parse_fields(self, message: bytes) -> Mapping[str, Any]:
        """Return the top-level fields by name. Raise NeophobeError if `message` is corrupt."""

    def parse_keys(self, message: bytes) -> dict[str, str | int]:
        """Return the strings and integers that satisfy `is_key_path`, or nothing if `message` is corrupt."""

    def parse_sample(self, time: float, message: bytes) -> list[Samples]:
        """Return the channels of one message, or nothing if it is corrupt."""

    def parse_samples(self, times: Array, data: bytes, offsets: Array, sizes: Array) -> list[Samples]:
        """Return one `Samples` for each set of channels, from the messages at `offsets` in `data`."""


class MessageDecoder:
    """Decodes the messages of one topic, from a bag or a live source.

    `wire` is "cdr", "ros1", "protobuf" or "json". For ROS, `definition` is the text of the type and its
    dependencies in `encoding` ("ros1msg", "ros2msg" or "ros2idl"); if None, it comes from `message_paths` or
    the standard types. For Protobuf it is a FileDescriptorSet, as bytes or base64. JSON needs none.

    No message raises an exception. A corrupt one becomes an undecodable frame, or is skipped with a call of
    `warn`. For an unsupported type, `stream.kind` is "skipped" and `stream.reason` gives the cause. While
    `is_classified` is False, the first valid message may still change `stream`.

    If several sensors share the topic, set `source_keys` to the paths of the fields that identify them. Their
    values then follow the topic in each channel name: `/sonars/left/range` for ("header/frame_id",).
    """

    def __init__(
        self,
        topic: str,
        type_name: str,
        definition: str | bytes | None = None,
        encoding: str = "ros2msg",
        wire: str = "cdr",
        message_paths: tuple[Path, ...] = (),
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        type_name = normalize_type_name(type_name)
        self.stream = Stream(topic, SIGNALS, type_name or wire, pose=bool(_POSE_TYPES.fullmatch(type_name)))
        self.is_classified = True
        self.source_keys: Sequence[str] = ()
        self._sources: set[str] = set()
        self.modalities = [
            modality for modality in get_modalities().values() if modality.message_types.fullmatch(type_name)
        ]
        self._warn, self._channel_prefix = warn, f"{topic.rstrip('/')}/"
        try:
            if not self.modalities and _BULK_TYPES.fullmatch(type_name):
                raise NeophobeError("a 3D point cloud, map or other bulk data, which is not supported")
            self._parser = self._create_parser(type_name, definition, encoding, wire, message_paths)
        except NeophobeError as error:
            self._skip_stream(str(error))
            return
        self.is_classified = not self.modalities and self._parser.string_fields is not None
        if self.modalities:
            self._set_modality(self.modalities[0])
            return
        self._set_text_channels(self._parser.string_fields or ())
        if not self._parser.has_numbers:
            self._skip_stream("no numeric fields")

    def _create_parser(
        self,
        type_name: str,
        definition: str | bytes | None,
        encoding: str,
        wire: str,
        message_paths: tuple[Path, ...],
    ) -> Parser:
        if wire == "protobuf":
            from neophobe.recordings.messages.protobuf_parser import ProtobufParser  # slow to import

            return ProtobufParser(self.stream, definition or b"", self._warn_skipped)
        if wire == "json":
            return JsonParser(self.stream, self._warn_skipped)
        if wire not in ("cdr", "ros1"):
            raise NeophobeError(f"the message encoding '{wire}' is not supported")
        text = definition.decode(errors="replace") if isinstance(definition, bytes) else definition
        fields = resolve_fields(type_name, text, "ros1msg" if wire == "ros1" else encoding, message_paths)
        return RosParser(self.stream.name, fields, "cdr" if wire == "cdr" else "ros1", self._warn_skipped)

    def frames(self, messages: Sequence[tuple[float, bytes]]) -> list[Frame]:
        """Decode (time, message) pairs in time order. Return nothing unless the stream has frames."""
        frames: list[Frame] = []
        for time, message in messages:
            self.classify_stream(message)
            try:
                if self.stream.has_frames:
                    frames += self._decode_frames(time, self._parser.parse_fields(bytes(message)))
            except NeophobeError as error:
                frames.append(Frame.from_error(self.stream.name, time, str(error)))
        return frames

    def samples(self, messages: Sequence[tuple[float, bytes]]) -> list[Samples]:
        """Decode (time, message) pairs in time order. Return one `Samples` for each set of channels."""
        if self.stream.kind != SIGNALS or not messages:
            return []
        if len(messages) == 1 and not self.source_keys:
            return self._parser.parse_sample(messages[0][0], bytes(messages[0][1]))
        times, payloads = zip(*messages, strict=True)
        sizes = np.fromiter(map(len, payloads), np.int64)
        offsets = sizes.cumsum() - sizes
        return self.decode_packed_samples(np.array(times, np.float64), b"".join(payloads), offsets, sizes)

    def decode_packed_samples(self, times: Array, data: bytes, offsets: Array, sizes: Array) -> list[Samples]:
        """Like `samples`, for a signal stream's messages at `offsets` in the buffer `data`."""
        if not self.source_keys:
            return self._parser.parse_samples(times, data, offsets, sizes)
        rows_by_source = defaultdict(list)
        for row, (start, end) in enumerate(zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True)):
            try:
                rows_by_source[self._resolve_source(data[start:end])].append(row)
            except NeophobeError as error:
                self._warn_skipped(str(error))
        return [
            self._insert_source(samples, source)
            for source, rows in rows_by_source.items()
            for samples in self._parser.parse_samples(times[rows], data, offsets[rows], sizes[rows])
        ]

    def infer_source_keys(self, messages: Sequence[tuple[float, bytes]]) -> tuple[str, ...]:
        """Return the `source_keys` that the interleaving of (time, message) pairs implies."""
        messages_with_keys = [(pair, keys) for pair in messages if (keys := self._parser.parse_keys(pair[1]))]
        rows = [keys for _, keys in messages_with_keys]
        # find_source_keys expects dots in a path.
        paths = {
            path.replace("/", "."): path for row in rows for path in row if row[path] != rows[0].get(path)
        }
        if not paths:
            return ()
        candidates = {name: np.array([row.get(path, "") for row in rows]) for name, path in paths.items()}
        channel_masks: dict[str, Array] = defaultdict(lambda: np.zeros(len(rows), bool))
        for samples in self.samples([(row, pair[1]) for row, (pair, _) in enumerate(messages_with_keys)]):
            for channel in samples.channels:
                name = channel.removeprefix(self._channel_prefix).replace("/", ".")
                channel_masks[name][samples.times.astype(int)] = True
        times = np.array([pair[0] for pair, _ in messages_with_keys])
        return tuple(paths[name] for name in find_source_keys(times, candidates, channel_masks))

    def _resolve_source(self, message: bytes) -> str:
        """Return the path segments that name the sensor of `message`, each followed by a slash."""
        keys = self._parser.parse_keys(message)
        names = (
            format_source(path.rpartition("/")[2], keys.get(path, "")).strip("/") for path in self.source_keys
        )
        source = "".join(f"{name}/" for name in names if name)
        if source not in self._sources:
            require_limit(len(source), MAX_NAME_CHARACTERS, "characters in a name")
            require_limit(len(self._sources) + 1, MAX_CHANNELS, "channels")
            self._sources.add(source)
        return source

    def _insert_source(self, samples: Samples, source: str) -> Samples:
        """Insert `source` after the topic in each channel name. An integer key is no longer a channel."""
        paths = [channel.removeprefix(self._channel_prefix) for channel in samples.channels]
        columns = [column for column, path in enumerate(paths) if path not in self.source_keys]
        channels = tuple(self._channel_prefix + source + paths[column] for column in columns)
        return Samples(samples.stream, channels, samples.times, samples.values[:, columns])

    def decode_text(self, channel: str, message: bytes) -> str | None:
        """Return the value of the text channel `channel`, or None if `message` lacks it or is corrupt."""
        if self.is_classified and channel not in self.stream.text_channels:
            return None
        try:
            value = self._parser.parse_fields(message).get(channel.removeprefix(self._channel_prefix))
        except NeophobeError as error:
            self._warn_skipped(str(error))
            return None
        return value if isinstance(value, str) else None

    def classify_stream(self, message: bytes) -> bool:
        """Determine the modality, or the text channels of JSON, from `message`. Return `is_classified`."""
        if not self.is_classified:
            with suppress(NeophobeError):
                fields = self._parser.parse_fields(bytes(message))
                if self.modalities:
                    self.is_classified = self._select_modality(fields)
                else:
                    self._set_text_channels([key for key in fields if isinstance(fields[key], str | None)])
                    self.is_classified = True
        return self.is_classified

    def _select_modality(self, fields: Mapping[str, Any]) -> bool:
        """Use the first modality that accepts `fields`. Return False if another message is required."""
        rejections = [modality.find_rejection(self.stream.name, fields) for modality in self.modalities]
        if "" in rejections:
            self._set_modality(self.modalities[rejections.index("")])
        elif None in rejections:
            return False
        else:
            self._skip_stream(str(rejections[0]))
        return True

    def _set_modality(self, modality: Modality) -> None:
        self.stream = replace(self.stream, kind=modality.name)
        self._decode_frames = modality.create_decoder(self.stream.name, self._warn)

    def _set_text_channels(self, field_names: Sequence[str]) -> None:
        channels = tuple(self._channel_prefix + name for name in field_names)
        self.stream = replace(self.stream, text_channels=channels)

    def _skip_stream(self, reason: str) -> None:
        self.stream = replace(self.stream, kind="skipped", reason=reason)

    def _warn_skipped(self, reason: str) -> None:
        self._warn(f"A message on {self.stream.name} was skipped: {reason}.")
