"""Runs a source and a `Monitor` concurrently, with one scoring thread for each input queue."""

import hashlib
import math
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from queue import Empty

from neophobe.data import Batch
from neophobe.engine.monitor import Monitor, Verdict
from neophobe.errors import NeophobeError
from neophobe.live.clock import MAX_BACKDATING_S, WatchClock
from neophobe.live.context import FAULT_HOLD_S, LiveEvent, LogMessage, Source, SourceContext
from neophobe.live.load import CpuLimiter, OverloadDetector
from neophobe.live.queues import InputQueue, PoseHistory, WatchInputs
from neophobe.model import Model, load
from neophobe.persistence.model_file import get_file_version
from neophobe.streams.poses import StampedPose
from neophobe.streams.resolver import NameResolver

TICK_INTERVAL_S = 0.05
RELOAD_INTERVAL_S = 1.0
SIGNAL_INTERVAL_S = 0.005  # batches the signals, since scoring ten samples costs as much as scoring one
MAX_SIGNAL_SLEEP_S = 0.05  # for `--max-cpu`
DISCOVERY_TIMEOUT_S = 5.0  # for a source's first data, after which its streams are reported as absent
STALL_TIMEOUT_S = 2.0  # without any verdict, after which every alarm is on
SHUTDOWN_TIMEOUT_S = 3.0  # for threads that are blocked on a device or socket
SWITCH_INTERVAL_S = 0.001  # of the GIL; Python's default of 5 ms would add to the signals' latency
MODEL_ID_LENGTH = 12  # hexadecimal digits of the file's SHA-256
WATCH_STREAM = "watch"  # the stream name in health events about overload


@dataclass(frozen=True)
class WatchOptions:
    remap: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None
    max_fps: float | None = None
    false_alarms: str | None = None
    paused: bool = False
    device: str | None = None
    max_cpu: float | None = None  # cores
    robot: str | None = None  # the default is the host name


class Watcher:
    def __init__(self, model_path: Path, options: WatchOptions) -> None:
        self.observers: list[Callable[[Verdict], None]] = []  # must not block or call the monitor
        self.components: list[AbstractContextManager[object]] = []  # entered while the watch runs
        self.component_errors: dict[str, str] = {}  # by component name; "" if it works
        self._model_path, self._options = model_path, options
        self.robot = options.robot or socket.gethostname()
        self._last_loaded = model, self.model_id = self._load_model()
        self._event_model_ids: dict[tuple[str, str], str] = {}  # of open events, by detector and stream
        self.monitor = Monitor(
            model,
            threads=options.threads or (math.ceil(options.max_cpu) if options.max_cpu else None),
            device=options.device,
            locate=self._locate,
            on_verdict=self._handle_verdict,
            trust_clock=True,
        )
        self.schema = self.monitor.model.schema  # a reloaded model may order its channels differently
        self.clock, self.inputs = WatchClock(), WatchInputs(self.monitor, PoseHistory(), options.max_fps)
        resolver = NameResolver(self.schema, options.remap)
        self.context = SourceContext(self.monitor, resolver, self.inputs, self.clock)
        self.bus, self.stop_event = self.context.bus, self.context.workers.stop_event
        self._cpu_limiter = (
            CpuLimiter(options.max_cpu, options.max_fps, self.bus) if options.max_cpu else None
        )
        self._overload_detector = OverloadDetector(self.inputs.queues, options.max_cpu)
        self._verdict = self.monitor.pause() if options.paused else self.monitor.resume()

    def run(self, source: Source) -> Iterator[LiveEvent | LogMessage]:
        """Yield events and log messages until the source ends or `stop_event` is set."""
        workers = self.context.workers
        with ExitStack() as stack:
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(SWITCH_INTERVAL_S)
            for component in self.components:
                stack.enter_context(component)
            stack.callback(self._finish)
            self.clock.start()
            if self.monitor.model.episode_detector:
                self._prepare_episode()
            if self.clock.replay_time is not None:
                self.monitor.tick(0.0)  # health checks start with the recording, as in `check`
            scorers = (partial(self._run_scoring_loop, queue) for queue in self.inputs.queues.values())
            loops = self._run_tick_loop, self._run_reload_loop, source.run
            stack.enter_context(workers.run_threads(*scorers, *loops, timeout_s=SHUTDOWN_TIMEOUT_S))
            while not self.stop_event.is_set():
                with suppress(Empty):
                    yield self.bus.queue.get(timeout=0.1)
        while not self.bus.queue.empty():
            yield self.bus.queue.get()
        if workers.first_error:
            raise workers.first_error

    def get_status(self) -> Verdict:
        """Return the latest verdict, with the alarm also on for each detector that has no valid input."""
        is_stalled = self.stop_event.is_set() or time.monotonic() - self._verdict_at > STALL_TIMEOUT_S
        return self._verdict.to_fail_safe(is_stalled)

    def _prepare_episode(self) -> None:
        """Score a replayed recording as one episode, as `check` does, or say why there is no verdict yet."""
        if self.clock.replay_time is None:
            self.bus.log("Episodes are scored only between the ROS 2 services start_episode and end_episode.")
        elif condition := self.monitor.model.origin.when:
            self.bus.warn_once(f"A replay gives no episode verdict. Use `check --when {condition}`.")
        else:
            self.monitor.start_episode()

    def _load_model(self) -> tuple[Model, str]:
        """Return the model with the options applied, and its ID."""
        self._file_version = get_file_version(self._model_path)
        model = load(self._model_path)
        if self._options.false_alarms is not None:
            model = model.with_budget(self._options.false_alarms)
        if max_fps := self._options.max_fps:
            limits = model.health_limits.adjust_for_frame_rate(len(model.schema.frame_streams), max_fps)
            model = replace(model, health_limits=limits)
        return model, hashlib.sha256(self._model_path.read_bytes()).hexdigest()[:MODEL_ID_LENGTH]

    def _run_reload_loop(self) -> None:
        while not self.stop_event.wait(RELOAD_INTERVAL_S):
            try:
                if get_file_version(self._model_path) not in (None, self._file_version):
                    self._last_loaded = model, model_id = self._load_model()
                    self.monitor.reload(model)
                    self.bus.log(f"Reloaded {self._model_path} (model {model_id}).")
            except (NeophobeError, OSError) as error:
                self.bus.log(f"{error} The watch continues with the old model.", is_warning=True)

    def _run_scoring_loop(self, queue: InputQueue) -> None:
        while not self.stop_event.is_set():
            if batch := queue.pop_batch(timeout_s=0.1):
                started_at = time.monotonic()
                self._score_batch(queue, batch)
                # Sleep before the next pop, so that the next frame does not age during the sleep.
                sleep_s = self._cpu_limiter.compute_sleep() if self._cpu_limiter else 0.0
                if queue is self.inputs.signals:
                    remaining_s = started_at + SIGNAL_INTERVAL_S - time.monotonic()
                    sleep_s = max(remaining_s, min(sleep_s, MAX_SIGNAL_SLEEP_S))
                self.stop_event.wait(sleep_s)

    def _score_batch(self, queue: InputQueue, batch: Batch) -> None:
        block = self.monitor.feed(replace(batch, until=self._get_watermark())).block
        sample_count = sum(len(chunk.times) for chunk in batch.samples)
        if block is None:  # paused
            queue.counts.skipped += len(batch.frames) + sample_count
        else:
            queue.counts.undecodable += len(batch.frames) - len(block.frames)
            queue.counts.scored += len(block.frames) + (sample_count if len(block.times) else 0)
        queue.finish_batch(None if block is None else self.clock.get_time())

    def _get_watermark(self) -> float:
        """Return the time up to which health may be evaluated. Data that is still queued is not missing."""
        now = self.clock.get_time()
        oldest_time = min(queue.oldest_time for queue in self.inputs.queues.values())
        return max(min(now, oldest_time), now - MAX_BACKDATING_S)

    def _run_tick_loop(self) -> None:
        while not self.stop_event.wait(TICK_INTERVAL_S):
            has_data = any(queue.counts.received for queue in self.inputs.queues.values())
            if has_data or self.clock.replay_time is not None or self.clock.get_time() > DISCOVERY_TIMEOUT_S:
                self.monitor.tick(self._get_watermark())
            self._report_overloads()

    def _report_overloads(self, is_final: bool = False) -> None:
        now = self.clock.get_time()
        for explanation in self._overload_detector.find_overloads(now, is_final):
            self.monitor.report_fault(WATCH_STREAM, "overloaded", explanation, now, hold_s=FAULT_HOLD_S)

    def _finish(self) -> None:
        if self.clock.replay_time is not None:
            self.monitor.tick(self._get_watermark())
        self._report_overloads(is_final=True)
        self.monitor.finish()

    def _locate(self, watch_time: float) -> StampedPose:
        origin = self.clock.get_origin()
        return StampedPose(
            None if origin is None else origin + watch_time, self.inputs.poses.get_pose(watch_time)
        )

    def _handle_verdict(self, verdict: Verdict) -> None:
        self._verdict, self._verdict_at = verdict, time.monotonic()
        for observer in self.observers:
            observer(verdict)
        model, model_id = self._last_loaded
        if self.monitor.model is model:
            self.model_id = model_id
        for event in verdict.events:
            key = event.detector, event.stream
            # A reload ends the old model's events, so an end repeats the ID of its start.
            model_id = self._event_model_ids.pop(key, self.model_id)
            if event.end is None:
                self._event_model_ids[key] = model_id
            self.bus.publish(LiveEvent(**vars(event), robot=self.robot, model_id=model_id))
