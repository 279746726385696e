"""The training frames of `hazard`. Their pixels and tokens are kept in a temporary file, to bound memory."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from neophobe.data import Array, RgbImage, Run
from neophobe.detectors.vision.encoder import EncodedFrame, Encoder
from neophobe.detectors.vision.gallery import DuplicateFilter, Snapshot
from neophobe.detectors.vision.image_quality import ImageQualityCheck
from neophobe.detectors.vision.tokens import OUTPUT_BLOCKS, TOKEN_WIDTH


@dataclass(frozen=True, eq=False)
class TrainingFrame:
    run: Run
    segment_start: float  # seconds
    snapshot: Snapshot
    is_duplicate: bool
    quality_metrics: Array


class FrameStore:
    """Holds the metadata in `frames`, and one fixed-size record of tokens and pixels per frame in `file`."""

    def __init__(self, file: BinaryIO, encoder: Encoder) -> None:
        self.frames: list[TrainingFrame] = []
        self._file, self._encoder, self._duplicates = file, encoder, DuplicateFilter()
        self._token_bytes = len(OUTPUT_BLOCKS) * encoder.grid_size**2 * TOKEN_WIDTH
        self._image_bytes = 3 * encoder.image_side**2

    def add(self, encoded: EncodedFrame) -> None:
        image = self._encoder.apply_mask(self._encoder.get_resized_image(encoded.frame))
        self._file.write(encoded.tokens.tobytes() + image.tobytes())
        self._file.flush()
        self.frames.append(
            TrainingFrame(
                encoded.run,
                encoded.segment_start,
                Snapshot.from_frame(encoded),
                self._duplicates.is_duplicate(encoded.tokens),
                ImageQualityCheck().measure(encoded.frame, self._encoder),
            )
        )

    def read_tokens(self, index: int) -> Array:
        return self._read(index, 0, self._token_bytes).reshape(len(OUTPUT_BLOCKS), -1, TOKEN_WIDTH)

    def read_image(self, index: int) -> RgbImage:
        """Return the encoder's input: the resized and masked image."""
        return self._read(index, self._token_bytes, self._image_bytes).reshape(
            self._encoder.image_side, -1, 3
        )

    def sample_tokens(self, indices: Array, count: int) -> Array:
        """Return (blocks, about `count`, TOKEN_WIDTH) shuffled tokens, equally many from each frame."""
        rng, patches = np.random.default_rng(0), np.flatnonzero(self._encoder.valid_patches)
        count_per_frame = -(-count // len(indices))
        tokens = np.concatenate(
            [self.read_tokens(index)[:, rng.permutation(patches)[:count_per_frame]] for index in indices],
            axis=1,
        )
        return tokens.take(rng.permutation(tokens.shape[1]), axis=1)

    def _read(self, index: int, offset: int, size: int) -> Array:
        position = index * (self._token_bytes + self._image_bytes) + offset
        return np.frombuffer(os.pread(self._file.fileno(), size, position), np.uint8)
