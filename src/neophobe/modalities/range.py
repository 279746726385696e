"""The range modality, whose payload is a range image: a depth image, or a 2D lidar scan as a single row."""

from __future__ import annotations

import io
import math
import re
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from neophobe.data import Array, Frame, RgbImage
from neophobe.errors import CorruptFrameError, NeophobeError
from neophobe.imaging.stills import RawImage, decode_raw_pixels, parse_encoding
from neophobe.modalities import Fields, FrameDecoder, FrameFault, Modality
from neophobe.modalities.image import CompressedImage, infer_sensor, is_depth_image, parse_image_message

RANGE = "range"
MIN_RANGE_M = 1e-4  # anything shorter is a zero
PREVIEW_SIDE = 480  # pixels
BACKGROUND_COLOR, RING_COLOR, POINT_COLOR = (255, 255, 255), (150, 150, 150), (20, 70, 140)
_MAX_MILLIMETERS = np.iinfo(np.uint16).max  # a saturated pixel, which is no return
# compressed_depth_image_transport's ConfigHeader: a format, and two parameters that quantize inverse depth.
_COMPRESSED_DEPTH_HEADER = struct.Struct("<iff")


@dataclass(frozen=True)
class ScanGeometry:
    """Angles are in radians, counterclockwise from straight ahead. Ranges are in meters."""

    first_angle: float = -math.pi
    last_angle: float = math.pi
    min_range: float = 0.0
    max_range: float = 1e4

    def compute_directions(self, beam_count: int) -> Array:
        """Return each beam's unit vector as a complex number, whose real axis points ahead."""
        return np.exp(1j * np.linspace(self.first_angle, self.last_angle, beam_count)).astype(np.complex64)


@dataclass(frozen=True, eq=False)
class RangeImage:
    ranges: Array  # (rows, columns) float32 in meters; infinite where there is no return
    geometry: ScanGeometry | None = None  # None for a depth image, and for a scan that is a bare array

    @classmethod
    def from_values(cls, values: Array, geometry: ScanGeometry | None = None) -> RangeImage:
        """Convert meters, or uint16 millimeters. NaN, zero and out-of-range values become no return."""
        limits = geometry or ScanGeometry()
        if values.dtype.kind in "iu":
            values = np.where(values < _MAX_MILLIMETERS, values * np.float32(0.001), 0)
        with np.errstate(invalid="ignore"):  # signaling NaN
            is_return = (values >= max(limits.min_range, MIN_RANGE_M)) & (values < limits.max_range)
            return cls(np.atleast_2d(np.where(is_return, values, np.inf).astype(np.float32)), geometry)

    @property
    def is_scan(self) -> bool:
        return len(self.ranges) == 1

    @property
    def nbytes(self) -> int:
        return self.ranges.nbytes

    def compute_points(self) -> Array:
        """Return a scan's returns as complex numbers, in meters."""
        (ranges,), geometry = self.ranges, self.geometry or ScanGeometry()
        is_return = np.isfinite(ranges)
        return ranges[is_return] * geometry.compute_directions(len(ranges))[is_return]


def _insert_fault(
    change: Callable[[Array], Array | float], image: RangeImage, width: float, seed: int
) -> RangeImage:
    """Apply `change` to a random sector or square, whose `width` is a fraction of the image's."""
    random, ranges = np.random.default_rng(seed), image.ranges.copy()
    side = max(round(width * ranges.shape[1]), 1)
    top, left = (int(random.random() * max(length - side, 0)) for length in ranges.shape)
    region = ranges[top : top + side, left : left + side]
    region[:] = change(region)
    return replace(image, ranges=ranges)


def _create_fault(change: Callable[[Array], Array | float]) -> FrameFault:
    return FrameFault(partial(_insert_fault, change), (0.025, 0.05, 0.1, 0.25), "{:.1%} of the field of view")


class RangeModality(Modality):
    name = RANGE
    message_types = re.compile(
        r"(sensor_msgs|foxglove(_msgs)?)(/msg/|\.)(LaserScan|Image|RawImage|CompressedImage)"
    )
    default_detectors = ("range",)
    faults = {  # noqa: RUF012
        "obstacle": _create_fault(lambda region: np.minimum(region, 0.5 * np.median(region))),
        "blocked": _create_fault(lambda region: 0.1),
        "blind": _create_fault(lambda region: np.inf),
    }

    def find_rejection(self, topic: str, fields: Fields) -> str | None:
        if "data" not in fields:
            return ""
        try:
            image = parse_image_message(fields)
        except NeophobeError:
            return None
        if not image.data:
            return None
        is_readable = (
            parse_encoding(image.encoding) if isinstance(image, RawImage) else "rvl" not in image.encoding
        )
        return "" if is_readable and is_depth_image(topic, image) else "not a readable depth image"

    def create_decoder(self, topic: str, warn: Callable[[str], None]) -> FrameDecoder:
        def decode(time: float, fields: Fields) -> list[Frame]:
            if "data" not in fields:
                return [self.create_frame(topic, time, fields)]
            return [create_depth_frame(topic, time, parse_image_message(fields))]

        return decode

    def create_frame(self, stream: str, time: float, value: Any) -> Frame:
        """`value` is a LaserScan message or its fields, or an array of (beams,) or (height, width)."""
        if isinstance(value, RangeImage):
            image = value
        elif isinstance(value, Mapping):
            image = _parse_scan(value.get)
        elif hasattr(value, "ranges"):
            image = _parse_scan(partial(getattr, value))
        else:
            values = np.asarray(value)
            if values.ndim not in (1, 2) or not values.size or values.dtype.str[1:] not in ("u2", "f4", "f8"):
                raise NeophobeError(
                    "A range frame is a LaserScan, or an array of shape (beams,) or (height, width) in float "
                    f"meters or uint16 millimeters, not {values.dtype} {values.shape}."
                )
            image = RangeImage.from_values(values)
        return Frame(
            stream, time, lambda: image, zlib.crc32(image.ranges.tobytes()), render=render_range_image
        )

    def encode_message(self, payload: RangeImage) -> tuple[str, Fields]:
        from PIL import Image

        if payload.is_scan:
            (ranges,), geometry = payload.ranges, payload.geometry or ScanGeometry()
            return "sensor_msgs/msg/LaserScan", {
                "angle_min": geometry.first_angle,
                "angle_max": geometry.last_angle,
                "angle_increment": (geometry.last_angle - geometry.first_angle) / max(len(ranges) - 1, 1),
                "time_increment": 0.0,
                "scan_time": 0.0,
                "range_min": geometry.min_range,
                "range_max": geometry.max_range,
                "ranges": ranges,
                "intensities": ranges[:0],
            }
        millimeters = np.minimum(np.rint(payload.ranges * 1000), _MAX_MILLIMETERS) % _MAX_MILLIMETERS
        Image.fromarray(millimeters.astype(np.uint16)).save(file := io.BytesIO(), "PNG", compress_level=1)
        data = np.frombuffer(_COMPRESSED_DEPTH_HEADER.pack(0, 0, 0) + file.getvalue(), np.uint8)
        return "sensor_msgs/msg/CompressedImage", {"format": "16UC1; compressedDepth png", "data": data}

    def simulate(self, scene: int, step: int, is_anomalous: bool = False) -> RangeImage:
        """Return a 360° scan of a rectangular room. An anomaly is an object at 0.8 m."""
        geometry = ScanGeometry(-math.pi, math.pi * 179 / 180, 0.1, 12.0)
        directions = geometry.compute_directions(360) * np.exp(0.01j * np.sin(step / 3))
        ranges = 1 / np.maximum(abs(directions.real) / (3 + scene), abs(directions.imag) / 2)
        ranges[200:240] = 0.8 if is_anomalous else ranges[200:240]
        return RangeImage.from_values(np.random.default_rng([scene, step]).normal(ranges, 0.01), geometry)

    def create_extreme_values(self) -> list[Array]:
        return [np.zeros(360), np.full(2, 5e3), np.full(5000, 1e-3), np.full((3, 4), 1000, np.uint16)]


def _parse_scan(get_field: Callable[[str, Any], Any]) -> RangeImage:
    """Read the fields of a sensor_msgs/LaserScan or a foxglove.LaserScan, with increasing angles."""
    try:
        ranges = np.asarray(get_field("ranges", ()))
        ranges = ranges if ranges.dtype.kind == "f" else ranges.astype(float)
        first_angle = float(get_field("angle_min", get_field("start_angle", 0)))
        last_angle = float(get_field("angle_max", get_field("end_angle", 0)))
        if increment := float(get_field("angle_increment", 0)):  # drivers often get `angle_max` wrong
            last_angle = first_angle + increment * (len(ranges) - 1)
        min_range, max_range = float(get_field("range_min", 0)), float(get_field("range_max", 0))
    except (TypeError, ValueError):
        raise NeophobeError("its fields do not describe a scan") from None
    if ranges.ndim != 1 or len(ranges) < 2 or not 0 < abs(last_angle - first_angle) < 4 * math.pi:
        raise NeophobeError(f"the scan has {ranges.size} ranges from {first_angle:g} to {last_angle:g} rad")
    limits = (min_range, min(max_range, ScanGeometry.max_range)) if 0 <= min_range < max_range else ()
    geometry = ScanGeometry(min(first_angle, last_angle), max(first_angle, last_angle), *limits)
    return RangeImage.from_values(ranges if first_angle < last_angle else ranges[::-1], geometry)


def create_depth_frame(stream: str, time: float, image: RawImage | CompressedImage, item: str = "") -> Frame:
    decode = partial(_decode_depth_image, image)
    return Frame(stream, time, decode, zlib.crc32(image.data), item, render=render_range_image)


def is_depth_file(directory: str, pixels: Array) -> bool:
    """Return whether the high-bit-depth gray `pixels` of a file in `directory` are depth and not intensity.

    Unless the directory's name tells, depth is recognized by its holes: zeros, far below all other values.
    """
    if sensor := infer_sensor(directory):
        return sensor == "depth"
    values = pixels[pixels > 0]
    hole_count = pixels.size - len(values)
    low_count = (values < np.median(values) / 20).sum() if len(values) else 0
    return bool(hole_count > pixels.size / 1000 and low_count < hole_count / 100)


def _decode_depth_image(image: RawImage | CompressedImage) -> RangeImage:
    """Decode 16UC1 in millimeters, 32FC1 in meters, an image file of either, or compressedDepth."""
    data = image.data
    has_header = "compresseddepth" in image.encoding and not data.startswith(b"\x89PNG")
    pixels = (
        decode_raw_pixels(data[_COMPRESSED_DEPTH_HEADER.size :]) if has_header else image.decode_raw_pixels()
    )
    if pixels is None or pixels.ndim != 2:
        raise CorruptFrameError("it is not a depth image of 16 or 32 bits")
    if has_header and image.encoding.startswith("32f"):
        _, scale, offset = _COMPRESSED_DEPTH_HEADER.unpack_from(data)
        with np.errstate(all="ignore"):
            pixels = np.where(pixels > 0, scale / (pixels.astype(np.float32) - offset), 0)
    return RangeImage.from_values(pixels)


def render_range_image(image: RangeImage) -> RgbImage:
    """Draw a scan from above, or a depth image in gray: near is bright, and no return is dark blue."""
    if image.is_scan:
        points = image.compute_points()
        return draw_top_view([(points, POINT_COLOR, 1)], choose_view_radius(points))
    is_return = np.isfinite(image.ranges)
    log_ranges = np.log(image.ranges)
    sampled = log_ranges[::4, ::4][is_return[::4, ::4]]
    near, far = np.quantile(sampled, [0.02, 0.98]) if len(sampled) else (0.0, 0.0)
    gray = np.interp(log_ranges, [near - 0.1, far + 0.1], [255, 50]).astype(np.uint8)
    return np.where(is_return[..., None], gray[..., None], np.array([0, 0, 60], np.uint8))


def choose_view_radius(points: Array) -> float:
    """Return a radius in meters that contains 90% of `points`: a power of 2, so that it rarely changes."""
    return 2.0 ** math.ceil(math.log2(max(np.quantile(abs(points), 0.9) if len(points) else 0, 2)))


def project_to_view(points: Array, radius: float) -> Array:
    """Return (n, 2) x and y as fractions of a top view, with the sensor at the center and facing up."""
    return 0.5 - np.column_stack([points.imag, points.real]) / (2 * radius)


def draw_top_view(
    layers: list[tuple[Array, tuple[int, int, int], int]], radius: float, legend: Sequence[str] = ()
) -> RgbImage:
    """Draw `layers` in order over distance rings. Each has points, a color, and a dot radius in pixels."""
    from PIL import Image, ImageDraw

    canvas, center = Image.new("RGB", (PREVIEW_SIDE, PREVIEW_SIDE), BACKGROUND_COLOR), PREVIEW_SIDE // 2
    draw = ImageDraw.Draw(canvas)
    for fraction in (0.25, 0.5, 1.0):
        draw.circle((center, center), fraction * center - 1, outline=RING_COLOR)
        draw.text(
            (center + 3, center * (1 - fraction) + 3), f"{fraction * radius:g} m", RING_COLOR, font_size=13
        )
    draw.polygon([(center, center - 8), (center - 5, center + 5), (center + 5, center + 5)], "black")
    for points, color, dot_radius in layers:
        for x, y in (project_to_view(points[abs(points) < 2 * radius], radius) * PREVIEW_SIDE).tolist():
            draw.rectangle((x - dot_radius, y - dot_radius, x + dot_radius, y + dot_radius), color)
    for index, (label, (_, color, _)) in enumerate(zip(legend, layers, strict=False)):
        draw.text((6, 4 + 18 * index), label, color, font_size=15)
    return np.asarray(canvas)
