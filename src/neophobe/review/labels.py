"""Exports a review as labels for `eval --labels`."""

from __future__ import annotations

import csv
import hashlib
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from neophobe.recordings.labels import LABEL_COLUMNS, NORMAL, UNSURE, encode_csv
from neophobe.review.decisions import HARMLESS, REAL, Decision
from neophobe.review.events import RecordingResult, ReviewEvent
from neophobe.streams.intervals import Interval, subtract_intervals
from neophobe.support import outputs
from neophobe.support.atomic import write_atomic


def serialize_labels(
    decisions: Sequence[Decision],
    results: Sequence[RecordingResult],
    event_decisions: Mapping[ReviewEvent, Decision | None],
) -> bytes:
    """Return the labels as CSV. `event_decisions` maps each event of `results` to its decision."""
    results_by_source = {result.interval.source: result for result in results}
    by_source = _group_by_source(decisions, results)
    suspect: dict[Any, list[Interval]] = defaultdict(list)  # unsure wherever no decision says real
    for event, decision in event_decisions.items():
        if decision is None or decision.verdict == REAL:
            suspect[event.interval.source].append(event.affected_interval)
    names = _make_unique_names({source: group[-1] for source, group in by_source.items()}, results)
    rows = []
    for source, name in names.items():
        group, unsure = by_source[source], suspect[source]
        real = {(d.start, d.end, d.name or d.detector) for d in group if d.verdict == REAL}
        harmless = [(d.start, d.end) for d in group if d.verdict == HARMLESS]
        faults = [(start, end) for start, end, _ in real]
        not_normal = [*faults, *unsure]
        # Without the time between events, false alarms would be the only normal time.
        scored = _get_scored_intervals(results_by_source[source]) if source in results_by_source else []
        normal = [
            *subtract_intervals(harmless, not_normal),
            *subtract_intervals(scored, [*not_normal, *harmless]),
        ]
        rows += [(name, *row) for row in real]
        rows += [(name, *interval, NORMAL) for interval in normal]
        rows += [(name, *interval, UNSURE) for interval in subtract_intervals(unsure, faults)]
    return encode_csv(LABEL_COLUMNS, sorted(rows))


def write_labels(path: Path, labels: bytes, decisions: Sequence[Decision]) -> None:
    """Write `labels` to `path`, and their SHA-256 to a hidden file beside it.

    Exported and hand-written labels have the same format, so only the digest identifies an unedited export.
    """
    target = path.resolve()
    digest_path = target.with_name(f".{target.name}.neophobe-sha256")

    def is_export(existing_path: Path) -> bool:
        existing = existing_path.read_bytes()
        if digest_path.is_file() and existing != labels:
            return digest_path.read_text(errors="replace") == hashlib.sha256(existing).hexdigest()
        return existing == labels or _is_export_without_digest(existing, labels, decisions)

    write_atomic(path, outputs.OutputKind("an unedited label export", is_export), labels)
    write_atomic(digest_path, outputs.STATE, hashlib.sha256(labels).hexdigest().encode())


def _is_export_without_digest(existing: bytes, labels: bytes, decisions: Sequence[Decision]) -> bool:
    """Recognize an export of a released version, or one downloaded from the page.

    It has the exact serialization of an export, each of its faults has the times of a decision, and one of
    its rows ends at the same time as a row of `labels`.
    """

    def parse_rows(content: bytes) -> list[tuple[str, float, float, str]]:
        rows = list(csv.reader(io.StringIO(content.decode())))[1:]
        return [(name, float(start), float(end), label) for name, start, end, label in rows]

    try:
        rows = parse_rows(existing)
    except (ValueError, csv.Error):
        return False
    decided_times = {time for decision in decisions for time in (decision.start, decision.end)}
    faults = [{start, end} for _, start, end, label in rows if label not in (NORMAL, UNSURE)]
    return (
        existing == encode_csv(LABEL_COLUMNS, sorted(rows))
        and all(times <= decided_times for times in faults)
        and not {(row[0], row[2]) for row in rows}.isdisjoint((row[0], row[2]) for row in parse_rows(labels))
    )


def _group_by_source(
    decisions: Sequence[Decision], results: Sequence[RecordingResult]
) -> dict[Any, list[Decision]]:
    """Group by recording. A decision without a content ID is matched by name, with the lowest priority."""
    groups: dict[Any, list[Decision]] = defaultdict(list)
    for decision in sorted(decisions, key=lambda decision: decision.content is None):
        matches = (
            [] if decision.content else [r for r in results if r.summary.recording == decision.recording]
        )
        group = groups[matches[0].interval.source if len(matches) == 1 else decision.source]
        key = decision.detector, decision.stream
        if decision.content or not any(
            (other.detector, other.stream) == key and other.is_same_interval(decision) for other in group
        ):
            group.append(decision)
    return groups


def _make_unique_names(decided: Mapping[Any, Decision], results: Sequence[RecordingResult]) -> dict[Any, str]:
    """Return each source's name. Ambiguous names get a directory and a number, so they match nothing."""
    checked = {result.interval.source: result.interval for result in results}
    recordings = {**decided, **checked}
    sources_by_name = defaultdict(list)
    for source, recording in recordings.items():
        sources_by_name[recording.recording].append(source)
    names = {}
    for name, sources in sources_by_name.items():
        owners = [source for source in sources if source in checked] or sources
        for number, source in enumerate(sources, 1):
            directory = Path(recordings[source].path or "").parent.name
            names[source] = name if owners == [source] else f"{directory}/{name} ({number})"
    return names


def _get_scored_intervals(result: RecordingResult) -> list[Interval]:
    summary = result.summary
    gaps = [(gap.start, math.inf if gap.end is None else gap.end) for gap in summary.unexcused_gaps]
    return subtract_intervals(
        [(round(segment.start, 6), round(segment.end, 6)) for segment in summary.stretches], gaps
    )
