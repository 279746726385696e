"""Builds the encoder, DINOv2 ViT-S/14, as an int8 ONNX graph from its published weights.

Weights are quantized to 7 bits, so that x86 CPUs without VNNI cannot saturate and all CPUs compute the same
integer sums. To recover the lost precision, the residual stream is kept in a randomly rotated basis, which
spreads the few outlier features that would otherwise set the quantization scale.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from neophobe.data import Array
from neophobe.detectors.vision.tokens import (
    MAX_WEIGHT,
    OUTPUT_BLOCKS,
    PATCH_SIDE,
    TOKEN_SCALE,
    TOKEN_WIDTH,
    ZERO_POINT,
)
from neophobe.inference.graph_builder import CONTRIB_DOMAIN, GraphBuilder
from neophobe.inference.weights import download_weights, read_weights

REPOSITORY = "facebook/dinov2-small"
HEAD_COUNT, PRETRAINED_GRID_SIZE, NORM_EPSILON = 6, 37, 1e-6
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@lru_cache(maxsize=1)
def build_encoder_graph(grid_size: int) -> bytes:
    """Return a graph from the input "picture", (side, side, 3) uint8, to a grid of patch tokens."""
    from safetensors.numpy import load

    hint = "set NEOPHOBE_WEIGHTS to its path"
    path = os.environ.get("NEOPHOBE_WEIGHTS") or download_weights(REPOSITORY, hint)
    return _EncoderBuilder(load(read_weights(path, REPOSITORY))).build(grid_size)


def build_product_graph() -> bytes:
    """Return a graph for the exact product of "tokens", (n, width) uint8, and "matrix", (width, m) int8."""
    builder = GraphBuilder()
    products = builder.add_node("MatMulInteger", "tokens", "matrix", np.array(ZERO_POINT, np.uint8))
    return builder.serialize(
        {"tokens": (np.uint8, ["n", "width"]), "matrix": (np.int8, ["width", "m"])},
        {products: (np.int32, ["n", "m"])},
    )


def build_rotation_matrix() -> Array:
    """Return a random orthogonal matrix that fixes (1, ..., 1), and so commutes with layer normalization."""
    matrices = np.random.RandomState(0).normal(size=(2, TOKEN_WIDTH, TOKEN_WIDTH))
    matrices[:, :, 0] = 1
    first, second = (basis * np.sign(basis[0, 0]) for basis, _ in map(np.linalg.qr, matrices))
    return first @ second.T


class _EncoderBuilder(GraphBuilder):
    """Each `_add_*` method adds layers and returns the name of their output tensor."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        super().__init__()
        self._weights, self._rotation = weights, build_rotation_matrix().astype(np.float32)

    def build(self, grid_size: int) -> bytes:
        residual, outputs = self._add_embedding(grid_size), []
        for block in range(1, max(OUTPUT_BLOCKS) + 1):
            residual = self._add_block(residual, f"encoder.layer.{block - 1}")
            if block in OUTPUT_BLOCKS:
                # Drop the class token.
                patches = self.add_node("Slice", residual, [1], [grid_size**2 + 1], [1])
                outputs.append(
                    self._add_norm_dense(patches, "layernorm", self._rotation, np.zeros(TOKEN_WIDTH))
                )
        stacked = self.add_node("Concat", *outputs, axis=0)
        unit_vectors = self.add_node("LayerNormalization", stacked, np.full(TOKEN_WIDTH, TOKEN_WIDTH**-0.5))
        tokens = self.add_node(
            "QuantizeLinear", unit_vectors, 1 / TOKEN_SCALE, np.array(ZERO_POINT, np.uint8)
        )
        return self.serialize(
            {"picture": (np.uint8, [grid_size * PATCH_SIDE, grid_size * PATCH_SIDE, 3])},
            {tokens: (np.uint8, [len(OUTPUT_BLOCKS), grid_size**2, TOKEN_WIDTH])},
        )

    def _add_embedding(self, grid_size: int) -> str:
        """Add the patch and position embeddings, with the pixel normalization folded into the weights."""
        add_node, weights = self.add_node, self._weights
        projection = "embeddings.patch_embeddings.projection"
        kernel = weights[f"{projection}.weight"].transpose(2, 3, 1, 0)
        bias = weights[f"{projection}.bias"] - (IMAGENET_MEAN / IMAGENET_STD) @ kernel.sum((0, 1))
        kernel = (kernel / (255 * IMAGENET_STD[:, None])).reshape(-1, TOKEN_WIDTH)
        pretrained = weights["embeddings.position_embeddings"][0]
        resize = _build_bicubic_matrix(PRETRAINED_GRID_SIZE, grid_size)
        resized_rows = resize @ pretrained[1:].reshape(PRETRAINED_GRID_SIZE, -1)
        positions = resize @ resized_rows.reshape(grid_size, PRETRAINED_GRID_SIZE, TOKEN_WIDTH)

        rows = add_node("Reshape", "picture", [grid_size, PATCH_SIDE, grid_size, 3 * PATCH_SIDE])
        tiles = add_node("Transpose", rows, perm=[0, 2, 1, 3])
        pixels = add_node("Cast", add_node("Reshape", tiles, [1, grid_size**2, len(kernel)]), to=1)  # float32
        offsets = (positions.reshape(-1, TOKEN_WIDTH) + bias) @ self._rotation
        patches = add_node("Add", add_node("MatMul", pixels, kernel @ self._rotation), offsets)
        class_token = (weights["embeddings.cls_token"] + pretrained[0]) @ self._rotation
        return add_node("Concat", class_token, patches, axis=1)

    def _add_block(self, residual: str, block: str) -> str:
        layers = [
            self._get_dense(f"{block}.attention.attention.{name}") for name in ("query", "key", "value")
        ]
        matrix, bias = (np.concatenate(arrays, axis=-1) for arrays in zip(*layers, strict=True))
        projected = self._add_norm_dense(residual, f"{block}.norm1", matrix, bias)
        qkv = self.add_multi_output_node("Split", 3, projected, axis=2)
        attention = self.add_node("MultiHeadAttention", *qkv, num_heads=HEAD_COUNT, domain=CONTRIB_DOMAIN)
        residual = self._add_branch(
            residual, attention, f"{block}.attention.output.dense", f"{block}.layer_scale1"
        )
        hidden = self._add_norm_dense(residual, f"{block}.norm2", *self._get_dense(f"{block}.mlp.fc1"))
        hidden = self.add_node("Gelu", hidden, domain=CONTRIB_DOMAIN)
        return self._add_branch(residual, hidden, f"{block}.mlp.fc2", f"{block}.layer_scale2")

    def _get_dense(self, name: str) -> tuple[Array, Array]:
        return self._weights[f"{name}.weight"].T, self._weights[f"{name}.bias"]

    def _add_norm_dense(self, residual: str, norm: str, matrix: Array, bias: Array) -> str:
        """Add a layer norm and a dense layer that absorbs its affine part and the inverse rotation."""
        gain, shift = self._weights[f"{norm}.weight"], self._weights[f"{norm}.bias"]
        normalized = self.add_node("LayerNormalization", residual, np.ones(TOKEN_WIDTH), epsilon=NORM_EPSILON)
        return self._add_dense(normalized, self._rotation.T @ (gain[:, None] * matrix), bias + shift @ matrix)

    def _add_branch(self, residual: str, source: str, dense: str, layer_scale: str) -> str:
        """Add dense(`source`) to `residual`, with the layer scale and the rotation folded in."""
        scale = self._weights[f"{layer_scale}.lambda1"]
        matrix, bias = (array * scale @ self._rotation for array in self._get_dense(dense))
        return self.add_node("Add", residual, self._add_dense(source, matrix, bias))

    def _add_dense(self, source: str, matrix: Array, bias: Array) -> str:
        scales = np.maximum(np.abs(matrix).max(axis=0), 1e-12) / MAX_WEIGHT
        quantized = np.rint(matrix / scales).astype(np.int8)
        return self.add_node(
            "DynamicQuantizeMatMul", source, quantized, scales, "", bias, domain=CONTRIB_DOMAIN
        )


def _build_bicubic_matrix(size: int, new_size: int) -> Array:
    """Return the (new_size, size) matrix that interpolates as PyTorch's bicubic mode does."""
    centres = (np.arange(new_size)[:, None] + 0.5) * size / new_size - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    x, a = np.abs(taps - centres), -0.75  # as in Keys' cubic convolution kernel
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, (((x - 5) * x + 8) * x - 4) * a)
    matrix = np.zeros((new_size, size))
    np.add.at(matrix, (np.arange(new_size)[:, None], taps.clip(0, size - 1).astype(int)), weights)
    return matrix
