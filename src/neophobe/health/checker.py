"""Compares each stream's symptom durations with its learned limits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neophobe.data import Array, Block, Frame
from neophobe.detectors.protocol import Explanation, Scores
from neophobe.health.coverage import CoverageLog
from neophobe.health.limits import (
    FROZEN,
    SILENT,
    SLOW,
    SYMPTOMS,
    HealthLimits,
    SymptomTracker,
    get_source_indices,
    get_source_names,
)
from neophobe.health.slots import Slot, SlotAggregator
from neophobe.streams.schema import StreamSchema
from neophobe.support.formatting import format_list

_Row = tuple[float, float, str, Explanation]  # time, score, detail, explanation
RECOVERED = Explanation("has recovered")
MIN_MISSING_SAMPLES = 3  # for a whole short segment to count as slow
MIN_COVERED_FRACTION = 0.8  # of the learned rate; a stream with short gaps must deliver this much
MIN_SHORT_GAP_PERIODS = 2.5  # a shorter step is jitter, or a lower rate without gaps


class StreamHealthChecker:
    """Scores one segment. A stream gets a row for each slot while it fails, and one when it recovers.

    A score is a symptom's duration divided by its timeout. Gaps are added to `coverage` even if they are
    too short for an event.
    """

    def __init__(
        self, schema: StreamSchema, limits: HealthLimits, start: float, coverage: CoverageLog
    ) -> None:
        self._limits, self._start, self._coverage = limits, start, coverage
        self._names = get_source_names(schema, limits.watched_streams)
        self._signal_streams = schema.signals
        self._sources = get_source_indices(schema, limits.watched_streams)
        self._is_learned = np.arange(len(self._names)) < len(self._names) - len(limits.watched_streams)
        self._slots = SlotAggregator(schema, limits.watched_streams, limits.timing, start)
        self._symptoms = SymptomTracker(limits, start)
        self._scores = np.zeros_like(limits.timeouts_s)  # (symptoms, sources)
        self._arrival_counts = np.zeros(len(self._names))
        self._slot_end = start
        rates = limits.compute_learned_rates(len(schema.frame_streams))
        is_periodic = (rates > 0) & np.isfinite(limits.max_gaps_s[SILENT])
        self._periods_s = np.divide(1, rates, out=np.full_like(rates, np.inf), where=is_periodic)
        self._lost_s = np.zeros_like(rates)  # see `_record_short_gaps`
        self._loss_start_times = np.full_like(rates, start)
        self._failing_streams: set[str] = set()

    def feed(
        self, block: Block, undecodable: Sequence[Frame] = (), skipped: Sequence[Frame] = ()
    ) -> dict[str, Scores]:
        """Return the new rows by stream. The arguments are those of `SlotAggregator.feed`."""
        rows: dict[str, list[_Row]] = {}
        symptoms, limits = self._symptoms, self._limits
        for slot in self._slots.feed(block, undecodable, skipped):
            symptoms.feed(slot, self._slots.is_counted)
            self._arrival_counts += slot.arrived
            self._slot_end = slot.end
            if symptoms.in_normal_break:
                self._coverage.add("", slot.end - slot.duration, slot.end, "break")
            self._record_gaps(symptoms.gaps_s, slot.first_time)
            self._record_short_gaps(slot)
            durations = np.where(limits.motion_gated, symptoms.in_motion_s, symptoms.total_s)
            # A failure that began in motion stays latched when the robot stops.
            latched = np.where((self._scores >= 1) & (symptoms.total_s > 0), self._scores, 0.0)
            self._scores = np.maximum(durations * self._is_expected / limits.timeouts_s, latched)
            if self._failing_streams or self._scores.max() >= 1:
                self._append_rows(slot.end, rows)
        return {stream: _to_scores(stream_rows) for stream, stream_rows in rows.items()}

    def finish(self, time: float) -> dict[str, Scores]:
        """Return a row for each stream that was absent or slow throughout, however short the segment."""
        limits, symptoms, last_slot = self._limits, self._symptoms, self._slots.flush()
        symptoms.ever_received |= last_slot.usable > 0
        symptoms.track_gaps(last_slot)
        self._record_gaps(symptoms.gaps_s, last_slot.first_time)
        self._record_gaps(time - symptoms.last_update_times, np.full(len(self._names), time))

        duration = time - self._start
        is_excused = limits.motion_gated[SILENT] & (symptoms.while_stationary_s[SILENT] > 0)
        is_due = self._is_learned | (duration >= limits.timeouts_s[SILENT] / 2)
        absent = ~symptoms.ever_received & ~is_excused & self._is_expected & is_due
        self._scores[SILENT, absent] = np.maximum(self._scores[SILENT, absent], 1.0)

        missing_counts = limits.min_rates * duration - self._arrival_counts - last_slot.arrived
        slow = symptoms.ever_received & ~symptoms.ever_at_rate & (missing_counts >= MIN_MISSING_SAMPLES)
        # This applies only to sources that never slowed down or paused in the good runs.
        slow &= self._slots.is_counted & (limits.timeouts_s[SLOW] == limits.timeouts_s[SLOW].min())
        slow &= ~limits.motion_gated[[SILENT, SLOW]].any(axis=0)
        self._scores[SLOW, slow] = np.maximum(self._scores[SLOW, slow], 1.0)

        rows: dict[str, list[_Row]] = {}
        reported = set(self._failing_streams)
        self._append_rows(time, rows)
        return {stream: _to_scores(rows[stream]) for stream in rows if stream not in reported}

    def is_healthy(self) -> bool:
        """Return whether every expected stream has been received, and none is failing."""
        if self._failing_streams or self._symptoms.in_normal_break:
            return False
        if self._symptoms.ever_received.all():
            return True
        is_ok = self._symptoms.ever_received | self._limits.motion_gated[SILENT] | ~self._is_expected
        if not is_ok.all():
            is_ok |= self._slots.find_received_in_open_slot()
        return is_ok.all() or all(is_ok[sources].any() for sources in self._sources.values())

    @property
    def _is_expected(self) -> Array:
        return self._is_learned | self._slots.is_counted

    def _record_gaps(self, gaps_s: Array, end_times: Array) -> None:
        """Log those of the (2, sources) gaps that exceed their limit. `end_times` is (sources,)."""
        exceeds = (gaps_s > self._limits.max_gaps_s) & self._slots.is_counted
        if not exceeds.any():
            return
        exceeds[FROZEN] &= ~exceeds[SILENT] & (gaps_s[FROZEN] > gaps_s[SILENT])
        for stream, sources in self._sources.items():
            for symptom in (SILENT, FROZEN):
                if len(affected := sources[exceeds[symptom, sources]]):
                    start = float((end_times - gaps_s[symptom])[affected].min())
                    self._coverage.add(stream, start, float(end_times[affected].max()), SYMPTOMS[symptom])

    def _record_short_gaps(self, slot: Slot) -> None:
        """Log the time in which gaps, each too short for `_record_gaps`, add up to a loss of data.

        `_lost_s` is a CUSUM of each source's missing seconds of data, beyond the tolerated fraction.
        """
        symptoms = self._symptoms
        open_gaps_s = slot.end - symptoms.last_update_times[SILENT]
        gaps_s = np.maximum(np.maximum(symptoms.gaps_s[SILENT], slot.longest_step), open_gaps_s)
        has_gap = (gaps_s > MIN_SHORT_GAP_PERIODS * self._periods_s) & self._slots.is_counted
        if not (has_gap.any() or self._lost_s.any()):
            return
        self._loss_start_times[self._lost_s == 0] = slot.end - slot.duration
        deficits_s = MIN_COVERED_FRACTION * slot.duration - slot.arrived * np.nan_to_num(
            self._periods_s, posinf=0
        )
        deficits_s = np.where(has_gap, deficits_s, np.minimum(deficits_s, 0.0))
        limits_s = self._limits.timeouts_s[SLOW] / 2
        is_short = (gaps_s <= self._limits.max_gaps_s[SILENT]) & (not symptoms.in_normal_break)
        self._lost_s = np.clip(self._lost_s + deficits_s, 0.0, limits_s) * is_short
        for stream, sources in self._sources.items():
            if len(affected := sources[self._lost_s[sources] >= limits_s[sources]]):
                self._coverage.add(
                    stream, float(self._loss_start_times[affected].min()), slot.end, SYMPTOMS[SLOW]
                )

    def _append_rows(self, time: float, rows: dict[str, list[_Row]]) -> None:
        for stream, sources in self._sources.items():
            score = float(self._scores[:, sources].max())
            if score >= 1:
                self._failing_streams.add(stream)
                rows.setdefault(stream, []).append(
                    (time, score, *self._report_failure(stream, sources, time))
                )
            elif stream in self._failing_streams:
                self._failing_streams.remove(stream)
                rows.setdefault(stream, []).append((time, score, "", RECOVERED))

    def _report_failure(self, stream: str, sources: Array, time: float) -> tuple[str, Explanation]:
        """Log the failure as a gap in coverage, and return its symptom and explanation."""
        symptom = int((self._scores[:, sources] >= 1).any(axis=1).argmax())
        failed = sources[self._scores[symptom, sources] >= 1]
        affects_all = bool(self._symptoms.total_s[symptom, sources].all()) or len(failed) == len(sources)
        subject = stream if affects_all else format_list(self._names[failed].tolist(), 3)
        duration = float(self._symptoms.total_s[symptom, failed].max())
        detail, has_channels = SYMPTOMS[symptom], stream in self._signal_streams
        start = max(self._slot_end - duration, self._start)
        self._coverage.add(stream, start, time, detail)
        if symptom == FROZEN:
            text = f"frozen, the same {'value' if has_channels else 'frame'} for {duration:.1f} s"
        elif symptom == SLOW and self._symptoms.mostly_undecodable[failed].any():
            detail, text = "undecodable", f"most frames are undecodable for {duration:.1f} s"
        elif symptom == SLOW:
            min_rate = self._limits.min_rates[failed].max()
            text = f"far slower than in the good runs, under {min_rate:.3g} Hz for {time - start:.1f} s"
        elif not self._symptoms.ever_received[failed].any():
            detail, text = "absent", "absent, nothing usable has arrived"
        else:
            text = f"silent or unreadable for {duration:.1f} s"
        channels = self._names[failed].tolist() if has_channels else []
        return detail, Explanation(f"{subject}: {text}", {"symptom": detail, "affected": channels})


def _to_scores(rows: list[_Row]) -> Scores:
    times, scores, details, explanations = zip(*rows, strict=True)
    return Scores(np.array(times), np.array(scores), details, explanations.__getitem__)
