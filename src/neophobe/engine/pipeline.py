"""The pipeline shared by `check`, `watch` and `Monitor`: it turns blocks into scores and events."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from neophobe.alarms.debounce import TIME_TOLERANCE_S, Debouncer, RunningMedian
from neophobe.alarms.events import Event, EventTracker
from neophobe.data import Array, Block, Frame
from neophobe.detectors.protocol import Role, Scores
from neophobe.health.coverage import ScoreGapTracker
from neophobe.health.monitor import HEALTH, HealthMonitor
from neophobe.persistence.schema import CalibratedDetector, ModelRecord
from neophobe.streams.intervals import Interval
from neophobe.support.compute import Cores, filter_decodable

MAX_SCORE_INTERVAL_S = 1.0  # longer data without a score is a gap in coverage
DECODE_ALL_AFTER_ERROR_S = 2.0


@dataclass(frozen=True)
class ScoreRows:
    """One detector's output for one stream and block."""

    detector: str
    stream: str
    scores: Scores
    alarms: Array  # (n,) bool
    role: Role | None = None  # the detector's; None for health


@dataclass(frozen=True)
class StepResult:
    block: Block  # without its undecodable and skipped frames
    rows: list[ScoreRows]
    events: list[Event]  # those that started or ended
    undecodable_count: int = 0


class RateLimiter:
    """Admits `max_fps` frames per second on average, tolerating timestamp jitter. None admits all."""

    def __init__(self, max_fps: float | None) -> None:
        self._period_s = 1 / max_fps if max_fps else 0.0
        self._due_time = -math.inf

    def is_due(self, time: float) -> bool:
        return not self._period_s or time >= self._due_time - TIME_TOLERANCE_S

    def try_acquire(self, time: float) -> bool:
        """Return whether a frame at `time` is admitted, and if so schedule the next one."""
        if is_due := self.is_due(time):
            self._due_time = max(self._due_time, time - self._period_s / 2) + self._period_s
        return is_due


class FrameDownsampler:
    """Selects at most `max_fps` frames per second of each stream, and decodes only those.

    After a decoding error it decodes all frames for `DECODE_ALL_AFTER_ERROR_S`, so that health can
    distinguish one corrupt frame from a failing sensor.
    """

    def __init__(self, max_fps: float | None, cores: Cores) -> None:
        self._cores = cores
        self._limiters: dict[str, RateLimiter] = defaultdict(lambda: RateLimiter(max_fps))
        self._decode_all_until: dict[str, float] = defaultdict(lambda: -math.inf)
        self.skipped_intervals: dict[str, Interval] = {}  # first and last skipped timestamp, by stream

    def split(self, frames: Sequence[Frame]) -> tuple[list[Frame], list[Frame]]:
        """Return the frames to score, and the undecodable ones. The rest are skipped."""
        # Decode in parallel the frames that will be selected if none fails.
        # Other threads may add their streams to `_limiters`, so it is not iterated.
        lookahead = {stream: copy(self._limiters[stream]) for stream in {frame.stream for frame in frames}}
        prefetched = [frame for frame in frames if lookahead[frame.stream].try_acquire(frame.time)]
        decoded = set(filter_decodable(prefetched, self._cores))
        selected, undecodable = [], []
        for frame in frames:
            stream, time = frame.stream, frame.time
            must_decode = self._limiters[stream].is_due(time) or time < self._decode_all_until[stream]
            if must_decode and frame not in decoded and not filter_decodable([frame], self._cores):
                undecodable.append(frame)
                self._decode_all_until[stream] = time + DECODE_ALL_AFTER_ERROR_S
            elif self._limiters[stream].try_acquire(time):
                selected.append(frame)
            else:
                self.skipped_intervals[stream] = self.skipped_intervals.get(stream, (time,))[0], time
        return selected, undecodable


class _DetectorStage:
    """One detector's scorer, median filter, debouncer and event tracker."""

    def __init__(
        self, model: ModelRecord, calibrated: CalibratedDetector, cores: Cores, health: HealthMonitor
    ) -> None:
        self.detector = detector = calibrated.detector
        self.score_gaps = ScoreGapTracker(max(MAX_SCORE_INTERVAL_S, detector.warm_up_s))
        self._coverage = health.coverage
        self.tracker = EventTracker(detector.name, detector.stream, health.locate, detector.role)
        self._score = detector.start(model.compute_threshold(calibrated), cores)
        self._median = RunningMedian(detector.policy.median_window_s)
        self._debouncer = Debouncer(model.compute_policy(calibrated))

    def score(self, block: Block) -> ScoreRows | None:
        stream = self.detector.stream
        if self.detector.role.scores_episodes:
            return self._debounce(self._score(block))
        if not len(times := block.get_times(stream)):
            return None
        scores = self._score(block)
        score_times = scores.times[np.isfinite(scores.values)] if scores else times[:0]
        for interval, is_warm_up in self.score_gaps.feed(times, score_times):
            self._coverage.add(stream, *interval, "warm-up" if is_warm_up else "unscored", excused=is_warm_up)
        return self._debounce(scores)

    def _debounce(self, scores: Scores | None) -> ScoreRows | None:
        if scores is None or not len(scores.times):
            return None
        alarms = self._debouncer.feed(scores.times, self._median.feed(scores.times, scores.values))
        return ScoreRows(self.detector.name, self.detector.stream, scores, alarms, self.detector.role)

    def finish(self) -> None:
        if self.score_gaps.is_behind and self.score_gaps.pending:
            self._coverage.add(self.detector.stream, *self.score_gaps.pending, "unscored")


class Pipeline:
    """Processes one contiguous segment of data that begins at `start`.

    Threads may call `process` concurrently if each keeps to its own frame streams, or to the signals.
    """

    def __init__(
        self,
        model: ModelRecord,
        start: float,
        cores: Cores,
        health: HealthMonitor | None = None,
        max_fps: float | None = None,
    ) -> None:
        self._health = health = health or HealthMonitor()
        health.start_segment(model.schema, model.health_limits, start)
        self._downsampler = FrameDownsampler(max_fps, cores)
        self._create_stage = partial(_DetectorStage, model, cores=cores, health=health)
        self._episode_detector = model.episode_detector
        self._stages = [self._create_stage(d) for d in model.detectors if d is not self._episode_detector]
        self._episode_stages: list[_DetectorStage] = []  # of the latest episode, if there was one
        self._is_in_episode = False
        self._lock = threading.Lock()

    def start_episode(self, time: float) -> list[Event]:
        """Score the following blocks as an episode. Return the end of the previous episode's event."""
        events = [event for stage in self._episode_stages for event in stage.tracker.close(time)]
        self._episode_stages = [self._create_stage(self._episode_detector)] if self._episode_detector else []
        self._is_in_episode = True
        return events

    def end_episode(self, last_block: Block) -> StepResult:
        """Give the running episode's verdict. A rejection stays open until the next episode starts."""
        times, values = last_block.times[:0], last_block.values[:0]
        empty = replace(last_block, frames=(), times=times, values=values, starts_segment=False, arrivals={})
        step = StepResult(empty, [], [])
        for stage in self._episode_stages if self._is_in_episode else ():
            if rows := stage.score(replace(empty, ends_episode=True)):
                step = StepResult(empty, [rows], stage.tracker.feed(rows.scores, rows.alarms))
        self._is_in_episode = False
        return step

    def process(self, block: Block, on_events: Callable[[list[Event]], None] | None = None) -> StepResult:
        """Score `block`. Concurrent calls may return in any order, but call `on_events` in event order."""
        health_block = block  # includes skipped frames, whose timestamps and fingerprints health uses
        undecodable: list[Frame] = []
        if frames := block.frames:
            selected, undecodable = self._downsampler.split(frames)
            health_block = replace(block, frames=[frame for frame in frames if frame not in undecodable])
            block = replace(block, frames=selected)
        stages = self._stages + self._episode_stages if self._is_in_episode else self._stages
        scored = [(stage.tracker, rows) for stage in stages if (rows := stage.score(block))]
        with self._lock:
            events = [event for tracker, rows in scored for event in tracker.feed(rows.scores, rows.alarms)]
            health_scores, health_events = self._health.feed(health_block, undecodable)
            events += health_events
            if on_events:
                on_events(events)
        all_rows = [rows for _, rows in scored] + _to_health_rows(health_scores)
        return StepResult(block, all_rows, events, len(undecodable))

    def finish(self, last_block: Block) -> StepResult:
        """End the segment, its episode and all its events at `last_block.until`."""
        step = self.end_episode(last_block)
        with self._lock:
            for stage in self._stages:
                stage.finish()
            for stream, interval in self._downsampler.skipped_intervals.items():
                self._health.coverage.add(stream, *interval, "skipped", excused=True)
            stages = self._stages + self._episode_stages
            events = [event for stage in stages for event in stage.tracker.close(last_block.until)]
            health_scores, health_events = self._health.finish_segment(last_block.until)
        rows = step.rows + _to_health_rows(health_scores)
        return StepResult(step.block, rows, step.events + events + health_events)

    def get_open_events(self) -> list[Event]:
        """Return the detectors' open events. The health monitor has its own."""
        return [event for stage in self._stages + self._episode_stages if (event := stage.tracker.open_event)]

    def is_ready(self) -> bool:
        """Return whether every stream is healthy and every detector is producing scores."""
        with self._lock:
            return not any(stage.score_gaps.is_behind for stage in self._stages) and self._health.is_healthy()


def _to_health_rows(scores: Mapping[str, Scores]) -> list[ScoreRows]:
    return [ScoreRows(HEALTH, stream, rows, rows.values >= 1) for stream, rows in scores.items()]
