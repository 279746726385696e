"""Trains the detector of `--method vae`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from neophobe.data import Array
from neophobe.detectors.holdout import select_validation_rows
from neophobe.detectors.papers.dependencies import configure_torch, require_library
from neophobe.detectors.papers.vae import (
    RULES,
    Layers,
    Vae,
    VaeDetector,
    extract_windows,
    iter_window_batches,
    scale_rows,
)
from neophobe.detectors.protocol import Learned, Method, Training
from neophobe.detectors.sampling import TrainingSample
from neophobe.detectors.settings import check_choices, check_ranges
from neophobe.detectors.signals.rows import Hold
from neophobe.errors import NeophobeError

LAYER_WIDTHS = (512, 256, 128, 64, 32)
MAX_INPUT_SIZE = 131_072  # window length times channels; the network then has 135 million weights
MAX_TRAINING_VALUES = 30_000_000  # rows times channels
MIN_TRAINING_ROWS = 10
MAX_BAND_WINDOWS = 20_000  # from which the residual bounds are computed
MAX_GRADIENT_NORM = 100.0  # MAPE has huge gradients where a channel crosses zero


@dataclass(frozen=True)
class VaeSettings:
    """The keys of `--set`; see docs/papers.md."""

    window: int = 2  # samples
    seconds: float = 0.0  # if positive, the window length in seconds
    latent: int = 6
    loss: str = "mape"  # on unscaled channels; or "mse", on standardized ones
    floor: float = 0.5  # minimum MAPE denominator, in standard deviations
    kl: float = 1.0
    rule: str = "loss"
    draws: int = 32
    steps: int = 10_000
    batch: int = 128
    rate: float = 0.001
    seed: int = 0

    def __post_init__(self) -> None:
        check_choices(self, loss=("mape", "mse"), rule=RULES)
        check_ranges(
            self,
            window=(1, MAX_INPUT_SIZE),
            seconds=(0, 3600),
            latent=(1, 512),
            floor=(1e-6, 100),
            kl=(0, 1000),
            draws=(2, 256),
            steps=(1, 10**9),
            batch=(1, 4096),
            rate=(1e-8, 1),
            seed=(0, 2**32),
        )


def learn(training: Training) -> list[Learned]:
    require_library("torch")
    settings: VaeSettings = training.settings
    sample, segment_starts = _read_signals(training)
    window = max(round(settings.seconds / sample.period), 1) if settings.seconds else settings.window
    if window * len(training.channels) > MAX_INPUT_SIZE:
        raise NeophobeError(f"A window of {window:,} samples has over {MAX_INPUT_SIZE:,} values.")
    valid_values = np.ma.masked_invalid(sample.values)
    mean, std = valid_values.mean(axis=0).filled(0), valid_values.std(axis=0).filled(0)
    std = np.where(std <= 1e-6 * np.abs(mean), np.maximum(np.abs(mean), 1), std)  # for constant channels
    if settings.loss == "mape":
        offset, scale, min_denominator = (
            0 * mean,
            np.ones_like(mean),
            (settings.floor * std).astype(np.float32),
        )
    else:
        offset, scale, min_denominator = mean, std, None
    rows = scale_rows(sample.values, mean, offset, scale)
    is_validation = select_validation_rows(sample.runs, sample.times)
    training_rows, validation_rows = np.flatnonzero(~is_validation), np.flatnonzero(is_validation)
    # A training window must not extend back into validation rows or into the previous segment.
    validation_stops = np.maximum.accumulate(np.where(is_validation, np.arange(1, len(rows) + 1), 0))
    min_rows, rng = np.maximum(segment_starts, validation_stops), np.random.default_rng(settings.seed)

    def sample_batch() -> Array:
        ends = training_rows[rng.integers(len(training_rows), size=settings.batch)]
        return extract_windows(rows, ends, min_rows[ends], window)

    vae = _train_vae(training, sample_batch, min_denominator)
    noise = rng.standard_normal((settings.draws, settings.latent), np.float32)
    band_ends, extremes = training_rows[:: -(-len(training_rows) // MAX_BAND_WINDOWS)], []
    for windows in iter_window_batches(rows, band_ends, min_rows[band_ends], window):
        residuals = windows[:, -1] - vae.reconstruct_last_sample(windows, noise)
        extremes += [residuals.min(axis=(0, 1)), residuals.max(axis=(0, 1))]
    bounds = np.stack([np.min(extremes, axis=0), np.max(extremes, axis=0)])
    detector = VaeDetector(
        list(training.channels), mean, offset, scale, window, vae, noise, bounds, settings.rule
    )
    scores, _ = detector.score_windows(rows, validation_rows, segment_starts[validation_rows])
    traces = sample[is_validation].build_traces(training, scores)
    return [Learned(detector, traces, threshold=None if settings.rule == "loss" else 1.0)]


def _read_signals(training: Training) -> tuple[TrainingSample, Array]:
    """Return the rows, and the index of each row's segment start.

    Beyond MAX_TRAINING_VALUES, each run is truncated in proportion to its duration.
    """
    channel_count, total_s = len(training.channels), sum(run.duration for run in training.runs) or 1
    chunks, row_count, max_rows = [], 0, MAX_TRAINING_VALUES // channel_count
    for run_index, run in enumerate(training.runs):
        training.progress("Reading the signals", run_index / len(training.runs))
        hold, segment_start = Hold(channel_count), row_count
        row_limit = row_count + max(int(max_rows * run.duration / total_s), MIN_TRAINING_ROWS)
        for block in run.signals():
            if block.starts_segment:
                hold, segment_start = Hold(channel_count), row_count
            rows = hold(block.times, block.values)
            size = min(len(rows), row_limit - row_count)
            chunks.append(
                (
                    np.full(size, run_index),
                    rows.times[:size],
                    rows.values[:size],
                    np.full(size, segment_start),
                )
            )
            row_count += size
            if size < len(rows):
                training.warn(
                    f"{run.name}: only the first {rows.times[size]:.0f} s are learned, to bound memory."
                )
                break
    if row_count < MIN_TRAINING_ROWS:
        raise NeophobeError(
            f"The signals have only {row_count} samples, too few to learn from: "
            f"the minimum is {MIN_TRAINING_ROWS}. Record for longer."
        )
    runs, times, values, segment_starts = map(np.concatenate, zip(*chunks, strict=True))
    intervals = np.diff(times)[np.diff(segment_starts) == 0]
    return TrainingSample(
        runs, times, values, float(np.median(intervals)) if len(intervals) else 1.0
    ), segment_starts


def _train_vae(training: Training, sample_batch: Callable[[], Array], min_denominator: Array | None) -> Vae:
    """Train with Adam and cosine annealing, since the paper gives no schedule. Return NumPy weights."""
    import torch

    settings: VaeSettings = training.settings

    def create_layers(widths: Sequence[int]) -> Layers:
        linears = [torch.nn.Linear(*sizes, device=device) for sizes in pairwise(widths)]
        return [
            [tensor.detach().contiguous().requires_grad_() for tensor in (linear.weight.T, linear.bias)]
            for linear in linears
        ]

    def to_numpy(layers: Layers) -> Layers:
        return [[tensor.detach().cpu().numpy() for tensor in layer] for layer in layers]

    with configure_torch(settings.seed, training.cores) as device:
        first_batch = torch.from_numpy(sample_batch()).flatten(1)
        encoder = create_layers([first_batch.shape[1], *LAYER_WIDTHS, 2 * settings.latent])
        decoder = create_layers([settings.latent, *LAYER_WIDTHS[::-1], first_batch.shape[1]])
        with torch.no_grad():  # training would otherwise spend its steps on reaching unscaled values
            decoder[-1][1].copy_(first_batch.median(0).values)
        floor = None if min_denominator is None else torch.from_numpy(min_denominator).to(device)
        vae = Vae(encoder, decoder, floor, settings.kl)
        parameters = [tensor for layer in (*encoder, *decoder) for tensor in layer]
        optimizer = torch.optim.Adam(parameters, settings.rate, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps)
        for step in range(settings.steps):
            windows = torch.from_numpy(sample_batch()).to(device)
            losses, _ = vae.compute_loss(windows, torch.randn(len(windows), settings.latent, device=device))
            optimizer.zero_grad()
            losses.mean().backward()
            if not torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM).isfinite():
                raise NeophobeError("Training diverged. Try --set loss=mse, which standardizes the channels.")
            optimizer.step()
            scheduler.step()
            training.progress(f"Training the VAE on the {device.type}", (step + 1) / settings.steps)
    return Vae(to_numpy(encoder), to_numpy(decoder), min_denominator, settings.kl)


METHOD = Method((VaeDetector,), learn, VaeSettings)
