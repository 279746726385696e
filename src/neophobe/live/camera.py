"""Reads a camera device or an RTSP stream through PyAV."""

import os
import struct
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EINVAL
from pathlib import Path
from typing import Any

import av

from neophobe.data import CAMERA, Frame, RgbImage
from neophobe.errors import CorruptFrameError, NeophobeError
from neophobe.imaging.video import CORRUPT_VIDEO, create_video_frame
from neophobe.live.clock import ConnectionClock
from neophobe.live.context import RETRY_INTERVAL_S, SourceContext
from neophobe.support.formatting import format_list, redact_url

OPEN_TIMEOUT_S, READ_TIMEOUT_S = 10.0, 3.0
POLL_INTERVAL_S = 0.004  # for a device's next frame
RTSP_OPTIONS = {"rtsp_transport": "tcp", "allowed_media_types": "video", "analyzeduration": "100000"}

V4L2_CODECS = {b"MJPG": "mjpeg", b"JPEG": "mjpeg", b"H264": "h264"}  # FFmpeg's name for each FourCC
# struct v4l2_format of linux/videodev2.h: a type, then a pointer-aligned union of 200 bytes.
V4L2_FORMAT = struct.Struct("I0P2I4s188x")  # type, width, height and pixel format
VIDIOC_G_FMT = 0xC0005604 | V4L2_FORMAT.size << 16
V4L2_BUF_TYPE_VIDEO_CAPTURE = 1


class CameraSource:
    def __init__(
        self,
        address: str,
        context: SourceContext,
        input_format: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        """`input_format` is FFmpeg's name for the codec or pixel format to request from a device."""
        self._context, self._input_format, self._ca_file = context, input_format, ca_file
        if "://" in address:
            self.name, self._url, self._demuxer = redact_url(address), address, "rtsp"
        elif sys.platform == "darwin":
            self.name, self._url, self._demuxer = f"camera {address}", address, "avfoundation"
        else:
            self._url = f"/dev/video{address}" if address.isdecimal() else address
            self.name, self._demuxer = self._url, "v4l2"
        if input_format not in (None, *av.codecs_available, *av.video.format.names):
            raise NeophobeError(
                f"There is no camera format '{input_format}'. Common formats are mjpeg, h264 and yuyv422."
            )
        stream = context.resolver.resolve_frame_stream("camera", CAMERA)
        if stream is None:
            cameras = context.resolver.schema.get_streams(CAMERA)
            raise NeophobeError(
                f"{self.name} is one camera, and the model's cameras are: {format_list(cameras)}."
                + (" Choose one with --remap camera=NAME." if cameras else "")
            )
        self._stream = stream

    def run(self) -> None:
        stop_event = self._context.workers.stop_event
        while not stop_event.is_set():
            try:
                with self._open_container() as container:
                    reason = self._read_frames(container)
            except (av.ExitError, TimeoutError):
                reason = "timed out"
            except (av.FFmpegError, ConnectionError) as error:
                reason = str(error.strerror)  # `str(error)` would include the URL's password
                if self._input_format and error.errno == EINVAL:
                    reason += f", or it does not support {self._input_format}"
            if reason:
                self._context.report_disconnected(self.name, f"no connection to {self.name}: {reason}")
                stop_event.wait(RETRY_INTERVAL_S)

    def _open_container(self) -> Any:
        # FFmpeg's timeouts cannot interrupt a blocking VIDIOC_DQBUF, so a device is opened with O_NONBLOCK.
        flags = {"fflags": f"+{av.container.Flags.non_block.value}"} if self._demuxer == "v4l2" else {}
        with _capture_tls_errors():
            return av.open(
                self._url,
                format=self._demuxer,
                options=self._get_demuxer_options(),
                container_options=flags,
                timeout=(OPEN_TIMEOUT_S, READ_TIMEOUT_S),
            )

    def _get_demuxer_options(self) -> dict[str, str]:
        if self._demuxer == "rtsp":
            return RTSP_OPTIONS | (
                {"ca_file": str(self._ca_file), "tls_verify": "1"} if self._ca_file else {}
            )
        if self._demuxer == "avfoundation":
            return {"framerate": "30"}
        # Queried at each attempt, since the device may be plugged in later.
        input_format = self._input_format or read_v4l2_codec(self._url)
        return {"input_format": input_format} if input_format else {}

    def _read_frames(self, container: Any) -> str:
        """Enqueue frames until the stream fails. Return the reason, or "" if it only has a backlog."""
        if not container.streams.video:
            return "it has no video stream"
        clock = self._context.create_connection_clock(self.name)
        queue, is_connected = self._context.inputs.frames[self._stream], False
        for packet in _iter_packets(container):
            try:
                frames = self._convert_packet(packet, clock)
            except av.FFmpegError:
                queue.counts.undecodable += 1
                frames = []
            for frame in frames:
                queue.put(frame)
            if frames and not is_connected:
                is_connected = True
                self._context.report_connected(self.name)
            if clock.has_backlog:
                return ""
            if self._context.workers.stop_event.is_set():
                break
        return "the stream ended"

    def _convert_packet(self, packet: Any, clock: ConnectionClock) -> list[Frame]:
        stream = self._stream
        if packet.size and packet.stream.codec_context.name == "mjpeg":
            stamp = float((packet.pts or 0) * packet.time_base)
            return [create_jpeg_frame(stream, clock.map_stamp(stream, stamp), bytes(packet))]
        return [
            create_video_frame(stream, clock.map_stamp(stream, image.time or 0.0), image)
            for image in packet.decode()
        ]


def _iter_packets(container: Any) -> Iterator[Any]:
    """Yield video packets, polling a non-blocking device. Raise TimeoutError after `READ_TIMEOUT_S`."""
    deadline = time.monotonic() + READ_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            for packet in container.demux(container.streams.video[0]):
                yield packet
                deadline = time.monotonic() + READ_TIMEOUT_S
            return
        except BlockingIOError:
            time.sleep(POLL_INTERVAL_S)
    raise TimeoutError


@contextmanager
def _capture_tls_errors() -> Iterator[None]:
    """Raise ConnectionError with FFmpeg's TLS log message, since its error code is only EIO."""
    previous_level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)  # a retry logs the same message
    try:
        with av.logging.Capture() as records:
            yield
    except av.FFmpegError as error:
        for _, component, message in records:
            if component == "tls":
                hint = (
                    ". For a self-signed certificate, use --ca-file"
                    if "certificate" in message.lower()
                    else ""
                )
                raise ConnectionError(0, f"TLS error: {message.strip().rstrip('.')}{hint}") from error
        raise
    finally:
        av.logging.set_level(previous_level)


def create_jpeg_frame(stream: str, frame_time: float, data: bytes) -> Frame:
    """Wrap a Motion JPEG packet. Packets are independent, so only scored frames need decoding."""

    def decode() -> RgbImage:
        codec: Any = av.CodecContext.create("mjpeg", "r")
        codec.thread_count = 1
        try:
            (image,) = codec.decode(av.Packet(data))
        except (av.FFmpegError, ValueError) as error:
            raise CorruptFrameError(CORRUPT_VIDEO) from error
        return create_video_frame(stream, frame_time, image).rgb

    return Frame(stream, frame_time, decode, zlib.crc32(data))


def read_v4l2_codec(device: str) -> str | None:
    """Return the device's current compressed format, which FFmpeg would otherwise replace with a raw one.

    Returns None for a raw format or on an error, which opening the device for capture then reports.
    """
    import fcntl  # not available on Windows

    with suppress(OSError):
        descriptor = os.open(device, os.O_RDWR | os.O_NONBLOCK)
        try:
            request = V4L2_FORMAT.pack(V4L2_BUF_TYPE_VIDEO_CAPTURE, 0, 0, b"")
            reply = fcntl.ioctl(descriptor, VIDIOC_G_FMT, request)
        finally:
            os.close(descriptor)
        return V4L2_CODECS.get(V4L2_FORMAT.unpack(reply)[-1])
    return None
