"""`audit`: ranks unlabeled recordings by their held-out scores, and collects evidence for the outliers."""

from __future__ import annotations

import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast
from zipfile import ZipFile

import numpy as np

from neophobe.alarms.calibration import Calibration
from neophobe.alarms.events import Event
from neophobe.data import Run
from neophobe.detectors.episodes.training import fit_detector, measure_durations, read_episodes
from neophobe.detectors.outliers import MIN_PEAK_RATIO, PeakStatistics
from neophobe.detectors.protocol import (
    EPISODE_ROLE,
    Learned,
    Policy,
    Progress,
    Trace,
    Training,
    ignore_progress,
)
from neophobe.engine.batch import Result, check_feed
from neophobe.engine.pipeline import StepResult
from neophobe.errors import NeophobeError
from neophobe.health.coverage import INCOMPLETE, NORMAL
from neophobe.persistence.schema import CalibratedDetector, ModelRecord
from neophobe.recordings import Reader, ReadOptions, RecordingInput, SkippedFiles
from neophobe.recordings.labels import encode_csv
from neophobe.recordings.reader import get_recording_name
from neophobe.results.evidence import EvidenceWriter, read_card
from neophobe.results.pages import write_page
from neophobe.results.summary import StoredEvent
from neophobe.streams.feed import IGNORED_REASON, Feed, Scope
from neophobe.streams.intervals import Interval, compute_covered_duration, merge_intervals
from neophobe.support import outputs
from neophobe.support.arguments import check_argument_types
from neophobe.support.atomic import open_atomic, write_atomic
from neophobe.support.compute import Cores
from neophobe.training.collection import collect_recordings
from neophobe.training.dataset import Dataset, TrainingRun
from neophobe.training.fitting import LearnOptions, MaskSource, fit_model

ERROR, OUTLIER, UNHEALTHY = "error", "outlier", "unhealthy"
VERDICTS = (OUTLIER, UNHEALTHY, ERROR, INCOMPLETE, NORMAL)  # by descending severity
MIN_RECORDING_COUNT = 3
MIN_AUDIT_EPISODE_COUNT = 10  # a median of fewer distances is too uncertain
TABLE_FILE, PAGE_FILE, EPISODES_FILE = "audit.csv", "audit.html", "episodes_to_keep.json"
EPISODE_NAME = re.compile(r".*(?:episode|demo)_(\d+)")  # in LeRobot, ALOHA and robomimic
COLUMNS = ("recording", "verdict", "score", "why", "path")
MAX_CARDS_PER_RECORDING, MAX_ILLUSTRATED_CARDS = 10, 200
MAX_CARD_BYTES = 80_000


@dataclass(frozen=True)
class AuditedRecording:
    recording: str
    verdict: str
    score: float | None  # the highest of the detectors' held-out scores; from 1 it is an outlier
    why: str
    path: Path
    stretches: Sequence[Interval] = ()  # the anomalous intervals
    events: Sequence[Event] = field(default=(), repr=False)  # the highest-scoring
    seconds: float = 0.0
    idle_seconds: float | None = None  # in which the channels hardly change


@dataclass(frozen=True)
class Audit:
    recordings: Sequence[AuditedRecording]  # by descending severity and score
    warnings: Sequence[str]

    @classmethod
    def from_recordings(cls, recordings: Iterable[AuditedRecording], warnings: Sequence[str]) -> Audit:
        return cls(sorted(recordings, key=lambda r: (VERDICTS.index(r.verdict), -(r.score or 0))), warnings)

    @property
    def odd(self) -> list[AuditedRecording]:
        """The recordings whose verdict is not `normal`."""
        return [recording for recording in self.recordings if recording.verdict != NORMAL]

    @property
    def normal(self) -> bool:
        return not self.odd

    @property
    def episodes_to_keep(self) -> list[int] | None:
        """The sorted indices of the normal episodes, if all recordings are those of one data set."""
        matches = [
            EPISODE_NAME.fullmatch(entry.recording) for entry in self.recordings if entry.score is not None
        ]
        if not all(matches) or len({int(match[1]) for match in matches if match}) < len(matches):
            return None
        normal = (
            EPISODE_NAME.fullmatch(entry.recording) for entry in self.recordings if entry.verdict == NORMAL
        )
        return sorted(int(match[1]) for match in normal if match)


@dataclass
class _HeldOutScore:
    """One detector's view of one recording, from models that were fitted without it."""

    score: float = 0.0  # as `AuditedRecording.score`
    outlier_intervals: list[Interval] = field(default_factory=list)
    is_complete: bool = False  # training scores only a subset of very long data
    idle_seconds: float | None = None


_Scored = tuple[CalibratedDetector, Mapping[str, _HeldOutScore]]  # with its scores by recording name


@check_argument_types
def audit(
    recordings: RecordingInput,
    output: str | Path | None = None,
    *,
    streams: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    masks: Mapping[str, MaskSource] | None = None,
    start: float | None = None,
    end: float | None = None,
    when: str | None = None,
    remap: Mapping[str, str] | None = None,
    reading: ReadOptions | None = None,
    threads: int | None = None,
    device: str | None = None,
    progress: Progress = ignore_progress,
) -> Audit:
    """Rank `recordings`, most anomalous first. Write audit.csv and audit.html to the directory `output`."""
    if output is not None:
        outputs.AUDIT_TABLE.require_writable(Path(output, TABLE_FILE))
        outputs.PAGE.require_writable(Path(output, PAGE_FILE))
        outputs.EPISODE_LIST.require_writable(Path(output, EPISODES_FILE))
    unscored, skipped = [], SkippedFiles()

    def record_skip(path: Path, reason: str, may_hold_data: bool) -> None:
        if may_hold_data:
            unscored.append(
                AuditedRecording(path.name, INCOMPLETE, None, f"skipped: {reason}", path.absolute())
            )
        else:
            skipped(path, reason, may_hold_data)

    def record_error(source: Path | Reader, error: NeophobeError) -> None:
        path = source.path if isinstance(source, Reader) else source
        unscored.append(
            AuditedRecording(get_recording_name(source), ERROR, None, str(error), path.absolute())
        )

    sources = collect_recordings(recordings, {}, None, reading, record_skip)
    scope, cores = Scope(start, end, when, remap or {}), Cores.create_for_throughput(threads, device)
    dataset = Dataset(sources, streams, ignore, scope, reading, progress, (), record_error)
    runs = dataset.training_runs
    if len(runs) < MIN_RECORDING_COUNT:
        raise NeophobeError(
            f"audit needs {MIN_RECORDING_COUNT} or more distinct recordings, got {len(runs)}."
        )
    model, learned = fit_model(
        dataset, LearnOptions(1.0, (), {}, masks or {}, cores, progress, episodes=False)
    )
    scored = [_score_peaks(*pair, dataset.runs) for pair in zip(model.detectors, learned, strict=True)]
    if not start and end is None:
        schema = model.schema
        scored += _score_episodes(
            model, Training(dataset.runs, schema.frame_streams, schema.channels, cores, progress=progress)
        )
    with tempfile.TemporaryDirectory() as temporary:
        archives = {run.run.name: Path(temporary, f"{index}.zip") for index, run in enumerate(runs)}
        results = {}
        for index, run in enumerate(runs):
            progress("Checking the recordings", index / len(runs))
            results[run.run.name] = _audit_run(model, run, scored, cores, archives[run.run.name])
        for duplicate, original in dataset.duplicates:
            same, path = results[original.run.name], duplicate.feed.recording.path.absolute()
            why = "; ".join(filter(None, [f"a copy of {same.recording}", same.why]))
            unscored.append(AuditedRecording(duplicate.run.name, same.verdict, same.score, why, path))
        warnings = [*skipped.format_messages(), *dataset.get_warnings()]
        result = Audit.from_recordings([*results.values(), *unscored], warnings)
        if output is not None:
            _write_audit(Path(output), result, archives)
    return result


def _score_peaks(calibrated: CalibratedDetector, learned: Learned, runs: Sequence[Run]) -> _Scored:
    """Score each run by its highest sustained held-out score, and set the threshold to the limit of those."""
    traces: dict[str, list[Trace]] = defaultdict(list)
    for trace in learned.held_out:
        traces[trace.run].append(trace)
    scores = [np.concatenate([trace.scores for trace in run_traces]) for run_traces in traces.values()]
    run_indices = np.repeat(np.arange(len(scores)), list(map(len, scores)))
    statistics = PeakStatistics.from_scores(run_indices, np.concatenate(scores), learned.sustain_rows)
    peaks = np.exp(
        np.maximum.reduceat(statistics.sustained, run_indices.searchsorted(np.arange(len(scores))))
    )
    limit = MIN_PEAK_RATIO * max(math.exp(statistics.limit), learned.min_normal_score)
    durations = {run.name: run.duration for run in runs}
    by_run = defaultdict(_HeldOutScore)
    for (name, run_traces), peak in zip(traces.items(), peaks.tolist(), strict=True):
        by_run[name] = _HeldOutScore(
            peak / limit,
            [(s.times[0], s.times[-1]) for trace in run_traces for s in trace.split_segments(outliers=True)],
            compute_covered_duration([trace.times for trace in run_traces]) > 0.8 * durations[name] - 1,
        )
    return replace(calibrated, calibration=replace(calibrated.calibration, fixed_threshold=limit)), by_run


def _score_episodes(model: ModelRecord, training: Training) -> list[_Scored]:
    """Score each run as a whole, if there are enough of them."""
    if len(durations := measure_durations(training)) < MIN_AUDIT_EPISODE_COUNT:
        return []
    episodes = read_episodes(training, durations, [entry.detector for entry in model.detectors])
    learned = episodes.to_learned(fit_detector(episodes, training.channels, is_audit=True))
    by_run: dict[str, _HeldOutScore] = defaultdict(partial(_HeldOutScore, is_complete=True))
    for trace, idle_seconds in zip(learned.held_out, episodes.measure_idle_time(), strict=True):
        entry, score = by_run[trace.run], float(trace.scores[0])
        entry.score = max(entry.score, score)
        if idle_seconds is not None:
            entry.idle_seconds = (entry.idle_seconds or 0) + idle_seconds
        entry.outlier_intervals += [tuple(trace.times)] * (score >= 1)
    return [(CalibratedDetector(learned.detector, Calibration.from_learned(learned)), by_run)]


def _audit_run(
    model: ModelRecord, run: TrainingRun, scored: Sequence[_Scored], cores: Cores, archive_path: Path
) -> AuditedRecording:
    """Check the run's health, and collect evidence from the detectors that flag it or have not scored it."""
    name, path = run.run.name, run.feed.recording.path.absolute()
    held_out = {calibrated: by_run[name] for calibrated, by_run in scored}
    worst = max(held_out, key=lambda calibrated: held_out[calibrated].score)
    score = held_out[worst].score
    detectors = [d for d, entry in held_out.items() if entry.score >= 1 or not entry.is_complete]
    try:
        result, peaks = _collect_evidence(
            replace(model, detectors=tuple(detectors)), run, cores, archive_path
        )
        peak = peaks[worst.detector.name, worst.detector.stream]
        if score >= 1 and peak and not any(event.role for event in result.events):
            # The final model has learned this run, so explain its highest scores instead.
            threshold = 0.9 * peak * model.compute_threshold(worst)
            sensitive = CalibratedDetector(
                replace(cast(Any, worst.detector), policy=Policy(0.0, worst.detector.policy.fall)),
                replace(worst.calibration, fixed_threshold=threshold),
            )
            result, _ = _collect_evidence(replace(model, detectors=(sensitive,)), run, cores, archive_path)
    except NeophobeError as error:
        return AuditedRecording(name, ERROR, None, str(error), path)
    if not all(entry.is_complete for entry in held_out.values()):
        score = max([score, *(event.score for event in result.events if event.role)])
    score = math.floor(1000 * score) / 1000  # so that a printed 1.000 is an outlier
    events = [event for event in result.events if score >= 1 or not event.role]
    events.sort(key=lambda event: (not event.role, -event.score))
    gaps = [str(gap) for gap in result.not_judged if not gap.excused]
    gaps += [
        f"{stream.name}: {stream.reason}"
        for stream in run.feed.recording.streams.values()
        if stream.is_missing and model.origin.left_out.get(stream.name) != IGNORED_REASON
    ]
    verdict = OUTLIER if score >= 1 else UNHEALTHY if events else INCOMPLETE if gaps else NORMAL
    causes = {event.detector: _describe_event(event) for event in reversed(events)}  # the top one of each
    why = "; ".join([causes[key] for key in sorted(causes, key=EPISODE_ROLE.name.__eq__)] or gaps[:1])
    intervals = [
        interval for entry in held_out.values() if score >= 1 for interval in entry.outlier_intervals
    ]
    return AuditedRecording(
        name,
        verdict,
        score,
        why,
        path,
        merge_intervals((float(start), float(end)) for start, end in intervals),
        events[:MAX_CARDS_PER_RECORDING],
        result.duration,
        list(held_out.values())[-1].idle_seconds,
    )


def _describe_event(event: Event) -> str:
    if event.role and event.role.scores_episodes:
        return event.explanation.text
    return f"{event.explanation.text}, from {event.start:.1f} to {event.end:.1f} s"


def _collect_evidence(
    model: ModelRecord, run: TrainingRun, cores: Cores, archive_path: Path
) -> tuple[Result, Mapping[tuple[str, str], float]]:
    """Check `run`, and write its evidence archive. Also return each detector's highest score."""
    intervals, watched = run.feed.condition_intervals, model.health_limits.watched_streams
    feed = Feed(run.feed.recording, model.schema, run.feed.scope, None, intervals, watched)
    peaks: dict[tuple[str, str], float] = defaultdict(float)

    def record_peaks(step: StepResult) -> None:
        for rows in (rows for rows in step.rows if rows.role):
            peaks[rows.detector, rows.stream] = max(
                peaks[rows.detector, rows.stream], rows.scores.values.max()
            )

    with ZipFile(archive_path, "w") as archive:
        evidence = EvidenceWriter(archive, model.schema.frame_streams)
        result = check_feed(model, feed, cores, [evidence, record_peaks])
        evidence.flush()
    return result, peaks


def _write_audit(output_directory: Path, result: Audit, archives: Mapping[str, Path]) -> None:
    """Write the page and the table. `archives` maps each recording's name to its evidence archive."""
    remaining_cards = MAX_ILLUSTRATED_CARDS

    def load_cards(recording: AuditedRecording) -> list[tuple[StoredEvent, dict[str, Any] | None]]:
        nonlocal remaining_cards
        events = sorted(map(StoredEvent.from_event, recording.events), key=lambda event: event.start)
        with ZipFile(archives[recording.recording]) as archive:
            cards = [read_card(archive, e, MAX_CARD_BYTES) if remaining_cards > 0 else None for e in events]
        remaining_cards -= len(events)
        return list(zip(events, cards, strict=True))

    with open_atomic(output_directory / PAGE_FILE, outputs.PAGE) as file:
        write_page(file, PAGE_FILE, audit=result, load_cards=load_cards)
    rows = ([r.recording, r.verdict, r.score, r.why, str(r.path)] for r in result.recordings)
    write_atomic(output_directory / TABLE_FILE, outputs.AUDIT_TABLE, encode_csv(COLUMNS, rows))
    if (indices := result.episodes_to_keep) is not None:
        write_atomic(
            output_directory / EPISODES_FILE,
            outputs.EPISODE_LIST,
            json.dumps({"episodes_to_keep": indices}).encode(),
        )
    else:
        outputs.EPISODE_LIST.delete(output_directory / EPISODES_FILE)
