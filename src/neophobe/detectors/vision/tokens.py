"""The 8-bit quantization of patch tokens, which are unit vectors.

A frame's *tokens* are (len(OUTPUT_BLOCKS), patches, TOKEN_WIDTH) uint8, in row-major order over a square
grid. A *bank* of m vectors to compare them with is (TOKEN_WIDTH, m) int8.
"""

from __future__ import annotations

import numpy as np

from neophobe.data import Array

OUTPUT_BLOCKS = (6, 10, 12)  # the transformer blocks whose outputs become tokens
PATCH_SIDE, TOKEN_WIDTH = 14, 384
ZERO_POINT, TOKEN_SCALE = 128, 600.0  # a component is stored as ZERO_POINT + TOKEN_SCALE * value
MAX_WEIGHT, BANK_SCALE = 63, 300.0
PRODUCT_TO_COSINE = 1 / (TOKEN_SCALE * BANK_SCALE)  # scales an integer dot product to a cosine similarity


def normalize_vectors(vectors: Array) -> Array:
    """Scale `vectors` to unit length along the last axis."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def quantize_tokens(vectors: Array) -> Array:
    """Normalize (..., TOKEN_WIDTH) floats and convert them to uint8 tokens."""
    return np.clip(np.rint(normalize_vectors(vectors) * TOKEN_SCALE) + ZERO_POINT, 0, 255).astype(np.uint8)


def dequantize_tokens(tokens: Array) -> Array:
    return (tokens.astype(np.float32) - ZERO_POINT) / np.float32(TOKEN_SCALE)


def quantize_bank(vectors: Array) -> Array:
    """Normalize (m, TOKEN_WIDTH) floats and convert them to a bank."""
    rounded = np.clip(np.rint(normalize_vectors(vectors) * BANK_SCALE), -MAX_WEIGHT, MAX_WEIGHT)
    return np.ascontiguousarray(rounded.T.astype(np.int8))
