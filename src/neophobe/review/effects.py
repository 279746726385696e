"""Measures how a change of model affects reviewed intervals, by checking them again."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from neophobe.alarms.events import Event
from neophobe.detectors.protocol import Progress, ignore_progress
from neophobe.engine.batch import CheckOptions, check_feed
from neophobe.errors import NeophobeError
from neophobe.health.monitor import HEALTH
from neophobe.persistence.schema import CalibratedDetector, ModelRecord
from neophobe.review.decisions import REAL, Decision
from neophobe.streams.feed import Feed
from neophobe.streams.intervals import clip_intervals, merge_intervals
from neophobe.training.provenance import RecordingFinder

LEAD_S, TRAIL_S = 1.0, 0.2  # checked around an interval, so that its alarm can turn on
MIN_REMAINING_FRACTION = 0.25  # of an alarm's duration; with less, it counts as silenced
SILENCED, RAISED, RENAMED = "silenced", "raised", "renamed"


@dataclass(frozen=True)
class AlarmSummary:
    """A model's alarms within one interval. The fields are keys of figures.json."""

    events: int = 0
    seconds: float = 0.0
    name: str = ""  # the taught name of the highest-scoring event

    @classmethod
    def from_events(cls, events: Sequence[Event], interval: Decision) -> AlarmSummary:
        key = interval.detector, interval.stream
        matching = [
            event
            for event in events
            if interval.compute_overlap(event.start, event.end or event.start) > 1e-5  # times are rounded
            and (not interval.detector or (event.detector, event.stream) == key)
        ]
        if not matching:
            return cls()
        alarms = merge_intervals((event.start, event.end or event.start) for event in matching)
        name = max(matching, key=lambda event: event.score).explanation.facts.get("hazard", "")
        return cls(len(matching), sum(interval.compute_overlap(*alarm) for alarm in alarms), name)


@dataclass(frozen=True)
class AlarmChange:
    decision: Decision
    before: AlarmSummary
    after: AlarmSummary

    @property
    def kind(self) -> str | None:
        before, after = self.before, self.after
        if after.seconds < MIN_REMAINING_FRACTION * before.seconds:
            return SILENCED
        if before.seconds < MIN_REMAINING_FRACTION * after.seconds:
            return RAISED
        return RENAMED if before.name != after.name else None

    @property
    def silences_real(self) -> bool:
        return self.decision.verdict == REAL and self.kind == SILENCED

    @property
    def description(self) -> str:
        name = self.after.name
        if self.kind == SILENCED:
            return "mostly silenced" if self.after.events else "silenced"
        if self.kind == RAISED:
            return f"raised as '{name}'" if name else "raised"
        return f"renamed '{name}'" if name else "no longer named"

    def __str__(self) -> str:
        return f"{self.decision} ({self.decision.label}): {self.description}"


class ImpactEvaluator:
    """Runs models on the intervals of decisions. Only `threads` and `device` are taken from `options`."""

    def __init__(
        self, finder: RecordingFinder, options: CheckOptions, progress: Progress = ignore_progress
    ) -> None:
        self._finder, self._options, self._progress = finder, options, progress
        self.failures: dict[Decision, str] = {}  # error messages

    def measure_alarms(
        self, model: ModelRecord, decisions: Sequence[Decision]
    ) -> dict[Decision, AlarmSummary]:
        """Return the alarms in each decision's interval. An empty `detector` selects all detectors."""
        batches = defaultdict(list)
        for decision in decisions:
            batches[decision.key, json.dumps(decision.options)].append(decision)
        alarms: dict[Decision, AlarmSummary] = {}
        for index, batch in enumerate(batches.values()):
            self._progress("Checking the reviewed events", index / len(batches))
            try:
                events = self._detect_events(model, batch)
            except NeophobeError as error:
                self.failures |= dict.fromkeys(batch, str(error))
            else:
                alarms |= {decision: AlarmSummary.from_events(events, decision) for decision in batch}
        return alarms

    def find_changes(
        self, old: ModelRecord, new: ModelRecord, decisions: Sequence[Decision]
    ) -> list[AlarmChange]:
        """Return the changes that the additional lessons of `new` cause, silenced real events first."""
        affected = [d for d in decisions if find_detector(old, d) is not find_detector(new, d)]
        after = self.measure_alarms(new, affected)
        # A long unnamed alarm can differ from the old model's only if that had a name for it.
        has_names = any(lesson.name for lesson in old.lessons)
        candidates = [d for d, a in after.items() if has_names or a.name or a.seconds < d.duration / 2]
        changes = [
            AlarmChange(d, alarms, after[d]) for d, alarms in self.measure_alarms(old, candidates).items()
        ]
        return sorted((change for change in changes if change.kind), key=lambda c: not c.silences_real)

    def list_warnings(self) -> list[str]:
        return [f"Not tried: {decision} ({decision.label}). {why}" for decision, why in self.failures.items()]

    def _detect_events(self, model: ModelRecord, batch: Sequence[Decision]) -> list[Event]:
        """Check the intervals of `batch`, whose decisions have the same key and options."""
        first, calibrated = batch[0], find_detector(model, batch[0])
        if calibrated is None and first.detector not in ("", HEALTH):
            return []
        if (path := first.find_recording(self._finder)) is None:
            raise NeophobeError("Its recording was moved, changed or deleted. Check it at its current path.")
        options = first.restore_options(self._options)
        feed = options.open_feed(model, path)
        if calibrated is None:
            model = replace(model, detectors=()) if first.detector else model
            return check_feed(model, feed, options.cores).events
        if calibrated.detector.role.scores_episodes:
            feed = feed.widen_to_episodes([(decision.start, decision.end) for decision in batch])
            return check_feed(replace(model, detectors=(calibrated,)), feed, options.cores).events
        if calibrated.detector.role.consumes_frames:
            lead_s = LEAD_S + calibrated.detector.policy.median_window_s
            windows = merge_intervals((d.start - lead_s, d.end + TRAIL_S) for d in batch)
            streams = [
                name for name, learned in feed.resolver.frame_streams.items() if learned == first.stream
            ]
        else:  # signal scores depend on a long history
            windows, streams = [(0.0, max(decision.end for decision in batch) + TRAIL_S)], []
        intervals = [part for window in windows for part in clip_intervals(feed.condition_intervals, *window)]
        feed = Feed(feed.recording, model.schema, options.scope, streams, intervals)
        single = replace(model, detectors=(calibrated,), false_alarms_per_hour=model.budget_per_detector)
        return check_feed(single, feed, options.cores).events


def find_detector(model: ModelRecord, decision: Decision) -> CalibratedDetector | None:
    key = decision.detector, decision.stream
    return next((c for c in model.detectors if (c.detector.name, c.detector.stream) == key), None)
