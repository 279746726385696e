"""Events: intervals of alarm, each explained at its most anomalous row, and their acknowledgement."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from neophobe.data import Array
from neophobe.detectors.protocol import Explanation, Role, Scores
from neophobe.streams.poses import StampedPose

Locator = Callable[[float], StampedPose]  # returns the wall clock and the robot's pose at a time
ESCALATION_FACTOR = 1.5  # an acknowledged event alarms again above this multiple of its acknowledged score


@dataclass(frozen=True)
class Event:
    detector: str
    stream: str
    start: float
    end: float | None  # None while the event is open
    peak: float  # time of the explained row, which may precede `start` by up to the rise time
    score: float  # the maximum
    item: str  # the image's file name at the peak, or ""
    explanation: Explanation = field(repr=False, compare=False)
    whereabouts: StampedPose = field(default_factory=StampedPose, repr=False)  # at `start`
    role: Role | None = field(default=None, repr=False)  # the detector's; None for health

    @property
    def state(self) -> str:
        return "start" if self.end is None else "end"

    def __str__(self) -> str:
        times = f"from {self.start:.2f} s" if self.end is None else f"{self.start:.2f} to {self.end:.2f} s"
        return f"{self.detector} on {self.stream}, {times}, score {self.score:.2f}: {self.explanation.text}"

    def to_json(self) -> dict[str, Any]:
        return {
            "detector": self.detector,
            "stream": self.stream,
            "start": round(self.start, 6),
            "end": None if self.end is None else round(self.end, 6),
            "peak": round(self.peak, 6),
            "score": round(self.score, 4),
            "explanation": self.explanation.text,
            "facts": dict(self.explanation.facts),
            "item": self.item,
            "clock": self.whereabouts.clock,
            "utc": self.whereabouts.utc,
            "pose": dict(self.whereabouts.pose),
        }


class EventTracker:
    """Converts one detector's alarm states on one stream to events.

    A short impact can end before the debounced alarm rises. The peak search therefore includes the onset:
    the consecutive rows above the threshold that precede the alarm.
    """

    def __init__(self, detector: str, stream: str, locate: Locator, role: Role | None = None) -> None:
        self._detector, self._stream, self._locate, self._role = detector, stream, locate, role
        self.open_event: Event | None = None  # as reported at its start
        self._peak: tuple[Scores, int] | None = None  # row of the open event or the onset; explained lazily
        self._max_score = self._max_salience = 0.0

    def feed(self, scores: Scores, alarms: Array) -> list[Event]:
        """Return the events that start or end in these rows. `alarms` is (n,) bool."""
        if self.open_event is None and not alarms.any():
            self._track_onset(scores, 0, len(alarms))
            return []
        events = []
        switches = np.flatnonzero(alarms[1:] != alarms[:-1]) + 1
        for first, stop in pairwise([0, *switches.tolist(), len(alarms)]):
            time = float(scores.times[first])
            if not alarms[first]:
                events += self.close(time)
                self._track_onset(scores, first, stop)
                continue
            if self.open_event is None:
                self._update_peak(scores, first, first + 1)
                self.open_event = self._create_event(time, self._locate(time))
                events.append(self.open_event)
            self._update_peak(scores, first, stop)
        return events

    def close(self, time: float) -> list[Event]:
        """End the open event, if any, at `time`, and return it with its final peak."""
        if self.open_event is None:
            return []
        event = self._create_event(self.open_event.start, self.open_event.whereabouts)
        self.open_event = self._peak = None
        return [replace(event, end=max(time, event.start))]

    def _track_onset(self, scores: Scores, first: int, stop: int) -> None:
        """Restart the peak search after the last of rows `first:stop` that is below the threshold."""
        if len(below := np.flatnonzero(scores.values[first:stop] < 1)):
            self._peak, first = None, first + int(below[-1]) + 1
        if first < stop:
            self._update_peak(scores, first, stop)

    def _update_peak(self, scores: Scores, first: int, stop: int) -> None:
        score = float(scores.values[first:stop].max())
        self._max_score = score if self._peak is None else max(score, self._max_score)
        salience = scores.saliences
        row = first + int(np.argmax(salience[first:stop]))
        if self._peak is None or salience[row] > self._max_salience:
            self._peak, self._max_salience = (scores, row), float(salience[row])

    def _create_event(self, start: float, pose: StampedPose) -> Event:
        assert self._peak is not None
        scores, row = self._peak
        return Event(
            self._detector,
            self._stream,
            start,
            end=None,
            peak=float(scores.times[row]),
            score=self._max_score,
            item=scores.frames[row].item if scores.frames else "",
            explanation=scores.explain(row),
            whereabouts=pose,
            role=self._role,
        )


class Acknowledgements:
    """Silences acknowledged events until their score escalates. Keys are (detector, stream)."""

    def __init__(self) -> None:
        self._max_scores: dict[tuple[str, str], float] = {}  # of the open events
        self._silenced: dict[tuple[str, str], tuple[Event, float]] = {}  # with the escalation score

    def update(self, key: tuple[str, str], scores: Scores, alarms: Array) -> None:
        previous_max = self._max_scores.pop(key, 1.0)
        if alarms[-1]:
            self._max_scores[key] = max(previous_max, float(scores.values.max()))

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.role:  # health events have no role, and cannot be acknowledged
                key = event.detector, event.stream
                self._silenced[key] = event, ESCALATION_FACTOR * self._max_scores.get(key, event.score)

    def is_silenced(self, event: Event) -> bool:
        key = event.detector, event.stream
        acknowledged, escalation_score = self._silenced.get(key, (None, 0.0))
        return acknowledged is event and self._max_scores.get(key, 0.0) <= escalation_score
