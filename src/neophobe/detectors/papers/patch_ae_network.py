"""The convolutional autoencoder of `patch-ae` in PyTorch (section 4.2), and its training (section 4.3)."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from neophobe.data import Array
from neophobe.detectors.papers.patch_ae import PATCH_SIDE, PatchSettings
from neophobe.errors import NeophobeError
from neophobe.inference.graph_builder import GraphBuilder, TensorSpec

PLATEAU_EPOCHS = 8
MIN_EPOCH_SAMPLES = 4816  # the paper's smallest training set, for which it chose PLATEAU_EPOCHS


def build_autoencoder(filter_count: int, bottleneck_size: int) -> nn.Sequential:
    widths = [3, filter_count, 2 * filter_count, 4 * filter_count, 8 * filter_count]
    inner_shape = (widths[-1], PATCH_SIDE // 16, PATCH_SIDE // 16)
    layers: list[nn.Module] = []
    for narrow, wide in pairwise(widths):
        layers += [nn.Conv2d(narrow, wide, 3, stride=2, padding=1), nn.LeakyReLU()]
    layers += [
        nn.Flatten(),
        nn.Linear(math.prod(inner_shape), bottleneck_size),
        nn.Linear(bottleneck_size, math.prod(inner_shape)),
        nn.LeakyReLU(),
        nn.Unflatten(1, inner_shape),
    ]
    for wide, narrow in pairwise(widths[::-1]):
        layers += [
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Conv2d(wide, narrow, 3, padding=1),
            nn.LeakyReLU(),
        ]
    return nn.Sequential(*layers[:-1])  # the output has no activation


def train_autoencoder(
    network: nn.Sequential,
    sample_batch: Callable[[int], Array],
    frame_count: int,
    validation_patches: Array,
    settings: PatchSettings,
    device: torch.device,
    progress: Callable[[float], None],
) -> list[float]:
    """Train `network` in place, and return the learning rate after each epoch.

    `sample_batch(size)` returns (size, 3, 64, 64) patches from the `frame_count` training frames.
    """
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(network.parameters(), settings.rate, fused=True)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.1, patience=PLATEAU_EPOCHS)

    def compute_loss(patches: Array) -> torch.Tensor:
        batch = torch.from_numpy(patches).to(device, memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bfloat16"):
            return nn.functional.mse_loss(network(batch).float(), batch)

    rates, epoch_size = [], max(frame_count, MIN_EPOCH_SAMPLES)
    validation_batches = np.split(
        validation_patches, range(settings.batch, len(validation_patches), settings.batch)
    )
    for done_count in range(0, settings.samples, settings.batch):
        loss = compute_loss(sample_batch(min(settings.batch, settings.samples - done_count)))
        if not loss.isfinite():
            raise NeophobeError("Training diverged. Try a lower learning rate, such as --set rate=0.0003.")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (done_count + settings.batch) // epoch_size > done_count // epoch_size:
            with torch.no_grad():
                total_loss = sum(float(compute_loss(batch)) * len(batch) for batch in validation_batches)
            scheduler.step(total_loss / len(validation_patches))
            rates.append(optimizer.param_groups[0]["lr"])
        progress(min((done_count + settings.batch) / settings.samples, 1.0))
    return rates


def export_autoencoder(network: nn.Sequential) -> bytes:
    """Return an ONNX graph from the input "patches" to their reconstructions."""
    builder, tensor = GraphBuilder(), "patches"
    for layer in network:
        weights = [np.ascontiguousarray(parameter.detach().cpu().numpy()) for parameter in layer.parameters()]
        match layer:
            case nn.Conv2d():
                tensor = builder.add_node("Conv", tensor, *weights, strides=layer.stride, pads=[1] * 4)
            case nn.Linear():
                tensor = builder.add_node("Gemm", tensor, *weights, transB=1)
            case nn.LeakyReLU():
                tensor = builder.add_node("LeakyRelu", tensor, alpha=layer.negative_slope)
            case nn.Flatten():
                tensor = builder.add_node("Flatten", tensor)
            case nn.Unflatten():
                tensor = builder.add_node(
                    "Reshape", tensor, np.array([-1, *layer.unflattened_size], np.int64)
                )
            case nn.Upsample():
                tensor = builder.add_node("Resize", tensor, "", np.array([1.0, 1.0, 2.0, 2.0]), mode="linear")
    spec: TensorSpec = (np.float32, ["n", 3, PATCH_SIDE, PATCH_SIDE])
    return builder.serialize({"patches": spec}, {tensor: spec})
