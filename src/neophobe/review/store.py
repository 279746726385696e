"""Reads and writes `decisions.json`, and the registry of such files in a model's directory."""

from __future__ import annotations

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock

from neophobe.errors import NeophobeError
from neophobe.results.directory import DECISIONS_FILE, EVENTS_FILE, iter_results, read_summary
from neophobe.results.summary import Summary
from neophobe.review.decisions import Decision, DecisionIndex, LessonRegion
from neophobe.review.events import RecordingResult, ReviewEvent
from neophobe.support import outputs
from neophobe.support.atomic import write_atomic
from neophobe.training.provenance import RecordingFinder

REGISTRY_FILE = ".neophobe-reviews"


def locate_decisions_file(path: Path) -> Path:
    """Return the decisions file of an output directory or of a result directory in it."""
    if path.is_file():
        return path
    return (path.resolve().parent if read_summary(path) else path) / DECISIONS_FILE


def read_decisions(path: Path) -> dict[str, Decision]:
    """Return all stored decisions by `ReviewEvent.key`, including superseded ones."""
    if not path.exists():
        return {}
    try:
        decisions = {
            key: Decision(**{**fields, "aim": LessonRegion(**fields["aim"]) if fields.get("aim") else None})
            for key, fields in json.loads(path.read_bytes()).items()
        }
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise NeophobeError(f"Cannot read the decisions in {path}. Repair or move the file.") from error
    if any(decision.content is None for decision in decisions.values()):
        summaries = defaultdict(list)
        for _, summary in iter_results(path.parent):
            summaries[summary.recording].append(summary)
        for key, decision in decisions.items():
            if not decision.content:
                decisions[key] = _migrate_decision(key, decision, summaries[decision.recording])
    return decisions


def _migrate_decision(key: str, decision: Decision, summaries: list[Summary]) -> Decision:
    """Add the content ID to a decision of 0.1.0, given the `summaries` with its recording's name.

    Its `key` hashes the recording's path and file metadata. If no summary matches that, the recording is
    identified by an event with the same start or end.
    """
    target = decision.detector, decision.stream

    def has_key(summary: Summary) -> bool:
        identity = json.dumps([summary.path, summary.stamp.recording, *target, decision.start, decision.end])
        return hashlib.sha256(identity.encode()).hexdigest()[:20] == key

    def has_event(summary: Summary) -> bool:
        events = (event for event in summary.events if (event.detector, event.stream) == target)
        return any(event.start == decision.start or event.end == decision.end for event in events)

    matches = list(filter(has_key, summaries)) or list(filter(has_event, summaries))
    candidates = [(summary.stamp.get_content_id(Path(summary.path)), summary) for summary in matches]
    if not any(content_id for content_id, _ in candidates):  # it may have been checked at a new path
        moved = [(s.stamp.content, s) for s in summaries if s.stamp.content and has_event(s)]
        candidates = [*moved] or candidates
    candidates = [candidate for candidate in candidates if candidate[0]] or candidates
    if len({content_id or summary.path for content_id, summary in candidates}) != 1:
        return decision
    content_id, summary = candidates[0]
    return replace(decision, content=content_id, path=summary.path, options=summary.options)


@contextmanager
def edit_decisions(path: Path) -> Iterator[dict[str, Decision]]:
    """Lock `path`, yield its decisions, and save them afterwards."""
    with FileLock(path.with_name(f".{path.name}.lock")):
        decisions = read_decisions(path)
        yield decisions
        write_atomic(
            path,
            outputs.DECISIONS,
            json.dumps({key: asdict(value) for key, value in decisions.items()}, indent=1).encode(),
        )


def load_decision_index(files: Iterable[Path]) -> DecisionIndex:
    return DecisionIndex(decision for file in files for decision in read_decisions(file).values())


def iter_adjacent_results(files: Iterable[Path]) -> Iterator[RecordingResult]:
    """Yield the results beside the decisions `files`, with an `mtime` of 0."""
    for directory, summary in (result for file in files for result in iter_results(file.parent)):
        yield RecordingResult(directory, summary, summary.stamp.get_content_id(Path(summary.path)), 0.0)


def list_preview_intervals(files: Sequence[Path]) -> list[Decision]:
    """Return the decisions in `files`, and the undecided events of the results beside them."""
    index, undecided = load_decision_index(files), {}
    for result in iter_adjacent_results(files):
        for event in (ReviewEvent(result, position) for position in range(len(result.summary.events))):
            if not index.find_for_event(event.interval, event.stored.peak):
                undecided[event.key] = event.interval
    return [*index.list_decisions(), *undecided.values()]


def find_decision_files(*models: Path, result_directories: Iterable[Path] = ()) -> list[Path]:
    """Return the decisions files registered in the directories of `models`, and in `result_directories`."""
    files = []
    for directory in {model.resolve().parent for model in models}:
        files += [directory / name for name in _read_registry(directory)]
        # 0.1.0 kept no registry, and results are usually beside the model.
        adjacent = directory.glob(f"*/{DECISIONS_FILE}")
        files += [file for file in adjacent if any(file.parent.glob(f"*/{EVENTS_FILE}"))]
    for directory in result_directories:
        if not (file := locate_decisions_file(directory)).is_file():
            raise NeophobeError(f"{directory} contains no decisions. Give a directory that was reviewed.")
        files.append(file)
    return sorted({file.resolve() for file in files if file.is_file()})


def register_decision_files(model: Path, files: Iterable[Path]) -> None:
    """Add `files` to the registry beside `model`, where `teach`, `learn`, `eval` and `review` find them."""
    directory = model.resolve().parent
    # Absolute and relative paths are stored, because the model may move with or without the results.
    paths = [file.resolve() for file in files]
    names = {name for path in paths for name in (str(path), os.path.relpath(path, directory))}
    if not names <= set(_read_registry(directory)):
        # A model in a read-only directory can still be reviewed.
        with suppress(OSError, NeophobeError), FileLock(directory / f"{REGISTRY_FILE}.lock"):
            text = json.dumps(sorted({*names, *_read_registry(directory)}), indent=1)
            write_atomic(directory / REGISTRY_FILE, outputs.STATE, text.encode())


def create_finder(files: Iterable[Path], search_paths: Iterable[Path] = ()) -> RecordingFinder:
    """Return a finder over `search_paths` and the recordings of the results beside the decisions `files`."""

    def iter_paths() -> Iterator[Path]:
        yield from search_paths
        yield from (Path(summary.path) for file in files for _, summary in iter_results(file.parent))

    return RecordingFinder(iter_paths())


def _read_registry(directory: Path) -> list[str]:
    try:
        return list(map(str, json.loads((directory / REGISTRY_FILE).read_bytes())))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError) as error:
        raise NeophobeError(
            f"Cannot read {directory / REGISTRY_FILE}. Delete it, and open each review again."
        ) from error
