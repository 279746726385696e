"""A model's health limits, and the per-source symptom durations that are compared with them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from neophobe.data import Array
from neophobe.health.slots import Slot, SlotTiming
from neophobe.streams.schema import StreamSchema

SILENT, FROZEN, SLOW = 0, 1, 2  # row indices in arrays over symptoms
SYMPTOMS = ("silent", "frozen", "slow")
MIN_FRAME_RATE_FRACTION, MIN_CHANNEL_RATE_FRACTION = 0.3, 0.45  # of the learned rate


@dataclass(frozen=True)
class HealthLimits:
    timeouts_s: Array  # (symptoms, sources) duration that raises an event; infinite if the symptom is normal
    motion_gated: Array  # (symptoms, sources) bool: only time in motion counts toward the timeout
    min_rates: Array  # (sources,) in Hz; a lower rate is slow
    max_gaps_s: Array  # (2, sources) a longer silent or frozen interval is a gap in coverage
    motion_thresholds: Array  # (channels,) a larger change between slots is motion; infinite if constant
    watched_streams: Mapping[str, bool]  # steady streams that no detector learns, and whether required
    baseline_silence_s: float  # normal interval without data from any source; any excess is a break
    max_break_s: float  # the good runs have breaks this long, which count against no source
    timing: SlotTiming

    def compute_learned_rates(self, frame_stream_count: int) -> Array:
        """Return the (sources,) rates of the good runs in Hz; 0 for watched streams, and where unknown."""
        is_frame_stream = np.arange(len(self.min_rates)) < frame_stream_count
        return self.min_rates / np.where(is_frame_stream, MIN_FRAME_RATE_FRACTION, MIN_CHANNEL_RATE_FRACTION)

    def adjust_for_frame_rate(
        self, frame_stream_count: int, fps: float, counts_all_arrivals: bool = True
    ) -> HealthLimits:
        """Return the limits for frame streams of which only `fps` frames per second are scored.

        Without `counts_all_arrivals` the other frames are never reported, so the minimum rate drops too.
        """
        timeouts_s, min_rates = self.timeouts_s.copy(), self.min_rates.copy()
        frame_streams = slice(frame_stream_count)
        timeouts_s[:, frame_streams] += 1 / fps
        if not counts_all_arrivals:
            min_rates[frame_streams] = np.minimum(min_rates[frame_streams], MIN_FRAME_RATE_FRACTION * fps)
        return replace(self, timeouts_s=timeouts_s, min_rates=min_rates)


def get_source_indices(schema: StreamSchema, watched_streams: Collection[str]) -> dict[str, Array]:
    """Return each stream's indices in arrays over sources."""
    sizes = (
        [1] * len(schema.frame_streams) + [*map(len, schema.signals.values())] + [1] * len(watched_streams)
    )
    indices = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return dict(zip([*schema.streams, *watched_streams], indices, strict=True))


def get_source_names(schema: StreamSchema, watched_streams: Collection[str]) -> Array:
    """Return the (sources,) object array of stream and channel names."""
    return np.array([*schema.frame_streams, *schema.channels, *watched_streams], dtype=object)


class SymptomTracker:
    """Tracks how long each source has been silent, frozen or slow, and whether the robot is moving."""

    def __init__(self, limits: HealthLimits, start: float) -> None:
        source_count = len(limits.min_rates)
        self._limits = limits
        self._last_direction = np.zeros(len(limits.motion_thresholds))
        self._motionless_s = self._motion_unknown_s = self._all_silent_s = 0.0
        self._arrival_counts = np.zeros(source_count)  # since the source's last usable data
        self._undecodable_excess = np.zeros(source_count)  # decayed count of undecodable minus usable frames
        self._last_slow_interval_s = np.zeros(source_count)  # 0 if the last interval was not slow
        self.ever_received, self.ever_at_rate, self.mostly_undecodable = np.zeros((3, source_count), bool)
        # (symptoms, sources) duration of each current symptom: in all, since the robot was last stationary,
        # and while stationary.
        self.total_s, self.in_motion_s, self.while_stationary_s = np.zeros((3, 3, source_count))
        # (2, sources): row SILENT refers to any value, and row FROZEN to a value that differs from the last.
        self.last_update_times = np.full((2, source_count), start)
        self.gaps_s = np.zeros((2, source_count))  # between two such values, if the second is in this slot

    @property
    def break_s(self) -> float:
        """The time without data from any source, in excess of the baseline."""
        return max(self._all_silent_s - self._limits.baseline_silence_s, 0.0)

    @property
    def in_normal_break(self) -> bool:
        return 0 < self.break_s <= self._limits.max_break_s

    @property
    def stationary_s(self) -> float:
        timing = self._limits.timing
        return max(self._motionless_s - timing.stationary_after_s + timing.slot_s, 0.0)

    def feed(self, slot: Slot, is_counted: Array) -> None:
        """Advance by one slot. `is_counted` is `SlotAggregator.is_counted`."""
        received = slot.usable > 0
        self._all_silent_s = 0.0 if received.any() else self._all_silent_s + slot.duration
        if self.in_normal_break:  # counts against no individual source
            self.last_update_times = self.last_update_times + slot.duration
            self.gaps_s = np.zeros_like(self.gaps_s)
            return
        self._track_motion(slot)
        is_stationary = self.stationary_s > 0
        # Only received data shows that a source is frozen or slow, so those durations grow on reception.
        interval_s = self.total_s[SILENT] + slot.duration
        persists, added_s = np.empty(self.total_s.shape, bool), np.empty(self.total_s.shape)
        persists[SILENT], added_s[SILENT] = ~received, slot.duration
        persists[FROZEN], added_s[FROZEN] = ~slot.changed, received * interval_s
        is_slow = self._detect_slow_sources(slot, received, interval_s, is_counted)
        # A single gap is not a low rate, so a slow interval counts only up to the previous slow one's length.
        persists[SLOW] = is_slow | ~received
        added_s[SLOW] = received * np.minimum(interval_s, self._last_slow_interval_s)
        self._last_slow_interval_s = np.where(received, interval_s * is_slow, self._last_slow_interval_s)
        self.ever_at_rate |= received & ~is_slow
        self.total_s = (self.total_s + added_s) * persists
        self.while_stationary_s = (self.while_stationary_s + added_s * is_stationary) * persists
        self.in_motion_s = (self.in_motion_s + added_s) * persists * (not is_stationary)
        self.ever_received |= received
        self.track_gaps(slot)

    def track_gaps(self, slot: Slot) -> None:
        is_updated = np.array([~np.isnan(slot.first_time)] * 2)
        is_updated[FROZEN] &= ~slot.repeated
        self.gaps_s = np.where(is_updated, slot.first_time - self.last_update_times, 0.0)
        latest_times = np.fmax(slot.last_time, self.last_update_times)  # a live frame can arrive late
        self.last_update_times = np.where(is_updated, latest_times, self.last_update_times)

    def _detect_slow_sources(
        self, slot: Slot, received: Array, interval_s: Array, is_counted: Array
    ) -> Array:
        arrival_counts = self._arrival_counts + slot.arrived
        self._arrival_counts = arrival_counts * ~received
        if half_life_s := self._limits.timing.decode_half_life_s:  # 0 in models of format 1
            decay = 0.5 ** (slot.duration / half_life_s)
            self._undecodable_excess = self._undecodable_excess * decay + slot.undecodable - slot.usable
            self.mostly_undecodable = self._undecodable_excess > 0
        return self.mostly_undecodable | (is_counted & (arrival_counts < self._limits.min_rates * interval_s))

    def _track_motion(self, slot: Slot) -> None:
        thresholds, change = self._limits.motion_thresholds, slot.level_change
        is_known = ~np.isnan(change) & np.isfinite(thresholds)
        if not is_known.any():
            # Silence is no evidence of standstill, and after the timeout the robot may be moving again.
            self._motion_unknown_s += slot.duration
            self._motionless_s *= self._motion_unknown_s <= self._limits.timing.motion_timeout_s
            return
        self._motion_unknown_s = 0.0
        direction = np.sign(np.where(is_known & (np.abs(change) > thresholds), change, 0.0))
        # Motion needs two changes in the same direction, which rejects quantization noise.
        has_moved = (direction * self._last_direction > 0).any()
        self._last_direction = np.where(is_known, direction, self._last_direction)
        self._motionless_s = 0.0 if has_moved else self._motionless_s + slot.duration
