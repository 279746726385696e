"""A source that replays a recording at its recorded speed, or a multiple of it."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from neophobe.data import Batch
from neophobe.health.coverage import CoverageGap, CoverageLog
from neophobe.live.context import SourceContext
from neophobe.recordings import ReadOptions, open_recording
from neophobe.streams.feed import Feed, Scope
from neophobe.streams.intervals import clip_batches

MIN_STEP_S = 0.002  # in wall time
MAX_STEP_S = 0.1  # in recording time
# In wall time. A longer delay shifts the schedule, since catching up would deliver frames in a burst.
MAX_CATCH_UP_S = 0.02


@dataclass(frozen=True)
class ReplayOptions:
    speed: float = 1.0
    no_drops: bool = False  # wait for scoring instead of dropping data
    reading: ReadOptions = field(default_factory=ReadOptions)


class ReplaySource:
    def __init__(self, path: Path, context: SourceContext, options: ReplayOptions) -> None:
        self.name, self._context, self._options = str(path), context, options
        self._recording = open_recording(path, options.reading)
        self._feed = Feed(
            self._recording,
            context.resolver.schema,
            Scope(remap=context.resolver.remap),
            watched_streams=context.inputs.arrivals.watched_streams,
        )
        self._feed.require_streams()
        if notice := self._feed.resolver.namespace_notice:
            context.bus.log(notice)
        context.clock.replay_time, context.clock.replay_origin = 0.0, self._recording.origin

    def run(self) -> None:
        stop_event = self._context.workers.stop_event
        wall_start = -math.inf  # the monotonic time that corresponds to recording time 0
        for step in self._iter_steps():
            wall_offset_s = step.until / self._options.speed
            wall_start = max(wall_start, time.monotonic() - wall_offset_s - MAX_CATCH_UP_S)
            if stop_event.wait(wall_start + wall_offset_s - time.monotonic()):
                return
            self._enqueue_step(step)
        for warning in self._recording.warnings:
            self._context.bus.warn_once(warning)
        self._wait_until_scored()
        queues = self._context.inputs.queues.values()
        if not stop_event.is_set() and not any(queue.counts.scored for queue in queues):
            raise self._feed.create_no_streams_error()

    def list_coverage_gaps(self, coverage: CoverageLog) -> list[CoverageGap]:
        """After the watch, return the gaps that would make `check` of the replayed part incomplete."""
        end_time = self._context.clock.get_time()
        if self._recording.has_lost_data:
            coverage.add("", end_time, None, "lost")
        return [gap for gap in coverage.get_entries() if not gap.excused and gap.start <= end_time]

    def _enqueue_step(self, step: Batch) -> None:
        inputs, resolver = self._context.inputs, self._feed.resolver
        inputs.arrivals.expect(step.arrivals)
        for stream, times in step.arrivals.items():
            for arrival_time in times.tolist():
                inputs.arrivals.add(stream, arrival_time)
        for samples in step.samples:
            if samples.stream in self._feed.pose_streams:
                inputs.poses.add(samples)
        learned = [samples for samples in step.samples if samples.stream in resolver.signal_streams]
        inputs.signals.put(*map(resolver.rename_samples, learned))
        for frame in step.frames:
            stream = resolver.frame_streams[frame.stream]
            inputs.frames[stream].put(replace(frame, stream=stream))
            if self._options.no_drops:
                self._wait_until_scored()
        self._context.clock.replay_time = step.until
        if self._options.no_drops:
            self._wait_until_scored()

    def _wait_until_scored(self) -> None:
        for queue in self._context.inputs.queues.values():
            while not self._context.workers.stop_event.is_set() and not queue.wait_until_idle(timeout_s=0.1):
                pass

    def _iter_steps(self) -> Iterator[Batch]:
        """Yield the recording split at each frame, and at samples at least `MIN_STEP_S` apart."""
        step_end, min_step_s = 0.0, min(MIN_STEP_S * self._options.speed, MAX_STEP_S)
        for batch in self._prefetch_batches():
            frame_times = np.array([*(frame.time for frame in batch.frames), batch.until])
            sample_times = np.sort(np.concatenate([*(chunk.times for chunk in batch.samples), [math.inf]]))
            start = -math.inf
            while start <= batch.until:
                next_frame_time = frame_times[frame_times.searchsorted(start)]
                next_sample_time = max(sample_times[sample_times.searchsorted(start)], step_end + min_step_s)
                step_end = float(min(next_frame_time, next_sample_time, step_end + MAX_STEP_S))
                stop = math.nextafter(step_end, math.inf)
                for _, clipped in clip_batches([batch], [(start, stop)]):
                    yield replace(clipped, until=step_end)
                start = stop

    def _prefetch_batches(self) -> Iterator[Batch]:
        """Yield the recording's batches, reading one ahead so that disk access does not stall the replay."""
        feed = self._feed
        batches = feed.iter_batches(
            {*feed.resolver.frame_streams, *feed.resolver.signal_streams, *feed.pose_streams}
        )
        with ThreadPoolExecutor(1, thread_name_prefix="neophobe") as executor:
            future = executor.submit(next, batches, None)
            while batch := future.result():
                future = executor.submit(next, batches, None)
                yield batch
