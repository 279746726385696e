"""The one owner of health events and of the coverage log."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from neophobe.alarms.events import Event, EventTracker, Locator
from neophobe.data import SIGNALS, Block, Frame
from neophobe.detectors.protocol import Explanation, Scores
from neophobe.health.checker import StreamHealthChecker
from neophobe.health.coverage import CoverageLog
from neophobe.health.limits import HealthLimits
from neophobe.streams.poses import StampedPose
from neophobe.streams.schema import StreamSchema

HEALTH = "health"  # the `detector` of health events
CLOCK = "clock"  # the `stream` of a stuck clock's event
MAX_QUEUED_ARRIVALS = 100_000


class ArrivalQueue:
    """Carries the timestamps of unscored live messages to the health monitor, by the model's stream names.

    The `add` methods and `expect` may be called from any thread, and never block.
    """

    def __init__(self, watched_streams: Mapping[str, bool]) -> None:
        self.watched_streams = watched_streams  # of the running model
        self._arrivals: deque[tuple[str, float]] = deque(maxlen=MAX_QUEUED_ARRIVALS)
        self._skipped: deque[Frame] = deque(maxlen=MAX_QUEUED_ARRIVALS)
        self._unscored: deque[Frame] = deque(maxlen=MAX_QUEUED_ARRIVALS)
        self._expected: dict[str, None] = {}  # an append-only ordered set
        self._drained_expected_count = 0

    def add(self, stream: str, time: float) -> None:
        self._expected[stream] = None
        self._arrivals.append((stream, time))

    def add_skipped(self, frame: Frame) -> None:
        """Report a frame that will not be scored, so that it is not logged as a gap in coverage."""
        self._skipped.append(
            replace(Frame.from_error(frame.stream, frame.time), fingerprint=frame.fingerprint)
        )

    def add_unscored(self, stream: str, time: float) -> None:
        """Report a message of a frame stream without its payload, so that health sees the stream as alive."""
        self._unscored.append(Frame.from_error(stream, time))
        self.add(stream, time)

    def expect(self, streams: Iterable[str]) -> None:
        """Declare that all messages of `streams` are reported from now on, so that silence is a fault."""
        self._expected.update(dict.fromkeys(streams))

    def drain(self, block: Block) -> tuple[Block, list[Frame]]:
        """Empty the queue. Return `block` with the queued arrivals added, and the skipped frames."""
        times: dict[str, list[float]] = {
            stream: [] for stream in list(self._expected)[self._drained_expected_count :]
        }
        self._drained_expected_count += len(times)
        for _ in range(len(self._arrivals)):
            stream, time = self._arrivals.popleft()
            times.setdefault(stream, []).append(time)
        if times:
            block = replace(
                block, arrivals={**block.arrivals, **{name: np.sort(times[name]) for name in times}}
            )
        if unscored := [self._unscored.popleft() for _ in range(len(self._unscored))]:
            block = replace(block, frames=[*block.frames, *unscored])
        return block, [self._skipped.popleft() for _ in range(len(self._skipped))]

    def reset(self) -> None:
        """Discard the queued timestamps for a new segment, which expects the same streams."""
        self._arrivals.clear()
        self._skipped.clear()
        self._unscored.clear()
        self._drained_expected_count = 0


@dataclass
class _ReportedFault:
    event: Event
    expiry_times: dict[str, float] = field(default_factory=dict)  # by key; the event ends when none is left


class HealthMonitor:
    """Starts and ends every health event. Not thread-safe.

    Stream symptoms are measured within a segment, between `start_segment` and `finish_segment`. Reported
    faults, such as a lost connection or a stuck clock, are independent of segments. Each method returns the
    events that it starts or ends.
    """

    def __init__(self, locate: Locator | None = None, arrivals: ArrivalQueue | None = None) -> None:
        self.coverage = CoverageLog()
        self.locate: Locator = locate or (lambda time: StampedPose())
        self._arrivals = arrivals
        self._checker: StreamHealthChecker | None = None
        self._trackers: dict[str, EventTracker] = {}
        self._signal_streams: set[str] = set()
        self._faults: dict[str, _ReportedFault] = {}  # by stream

    def start_segment(self, schema: StreamSchema, limits: HealthLimits, start: float) -> None:
        self._checker = StreamHealthChecker(schema, limits, start, self.coverage)
        streams = (*schema.streams, *limits.watched_streams)
        self._trackers = {stream: EventTracker(HEALTH, stream, self.locate) for stream in streams}
        self._signal_streams = set(schema.signals)

    def feed(self, block: Block, undecodable: Sequence[Frame]) -> tuple[dict[str, Scores], list[Event]]:
        """Return the health scores by stream, and the events."""
        assert self._checker is not None
        block, skipped = self._arrivals.drain(block) if self._arrivals else (block, [])
        scores = self._checker.feed(block, undecodable, skipped)
        return scores, self._track_events(scores)

    def finish_segment(self, time: float) -> tuple[dict[str, Scores], list[Event]]:
        """Report the streams that were absent or slow throughout, and end all stream events at `time`."""
        assert self._checker is not None
        scores, self._checker = self._checker.finish(time), None
        events = self._track_events(scores)
        return scores, events + [
            event for tracker in self._trackers.values() for event in tracker.close(time)
        ]

    def report_fault(
        self, stream: str, symptom: str, message: str, time: float, key: str = "", hold_s: float = math.inf
    ) -> list[Event]:
        """Open an event for `stream` unless one is open. `key` holds it for `hold_s` or until cleared."""
        is_new = stream not in self._faults
        if is_new:
            explanation = Explanation(message, {"symptom": symptom, "affected": []})
            event = Event(HEALTH, stream, time, None, time, 1.0, "", explanation, self.locate(time))
            self._faults[stream] = _ReportedFault(event)
        self._faults[stream].expiry_times[key] = time + hold_s
        return [self._faults[stream].event] if is_new else []

    def clear_fault(self, stream: str, time: float, key: str = "") -> list[Event]:
        if stream in self._faults:
            self._faults[stream].expiry_times.pop(key, None)
        return self.close_faults(time)

    def close_faults(self, time: float, force: bool = False) -> list[Event]:
        """End the reported faults whose keys have all expired by `time`, or with `force` all of them."""
        events = [
            fault.event
            for fault in self._faults.values()
            if force or all(expiry_time <= time for expiry_time in fault.expiry_times.values())
        ]
        for event in events:
            del self._faults[event.stream]
        return [replace(event, end=max(time, event.start)) for event in events]

    def get_open_events(self) -> list[Event]:
        stream_events = [event for tracker in self._trackers.values() if (event := tracker.open_event)]
        return [*(fault.event for fault in self._faults.values()), *stream_events]

    def is_healthy(self) -> bool:
        return not self._faults and self._checker is not None and self._checker.is_healthy()

    def is_input_failing(self, stream: str) -> bool:
        """Return whether a detector of `stream`, a frame stream or SIGNALS, lacks usable input."""
        inputs = self._signal_streams if stream == SIGNALS else (stream,)
        return bool(self._faults) or any(
            name in self._trackers and self._trackers[name].open_event for name in inputs
        )

    def _track_events(self, scores: Mapping[str, Scores]) -> list[Event]:
        return [
            event
            for stream, rows in scores.items()
            for event in self._trackers[stream].feed(rows, rows.values >= 1)
        ]
