"""Encodes one camera's frames as patch tokens."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from PIL import Image

from neophobe.data import Array, Frame, RgbImage, Run
from neophobe.detectors.vision.tokens import (
    PATCH_SIDE,
    PRODUCT_TO_COSINE,
    ZERO_POINT,
    dequantize_tokens,
    quantize_bank,
)
from neophobe.errors import NeophobeError
from neophobe.inference.network import Network
from neophobe.support.compute import Cores, filter_decodable

MIN_REFERENCE_COSINE = 0.95  # rounding differences between CPUs leave about 0.99
ENCODING_BATCH_SIZE = 16
FOCUS_TOLERANCE_S = 0.05  # frames this close to the time of a lesson's focus are never skipped


@dataclass(frozen=True, eq=False)
class Encoder:
    """The stored encoder: its networks, input size and mask."""

    network: Network
    product_network: Network  # multiplies integer matrices, which NumPy does slowly
    grid_size: int  # patches per side
    mask: Array | None  # (h, w) bool; True pixels are ignored
    reference_tokens: Array  # (patches, TOKEN_WIDTH) last-block tokens of the test pattern, from training
    mask_fill_value: int = 127

    @classmethod
    def create(cls, grid_size: int, cores: Cores) -> Encoder:
        from neophobe.detectors.vision import dinov2

        network = Network(dinov2.build_encoder_graph(grid_size))
        reference_tokens = network.run(cores, picture=_render_test_pattern(grid_size))[0][-1]
        return cls(network, Network(dinov2.build_product_graph()), grid_size, None, reference_tokens)

    def load(self, cores: Cores) -> EncoderSession:
        """Return a session that reproduces `reference_tokens`: with int8 arithmetic, or else with floats."""
        if cores not in self._needs_floats:
            needs_floats = not EncoderSession(self, cores).verify_reference()
            if needs_floats:
                if not EncoderSession(self, cores, use_floats=True).verify_reference():
                    raise NeophobeError(
                        "The encoder's output on this machine differs from the model's stored reference, "
                        "so its scores cannot be trusted. Upgrade onnxruntime, or learn on this machine."
                    )
                logging.getLogger("neophobe").warning(
                    "This CPU's int8 results differ from the model's reference, so floats are used."
                )
            self._needs_floats[cores] = needs_floats
        return EncoderSession(self, cores, self._needs_floats[cores])

    @cached_property
    def _needs_floats(self) -> dict[Cores, bool]:
        return {}

    @property
    def image_side(self) -> int:
        return self.grid_size * PATCH_SIDE

    def get_resized_image(self, frame: Frame) -> RgbImage:
        """Return `resize_image(frame.rgb)`, cached on the frame."""
        if self.grid_size not in frame.cache:
            frame.cache[self.grid_size] = self.resize_image(frame.rgb)
        return frame.cache[self.grid_size]

    def resize_image(self, rgb: RgbImage) -> RgbImage:
        """Resize `rgb` to the encoder's square input, without cropping."""
        size = self.image_side, self.image_side
        if rgb.shape[:2] == size:
            return rgb
        return np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.BILINEAR, reducing_gap=1.0))

    def apply_mask(self, image: RgbImage) -> RgbImage:
        """Fill the masked pixels of a resized `image`, which attention would spread to every patch."""
        if self.mask is None:
            return image
        return np.where(self._masked_pixels[..., None], np.uint8(self.mask_fill_value), image)

    @cached_property
    def valid_patches(self) -> Array:
        """(patches,) bool: True where less than half of the patch is masked."""
        blocks = self._masked_pixels.reshape(self.grid_size, PATCH_SIDE, self.grid_size, PATCH_SIDE)
        return blocks.mean(axis=(1, 3)).ravel() < 0.5

    @cached_property
    def _masked_pixels(self) -> Array:
        mask = Image.fromarray(np.zeros((1, 1), bool) if self.mask is None else self.mask)
        return np.asarray(mask.resize((self.image_side, self.image_side), Image.Resampling.NEAREST))


@dataclass(frozen=True)
class EncoderSession:
    """An encoder bound to the cores and the arithmetic that it runs with."""

    encoder: Encoder
    cores: Cores
    use_floats: bool = False

    def verify_reference(self) -> bool:
        """Return whether integer products are exact, and the test pattern gives the reference tokens."""
        tokens = self._run_network(_render_test_pattern(self.encoder.grid_size))[-1]
        reference = dequantize_tokens(self.encoder.reference_tokens)
        bank = quantize_bank(reference[:8])
        is_exact = np.array_equal(
            self.compute_products(tokens, bank), (tokens.astype(int) - ZERO_POINT) @ bank
        )
        return is_exact and (dequantize_tokens(tokens) * reference).sum(axis=1).mean() >= MIN_REFERENCE_COSINE

    def encode_frame(self, frame: Frame) -> Array:
        """Return the tokens of `frame`, cached on the frame for all detectors."""
        if self.encoder.network not in frame.cache:
            frame.cache[self.encoder.network] = self.encode_image(self.encoder.get_resized_image(frame))
        return frame.cache[self.encoder.network]

    def encode_image(self, image: RgbImage) -> Array:
        """Mask a resized `image` and return its tokens."""
        return self._run_network(self.encoder.apply_mask(image))

    def compute_products(self, tokens: Array, matrix: Array) -> Array:
        """Return the (n, m) int32 product of (n, width) `tokens` minus ZERO_POINT and an int8 `matrix`."""
        return self.encoder.product_network.run(self.cores, self.use_floats, tokens=tokens, matrix=matrix)[0]

    def find_nearest(self, tokens: Array, bank: Array) -> tuple[Array, Array]:
        """Return the index of each token's nearest column in `bank`, and its cosine distance; both (n,)."""
        products = self.compute_products(tokens, bank)
        columns = products.argmax(axis=1)
        return columns, np.maximum(1 - products[np.arange(len(columns)), columns] * PRODUCT_TO_COSINE, 0)

    def _run_network(self, image: RgbImage) -> Array:
        return self.encoder.network.run(self.cores, self.use_floats, picture=np.ascontiguousarray(image))[0]


def _render_test_pattern(grid_size: int) -> RgbImage:
    y, x = np.mgrid[: grid_size * PATCH_SIDE, : grid_size * PATCH_SIDE]
    return np.dstack([x, y, 200 * ((x // 32 + y // 32) % 2)]).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class EncodedFrame:
    run: Run
    segment_start: float  # seconds
    frame: Frame
    tokens: Array


class FrameRateLimiter:
    """Accepts about one frame per `interval_s` seconds, separately for each key."""

    def __init__(self, interval_s: float) -> None:
        self.interval_s = interval_s
        self._next_times: dict[Hashable, float] = {}

    def accept(self, key: Hashable, time: float) -> bool:
        if time < self._next_times.get(key, -math.inf) - 1e-6:
            return False
        scheduled = self._next_times.get(key, time) + self.interval_s
        self._next_times[key] = max(scheduled, time + self.interval_s / 2)
        return True


def iter_encoded_frames(
    run: Run, camera: str, session: EncoderSession, should_encode: Callable[[Frame], bool]
) -> Iterator[EncodedFrame]:
    """Yield the decodable frames of `camera` that pass `should_encode`, which is called in time order."""
    selected = (
        (frame, block.segment_start)
        for block in run.frames()
        for frame in block.get_frames(camera)
        if should_encode(frame)
    )
    while segment_starts := dict(islice(selected, max(ENCODING_BATCH_SIZE, session.cores.workers))):
        frames = filter_decodable(list(segment_starts), session.cores)
        for frame, tokens in zip(frames, session.cores.map(session.encode_frame, frames), strict=True):
            yield EncodedFrame(run, segment_starts[frame], frame, tokens)


def iter_lesson_frames(
    run: Run, camera: str, session: EncoderSession, max_count: int, focus_time: float | None = None
) -> Iterator[EncodedFrame]:
    """Yield about `max_count` evenly spaced frames and those at `focus_time`. Raise if there are none."""
    limiter, encoded = FrameRateLimiter(run.duration / max_count), None

    def should_encode(frame: Frame) -> bool:
        return limiter.accept(None, frame.time) or (
            focus_time is not None and abs(frame.time - focus_time) < FOCUS_TOLERANCE_S
        )

    for encoded in iter_encoded_frames(run, camera, session, should_encode):
        yield encoded
    if encoded is None:
        raise NeophobeError(f"The selected interval of {run.name} has no frame of {camera}.")
