"""Converts decisions to lessons, and previews them on a copy of the model."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from neophobe.detectors.protocol import Progress
from neophobe.engine.batch import CheckOptions
from neophobe.errors import NeophobeError
from neophobe.model import Model
from neophobe.persistence.schema import Lesson, ModelRecord
from neophobe.review.decisions import HARMLESS, Decision
from neophobe.review.effects import AlarmChange, ImpactEvaluator, find_detector
from neophobe.review.events import ReviewEvent
from neophobe.training.provenance import RecordingFinder, deserialize_options
from neophobe.training.teaching import LessonLabel, teach_lessons

HARMLESS_LEAD_S = 0.3  # an alarm lags its cause, and a harmless lesson must cover the whole cause
TIME_RESOLUTION_S = 1e-6  # of events.json


def _to_label(decision: Decision) -> LessonLabel:
    return LessonLabel("normal") if decision.verdict == HARMLESS else LessonLabel("hazard", decision.name)


def is_teachable(decision: Decision, model: ModelRecord) -> bool:
    """Return whether `decision` yields a lesson. An unnamed real event is already detected, and does not."""
    calibrated = find_detector(model, decision)
    has_lesson = decision.verdict == HARMLESS or bool(decision.name)
    return has_lesson and calibrated is not None and _to_label(decision).verdict in calibrated.detector.takes


def find_lesson(
    event: ReviewEvent, decision: Decision, model: ModelRecord, claimed_ids: Collection[str | None]
) -> Lesson | None:
    """Return the lesson of `decision`, or an equivalent one from `teach` that is not in `claimed_ids`."""

    def is_equivalent(lesson: Lesson) -> bool:
        min_overlap = 0 if decision.aim else decision.duration / 2
        return (
            lesson.source is not None
            and lesson.source.content == decision.content
            and lesson.taught_at not in claimed_ids
            and not (decision.verdict == HARMLESS and event.is_newer_than(lesson.taught_at))
            and LessonLabel(lesson.verdict, lesson.name) == _to_label(decision)
            and any(model.detectors[index] is find_detector(model, decision) for index in lesson.parts)
            and decision.compute_overlap(lesson.start, lesson.end) >= min_overlap
        )

    matches = (item for item in model.lessons if item.taught_at == decision.lesson or is_equivalent(item))
    return next(matches, None)


@dataclass
class Proposal:
    """Unsaved lessons and their effects."""

    model: Model  # with the lessons
    version: object  # of the files that it was computed from
    lessons: dict[ReviewEvent, Lesson] = field(default_factory=dict)
    changes: Sequence[AlarmChange] = ()
    harmful: set[ReviewEvent] = field(default_factory=set)  # whose lessons silence a real event
    warnings: list[str] = field(default_factory=list)
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def needs_confirmation(self) -> bool:
        return any(change.silences_real for change in self.changes)


def create_proposal(
    model: Model,
    version: object,
    pending: Mapping[ReviewEvent, Decision],
    intervals: Sequence[Decision],
    finder: RecordingFinder,
    progress: Progress,
) -> Proposal:
    """Teach the `pending` decisions to a copy of `model`, and measure the effect on `intervals`."""
    proposal, snapshots = Proposal(model, version), {}
    for index, (event, decision) in enumerate(pending.items()):
        progress("Preparing the lessons", index / len(pending))
        try:
            proposal.model = _teach_decision(proposal.model, event, decision, finder)
        except NeophobeError as error:
            proposal.warnings.append(f"Cannot teach {event.interval}. {error}")
        else:
            proposal.lessons[event] = proposal.model.lessons[-1]
            if decision.verdict == HARMLESS:
                snapshots[event] = proposal.model
    evaluator = ImpactEvaluator(finder, CheckOptions(), progress)
    proposal.changes = evaluator.find_changes(model, proposal.model, intervals)
    proposal.harmful = _find_harmful_lessons(proposal.changes, snapshots, evaluator)
    proposal.warnings += evaluator.list_warnings()
    return proposal


def _find_harmful_lessons(
    changes: Sequence[AlarmChange], snapshots: Mapping[ReviewEvent, Model], evaluator: ImpactEvaluator
) -> set[ReviewEvent]:
    """Return, for each silenced real event, the key of the first of `snapshots` that silences it."""
    unattributed = {change.decision: change.before for change in changes if change.silences_real}
    harmful, events = set(), list(snapshots)
    for event in events[:-1]:
        for decision, alarms in evaluator.measure_alarms(snapshots[event], list(unattributed)).items():
            if AlarmChange(decision, unattributed[decision], alarms).silences_real:
                harmful.add(event)
                del unattributed[decision]
    return harmful | set(events[-1:] if unattributed else ())


def _teach_decision(model: Model, event: ReviewEvent, decision: Decision, finder: RecordingFinder) -> Model:
    summary = event.result.summary
    options = deserialize_options(summary.options)
    if (path := event.interval.find_recording(finder)) is None:
        raise NeophobeError(
            f"{summary.path} has moved or changed since it was checked. Check it again to teach from it."
        )
    region, calibrated = decision.aim or event.default_region, find_detector(model, decision)
    adds_lead = calibrated is not None and calibrated.detector.warm_up_s > 0
    is_trimmed = region.start != event.default_region.start
    needs_lead = decision.verdict == HARMLESS and not adds_lead and not is_trimmed
    start = max(region.start - (HARMLESS_LEAD_S if needs_lead else TIME_RESOLUTION_S), 0.0)
    options = replace(options, scope=replace(options.scope, start=start, end=region.end))
    target = decision.detector, decision.stream
    label = _to_label(decision)
    return teach_lessons(model, [path], label, options, *target, box=region.box, at=region.at)[0]
