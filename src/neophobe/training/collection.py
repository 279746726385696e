"""Finds and surveys the training recordings, and compares them: for common streams, and for duplicates."""

from __future__ import annotations

import csv
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from neophobe.detectors.protocol import Progress
from neophobe.errors import NeophobeError
from neophobe.recordings import (
    Reader,
    ReadOptions,
    Recording,
    RecordingInput,
    SkipCallback,
    open_recording,
    resolve_recordings,
)
from neophobe.recordings.labels import NORMAL, UNSURE, read_labels
from neophobe.recordings.reader import get_recording_name
from neophobe.recordings.remote import parse_path
from neophobe.streams.schema import StreamSchema, normalize_name, strip_transport
from neophobe.support import outputs
from neophobe.support.formatting import format_list
from neophobe.survey import Survey, survey
from neophobe.survey.selection import RARE_REASON_PREFIX

PlaceIntervals = list[tuple[float, float, str]]  # start, end and the place's name; the first match applies


def collect_recordings(
    recordings: RecordingInput,
    places: Mapping[str, RecordingInput],
    place_labels: str | Path | None = None,
    reading: ReadOptions | None = None,
    on_skipped: SkipCallback | None = None,
) -> dict[Path | Reader, PlaceIntervals]:
    """Return each recording once, with the places that it shows."""
    by_real_path: dict[Path | Reader, tuple[Path | Reader, PlaceIntervals]] = {}
    for place, paths in [(None, recordings), *places.items()]:
        if place is not None and not place.strip():
            raise NeophobeError("A place needs a name: --place NAME=RECORDING.")
        for path in resolve_recordings(_expand_audit_tables(paths), reading, on_skipped):
            _, intervals = by_real_path.setdefault(
                path if isinstance(path, Reader) else path.resolve(), (path, [])
            )
            if place is not None:
                if intervals and intervals[0][2] != place:
                    raise NeophobeError(
                        f"{path} cannot be both {intervals[0][2]} and {place}. Use --place-labels."
                    )
                intervals[:] = [(0.0, math.inf, place)]
    if not by_real_path:
        raise NeophobeError("Give at least one recording of a good run to learn from.")
    collected = dict(by_real_path.values())
    if place_labels is not None:
        _add_place_labels(Path(place_labels), collected)
    return collected


def _expand_audit_tables(recordings: Any) -> Any:
    """Replace each audit.csv among `recordings` with the paths of the recordings that it calls normal."""
    if not isinstance(recordings, str | Path | list | tuple):
        return recordings
    expanded: list[Any] = []
    for item in [recordings] if isinstance(recordings, str | Path) else recordings:
        if isinstance(item, str | Path) and Path(item).is_file() and outputs.AUDIT_TABLE.matches(Path(item)):
            with Path(item).open(encoding="utf-8-sig", newline="") as file:
                expanded += [parse_path(r["path"]) for r in csv.DictReader(file) if r["verdict"] == NORMAL]
        else:
            expanded.append(item)
    return expanded


def _add_place_labels(labels_path: Path, recordings: Mapping[Path | Reader, PlaceIntervals]) -> None:
    """Prepend the labelled intervals, so that they override `--place`, and later rows earlier ones."""
    rows = [row for row in reversed(read_labels(labels_path)) if row.label not in (NORMAL, UNSURE)]
    names = {path: get_recording_name(path) for path in recordings}
    for path, intervals in recordings.items():
        intervals[:0] = [(row.start, row.end, row.label) for row in rows if row.recording == names[path]]
    if not any(row.recording in names.values() for row in rows):
        listing = format_list(dict.fromkeys(names.values()))
        raise NeophobeError(f"{labels_path} names no place in any of these recordings: {listing}.")


def survey_recordings(
    paths: Mapping[Path | Reader, PlaceIntervals],
    reading: ReadOptions,
    progress: Progress,
    on_error: Callable[[Path | Reader, NeophobeError], None] | None,
) -> tuple[list[Recording], list[Survey], list[PlaceIntervals]]:
    """Open and survey each recording. With `on_error`, unreadable ones are skipped unless all are."""
    recordings: list[Recording] = []
    surveys, places = [], []
    for index, (path, intervals) in enumerate(paths.items()):
        progress("Surveying the recordings", index / len(paths))
        try:
            surveys.append(survey(recording := open_recording(path, reading)))
        except NeophobeError as error:
            if on_error is None or (index + 1 == len(paths) and not recordings):
                raise
            on_error(path, error)
        else:
            recordings.append(recording)
            places.append(intervals)
    return recordings, surveys, places


def list_learnable_names(
    recording_survey: Survey, schema: StreamSchema, exclusions: Mapping[str, str]
) -> list[str]:
    """Return the frame streams and channels that would be learned from this recording alone."""

    def is_learnable(name: str) -> bool:
        return name not in exclusions or exclusions[name].startswith(RARE_REASON_PREFIX)

    names = []
    for name, entry in recording_survey.streams.items():
        if entry.stream.has_frames and entry.count:
            if name in schema.frame_streams or is_learnable(name):
                # A robot's only sensor of a modality is the same whatever its name.
                modality = entry.stream.kind
                names.append(
                    f"a {modality}" if len(schema.get_streams(modality)) < 2 else strip_transport(name)
                )
        elif is_learnable(name):
            names += [normalize_name(channel) for channel in entry.channels if is_learnable(channel)]
    return names


def require_connected_recordings(names: Sequence[str], stream_names: Sequence[Collection[str]]) -> None:
    """Raise unless the recordings form one connected component, linked by common `stream_names`."""
    components: list[tuple[set[str], list[str]]] = []  # streams, and recordings
    for name, streams in zip(names, stream_names, strict=True):
        if streams:
            linked = [component for component in components if not component[0].isdisjoint(streams)]
            components = [component for component in components if component not in linked]
            members = [member for _, recordings in linked for member in recordings]
            components.append((set(streams).union(*(other for other, _ in linked)), [*members, name]))
    if len(components) > 1:
        groups = [f"{format_list(group, 3)} ({format_list(sorted(used), 3)})" for used, group in components]
        raise NeophobeError(
            f"The recordings form {len(groups)} groups that share no stream: {'; '.join(groups[:6])}. "
            "Learn a model for each group, select one with --stream, or unify names with --remap OLD=NEW."
        )


def compute_survey_key(recording_survey: Survey, schema: StreamSchema) -> Hashable:
    """Return channel statistics that are equal for a recording and its duplicates in any format."""
    statistics = {
        normalize_name(name): (channel.count, channel.increase_count)
        for stream in recording_survey.streams.values()
        for name, channel in stream.statistics.items()
    }
    return tuple(statistics[name] for name in map(normalize_name, schema.channels) if name in statistics)


def find_originals(keys: Sequence[Hashable], key_functions: Sequence[Callable[[int], Hashable]]) -> list[int]:
    """Return, for each recording, the index of the first one with equal `keys` and `key_functions` results.

    The functions take an index, are ordered by cost, and are called only while keys still collide.
    """
    for compute_key in key_functions:
        counts = Counter(keys)
        keys = [(key, compute_key(index) if counts[key] > 1 else None) for index, key in enumerate(keys)]
    first_indices: dict[Hashable, int] = {}
    return [first_indices.setdefault(key, index) for index, key in enumerate(keys)]


def make_unique_names(names: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Replace equal names with the shortest path suffixes that differ."""
    indices_by_name = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_name[name].append(index)
    unique_names = list(names)
    for indices in (indices for indices in indices_by_name.values() if len(indices) > 1):
        all_parts = [paths[index].absolute().parts for index in indices]
        depths = range(1, max(map(len, all_parts)) + 1)
        depth = next((d for d in depths if len({parts[-d:] for parts in all_parts}) == len(all_parts)), 1)
        for index, parts in zip(indices, all_parts, strict=True):
            unique_names[index] = "/".join(parts[-depth:])
    return unique_names
