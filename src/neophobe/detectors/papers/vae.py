"""The `vae` detector: scores a sliding window by a variational autoencoder's loss or a Monte Carlo band.

From Pangione et al. 2022, "Use of VAE to identify anomalous data in robots", section 3.2.
Windows are (n, samples, channels), with the newest sample last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neophobe.data import Array, Block
from neophobe.detectors.protocol import (
    SIGNALS,
    SIGNALS_ROLE,
    Bands,
    Detector,
    Explanation,
    Policy,
    Scorer,
    Scores,
)
from neophobe.detectors.signals.rows import SAMPLING, Hold, Sampling
from neophobe.support.compute import Cores

Tensor = Any  # a NumPy array in scoring, and a PyTorch tensor in training
Layers = Sequence[Sequence[Tensor]]  # for each layer, an (inputs, outputs) matrix and a bias

NEGATIVE_SLOPE = 0.01  # of the leaky ReLU
LOG_VARIANCE_RANGE = (-20.0, 20.0)
MAX_BATCH_VALUES, MAX_BATCH_WINDOWS = 2_000_000, 512
MAX_INPUT_MAGNITUDE = 1e12  # the square of a larger value could overflow float32
MIN_BAND_HALF_WIDTH = 1e-6  # in the network's scaled units
MAX_EXPLAINED_CHANNELS = 3
RULES = ("loss", "band", "hull")
POLICY = Policy(rise=0.05, fall=0.3)


@dataclass(frozen=True, eq=False)
class Vae:
    encoder: Layers
    decoder: Layers
    min_denominator: Tensor | None  # (channels,) of the percentage error; None selects the squared error
    kl_weight: float

    def encode(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent means and log variances, each (n, latent)."""
        outputs = _apply_layers(self.encoder, windows.reshape(len(windows), -1))
        latent_size = outputs.shape[1] // 2
        return outputs[:, :latent_size], outputs[:, latent_size:].clip(*LOG_VARIANCE_RANGE)

    def compute_loss(self, windows: Tensor, noise: Tensor = 0.0) -> tuple[Tensor, Tensor]:
        """Return (n,) losses and (n, channels) reconstruction errors, in percent.

        `noise` is a standard normal latent sample. With the default, the latent mean is decoded.
        """
        mean, log_variance = self.encode(windows)
        latents = mean + noise * math.e ** (log_variance / 2)
        residuals = _apply_layers(self.decoder, latents).reshape(windows.shape) - windows
        floor = self.min_denominator
        errors = 100 * (
            residuals**2 if floor is None else abs(residuals) / abs(windows).clip(floor, None)
        ).mean(1)
        kl_divergence = 0.5 * (mean**2 + math.e**log_variance - 1 - log_variance).sum(-1)
        return errors.mean(1) + self.kl_weight * kl_divergence, errors

    def reconstruct_last_sample(self, windows: Tensor, noise: Tensor) -> Tensor:
        """Return (draws, n, channels) reconstructions of the newest sample, for (draws, latent) `noise`."""
        mean, log_variance = self.encode(windows)
        latents = (mean + noise[:, None] * math.e ** (log_variance / 2)).reshape(-1, mean.shape[-1])
        samples = _apply_layers(self.decoder, latents, outputs=slice(-windows.shape[2], None))
        return samples.reshape(len(noise), len(windows), -1)


def _apply_layers(layers: Layers, values: Tensor, outputs: slice = slice(None)) -> Tensor:
    """Run a multilayer perceptron with leaky ReLUs, computing only the given `outputs` of its last layer."""
    for matrix, bias in layers[:-1]:
        values = values @ matrix + bias
        values = NEGATIVE_SLOPE * values + (1 - NEGATIVE_SLOPE) * values.clip(0, None)
    return values @ layers[-1][0][:, outputs] + layers[-1][1][outputs]


def scale_rows(values: Array, mean: Array, offset: Array, scale: Array) -> Array:
    """Return (`values` - `offset`) / `scale` as float32, with missing values imputed by `mean`."""
    imputed = np.where(np.isnan(values), mean, values).clip(-1e100, 1e100)
    return ((imputed - offset) / scale).clip(-MAX_INPUT_MAGNITUDE, MAX_INPUT_MAGNITUDE).astype(np.float32)


def extract_windows(rows: Array, ends: Array, min_rows: Array, length: int) -> Array:
    """Return the windows whose last rows are `ends`. Each is edge-padded before its index in `min_rows`."""
    return rows[np.maximum(ends[:, None] + np.arange(1 - length, 1), min_rows[:, None])]


def iter_window_batches(rows: Array, ends: Array, min_rows: Array, length: int) -> Iterator[Array]:
    """Yield the result of `extract_windows` in batches of bounded size."""
    size = int(np.clip(MAX_BATCH_VALUES // (length * rows.shape[1]), 1, MAX_BATCH_WINDOWS))
    for start in range(0, len(ends), size):
        yield extract_windows(rows, ends[start : start + size], min_rows[start : start + size], length)


@dataclass(frozen=True, eq=False)
class VaeDetector(Detector):
    kind, role = "vae", SIGNALS_ROLE

    channels: Sequence[str]
    mean: Array  # (channels,), as are the next two
    offset: Array  # the network's input is (value - offset) / scale
    scale: Array
    window: int  # samples
    vae: Vae
    noise: Array  # (draws, latent), sampled once so that bands are deterministic
    residual_bounds: Array  # (2, channels): the minimum and maximum of training value minus draw
    rule: str  # one of RULES
    policy: Policy = POLICY
    sampling: Sampling = SAMPLING
    stream: str = SIGNALS

    def start(self, threshold: float, cores: Cores) -> Scorer:
        hold, history = Hold(len(self.channels), self.sampling), np.empty((0, len(self.channels)), np.float32)

        def score_block(block: Block) -> Scores | None:
            nonlocal history
            samples = hold(block.times, block.values)
            if not len(samples):
                return None
            rows = np.concatenate([history, scale_rows(samples.values, self.mean, self.offset, self.scale)])
            ends, history = np.arange(len(history), len(rows)), rows[-self.window :].copy()
            scores, contributions = self.score_windows(rows, ends, np.zeros_like(ends))

            def compute_bands(selection: slice = slice(None)) -> Bands:
                batches = iter_window_batches(
                    rows, ends[selection], np.zeros_like(ends[selection]), self.window
                )
                low, high = (
                    np.concatenate(list(map(self._compute_band, batches)), axis=1) * self.scale + self.offset
                )
                observed = samples.values[selection]
                deviation = np.abs(2 * observed - low - high) / np.maximum(high - low, 1e-12)
                return Bands(self.channels, observed, low, high, deviation)

            return Scores(
                samples.times,
                scores / threshold,
                [self.channels[channel] for channel in contributions.argmax(axis=1).tolist()],
                lambda row: self._explain(contributions[row], compute_bands(slice(row, row + 1))),
                bands=compute_bands,
            )

        return score_block

    def score_windows(self, rows: Array, ends: Array, min_rows: Array) -> tuple[Array, Array]:
        """Return (n,) raw scores and (n, channels) contributions to them. The edge of a band scores 1."""
        results = []
        for windows in iter_window_batches(rows, ends, min_rows, self.window):
            if self.rule == "loss":
                results.append(self.vae.compute_loss(windows))
            else:
                low, high = self._compute_band(windows)
                deviations = np.abs(2 * windows[:, -1] - low - high) / np.maximum(
                    high - low, 2 * MIN_BAND_HALF_WIDTH
                )
                results.append((deviations.max(axis=1), deviations))
        scores, contributions = (
            np.concatenate(arrays).astype(float) for arrays in zip(*results, strict=True)
        )
        return scores, contributions

    def _compute_band(self, windows: Array) -> Array:
        """Return the (2, n, channels) lower and upper bounds of each window's newest sample."""
        if self.rule == "hull":
            draws = self.vae.reconstruct_last_sample(windows, self.noise)
            return np.stack([draws.min(axis=0), draws.max(axis=0)])
        return self.vae.reconstruct_last_sample(windows, 0 * self.noise[:1]) + self.residual_bounds[:, None]

    def _explain(self, contributions: Array, bands: Bands) -> Explanation:
        fractions = contributions / max(contributions.sum(), 1e-30)
        top_channels = np.argsort(-fractions, kind="stable")[:MAX_EXPLAINED_CHANNELS]
        observed = np.where(np.isnan(bands.observed[0]), self.mean, bands.observed[0])
        facts = [
            {
                "name": self.channels[channel],
                "share": float(fractions[channel]),
                "observed": float(observed[channel]),
                "expected": float(bands.low[0, channel] + bands.high[0, channel]) / 2,
            }
            for channel in top_channels
        ]
        text = f"{self.channels[top_channels[0]]} is reconstructed worst"
        return Explanation(text, {"channels": facts}, signature=np.sqrt(fractions))
