"""Applies a lesson: passes an interval of a recording to the detectors concerned, and records that."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from neophobe.data import SIGNALS, Array, Focus
from neophobe.detectors.protocol import EPISODE_ROLE, HAZARD_ROLE
from neophobe.engine.batch import CheckOptions, check_feed, check_recording
from neophobe.engine.pipeline import StepResult
from neophobe.errors import NeophobeError
from neophobe.health.monitor import HEALTH
from neophobe.persistence.schema import CalibratedDetector, Lesson, LessonSource, ModelRecord, ModelT
from neophobe.recordings import Reader
from neophobe.recordings.labels import NORMAL, UNSURE
from neophobe.recordings.opening import compute_content_id
from neophobe.streams.feed import Feed
from neophobe.streams.schema import normalize_name
from neophobe.support.compute import Cores
from neophobe.support.formatting import format_detector_title, format_list
from neophobe.training.provenance import serialize_options

MIN_RESPONSE_FRACTION = 0.25  # of a hazard lesson's scores that must exceed the normal 99th percentile
PRINTED_TIME_TOLERANCE_S = 0.01
BOX_FORMAT_MESSAGE = (
    "--box must be LEFT,TOP,RIGHT,BOTTOM, as fractions of the frame from its top left corner, "
    "such as 0.4,0.5,0.6,0.9."
)


@dataclass(frozen=True)
class LessonLabel:
    verdict: str  # "normal", "hazard" or "place"
    name: str = ""  # of the hazard or the place

    @classmethod
    def from_options(cls, normal: bool, hazard: str | None, place: str | None) -> LessonLabel:
        if normal + (hazard is not None) + (place is not None) != 1:
            raise NeophobeError("Give exactly one of --normal, --hazard NAME and --place NAME.")
        if normal:
            return cls("normal")
        verdict, name = ("hazard", hazard) if place is None else ("place", place)
        if not name or name.strip().casefold() in ("", NORMAL, UNSURE):
            raise NeophobeError(
                f"--{verdict} needs a name other than '{NORMAL}' and '{UNSURE}', not '{name}'."
            )
        return cls(verdict, name.strip())


def teach_lessons(
    model: ModelT,
    paths: Sequence[Path | Reader],
    label: LessonLabel,
    options: CheckOptions,
    detector: str | None = None,
    stream: str | None = None,
    *,
    box: Sequence[float] | None = None,
    at: float | None = None,
) -> tuple[ModelT, list[str]]:
    """Return `model` after a lesson from each of `paths`, and a warning for each hazard that raises no alarm.

    `detector` and `stream` filter the detectors. `box` and `at` select one object in view.
    """
    is_partial = options.scope.start or options.scope.end is not None or box is not None or at is not None
    if len(paths) != 1 and (is_partial or not paths):
        raise NeophobeError(f"This lesson needs exactly one recording, and {len(paths)} were given.")
    indices = _select_detectors(model, label, detector, stream)
    episode_indices = [index for index in indices if model.detectors[index] is model.episode_detector]
    if is_partial and detector is None:
        indices = [index for index in indices if index not in episode_indices]
    elif label.verdict == "hazard":  # only an unknown part of a bad episode is anomalous
        indices = episode_indices or indices
    for path in paths:
        model = apply_lesson(model, indices, path, label, options, box, at, responsive_only=True)
    is_verified = label.verdict == "hazard" and not is_partial
    results = (check_recording(model, path, options) for path in paths if is_verified)
    return model, [
        f"{result.name} still raises no alarm: it is too similar to the good recordings."
        for result in results
        if not any(event.role for event in result.events)
    ]


def apply_lesson(
    model: ModelT,
    detector_indices: Sequence[int],
    path: Path | Reader,
    label: LessonLabel,
    options: CheckOptions,
    box: Sequence[float] | None,
    at: float | None,
    responsive_only: bool = False,
) -> ModelT:
    """Teach the given detectors; with `responsive_only`, a hazard goes only to those that respond to it."""
    source = _create_source(path, options)
    feed = options.open_feed(model, path)
    streams, start, end = _measure_extent(feed)
    indices = [index for index in detector_indices if model.detectors[index].detector.stream in streams]
    if not indices or (label.verdict == "place" and not _has_place_detector(model, indices)):
        raise NeophobeError(
            f"{feed.recording.path} has nothing to teach: no learned stream has data in the part selected by "
            "--from, --to and --when."
        )
    focus = None if box is None and at is None else _create_focus(box, at, start, end)
    if focus:
        indices = _select_focus_detector(model, indices, label)
    if responsive_only and label.verdict == "hazard" and len(indices) > 1:
        indices = _select_responsive_detectors(model, indices, feed, options.cores)

    places = [(0.0, math.inf, label.name)] if label.verdict == "place" else []
    hazard = label.name if label.verdict == "hazard" else None
    detectors = list(model.detectors)
    for index in indices:
        detector, lesson_feed = detectors[index].detector, feed
        if detector.role.scores_episodes:
            lesson_feed = feed.widen_to_episodes([feed.scope.interval])
        elif hazard is None and detector.warm_up_s and options.scope.start:
            scope = replace(options.scope, start=max(options.scope.start - detector.warm_up_s, 0.0))
            lesson_feed = Feed(
                feed.recording, model.schema, scope, condition_intervals=feed.condition_intervals
            )
        run = replace(lesson_feed.to_run(feed.recording.name, end, places), focus=focus)
        taught = detector.taught(run, hazard, model.compute_threshold(detectors[index]), options.cores)
        detectors[index] = replace(detectors[index], detector=taught)
    now = datetime.now(timezone.utc).isoformat(timespec="microseconds")
    edges = None if box is None else [float(edge) for edge in box]
    lesson = Lesson(
        feed.recording.name, start, end, label.verdict, label.name, now, indices, source, edges, at
    )
    return replace(model, detectors=tuple(detectors), lessons=(*model.lessons, lesson))


def undo_last_lesson(model: ModelT) -> ModelT:
    if not model.lessons:
        raise NeophobeError("The model has no lesson to undo.")
    detectors = list(model.detectors)
    for index in model.lessons[-1].parts:
        detectors[index] = replace(detectors[index], detector=detectors[index].detector.untaught())
    removed = (*model.removed_lessons, model.lessons[-1].taught_at)
    return replace(model, detectors=tuple(detectors), lessons=model.lessons[:-1], removed_lessons=removed)


def describe_lesson(model: ModelRecord, lesson: Lesson) -> str:
    label = "normal" if lesson.verdict == "normal" else f"the {lesson.verdict} '{lesson.name}'"
    titles = format_list([format_title(model.detectors[index]) for index in lesson.parts])
    focus = "" if lesson.at is None else f", the object at {lesson.at:.2f} s"
    return f"{lesson.recording}, {lesson.start:.2f} to {lesson.end:.2f} s{focus}, as {label}, for {titles}"


def format_title(calibrated: CalibratedDetector) -> str:
    return format_detector_title(calibrated.detector.name, calibrated.detector.stream)


def _create_source(path: Path | Reader, options: CheckOptions) -> LessonSource | None:
    if isinstance(path, Reader) or (content_id := compute_content_id(path)) is None:
        return None
    return LessonSource(
        str(path.absolute()), content_id, json.dumps(serialize_options(options), default=float)
    )


def _has_place_detector(model: ModelRecord, indices: Sequence[int]) -> bool:
    return any(model.detectors[index].detector.role.tells_places for index in indices)


def _select_detectors(
    model: ModelRecord, label: LessonLabel, name: str | None, stream: str | None
) -> list[int]:
    """Return the indices of the detectors that match `name` and `stream`, and accept this kind of lesson."""
    if name == HEALTH:
        raise NeophobeError(
            "Health events cannot be taught. If such a pause is normal, learn again with runs that have it."
        )
    matches = {
        index: detector
        for index, detector in enumerate(entry.detector for entry in model.detectors)
        if name in (None, detector.name)
        and (stream is None or normalize_name(stream) == normalize_name(detector.stream))
    }
    indices = [index for index, detector in matches.items() if label.verdict in detector.takes]
    if not indices:
        if kinds := [detector.kind for detector in matches.values() if not detector.takes]:
            raise NeophobeError(
                f"The method {kinds[0]} takes no lessons. Add the recording to `learn` instead."
            )
        titles = [format_title(entry) for entry in model.detectors]
        teachable = [
            format_title(entry) for entry in model.detectors if label.verdict in entry.detector.takes
        ]
        raise NeophobeError(
            f"This lesson is for none of the model's detectors: {format_list(titles)}. "
            f"--{label.verdict} can teach: {format_list(teachable)}."
        )
    if label.verdict == "place" and not _has_place_detector(model, indices):
        raise NeophobeError("--place needs a model with the default place detector. Learn one with --place.")
    return indices


def _create_focus(box: Sequence[float] | None, at: float | None, start: float, end: float) -> Focus:
    edges = None if box is None else tuple(map(float, box))
    if edges is not None and not (
        len(edges) == 4 and 0 <= edges[0] < edges[2] <= 1 and 0 <= edges[1] < edges[3] <= 1
    ):
        raise NeophobeError(BOX_FORMAT_MESSAGE)
    if at is not None and not start - PRINTED_TIME_TOLERANCE_S <= at <= end + PRINTED_TIME_TOLERANCE_S:
        raise NeophobeError(f"--at ({at:g}) must lie within the lesson, from {start:.2f} to {end:.2f} s.")
    return Focus(edges, at)


def _select_focus_detector(model: ModelRecord, indices: Sequence[int], label: LessonLabel) -> list[int]:
    """Return the index of the one hazard detector, the only role that learns a single object."""
    matches = [index for index in indices if model.detectors[index].detector.role == HAZARD_ROLE]
    if not matches or label.verdict == "place":
        raise NeophobeError(
            "--box and --at are for lessons to a camera's hazard detector, and not for places."
        )
    if len(matches) > 1:
        streams = format_list([model.detectors[index].detector.stream for index in matches])
        raise NeophobeError(f"--box and --at need --stream to select one of {streams}.")
    return matches


def _measure_extent(feed: Feed) -> tuple[set[str], float, float]:
    """Return the detector streams that have data in `feed`, and the data's start and end time."""
    streams: set[str] = set()
    start, end = math.inf, 0.0
    for block in feed.iter_blocks():
        streams.update([frame.stream for frame in block.frames], [SIGNALS] if len(block.times) else [])
        start, end = min(start, block.segment_start), block.until
    return streams and streams | {EPISODE_ROLE.name}, start, end


def _select_responsive_detectors(
    model: ModelRecord, indices: Sequence[int], feed: Feed, cores: Cores
) -> list[int]:
    """Return those of `indices` whose scores on `feed` are raised.

    Otherwise a normal joint motion would become a hazard because a camera saw one at the same time.
    """
    scores: dict[tuple[str, str], list[Array]] = defaultdict(list)

    def collect_scores(step: StepResult) -> None:
        for rows in step.rows:
            scores[rows.detector, rows.stream].append(rows.scores.values)

    def is_responsive(calibrated: CalibratedDetector) -> bool:
        values = np.concatenate(scores[calibrated.detector.name, calibrated.detector.stream] or [np.zeros(1)])
        normal_limit = min(calibrated.calibration.q99 / model.compute_threshold(calibrated), 1.0)
        return bool(np.mean(values > normal_limit) >= MIN_RESPONSE_FRACTION)

    check_feed(model, feed, cores, [collect_scores])
    if responsive := [index for index in indices if is_responsive(model.detectors[index])]:
        return responsive
    titles = format_list([format_title(model.detectors[index]) for index in indices])
    raise NeophobeError(
        f"This interval scores as normal for {titles}. "
        "Select the detector to teach with --detector hazard, --detector signals or --stream CAMERA."
    )
