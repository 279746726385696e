"""Extracts a frame's 2,048 pooled ResNet-50 features, with an ONNX graph built from published weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load

from neophobe.data import Array, Frame, RgbImage
from neophobe.errors import NeophobeError
from neophobe.inference.graph_builder import GraphBuilder
from neophobe.inference.network import Network
from neophobe.inference.weights import download_weights, read_weights
from neophobe.support.compute import Cores

INPUT_SIZE = (224, 224)
IMAGENET_MEAN, IMAGENET_STD = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
BLOCKS_PER_STAGE = (3, 4, 6, 3)
NORM_EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    network: Network
    mask: Array | None = None  # (h, w) bool; True pixels are ignored

    def extract_from_image(self, rgb: RgbImage, cores: Cores) -> Array:
        resized = np.asarray(Image.fromarray(rgb).resize(INPUT_SIZE, Image.Resampling.BICUBIC))
        pixels = (resized - IMAGENET_MEAN) / IMAGENET_STD
        if self.mask is not None:
            pixels[np.asarray(Image.fromarray(self.mask).resize(INPUT_SIZE))] = 0
        return self.network.run(cores, picture=np.ascontiguousarray(pixels.transpose(2, 0, 1)[None]))[0][0]

    def extract_from_frame(self, frame: Frame, cores: Cores) -> Array:
        """Return the features of `frame`, cached on the frame for all detectors."""
        if self.network not in frame.cache:
            frame.cache[self.network] = self.extract_from_image(frame.rgb, cores)
        return frame.cache[self.network]


def load_resnet_graph(source: str) -> bytes:
    """Build the graph from `source`: the path of a safetensors file, or a Hugging Face repository."""
    path = (
        source
        if Path(source).is_file()
        else download_weights(source, "give its path with --set weights=PATH")
    )
    try:
        return build_resnet_graph(load(read_weights(path, source)))
    except (SafetensorError, KeyError) as error:
        raise NeophobeError(f"{source} holds no ResNet-50 weights under torchvision's names.") from error


def build_resnet_graph(weights: Mapping[str, Array]) -> bytes:
    """Return a graph from the input "picture", normalized (1, 3, 224, 224), to (1, features)."""
    builder = GraphBuilder()

    def add_conv(source: str, name: str, norm: str, stride: int = 1) -> str:
        """Add the convolution `name`, with the batch normalization `norm` folded in."""
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + NORM_EPSILON)
        kernel = weights[f"{name}.weight"] * gain[:, None, None, None]
        bias = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        return builder.add_node(
            "Conv", source, kernel, bias, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4
        )

    tensor = builder.add_node("Relu", add_conv("picture", "conv1", "bn1", 2))
    tensor = builder.add_node("MaxPool", tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, block_count in enumerate(BLOCKS_PER_STAGE, 1):
        for index in range(block_count):
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            branch = builder.add_node("Relu", add_conv(tensor, f"{block}.conv1", f"{block}.bn1"))
            branch = builder.add_node("Relu", add_conv(branch, f"{block}.conv2", f"{block}.bn2", stride))
            branch = add_conv(branch, f"{block}.conv3", f"{block}.bn3")
            if index == 0:
                tensor = add_conv(tensor, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            tensor = builder.add_node("Relu", builder.add_node("Add", tensor, branch))
    features = builder.add_node("Flatten", builder.add_node("GlobalAveragePool", tensor))
    return builder.serialize(
        {"picture": (np.float32, [1, 3, *INPUT_SIZE])}, {features: (np.float32, [1, "features"])}
    )
