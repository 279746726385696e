"""Reduces images of more than 8 bits, gray (height, width) or RGB (height, width, 3), to 8-bit RGB."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from neophobe.data import Array, Frame, RgbImage
from neophobe.errors import CorruptFrameError, NeophobeError

PixelRange = tuple[float, float]  # the values that map to black and white

_MIN_SAMPLED_FRAMES = 16  # of each recording; the maximum is twice this
_RANGE_MARGIN = 0.15  # fraction of the range added at each end, for changes of lighting or temperature
_TINT_MARGIN = 0.25  # fraction of the range beyond each end that is clipped, since ambient drift reaches it


def create_array_frame(stream: str, time: float, array: Any) -> Frame:
    """Validate and copy a user's gray or RGB array of 8 or 16 bits."""
    pixels = np.array(array, order="C")  # a copy, since camera drivers reuse their buffers
    has_image_shape = pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
    if not has_image_shape or pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise NeophobeError(
            f"A frame must be uint8 or uint16 of shape (height, width, 3), not {pixels.dtype} {pixels.shape}."
        )
    if pixels.itemsize == 1:
        return Frame.from_rgb(stream, time, np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels)
    fingerprint = zlib.crc32(pixels.data)
    return Frame(
        stream, time, lambda: normalize_contrast(pixels), fingerprint, decode_high_depth=lambda: pixels
    )


def apply_pixel_range(frame: Frame, pixel_range: PixelRange) -> Frame:
    """Return a frame that decodes with `scale_pixels`. An 8-bit image is unchanged."""

    def decode_scaled() -> RgbImage:
        pixels = frame.decode_high_depth()
        return frame.decode() if pixels is None else scale_pixels(pixels, pixel_range)

    return replace(frame, decode=decode_scaled, cache={})


def scale_pixels(pixels: Array, pixel_range: PixelRange) -> RgbImage:
    """Map `pixel_range` linearly to 0-255.

    Gray values far above the range are tinted red, and far below it blue, since clipping hides a hot spot.
    """
    low, high = pixel_range
    levels = (_to_finite_float32(pixels) - np.float32(low)) / np.float32(high - low)
    clipped = np.clip(levels, 0, 1)
    if levels.ndim == 3:
        return _to_uint8(clipped)
    tint = 1 - 1 / (1 + 2 * np.maximum(np.abs(levels - clipped) - _TINT_MARGIN, 0))  # in [0, 1)
    green = clipped * (1 - tint)
    return np.stack(
        [_to_uint8(plane) for plane in (clipped, green, np.where(levels < 0, tint, green))], axis=2
    )


def normalize_contrast(pixels: Array) -> RgbImage:
    """Scale an image by its own range, which loses absolute brightness. For streams with no stored range."""
    if pixels.ndim == 3:
        return np.ascontiguousarray(extract_high_bits(pixels))
    low, high = measure_pixel_range(pixels)
    gray = np.clip((_to_finite_float32(pixels) - low) * (255 / ((high - low) or 1)) + 0.5, 0, 255)
    return np.repeat(gray.astype(np.uint8)[:, :, None], 3, axis=2)


def extract_high_bits(pixels: Array) -> Array:
    """Return the highest 8 bits that are in use. Sensors of 10 to 14 bits fill only the low bits of 16."""
    return (pixels >> max(int(pixels.max()).bit_length() - 8, 0)).astype(np.uint8)


def measure_pixel_range(pixels: Array) -> PixelRange:
    """Return the 0.05th and 99.95th percentiles, which exclude dead and hot pixels."""
    values = _to_finite_float32(pixels)
    low, high = np.percentile(values, [0.05, 99.95])
    return (low, high) if high > low else (values.min(), values.max())


def estimate_pixel_range(recordings: Iterable[Iterable[Frame]]) -> PixelRange | None:
    """Return a camera's range from its frames in each of `recordings`, or None if it has 8 bits.

    Quartiles over frames and the median over recordings make it robust to outliers of both.
    """
    samples = [np.array(ranges) for ranges in map(_sample_frame_ranges, recordings) if ranges]
    if not samples:
        return None
    quartiles = [(np.quantile(ranges[:, 0], 0.25), np.quantile(ranges[:, 1], 0.75)) for ranges in samples]
    low, high = np.median(quartiles, axis=0).tolist()
    margin = _RANGE_MARGIN * (high - low) or 1.0
    return low - margin if low < 0 else max(low - margin, 0.0), high + margin


def _sample_frame_ranges(frames: Iterable[Frame]) -> list[PixelRange]:
    """Return the ranges of evenly spaced `frames`. Stop if the first decodable frame has 8 bits."""
    ranges: list[PixelRange] = []
    stride = 1
    for index, frame in enumerate(frames):
        if index % stride:
            continue
        try:
            pixels = frame.decode_high_depth()
        except CorruptFrameError:
            continue
        if pixels is not None:
            low, high = measure_pixel_range(pixels)
            ranges.append((low if pixels.ndim == 2 else 0.0, high))  # an offset would change the hues
        elif not ranges:
            break
        if len(ranges) == 2 * _MIN_SAMPLED_FRAMES:
            ranges, stride = ranges[::2], 2 * stride
    return ranges


def _to_finite_float32(pixels: Array) -> Array:
    values = pixels.astype(np.float32)
    return np.nan_to_num(values, posinf=0, neginf=0) if pixels.dtype.kind == "f" else values


def _to_uint8(fractions: Array) -> Array:
    return (fractions * 255 + 0.5).astype(np.uint8)
