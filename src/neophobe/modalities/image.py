"""The image modality, whose payload is an RGB image from a camera's image or video messages."""

from __future__ import annotations

import base64
import io
import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import zstandard

from neophobe.data import CAMERA, Array, Frame, RgbImage
from neophobe.errors import CorruptFrameError, NeophobeError
from neophobe.imaging.bit_depth import create_array_frame
from neophobe.imaging.stills import (
    RawImage,
    decode_image,
    decode_raw_pixels,
    demosaic,
    is_high_bit_depth_gray,
    parse_encoding,
    read_image_size,
    resize_to_fit,
)
from neophobe.modalities import Fields, FrameDecoder, Modality
from neophobe.modalities.image_faults import IMAGE_FAULTS
from neophobe.support.limits import MAX_MESSAGE_BYTES, require_image_size

if TYPE_CHECKING:
    from neophobe.imaging.video import PacketDecoder

MAX_DOWNSCALED_SIDE = 1024
_VIDEO_CODECS = {"h264": r"[hx]\.?264|avc", "hevc": r"[hx]\.?265|hevc", "vp9": "vp9", "av1": "av1"}
_STILL_FORMATS = re.compile(r"jpe?g|png|tif|bmp|webp|avif|^$")
_THERMAL_TOPIC = re.compile(r"therm|infra|lepton|boson|flir|lwir|(?<![a-z])ir(?![a-z])")
# The format also names any conversion before compression: "bayer_rggb8; jpeg compressed mono8" is no mosaic.
_BAYER_FORMAT = re.compile(r"bayer_(rggb|bggr|gbrg|grbg)\d+;(?!.*compressed (bgr|rgb|mono))")
_ZSTD_HEADER = struct.Struct("<II?II")  # height, width, big-endian, step, length of the encoding's name


class ImageModality(Modality):
    name = CAMERA
    # ROS writes a type as `sensor_msgs/msg/Image`, and Protobuf and JSON as `foxglove.RawImage`.
    message_types = re.compile(
        r"(sensor_msgs|foxglove(_msgs)?)(/msg/|\.)(Image|RawImage|CompressedImage|CompressedVideo)"
        r"|.*/FFMPEGPacket"
    )
    default_detectors = ("hazard", "place")
    faults = IMAGE_FAULTS

    def find_rejection(self, topic: str, fields: Fields) -> str | None:
        try:
            image = parse_image_message(fields)
        except NeophobeError:
            return None
        if not image.data:
            return None
        if is_depth_image(topic, image):
            return f"the depth encoding '{image.encoding}' is not read"  # unless the range modality reads it
        is_still = isinstance(image, CompressedImage) and not image.video_codec
        try:
            size = read_image_size(image.data) if is_still else (image.width, image.height)
            require_image_size(*size)
        except NeophobeError as error:
            return str(error).rstrip(".")
        if isinstance(image, RawImage) and not parse_encoding(image.encoding):
            return f"the encoding '{image.encoding}' is not read"
        if is_still and size == (0, 0) and not _STILL_FORMATS.search(image.encoding):
            return f"the format '{image.encoding}' is not read"
        return ""

    def create_decoder(self, topic: str, warn: Callable[[str], None]) -> FrameDecoder:
        @cache
        def get_packet_decoder(codec: str) -> PacketDecoder:
            from neophobe.imaging.video import PacketDecoder  # loads FFmpeg

            return PacketDecoder(topic, codec, warn)

        def decode(time: float, fields: Fields) -> list[Frame]:
            image = parse_image_message(fields)
            if is_depth_image(topic, image):
                raise NeophobeError("it is a depth image")
            if isinstance(image, CompressedImage) and (codec := image.video_codec):
                return get_packet_decoder(codec).decode_packet(time, image.data)
            fingerprint = zlib.crc32(image.data)
            return [Frame(topic, time, image.decode, fingerprint, decode_high_depth=image.decode_raw_pixels)]

        return decode

    def create_frame(self, stream: str, time: float, value: Any) -> Frame:
        return create_array_frame(stream, time, value)

    def encode_message(self, payload: RgbImage) -> tuple[str, Fields]:
        from PIL import Image

        Image.fromarray(payload).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        data = np.frombuffer(file.getvalue(), np.uint8)
        return "sensor_msgs/msg/CompressedImage", {"format": "jpeg", "data": data}

    def simulate(self, scene: int, step: int, is_anomalous: bool = False) -> RgbImage:
        """Return a 96 by 96 image of sinusoidal stripes. An anomaly is a patch of magenta stripes."""
        position = np.indices((96, 96, 1))[scene % 2] / 96
        wave = np.sin(2 * np.pi * (scene + 1) * position + 0.2 * np.sin(step / 3))
        noise = np.random.default_rng([scene, step]).normal(0, 2, (96, 96, 3))
        rgb = np.clip(np.roll([150, 110, 70], scene) + 50 * wave + noise, 0, 255).astype(np.uint8)
        if is_anomalous:
            is_stripe = np.indices((56, 56, 1)).sum(axis=0) // 8 % 2
            rgb[36:92, 8:64] = np.where(is_stripe, (255, 0, 255), (0, 30, 0))
        return rgb

    def create_extreme_values(self) -> list[RgbImage]:
        level_by_shape = {(96, 96): 0, (96, 95): 255, (9, 200): 90, (700, 500): 90}
        return [np.full((*shape, 3), level, np.uint8) for shape, level in level_by_shape.items()]

    def downscale(self, payload: RgbImage) -> RgbImage:
        return resize_to_fit(payload, MAX_DOWNSCALED_SIDE)


@dataclass(frozen=True)
class CompressedImage:
    """An image file or a video packet."""

    data: bytes
    encoding: str
    height: int  # 0 if the message does not state it, as is `width`
    width: int

    @property
    def video_codec(self) -> str | None:
        return next((name for name, regex in _VIDEO_CODECS.items() if re.search(regex, self.encoding)), None)

    def decode(self) -> RgbImage:
        rgb = decode_image(self.data)
        # Some publishers name the Bayer pattern although they have already demosaiced the image.
        is_mosaic = _BAYER_FORMAT.match(self.encoding) and (rgb[:, :, 0] == rgb[:, :, 2]).all()
        return self._convert_colors(rgb[:, :, 0] if is_mosaic else rgb)

    def decode_raw_pixels(self) -> Array | None:
        pixels = decode_raw_pixels(self.data)
        return None if pixels is None else self._convert_colors(pixels)

    def _convert_colors(self, pixels: Array) -> Array:
        if pixels.ndim == 2:
            bayer = _BAYER_FORMAT.match(self.encoding)
            return demosaic(pixels, bayer[1]) if bayer else pixels
        # image_transport passes its pixels to OpenCV, which treats any three channels as BGR.
        return np.ascontiguousarray(pixels[:, :, ::-1]) if "compressed rgb" in self.encoding else pixels


@dataclass(frozen=True)
class _ZstdImage(RawImage):
    """A raw image from image_transport's `zstd` plugin, whose earlier releases write gzip."""

    @classmethod
    def from_bytes(cls, data: bytes) -> _ZstdImage:
        height, width, big_endian, step, name_length = _ZSTD_HEADER.unpack_from(data)
        end = _ZSTD_HEADER.size + name_length
        encoding = data[_ZSTD_HEADER.size : end].decode().lower()
        return cls(data[end:], encoding, height, width, step, big_endian)

    def _parse_grid(self) -> tuple[str, int, Array]:
        max_bytes = min(2 * self.height * max(self.step, 8 * self.width) + 1, MAX_MESSAGE_BYTES)
        try:
            if self.data.startswith(zstandard.FRAME_HEADER):
                data = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(self.data)).read(max_bytes)
            else:
                data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(self.data, max_bytes)
        except (zstandard.ZstdError, zlib.error) as error:
            raise CorruptFrameError(str(error)) from error
        return RawImage._parse_grid(replace(self, data=data))


def parse_image_message(fields: Fields) -> RawImage | CompressedImage:
    """Return the undecoded image in a message's `fields`, or raise NeophobeError."""
    encoding = str(fields.get("encoding") or fields.get("format") or "").lower()
    try:
        height, width, step = (int(fields.get(key) or 0) for key in ("height", "width", "step"))
        data = fields.get("data", b"")
        if not isinstance(data, bytes):  # JSON has no bytes type
            data = base64.b64decode(data) if isinstance(data, str) else bytes(map(int, data or ()))
        if "step" in fields or ("encoding" in fields and parse_encoding(encoding)):
            return RawImage(data, encoding, height, width, step, bool(fields.get("is_bigendian")))
        if "zstd" in encoding:
            return _ZstdImage.from_bytes(data)
        return CompressedImage(data, encoding, height, width)
    except (ValueError, TypeError, OverflowError, struct.error):
        raise NeophobeError("its fields do not describe an image") from None


def is_depth_image(topic: str, image: RawImage | CompressedImage) -> bool:
    """Return whether `image` holds depth. Drivers mix up 16UC1 and mono16, so for those `topic` decides."""
    if "compresseddepth" in image.encoding or image.encoding.startswith(("64fc1", "16sc1")):
        return True
    sensor = infer_sensor(topic)
    if image.encoding.startswith(("16uc1", "32fc1")):
        return sensor != "thermal"
    return sensor == "depth" and (
        image.encoding.startswith("mono16")
        or (isinstance(image, CompressedImage) and is_high_bit_depth_gray(image.data))
    )


def infer_sensor(topic: str) -> str:
    """Return "depth", "thermal" or "", by the last segment that names one: `/depth_camera/ir` is thermal."""
    for segment in reversed(topic.lower().split("/")):
        if "depth" in segment:
            return "depth"
        if _THERMAL_TOPIC.search(segment):
            return "thermal"
    return ""
