"""Reads a video file. Each video track is a camera: `camera`, `camera2` and so on."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.format import Flags
from av.stream import Disposition

from neophobe.data import CAMERA, Batch, Frame
from neophobe.errors import NeophobeError
from neophobe.imaging.video import CORRUPT_VIDEO, create_video_frame
from neophobe.recordings.batching import group_frames
from neophobe.recordings.reader import DataLossWarning, Reader, ReadOptions, Stream
from neophobe.support.limits import require_image_size

_MAX_REORDERED_FRAMES = 16  # the maximum by which H.264 and H.265 store frames out of presentation order
# Before version 19, PyAV rejects a file whose metadata is not UTF-8.
_OPEN_ARGUMENTS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)


class _Track(NamedTuple):
    stream_index: int
    period_s: float


class VideoReader(Reader):
    library_errors = (av.FFmpegError,)

    def _open_container(self) -> Any:
        # The whitelist stops a playlist with a video suffix from opening network addresses.
        # Overflow correction would add a day to a clock that restarts.
        options = {"protocol_whitelist": "file", "correct_ts_overflow": "0"}
        return av.open(str(self.path.absolute()), options=options, **_OPEN_ARGUMENTS)

    def _open(self) -> None:
        try:
            container = self._open_container()
        except av.InvalidDataError:
            raise NeophobeError(
                "the file is not a video, or lacks its index, as a truncated MP4 does."
            ) from None
        with container:
            videos = container.streams.video
            if not videos or videos[0].codec_context is None:
                raise NeophobeError("the file contains no decodable video.")
            self._is_raw_bitstream = bool(container.format.flags & Flags.no_timestamps.value)
            extra_videos = [video for video in videos[1:] if not video.disposition & Disposition.attached_pic]
            self._tracks: dict[str, _Track] = {}
            streams = {}
            for number, video in enumerate([videos[0], *extra_videos], 1):
                name = f"{CAMERA}{number}" if number > 1 else CAMERA
                if video.codec_context is None:
                    streams[name] = Stream(name, "skipped", "video", "unknown codec")
                    continue
                require_image_size(video.codec_context.width, video.codec_context.height)
                streams[name] = Stream(name, CAMERA, f"{video.codec_context.name} video")
                fps = (self.options.fps if self._is_raw_bitstream else None) or video.guessed_rate
                self._tracks[name] = _Track(video.index, 1 / float(fps or self.options.frame_rate))
        self.streams = streams
        if self._is_raw_bitstream and not self.options.fps:
            self.warn(
                f"A raw video stream has no timestamps, so {1 / self._tracks[CAMERA].period_s:.4g} frames "
                "per second is a guess. Give the true rate with --fps."
            )

    @property
    def has_topics(self) -> bool:
        return False

    def _read(self, streams: set[str], pixels: bool) -> Iterator[Batch]:
        """Demultiplex all tracks, so that a selected track which ends early is reported as silent."""
        tracks = [self._iter_frames(pixels and name in streams, name) for name in self._tracks]
        for batch in group_frames(heapq.merge(*tracks, key=lambda frame: frame.time)):
            yield Batch(batch.until, [frame for frame in batch.frames if frame.stream in streams])

    def _iter_frames(self, decode: bool, name: str = CAMERA) -> Iterator[Frame]:
        """Yield the frames of the track `name`, with strictly increasing times from 0."""
        stream_index, period_s = self._tracks[name]
        with self._open_container() as container:
            video = container.streams[stream_index]
            packets = self._iter_packets(container, video)
            packets = (
                packets if self._is_raw_bitstream else self._remove_clock_resets(packets, video, period_s)
            )
            first_pts, time, frame_count = None, -period_s, 0
            for pts, av_frame in _decode_packets(video, packets) if decode else _sort_timestamps(packets):
                if pts is None or self._is_raw_bitstream:
                    time += period_s
                else:
                    first_pts = pts if first_pts is None else first_pts
                    stated_time = float((pts - first_pts) * video.time_base)
                    time = stated_time if stated_time > time else time + 1e-6
                frame_count += 1
                if av_frame is None:
                    yield Frame.from_error(name, time, CORRUPT_VIDEO)
                else:
                    yield create_video_frame(name, time, av_frame)
            if not frame_count and name == CAMERA:
                raise NeophobeError("the file contains no decodable frame.")
            duration_s = float(video.duration * video.time_base) if video.duration else 0.0
            if not duration_s and len(container.streams) == 1:
                duration_s = (container.duration or 0) / av.time_base
            if frame_count != video.frames and time + period_s + 1 < duration_s:
                self.warn(DataLossWarning(f"The video is truncated at {time:.1f} s of {duration_s:.1f} s."))

    def _iter_packets(self, container: Any, video: Any) -> Iterator[Any]:
        file_size = self.path.stat().st_size
        try:
            for packet in container.demux(video):
                if packet.size:
                    self.progress = min((packet.pos or 0) / file_size, 1.0)
                    yield packet
        except (av.FFmpegError, IndexError):
            self.warn(
                DataLossWarning(f"The video is corrupt, and only its first {self.progress:.0%} was read.")
            )

    def _remove_clock_resets(self, packets: Iterable[Any], video: Any, period_s: float) -> Iterator[Any]:
        """Shift presentation timestamps so that each concatenated clip follows the previous one."""
        period = round(period_s / video.time_base)
        has_reliable_dts = video.container.format.flags & Flags.ts_discont.value  # as in MPEG-TS
        shift, max_pts, previous_dts = 0, -math.inf, -math.inf
        for packet in packets:
            if packet.pts is not None:
                dts_decreases = has_reliable_dts and packet.dts is not None and packet.dts < previous_dts
                if dts_decreases or (packet.is_keyframe and packet.pts + shift < max_pts - period):
                    shift = int(max_pts) + period - packet.pts
                    self.warn(
                        "The video's clock restarts, as in concatenated clips. They were read in sequence."
                    )
                previous_dts = previous_dts if packet.dts is None else packet.dts
                packet.pts += shift
                max_pts = max(max_pts, packet.pts)
            yield packet


class VideoClip(VideoReader):
    """The part of a video from `start_s` on. Decoding starts at the preceding keyframe."""

    def __init__(self, path: Path, start_s: float) -> None:
        self._start_s, self._keyframe_s = start_s, 0.0
        super().__init__(path, ReadOptions())

    def iter_timed_frames(self, decode: bool) -> Iterator[tuple[float, Frame]]:
        """Yield each frame with its time relative to `start_s`. The first times may be negative."""
        with self.translate_errors(self.path):
            for frame in self._iter_frames(decode):
                yield frame.time + self._keyframe_s - self._start_s, frame

    def _iter_packets(self, container: Any, video: Any) -> Iterator[Any]:
        origin = video.start_time or 0
        if self._start_s:
            container.seek(origin + int(self._start_s / video.time_base), stream=video)
        packets = super()._iter_packets(container, video)
        head = list(islice(packets, 2 * _MAX_REORDERED_FRAMES))  # contains the first frame to be presented
        timestamps = [packet.pts for packet in head if packet.pts is not None and not packet.is_discard]
        self._keyframe_s = float((min(timestamps, default=origin) - origin) * video.time_base)
        yield from chain(head, packets)


def _sort_timestamps(packets: Iterable[Any]) -> Iterator[tuple[int | None, None]]:
    """Like `_decode_packets`, but without decoding."""
    pending: list[int] = []
    for packet in packets:
        if packet.pts is None:
            yield None, None
        elif not packet.is_discard:
            heapq.heappush(pending, packet.pts)
            if len(pending) > _MAX_REORDERED_FRAMES:
                yield heapq.heappop(pending), None
    yield from ((pts, None) for pts in sorted(pending))


def _decode_packets(video: Any, packets: Iterable[Any]) -> Iterator[tuple[int | None, Any]]:
    """Yield (pts, PyAV frame) in presentation order. The frame is None for an undecodable packet."""
    pending: list[int] = []
    is_avi = video.container.format.name == "avi"  # its timestamps are in decoding order
    for packet in chain(packets, [None]):  # None flushes the decoder
        if packet is not None and packet.pts is not None and not packet.is_discard:
            heapq.heappush(pending, packet.pts)
        try:
            av_frames = video.codec_context.decode(packet)
        except av.FFmpegError:
            continue
        for av_frame in av_frames:
            pts = pending[0] if is_avi and pending else av_frame.pts
            while pending and pts is not None and pending[0] <= pts:
                if (lost_pts := heapq.heappop(pending)) < pts:
                    yield lost_pts, None
            yield pts, av_frame
    yield from ((pts, None) for pts in sorted(pending))
