"""Assigns each recording a result directory, and checks those that have no valid cached result."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from neophobe.detectors.protocol import Progress, ignore_progress
from neophobe.engine.batch import CheckOptions
from neophobe.errors import NeophobeError
from neophobe.model import Model
from neophobe.recordings import ReadOptions, SkipCallback, expand_paths
from neophobe.recordings.reader import get_recording_name
from neophobe.recordings.remote import parse_path
from neophobe.results.directory import (
    DECISIONS_FILE,
    SUMMARY_FILE,
    check_into_directory,
    has_foreign_files,
    is_intact,
    iter_results,
    read_summary,
)
from neophobe.results.staging import STAGING_PREFIX, create_staging_directory, lock_output_directory
from neophobe.results.summary import Summary, compute_recording_digest, compute_setup_digest
from neophobe.support import outputs
from neophobe.support.atomic import remove_unlocked_directories

INDEX_FILE, TREND_FILE = "index.html", "trend.csv"
OVERVIEW_KINDS = {
    INDEX_FILE: outputs.PAGE,
    SUMMARY_FILE: outputs.FLEET_TABLE,
    TREND_FILE: outputs.TREND_TABLE,
}
CLAIMS_FILE = "claims.json"  # in a running check's staging directory: each result directory's recording
WORKER_DIED = "its worker process died on every attempt, possibly from lack of memory."


@dataclass(frozen=True)
class Job:
    path: Path
    directory: Path
    options: CheckOptions
    extras: tuple[str, ...]  # as for `check_into_directory`


@dataclass(frozen=True)
class Outcome:
    path: Path
    directory: Path
    summary: Summary | None = None  # None if `error` is set
    error: str | None = None
    is_cached: bool = False


JobResult = tuple[Job, Summary | str]  # a string is an error message
Executor = Callable[[Model, Sequence[Job]], Iterator[JobResult]]  # yields in order of completion


def run_job(model: Model, job: Job, progress: Progress = ignore_progress) -> Summary | str:
    """Return the job's summary or an error message, so that one recording's failure stops no other."""
    try:
        return check_into_directory(job.directory, model, job.path, job.options, progress, job.extras)
    except NeophobeError as error:
        return str(error)
    except Exception as error:
        if os.environ.get("NEOPHOBE_DEBUG"):
            raise
        return f"{job.path}: {type(error).__name__}: {error}. Set NEOPHOBE_DEBUG=1 for a traceback."


def find_unique_recordings(
    arguments: Sequence[Path], reading: ReadOptions | None, on_skip: SkipCallback
) -> list[Path]:
    paths: dict[Path, Path] = {}
    for path in expand_paths(arguments, reading, on_skip):
        paths.setdefault(path.resolve(), path)
    return list(paths.values())


def check_recordings(
    model: Model,
    paths: Sequence[Path],
    output_directory: Path,
    options: CheckOptions,
    extras: Sequence[str],
    executor: Executor,
    ignore_cache: bool = False,
) -> Iterator[Outcome]:
    """Yield each recording's outcome: the cached ones first, then the others as they complete."""
    if "video" in extras and not model.schema.frame_streams:
        raise NeophobeError("--video needs a model with a camera or another stream of frames.")
    for name, kind in OVERVIEW_KINDS.items():
        kind.require_writable(output_directory / name)
    setup_digest = compute_setup_digest(model, options)
    with claim_directories(paths, output_directory) as directories:
        jobs = []
        for path, directory in zip(paths, directories, strict=True):
            job = Job(path, directory, options, tuple(extras))
            if not ignore_cache and (summary := _read_cached_summary(job, setup_digest)):
                yield Outcome(path, directory, summary, is_cached=True)
            else:
                jobs.append(job)
        try:
            for job, result in executor(model, jobs) if jobs else ():
                if isinstance(result, str):
                    yield Outcome(job.path, job.directory, error=result)
                else:
                    _remove_overview(output_directory)
                    yield Outcome(job.path, job.directory, result)
        finally:
            remove_unlocked_directories(output_directory, STAGING_PREFIX)


def _read_cached_summary(job: Job, setup_digest: str) -> Summary | None:
    summary = read_summary(job.directory)
    is_valid = (
        summary is not None
        and (summary.path, summary.stamp.setup) == (str(job.path.resolve()), setup_digest)
        and set(job.extras) <= set(summary.stamp.extras)
        and is_intact(job.directory, summary)
        and summary.stamp.recording == compute_recording_digest(job.path)
    )
    return summary if is_valid else None


def _remove_overview(output_directory: Path) -> None:
    """Delete the overview, which would otherwise remain stale if this check were killed."""
    with lock_output_directory(output_directory):
        for name, kind in OVERVIEW_KINDS.items():
            kind.delete(output_directory / name)


@contextmanager
def claim_directories(paths: Sequence[Path], output_directory: Path) -> Iterator[list[Path]]:
    """Yield a result directory for each of `paths`, reserved against concurrent checks."""
    with create_staging_directory(output_directory / INDEX_FILE) as staging:
        with lock_output_directory(output_directory):
            remove_unlocked_directories(output_directory, STAGING_PREFIX)
            owners: dict[Path, Path] = {}
            # Claims are read before results, because a claim turns into a result.
            for file in output_directory.glob(f"{STAGING_PREFIX}*/{CLAIMS_FILE}"):
                with suppress(OSError, ValueError):
                    owners |= {output_directory / n: parse_path(p) for n, p in json.loads(file.read_bytes())}
            owners |= {d: parse_path(summary.path) for d, summary in iter_results(output_directory)}
            directories = _assign_directories(paths, output_directory, owners)
            claims = [(d.name, str(path.resolve())) for d, path in zip(directories, paths, strict=True)]
            (staging / CLAIMS_FILE).write_text(json.dumps(claims), encoding="ascii")
        yield directories


def _assign_directories(paths: Sequence[Path], parent: Path, owners: Mapping[Path, Path]) -> list[Path]:
    """Return each recording's directory in `owners`, or else its name, numbered until it is unique."""
    existing = {path: directory for directory, path in owners.items()}
    used_names = {*OVERVIEW_KINDS, DECISIONS_FILE, *(directory.name.casefold() for directory in owners)}
    recordings = {path.resolve() for path in paths}
    input_paths = recordings | {path.parent for path in recordings}
    numbers: Counter[str] = Counter()
    directories = []
    for path in paths:
        directory = existing.get(path.resolve())
        name = get_recording_name(path).lstrip(".")[:200] or "recording"
        while directory is None:
            numbers[name] += 1
            candidate = parent / (name if numbers[name] == 1 else f"{name}-{numbers[name]}")
            is_used = candidate.name.casefold() in used_names or candidate.resolve() in input_paths
            directory = None if is_used or has_foreign_files(candidate) else candidate
        used_names.add(directory.name.casefold())
        directories.append(directory)
    return directories
