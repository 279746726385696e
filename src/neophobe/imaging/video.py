"""Converts PyAV's decoded images to frames, for video files, video messages and live cameras."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import VideoReformatter

from neophobe.data import Array, Frame, RgbImage
from neophobe.errors import CorruptFrameError
from neophobe.imaging.bit_depth import normalize_contrast
from neophobe.support.limits import require_image_size

CORRUPT_VIDEO = "the video frame is corrupt"


def create_video_frame(stream: str, time: float, av_frame: Any) -> Frame:
    """Return a frame that lazily converts `av_frame` to RGB."""
    if av_frame.is_corrupt:  # the artifacts of error concealment would be scored as a hazard
        return Frame.from_error(stream, time, CORRUPT_VIDEO)

    def decode_rgb() -> RgbImage:
        if av_frame.format.name.startswith("gray1"):
            return normalize_contrast(_convert_pixels(av_frame, "gray16le"))
        return _convert_pixels(av_frame, "rgb24")

    # The fingerprint excludes the row padding, which is uninitialized memory.
    plane = av_frame.planes[0]
    pixel_bytes = max(1, av_frame.format.padded_bits_per_pixel // 8) if len(av_frame.planes) == 1 else 1
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : av_frame.width * pixel_bytes]
    fingerprint = zlib.crc32(np.ascontiguousarray(rows).data)
    return Frame(
        stream, time, decode_rgb, fingerprint, decode_high_depth=lambda: _extract_raw_pixels(av_frame)
    )


def decode_16_bit_still(data: bytes, codec: str) -> Array | None:
    """Return the unscaled pixels of a 16-bit PNG, TIFF or PPM file."""
    try:
        av_frames = _create_codec_context(codec).decode(av.Packet(data))
    except av.FFmpegError as error:
        raise CorruptFrameError(str(error)) from error
    return _extract_raw_pixels(av_frames[0]) if av_frames else None


def _create_codec_context(codec: str) -> Any:
    context = av.CodecContext.create("libdav1d" if codec == "av1" else codec, "r")
    context.thread_count = 1  # frame threading would delay the output
    return context


def _extract_raw_pixels(av_frame: Any) -> Array | None:
    """Return gray or RGB pixels of 9 to 16 bits. YUV is display-referred at any depth, and gives None."""
    pixel_format = av_frame.format
    bits = 16 if pixel_format.is_bayer and "16" in pixel_format.name else pixel_format.components[0].bits
    is_gray = pixel_format.name.startswith(("gray", "ya"))
    if not 8 < bits <= 16 or not (is_gray or pixel_format.is_rgb):
        return None
    return _convert_pixels(av_frame, "gray16le" if is_gray else "rgb48le") >> (16 - bits)


def _convert_pixels(av_frame: Any, pixel_format: str) -> Array:
    require_image_size(av_frame.width, av_frame.height, CorruptFrameError)
    try:
        pixels = VideoReformatter().reformat(av_frame, format=pixel_format).to_ndarray()
    except av.FFmpegError as error:
        raise CorruptFrameError(str(error)) from error
    return np.ascontiguousarray(_apply_display_matrix(pixels, av_frame))


def _apply_display_matrix(pixels: Array, av_frame: Any) -> Array:
    """Rotate and mirror `pixels`. FFmpeg's `rotation` is not enough: it reports a mirror as 180 degrees."""
    try:
        # `av_frame.side_data` would create a reference cycle that keeps the frame in memory.
        matrix = SideDataContainer(av_frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
    except ValueError:  # PyAV 17, the last release for Python 3.10, rejects unknown side data
        return np.rot90(pixels, round(av_frame.rotation / 90))
    if matrix is None:
        return pixels
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # (x, y) is displayed at (ax + cy, bx + dy)
    pixels, y_scale, x_scale = (pixels.swapaxes(0, 1), b, c) if abs(b) > abs(a) else (pixels, d, a)
    return pixels[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1]


class PacketDecoder:
    """Decodes video that has one packet in each message. It requires every packet, in order."""

    def __init__(self, stream: str, codec: str, warn: Callable[[str], None]) -> None:
        self._stream, self._warn, self._context = stream, warn, _create_codec_context(codec)
        self._has_keyframe = False

    def decode_packet(self, time: float, packet: bytes) -> list[Frame]:
        """Return the frames that `packet` completes, stamped with `time`; none before the first keyframe."""
        try:
            av_frames = self._context.decode(av.Packet(packet)) if packet else []
        except av.FFmpegError:
            if self._has_keyframe:
                return [Frame.from_error(self._stream, time, CORRUPT_VIDEO)]
            self._warn(f"The video on {self._stream} cannot be decoded before its first keyframe.")
            return []
        self._has_keyframe |= bool(av_frames)
        return [create_video_frame(self._stream, time, av_frame) for av_frame in av_frames]
