"""The interface between a watch and its source: the event bus, the threads and the `SourceContext`."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

from neophobe.alarms.events import Event
from neophobe.engine.monitor import Monitor
from neophobe.live.clock import ConnectionClock, SimulatedTime, WatchClock
from neophobe.live.queues import WatchInputs
from neophobe.streams.resolver import NameResolver

RETRY_INTERVAL_S = 0.5  # between a source's connection attempts
FAULT_HOLD_S = 5.0  # a backlog recurs soon after it is dropped, so its event ends only after this long
SOURCE_STREAM = "source"  # the stream name in health events about the connection


@dataclass(frozen=True)
class LiveEvent(Event):
    """An event with the identity of its origin, so that a fleet's events can be merged."""

    robot: str = ""
    model_id: str = ""  # of the model that was running when the event started

    @property
    def transition_time(self) -> float:
        """The end or, while the event is open, its start."""
        return self.start if self.end is None else self.end

    def to_line(self) -> str:
        """Return the JSON line that announces the start or the end."""
        transition = {"state": self.state, "time": round(self.transition_time, 6)}
        return json.dumps({**transition, **self.to_json(), "robot": self.robot, "model": self.model_id})


@dataclass(frozen=True)
class LogMessage:
    text: str
    is_warning: bool = False


class EventBus:
    """Passes events and log messages from any thread to the main thread, and events to `listeners` too."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[LiveEvent | LogMessage] = SimpleQueue()
        self.listeners: list[Callable[[LiveEvent], None]] = []  # must not block
        self._logged_once: deque[str] = deque(maxlen=100)

    def publish(self, event: LiveEvent) -> None:
        self.queue.put(event)
        for listener in self.listeners:
            listener(event)

    def log(self, text: str, is_warning: bool = False) -> None:
        self.queue.put(LogMessage(text, is_warning))

    def log_once(self, text: str, is_warning: bool = False) -> None:
        if text not in self._logged_once:
            self._logged_once.append(text)
            self.log(text, is_warning)

    def warn_once(self, text: str) -> None:
        self.log_once(text, is_warning=True)


class WorkerGroup:
    """The threads of a watch. If one returns or raises, all stop, since some data would go unscored."""

    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self.first_error: BaseException | None = None

    def spawn(self, target: Callable[[], None]) -> threading.Thread:
        def run_target() -> None:
            try:
                target()
            except BaseException as error:
                self.first_error = self.first_error or error
            self.stop_event.set()

        thread = threading.Thread(target=run_target, name="neophobe", daemon=True)
        thread.start()
        return thread

    @contextmanager
    def run_threads(self, *targets: Callable[[], None], timeout_s: float | None = None) -> Iterator[None]:
        """Run each target on a thread. On exit, stop the watch and join them, for `timeout_s` in total."""
        threads = [self.spawn(target) for target in targets]
        try:
            yield
        finally:
            self.stop_event.set()
            stopped_at = time.monotonic()
            for thread in threads:
                thread.join(None if timeout_s is None else max(stopped_at + timeout_s - time.monotonic(), 0))


class SourceContext:
    """What a source uses to deliver data and to report the state of its connections."""

    def __init__(
        self, monitor: Monitor, resolver: NameResolver, inputs: WatchInputs, clock: WatchClock
    ) -> None:
        self.resolver = resolver  # unbound: the model's schema and the user's `--remap`
        self.inputs, self.clock = inputs, clock
        self.bus, self.workers = EventBus(), WorkerGroup()
        self._monitor = monitor

    def report_connected(self, connection: str) -> None:
        self._monitor.clear_fault(SOURCE_STREAM, self.clock.get_time(), key=connection)

    def report_disconnected(self, connection: str, message: str) -> None:
        """Open a health event, which lasts until every lost connection is reported as connected."""
        if not self.workers.stop_event.is_set():
            now = self.clock.get_time()
            self._monitor.report_fault(SOURCE_STREAM, "disconnected", message, now, key=connection)

    def create_connection_clock(self, name: str, simulation: SimulatedTime | None = None) -> ConnectionClock:
        """Return a clock for a new connection, which reports a backlog as a health event."""

        def report_backlog(lateness_s: float) -> None:
            message = f"data from {name} is {lateness_s:.1f} s late: the connection or its clock is too slow"
            now = self.clock.get_time()
            self._monitor.report_fault(SOURCE_STREAM, "late", message, now, hold_s=FAULT_HOLD_S)

        return ConnectionClock(self.clock, report_backlog, simulation)

    def track_simulation(self, simulated_time: float) -> None:
        """Call this from one thread whenever the source receives its simulated time."""
        if self.clock.simulation_detected_at is None:
            self.bus.log("The source is a simulation, so times are simulated seconds.")
        self.clock.track_simulation(simulated_time)


class Source(Protocol):
    name: str  # for messages; contains no credentials

    def run(self) -> None:
        """Fill the input queues until the watch's `stop_event` is set or the data ends."""
