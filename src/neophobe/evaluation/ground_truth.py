"""Reads the labeled intervals of recordings from a CSV file, or from a directory for each class."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from neophobe.errors import NeophobeError
from neophobe.recordings import ReadOptions, find_recordings
from neophobe.recordings.discovery import SkippedFiles
from neophobe.recordings.labels import NORMAL, UNSURE, Label, read_labels
from neophobe.recordings.reader import get_recording_name
from neophobe.streams.intervals import subtract_intervals
from neophobe.support.formatting import format_list

LABEL_BY_DIRECTORY = {NORMAL: NORMAL, "good": NORMAL, UNSURE: UNSURE}  # any other name is a fault's label
GroundTruth = dict[Path, list[Label]]  # by recording; a normal interval overlaps no other interval


def read_ground_truth(
    labels: Path,
    recordings: Sequence[Path],
    places: Collection[str],
    warn: Callable[[str], None],
    reading: ReadOptions | None = None,
) -> GroundTruth:
    """Read the CSV file or directory `labels`. A label that names one of the known `places` is normal."""
    find = partial(find_recordings_and_warn, reading=reading, warn=warn)
    if labels.is_dir():
        truth = _read_class_directories(labels, recordings, find)
    else:
        truth = _read_csv(labels, find(recordings), places, warn)
    return {
        path: _resolve_overlaps([replace(row, label=NORMAL) if row.label in places else row for row in rows])
        for path, rows in truth.items()
    }


def find_recordings_and_warn(
    paths: Sequence[Path], reading: ReadOptions | None, warn: Callable[[str], None]
) -> list[Path]:
    """Return the recordings in `paths`, and call `warn` about the skipped files."""
    recordings = find_recordings(paths, reading, skipped := SkippedFiles())
    for message in skipped.format_messages():
        warn(message)
    return recordings


def find_unmatched_labels(labels: Path, truth: GroundTruth) -> list[Label]:
    """Return the rows that name no recording. A sibling of the given ones counts as excluded on purpose."""
    if labels.is_dir():
        return []
    siblings = [path for directory in {path.parent for path in truth} for path in directory.glob("*")]
    names = {name for path in (*truth, *siblings) for name in (path.name, get_recording_name(path))}
    return [row for row in read_labels(labels) if row.recording not in names]


def _read_class_directories(
    root: Path, recordings: Sequence[Path], find: Callable[[Sequence[Path]], list[Path]]
) -> GroundTruth:
    """Label each recording under `root` by its class directory. `recordings`, if any, select a subset."""
    truth: GroundTruth = {}
    for directory in sorted(path for path in root.iterdir() if path.is_dir() and path.name[0] != "."):
        label = LABEL_BY_DIRECTORY.get(directory.name.casefold(), directory.name)
        truth |= {path: [Label(get_recording_name(path), 0.0, math.inf, label)] for path in find([directory])}
    if not truth:
        raise NeophobeError(f"{root} needs a directory for each class, such as normal/ and cable/.")
    selected = {path.resolve() for path in recordings}
    ancestors = {path: {path.resolve(), *path.resolve().parents} for path in truth}
    if outside := selected.difference(*ancestors.values()):
        raise NeophobeError(f"{min(outside)} is in none of the class directories of {root}.")
    return {path: rows for path, rows in truth.items() if not selected or selected & ancestors[path]}


def _read_csv(
    file: Path, recordings: Sequence[Path], places: Collection[str], warn: Callable[[str], None]
) -> GroundTruth:
    names = {path: get_recording_name(path) for path in recordings}
    if duplicates := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise NeophobeError(f"Two recordings are named {duplicates[0]}, so their labels are ambiguous.")
    rows_by_name = defaultdict(list)
    for row in (all_rows := read_labels(file)):
        rows_by_name[row.recording].append(row)
    truth = {path: rows_by_name.get(name) or rows_by_name.get(path.name, []) for path, name in names.items()}
    if not any(truth.values()):
        raise NeophobeError(
            f"{file} labels {format_list(rows_by_name)}, and none of these recordings: "
            f"{format_list(names.values())}."
        )
    unlabeled = [names[path] for path in truth if not truth[path]]
    if any(row.label == NORMAL or row.label in places for row in all_rows):
        if unlabeled:
            warn(f"Skipped recordings that have no labels: {format_list(unlabeled)}.")
        return {path: rows for path, rows in truth.items() if rows}
    suffix = f", including all of {format_list(unlabeled)}" if unlabeled else ""
    warn(f"{file} has no '{NORMAL}' row, so all unlabeled time counts as normal{suffix}.")
    return {path: [*rows, Label(names[path], 0.0, math.inf, NORMAL)] for path, rows in truth.items()}


def _resolve_overlaps(rows: Sequence[Label]) -> list[Label]:
    """Merge the normal intervals, and subtract every other label's interval from them."""
    others = sorted(
        {row for row in rows if row.label != NORMAL}, key=lambda row: (row.start, row.end, row.label)
    )
    normal = subtract_intervals(
        [(row.start, row.end) for row in rows if row.label == NORMAL],
        [(row.start, row.end) for row in others],
    )
    return others + [Label(rows[0].recording, start, end, NORMAL) for start, end in normal]
