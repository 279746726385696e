"""The content of `events.json`, whose keys are the dataclass fields, and the digests that validate it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from neophobe.alarms.events import Event
from neophobe.engine.batch import CheckOptions, Result
from neophobe.errors import NeophobeError
from neophobe.health.coverage import CAUSES, EVENTS, NORMAL, SENSOR_CAUSES, CoverageGap, compute_gap_duration
from neophobe.model import Model
from neophobe.persistence.serialization import Deserializer
from neophobe.recordings import files_of
from neophobe.recordings.opening import compute_content_id
from neophobe.recordings.remote import get_remote_version, is_remote
from neophobe.results.levels import Levels
from neophobe.support.formatting import format_list
from neophobe.training.provenance import serialize_options

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Stamp:
    """The inputs and outputs of a result. It is reused only while all of them are unchanged."""

    setup: str  # from `compute_setup_digest`
    recording: str | None  # from `compute_recording_digest`
    extras: Sequence[str]
    files: Mapping[str, int]  # sizes by name
    content: str | None  # from `compute_content_id`; None in results of 0.1.0
    model: str | None  # from `compute_model_digest`; None in results of earlier releases

    def get_content_id(self, path: Path) -> str | None:
        """Return the stored content ID or, without one, that of `path` if it is unchanged."""
        if self.content or compute_recording_digest(path) != self.recording:
            return self.content
        return compute_content_id(path)


@dataclass(frozen=True)
class StoredEvent:
    detector: str
    stream: str
    start: float
    end: float
    peak: float
    score: float
    explanation: str
    facts: Mapping[str, Any]
    item: str
    clock: float | None
    utc: str | None
    pose: Mapping[str, float]
    under: int | None  # the index of the unknown-place event that contains it

    @classmethod
    def from_event(cls, event: Event, parent_index: int | None = None) -> StoredEvent:
        fields = json.loads(json.dumps(event.to_json()), parse_constant=lambda name: None)  # JSON has no NaN
        return cls(**fields, under=parent_index)


@dataclass(frozen=True)
class SegmentVerdict:
    start: float
    end: float
    normal: bool
    verdict: str


@dataclass(frozen=True)
class Summary:
    recording: str
    path: str
    normal: bool
    verdict: str
    duration: float
    clock: float | None
    frames: int
    samples: int
    places: Mapping[str, float]
    warnings: Sequence[str]
    stretches: Sequence[SegmentVerdict]
    events: Sequence[StoredEvent]
    not_judged: Sequence[CoverageGap]
    levels: Levels
    options: Mapping[str, Any]  # from `serialize_options`
    stamp: Stamp
    fingerprint: str | None  # `Result.fingerprint`; None in results of 0.1.0

    @classmethod
    def from_result(cls, result: Result, levels: Levels, options: Mapping[str, Any], stamp: Stamp) -> Summary:
        verdicts = [(segment, result.compute_verdict_in(segment)) for segment in result.stretches]
        return cls(
            result.name,
            str(result.path.resolve()),
            result.normal,
            result.verdict,
            round(result.duration, 6),
            result.origin,
            result.frame_count,
            result.sample_count,
            {name: round(fraction, 4) for name, fraction in result.places.items()},
            result.warnings,
            [SegmentVerdict(*segment, verdict == NORMAL, verdict) for segment, verdict in verdicts],
            [StoredEvent.from_event(event, result.find_place_event(event)) for event in result.events],
            result.not_judged,
            levels,
            options,
            stamp,
            result.fingerprint,
        )

    @classmethod
    def from_json(cls, text: bytes) -> Summary:
        """Parse `text`, with defaults for the keys that earlier releases did not write."""
        stored = json.loads(text)
        for entry in (stored, *stored["stretches"]):
            entry.setdefault("verdict", NORMAL if entry["normal"] else EVENTS)
        stored["stamp"] = {"content": None, "model": None, **stored["stamp"]}
        return Deserializer()(cls, {"not_judged": [], "fingerprint": None, **stored})

    @property
    def unexcused_gaps(self) -> list[CoverageGap]:
        """The intervals that should have been scored, but were not."""
        return [gap for gap in self.not_judged if not gap.excused]

    @property
    def unexcused_gap_seconds(self) -> float:
        return compute_gap_duration(self.unexcused_gaps)

    def describe_excused_gaps(self) -> list[str]:
        """Return one line for each reason why data was deliberately not scored. Every sensor is named."""
        subjects: dict[str, dict[str, None]] = {}
        for gap in (gap for gap in self.not_judged if gap.excused):
            subjects.setdefault(gap.cause, {})[gap.stream or gap.interval_text] = None
        return [
            f"{format_list(names, len(names) if cause in SENSOR_CAUSES else 4)}: {CAUSES[cause]}"
            for cause, names in subjects.items()
        ]

    def sort_hierarchically(self, indices: Iterable[int]) -> list[int]:
        """Sort event `indices` by time, with each event directly after its parent (`under`)."""
        return sorted(indices, key=lambda i: (i, -1) if (top := self.events[i].under) is None else (top, i))


def compute_setup_digest(model: Model, options: CheckOptions) -> str:
    """Return a digest of the model, the options, the message definitions and neophobe's source code."""
    paths = options.reading.message_paths if options.reading else ()
    definitions = _hash_metadata(file for path in paths for file in (path, *sorted(path.rglob("*.msg"))))
    return _hash_value(
        [compute_model_digest(model), serialize_options(options), definitions, compute_code_digest()]
    )


def compute_recording_digest(path: Path) -> str | None:
    """Return a digest of the sizes and timestamps of a recording's files, or None if it is absent."""
    try:
        if is_remote(path):
            return _hash_value(version) if (version := get_remote_version(path)) else None
        return _hash_metadata(files) if (files := files_of(path)) else None
    except (OSError, NeophobeError):
        return None


@cache
def compute_code_digest() -> str:
    """Return a digest of the source files, since two installs from git can have the same version."""
    return _hash_value([file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


@lru_cache(maxsize=1)
def compute_model_digest(model: Model) -> str:
    return _hash_value({**model.to_state(), "removed_lessons": None})  # these affect no score


def _hash_metadata(paths: Iterable[Path]) -> str:
    # A copy can preserve mtime, but not ctime.
    stats = ((path.resolve().name, path.stat()) for path in paths if path.is_file())
    return _hash_value([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])


def _hash_value(value: Any) -> str:
    def to_json_value(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        return hashlib.sha256(item.tobytes() if isinstance(item, np.ndarray) else item).hexdigest()

    return hashlib.sha256(json.dumps(value, default=to_json_value).encode()).hexdigest()[:32]
