"""Decodes image files and the raw encodings of ROS and Foxglove to upright RGB, and encodes thumbnails."""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from neophobe.data import Array, Frame, RgbImage
from neophobe.errors import CorruptFrameError, NeophobeError
from neophobe.imaging.bit_depth import extract_high_bits, normalize_contrast
from neophobe.support.limits import MAX_PIXELS, require_image_size

if TYPE_CHECKING:  # every bag imports this module, so functions import Pillow when they need it
    from PIL import Image

_FILE_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "AVIF")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error, Warning)
_ENCODING_ALIASES = {
    "8uc1": "mono8", "16uc1": "mono16", "8uc3": "bgr8", "8uc4": "bgra8", "16uc3": "bgr16",
    "16uc4": "bgra16", "32fc1": "mono32",
    "yuv422": "uyvy", "yuv422_yuy2": "yuyv", "yuy2": "yuyv",
}  # fmt: skip
_ENCODING = re.compile(
    r"(rgba?|bgra?|mono|bayer_(?:rggb|bggr|gbrg|grbg))(8|16|(?<=mono)32)|(uyvy|yuyv|nv12|nv21)"
)
_YUV_FORMATS = ("uyvy", "yuyv", "nv12", "nv21")
_VALUES_PER_PIXEL = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "uyvy": 2, "yuyv": 2}
# BT.601 with limited range, as in cv_bridge. The rows multiply Y - 16, U - 128 and V - 128.
_YUV_TO_RGB = np.array([[1.164, 1.164, 1.164], [0, -0.392, 2.017], [1.596, -0.813, 0]], np.float32)


def create_image_frame(stream: str, time: float, data: bytes, item: str = "") -> Frame:
    """Return a frame that lazily decodes the image file `data`."""
    decode, decode_high_depth = partial(decode_image, data), partial(decode_raw_pixels, data)
    return Frame(stream, time, decode, zlib.crc32(data), item, decode_high_depth=decode_high_depth)


def decode_image(data: bytes) -> RgbImage:
    from PIL import ImageOps

    with _open_image(data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if _has_high_depth_gray_mode(image):
            return normalize_contrast(np.asarray(image))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGBA").convert("RGB"))


def decode_raw_pixels(data: bytes) -> Array | None:
    """Return the unscaled pixels of the image file `data`, or None if it has at most 8 bits."""
    from PIL import ImageOps

    with _open_image(data) as image:
        if _has_high_depth_gray_mode(image):
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(image)
        if not _is_16_bit_color(image, data):
            return None
        from neophobe.imaging.video import decode_16_bit_still  # Pillow keeps only the high byte of colors

        return decode_16_bit_still(data, str(image.format).lower())


def is_high_bit_depth_gray(data: bytes) -> bool:
    """Test the header of the image file `data`, without decoding its pixels."""
    try:
        with _open_image(data) as image:
            return _has_high_depth_gray_mode(image)
    except CorruptFrameError:
        return False


def read_image_size(data: bytes) -> tuple[int, int]:
    """Return the width and height in the header of the image file `data`, or (0, 0) if it is corrupt."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=_FILE_FORMATS) as image:
            return image.size
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise NeophobeError(f"the image exceeds the limit of {MAX_PIXELS:,} pixels.") from None
    except _PILLOW_ERRORS:
        return 0, 0


def resize_to_fit(rgb: RgbImage, max_side: float) -> RgbImage:
    """Return `rgb`, downscaled if needed so that no side exceeds `max_side` pixels."""
    from PIL import Image

    image = Image.fromarray(rgb)
    image.thumbnail((max_side, max_side), Image.Resampling.BILINEAR, reducing_gap=1.0)
    return np.asarray(image)


def encode_jpeg(rgb: RgbImage, max_side: float = 480, quality: int = 80) -> bytes:
    from PIL import Image

    Image.fromarray(resize_to_fit(rgb, max_side)).save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


@contextmanager
def _open_image(data: bytes) -> Iterator[Image.Image]:
    """Open `data` by its magic number, and translate Pillow's errors to CorruptFrameError."""
    from PIL import Image, UnidentifiedImageError

    if data.startswith(b"\xff\xd8"):  # libjpeg would decode the trailing zeros of a power loss as pixels
        data = data.rstrip(b"\0")
    try:
        with Image.open(io.BytesIO(data), formats=_FILE_FORMATS) as image:
            require_image_size(*image.size, CorruptFrameError)
            yield image
    except UnidentifiedImageError:
        raise CorruptFrameError("the data is not an image") from None
    except (*_PILLOW_ERRORS, Image.DecompressionBombError) as error:
        raise CorruptFrameError(str(error)) from error


def _has_high_depth_gray_mode(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_16_bit_color(image: Image.Image, data: bytes) -> bool:
    from PIL import ExifTags

    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)) == 16)
    if image.format == "PPM":  # the third number of the header is the maximum value
        return bool(re.match(rb"P6(\s+\d+){2}\s+(?!255\s)\d{3}", re.sub(rb"#.*", b"", data[:256])))
    return image.format == "PNG" and data[24] == 16  # the bit depth in the IHDR chunk


def parse_encoding(encoding: str) -> tuple[str, int] | None:
    """Return the pixel format and the bits per value, such as ("bgr", 8), or None if unsupported."""
    match = _ENCODING.fullmatch(_ENCODING_ALIASES.get(encoding.lower(), encoding.lower()))
    return (match[1] or match[3], int(match[2] or 8)) if match else None


@dataclass(frozen=True)
class RawImage:
    """The fields of a sensor_msgs/Image or a foxglove.RawImage."""

    data: bytes
    encoding: str
    height: int
    width: int
    step: int  # bytes per row
    big_endian: bool

    def decode(self) -> RgbImage:
        pixel_format, bits, grid = self._parse_grid()
        if pixel_format in _YUV_FORMATS:
            return _convert_yuv(grid, pixel_format, self.height)
        if pixel_format == "mono":
            return normalize_contrast(grid) if bits > 8 else np.repeat(grid[:, :, None], 3, axis=2)
        if bits == 8:
            return _to_rgb(grid, pixel_format)
        if pixel_format.startswith("bayer"):
            return _to_rgb(extract_high_bits(grid), pixel_format)
        return normalize_contrast(_to_rgb(grid, pixel_format))

    def decode_raw_pixels(self) -> Array | None:
        """Return the unscaled gray or RGB pixels, or None if they have 8 bits."""
        pixel_format, bits, grid = self._parse_grid()
        return None if bits == 8 else grid if pixel_format == "mono" else _to_rgb(grid, pixel_format)

    def _parse_grid(self) -> tuple[str, int, Array]:
        """Return the pixel format, the bits per value, and the values (rows, columns) without row padding."""
        data, height, width, step = self.data, self.height, self.width, self.step
        require_image_size(width, height, CorruptFrameError)
        if (parsed := parse_encoding(self.encoding)) is None:
            raise CorruptFrameError(f"the encoding '{self.encoding}' is not supported")
        pixel_format, bits = parsed
        is_planar = pixel_format.startswith("nv")
        row_count = height * 3 // 2 if is_planar else height
        row_bytes = width * _VALUES_PER_PIXEL.get(pixel_format, 1) * bits // 8
        if step < row_bytes or step * row_count > len(data):  # many publishers set `step` to 0, or in pixels
            step = row_bytes if row_bytes * row_count == len(data) else 0
        splits_chroma = (pixel_format in _YUV_FORMATS and width % 2) or (is_planar and height % 2)
        if min(step, width, height) <= 0 or splits_chroma:
            raise CorruptFrameError(f"{len(data):,} bytes are not a {width} x {height} {self.encoding} image")
        rows = np.frombuffer(data, np.uint8, row_count * step).reshape(row_count, step)
        dtype = "<>"[self.big_endian] + {8: "u1", 16: "u2", 32: "f4"}[bits]
        return pixel_format, bits, np.ascontiguousarray(rows[:, :row_bytes]).view(dtype)


def demosaic(mosaic: Array, pattern: str) -> Array:
    """Interpolate a Bayer `mosaic` bilinearly. `pattern` lists its top left 2 x 2 colors, as in "rggb"."""
    height, width = mosaic.shape
    padded = np.pad(mosaic, 1, mode="reflect").astype(f"u{2 * mosaic.itemsize}")  # preserves the pattern
    rgb = np.empty((height, width, 3), f"u{mosaic.itemsize}")
    neighborhood = list(product((-1, 0, 1), repeat=2))
    for y, x, (channel, color) in product((0, 1), (0, 1), enumerate("rgb")):
        offsets = [(dy, dx) for dy, dx in neighborhood if pattern[(y + dy) % 2 * 2 + (x + dx) % 2] == color]
        offsets = [(0, 0)] if (0, 0) in offsets else offsets
        total = sum(
            padded[1 + y + dy : 1 + height + dy : 2, 1 + x + dx : 1 + width + dx : 2] for dy, dx in offsets
        )
        rgb[y::2, x::2, channel] = (total + len(offsets) // 2) // len(offsets)
    return rgb


def _to_rgb(grid: Array, pixel_format: str) -> Array:
    if pixel_format.startswith("bayer"):
        return demosaic(grid, pixel_format[-4:])
    pixels = grid.reshape(len(grid), -1, len(pixel_format))
    if pixel_format == "rgb":
        return pixels
    # Stacking planes is three times as fast as copying a view whose last axis is reordered.
    return np.stack([pixels[:, :, pixel_format.index(color)] for color in "rgb"], axis=2)


def _convert_yuv(grid: Array, pixel_format: str, height: int) -> RgbImage:
    if pixel_format.startswith("nv"):
        luma, chroma = grid[:height], np.repeat(grid[height:], 2, axis=0)
    else:
        luma, chroma = (
            (grid[:, 1::2], grid[:, ::2]) if pixel_format == "uyvy" else (grid[:, ::2], grid[:, 1::2])
        )
    u, v = (chroma[:, 1::2], chroma[:, ::2]) if pixel_format == "nv21" else (chroma[:, ::2], chroma[:, 1::2])
    yuv = np.stack([luma, np.repeat(u, 2, axis=1), np.repeat(v, 2, axis=1)], axis=2).astype(np.float32)
    yuv -= np.array([16, 128, 128], np.float32)
    return np.clip(yuv @ _YUV_TO_RGB + 0.5, 0, 255).astype(np.uint8)
