"""Records which data was not scored, and why. A recording is normal only if all gaps are excused."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from neophobe.data import Array
from neophobe.streams.intervals import Interval, merge_intervals

NORMAL, INCOMPLETE, EVENTS = "normal", "incomplete", "events"  # verdicts
MAX_INTERVALS = 200  # per stream and cause; further gaps extend the last interval, which bounds memory
MERGE_TOLERANCE_S = 1e-3
CAUSES = {
    "silent": "missing or unusable data",
    "frozen": "a constant repeated value",
    "slow": "too few usable samples",
    "unscored": "a detector gave no score",
    "warm-up": "a detector was warming up",
    "break": "a break in all streams",
    "lost": "the file is truncated or damaged",
    "not asked": "excluded by --from, --to or --when",
    "skipped": "the frames beyond --max-fps were skipped",
    "ignored": "excluded by --ignore",
    "not recorded": "optional, and not in this recording",
    "sensor": "a sensor that no detector scores",
    "point cloud": "3D point clouds are not supported",
    "watched": "checked only for silence",
    "not learned": "neither learned nor steady in the good runs",
}
SENSOR_CAUSES = "sensor", "point cloud"


@dataclass(frozen=True)
class CoverageGap:
    """An interval in which a stream was not scored. The field names are keys in events.json."""

    stream: str  # "" for all streams
    start: float
    end: float | None  # None: until the end of the recording, which is unknown
    cause: str  # a key of CAUSES
    excused: bool = False  # intentional, so it does not prevent the verdict "normal"
    why: str = field(init=False)  # the description of `cause`

    def __post_init__(self) -> None:
        object.__setattr__(self, "why", CAUSES[self.cause])

    @property
    def interval_text(self) -> str:
        return f"from {self.start:.2f} s on" if self.end is None else f"{self.start:.2f} to {self.end:.2f} s"

    def __str__(self) -> str:
        return f"{self.stream or 'all streams'}, {self.interval_text}: {self.why}"

    def overlaps(self, start: float, end: float) -> bool:
        return self.start <= end and start <= (math.inf if self.end is None else self.end)


def compute_verdict(events: Sequence[object], gaps: Iterable[CoverageGap]) -> str:
    return EVENTS if events else NORMAL if all(gap.excused for gap in gaps) else INCOMPLETE


def compute_gap_duration(gaps: Iterable[CoverageGap]) -> float:
    """Return the length in seconds of the union of the `gaps` that have an end."""
    intervals = merge_intervals([(gap.start, gap.end) for gap in gaps if gap.end is not None])
    return sum(end - start for start, end in intervals)


class CoverageLog:
    def __init__(self) -> None:
        self._gaps: dict[tuple[str, str], list[CoverageGap]] = {}  # by stream and cause

    def add(self, stream: str, start: float, end: float | None, cause: str, excused: bool = False) -> None:
        """Add a gap, merging it with adjacent ones. `end` must not decrease for a stream and cause."""
        gaps = self._gaps.setdefault((stream, cause), [])
        while (
            gaps
            and end is not None
            and (len(gaps) >= MAX_INTERVALS or gaps[-1].overlaps(start - MERGE_TOLERANCE_S, end))
        ):
            last = gaps.pop()
            start, end = min(start, last.start), None if last.end is None else max(end, last.end)
        gaps.append(CoverageGap(stream, start, end, cause, excused))

    def get_entries(self) -> list[CoverageGap]:
        """Return all gaps sorted by start, the unexcused ones first."""
        rounded = [
            replace(gap, start=round(gap.start, 6), end=gap.end and round(gap.end, 6))
            for gaps in self._gaps.values()
            for gap in gaps
        ]
        return sorted(rounded, key=lambda gap: (gap.excused, gap.start, gap.stream))


class ScoreGapTracker:
    """Finds intervals longer than `timeout_s` in which a detector received data and produced no score."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self.has_scored = False
        self.pending: Interval | None = None  # first and last data timestamp since the latest score

    @property
    def is_behind(self) -> bool:
        start, end = self.pending or (0.0, 0.0)
        return not self.has_scored or end - start > self._timeout_s

    def feed(self, data_times: Array, score_times: Array) -> list[tuple[Interval, bool]]:
        """Return each gap that `score_times` closes, and whether it precedes the very first score."""
        # The three early returns are the common cases of live data, and avoid array operations.
        if len(score_times) == len(data_times) and not self.pending:
            self.has_scored = True
            return []
        first, last = self.pending[0] if self.pending else float(data_times[0]), float(data_times[-1])
        if not len(score_times):
            self.pending = first, last
            return []
        if score_times[-1] == last and last - first <= self._timeout_s:
            self.has_scored, self.pending = True, None
            return []
        times = np.concatenate([self.pending or (), data_times])
        # times[starts[i]:stops[i]] lie strictly between scores i - 1 and i.
        starts = np.append(0, times.searchsorted(score_times, "right"))
        stops = times.searchsorted(score_times, "left")
        gaps = [
            ((float(times[starts[row]]), float(score_times[row])), not self.has_scored and not row)
            for row in np.flatnonzero(np.diff(score_times, prepend=times[0]) > self._timeout_s).tolist()
            if starts[row] < stops[row] and times[stops[row] - 1] - times[starts[row]] > self._timeout_s
        ]
        self.has_scored = True
        self.pending = (float(times[starts[-1]]), float(times[-1])) if starts[-1] < len(times) else None
        return gaps
