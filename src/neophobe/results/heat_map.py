"""Renders heat maps on a fixed color scale, and encodes images for pages."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from neophobe.data import Array, Frame, RgbImage
from neophobe.engine.pipeline import StepResult
from neophobe.imaging.stills import encode_jpeg

# Score, red, green, blue and alpha. Scores below the first stop are transparent.
COLOR_STOPS = np.array(
    [
        (0.8, 255, 225, 70, 0),
        (1.0, 255, 200, 40, 105),
        (1.4, 245, 90, 30, 135),
        (2.0, 205, 10, 90, 155),
    ]
)
_MAX_SCORE = COLOR_STOPS[-1, 0]
_PALETTE = np.stack(
    [np.interp(np.linspace(0, _MAX_SCORE, 256), COLOR_STOPS[:, 0], column) for column in COLOR_STOPS.T[1:]],
    axis=1,
).astype(np.uint8)
MAX_CLIP_SIDE = 400
EMBEDDED_SIZE = (56, 56)  # the browser scales it to the frame


@dataclass(frozen=True, eq=False)
class ScoredFrame:
    frame: Frame
    heat: Array | None

    @cached_property
    def clip_entry(self) -> dict[str, Any]:
        """The JSON form for the review page's player. It is encoded on first use, once for all events."""
        image = encode_jpeg(self.frame.rgb, MAX_CLIP_SIDE, 70)
        return {"time": self.frame.time, "frame": to_data_url(image), "heat": to_heat_url(self.heat)}


def get_scored_frames(step: StepResult) -> list[ScoredFrame]:
    """Return each frame of `step` with its heat map, if a detector produced one."""
    heat_maps = {
        (frame.stream, frame.time): heat
        for rows in step.rows
        for frame, heat in zip(rows.scores.frames, rows.scores.heat, strict=False)
    }
    return [ScoredFrame(frame, heat_maps.get((frame.stream, frame.time))) for frame in step.block.frames]


def is_transparent(heat: Array) -> bool:
    return not (heat > COLOR_STOPS[0, 0]).any()


def render_heat_layer(heat: Array, size: tuple[int, int]) -> Image.Image:
    """Return `heat` as an RGBA image whose width and height are `size`."""
    indices = (np.clip(np.nan_to_num(heat) / _MAX_SCORE, 0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(indices).resize(size, Image.Resampling.BICUBIC)
    image.putpalette(_PALETTE.tobytes(), "RGBA")
    return image.convert("RGBA")


def draw_heat_overlay(rgb: RgbImage, heat: Array) -> RgbImage:
    """Blend `heat`, a (rows, columns) grid of scores that spans the frame, over `rgb`."""
    if is_transparent(heat):
        return rgb
    image = Image.fromarray(rgb)
    layer = render_heat_layer(heat, image.size)
    image.paste(layer, mask=layer)
    return np.asarray(image)


def to_data_url(content: bytes, image_format: str = "jpeg") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def to_heat_url(heat: Array | None) -> str | None:
    """Return `heat` as the data URL of a PNG, or None if it is fully transparent."""
    if heat is None or is_transparent(heat):
        return None
    file = io.BytesIO()
    render_heat_layer(heat, EMBEDDED_SIZE).save(file, "PNG", compress_level=1)
    return to_data_url(file.getvalue(), "png")
