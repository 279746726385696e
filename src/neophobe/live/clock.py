"""The watch's monotonic clock, and the mapping of a source's timestamps onto it."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

MAX_BACKDATING_S = 0.5  # a message is never timed more than this before its arrival
MAX_DRIFT = 1e-3  # relative; exceeds the drift between any two quartz clocks
MAX_LATENESS_S, LATENESS_DEBOUNCE_S = 1.0, 0.5  # the debounce tolerates the burst after a brief stall

SPEED_INTERVAL_S, SPEED_WINDOW = 0.25, 7  # a simulation's speed is the median over this many intervals
SPEED_TOLERANCE = 0.03  # a speed this close to 1 is treated as real time
MIN_SPEED = 0.05  # following a slower clock, perhaps a stray one, would delay every alarm
SIMULATION_TIMEOUT_S = 2.0  # a simulation whose time does not advance for this long has stopped


class WatchClock:
    """Seconds since the watch started or, in a replay, since the start of the recording.

    In a simulation these are simulated seconds. If the simulation stops, the clock reverts to real time, so
    that silence timeouts still expire.
    """

    def __init__(self) -> None:
        self.replay_time: float | None = None  # set by a replay; all data up to this time is enqueued
        self.replay_origin: float | None = None  # the recording's Unix or ROS time at time 0
        self.simulation_detected_at: float | None = None  # monotonic time
        self._speeds: deque[float] = deque(maxlen=SPEED_WINDOW)
        self._last_measurement = -math.inf, 0.0  # monotonic time and simulated time
        self.start()

    def start(self) -> None:
        self._anchor = time.monotonic(), 0.0, 1.0  # monotonic time, watch time, and speed since then

    def get_time(self) -> float:
        return self.from_monotonic(time.monotonic()) if self.replay_time is None else self.replay_time

    def from_monotonic(self, monotonic_time: float) -> float:
        """Convert a recent value of `time.monotonic()` to watch time."""
        anchor_monotonic_time, anchor_time, speed = self._anchor
        elapsed_s = monotonic_time - anchor_monotonic_time
        return anchor_time + elapsed_s + (speed - 1) * min(elapsed_s, SIMULATION_TIMEOUT_S)

    def get_origin(self) -> float | None:
        """Return the Unix or ROS time of watch time 0, by the current setting of the system clock."""
        return time.time() - self.get_time() if self.replay_time is None else self.replay_origin

    @property
    def is_measuring_speed(self) -> bool:
        """Whether a simulation's speed is still unknown, so that its data would get the wrong times."""
        detected_at = self.simulation_detected_at
        if detected_at is None or self._speeds:
            return False
        return time.monotonic() - detected_at < SIMULATION_TIMEOUT_S

    def track_simulation(self, simulated_time: float) -> None:
        """Update the clock's speed from the current time of a simulation."""
        now, (measured_at, previous_time) = time.monotonic(), self._last_measurement
        self.simulation_detected_at = self.simulation_detected_at or now
        if now - measured_at < SPEED_INTERVAL_S or simulated_time == previous_time:
            return
        self._last_measurement = now, simulated_time
        if now - measured_at < SIMULATION_TIMEOUT_S and simulated_time > previous_time:
            self._speeds.append((simulated_time - previous_time) / (now - measured_at))
            speed = statistics.median_low(self._speeds)  # robust to jumps, pauses and bursts
            is_scaled = speed >= MIN_SPEED and abs(speed - 1) > SPEED_TOLERANCE
            self._anchor = now, self.from_monotonic(now), speed if is_scaled else 1.0


class TimestampMapper:
    """Maps one topic's timestamps to the receiver's clock, and so removes network jitter.

    The clock offset is a minimum filter over `arrival_time - stamp`, which may grow by `MAX_DRIFT`.
    """

    def __init__(self) -> None:
        self.lateness_s = 0.0  # the last message's delay in excess of the minimum
        self._offset = math.inf
        self._last_stamp = self._last_time = -math.inf
        self._last_arrival_time = 0.0

    def map_stamp(self, stamp: float, arrival_time: float) -> float:
        """Return a non-decreasing time no later than `arrival_time`. A zero or repeated stamp is ignored."""
        if stamp and stamp != self._last_stamp:
            offset = arrival_time - stamp
            if stamp < self._last_stamp:
                self._offset = offset - self.lateness_s  # a clock reset does not clear the backlog
            self._offset = min(self._offset + MAX_DRIFT * (arrival_time - self._last_arrival_time), offset)
            self._last_stamp, self._last_arrival_time = stamp, arrival_time
            self.lateness_s = offset - self._offset
        self._last_time = max(self._last_time, arrival_time - min(self.lateness_s, MAX_BACKDATING_S))
        return self._last_time


@dataclass
class SimulatedTime:
    """The current time of a source with simulated timestamps, received outside its data backlog."""

    is_available: bool = False
    value: float = 0.0
    updated_at: float = -math.inf  # monotonic time

    def update(self, value: float) -> None:
        self.value, self.updated_at = value, time.monotonic()


class ConnectionClock:
    """Maps the timestamps of one connection to watch time, and detects a backlog.

    Each topic has its own offset, so the source's clocks may show any time. Once `has_backlog` is set, the
    source must reconnect with a new `ConnectionClock`.
    """

    def __init__(
        self, clock: WatchClock, on_backlog: Callable[[float], None], simulation: SimulatedTime | None = None
    ) -> None:
        """`on_backlog` receives the lateness in seconds."""
        self.has_backlog = False
        self._clock, self._on_backlog, self._simulation = clock, on_backlog, simulation or SimulatedTime()
        self._mappers: dict[tuple[str, str], TimestampMapper] = defaultdict(TimestampMapper)  # topic, clock
        self._last_times: dict[str, float] = {}  # by topic
        self._late_since = math.inf

    def map_stamp(self, topic: str, stamp: float, round_trip_s: float = 0.0) -> float:
        """Return the watch time of a message that has just arrived.

        Timestamps reveal only a growing delay. `round_trip_s` reveals a constant one.
        """
        now = time.monotonic()
        if now - self._simulation.updated_at < SIMULATION_TIMEOUT_S:
            watch_time = self._mappers[topic, "watch"].map_stamp(stamp, self._clock.from_monotonic(now))
            mapper = self._mappers[topic, "simulation"]
            mapper.map_stamp(stamp, self._simulation.value)
        else:
            mapper = self._mappers[topic, "monotonic"]
            watch_time = self._clock.from_monotonic(mapper.map_stamp(stamp, now))
        if stamp:
            self._check_lateness(max(mapper.lateness_s, round_trip_s), now)
        self._last_times[topic] = max(watch_time, self._last_times.get(topic, 0.0))
        return self._last_times[topic]

    def _check_lateness(self, lateness_s: float, now: float) -> None:
        self._late_since = min(self._late_since, now) if lateness_s > MAX_LATENESS_S else math.inf
        if now - self._late_since >= LATENESS_DEBOUNCE_S:
            self.has_backlog = True
            self._on_backlog(lateness_s)
