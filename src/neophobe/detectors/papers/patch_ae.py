"""The `patch-ae` detector: scores a frame by the reconstruction error of an autoencoder on its patches.

From Mantegazza et al. 2022, "Sensing anomalies as potential hazards". Section numbers refer to that paper.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from neophobe.data import Array, Block, Frame, RgbImage
from neophobe.detectors.protocol import HAZARD_ROLE, Detector, Explanation, Policy, Scorer, Scores
from neophobe.detectors.settings import check_choices, check_ranges
from neophobe.detectors.vision.heatmap import compute_bounding_box
from neophobe.imaging.stills import encode_jpeg
from neophobe.inference.network import Network
from neophobe.support.compute import Cores

FRAME_SIDE, PATCH_SIDE = 512, 64  # pixels
MIN_VISIBLE_FRACTION = 0.1  # of a patch, outside the mask
POLICY = Policy(rise=0.15, fall=0.3)
INFERENCE_BATCH_SIZE = 8  # patches; bounds memory
HEATMAP_SIDE = 16
MAX_DISPLAYED_ERROR = 2.0  # standard deviations, shown as white in the error image


@dataclass(frozen=True)
class PatchSettings:
    """The keys of `--set`; see docs/papers.md."""

    scale: int = 8  # downsampling factor
    patches: int = 250  # scored per frame; at scale 8 the frame is a single patch
    aggregate: str = "mean"
    quantile: float = 0.75
    filters: int = 128
    bottleneck: int = 16
    samples: int = 2_000_000
    rate: float = 0.001
    batch: int = 64
    augment: int = 0  # 1: flips, crops and rotations, as in the authors' code but not their paper
    precision: str = "float32"
    validation: str = ""  # name of the recording to hold out
    memory: int = 2000  # MB of training frames
    seed: int = 0

    def __post_init__(self) -> None:
        check_choices(
            self,
            scale=(1, 2, 4, 8),
            aggregate=("mean", "quantile"),
            augment=(0, 1),
            precision=("float32", "bfloat16"),
        )
        check_ranges(
            self,
            patches=(1, 2000),
            quantile=(0, 1),
            filters=(1, 512),
            bottleneck=(1, 4096),
            samples=(1, 10**10),
            rate=(1e-8, 1),
            batch=(1, 4096),
            memory=(10, 10**7),
            seed=(0, 2**32),
        )

    @property
    def frame_quantile(self) -> float | None:
        return self.quantile if self.aggregate == "quantile" else None


@dataclass(frozen=True, eq=False)
class PatchExtractor:
    """Downsamples a frame and extracts standardized patches (section 4.1)."""

    scale: int
    mask: Array | None = None  # (h, w) bool of any size; True pixels are ignored

    @property
    def side(self) -> int:
        return FRAME_SIDE // self.scale

    @cached_property
    def visible(self) -> Array:
        """(side, side) bool: the pixels outside the mask."""
        if self.mask is None:
            return np.ones((self.side, self.side), bool)
        return self.downsample(self.mask.astype(np.uint8) * 255) < 32

    def downsample(self, rgb: RgbImage) -> RgbImage:
        """Resize `rgb` to (side, side) by area averaging, or bilinearly if it is smaller than that."""
        image = Image.fromarray(rgb)
        resampling = Image.Resampling.BOX if min(image.size) >= self.side else Image.Resampling.BILINEAR
        return np.asarray(image.resize((self.side, self.side), resampling))

    def compute_moments(self, image: RgbImage) -> tuple[Array, Array]:
        """Return each colour channel's mean and standard deviation. The latter is 1 or more."""
        pixels = image if self.mask is None else image[self.visible]
        planes = np.ascontiguousarray(pixels.reshape(-1, 3).T, np.float32)
        return planes.mean(axis=1), np.maximum(planes.std(axis=1), 1)

    def sample_corners(self, count: int, rng: np.random.Generator) -> Array:
        """Return (count, 2) random top left corners of patches that lie inside the image."""
        return rng.choice(self._valid_corners, count)

    def extract(self, image: RgbImage, corners: Array) -> Array:
        """Return standardized (patches, 3, 64, 64) float32 of a downsampled `image`; 0 under the mask."""
        mean, std = (moment[:, None, None] for moment in self.compute_moments(image))
        windows = sliding_window_view(image, (PATCH_SIDE, PATCH_SIDE), axis=(0, 1))
        return (
            (windows[corners[:, 0], corners[:, 1]] - mean) / std * self.get_visible_pixels(corners)[:, None]
        )

    def get_visible_pixels(self, corners: Array) -> Array:
        """Return (patches, 64, 64) bool: the pixels outside the mask."""
        return sliding_window_view(self.visible, (PATCH_SIDE, PATCH_SIDE))[corners[:, 0], corners[:, 1]]

    @cached_property
    def _valid_corners(self) -> Array:
        integral, n = np.pad(self.visible.cumsum(0).cumsum(1), (1, 0)), PATCH_SIDE
        visible_counts = integral[n:, n:] - integral[n:, :-n] - integral[:-n, n:] + integral[:-n, :-n]
        return np.argwhere(visible_counts >= min(MIN_VISIBLE_FRACTION * n**2, visible_counts.max()))


def aggregate_scores(patch_scores: Array, quantile: float | None) -> float:
    """Return a frame's score: the `quantile` of `patch_scores`, or their mean if it is None."""
    return float(patch_scores.mean() if quantile is None else np.quantile(patch_scores, quantile))


@dataclass(frozen=True, eq=False)
class PatchDetector(Detector):
    kind, role = "patch-ae", HAZARD_ROLE

    stream: str
    network: Network
    extractor: PatchExtractor
    corners: Array  # (patches, 2), sampled once so that scores are deterministic
    quantile: float | None
    policy: Policy = POLICY

    def start(self, threshold: float, cores: Cores) -> Scorer:
        cell_side = self.extractor.side // HEATMAP_SIDE

        def score_frame(frame: Frame) -> tuple[float, Array]:
            errors = self.compute_errors(self.extractor.downsample(frame.rgb), cores)
            score = aggregate_scores(self.score_patches(errors), self.quantile) / threshold
            cells = self._stitch(errors, self.corners).reshape(
                HEATMAP_SIDE, cell_side, HEATMAP_SIDE, cell_side
            )
            heatmap = cells.mean(axis=(1, 3))
            # Edges always have large errors, so rescale the heat map until its peak equals the frame's score.
            return score, heatmap * (score / max(float(heatmap.max()), 1e-9))

        def score_block(block: Block) -> Scores:
            frames = block.get_frames(self.stream)
            scores, heatmaps = zip(*cores.map(score_frame, frames), strict=True)
            return Scores(
                np.array([frame.time for frame in frames]),
                np.array(scores),
                [""] * len(frames),
                lambda row: self._explain(frames[row].rgb, scores[row] * threshold, heatmaps[row], cores),
                frames,
                heatmaps,
            )

        return score_block

    def compute_errors(self, image: RgbImage, cores: Cores) -> Array:
        """Return (patches, 64, 64) absolute errors of a downsampled `image`, averaged over the colours."""
        patches = self.extractor.extract(image, self.corners)
        errors = np.abs(self._reconstruct(patches, cores) - patches).mean(axis=1)
        return errors * self.extractor.get_visible_pixels(self.corners)

    def score_patches(self, errors: Array) -> Array:
        """Return the (patches,) means of `errors` over the visible pixels."""
        visible_counts = self.extractor.get_visible_pixels(self.corners).sum(axis=(1, 2))
        return errors.sum(axis=(1, 2)) / np.maximum(visible_counts, 1)

    def _reconstruct(self, patches: Array, cores: Cores) -> Array:
        batches = np.split(patches, range(INFERENCE_BATCH_SIZE, len(patches), INFERENCE_BATCH_SIZE))
        return np.concatenate(
            [self.network.run(cores, patches=np.ascontiguousarray(batch))[0] for batch in batches]
        )

    def _stitch(self, patches: Array, corners: Array) -> Array:
        """Assemble (patches, ..., 64, 64) into (..., side, side), averaging where they overlap."""
        sums = np.zeros((*patches.shape[1:-2], self.extractor.side, self.extractor.side), np.float32)
        counts = np.zeros(sums.shape[-2:], np.float32)
        for patch, (top, left) in zip(patches, corners.tolist(), strict=True):
            sums[..., top : top + PATCH_SIDE, left : left + PATCH_SIDE] += patch
            counts[top : top + PATCH_SIDE, left : left + PATCH_SIDE] += 1
        return sums / np.maximum(counts, 1)

    def _explain(self, rgb: RgbImage, error: float, heatmap: Array, cores: Cores) -> Explanation:
        """Show the input, the reconstruction and the error of patches that tile the image (figure 5)."""
        image = self.extractor.downsample(rgb)
        corners = np.argwhere(np.ones((self.extractor.side // PATCH_SIDE,) * 2)) * PATCH_SIDE
        patches = self.extractor.extract(image, corners)
        original, reconstruction = (
            self._stitch(tiles, corners).transpose(1, 2, 0)
            for tiles in (patches, self._reconstruct(patches, cores))
        )
        mean, std = self.extractor.compute_moments(image)
        errors = np.abs(reconstruction - original).mean(axis=2) * self.extractor.visible
        images = {
            "frame": rgb,
            "input": original * std + mean,
            "reconstruction": reconstruction * std + mean,
            "error": errors * 255 / MAX_DISPLAYED_ERROR,
        }
        return Explanation(
            f"the view is reconstructed badly, with a mean absolute error of {error:.3f}",
            {"error": error, "box": compute_bounding_box(heatmap)},
            {name: encode_jpeg(np.clip(pixels, 0, 255).astype(np.uint8)) for name, pixels in images.items()},
            heatmap,
        )
