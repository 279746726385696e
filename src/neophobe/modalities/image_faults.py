"""Simulated camera faults. Each is a pure function of an image, a size and a random generator.

For a given seed, a fault has the same position, shape and color at every size. It matches the scene's
brightness and blur, and is gray in a gray image, so that it is no easier to detect than a real fault.
A `scene` has shape (height, width, 3) and floats from 0 to 255; an `alpha` has (height, width) and 0 to 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from neophobe.data import Array, RgbImage
from neophobe.modalities import FrameFault

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
CABLE_COLORS = [(25, 25, 28), (45, 42, 40), (120, 120, 124), (215, 215, 208), (190, 95, 35), (50, 80, 140)]
OBJECT_COLORS = [
    (150, 112, 70), (95, 98, 104), (40, 40, 44), (205, 200, 190), (150, 55, 45), (60, 95, 130), (80, 110, 65),
]  # fmt: skip
TAPE_COLORS = [((195, 50, 45), (225, 222, 215)), ((220, 185, 45), (35, 33, 30))]
MIN_CONTRAST = 25.0  # of 255 levels, between a fault and its background
SUPERSAMPLING = 3


def paint_cable(scene: Array, width: float, random: Generator) -> Array:
    """Add a cable that hangs from the top or crosses the lower half. `width` is a fraction of the image's."""
    position = np.linspace(0, 1, 80)
    bends: Any = sum(
        random.normal(0, 0.05 / n) * np.sin(n * np.pi * position + random.uniform(0, 6)) for n in (1, 2, 3)
    )
    if random.random() < 0.5:
        x, y = random.uniform(0.2, 0.8) + bends, position * random.uniform(0.55, 0.85) - 0.02
    else:
        x, y = position * 1.04 - 0.02, np.interp(position, [0, 1], random.uniform(0.6, 0.9, 2)) + bends
    alpha = _draw_line(scene, x, y, width)
    highlight = _draw_line(scene, x - width / 6, y - width / 6, width / 3)
    color = _choose_contrasting_color(scene, alpha, CABLE_COLORS, random)
    return _blend(scene, alpha, 0.85 * color + 0.15 * highlight[..., None] * (color + 80), random)


def paint_tape(scene: Array, width: float, random: Generator) -> Array:
    """Add striped barrier tape that sags across the image. `width` is a fraction of the image's."""
    position = np.linspace(0, 1, 80)
    y = np.interp(position, [0, 1], random.uniform(0.3, 0.6) + random.uniform(-0.08, 0.08, 2))
    sag = random.uniform(0.02, 0.1) * np.sin(np.pi * position)
    alpha = _draw_line(scene, position * 1.2 - 0.1, y + sag, width)
    rows, columns = np.indices(alpha.shape) / alpha.shape[1]
    stripe = np.clip(0.5 + 4 * np.sin((columns + 0.6 * rows) / width * 2), 0, 1)[..., None]
    first, second = np.array(TAPE_COLORS[random.integers(len(TAPE_COLORS))]) * _estimate_light(scene, alpha)
    creases = 0.9 + 0.1 * _generate_smooth_noise(alpha.shape, 14, random)[..., None]
    return _blend(scene, alpha, (stripe * first + (1 - stripe) * second) * creases, random)


def paint_object(scene: Array, area: float, random: Generator) -> Array:
    """Add a shaded polygon with a shadow to the lower half. `area` is a fraction of the image's."""
    height, width = scene.shape[:2]
    angles = (np.arange(7) + random.uniform(-0.35, 0.35, 7)) * 2 * np.pi / 7
    radii = random.uniform(0.8, 1.2, 7)
    x, y = radii * np.cos(angles) * random.uniform(1, 1.8), radii * np.sin(angles)
    scale = np.sqrt(area * height * width / abs((x * np.roll(y, 1) - y * np.roll(x, 1)).sum() / 2))
    center = random.uniform(0.2, 0.8) * width, random.uniform(0.6, 0.85) * height
    x, y = x * scale + center[0], y * scale + center[1]
    alpha = _draw_polygon(scene, x, y)

    rows, columns = np.indices(alpha.shape)
    facet_angle = np.arctan2(rows - center[1] + 0.25 * scale, columns - center[0] - 0.2 * scale)
    facets = np.where(facet_angle < 0, 1.1, np.where(facet_angle < random.uniform(1, 2), 0.7, 0.9))
    shading = facets - 0.1 * np.clip((rows - center[1]) / scale, -1, 1)
    color = _choose_contrasting_color(scene, alpha, OBJECT_COLORS, random)
    shading += 0.05 * _generate_smooth_noise(alpha.shape, 80, random)
    shadow = _draw_polygon(scene, x + 0.15 * scale, y + 0.2 * scale, blur_radius=scale / 5)
    return _blend(scene * (1 - 0.4 * shadow[..., None]), alpha, color * shading[..., None], random)


def paint_mist(scene: Array, opacity: float, random: Generator) -> Array:
    """Add uneven haze that is thinner at the bottom. `opacity` is its mean."""
    height, width = scene.shape[:2]
    noise = _generate_smooth_noise((height, width), 4, random)
    density = np.linspace(1.2, 0.8, height)[:, None] * np.exp(0.15 * noise)
    alpha = np.clip(opacity * density / density.mean(), 0, 0.97)[..., None]
    airlight = min(float(np.quantile(scene @ LUMA_WEIGHTS, 0.9)) + 15, 235)
    softened = scene + alpha * (_blur(scene, width / 200) - scene)
    return softened + alpha * (airlight - softened)


def paint_lens_dirt(scene: Array, area: float, random: Generator) -> Array:
    """Add defocused brown smears that cover the fraction `area` of the image."""
    shape = scene.shape[:2]
    noise = _generate_smooth_noise(shape, 6, random) + 0.35 * _generate_smooth_noise(shape, 16, random)
    alpha = np.clip(0.5 + (noise - np.quantile(noise, 1 - area)) / 0.5, 0, 1)[..., None]
    dirt = _match_color_mode(scene, np.array([75.0, 62.0, 48.0]) * scene.mean() / 128)
    smeared = 0.45 * _blur(scene, scene.shape[1] / 40) + 0.55 * dirt
    return scene + alpha * (smeared - scene)


def _create_fault(
    paint: Callable[[Array, float, Generator], Array], sizes: tuple[float, ...], size_format: str
) -> FrameFault:
    def apply(rgb: RgbImage, size: float, seed: int) -> RgbImage:
        painted = paint(rgb.astype(np.float32), size, np.random.default_rng(seed))
        return np.clip(np.rint(painted), 0, 255).astype(np.uint8)

    return FrameFault(apply, sizes, size_format)


IMAGE_FAULTS = {
    "cable": _create_fault(paint_cable, (0.0025, 0.005, 0.01, 0.02), "{:.2%} of the width"),
    "tape": _create_fault(paint_tape, (0.005, 0.01, 0.02, 0.04), "{:.1%} of the width"),
    "object": _create_fault(paint_object, (0.001, 0.003, 0.01, 0.03), "{:.1%} of the area"),
    "mist": _create_fault(paint_mist, (0.2, 0.4, 0.6, 0.8), "{:.0%} opaque"),
    "dirty-lens": _create_fault(paint_lens_dirt, (0.02, 0.05, 0.15, 0.4), "{:.0%} of the area"),
}


def _draw_polygon(scene: Array, x: Array, y: Array, blur_radius: float = 0.5) -> Array:
    """Return the antialiased and blurred alpha of a polygon. `x` and `y` are in pixels."""
    from PIL import Image, ImageDraw, ImageFilter

    canvas = Image.new("L", (scene.shape[1] * SUPERSAMPLING, scene.shape[0] * SUPERSAMPLING))
    ImageDraw.Draw(canvas).polygon((np.column_stack([x, y]) * SUPERSAMPLING).ravel().tolist(), fill=255)
    blurred = canvas.reduce(SUPERSAMPLING).filter(ImageFilter.GaussianBlur(float(blur_radius)))
    return np.asarray(blurred, np.float32) / 255


def _draw_line(scene: Array, x: Array, y: Array, width: float) -> Array:
    """Return the alpha of a polyline. `x`, `y` and `width` are fractions of the image's size.

    It is drawn as a polygon, because Pillow's lines have integer widths.
    """
    x, y = x * scene.shape[1], y * scene.shape[0]
    dx, dy = np.gradient(x), np.gradient(y)
    # Pillow also fills a polygon's outline, which adds a supersampled pixel.
    offset = max(width * scene.shape[1] - 1 / SUPERSAMPLING, 0) / 2 / np.hypot(dx, dy)
    outline_x = np.r_[x - dy * offset, (x + dy * offset)[::-1]]
    return _draw_polygon(scene, outline_x, np.r_[y + dx * offset, (y - dx * offset)[::-1]])


def _generate_smooth_noise(shape: Sequence[int], cell_count: int, random: Generator) -> Array:
    """Return a square grid of standard normal values, upsampled bicubically to `shape`."""
    from PIL import Image

    coarse = Image.fromarray(random.standard_normal((cell_count, cell_count), np.float32))
    return np.asarray(coarse.resize((shape[1], shape[0]), Image.Resampling.BICUBIC))


def _blur(scene: Array, radius: float) -> Array:
    from PIL import Image, ImageFilter

    blurred = Image.fromarray(scene.astype(np.uint8)).filter(ImageFilter.GaussianBlur(radius))
    return np.asarray(blurred, np.float32)


def _compute_background_color(scene: Array, alpha: Array) -> Array:
    return np.tensordot(alpha, scene, 2) / max(float(alpha.sum()), 1e-6)


def _estimate_light(scene: Array, alpha: Array) -> float:
    """Return the factor that scales a daylight color to the brightness of the scene under `alpha`."""
    brightness = (_compute_background_color(scene, alpha).mean() + scene.mean()) / 2
    return float(np.clip(brightness / 135, 0.2, 1.05))


def _match_color_mode(scene: Array, colors: Array) -> Array:
    """Return `colors`, converted to gray if `scene` is gray."""
    is_gray = np.ptp(scene[::8, ::8], axis=2).mean() < 2
    return (colors @ LUMA_WEIGHTS)[..., None].repeat(3, -1) if is_gray else colors


def _choose_contrasting_color(
    scene: Array, alpha: Array, palette: Sequence[Sequence[int]], random: Generator
) -> Array:
    """Return a random color of `palette` that has MIN_CONTRAST, or else the one with the highest contrast."""
    colors = _match_color_mode(scene, random.permutation(np.array(palette)) * _estimate_light(scene, alpha))
    contrast = np.abs(colors - _compute_background_color(scene, alpha)).max(axis=1)
    return colors[np.argmax(np.minimum(contrast, MIN_CONTRAST))]


def _blend(scene: Array, alpha: Array, foreground: Array, random: Generator) -> Array:
    """Composite `foreground`, with added sensor noise, over `scene`."""
    noise = 1.5 * random.standard_normal((*alpha.shape, 1), np.float32)
    return scene + alpha[..., None] * (_match_color_mode(scene, foreground) + noise - scene)
