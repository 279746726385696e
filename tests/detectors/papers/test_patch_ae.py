import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import TINY_PATCH_AE, render_scene, write_images
from torch import nn

import neophobe
from neophobe.data import Block, Frame
from neophobe.detectors.papers import patch_ae_network
from neophobe.detectors.papers.patch_ae import PatchDetector, PatchExtractor, PatchSettings
from neophobe.detectors.papers.patch_ae_network import (
    build_autoencoder,
    export_autoencoder,
    train_autoencoder,
)
from neophobe.inference.network import Network
from neophobe.support.compute import Cores

pytestmark = pytest.mark.extended

NOISE_IMAGE = np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)


def score_image(detector, rgb):
    return detector.start(1.0, Cores())(Block.from_frames([Frame.from_rgb(detector.stream, 0, rgb)]))


@pytest.fixture
def recording(tmp_path):
    return write_images(tmp_path / "run", [render_scene(0, step) for step in range(12)])


def test_defaults_and_layers_match_the_paper():
    settings = PatchSettings()
    assert (settings.scale, settings.samples) == (8, 2_000_000)
    assert (settings.rate, settings.aggregate) == (0.001, "mean")
    with torch.device("meta"):
        layers = build_autoencoder(settings.filters, settings.bottleneck)
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
    assert [layer.out_channels for layer in convolutions] == [128, 256, 512, 1024, 512, 256, 128, 3]
    assert [layer.stride[0] for layer in convolutions] == [2] * 4 + [1] * 4
    assert {layer.kernel_size for layer in convolutions} == {(3, 3)}
    linear_shapes = [tuple(layer.weight.shape) for layer in layers if isinstance(layer, nn.Linear)]
    assert linear_shapes == [(16, 16384), (16384, 16)]
    assert sum(isinstance(layer, nn.LeakyReLU) for layer in layers) == 4 + 1 + 3
    assert isinstance(layers[-1], nn.Conv2d)


@pytest.mark.parametrize("scale", [1, 2, 4, 8])
def test_patches_are_crops_of_the_downsampled_and_standardized_frame(scale):
    extractor, side = PatchExtractor(scale), 512 // scale
    image = extractor.downsample(NOISE_IMAGE)
    assert np.abs(image - NOISE_IMAGE.reshape(side, scale, side, scale, 3).mean(axis=(1, 3))).max() <= 1
    corners = extractor.sample_corners(3000, np.random.default_rng(0))
    assert (corners.min(), corners.max()) == (0, side - 64)
    top, left = corners[0]
    expected = ((image - image.mean(axis=(0, 1))) / image.std(axis=(0, 1)))[top : top + 64, left : left + 64]
    np.testing.assert_allclose(
        extractor.extract(image, corners[:1])[0], expected.transpose(2, 0, 1), atol=1e-4
    )


def test_score_aggregates_the_mean_absolute_errors_of_the_pytorch_network():
    torch.manual_seed(0)
    layers, extractor, rgb = build_autoencoder(4, 5), PatchExtractor(2), render_scene(1, 0)
    corners = extractor.sample_corners(11, np.random.default_rng(0))
    patches = torch.from_numpy(extractor.extract(extractor.downsample(rgb), corners))
    with torch.no_grad():
        for parameter in layers.parameters():
            parameter *= 2.5  # so that the output depends on every layer
        errors = (layers(patches) - patches).abs().mean(dim=(1, 2, 3))
    detector = PatchDetector("camera", Network(export_autoencoder(layers)), extractor, corners, None)
    mean_scores, quantile_scores = (
        score_image(detector, rgb),
        score_image(replace(detector, quantile=0.7), rgb),
    )
    assert mean_scores.values[0] == pytest.approx(errors.mean().item(), rel=1e-4)
    assert quantile_scores.values[0] == pytest.approx(errors.quantile(0.7).item(), rel=1e-4)
    assert list(mean_scores.explain(0).pictures) == ["frame", "input", "reconstruction", "error"]


def test_learning_rate_drops_tenfold_after_more_than_eight_epochs_without_improvement(monkeypatch):
    monkeypatch.setattr(patch_ae_network, "MIN_EPOCH_SAMPLES", 1)
    batch_sizes = []

    def sample_batch(size):
        batch_sizes.append(size)
        return np.zeros((size, 3, 64, 64), np.float32)  # gives no gradient

    rates = train_autoencoder(
        nn.Sequential(nn.Conv2d(3, 3, 1, bias=False)),
        sample_batch,
        frame_count=2,
        validation_patches=np.ones((1, 3, 64, 64), np.float32),
        settings=PatchSettings(samples=23, batch=2),
        device=torch.device("cpu"),
        progress=lambda fraction: None,
    )
    assert rates == pytest.approx([1e-3] * 9 + [1e-4] * 3)
    assert sum(batch_sizes) == 23


def test_masked_pixels_do_not_affect_the_score(recording):
    mask, progress = np.zeros((96, 96), bool), {}
    mask[48:] = True
    settings = {**TINY_PATCH_AE, "samples": 32, "scale": 4, "patches": 5, "augment": 1}
    model = neophobe.learn(
        recording,
        threads=1,
        method="patch-ae",
        settings=settings,
        masks={"": mask},
        progress=progress.__setitem__,
    )
    images = np.array([render_scene(0, 0)] * 3)
    images[1, 52:], images[2, :44] = 255, 255
    original, masked_change, visible_change = (
        score_image(model.detectors[0].detector, rgb).values[0] for rgb in images
    )
    assert masked_change == original != visible_change
    assert [fraction for task, fraction in progress.items() if task.startswith("Training")] == [1.0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale": 3}, "one of 1, 2, 4, 8"),
        ({"samples": 0}, "from 1 to"),
        ({"rate": "nan"}, "not nan"),
        ({"validation": "x"}, "They are: run"),
    ],
)
def test_invalid_settings_are_rejected(recording, settings, message):
    with pytest.raises(neophobe.NeophobeError, match=message):
        neophobe.learn(recording, threads=1, method="patch-ae", settings=settings)


def test_missing_pytorch_gives_the_install_command(recording, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(neophobe.NeophobeError, match=r"pip install '\.\[papers\]'"):
        neophobe.learn(recording, threads=1, method="patch-ae")
