"""Scores live data, one frame or sample at a time."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np

from neophobe.alarms.events import Acknowledgements, Event, Locator
from neophobe.data import Array, Batch, Block, Samples
from neophobe.detectors.protocol import EPISODE_ROLE
from neophobe.engine.pipeline import Pipeline, ScoreRows, StepResult
from neophobe.errors import NeophobeError
from neophobe.health.clock import FRAME_LIMITS, SAMPLE_LIMITS, TICK_LIMITS, ClockWatchdog
from neophobe.health.monitor import CLOCK, HEALTH, ArrivalQueue, HealthMonitor
from neophobe.modalities import get_modality
from neophobe.persistence.schema import ModelRecord
from neophobe.streams.resolver import NameResolver
from neophobe.streams.schema import TABLE_STREAM
from neophobe.support.compute import Cores
from neophobe.support.formatting import format_list
from neophobe.support.limits import MAX_CHANNELS

# An "input" is a frame stream, the signals or the ticks. These two keys cannot collide with a stream's name.
SIGNAL_INPUT, TICK_INPUT = "\0signals", "\0ticks"
MAX_JITTER_S = 1.0  # a larger backward step of an input's timestamps is a clock reset
NORMAL_RATE_FACTOR = 8  # on a source's minimum rate, which gives about three times its learned rate
MAX_TIME_S = 1e11  # above Unix time in seconds, and below Unix time in any smaller unit
CLOCK_RECOVERY_S = 1.0  # of advancing timestamps, to end a stuck clock's event


@dataclass(frozen=True)
class Verdict:
    alarm: bool  # an unacknowledged event is open
    scores: dict[str, float]  # the latest, by detector; the maximum over its streams
    events: list[Event]  # those that started (`end` is None) or ended in this call
    active: list[Event]  # the open events, as reported at their start
    alarms: dict[str, bool]  # `alarm`, by detector
    details: dict[str, str]  # by detector: the closest place, or the most anomalous channel
    ready: bool  # every stream is healthy and scored, so no alarm means normal
    paused: bool
    rows: list[ScoreRows] = field(repr=False)  # all scores of this call
    block: Block | None = field(repr=False)  # the data behind `rows`
    blind: frozenset[str] = frozenset()  # the detectors whose input has a health event

    @property
    def state(self) -> str:
        if self.paused:
            return "paused"
        if self.active:
            return "alarm" if self.alarm else "acknowledged"
        return "normal" if self.ready else "waiting"

    def explain(self, detector: str) -> str:
        """Return the explanations of the open events of `detector`."""
        return "; ".join(event.explanation.text for event in self.active if event.detector == detector)

    def to_fail_safe(self, stalled: bool = False) -> Verdict:
        """Return a copy that also alarms for each detector that is blind or has no score yet.

        `stalled` means that this verdict is out of date, which raises all alarms.
        """
        alarms = {}
        for name, alarm in self.alarms.items():
            has_score = name in self.scores or name == EPISODE_ROLE.name  # which has none between episodes
            is_working = self.ready if name == HEALTH else has_score and name not in self.blind
            alarms[name] = not self.paused and (alarm or stalled or not is_working)
        return replace(self, alarm=any(alarms.values()), alarms=alarms, ready=self.ready and not stalled)


class SampleAssembler:
    """Joins samples of one timestamp that arrive in several calls, as a recording would hold them.

    It delays nothing until the caller has split a timestamp once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._time = -math.inf
        self._received: set[str] = set()  # channels, at `_time`
        self._expected: set[str] = set()  # channels that have shared a timestamp across calls
        self._pending: list[Samples] = []

    def add(self, row: Samples) -> list[Samples]:
        """Add one row, and return the rows whose timestamp is now complete or past."""
        time = float(row.times[0])
        channels = set(compress(row.channels, (~np.isnan(row.values[0])).tolist()))
        with self._lock:
            released: list[Samples] = []
            if time == self._time and self._received.isdisjoint(channels):
                self._received |= channels
                self._expected |= self._received
            else:
                released = self._pending if time >= self._time else []  # else the clock was reset
                self._time, self._received, self._pending = time, channels, []
            self._pending.append(row)
            if self._expected <= self._received:
                released, self._pending = [*released, *self._pending], []
            return released


class Monitor:
    """Gives the scores and events of `check` on live data. Times are seconds on one monotonic clock.

    Each frame stream, and the signals, may be fed from a separate thread, and none waits for another.
    """

    _pipeline: Pipeline | None  # of the current segment
    _now: float  # the latest timestamp of any input in that segment

    def __init__(
        self,
        model: ModelRecord,
        *,
        remap: Mapping[str, str] | None = None,
        threads: int | None = None,
        device: str | None = None,
        locate: Locator | None = None,
        on_verdict: Callable[[Verdict], None] = lambda verdict: None,
        trust_clock: bool = False,
        fps: float | None = None,
    ) -> None:
        """`on_verdict` receives all threads' verdicts serially, and must not block or call the monitor."""
        if fps is not None and not 0 < fps < math.inf:
            raise NeophobeError(f"`fps` must be a positive number, not {fps:g}.")
        self._fps, self._remap, self._cores = fps, remap, Cores.create_for_latency(threads, device)
        self._on_verdict, self._trust_clock = on_verdict, trust_clock
        self._load_networks(model)
        self.model, self._resolver = model, NameResolver(model.schema, remap)
        self.arrivals = ArrivalQueue(model.health_limits.watched_streams)
        self._health = HealthMonitor(locate, self.arrivals)
        self.coverage = self._health.coverage
        # Always acquired in this order, so that the signals are not blocked while a frame lock is awaited.
        inputs = (*model.schema.frame_streams, SIGNAL_INPUT, TICK_INPUT)
        self._input_locks = {name: threading.Lock() for name in inputs}
        self._lock = threading.RLock()  # never held while scoring
        self._paused = self._channels_reordered = False
        self._is_episode_pending = False  # it starts with the next segment
        self._unreported: deque[Event] = deque()  # in order of occurrence, across threads
        self._last_tick = -math.inf  # the latest `until`, also while paused
        self._reset_segment()

    def frame(self, rgb: Any, time: float, stream: str | None = None) -> Verdict:
        """Score a frame of `stream`, which may be omitted for the only camera, or else the only range sensor.

        An image is uint8 or uint16, of shape (height, width, 3) or (height, width). For other payloads, see
        their modality's `create_frame`.
        """
        frame_streams = self.model.schema.frame_streams
        if (name := self._resolver.resolve_frame_stream(stream or "")) is None:
            raise NeophobeError(f"`stream` must be one of {format_list(frame_streams)}, not {stream!r}.")
        time = _validate_time(time)
        frame = get_modality(frame_streams[name]).create_frame(name, time, rgb)
        self.arrivals.add(name, time)
        return self.feed(Batch(time, frames=[frame]))

    def signals(self, readings: Mapping[str, float] | Sequence[float] | Array, time: float) -> Verdict:
        """Score one sample, given by channel name or in the order of `model.channels`. NaN means missing."""
        readings = readings if isinstance(readings, Mapping) else self._to_channel_mapping(readings)
        names = tuple(map(str, readings))
        columns = self._resolver.map_columns(TABLE_STREAM, names)[0]
        if names and not len(columns):
            learned = format_list(self.model.schema.channels)
            raise NeophobeError(f"None of {format_list(names, 3)} is learned. Learned: {learned}.")
        raw_values, values = list(readings.values()), np.full((1, len(names)), np.nan)
        try:
            values[0, columns] = [raw_values[column] for column in columns.tolist()]
        except (TypeError, ValueError) as error:
            raise NeophobeError(f"Each value in `readings` must be one number: {error}.") from error
        values[np.isinf(values)] = np.nan
        row = Samples(TABLE_STREAM, names, np.array([_validate_time(time)]), values)
        if self._is_clock_step(row):
            with self._lock_inputs(self._input_locks), self._lock:
                self._finish_segment()
        rows = [row] if self._paused else self._assembler.add(row)
        return self.feed(Batch(float(rows[-1].times[0]), samples=rows)) if rows else self._publish_verdict()

    def heard(self, stream: str, time: float) -> None:
        """Report a message on a watched stream. From then on, that stream's silence is an event.

        For a learned frame stream, this replaces `frame`: the stream is then watched, but not scored.
        """
        if matches := self._resolver.match_names(self.model.schema.frame_streams, [stream]):
            return self.arrivals.add_unscored(next(iter(matches)), _validate_time(time))
        watched = self.model.health_limits.watched_streams
        if not (matches := self._resolver.match_names(watched, [stream])):
            raise NeophobeError(
                f"The model does not watch {stream} for silence. Watched: {format_list(watched)}."
            )
        self.arrivals.add(next(iter(matches)), _validate_time(time))

    def tick(self, time: float) -> Verdict:
        """Advance the clock without data, so that silence is detected."""
        return self.feed(Batch(_validate_time(time)))

    def feed(self, batch: Batch) -> Verdict:
        """Score any amount of data, whose frames carry the model's stream names.

        `batch.until` may lag the data while another thread has older data to feed.
        """
        block = (resolver := self._resolver).align_batch(batch)
        first_times = {frame.stream: frame.time for frame in reversed(block.frames)}  # by input
        first_times |= {SIGNAL_INPUT: float(block.times[0])} if len(block.times) else {}
        first_times = first_times or {TICK_INPUT: block.until}
        if self._is_clock_reset(first_times):
            with self._lock_inputs(self._input_locks), self._lock:
                self._finish_segment()
        with self._lock_inputs(first_times):
            if resolver is not self._resolver:  # another thread has reloaded the model
                block = self._resolver.align_batch(batch)
            with self._lock:
                self._last_tick = block.until
                if self._paused:
                    self._unreported += self._health.close_faults(block.until)
                    return self._publish_verdict()
                if self._pipeline is None:
                    self._pipeline = self._create_pipeline(min(block.until, *first_times.values()))
                pipeline, block = self._pipeline, self._make_monotonic(block)
                if self._is_episode_pending:
                    self._is_episode_pending = False
                    pipeline.start_episode(block.until)
                if TICK_INPUT in first_times:
                    self._latest_times[TICK_INPUT] = block.until
                self._now = max(self._now, block.until, *self._latest_times.values())
                if not self._trust_clock:
                    self._check_clock(block, first_times)
                self._unreported += self._health.close_faults(self._now)
            return self._publish_verdict(pipeline.process(block, self._unreported.extend))

    def report_fault(
        self, stream: str, symptom: str, message: str, time: float, *, key: str = "", hold_s: float = math.inf
    ) -> Verdict:
        """Raise a health event for a fault that only the caller can see, such as a lost connection.

        The event of `stream` lasts until each `key` is cleared, or is not reported again within `hold_s`.
        """
        with self._lock:
            self._unreported += self._health.report_fault(stream, symptom, message, time, key, hold_s)
            return self._publish_verdict()

    def clear_fault(self, stream: str, time: float, *, key: str = "") -> Verdict:
        with self._lock:
            self._unreported += self._health.clear_fault(stream, time, key)
            return self._publish_verdict()

    def start_episode(self) -> Verdict:
        """Score the following data as an episode too. This ends a running episode, and clears a rejection."""
        with self._lock_inputs(self._input_locks), self._lock:
            self._latest_rows.pop((EPISODE_ROLE.name, EPISODE_ROLE.name), None)
            step = self._end_episode()
            if self._pipeline:
                self._unreported += self._pipeline.start_episode(self._now)
            self._is_episode_pending = self._pipeline is None
            return self._publish_verdict(step)

    def end_episode(self) -> Verdict:
        """Give the running episode's verdict. If it is rejected, its alarm stays on until the next starts."""
        with self._lock_inputs(self._input_locks), self._lock:
            return self._publish_verdict(self._end_episode())

    def _end_episode(self) -> StepResult | None:
        if not self.model.episode_detector:
            raise NeophobeError("The model has no episode detector. Learn it with --episodes.")
        self._is_episode_pending = False
        if self._pipeline is None:
            return None
        step = self._pipeline.end_episode(self._resolver.align_batch(Batch(self._now)))
        self._unreported += step.events
        return step

    def pause(self) -> Verdict:
        """End the detectors' and streams' events, and ignore data until `resume`."""
        with self._lock_inputs(self._input_locks), self._lock:
            self._finish_segment()
            self._paused = True
            return self._publish_verdict()

    def resume(self) -> Verdict:
        with self._lock:
            if self._paused:
                self.arrivals.reset()
            self._paused = False
            return self._publish_verdict()

    def acknowledge(self) -> Verdict:
        """Silence the open events, except health events, until their scores escalate."""
        with self._lock:
            self._acknowledgements.add(self._get_open_events())
            return self._publish_verdict()

    def reload(self, model: ModelRecord) -> Verdict:
        """Continue with another model of the same streams, such as this one after a lesson."""
        if _get_stream_sets(model) != _get_stream_sets(self.model):
            raise NeophobeError("The new model has other streams than the running one.")
        self._load_networks(model)
        with self._lock_inputs(self._input_locks), self._lock:
            self._finish_segment()
            self._channels_reordered |= model.schema.channels != self.model.schema.channels
            self.model, self._resolver = model, NameResolver(model.schema, self._remap)
            self.arrivals.watched_streams = model.health_limits.watched_streams
            return self._publish_verdict()

    def finish(self) -> Verdict:
        """End all events, and report streams that never arrived. Further data begins a new segment."""
        with self._lock_inputs(self._input_locks), self._lock:
            end_time = max(self._now, self._last_tick)
            self._finish_segment(report_absent=True)
            self._unreported += self._health.close_faults(end_time, force=True)
            return self._publish_verdict()

    def _load_networks(self, model: ModelRecord) -> None:
        """Load the detectors' networks now, so that no frame waits for that."""
        for calibrated in model.detectors:
            calibrated.detector.start(1.0, self._cores)

    def _create_pipeline(self, start: float) -> Pipeline:
        model = self.model
        if self._fps:
            stream_count = len(model.schema.frame_streams)
            limits = model.health_limits.adjust_for_frame_rate(
                stream_count, self._fps, counts_all_arrivals=False
            )
            model = replace(model, health_limits=limits)
        return Pipeline(model, start, self._cores, self._health)

    def _reset_segment(self) -> None:
        self._pipeline = None
        self.arrivals.reset()
        self._now, self._assembler = -math.inf, SampleAssembler()
        self._latest_times: dict[str, float] = {}  # by input
        self._sample_times: dict[object, tuple[float, ...]] = {}  # first, previous and maximum, by channels
        self._latest_rows: dict[tuple[str, str], tuple[float, str]] = {}  # score and detail
        self._acknowledgements, self._watchdog = Acknowledgements(), ClockWatchdog()

    def _finish_segment(self, report_absent: bool = False) -> None:
        """End the segment's events. The caller must hold all locks."""
        if self._pipeline is not None:
            open_keys = {(event.detector, event.stream) for event in self._get_open_events()}
            events = self._pipeline.finish(self._resolver.align_batch(Batch(self._now))).events
            self._unreported += [
                e for e in events if report_absent or e.role or (e.detector, e.stream) in open_keys
            ]
            self._unreported += self._health.clear_fault(CLOCK, self._now)
        self._reset_segment()

    def _to_channel_mapping(self, row: Any) -> Mapping[str, float]:
        if hasattr(row, "keys"):  # a row of a pandas frame
            return dict(row)
        if self._channels_reordered:  # an array could follow either model
            raise NeophobeError("The reloaded model has its channels in another order, so pass them by name.")
        channels = self.model.schema.channels
        if np.asarray(row, object).shape != (len(channels),):
            raise NeophobeError(
                f"`readings` must be a dict, or the {len(channels)} values of model.channels."
            )
        if self._remap and self._resolver.map_columns(TABLE_STREAM, channels)[0].tolist() != [
            *range(len(channels))
        ]:
            raise NeophobeError("`remap` renames the model's own channels, so pass `readings` by name.")
        return dict(zip(channels, row, strict=True))

    @contextmanager
    def _lock_inputs(self, inputs: Container[str]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, lock in self._input_locks.items():
                if name in inputs:
                    stack.enter_context(lock)
            yield

    def _is_clock_reset(self, first_times: Mapping[str, float]) -> bool:
        """Compare each input with its own past, as inputs may lag; the first tick with the slowest input."""
        with self._lock:
            latest = {TICK_INPUT: min(self._latest_times.values(), default=-math.inf), **self._latest_times}
        return any(time < latest.get(name, -math.inf) - MAX_JITTER_S for name, time in first_times.items())

    def _is_clock_step(self, row: Samples) -> bool:
        """Return whether `row` is the second in sequence that precedes an earlier sample of its channels.

        One such sample is late. Two show a clock reset of less than MAX_JITTER_S. A clock that resets before
        it has run for longer than that is left to the watchdog.
        """
        key, time = (row.channels, np.isnan(row.values).tobytes()), float(row.times[0])
        first, previous, maximum = self._sample_times.get(key, (time, time, time))
        if len(self._sample_times) < MAX_CHANNELS or key in self._sample_times:
            self._sample_times[key] = first, time, max(time, maximum)
        return previous < time < maximum and maximum - first > 2 * MAX_JITTER_S

    def _check_clock(self, block: Block, first_times: Mapping[str, float]) -> None:
        """Report a stuck clock. One timestamp may span calls, so a call counts for its first channel."""
        frame_streams = list(self.model.schema.frame_streams)
        for name, time in first_times.items():
            if name == TICK_INPUT:
                source, limits = None, TICK_LIMITS
            elif name == SIGNAL_INPUT:
                source, limits = len(frame_streams) + int(np.isnan(block.values[0]).argmin()), SAMPLE_LIMITS
            else:
                source, limits = frame_streams.index(name), FRAME_LIMITS
            min_rate = 0.0 if source is None else float(self.model.health_limits.min_rates[source])
            if message := self._watchdog.check_timestamp(source, time, limits, NORMAL_RATE_FACTOR * min_rate):
                self._unreported += self._health.report_fault(
                    CLOCK, "stuck", message, self._now, hold_s=CLOCK_RECOVERY_S
                )

    def _make_monotonic(self, block: Block) -> Block:
        """Raise timestamps that step slightly backwards to their input's latest one."""
        latest_times, frames = self._latest_times, []
        for frame in block.frames:
            latest_times[frame.stream] = time = max(frame.time, latest_times.get(frame.stream, -math.inf))
            frames.append(frame if time == frame.time else replace(frame, time=time))
        times = block.times
        if len(times):
            if times[0] <= (latest := latest_times.get(SIGNAL_INPUT, -math.inf)):
                times = np.maximum(times, latest + 1e-6 * np.arange(1, len(times) + 1))
            latest_times[SIGNAL_INPUT] = float(times[-1])
        return Block(block.until, frames, times, block.values, arrivals=block.arrivals)

    def _get_open_events(self) -> list[Event]:
        return [
            *(self._pipeline.get_open_events() if self._pipeline else ()),
            *self._health.get_open_events(),
        ]

    def _publish_verdict(self, step: StepResult | None = None) -> Verdict:
        """Build the current verdict, pass it to `on_verdict`, and return it."""
        with self._lock:
            for rows in step.rows if step else ():
                key = rows.detector, rows.stream
                self._acknowledgements.update(key, rows.scores, rows.alarms)
                self._latest_rows[key] = float(rows.scores.values[-1]), rows.scores.details[-1]
            by_score = sorted(self._latest_rows.items(), key=lambda entry: entry[1])
            highest = {name: row for (name, _), row in by_score}
            active, detectors = self._get_open_events(), [entry.detector for entry in self.model.detectors]
            alarms = dict.fromkeys([*(detector.name for detector in detectors), HEALTH], False)
            alarms |= {
                event.detector: True for event in active if not self._acknowledgements.is_silenced(event)
            }
            blind = [d.name for d in detectors if alarms[HEALTH] and self._health.is_input_failing(d.stream)]
            verdict = Verdict(
                alarm=any(alarms.values()),
                scores={name: score for name, (score, _) in highest.items()},
                events=[self._unreported.popleft() for _ in range(len(self._unreported))],
                active=active,
                alarms=alarms,
                details={name: detail for name, (_, detail) in highest.items()},
                ready=self._pipeline is not None and self._pipeline.is_ready(),
                paused=self._paused,
                rows=step.rows if step else [],
                block=step.block if step else None,
                blind=frozenset(blind),
            )
            self._on_verdict(verdict)
            return verdict


def _get_stream_sets(model: ModelRecord) -> object:
    """Return the model's streams and channels in a form that compares regardless of order."""
    signals = {stream: set(channels) for stream, channels in model.schema.signals.items()}
    return dict(model.schema.frame_streams), signals, dict(model.schema.source_keys)


def _validate_time(time: object) -> float:
    if not isinstance(time, Real) or not math.fabs(time) < MAX_TIME_S:
        raise NeophobeError(f"`time` must be a finite number of seconds below {MAX_TIME_S:g}, not {time!r}.")
    return float(time)
