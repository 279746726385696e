"""Replays lessons from their recordings: on a relearned model, or after an earlier lesson is removed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from neophobe.detectors.protocol import Detector, Progress, ignore_progress
from neophobe.engine.batch import CheckOptions
from neophobe.errors import NeophobeError
from neophobe.persistence.schema import Lesson, ModelRecord, ModelT
from neophobe.streams.feed import Scope
from neophobe.streams.schema import normalize_name
from neophobe.support.formatting import format_count
from neophobe.training import teaching
from neophobe.training.provenance import RecordingFinder, deserialize_options

RECORDING_NOT_FOUND = "Its recording was not found."


@dataclass(frozen=True)
class LessonReplay:
    """A lesson of `source_model`, with the recording and options needed to apply it again."""

    source_model: ModelRecord
    lesson: Lesson
    path: Path | None  # None if the recording was not found
    options: CheckOptions

    @classmethod
    def from_lesson(
        cls,
        source_model: ModelRecord,
        lesson: Lesson,
        content_finder: RecordingFinder,
        name_finder: RecordingFinder,
        options: CheckOptions,
    ) -> LessonReplay:
        """Locate the recording. One without a `source` is found by name, and read with `options`."""
        if source := lesson.source:
            stored = deserialize_options(json.loads(source.options))
            options = replace(options, scope=stored.scope, reading=stored.reading)
            path = content_finder.find_by_content(source.content, source.path, options.reading)
        else:
            end = max(lesson.end, lesson.start + teaching.PRINTED_TIME_TOLERANCE_S)
            options = replace(options, scope=Scope(lesson.start, end, None, options.scope.remap))
            path = name_finder.find_by_name(lesson.recording, options.reading)
        return cls(source_model, lesson, path, options)

    def __str__(self) -> str:
        return teaching.describe_lesson(self.source_model, self.lesson)

    def apply(self, model: ModelT) -> ModelT:
        """Return `model` with the lesson applied to the detectors that correspond to the original ones."""
        if self.path is None:
            raise NeophobeError(RECORDING_NOT_FOUND)
        lesson = self.lesson
        keys = [_get_detector_key(self.source_model.detectors[index].detector) for index in lesson.parts]
        indices = [
            index
            for index, entry in enumerate(model.detectors)
            if lesson.verdict in entry.detector.takes and _get_detector_key(entry.detector) in keys
        ]
        if len(indices) < len(keys):
            raise NeophobeError("The new model lacks a detector that this lesson was for.")
        label = teaching.LessonLabel(lesson.verdict, lesson.name)
        taught = teaching.apply_lesson(model, indices, self.path, label, self.options, lesson.box, lesson.at)
        replayed = replace(taught.lessons[-1], taught_at=lesson.taught_at)  # decisions refer to it by that
        return replace(taught, lessons=(*model.lessons, replayed))


def _get_detector_key(detector: Detector) -> tuple[str, str]:
    return detector.name, normalize_name(detector.stream)


def prepare_replays(
    source_models: Sequence[ModelRecord],
    content_finder: RecordingFinder,
    name_finder: RecordingFinder,
    options: CheckOptions,
) -> list[LessonReplay]:
    """Return each distinct lesson of `source_models` once, unless one of them has removed it."""
    removed = {key for model in source_models for key in model.removed_lessons}
    lessons = {lesson.taught_at: (model, lesson) for model in source_models for lesson in model.lessons}
    return [
        LessonReplay.from_lesson(*pair, content_finder, name_finder, options)
        for key, pair in lessons.items()
        if key not in removed
    ]


def replay_lessons(
    model: ModelT, replays: Sequence[LessonReplay], progress: Progress = ignore_progress
) -> tuple[ModelT, list[str]]:
    """Return `model` with the lessons applied, and a message for each that failed."""
    failures = []
    for index, replay in enumerate(replays):
        progress("Replaying the lessons", index / len(replays))
        try:
            model = replay.apply(model)
        except NeophobeError as error:
            failures.append(f"{replay}. {error}")
    return model, failures


def inherit_removals(model: ModelT, source_models: Sequence[ModelRecord]) -> ModelT:
    """Return `model` with the removal records of `source_models`, so that they outlast relearning."""
    inherited = [key for other in source_models for key in other.removed_lessons]
    removed = dict.fromkeys([*model.removed_lessons, *inherited])
    return replace(model, removed_lessons=tuple(removed))


def remove_lesson(
    model: ModelT, taught_at: str, finder: RecordingFinder, name_finder: RecordingFinder | None = None
) -> ModelT:
    """Return `model` without one lesson.

    A later lesson to the same detector depends on it, so it is undone and replayed from its recording.
    """
    dependents: list[Lesson] = []  # the lesson itself, and those that depend on it
    for lesson in model.lessons:
        if lesson.taught_at == taught_at or any(set(lesson.parts) & set(other.parts) for other in dependents):
            dependents.append(lesson)
    if not dependents:
        raise NeophobeError("The model no longer has that lesson.")
    result = replace(model, lessons=tuple(dependents))
    replays = prepare_replays([result], finder, name_finder or RecordingFinder(), CheckOptions())[1:]
    while result.lessons:
        result = teaching.undo_last_lesson(result)
    result, failures = replay_lessons(result, replays)
    if failures:
        raise NeophobeError(
            f"A later lesson would be lost: {failures[0]} "
            "Remove that one first, or give its recording's directory to `teach --remove` with --lessons-in."
        )
    remaining = tuple(lesson for lesson in model.lessons if lesson.taught_at != taught_at)
    return replace(result, lessons=remaining, removed_lessons=(*model.removed_lessons, taught_at))


def get_lesson(model: ModelRecord, number: int) -> Lesson:
    """Return the lesson that `teach --list` shows as `number`, counting from 1."""
    if not 1 <= number <= len(model.lessons):
        raise NeophobeError(
            f"There is no lesson {number}: the model has {format_count(len(model.lessons), 'lesson')}."
        )
    return model.lessons[number - 1]
