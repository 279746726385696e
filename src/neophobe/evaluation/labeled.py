"""`eval --labels`: measures a model on recordings with labeled faults."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neophobe.detectors.protocol import Progress, ignore_progress
from neophobe.engine.batch import CheckOptions, Result, check_recording
from neophobe.errors import NeophobeError
from neophobe.evaluation.findings import EvaluationReport, Table, format_cell
from neophobe.evaluation.ground_truth import GroundTruth, find_unmatched_labels, read_ground_truth
from neophobe.evaluation.timeline import (
    DetectionStatistics,
    DetectorKey,
    EpisodeStatistics,
    Timeline,
    TimelineCollector,
)
from neophobe.model import Model
from neophobe.recordings.labels import UNSURE, Label
from neophobe.results.charts import LinePlot
from neophobe.streams.intervals import clip_intervals
from neophobe.support.formatting import format_detector_title, format_list

WHOLE_MODEL: DetectorKey = ("any", "")  # all detectors and health, merged
DETECTION_COLUMNS = ("AUROC", "AP", "F1", "best F1*", "events caught", "median delay")
BEST_F1_NOTE = "* At the threshold that is best on these labels, which a robot cannot know."
MISSED_NOTE = "Such faults count as not caught."
TIME_ORIGIN_NOTE = "Times are seconds from each recording's start."


def evaluate(
    model: Model,
    recordings: Sequence[Path],
    labels: Path,
    options: CheckOptions,
    progress: Progress = ignore_progress,
) -> EvaluationReport:
    """Check `recordings`, and compare each detector with `labels`, a CSV file or a directory of classes."""
    warnings: list[str] = []
    places = {place for calibrated in model.detectors for place in calibrated.detector.known_places}
    truth = read_ground_truth(labels, recordings, places, warnings.append, options.reading)
    episodes = EpisodeStatistics()
    statistics = accumulate_statistics(model, truth, options, warnings.append, progress, episodes)
    if unmatched := find_unmatched_labels(labels, truth):
        names = format_list(dict.fromkeys(row.recording for row in unmatched))
        warnings.append(f"{labels} labels {names}, which matches no recording. {MISSED_NOTE}")
    for detector_statistics in statistics.values():
        detector_statistics.add_unmatched(row for row in unmatched if row.label not in places)
    metrics = {key: statistics[key].compute_metrics() for key in statistics}
    overall, titles = metrics[WHOLE_MODEL], {format_detector_title(*key): key for key in metrics}
    if len(metrics) == 2 and all(values == overall for values in metrics.values()):
        titles.popitem()  # the whole model equals its only detector
    plots = {}
    if overall["auroc"] is None:
        warnings.append(f"No ranking: the labels mark no {'normal time' if overall['events'] else 'fault'}.")
    else:
        plots = _plot_curves({title: statistics[key] for title, key in titles.items()})
    figures = {"detectors": [{"detector": key[0], "stream": key[1], **metrics[key]} for key in metrics]}
    tables = _build_tables({title: metrics[key] for title, key in titles.items()})
    if model.episode_detector:
        figures["episodes"] = episodes.compute_metrics()
        tables.insert(0, _build_episode_table(figures["episodes"]))
    return EvaluationReport(figures, tables, plots, warnings)


def accumulate_statistics(
    model: Model,
    truth: GroundTruth,
    options: CheckOptions,
    warn: Callable[[str], None],
    progress: Progress = ignore_progress,
    episodes: EpisodeStatistics | None = None,
) -> dict[DetectorKey, DetectionStatistics]:
    """Check every recording in `truth`. Return the statistics of each detector, and last of WHOLE_MODEL."""
    keys = [(d.detector.name, d.detector.stream) for d in model.detectors if d is not model.episode_detector]
    statistics = {key: DetectionStatistics() for key in (*keys, WHOLE_MODEL)}
    durations, has_usable_label = [], False
    for path, labels in truth.items():
        collector = TimelineCollector()
        result = check_recording(model, path, options, [collector], progress)
        timelines = collector.get_timelines()
        timelines[WHOLE_MODEL] = Timeline.merge(list(timelines.values()))
        inside, outside = _partition_labels(labels, result, timelines[WHOLE_MODEL])
        if outside:
            rows = format_list([f"{row.label} from {row.start:g} to {row.end:g} s" for row in outside], 4)
            warn(f"{result.name} ends at {result.stretches[-1][1]:.1f} s, and lacks {rows}. {MISSED_NOTE}")
        if gaps := [str(gap) for gap in result.not_judged if not gap.excused]:
            warn(f"{result.name} was not scored completely: {format_list(gaps, 2)}.")
        if not inside:
            warn(f"{result.name}: no label overlaps the checked time. {TIME_ORIGIN_NOTE}")
        has_usable_label |= any(row.label != UNSURE for row in inside)
        if episodes:
            episodes.add(result, timelines, inside)
        for key, detector_statistics in statistics.items():
            detector_statistics.add(timelines.get(key, Timeline.create_empty()), inside)
            detector_statistics.add_unmatched(outside)
        for warning in result.warnings:
            warn(f"{result.name}: {warning}")
        durations.append((result.name, result.duration))
    if not has_usable_label:
        raise NeophobeError(f"No label overlaps these recordings. {TIME_ORIGIN_NOTE}")
    warn_if_learned(model, durations, warn)
    return statistics


def warn_if_learned(
    model: Model, recordings: Sequence[tuple[str, float]], warn: Callable[[str], None]
) -> None:
    """Warn of each (name, duration) in `recordings` that equals that of a training recording."""
    training = {(name, round(duration, 1)) for name, duration in model.origin.recordings}
    if names := [name for name, duration in recordings if (name, round(duration, 1)) in training]:
        warn(f"The model seems to have learned from {format_list(names)}, which inflates these figures.")


def _partition_labels(
    labels: Sequence[Label], result: Result, timeline: Timeline
) -> tuple[list[Label], list[Label]]:
    """Return the labels clipped to the checked time, and those that lie outside the recording.

    Labels that an option excluded are in neither list. The last row lasts for the median row period.
    """
    period = float(np.median(np.diff(timeline.times))) if len(timeline.times) > 1 else 0.1
    *segments, (start, end) = result.stretches
    segments.append((start, max(end, timeline.times.max(initial=start) + period)))
    excluded = [gap for gap in result.not_judged if gap.cause == "not asked"]
    inside, outside = [], []
    for row in labels:
        clipped = clip_intervals(segments, row.start, row.end if row.end > row.start else row.start + period)
        inside += [replace(row, start=first, end=last) for first, last in clipped]
        if (
            not clipped
            and math.isfinite(row.end)
            and not any(g.overlaps(row.start, row.end) for g in excluded)
        ):
            outside.append(row)
    return inside, outside


def _format_detection_cells(metrics: Mapping[str, Any]) -> list[str]:
    unmatched = f", {metrics['not_judged']} not judged" if metrics["not_judged"] else ""
    return [
        *(format_cell(metrics[key]) for key in ("auroc", "average_precision", "f1", "best_f1")),
        f"{metrics['caught']} of {metrics['events']}{unmatched}",
        format_cell(metrics["median_delay"], "{:.2f} s"),
    ]


def _build_episode_table(entries: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        [
            entry["detector"],
            format_cell(entry["auroc"]),
            f"{entry['faulty_rejected']} of {entry['faulty']}",
            f"{entry['good_rejected']} of {entry['good']}",
        ]
        for entry in entries
    ]
    return Table("Episodes", ["detector", "AUROC", "faulty rejected", "good rejected"], rows)


def _build_tables(metrics_by_title: Mapping[str, Mapping[str, Any]]) -> list[Table]:
    entries = metrics_by_title.items()
    fault_rows = [[title, "all", *_format_detection_cells(m)] for title, m in entries if m["events"]]
    fault_rows += [
        [title, label, *_format_detection_cells(label_metrics)]
        for title, metrics in entries
        if len(metrics["by_label"]) > 1
        for label, label_metrics in metrics["by_label"].items()
    ]
    normal_rows = [
        [
            title,
            f"{metrics['normal_seconds']:,.1f} s",
            str(metrics["false_alarms"]),
            format_cell(metrics["false_alarms_per_hour"], "{:,.1f}"),
            format_cell(metrics["normal_share_in_alarm"], "{:.1%}"),
        ]
        for title, metrics in entries
        if metrics["normal_seconds"]
    ]
    tables = [
        Table("Faults", ["detector", "label", *DETECTION_COLUMNS], fault_rows, BEST_F1_NOTE),
        Table("Normal time", ["detector", "length", "false alarms", "per hour", "in alarm"], normal_rows),
    ]
    return [table for table in tables if table.rows]


def _plot_curves(statistics: Mapping[str, DetectionStatistics]) -> dict[str, LinePlot]:
    """Plot a curve for each entry of `statistics`, and for each label of the last entry."""
    rankings = {title: statistics[title].compute_ranking() for title in statistics}
    last_title, last = list(statistics.items())[-1]
    if len(last.labels) > 1:
        rankings |= {f"{last_title}: {label}": last.compute_ranking(label) for label in last.labels}
    roc = {title: (r.false_positive_rate, r.recall) for title, r in rankings.items() if r}
    precision = {title: (r.recall, r.precision) for title, r in rankings.items() if r}
    return {
        "roc": LinePlot("ROC", "false positive rate", "true positive rate", roc),
        "precision": LinePlot("Precision and recall", "recall", "precision", precision),
    }
