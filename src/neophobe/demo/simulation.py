"""Simulates camera images and lidar scans of a cylindrical tunnel, and a three-joint arm's motion."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from neophobe.data import Array, RgbImage
from neophobe.modalities.range import RangeImage, ScanGeometry

WIDTH, HEIGHT, FOCAL_LENGTH = 320, 240, 190  # pixels; the tunnel's radius is the unit of length
SPEED = 1.0  # radii per second
TEXTURE_SIZE, TEXELS_PER_UNIT = 512, 80
WALLS = ("rock", "brick", "tiles")
MAX_DEPTH = 12.0

JOINTS = ("shoulder", "elbow", "wrist")
PERIOD_S = 4.0
AMPLITUDE, PHASE_OFFSET = np.array([0.9, 0.7, 1.2]), np.array([0.0, 1.0, 2.3])  # rad
INERTIA, GRAVITY, FRICTION = np.array([2.0, 0.9, 0.2]), np.array([18.0, 8.0, 1.5]), np.array([1.2, 0.8, 0.3])
FAULT_FRICTION = np.array([0.0, 2.0, 0.0])  # N m of extra friction, in the elbow


def simulate_motion(times: Array, rng: np.random.Generator, is_faulty: Array) -> tuple[Array, Array, Array]:
    """Return position, velocity and effort, each (n, joints). `is_faulty` is (n,) bool."""
    angular_frequency = 2 * np.pi / PERIOD_S
    phase = angular_frequency * (times[:, None] + rng.uniform(0, PERIOD_S)) + PHASE_OFFSET
    position, velocity = AMPLITUDE * np.sin(phase), AMPLITUDE * angular_frequency * np.cos(phase)
    coulomb_friction = FRICTION * rng.uniform(0.98, 1.02) + FAULT_FRICTION * is_faulty[:, None]
    friction = coulomb_friction * np.tanh(8 * velocity)
    effort = -INERTIA * angular_frequency**2 * position + GRAVITY * np.cos(position.cumsum(axis=1)) + friction
    noise = rng.normal(size=(3, *position.shape))
    return position + 2e-4 * noise[0], velocity + 5e-3 * noise[1], effort + 0.01 * GRAVITY * noise[2]


def _generate_noise(rng: np.random.Generator, *grid_sizes: int) -> Array:
    """Return tileable value noise, with one octave for each grid size."""
    layers = []
    for size in grid_sizes:
        coarse = np.pad(rng.normal(size=(size, size)).astype("f4"), 2, "wrap")  # tileable
        crop_box = (2, 2, size + 2, size + 2)
        layers.append(
            Image.fromarray(coarse).resize((TEXTURE_SIZE, TEXTURE_SIZE), Image.Resampling.BICUBIC, crop_box)
        )
    return np.mean([np.asarray(layer) for layer in layers], axis=0)


@cache
def _create_textures() -> Array:
    """Return RGB textures of shape (walls, along, around, 3), in the order of `WALLS`."""
    rng = np.random.default_rng(0)
    along, around = np.mgrid[:TEXTURE_SIZE, :TEXTURE_SIZE]
    rock = (1 + 0.7 * _generate_noise(rng, 8, 24, 64, 160))[..., None] * (140, 125, 105)
    mortar = (around % 16 < 2) | ((along + 16 * (around // 16)) % 32 < 2)
    brick = np.where(
        mortar[..., None],
        (190, 180, 165),
        (1 + 0.3 * _generate_noise(rng, 32, 128))[..., None] * (160, 80, 55),
    )
    tiles = np.where(((along // 64 + around // 32) % 2 == 0)[..., None], (235, 240, 240), (40, 120, 170))
    return np.array([rock, brick, tiles], np.float32)


def simulate_scan(heading: float, obstacle: float | None, rng: np.random.Generator) -> RangeImage:
    """Return a noisy 270° scan. `heading` is in radians, and `obstacle` is a crate's distance."""
    geometry = ScanGeometry(-0.75 * np.pi, 0.75 * np.pi, 0.05, MAX_DEPTH)
    directions = geometry.compute_directions(541) * np.exp(1j * heading)
    ranges = 1 / (abs(directions.imag) + 1e-6)
    if obstacle is not None:
        is_hit = (directions.real > 0) & (abs(obstacle * np.tan(np.angle(directions)) + 0.275) < 0.225)
        ranges[is_hit] = obstacle / directions.real[is_hit]
    return RangeImage.from_values(rng.normal(ranges, 0.01), geometry)


def render_image(
    position: float,
    wall: str,
    sway: Sequence[float],
    light: float,
    obstacle: float | None = None,
    mist: float = 0.0,
) -> RgbImage:
    """Render one image. `sway` is its shift in pixels, `obstacle` a crate's distance, `mist` from 0 to 1."""
    center = np.array([WIDTH, HEIGHT]) / 2 + sway
    down, right = np.mgrid[:HEIGHT, :WIDTH].astype("f4") - center[::-1, None, None].astype("f4")
    depth = np.minimum(FOCAL_LENGTH / (np.hypot(right, down) + 1e-3), MAX_DEPTH)
    along = ((position + depth) * TEXELS_PER_UNIT).astype(int) % TEXTURE_SIZE
    around = (np.arctan2(right, down) / (2 * np.pi) * TEXTURE_SIZE).astype(int) % TEXTURE_SIZE
    pixels = (
        _create_textures()[WALLS.index(wall), along, around]
        * (light * np.exp(-0.25 * depth))[..., None]
        * 1.4
    )
    haze = (mist * (1 - np.exp(-1.6 * depth)))[..., None]
    image = Image.fromarray(np.clip(pixels * (1 - haze) + 200 * haze, 0, 255).astype(np.uint8))
    if obstacle is not None:
        left, top, right_edge, bottom = (
            np.array([[0.05, 0.45], [0.5, 0.9]]) * FOCAL_LENGTH / obstacle + center
        ).ravel()
        draw, line_width = ImageDraw.Draw(image), max(round(8 / obstacle), 1)
        draw.rectangle((left, top, right_edge, bottom), (215, 170, 40), (70, 50, 20), line_width)
        draw.line((left, top, right_edge, bottom, right_edge, top, left, bottom), (70, 50, 20), line_width)
    return np.asarray(image)
