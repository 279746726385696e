"""A reproduction's options, and the steps that the experiments on image directories have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neophobe.alarms.calibration import Calibration
from neophobe.data import CAMERA, Array, Block, Run
from neophobe.detectors import registry
from neophobe.detectors.protocol import Progress, Role, Training, ignore_progress
from neophobe.errors import NeophobeError
from neophobe.evaluation.frame_trials import create_value_scorer
from neophobe.recordings import open_recording
from neophobe.streams.feed import Feed, Scope
from neophobe.streams.schema import StreamSchema
from neophobe.support.compute import Cores, filter_decodable
from neophobe.survey import survey

MAX_SEARCH_DEPTH = 4  # archives often unpack into nested directories


@dataclass(frozen=True)
class Reproduction:
    directory: Path
    overrides: Mapping[str, object] = field(default_factory=dict)  # from `--set`
    include_default: bool = False  # whether to also run the default detector
    sweeps: bool = True
    threads: int | None = None
    progress: Progress = ignore_progress
    warnings: list[str] = field(default_factory=list)

    @property
    def cores(self) -> Cores:
        return Cores.create_for_throughput(self.threads)

    def create_progress(self, stage: str) -> Progress:
        return lambda task, fraction: self.progress(f"{stage}: {task}", fraction)

    def find_directories(self, pattern: str) -> list[Path]:
        """Return the shallowest directories that match `pattern`."""
        for depth in range(MAX_SEARCH_DEPTH):
            if matches := sorted(
                path for path in self.directory.glob("*/" * depth + pattern) if path.is_dir()
            ):
                return matches
        raise NeophobeError(
            f"{self.directory} has no directory named {pattern}. Unpack the data set into it."
        )

    def create_training(
        self, stage: str, directories: Sequence[Path], role: Role, settings: Any = None
    ) -> Training:
        """Return training data in which each image directory is a run, and a place of the same name."""
        runs = [_open_run(directory) for directory in directories]
        return Training(
            runs,
            {CAMERA: CAMERA},
            [],
            self.cores,
            {},
            self.warnings.append,
            self.create_progress(stage),
            [role],
            settings,
        )

    def learn_default(self, stage: str, directories: Sequence[Path], role: Role) -> Callable[[Block], Array]:
        """Train the default detector of `role`, and return a function that scores a block."""
        method = registry.get_method(role.name)
        (learned,) = method.learn(
            self.create_training(stage, directories, role, registry.resolve_settings([method], {})[method])
        )
        return create_value_scorer(
            learned.detector, Calibration.from_learned(learned).compute_threshold(budget=1.0), self.cores
        )

    def read_blocks(self, stage: str, directory: Path) -> Iterator[Block]:
        """Yield the decodable frames of `directory`."""
        feed = _open_feed(directory)
        for block in feed.iter_blocks():
            frames = filter_decodable(block.frames, self.cores)
            self.warnings.extend(
                f"{directory / f.item} cannot be decoded." for f in block.frames if f not in frames
            )
            if frames:
                yield Block.from_frames(frames, block.starts_segment)
            self.progress(f"{stage}: scoring {directory.name}", feed.recording.progress)


def _open_feed(directory: Path) -> Feed:
    return Feed(open_recording(directory), StreamSchema({CAMERA: CAMERA}, {}), Scope())


def _open_run(directory: Path) -> Run:
    feed = _open_feed(directory)
    return feed.to_run(directory.name, survey(feed.recording).duration, [(0.0, float("inf"), directory.name)])
