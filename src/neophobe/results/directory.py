"""Writes and reads one recording's result directory. `events.json` marks it as complete."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from neophobe.data import Array
from neophobe.detectors.protocol import Progress, ignore_progress
from neophobe.engine.batch import CheckOptions, Sink, check_feed
from neophobe.engine.pipeline import ScoreRows, StepResult
from neophobe.model import Model
from neophobe.recordings.labels import escape_formula
from neophobe.recordings.opening import compute_content_id
from neophobe.results.levels import LevelMeter
from neophobe.results.staging import (
    create_staging_directory,
    lock_output_directory,
    publish_files,
)
from neophobe.results.summary import (
    REPORT_FILE,
    Stamp,
    Summary,
    compute_model_digest,
    compute_recording_digest,
    compute_setup_digest,
)
from neophobe.support import outputs
from neophobe.support.atomic import LOCK_FILE
from neophobe.training.provenance import serialize_options

SCORES_FILE, EVENTS_FILE = "scores.csv", "events.json"
DECISIONS_FILE, SUMMARY_FILE = "decisions.json", "summary.csv"  # beside the result directories
EXTRAS = ("report", "video", "mcap")
SCORES_HEADER = b"time,stream,detector,item,score,alarm,detail\n"
MAX_BUFFERED_ROWS = 20_000


def check_into_directory(
    directory: Path,
    model: Model,
    path: Path,
    options: CheckOptions,
    progress: Progress = ignore_progress,
    extras: Collection[str] = ("report",),
) -> Summary:
    """Check the recording at `path`, and replace the result in `directory` once the new one is complete.

    `extras` is a subset of `EXTRAS`.
    """
    require_writable_result(directory, extras)
    # Digests are computed first, so that a recording which grows during the check is checked again.
    digests = compute_setup_digest(model, options), compute_recording_digest(path)
    stamp = Stamp(*digests, sorted(extras), {}, compute_content_id(path), compute_model_digest(model))
    feed = options.open_feed(model, path)
    with create_staging_directory(directory) as staging:
        with ExitStack() as stack:
            meter, scores = LevelMeter(), ScoreWriter(stack.enter_context((staging / SCORES_FILE).open("wb")))
            sinks: list[Sink] = [meter, scores]
            if "video" in extras:
                from neophobe.results.video import open_video_sink

                sinks.append(stack.enter_context(open_video_sink(staging, model)))
            if "mcap" in extras:
                from neophobe.results.foxglove import open_mcap_sink

                sinks.append(stack.enter_context(open_mcap_sink(staging, feed.recording.origin)))
            if "report" in extras:
                from neophobe.results.html_report import ReportWriter

                sinks.append(report := stack.enter_context(closing(ReportWriter(staging, model))))
            result = check_feed(model, feed, options.cores, sinks, progress)
            scores.flush()
            levels = meter.compute_levels(result.not_judged, model.schema.signals, model.schema.frame_streams)
            summary = Summary.from_result(result, levels, serialize_options(options), stamp)
            if "report" in extras:
                report.write(summary)
        return _publish_result(summary, staging, directory)


def _publish_result(summary: Summary, staging: Path, directory: Path) -> Summary:
    """Move the staged files into `directory`, and return `summary` with their sizes in its stamp."""
    sizes = {file.name: file.stat().st_size for file in sorted(staging.iterdir()) if file.name != LOCK_FILE}
    summary = replace(summary, stamp=replace(summary.stamp, files=sizes))
    (staging / EVENTS_FILE).write_bytes(json.dumps(asdict(summary), indent=1).encode())
    names = [SCORES_FILE, *(name for name in sizes if name != SCORES_FILE), EVENTS_FILE]
    with lock_output_directory(directory.parent):  # a concurrent overview reads the results
        require_writable_result(directory, summary.stamp.extras)
        existing = _find_result_files(directory, EXTRAS).items()
        outdated = [file for file, kind in existing if file.name != SCORES_FILE and kind.can_replace(file)]
        publish_files([staging / name for name in names], directory, outdated)
    return summary


def _find_result_files(directory: Path, extras: Collection[str]) -> dict[Path, outputs.OutputKind]:
    """Return each existing file whose name a result with `extras` uses, and its expected kind."""

    def is_result_video(path: Path) -> bool:
        # A video has no signature. Without events.json, scores.csv marks an interrupted result.
        if summary := read_summary(directory):
            return path.name in summary.stamp.files
        return (directory / SCORES_FILE).exists() and outputs.SCORES.matches(directory / SCORES_FILE)

    video = outputs.OutputKind("a video", is_result_video)
    kinds = {SCORES_FILE: outputs.SCORES, EVENTS_FILE: outputs.EVENTS}
    extra_kinds = {
        "report": {REPORT_FILE: outputs.PAGE, "evidence.zip": outputs.EVIDENCE},
        "mcap": {"neophobe.mcap": outputs.SCORE_BAG},
        "video": {"video.mp4": video, "video-[1-9]*-*.mp4": video},
    }
    for extra in extras:
        kinds |= extra_kinds[extra]
    return {path: kind for pattern, kind in kinds.items() for path in directory.glob(pattern)}


def require_writable_result(directory: Path, extras: Collection[str]) -> None:
    """Raise if a result with `extras` would replace a file in `directory` that is not an earlier output."""
    outputs.SCORES.require_writable(directory / SCORES_FILE)
    for path, kind in _find_result_files(directory, extras).items():
        kind.require_replaceable(path)


def has_foreign_files(directory: Path) -> bool:
    """Return whether a result in `directory` could replace a file that is not an earlier output."""
    files = _find_result_files(directory, EXTRAS)
    return directory.is_file() or not all(kind.can_replace(path) for path, kind in files.items())


def read_summary(directory: Path) -> Summary | None:
    """Return the summary in `directory`, or None if there is no complete result."""
    try:
        return Summary.from_json((directory / EVENTS_FILE).read_bytes())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def iter_results(output_directory: Path, exclude: Collection[str] = ()) -> Iterator[tuple[Path, Summary]]:
    """Yield each complete result directory whose name is not in `exclude`, with its summary."""
    for file in sorted(output_directory.glob(f"[!.]*/{EVENTS_FILE}")):
        if file.parent.name not in exclude and (summary := read_summary(file.parent)):
            yield file.parent, summary


def is_intact(directory: Path, summary: Summary) -> bool:
    """Return whether every file of the result exists with its recorded size."""
    files = ((directory / name, size) for name, size in summary.stamp.files.items())
    return all(file.is_file() and file.stat().st_size == size for file, size in files)


class ScoreWriter:
    """A sink that streams `scores.csv`, sorted by time. Call `flush` at the end.

    It formats rows itself, because importing Polars takes longer than writing a long recording's scores.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._times: list[Array] = []
        self._lines: list[str] = []
        file.write(SCORES_HEADER)

    def __call__(self, step: StepResult) -> None:
        for rows in step.rows:
            self._times.append(rows.scores.times)
            self._lines += _format_lines(rows)
        if len(self._lines) >= MAX_BUFFERED_ROWS:
            self.flush()

    def flush(self) -> None:
        order = np.concatenate([[], *self._times]).argsort(kind="stable").tolist()
        self._file.write("".join(map(self._lines.__getitem__, order)).encode(errors="replace"))
        self._times, self._lines = [], []


def _format_lines(rows: ScoreRows) -> list[str]:
    scores, constant_cells = rows.scores, ",".join(_escape_cells([rows.stream, rows.detector]))
    columns = (
        scores.times.tolist(),
        _escape_cells([frame.item for frame in scores.frames]) or [""] * len(rows.alarms),
        scores.values.tolist(),
        rows.alarms.tolist(),
        _escape_cells(scores.details),
    )
    line_format = f"%.6f,{constant_cells.replace('%', '%%')},%s,%.6f,%d,%s\n"
    return list(map(line_format.__mod__, zip(*columns, strict=True)))


def _escape_cells(texts: Sequence[str]) -> list[str]:
    cells = {text: _quote_cell(escape_formula(text)) for text in set(texts)}
    return list(map(cells.__getitem__, texts))


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\r\n') else text
