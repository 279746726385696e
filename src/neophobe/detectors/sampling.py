"""A sample of the training data that fits in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from neophobe.data import Array, Frame, Run
from neophobe.detectors.protocol import Trace, Training
from neophobe.errors import NeophobeError
from neophobe.support.compute import filter_decodable

MIN_FRAMES = 3


@dataclass(frozen=True)
class TrainingSample:
    """Rows ordered by run and time."""

    runs: Array  # (n,) indices into `Training.runs`
    times: Array  # (n,) seconds
    values: Array  # (n, ...)
    period: float  # median seconds between rows, before subsampling

    def __getitem__(self, rows: Array) -> TrainingSample:
        return TrainingSample(self.runs[rows], self.times[rows], self.values[rows], self.period)

    def build_traces(self, training: Training, scores: Array, outliers: Array | None = None) -> list[Trace]:
        """Split the rows' (n,) `scores` into one trace per run."""
        return [
            Trace(run.name, self.times[rows], scores[rows], None if outliers is None else outliers[rows])
            for index, run in enumerate(training.runs)
            if (rows := self.runs == index).any()
        ]


def sample_frames(
    training: Training,
    stream: str,
    transform: Callable[[Any], Array],
    max_count: int,
    should_include: Callable[[Run, Frame], bool] = lambda run, frame: True,
) -> TrainingSample:
    """Transform the payloads of up to `max_count` evenly spaced frames that pass `should_include`."""

    def iter_blocks() -> Iterator[tuple[int, list[Frame]]]:
        for run_index, run in enumerate(training.runs):
            for block in run.frames():
                yield run_index, [frame for frame in block.get_frames(stream) if should_include(run, frame)]

    total_count = sum(len(frames) for _, frames in iter_blocks())
    if (stride := max(-(-total_count // max_count), 1)) > 1:
        training.warn(f"{stream}: one frame in {stride} is learned, to bound memory.")
    runs: list[int] = []
    times: list[float] = []
    values, read_count = np.empty(0), 0
    for run_index, frames in iter_blocks():
        selected = filter_decodable(frames[-read_count % stride :: stride], training.cores)
        outputs = training.cores.map(lambda frame: transform(frame.payload), selected)
        for frame, output in zip(selected, outputs, strict=True):
            if not runs:
                values = np.empty((-(-total_count // stride), *output.shape), output.dtype)
            values[len(runs)] = output
            runs.append(run_index)
            times.append(frame.time)
        read_count += len(frames)
        training.progress(f"Reading {stream}", read_count / max(total_count, 1))
    intervals = np.diff(times)[np.diff(runs) == 0]
    period = float(np.median(intervals)) / stride if len(intervals) else 0.0
    return TrainingSample(np.array(runs, int), np.array(times), values[: len(runs)], period)


def require_frames(frame_count: int, subject: str) -> None:
    if frame_count < MIN_FRAMES:
        raise NeophobeError(
            f"{subject} has {frame_count} readable frames, and this method needs {MIN_FRAMES} or more."
        )
