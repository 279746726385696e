"""A detector's scores as a step function of time, and their statistics against labeled intervals.

Each row is held until the next, as a robot would have known it. There is no point adjustment.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neophobe.data import Array
from neophobe.engine.batch import Result
from neophobe.engine.pipeline import StepResult
from neophobe.evaluation.metrics import Ranking
from neophobe.health.monitor import HEALTH
from neophobe.recordings.labels import NORMAL, UNSURE, Label

DetectorKey = tuple[str, str]  # a detector's name and its stream
MIN_ALARM_S = 0.3  # a fault is caught if it is in alarm this long, or for half its length
SETTLING_S = 1.0  # after an interval that is not normal, in which an alarm is not false
TIME_TOLERANCE_S = 1e-6


@dataclass(frozen=True)
class Timeline:
    times: Array  # (n,) non-decreasing
    scores: Array
    alarms: Array

    @classmethod
    def create_empty(cls) -> Timeline:
        return cls(np.empty(0), np.empty(0), np.empty(0, bool))

    @classmethod
    def merge(cls, timelines: Sequence[Timeline]) -> Timeline:
        """Return the maximum score of `timelines` at each time, with an alarm wherever any has one."""
        if not timelines:
            return cls.create_empty()
        times = np.unique(np.concatenate([timeline.times for timeline in timelines]))
        scores, alarms = zip(*(timeline.sample(times) for timeline in timelines), strict=True)
        return cls(times, np.max(scores, axis=0), np.any(alarms, axis=0))

    def sample(self, times: Array) -> tuple[Array, Array]:
        """Return the score and the alarm at `times`. Before the first row they are 0 and False."""
        rows = np.searchsorted(self.times, times + TIME_TOLERANCE_S, side="right")
        first = max(int(rows.min(initial=len(self.times))) - 1, 0)  # so that a short query copies few rows
        window = slice(first, int(rows.max(initial=0)))
        return np.r_[0.0, self.scores[window]][rows - first], np.r_[False, self.alarms[window]][rows - first]

    def slice(self, start: float, end: float) -> TimelineSlice:
        first, stop = np.searchsorted(self.times, [start + TIME_TOLERANCE_S, end - TIME_TOLERANCE_S])
        starts = np.unique(np.r_[start, self.times[first:stop]])
        return TimelineSlice(starts, np.diff(starts, append=end), *self.sample(starts))


@dataclass(frozen=True)
class TimelineSlice:
    """An interval of a timeline, as consecutive steps with a constant score."""

    starts: Array
    durations: Array
    scores: Array
    alarms: Array

    @property
    def alarm_duration(self) -> float:
        return float(self.durations @ self.alarms)

    @property
    def is_caught(self) -> bool:
        min_duration = min(MIN_ALARM_S, self.durations.sum() / 2) - TIME_TOLERANCE_S
        return bool(self.alarms.any()) and self.alarm_duration >= min_duration

    @property
    def delay(self) -> float:
        """The time from the slice's start to its first alarm."""
        return float(self.starts[np.argmax(self.alarms)] - self.starts[0])


class TimelineCollector:
    """A pipeline sink that collects each detector's scores and alarms."""

    def __init__(self) -> None:
        self._chunks: dict[DetectorKey, list[tuple[Array, Array, Array]]] = defaultdict(list)

    def __call__(self, step: StepResult) -> None:
        if step.block.starts_segment:  # no score is held across segments
            for chunks in self._chunks.values():
                chunks.append((np.array([step.block.segment_start]), np.zeros(1), np.zeros(1, bool)))
        for rows in step.rows:
            chunk = rows.scores.times, rows.scores.values, rows.alarms
            self._chunks[rows.detector, rows.stream].append(chunk)

    def get_timelines(self) -> dict[DetectorKey, Timeline]:
        return {
            key: Timeline(*map(np.concatenate, zip(*chunks, strict=True)))
            for key, chunks in self._chunks.items()
        }


class DetectionStatistics:
    """Accumulates a detector's timeline slices by label, over any number of recordings."""

    def __init__(self) -> None:
        self._normal: list[TimelineSlice] = []
        self._settled: list[TimelineSlice] = []  # the normal time in which an alarm is false
        self._faults: dict[str, list[TimelineSlice]] = defaultdict(list)
        self._unmatched_counts: Counter[str] = Counter()  # of faults outside every recording, by label

    def add_unmatched(self, labels: Iterable[Label]) -> None:
        """Count the faults among `labels`, which match no recorded time, as not caught."""
        self._unmatched_counts.update(row.label for row in labels if row.label not in (NORMAL, UNSURE))

    def add(self, timeline: Timeline, labels: Sequence[Label]) -> None:
        """Add a recording. Its `labels` must lie within the checked time."""
        ends = np.sort([-np.inf, *(row.end for row in labels if row.label != NORMAL)])
        for row in labels:
            if row.label == NORMAL:
                self._normal.append(timeline.slice(row.start, row.end))
                previous_end = float(ends[np.searchsorted(ends, row.start + TIME_TOLERANCE_S) - 1])
                if (start := max(row.start, previous_end + SETTLING_S)) < row.end:
                    self._settled.append(timeline.slice(start, row.end))
            elif row.label != UNSURE:
                self._faults[row.label].append(timeline.slice(row.start, row.end))

    @property
    def labels(self) -> list[str]:
        return sorted({*self._faults, *self._unmatched_counts})

    def compute_ranking(self, label: str | None = None) -> Ranking | None:
        """Rank the time of `label`, or of all faults, against the normal time, weighted by duration."""
        faults = self._get_faults(label)
        if not faults or not self._normal:
            return None
        slices = [*self._normal, *faults]
        is_fault = np.repeat(np.arange(len(slices)) >= len(self._normal), [len(s.scores) for s in slices])
        scores, durations = np.concatenate([[s.scores, s.durations] for s in slices], axis=1)
        return Ranking.from_scores(scores, is_fault, durations)

    def compute_metrics(self) -> dict[str, Any]:
        """Return all metrics under their keys in figures.json."""
        duration = sum(float(settled.durations.sum()) for settled in self._settled)
        alarm_count = sum(int((np.diff(s.alarms.astype(int), prepend=0) > 0).sum()) for s in self._settled)
        alarm_duration = sum(settled.alarm_duration for settled in self._settled)
        return {
            **self.compute_detection_metrics(),
            "normal_seconds": duration,
            "false_alarms": alarm_count,
            "false_alarms_per_hour": alarm_count / duration * 3600 if duration else None,
            "normal_share_in_alarm": alarm_duration / duration if duration else None,
            "by_label": {label: self.compute_detection_metrics(label) for label in self.labels},
        }

    def compute_detection_metrics(self, label: str | None = None) -> dict[str, Any]:
        ranking, faults = self.compute_ranking(label), self._get_faults(label)
        best_f1, best_threshold = ranking.best_f1 if ranking else (None, None)
        unmatched_count = self._unmatched_counts.total() if label is None else self._unmatched_counts[label]
        delays = [fault.delay for fault in faults if fault.is_caught]
        return {
            "auroc": ranking.auroc if ranking else None,
            "average_precision": ranking.average_precision if ranking else None,
            "f1": ranking.compute_f1(1.0) if ranking else None,
            "best_f1": best_f1,
            "best_threshold": best_threshold,
            "events": len(faults) + unmatched_count,
            "not_judged": unmatched_count,
            "caught": len(delays),
            "median_delay": statistics.median(delays) if delays else None,
        }

    def _get_faults(self, label: str | None) -> list[TimelineSlice]:
        return [fault for name, faults in self._faults.items() if label in (None, name) for fault in faults]


class EpisodeStatistics:
    """Accumulates each detector's verdicts on whole episodes. One with any labeled fault is faulty."""

    def __init__(self) -> None:
        self._rows: dict[DetectorKey, list[tuple[float, bool, bool]]] = defaultdict(list)

    def add(self, result: Result, timelines: Mapping[DetectorKey, Timeline], labels: Sequence[Label]) -> None:
        for start, end in result.stretches:
            names = {row.label for row in labels if row.start <= end and start < row.end} - {UNSURE}
            for key, timeline in timelines.items() if names else ():
                rows = (timeline.times >= start) & (timeline.times <= end)
                verdict = timeline.scores[rows].max(initial=0), timeline.alarms[rows].any()
                self._rows[key].append((*verdict, names != {NORMAL}))

    def compute_metrics(self) -> list[dict[str, Any]]:
        """Return an entry of "episodes" in figures.json for each detector but health."""
        entries = []
        for (detector, stream), rows in self._rows.items():
            scores, is_rejected, is_faulty = map(np.array, zip(*rows, strict=True))
            ranking = Ranking.from_scores(scores, is_faulty)
            entries.append(
                {
                    "detector": detector,
                    "stream": stream,
                    "auroc": ranking.auroc if ranking else None,
                    "faulty": int(is_faulty.sum()),
                    "faulty_rejected": int((is_faulty & is_rejected).sum()),
                    "good": int((~is_faulty).sum()),
                    "good_rejected": int((~is_faulty & is_rejected).sum()),
                }
            )
        return [entry for entry in entries if entry["detector"] != HEALTH]
