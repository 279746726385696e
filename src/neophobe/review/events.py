"""Loads the events of an output directory, and clusters them by similarity."""

from __future__ import annotations

import csv
import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from neophobe.data import Array
from neophobe.detectors.protocol import Role
from neophobe.detectors.vision.heatmap import describe_box_position
from neophobe.errors import NeophobeError
from neophobe.persistence.model_file import get_file_version
from neophobe.recordings.opening import compute_content_id
from neophobe.results.directory import EVENTS_FILE, SUMMARY_FILE, read_summary
from neophobe.results.evidence import EVIDENCE_FILE, get_member_name
from neophobe.results.summary import StoredEvent, Summary, compute_recording_digest
from neophobe.review.decisions import UNDECIDED, Decision, LessonRegion
from neophobe.streams.intervals import Interval

MIN_LESSON_S = 0.01


@dataclass(frozen=True, eq=False)
class RecordingResult:
    directory: Path
    summary: Summary
    content_id: str | None  # None for a result of 0.1.0 whose recording has moved or changed
    mtime: float  # Unix time

    @property
    def interval(self) -> Decision:
        """The whole recording, as an empty decision."""
        summary = self.summary
        empty = Decision(summary.recording, 0.0, summary.duration, "", "", UNDECIDED)
        return replace(empty, content=self.content_id, path=summary.path, options=summary.options)

    def has_changed_recording(self) -> bool:
        path = Path(self.summary.path)
        is_modified = compute_recording_digest(path) not in (None, self.summary.stamp.recording)
        return is_modified and compute_content_id(path) != self.content_id

    @contextmanager
    def open_evidence(self) -> Iterator[ZipFile | None]:
        """Yield the evidence archive, or None if the check wrote none."""
        path = self.directory / EVIDENCE_FILE
        if path.is_symlink() or not path.is_file():
            yield None
            return
        try:
            with ZipFile(path) as archive:
                yield archive
        except (BadZipFile, KeyError) as error:
            raise NeophobeError(f"{path} is damaged. Delete it and run `check` again.") from error


@dataclass(frozen=True, eq=False)
class ReviewEvent:
    """An event, with the result that contains it."""

    result: RecordingResult
    index: int
    role: Role | None = None  # None for health, and for a detector that the model lacks
    signature: Array | None = None

    @property
    def stored(self) -> StoredEvent:
        return self.result.summary.events[self.index]

    @cached_property
    def interval(self) -> Decision:
        """The event's interval, as an empty decision."""
        fields = {name: getattr(self.stored, name) for name in ("start", "end", "detector", "stream")}
        return replace(self.result.interval, **fields)

    @cached_property
    def key(self) -> str:
        """An ID that is the same for an identical event of another check."""
        identity = [*self.interval.key, self.stored.start, self.stored.end]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:20]

    @property
    def affected_interval(self) -> Interval:
        """The data that the event is about: its own interval or, for an episode's verdict, the episode."""
        start, end = self.stored.start, self.stored.end
        episodes = self.result.summary.stretches if self.role and self.role.scores_episodes else ()
        rounded = ((round(episode.start, 6), round(episode.end, 6)) for episode in episodes)
        return next(((first, last) for first, last in rounded if first <= start <= last), (start, end))

    @property
    def accepts_box(self) -> bool:
        return self.role is not None and self.role.consumes_frames and not self.role.tells_places

    @property
    def default_region(self) -> LessonRegion:
        """The event's interval and its bounding box, unless that box spans the view."""
        event = self.stored
        box = event.facts.get("box") if self.accepts_box else None
        end = max(event.end, event.start + MIN_LESSON_S)
        if not box or describe_box_position(box) == describe_box_position([0, 0, 1, 1]):
            return LessonRegion(event.start, end)
        return LessonRegion(
            min(event.start, event.peak), max(end, event.peak + MIN_LESSON_S), box, event.peak
        )

    def is_newer_than(self, taught_at: str) -> bool:
        return datetime.fromisoformat(taught_at).timestamp() < self.result.mtime


class ResultIndex:
    """The current results in `directory`: the output directory of `check`, or one result directory in it."""

    def __init__(self, directory: Path, roles: Mapping[str, Role]) -> None:
        self._directory, self._roles = directory, roles
        self._is_single_result = read_summary(directory) is not None
        self._cache: dict[Path, tuple[object, RecordingResult, list[ReviewEvent]]] = {}
        self.version = ""  # changes with any result
        self.refresh()
        if not self._get_file_versions():
            raise NeophobeError(
                f"{directory} contains no results. Give the -o directory of `neophobe check`."
            )

    def refresh(self) -> None:
        versions = self._get_file_versions()
        state = ascii((versions, get_file_version(self._directory / SUMMARY_FILE)))
        version = hashlib.sha256(state.encode()).hexdigest()[:16]
        if version == self.version:
            return
        cache = {}
        for directory, file_version in sorted(versions.items(), key=lambda item: item[1][1]):
            if directory in self._cache and self._cache[directory][0] == file_version:
                cache[directory] = self._cache[directory]
            elif summary := read_summary(directory):
                content_id = summary.stamp.get_content_id(Path(summary.path))
                result = RecordingResult(directory, summary, content_id, file_version[1] / 1e9)
                try:
                    cache[directory] = file_version, result, self._load_events(result)
                except NeophobeError:
                    if get_file_version(directory / EVENTS_FILE) == file_version:  # else it is being replaced
                        raise
        # A recording that was checked under two names keeps its newer result.
        by_source = {result.interval.source: (result, events) for _, result, events in cache.values()}
        newest = sorted(by_source.values(), key=lambda pair: pair[0].directory)
        self.recordings = [result for result, _ in newest]
        self.events = {event.key: event for _, events in newest for event in events}
        self.groups = group_events(list(self.events.values()))
        self.incomplete_names = self._list_incomplete(set(versions) - set(cache))
        self._cache, self.version = cache, version

    def _get_file_versions(self) -> dict[Path, tuple[int, int, int]]:
        """Return the version of each result directory's `events.json`."""
        files = sorted(
            self._directory.glob(EVENTS_FILE if self._is_single_result else f"[!.]*/{EVENTS_FILE}")
        )
        return {file.parent: version for file in files if (version := get_file_version(file))}

    def _load_events(self, result: RecordingResult) -> list[ReviewEvent]:
        if not (result.directory / EVENTS_FILE).resolve().is_relative_to(self._directory.resolve()):
            return []  # a symbolic link to outside the directory
        events = []
        with result.open_evidence() as archive:
            for index, stored in enumerate(result.summary.events):
                values = json.loads(archive.read(get_member_name(stored, "signature"))) if archive else None
                signature = np.array(values, np.float32) if values else None
                events.append(ReviewEvent(result, index, self._roles.get(stored.detector), signature))
        return events

    def _list_incomplete(self, unreadable: Collection[Path]) -> list[str]:
        """Return the names of the recordings whose data is not fully covered by a result."""
        names = [
            result.directory.name
            for result in self.recordings
            if result.summary.unexcused_gaps or result.has_changed_recording()
        ]
        names += [directory.name for directory in sorted(unreadable)]
        try:  # only the overview lists recordings that have no result
            with (self._directory / SUMMARY_FILE).open(encoding="utf-8", errors="replace") as file:
                names += [row["recording"] for row in csv.DictReader(file) if not row["seconds"]]
        except (OSError, KeyError, csv.Error):
            if len(self.recordings) != 1:
                names.append("the remaining recordings of an unfinished check")
        return list(dict.fromkeys(names))


def group_events(events: Sequence[ReviewEvent]) -> list[list[ReviewEvent]]:
    """Return groups by descending score. Members have the same detector, stream and hazard name."""
    partitions: dict[tuple[Any, ...], list[ReviewEvent]] = defaultdict(list)
    for event in sorted(events, key=lambda event: -event.stored.score):
        stored, shape = event.stored, None if event.signature is None else event.signature.shape
        key = stored.detector, stored.stream, stored.facts.get("hazard"), stored.facts.get("symptom"), shape
        partitions[key].append(event)
    groups = []
    for (*_, symptom, shape), members in partitions.items():
        if symptom:
            groups.append(members)
        elif shape is None or (role := members[0].role) is None:
            groups += [[event] for event in members]
        else:
            labels = _cluster_signatures(np.array([event.signature for event in members]), role.alike)
            groups += [[members[i] for i in np.flatnonzero(labels == label)] for label in np.unique(labels)]
    return sorted(groups, key=lambda group: -group[0].stored.score)


def _cluster_signatures(signatures: Array, min_similarity: float) -> Array:
    """Return (n,) labels for (n, d) unit vectors, by greedy complete-linkage clustering."""
    labels = np.zeros(len(signatures), int)
    for row in range(1, len(signatures)):
        linkage = np.ones(labels[:row].max() + 1)
        np.minimum.at(linkage, labels[:row], signatures[:row] @ signatures[row])
        labels[row] = linkage.argmax() if linkage.max() >= min_similarity else len(linkage)
    return labels
