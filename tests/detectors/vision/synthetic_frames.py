"""Renders simulated camera frames, and writes them as image directories."""

import numpy as np
from PIL import Image

from neophobe.demo import simulation


def render_view(index, wall="rock", **faults):
    return simulation.render_image(0.37 * index, wall, (10 * np.sin(index), 5 * np.cos(index)), 1.0, **faults)


def write_frames(directory, images):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"frame{index}.png", compress_level=1)
    return directory
