"""Reduces an episode of any length to a summary of bounded size."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from neophobe.data import Array, Block, Frame, Run
from neophobe.support.compute import Cores, filter_decodable

if TYPE_CHECKING:
    from neophobe.detectors.vision.encoder import Encoder

STEP_COUNT = 64  # time steps in an episode of median duration
MAX_STEP_COUNT = 8 * STEP_COUNT  # in a trajectory; later samples count only in the statistics
FRAME_STEPS = (8, 24, 40, 56)  # at which a camera is sampled, as well as at the end

# The rows of `Summary.statistics`. Levels come first, and then measures of variation.
LEVEL_NAMES = (
    *(f"mean in the {ordinal} quarter" for ordinal in ("first", "second", "third", "last")),
    "final value",
    "minimum",
    "maximum",
)
STATISTIC_NAMES = (*LEVEL_NAMES, "standard deviation", "roughness", "speed of change", "largest jump")


@dataclass(frozen=True, eq=False)
class Summary:
    """An episode's statistics, trajectory and embeddings. Channels without a sample are NaN."""

    start: float
    end: float
    initial_values: Array  # (channels,)
    statistics: Array  # (len(STATISTIC_NAMES), channels)
    trajectory: Array  # (steps, channels) the mean of each time step
    embeddings: Array  # (cameras, 2, TOKEN_WIDTH) the mean of the sampled frames, and the last frame
    last_frames: Mapping[str, Frame] = field(default_factory=dict)

    @property
    def duration(self) -> float:
        return self.end - self.start


class SignalAccumulator:
    """Accumulates each channel's moments, extremes and differences, and its mean in each time step."""

    def __init__(self, channel_count: int, step_s: float) -> None:
        self._step_s, self._step = step_s, 0
        self.start = self.end = np.nan
        self._pending: list[tuple[Array, Array]] = []  # steps and values that are not accumulated yet
        self.trajectory: list[Array] = []
        self.initial_values, self._last_values = np.full((2, channel_count), np.nan)
        self._minimum, self._maximum, self._largest_jump = np.full((3, channel_count), np.nan)
        # The sample count, and the sums of offsets from `initial_values`, their squares, and squared jumps.
        self._sums = np.zeros((4, channel_count))

    def add(self, times: Array, values: Array) -> tuple[Array, Array]:
        """Return the times of the rows that complete a step, and the number of complete steps at each."""
        self.start, self.end = np.fmin(self.start, times[0]), times[-1]
        steps = ((times - self.start) / self._step_s + 1e-6).astype(np.int64)
        rows = np.flatnonzero(np.diff(steps, prepend=self._step))
        if len(rows):
            self._pending.append((steps[: rows[-1]], values[: rows[-1]]))
            self._step = int(steps[-1])
            self._flush(self._step)
        first_pending = rows[-1] if len(rows) else 0
        self._pending.append((steps[first_pending:], values[first_pending:]))
        return times[rows], steps[rows]

    def finish(self) -> tuple[Array, Array]:
        """Return `Summary.statistics` and `Summary.trajectory`."""
        if self._pending:
            self._flush(self._step + 1)
        trajectory = np.array(self.trajectory or [self.initial_values])
        trajectory = np.where(np.isnan(trajectory), self.initial_values, trajectory)
        quarters = np.repeat(trajectory, 4, axis=0).reshape(4, len(trajectory), -1).mean(axis=1)
        mean, mean_square, mean_square_jump = self._sums[1:] / np.where(self._sums[0], self._sums[0], np.nan)
        variation = (
            np.sqrt(np.maximum(mean_square - mean**2, 0)),
            np.sqrt(mean_square_jump),
            np.abs(np.diff(trajectory, axis=0, prepend=trajectory[:1])).mean(axis=0),
            self._largest_jump,
        )
        return np.vstack([quarters, self._last_values, self._minimum, self._maximum, *variation]), trajectory

    def _flush(self, step_count: int) -> None:
        """Accumulate the pending rows, and extend `trajectory` to `step_count` steps."""
        steps, values = map(np.concatenate, zip(*self._pending, strict=True))
        self._pending.clear()
        values = np.vstack([self._last_values, values.clip(-1e100, 1e100)])  # squares must not overflow
        is_sample, columns = ~np.isnan(values), np.arange(values.shape[1])
        first_values = values[is_sample.argmax(axis=0), columns]
        self.initial_values = np.where(np.isnan(self.initial_values), first_values, self.initial_values)
        held = values[np.maximum.accumulate(is_sample * np.arange(len(values))[:, None]), columns]
        offsets, jumps = values[1:] - self.initial_values, np.abs(np.diff(held, axis=0))
        self._sums += [np.nansum(term, axis=0) for term in (is_sample[1:], offsets, offsets**2, jumps**2)]
        self._minimum = np.fmin(self._minimum, np.fmin.reduce(values))
        self._maximum = np.fmax(self._maximum, np.fmax.reduce(values))
        self._largest_jump = np.fmax(self._largest_jump, np.fmax.reduce(jumps))
        self._last_values = held[-1]
        occupied_steps, first_rows, row_counts = np.unique(steps, return_index=True, return_counts=True)
        means = np.add.reduceat(held[1:], first_rows) / row_counts[:, None]
        new_steps = np.arange(len(self.trajectory), min(step_count, MAX_STEP_COUNT))
        self.trajectory += list(means[occupied_steps.searchsorted(new_steps, "right") - 1])


class FrameSampler:
    """Embeds a camera's frames at FRAME_STEPS, and its last frame."""

    def __init__(self, encoder: Encoder, step_s: float, cores: Cores) -> None:
        self._session = encoder.load(cores)
        self.start = self.end = np.nan
        self._due_offsets = deque(step * step_s for step in FRAME_STEPS)
        self._embeddings: list[Array] = []
        self._recent_frames: deque[Frame] = deque(maxlen=3)  # in training, the last may be undecodable

    def add(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            self.start, self.end = np.fmin(self.start, frame.time), frame.time
            self._recent_frames.append(frame)
            if self._due_offsets and frame.time - self.start >= self._due_offsets[0] - 1e-6:
                self._due_offsets.popleft()
                self._embeddings += map(
                    self._compute_embedding, filter_decodable([frame], self._session.cores)
                )

    def finish(self) -> tuple[Array, Frame | None]:
        """Return this camera's row of `Summary.embeddings`, and its last decodable frame."""
        frames = filter_decodable(self._recent_frames, self._session.cores)
        if not frames:
            return np.full((2, self._session.encoder.reference_tokens.shape[1]), np.nan), None
        last = self._compute_embedding(frames[-1])
        return np.stack([np.mean(self._embeddings or [last], axis=0), last]), frames[-1]

    def _compute_embedding(self, frame: Frame) -> Array:
        return self._session.encode_frame(frame)[-1][self._session.encoder.valid_patches].mean(axis=0)


class Summarizer:
    """Summarizes the blocks of one episode. Each stream may be added from a thread of its own."""

    def __init__(
        self, channel_count: int, encoders: Mapping[str, Encoder], step_s: float, cores: Cores
    ) -> None:
        self.signals = SignalAccumulator(channel_count, step_s)
        self._samplers = {name: FrameSampler(encoder, step_s, cores) for name, encoder in encoders.items()}

    def add(self, block: Block) -> tuple[Array, Array]:
        """Return the steps that the block's signals complete, as `SignalAccumulator.add` does."""
        for camera, sampler in self._samplers.items():
            sampler.add(block.get_frames(camera))
        return self.signals.add(block.times, block.values) if len(block.times) else (block.times, block.times)

    def finish(self) -> Summary | None:
        """Return None if the episode had no data."""
        sources: list[SignalAccumulator | FrameSampler] = [self.signals, *self._samplers.values()]
        if not (sources := [source for source in sources if not np.isnan(source.start)]):
            return None
        statistics, trajectory = self.signals.finish()
        camera_results = {camera: sampler.finish() for camera, sampler in self._samplers.items()}
        return Summary(
            float(min(source.start for source in sources)),
            float(max(source.end for source in sources)),
            self.signals.initial_values,
            statistics,
            trajectory,
            np.array([embedding for embedding, _ in camera_results.values()]),
            {camera: frame for camera, (_, frame) in camera_results.items() if frame},
        )


def summarize_run(
    run: Run, channel_count: int, encoders: Mapping[str, Encoder], step_s: float, cores: Cores
) -> list[Summary]:
    """Return a summary of each contiguous segment of `run`."""
    summarizers: dict[float, Summarizer] = {}
    for read_blocks in [run.signals] * bool(channel_count) + [run.frames] * bool(encoders):
        for block in read_blocks():
            if block.segment_start not in summarizers:
                summarizers[block.segment_start] = Summarizer(channel_count, encoders, step_s, cores)
            summarizers[block.segment_start].add(block)
    return [summary for summarizer in summarizers.values() if (summary := summarizer.finish())]
