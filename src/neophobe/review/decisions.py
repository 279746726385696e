"""A decision labels an interval of a recording. The events of any model inherit it by overlap."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from neophobe.engine.batch import CheckOptions
from neophobe.errors import NeophobeError
from neophobe.recordings.reader import ReadOptions
from neophobe.streams.intervals import clip_intervals, merge_intervals
from neophobe.support.formatting import format_detector_title
from neophobe.training.provenance import RecordingFinder, deserialize_options

HARMLESS, REAL, UNDECIDED = "harmless", "real", ""
TOLERANCE_S = 0.5  # between two models' alarms for the same cause
MIN_DURATION_S = 0.001  # assumed for an empty interval


@dataclass(frozen=True)
class LessonRegion:
    """The part of an event that its lesson covers."""

    start: float
    end: float
    box: Sequence[float] | None = None  # as for `teach --box`
    at: float | None = None  # the time at which the object is in `box`

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end < math.inf:
            raise NeophobeError(f"A lesson needs 0 <= start < end, got {self.start:g} to {self.end:g} s.")
        if self.at is not None and not self.start <= self.at <= self.end:
            raise NeophobeError(
                f"The box at {self.at:.2f} s is outside the lesson's interval, {self.start:.2f} to "
                f"{self.end:.2f} s. Draw it on a frame within the interval."
            )


@dataclass(frozen=True, eq=False)
class Decision:
    """An entry of `decisions.json`, whose keys are the fields. 0.1.0 wrote those up to `lesson`."""

    recording: str  # its name
    start: float
    end: float
    detector: str
    stream: str
    verdict: str  # HARMLESS, REAL, or UNDECIDED for a cleared decision
    name: str = ""  # of a real event
    lesson: str | None = None  # `Lesson.taught_at` of its lesson, even if that was removed
    content: str | None = None  # from `compute_content_id`
    path: str | None = None  # of the recording, when it was checked
    options: Mapping[str, Any] = field(default_factory=dict)  # of that check
    decided_at: str = ""  # UTC
    alone: bool = True  # made for a single event, not for a group
    aim: LessonRegion | None = None  # None means `ReviewEvent.default_region`

    def __str__(self) -> str:
        text = f"{self.recording}, {self.start:.2f} to {self.end:.2f} s"
        return f"{text}, {format_detector_title(self.detector, self.stream)}" if self.detector else text

    @property
    def label(self) -> str:
        return f"{self.verdict}: {self.name}" if self.name else self.verdict or "undecided"

    @cached_property
    def source(self) -> tuple[Any, ...]:
        """The recording's identity. It includes --fps and --rate, which change the time axis."""
        reading = self.options.get("reading", {})
        rates = float(ReadOptions(fps=reading.get("fps")).frame_rate), reading.get("rate")
        return self.content or self.path or self.recording, *rates

    def restore_options(self, options: CheckOptions) -> CheckOptions:
        """Return `options` with the scope and the reading options of this decision's check."""
        stored = deserialize_options(self.options) if self.options else CheckOptions()
        return replace(options, scope=stored.scope, reading=stored.reading)

    def find_recording(self, finder: RecordingFinder) -> Path | None:
        """Return the recording's current path, or None if it is lost or has no content ID."""
        reading = self.restore_options(CheckOptions()).reading
        return finder.find_by_content(self.content, self.path or "", reading) if self.content else None

    @property
    def key(self) -> tuple[Any, ...]:
        return *self.source, self.detector, self.stream

    @property
    def duration(self) -> float:
        return max(self.end - self.start, MIN_DURATION_S)

    def compute_overlap(self, start: float, end: float) -> float:
        """Return the overlap with [start, end] in seconds, which is not positive if they are disjoint."""
        return min(self.start + self.duration, max(end, start + MIN_DURATION_S)) - max(self.start, start)

    def is_same_interval(self, other: Decision) -> bool:
        """Return whether the intervals overlap by at least half of the shorter one."""
        if self.start > other.end or other.start > self.end:
            return False
        return self.compute_overlap(other.start, other.end) >= min(self.duration, other.duration) / 2


class DecisionIndex:
    """The effective decisions: each replaces earlier ones with the same key and interval."""

    def __init__(self, decisions: Iterable[Decision]) -> None:
        self._by_key: dict[tuple[Any, ...], list[Decision]] = defaultdict(list)
        self.last_decided_at = ""
        for new in sorted(decisions, key=lambda decision: decision.decided_at):
            effective, self.last_decided_at = self._by_key[new.key], new.decided_at
            for old in self.find_overlapping(new):
                effective.remove(old)
                effective += _trim_decision(old, new)
            effective += [new] if new.verdict else []

    def list_decisions(self) -> list[Decision]:
        return [d for group in self._by_key.values() for d in sorted(group, key=lambda d: d.start)]

    def find_overlapping(self, interval: Decision) -> list[Decision]:
        return [d for d in self._by_key.get(interval.key, ()) if d.is_same_interval(interval)]

    def find_for_event(self, event: Decision, peak: float) -> Decision | None:
        """Return the inherited decision: any real one, or harmless ones that cover the peak and half."""
        overlapping = self.find_overlapping(event)
        if real := [decision for decision in overlapping if decision.verdict == REAL]:
            return max(real, key=lambda decision: decision.decided_at)
        peak = max(peak, event.start)  # an impact can precede its alarm
        harmless = merge_intervals((d.start - TOLERANCE_S, d.end + TOLERANCE_S) for d in overlapping)
        covered = clip_intervals(harmless, event.start, event.start + event.duration)
        is_half_covered = sum(end - start for start, end in covered) >= event.duration / 2
        if is_half_covered and any(start <= peak <= end for start, end in harmless):
            return max(overlapping, key=lambda decision: decision.decided_at)
        return None


def _trim_decision(old: Decision, new: Decision) -> list[Decision]:
    """Return the parts of `old` outside `new` that are longer than both `new` and `TOLERANCE_S`."""
    parts = (replace(old, end=new.start, aim=None), replace(old, start=new.end, aim=None))
    return [part for part in parts if part.end - part.start > max(new.duration, TOLERANCE_S)]
