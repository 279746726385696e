"""Thumbnails and global descriptors of training frames, for retrieving the nearest normal view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from neophobe.data import Array
from neophobe.detectors.vision.encoder import EncodedFrame, EncoderSession
from neophobe.detectors.vision.tokens import TOKEN_WIDTH, dequantize_tokens, quantize_bank, quantize_tokens
from neophobe.imaging.stills import encode_jpeg

SNAPSHOT_SIDE, SNAPSHOT_QUALITY = 256, 65  # pixels along the longer side; JPEG quality
DUPLICATE_COSINE = 0.96  # between corresponding patches; sensor noise alone stays above this


def compute_descriptor(tokens: Array) -> Array:
    """Return a frame's (TOKEN_WIDTH,) uint8 global descriptor: the mean token of the last block."""
    return quantize_tokens(dequantize_tokens(tokens[-1].mean(axis=0, dtype=np.float32)))


class DuplicateFilter:
    """Detects near duplicates of the last distinct frame, such as the frames of a parked robot."""

    def __init__(self) -> None:
        self._last_patches: Array | None = None

    def is_duplicate(self, tokens: Array) -> bool:
        patches, previous = dequantize_tokens(tokens[-1]), self._last_patches
        # Use a low quantile, so that a small object entering the view makes the frame distinct.
        if previous is not None and np.quantile((patches * previous).sum(axis=1), 0.1) > DUPLICATE_COSINE:
            return True
        self._last_patches = patches
        return False


@dataclass(frozen=True, eq=False)
class Snapshot:
    recording: str
    time: float
    jpeg: bytes
    descriptor: Array

    @classmethod
    def from_frame(cls, encoded: EncodedFrame) -> Snapshot:
        jpeg = encode_jpeg(encoded.frame.rgb, SNAPSHOT_SIDE, SNAPSHOT_QUALITY)
        return cls(encoded.run.name, encoded.frame.time, jpeg, compute_descriptor(encoded.tokens))

    def to_facts(self) -> dict[str, object]:
        return {"recording": self.recording, "time": round(self.time, 3)}


@dataclass(frozen=True, eq=False)
class Gallery:
    """Snapshots in columnar form, so that thousands of them take few entries in a model file."""

    recordings: Sequence[str]
    times: Sequence[float]
    jpegs: bytes  # concatenated
    jpeg_end_offsets: Sequence[int]
    descriptors: Array  # (snapshots, TOKEN_WIDTH)

    @classmethod
    def from_snapshots(cls, snapshots: Sequence[Snapshot]) -> Gallery:
        return cls(
            [snapshot.recording for snapshot in snapshots],
            [snapshot.time for snapshot in snapshots],
            b"".join(snapshot.jpeg for snapshot in snapshots),
            list(accumulate(len(snapshot.jpeg) for snapshot in snapshots)),
            np.array([snapshot.descriptor for snapshot in snapshots], np.uint8).reshape(-1, TOKEN_WIDTH),
        )

    @classmethod
    def concatenate(cls, galleries: Sequence[Gallery]) -> Gallery:
        if len(galleries) == 1:
            return galleries[0]
        return cls.from_snapshots([gallery[index] for gallery in galleries for index in range(len(gallery))])

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: int) -> Snapshot:
        jpeg = self.jpegs[self.jpeg_end_offsets[index - 1] if index else 0 : self.jpeg_end_offsets[index]]
        return Snapshot(self.recordings[index], self.times[index], jpeg, self.descriptors[index])

    def compute_similarities(self, tokens: Array, session: EncoderSession) -> Array:
        """Return the (snapshots,) unscaled dot products of the descriptors with that of a frame."""
        bank = quantize_bank(dequantize_tokens(compute_descriptor(tokens))[None])
        return session.compute_products(self.descriptors, bank)[:, 0]


def select_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices into a sequence of `length` items."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int).tolist()
