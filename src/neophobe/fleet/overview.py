"""Writes the summary table, the trend table and the index page of an output directory."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from urllib.parse import quote, urlencode

from neophobe.fleet.jobs import INDEX_FILE, TREND_FILE, Outcome
from neophobe.fleet.origins import (
    UNKNOWN_ROBOT,
    StoredResult,
    create_path_mapper,
    create_robot_resolver,
    find_original_paths,
    infer_day,
)
from neophobe.fleet.trend import MIN_TREND_DAYS, RobotTrends, Trend, compute_trends, group_by_robot
from neophobe.health.coverage import EVENTS, INCOMPLETE, NORMAL
from neophobe.persistence.model_file import get_file_version
from neophobe.recordings.labels import encode_csv
from neophobe.recordings.remote import parse_path
from neophobe.results.directory import EVENTS_FILE, SUMMARY_FILE, is_intact, iter_results
from neophobe.results.levels import Levels
from neophobe.results.summary import REPORT_FILE, compute_recording_digest
from neophobe.support import outputs
from neophobe.support.atomic import open_atomic, write_atomic
from neophobe.support.formatting import format_list

VERDICTS = ("error", EVENTS, INCOMPLETE, NORMAL)  # by descending severity
COLUMNS = ("recording", "robot", "day", "verdict", "events", "score", "seconds", "why", "path")
UNCHECKED_FILE = ".unchecked.json"  # the failed and skipped files, so that a later check cannot hide them


@dataclass(frozen=True)
class OverviewEntry:
    """One recording's row. The fields named in `COLUMNS` are written to summary.csv."""

    recording: str  # the unique name of its result directory
    path: Path
    verdict: str
    why: str
    day: date | None
    robot: str = ""
    events: int | None = None  # None if there is no result
    score: float | None = None  # the maximum
    seconds: float | None = None
    warnings: Sequence[str] = ()
    has_report: bool = False
    levels: Levels = field(default_factory=Levels)
    clock: float | None = None
    fingerprint: str | None = None

    @classmethod
    def from_skipped_file(cls, path: Path, reason: str) -> OverviewEntry:
        return cls(path.name, path.resolve(), INCOMPLETE, f"skipped: {reason}", infer_day(path, None))

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> OverviewEntry:
        name, path, summary = outcome.directory.name, outcome.path.resolve(), outcome.summary
        if summary is None:
            return cls(name, path, "error", outcome.error or "", infer_day(path, None))
        worst = max(summary.events, key=lambda event: event.score, default=None)
        gaps = list(map(str, summary.unexcused_gaps))
        return cls(
            name,
            path,
            summary.verdict,
            f"{worst.detector}: {worst.explanation}" if worst else format_list(gaps, 1) if gaps else "",
            infer_day(path, summary.clock),
            events=len(summary.events),
            score=worst.score if worst else max((d.highest for d in summary.levels.detectors), default=0.0),
            seconds=summary.duration,
            warnings=summary.warnings,
            has_report="report" in summary.stamp.extras,
            levels=summary.levels,
            clock=summary.clock,
            fingerprint=summary.fingerprint,
        )

    @property
    def report_url(self) -> str:
        """The relative link to the report. Its query holds the robot and day, which report.js displays."""
        query = urlencode({"robot": self.robot, "day": self.day or ""}, errors="replace")
        return f"./{quote(self.recording, errors='surrogateescape')}/{REPORT_FILE}?{query}"


@dataclass(frozen=True)
class Overview:
    entries: Sequence[OverviewEntry]
    trends: Sequence[Trend]
    stale_count: int  # earlier results that are no longer valid
    notes: Sequence[str]  # about skipped files that contain no robot data

    @classmethod
    def from_results(
        cls,
        new_entries: Sequence[OverviewEntry],
        input_paths: Sequence[Path],
        output_directory: Path,
        setup_digest: str,
        robot_pattern: re.Pattern[str] | None,
        notes: Sequence[str],
    ) -> Overview:
        """Merge `new_entries` with the earlier results in `output_directory` that have `setup_digest`."""
        entries = [*new_entries, *_update_unchecked(output_directory, input_paths, new_entries)]
        listed_paths = {entry.path for entry in entries}

        def locate(name: str, path: Path, fingerprint: str | None, is_present: bool) -> StoredResult:
            version = get_file_version(output_directory / name / EVENTS_FILE)
            return StoredResult(path, fingerprint, is_present, version[1] if version else 0)

        checked = {entry.recording: entry for entry in new_entries if entry.events is not None}
        stored = [locate(name, entry.path, entry.fingerprint, True) for name, entry in checked.items()]
        stale_paths = []
        for directory, summary in iter_results(output_directory, exclude=checked):
            path, stamp = parse_path(summary.path), summary.stamp
            digest = stamp.recording if path in listed_paths else compute_recording_digest(path)
            stored.append(locate(directory.name, path, summary.fingerprint, digest == stamp.recording))
            if path in listed_paths:
                continue
            if (
                stamp.setup == setup_digest
                and digest in (None, stamp.recording)
                and is_intact(directory, summary)
            ):
                entries.append(OverviewEntry.from_outcome(Outcome(path, directory, summary)))
            else:
                stale_paths.append(path)
        originals = find_original_paths(stored)
        # Each recording keeps one entry, preferably that of a file which still exists.
        present_paths = listed_paths | {result.path for result in stored if result.is_present}
        unique: dict[Path, OverviewEntry] = {}
        for entry in sorted(entries, key=lambda entry: entry.path not in present_paths):
            unique.setdefault(originals[entry.path] if entry.fingerprint else entry.path, entry)
        entries = _assign_origins(unique, robot_pattern)
        entries.sort(key=lambda entry: (VERDICTS.index(entry.verdict), -(entry.score or 0), entry.recording))
        trends = compute_trends((entry.robot, entry.day, entry.levels) for entry in entries if entry.day)
        return cls(entries, trends, sum(originals[path] not in unique for path in stale_paths), notes)

    @property
    def robots(self) -> list[RobotTrends]:
        return group_by_robot(self.trends)

    def write(self, output_directory: Path, page: bool) -> None:
        """Write the two tables, and write or delete the index according to `page`."""
        rows = ([getattr(entry, name) for name in COLUMNS] for entry in self.entries)
        write_atomic(output_directory / SUMMARY_FILE, outputs.FLEET_TABLE, encode_csv(COLUMNS, rows))
        levels = (
            (trend.robot, trend.name, day, round(level, 4))
            for trend in self.trends
            for day, level in zip(trend.days, trend.levels, strict=True)
        )
        write_atomic(
            output_directory / TREND_FILE,
            outputs.TREND_TABLE,
            encode_csv(("robot", "name", "day", "level"), levels),
        )
        if not page:
            return outputs.PAGE.delete(output_directory / INDEX_FILE)
        from neophobe.results.pages import write_page

        with open_atomic(output_directory / INDEX_FILE, outputs.PAGE) as file:
            write_page(file, "index.html", overview=self, min_days=MIN_TREND_DAYS)


def _assign_origins(
    entries: Mapping[Path, OverviewEntry], pattern: re.Pattern[str] | None
) -> list[OverviewEntry]:
    """Set each entry's robot and day from its key, the path at which it was first checked."""
    map_path = create_path_mapper((old, entry.path) for old, entry in entries.items() if old != entry.path)
    resolve_robot = create_robot_resolver([map_path(original) for original in entries], pattern)
    assigned = []
    for original, entry in entries.items():
        # A pattern tries the current path first, so that renaming a file corrects its robot.
        robot = resolve_robot(entry.path) if pattern else UNKNOWN_ROBOT
        robot = resolve_robot(map_path(original)) if robot == UNKNOWN_ROBOT else robot
        day = infer_day(original, entry.clock) if original != entry.path else None
        assigned.append(replace(entry, robot=robot, day=day or entry.day))
    return assigned


def _update_unchecked(
    output_directory: Path, input_paths: Sequence[Path], new_entries: Sequence[OverviewEntry]
) -> list[OverviewEntry]:
    """Store the entries without a result, and return earlier ones that exist and were not visited again."""
    file, stored = output_directory / UNCHECKED_FILE, []
    with suppress(FileNotFoundError, ValueError, TypeError):
        stored = [
            OverviewEntry(
                str(name), parse_path(path), str(verdict), str(why), infer_day(parse_path(path), None)
            )
            for name, path, verdict, why in json.loads(file.read_bytes())
        ]
    visited = {*(path.resolve() for path in input_paths), *(entry.path for entry in new_entries)}
    earlier = [
        entry
        for entry in stored
        if visited.isdisjoint([entry.path, *entry.path.parents])
        and (os.path.lexists(str(entry.path)) or compute_recording_digest(entry.path))
    ]
    if unchecked := [*earlier, *(entry for entry in new_entries if entry.events is None)]:
        write_atomic(
            file,
            outputs.STATE,
            json.dumps([(e.recording, str(e.path), e.verdict, e.why) for e in unchecked]).encode(),
        )
    else:
        file.unlink(missing_ok=True)
    return earlier
