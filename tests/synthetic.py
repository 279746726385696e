"""Small synthetic recordings and network weights."""

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

CHANNELS = ("position", "velocity", "effort", "volts")
TINY_PATCH_AE = {"filters": 4, "samples": 960, "batch": 16, "rate": 0.003}


def render_scene(room, step, side=96):
    """Return an RGB image of a room, whose index sets its colours and stripes."""
    rng = np.random.default_rng([room, step])
    rows, columns = np.indices((side, side)) / side
    wave = np.sin(2 * np.pi * (room + 1) * (columns if room % 2 else rows) + 0.2 * np.sin(step / 3))
    colour = np.roll([150, 110, 70], room)
    return np.clip(colour + 50 * wave[..., None] + rng.normal(0, 2, (side, side, 3)), 0, 255).astype(np.uint8)


def paint_hazard(rgb):
    painted = rgb.copy()
    painted[36:92, 8:64] = np.where(
        np.indices((56, 56)).sum(axis=0)[..., None] // 8 % 2, (255, 0, 255), (0, 30, 0)
    )
    return painted


def write_images(directory, images, name="{:04d}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, rgb in enumerate(images):
        Image.fromarray(rgb).save(directory / name.format(index))
    return directory


def simulate_motion(seed, seconds=12.0, rate=50):
    """Return the times and CHANNELS of a joint in sinusoidal motion."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * rate)) / rate
    phase = 2.5 * times + rng.uniform(0, 6)
    values = np.column_stack(
        [3 + np.sin(phase), 6 + 2.5 * np.cos(phase), 10 - 4 * np.sin(phase), 24 + 0.3 * np.cos(2 * phase)]
    )
    return times, values + rng.normal(0, 0.01, values.shape)


def write_table(path, times, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(
        path, np.column_stack([times, values]), "%.6f", ",", header=",".join(["time", *CHANNELS]), comments=""
    )
    return path


def write_narrow_resnet(path):
    """Write random weights with ResNet-50's layers and a sixteenth of its widths."""
    rng, weights = np.random.default_rng(0), {}

    def add_layer(conv, norm, inputs, outputs, side, gain=1.0):
        weights[f"{conv}.weight"] = rng.normal(
            0, (2 / inputs / side**2) ** 0.5, (outputs, inputs, side, side)
        )
        weights[f"{norm}.weight"], weights[f"{norm}.running_var"] = rng.uniform(0.8, 1.2, (2, outputs)) * [
            [gain],
            [1],
        ]
        weights[f"{norm}.bias"], weights[f"{norm}.running_mean"] = rng.normal(0, 0.05, (2, outputs))

    add_layer("conv1", "bn1", 3, inputs := 4, 7)
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        width = 2 << stage
        add_layer(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", inputs, 4 * width, 1)
        for block in (f"layer{stage}.{index}" for index in range(blocks)):
            add_layer(f"{block}.conv1", f"{block}.bn1", inputs, width, 1)
            add_layer(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            add_layer(f"{block}.conv3", f"{block}.bn3", width, inputs := 4 * width, 1, gain=0.3)
    save_file({name: array.astype(np.float32) for name, array in weights.items()}, path)
    return path
